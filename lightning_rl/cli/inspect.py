"""`lightning-rl inspect`. Only an env or a checkpoint loads torch."""

import argparse
import zipfile
from pathlib import Path

from lightning_rl.arguments import NOT_SAVED, to_plain
from lightning_rl.cli.inspect_data import add_reading_arguments, inspect_data
from lightning_rl.datasets import names_dataset
from lightning_rl.datasets.summary import format_summary
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.importing import importing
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
    names_files = names_dataset(args.target) or args.target.endswith(("/", "\\"))
    if not names_files and (not path.is_dir() or _is_env(args.target)):  # Runs' folders may be named after their env.
        with importing():
            from lightning_rl.cli.inspect_env import inspect_env

        return inspect_env(args.target, args.env_kwargs, args.drop_observations)
    if runs_in(Location(path)) or any(path.glob("*.ckpt")):
        return _inspect_checkpoint(args.target)
    return inspect_data(args)


def describe(report: Report) -> str:
    if "source" in report:
        return format_summary(report)
    if "checkpoint" in report:
        return _describe_checkpoint(report)

    from lightning_rl.cli.inspect_env import describe_env

    return describe_env(report)


def _is_env(name: str) -> bool:
    """Whether an env goes by this id or import path."""
    with importing():
        from lightning_rl.envs.lookup import find_env

    try:
        find_env(name)
    except UsageError:
        return False
    return True


def _is_checkpoint(path: Path) -> bool:
    """Whether the file is named as a checkpoint, or is one under another name. `torch.save` also writes logs."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(path.suffix == ".ckpt" or b"state_dict" in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return path.suffix == ".ckpt"


def _inspect_checkpoint(target: str) -> Report:
    """Return a checkpoint's algorithm, data, spaces and progress. The model's code need not be at hand."""
    with importing():
        from lightning_rl.checkpoints.format import COUNTERS, SECTION, read_checkpoint
        from lightning_rl.spaces import Spaces

    path = find_checkpoint(target)
    checkpoint = read_checkpoint(path)
    section = checkpoint[SECTION]
    spaces = Spaces.from_dict(section["spaces"])
    group = spaces.groups[0]
    return {
        "checkpoint": path,
        "model": to_plain(section["model"]),
        "data": to_plain(section.get("config", {}).get("data")),
        "spaces": str(spaces),
        "columns": {"observation": list(group.observation[0].columns), "action": list(group.action.columns)},
        **{name: int(checkpoint["state_dict"].get(name, 0)) for name in COUNTERS},
        "resumable": "run" in section and "optimizer_states" in checkpoint,
    }


def _describe_checkpoint(report: Report) -> str:
    lines = [
        f"{report['checkpoint']}: a checkpoint after {report['frames']:,} frames and {report['updates']:,} updates",
        *(f"{key}: {_as_call(report[key])}" for key in ("model", "data") if report[key]),
        f"spaces: {report['spaces']}",
        *(f"{role} columns: {', '.join(names)}" for role, names in report["columns"].items() if names),
        "It holds a run that fit --ckpt_path can resume." if report["resumable"] else "It holds weights only.",
    ]
    return "\n".join(lines)


def _as_call(value: object) -> str:
    """Write a described class as the call that makes it, without the arguments that are None."""
    if isinstance(value, dict) and "class_path" in value:
        arguments = [f"{name}={_as_call(x)}" for name, x in value.get("init_args", {}).items() if x is not None]
        return f"{str(value['class_path']).removeprefix('lightning_rl.')}({', '.join(arguments)})"
    if isinstance(value, dict) and NOT_SAVED in value:
        return f"<{value[NOT_SAVED]}>"
    return repr(value)
