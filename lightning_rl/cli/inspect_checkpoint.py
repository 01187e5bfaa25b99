"""`lightning-rl inspect CKPT`. It builds no model, so it also describes a checkpoint of code that is not at hand."""

from lightning_rl.arguments import NOT_SAVED, to_plain
from lightning_rl.checkpoints.format import COUNTERS, SECTION, read_checkpoint
from lightning_rl.results.reports import Report
from lightning_rl.spaces import Spaces


def inspect_checkpoint(path: str) -> Report:
    """Return a checkpoint's algorithm, data, spaces and progress."""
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


def describe_checkpoint(report: Report) -> str:
    """Word the report of `inspect_checkpoint`."""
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
    return f"<{value[NOT_SAVED]}>" if isinstance(value, dict) and NOT_SAVED in value else repr(value)
