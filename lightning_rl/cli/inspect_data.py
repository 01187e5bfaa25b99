"""`lightning-rl inspect PATH`. It loads neither torch nor Lightning."""

import argparse

from lightning_rl.cli import Report
from lightning_rl.cli.config_files import parse_value
from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.options import MAX_GIGABYTES
from lightning_rl.datasets.summary import summarize_data


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what `inspect_data` reads."""
    group = parser.add_argument_group("for logged episodes")
    group.add_argument("--columns", type=parse_value, help="columns that cannot be guessed, as '{actions: [a, b]}'")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="a CSV file's decimal mark: . or ,")
    group.add_argument("--episode_steps", type=parse_value, help="the time limit of a log that does not flag it")
    group.add_argument(
        "--max_gigabytes", type=float, default=MAX_GIGABYTES, help="refuse larger arrays (default: %(default)g)"
    )


def inspect_data(args: argparse.Namespace) -> Report:
    """Describe the episodes in `args.target`."""
    options = ReadOptions(args.columns, args.decimal, args.episode_steps, args.max_gigabytes)
    return summarize_data(read_trajectories(args.target, options))
