"""Reading what a caller hands to a policy: one observation, or a batch of them."""

from collections.abc import Mapping

import numpy as np

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Composite, Group, Space, mask_row

Frames = dict[str, np.ndarray]


def batch_size(group: Group, observation: object, expected: int | None = None) -> int | None:
    """Return the length of an observation's leading axis, or None if it is a single one.

    A shape that may be either, such as a whole frame stack, is a single observation unless `expected` says otherwise.
    """
    try:
        shapes = [(part, np.shape(part.pick(observation))) for part in group.observation]
    except (KeyError, IndexError, TypeError, ValueError):
        return None  # Reading it will say what is wrong.
    batched = all(shape and _fits(group, part, shape[1:]) for part, shape in shapes)
    single = all(_fits(group, part, shape) for part, shape in shapes)
    if batched and not shapes[0][1][0]:
        raise UsageError("The batch of observations is empty. Give at least one.")
    return shapes[0][1][0] if batched and (not single or shapes[0][1][0] == expected) else None


def _fits(group: Group, part: Space, shape: tuple[int, ...]) -> bool:
    return shape == part.shape or part.size == 1 == np.prod(shape) or _is_stack(group, part, shape)


def _is_stack(group: Group, part: Space, shape: tuple[int, ...]) -> bool:
    """Whether this is the shape of a whole stack, as Gymnasium's FrameStackObservation hands over."""
    return group.frame_stack > 1 and not part.path and shape == (group.frame_stack, *part.shape)


def read_frames(
    group: Group,
    observation: object,
    size: int | None,
    source: str,
    earlier: Frames,
    is_init: np.ndarray,
    repeat: int = 1,
) -> Frames:
    """Return each part as `[envs, ...]`, stacked onto the `earlier` frames where the group stacks them.

    Args:
        size: What `batch_size` gave.
        is_init: `[envs]`, true where an episode starts. There the stack is filled with the first frame.
        repeat: The env's steps between two frames of a stack. With several, only a given stack's newest frame serves.
    """
    frames, depth, leading = {}, group.frame_stack, () if size is None else (size,)
    for part in group.observation:
        whole = depth > 1 and not part.path and _is_stack(group, part, np.shape(part.pick(observation))[len(leading) :])
        values = part.read(observation, source, (*leading, depth) if whole else leading).astype(part.stored_dtype)
        if not np.isfinite(values).all():
            raise UsageError(f"The observation of {source} holds NaN or infinity.")
        values = values if leading else values[None]
        if whole and repeat > 1:
            values = values[:, -1]
            whole = False
        if depth > 1 and not whole:
            newest, values = values, np.repeat(values[:, None], depth, 1)
            if part.name in earlier:
                values[~is_init] = np.concatenate([earlier[part.name][:, 1:], newest[:, None]], 1)[~is_init]
        frames[part.name] = values
    return frames


def read_masks(group: Group, observation: object, mask: object, size: int | None, source: str) -> np.ndarray:
    """Return the legal actions as `[envs, mask_size]`: from `mask`, or else a Dict observation's "action_mask"."""
    if mask is None and isinstance(observation, Mapping):
        mask = observation.get("action_mask")
    if mask is None and group.masked:
        raise UsageError(
            f"The policy was trained with action masks, and {source} has none. Without one it takes actions that it "
            'never learned about. Give the action_mask, as in action_mask=info["action_mask"], or all ones where '
            "every action is legal."
        )
    if size is None or mask is None:
        return np.tile(group.read_mask(mask, source), (size or 1, 1))
    wrong = UsageError(f"The action mask of {source} must have a row for each of the {size} observations.")
    if isinstance(group.action, Composite):
        try:
            return np.stack([group.read_mask(mask_row(mask, row), source) for row in range(size)])
        except IndexError:
            raise wrong from None
    rows = np.concatenate(mask, 1) if isinstance(mask, tuple) else np.asarray(mask)
    if rows.ndim != 2 or len(rows) != size:
        raise wrong
    group.read_mask(rows[0], source)
    return rows.astype(bool)
