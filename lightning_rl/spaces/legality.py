"""Whether a mask allows an action."""

import numpy as np

from lightning_rl.spaces.array import Space


def is_legal(space: Space, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return a flag for each action, `[..., size]` in policy units, under masks of `[..., mask_size]`.

    A choice with no legal value counts as having no mask.
    """
    legal = np.ones(actions.shape[:-1], bool)
    chosen = actions[..., space.size - len(space.choices) :].astype(np.int64)
    for column, flags in enumerate(np.split(masks, np.cumsum(space.choices), -1)[:-1]):
        legal &= np.take_along_axis(flags, chosen[..., column, None], -1)[..., 0] | ~flags.any(-1)
    return legal
