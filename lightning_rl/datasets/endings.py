"""How each episode ended, and the next observations that the following rows do not give."""

from collections.abc import Mapping

import numpy as np

from lightning_rl.datasets.arrays import as_parts, blocks, declared_size
from lightning_rl.datasets.columns import Roles
from lightning_rl.datasets.container import Ending, Parts, Unreadable
from lightning_rl.datasets.storage import take


def endings_of(flags: Mapping[str, np.ndarray], episodes: int) -> np.ndarray:
    """Return each episode's `Ending`, from the flags that the log has for its last step, by their roles."""
    endings = np.full(episodes, Ending.CUT if flags else Ending.UNKNOWN, np.int8)
    if "dones" in flags and "terminals" not in flags:
        endings[flags["dones"]] = Ending.TERMINAL if "timeouts" in flags else Ending.DONE
    if "timeouts" in flags:
        endings[flags["timeouts"]] = Ending.CUT
    if "terminals" in flags:
        endings[flags["terminals"]] = Ending.TERMINAL
    return endings


def logged_next(source: Mapping[str, object], roles: Roles, observations: Parts) -> Parts | None:
    """Return the next observations, if the source has them in the shapes of the observations."""
    names = roles.get("next_observations", [])
    if not names or sum(declared_size(source[name]) for name in names) > 8 * declared_size(observations):
        return None
    try:
        following = as_parts(source, names)
    except Unreadable:
        return None
    shapes = [{path: part.shape for path, part in parts.items()} for parts in (following, observations)]
    return following if shapes[0] == shapes[1] else None


def jumps(observations: Parts, following: Parts) -> np.ndarray:
    """Flag the rows whose next observation is not the observation of the row below. The last row has none below."""
    found = np.zeros(len(next(iter(observations.values()))), bool)
    for path, part in observations.items():
        for (start, after), (_, expected) in zip(blocks(part[1:]), blocks(following[path][:-1]), strict=True):
            found[start : start + len(after)] |= ((after != expected) & ~np.isnan(after)).any(axis=1)
    return found


def kept_apart(observations: Parts, following: Parts, lengths: np.ndarray) -> tuple[np.ndarray, Parts]:
    """Return the rows that end an episode or jump, and their next observations. One with a gap in it is left out."""
    keep = jumps(observations, following)
    keep[np.cumsum(lengths) - 1] = True
    for part in following.values():
        for start, block in blocks(part) if part.dtype.kind == "f" else ():
            keep[start : start + len(block)] &= np.isfinite(block).all(axis=1)
    rows = np.flatnonzero(keep)
    return rows, {path: take(part, rows) for path, part in following.items()}
