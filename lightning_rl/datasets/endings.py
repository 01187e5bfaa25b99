"""How each episode ended, and the next observations that the following rows do not give."""

from collections.abc import Mapping

import numpy as np

from lightning_rl.datasets.arrays import as_parts, blocks, count_rows, declared_size
from lightning_rl.datasets.columns import END_FLAGS, Roles
from lightning_rl.datasets.container import MASK, Ending, Parts, Unreadable
from lightning_rl.datasets.masks import as_masks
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


def logged_next(source: Mapping[str, object], roles: Roles, observations: Parts, earlier: bool) -> Parts | None:
    """Return the next observations, if the source has them in the shapes of the observations."""
    names = roles.get("next_observations", [])
    if not names or sum(declared_size(source[name]) for name in names) > 8 * declared_size(observations):
        return None
    try:
        following = as_parts(source, names)
    except Unreadable:
        return None
    for path in () if earlier else following.keys() & observations.keys():
        if following[path].squeeze().shape == observations[path].squeeze().shape:
            following[path] = following[path].reshape(observations[path].shape)
    shapes = [{path: part.shape for path, part in parts.items()} for parts in (following, observations)]
    if shapes[0] != shapes[1]:
        return None
    masks = as_masks(source, roles.get("next_action_mask", ()) if "action_mask" in roles else ())
    if masks and masks[MASK].shape != (count_rows(following), *as_masks(source, roles["action_mask"])[MASK].shape[1:]):
        raise Unreadable("its next masks have another shape than its masks")
    return following | masks


def ends_within(flags: Mapping[str, np.ndarray], last: np.ndarray, unjoined: np.ndarray | bool) -> np.ndarray:
    """Flag the rows at which an end flag is set, given each flag by its role and the `last` row of each recording.

    A `done` that comes on and stays on to the last row marks one end, as robots' logs do after a success.
    """
    ends = np.zeros(len(last), bool)
    for role in flags.keys() & END_FLAGS:
        ends |= flags[role]
    if "dones" not in flags or not (ends & ~last).any():
        return ends
    first = np.roll(last, 1)
    held = np.roll(flags["dones"], -1) & ~first & ~np.asarray(unjoined)
    for role in flags.keys() & {"terminals", "timeouts"}:
        held &= ~flags[role]
    recording = np.cumsum(first) - 1
    divided = np.bincount(recording, ends & ~last & ~held) > 0
    return ends & (last | divided[recording])


def jumps(observations: Parts, following: Parts) -> np.ndarray:
    """Flag the rows whose next observation is not the observation of the row below. The last row has none below."""
    found = np.zeros(len(next(iter(observations.values()))), bool)
    for path in following.keys() - {MASK}:
        pairs = zip(blocks(observations[path][1:]), blocks(following[path][:-1]), strict=True)
        for (start, after), (_, expected) in pairs:
            found[start : start + len(after)] |= ((after != expected) & ~np.isnan(after)).any(axis=1)
    return found


def kept_apart(observations: Parts, following: Parts, lengths: np.ndarray) -> tuple[np.ndarray, Parts]:
    """Return the rows that end an episode or jump, and their next observations. An unknown mask is all false."""
    keep = jumps(observations, following)
    keep[np.cumsum(lengths) - 1] = True
    rows = np.flatnonzero(keep)
    parts = {path: take(part, rows) for path, part in following.items()}
    if MASK in observations:
        parts.setdefault(MASK, np.zeros((len(rows), *observations[MASK].shape[1:]), bool))
    return rows, parts
