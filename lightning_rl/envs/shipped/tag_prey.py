"""A scripted prey for `mpe2/simple_tag_v4` with its default sizes and discrete actions."""

import numpy as np

# What each action does: nothing, left, right, down and up.
DIRECTIONS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def flee(observation: np.ndarray) -> int:
    """Run from the three predators, most of all from the nearest, and keep away from the edges of the arena."""
    place, predators = observation[2:4], observation[8:14].reshape(3, 2)
    away = -(predators / (np.square(predators).sum(1, keepdims=True) + 1e-3)).sum(0)
    inwards = -20 * np.sign(place) * np.maximum(np.abs(place) - 0.6, 0)
    return int(np.argmax(DIRECTIONS @ (away + inwards)))
