"""`lightning-rl inspect PATH`. It loads neither torch nor Lightning."""

import argparse
from dataclasses import fields
from typing import Any

from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.options import MAX_GIGABYTES
from lightning_rl.datasets.summary import summarize_data
from lightning_rl.results.reports import Report
from lightning_rl.settings.config_files import parse_names, parse_value


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what `inspect_data` reads."""
    group = parser.add_argument_group("for logged episodes")
    group.add_argument("--columns", type=parse_names, help="columns that cannot be guessed, as '{actions: [a, b]}'")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="a CSV file's decimal mark: . or ,")
    group.add_argument("--episode_steps", type=parse_value, help="the time limit of a log that does not flag it")
    group.add_argument("--episodes_end", type=parse_value, help="true if no reward follows the end of any episode")
    group.add_argument(
        "--max_gigabytes", type=float, default=MAX_GIGABYTES, help="refuse larger arrays (default: %(default)g)"
    )
    group.add_argument("--missing", type=parse_value, help="the rule for missing values: drop, previous or a number")
    group.add_argument("--missing_values", type=parse_value, default=(), help="what stands for one, as '[-9999, ERR]'")
    group.add_argument("--max_gap", type=parse_value, help="a longer wait ends an episode, as 20min")
    group.add_argument("--time_format", help="how timestamps are written, as '%%d/%%m/%%Y %%H:%%M'")
    group.add_argument("--categories", type=parse_names, help="the words of columns, as '{gear: [R, N, D]}'")
    group.add_argument("--encoding", help="a text file's encoding, as cp1250")
    group.add_argument("--cache_dir", help="where to convert the source to memory-mapped arrays")


def reading_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return those arguments, as `ReadOptions` and `TrajectoryDataModule` take them."""
    return {field.name: getattr(args, field.name) for field in fields(ReadOptions) if field.name in args}


def inspect_data(args: argparse.Namespace) -> Report:
    """Describe the episodes in `args.target`."""
    options = ReadOptions(**reading_arguments(args))
    more = args.more
    return summarize_data(read_trajectories([args.target, *more] if more else args.target, options))
