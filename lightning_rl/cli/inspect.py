"""`lightning-rl inspect`."""

import argparse
import shlex
import zipfile
from pathlib import Path

from lightning_rl.cli import Report
from lightning_rl.cli.config_files import parse_mapping
from lightning_rl.cli.inspect_data import add_reading_arguments, inspect_data
from lightning_rl.datasets import names_dataset
from lightning_rl.datasets.summary import format_summary
from lightning_rl.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="PATH_OR_ENV", help="logged episodes, a checkpoint, or an env id or import path"
    )
    parser.add_argument("more", nargs="*", default=[], metavar="PATH", help="further logs, read with the first")
    parser.add_argument(
        "--env_kwargs", type=parse_mapping, default={}, help="keyword arguments for the env, as '{N: 5}'"
    )
    parser.add_argument("--drop_observations", nargs="+", default=[], help="parts of the observation to leave out")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    path = Path(args.target).expanduser()
    if args.more:
        return inspect_data(args)
    if _is_checkpoint(path):
        from lightning_rl.cli.inspect_checkpoint import inspect_checkpoint

        return inspect_checkpoint(path)
    if not (names_dataset(args.target) or args.target.endswith(("/", "\\"))):
        from lightning_rl.cli.inspect_env import inspect_env, is_env

        if not path.is_dir() or is_env(args.target):  # A folder of runs may be named after their env.
            return inspect_env(args.target, args.env_kwargs, args.drop_observations)
    for checkpoint in (*sorted(path.glob("checkpoints/*.ckpt")), *sorted(path.glob("*.ckpt"))):
        words = shlex.join(["lightning-rl", "inspect", str(checkpoint)])
        raise UsageError(f"{path} is a run's folder. Name a checkpoint in it: {words}")
    return inspect_data(args)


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
