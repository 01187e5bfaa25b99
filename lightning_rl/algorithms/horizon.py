"""The defaults that follow from the length of an env's episodes."""

# An episode is this many horizons long, so its last reward still counts for a twelfth at its first step.
HORIZONS = 2.5
LONG_EPISODE = 500


def discount_for(step_limit: int | None, lowest: float, highest: float) -> float:
    """Return the discount for episodes that are cut after so many steps, or 0.99 if they have no known limit.

    Values are bootstrapped through such a cut. So the discount alone sets how far they look ahead.
    """
    if step_limit is None:
        return 0.99
    return min(max(round(1 - HORIZONS / step_limit, 4), lowest), highest)


def n_steps_for(step_limit: int | None) -> int:
    """Return the rewards to sum. With single steps, SAC missed a sparse reward in episodes of 1,000."""
    return 3 if step_limit is not None and step_limit >= LONG_EPISODE else 1
