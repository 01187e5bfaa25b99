"""`lightning-rl inspect`."""

import argparse
import zipfile
from pathlib import Path

from lightning_rl.cli.inspect_data import add_reading_arguments, inspect_data
from lightning_rl.datasets import names_dataset
from lightning_rl.datasets.summary import format_summary
from lightning_rl.files import Location
from lightning_rl.results.reports import Report
from lightning_rl.run_layout import find_checkpoint, runs_in
from lightning_rl.settings.config_files import parse_mapping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="PATH_OR_ENV",
        help="logged episodes, a checkpoint or a run's folder, or an env id or import path",
    )
    parser.add_argument("more", nargs="*", default=[], metavar="PATH", help="further logs, read with the first")
    parser.add_argument(
        "--env_kwargs", type=parse_mapping, default={}, help="keyword arguments for the env, as '{N: 5}'"
    )
    parser.add_argument("--drop_observations", nargs="+", default=[], help="parts of the observation to leave out")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    path = Location(args.target).local
    if args.more:
        return inspect_data(args)
    if path is None or _is_checkpoint(path):
        return _inspect_checkpoint(args.target)
    if not (names_dataset(args.target) or args.target.endswith(("/", "\\"))):
        from lightning_rl.cli.inspect_env import inspect_env, is_env

        if not path.is_dir() or is_env(args.target):  # A folder of runs may be named after their env.
            return inspect_env(args.target, args.env_kwargs, args.drop_observations)
    if runs_in(Location(path)) or any(path.glob("*.ckpt")):
        return _inspect_checkpoint(args.target)
    return inspect_data(args)


def _inspect_checkpoint(target: str) -> Report:
    from lightning_rl.cli.inspect_checkpoint import inspect_checkpoint

    return inspect_checkpoint(find_checkpoint(target))


def _is_checkpoint(path: Path) -> bool:
    """Whether the file is named as a checkpoint, or is one under another name. `torch.save` also writes logs."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(path.suffix == ".ckpt" or b"state_dict" in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return path.suffix == ".ckpt"


def describe(report: Report) -> str:
    if "source" in report:
        return format_summary(report)
    if "checkpoint" in report:
        from lightning_rl.cli.inspect_checkpoint import describe_checkpoint

        return describe_checkpoint(report)

    from lightning_rl.cli.inspect_env import describe_env

    return describe_env(report)
