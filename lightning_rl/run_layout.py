"""The names in a run's folder, and finding the checkpoint that a folder stands for."""

import re

from lightning_rl.errors import UsageError
from lightning_rl.files import Location, PathLike

CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"
LAST = "last.ckpt"
BEST = "best.ckpt"
LOCK = ".lock"
# Where runs go when the root is the working directory.
DEFAULT_FOLDER = "lightning_logs"
# The first line of a run's config. A file without it is somebody's own, and is never replaced.
HEADER = "# The settings of this lightning-rl run.\n"


def find_checkpoint(path: PathLike, resuming: bool = False) -> str:
    """Return the checkpoint that `path` stands for: a file itself, and for a folder that of its newest run.

    That is the run's best.ckpt, or its last.ckpt if it has no best or with `resuming`. An older run never stands in.
    """
    given = Location(path)
    if given.is_file() or not given.children():
        return str(given)
    runs = runs_in(given)
    folder = runs[-1] / CHECKPOINTS if runs else given
    for name in (LAST, BEST) if resuming else (BEST, LAST):
        if (folder / name).is_file():
            return str(folder / name)
    if runs:
        raise UsageError(
            f"The newest run in {given}, {runs[-1]}, has saved no checkpoint. For an earlier run, name its "
            f"{CHECKPOINTS}/{LAST if resuming else BEST}."
        )
    raise UsageError(f"There is no checkpoint file at {given}, and no run in it. Name a run's folder or a checkpoint.")


def runs_in(root: Location) -> list[Location]:
    """Return the folders of the runs that had `root` as their `default_root_dir`, in the order of their starts."""
    own = [root] if _holds_a_run(root) else []
    own += numbered_runs(root).values()
    by_default = list(numbered_runs(root / DEFAULT_FOLDER).values())
    return own + by_default if root == Location(".") else by_default + own


def numbered_runs(folder: Location) -> dict[int, Location]:
    """Return each `version_N` in a folder that holds a run, by its number and in their order."""
    versions = [child for child in folder.children() if re.fullmatch("version_[0-9]+", child.name)]
    found = {int(child.name.removeprefix("version_")): child for child in versions if _holds_a_run(child)}
    return dict(sorted(found.items()))


def has_foreign_config(folder: Location) -> bool:
    """Whether the folder has a config.yaml that no run wrote. A run's own is empty for a moment at its start."""
    config = folder / CONFIG
    if not config.is_file():
        return False
    text = config.read_bytes()
    return bool(text) and HEADER.strip().encode() not in text


def _holds_a_run(folder: Location) -> bool:
    if (folder / CHECKPOINTS / LAST).is_file() or (folder / CHECKPOINTS / BEST).is_file():
        return True
    return (folder / CONFIG).is_file() and not has_foreign_config(folder)
