"""Returns as distributions over a few fixed values, the atoms (Bellemare et al., 2017). Atoms are the last axis."""

from torch import Tensor

from lightning_rl.functional.returns import same_shape


def expectation(probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Return `sum_i probabilities[i] * atoms[i]`, as `[..., 1]`."""
    return (probabilities * atoms).sum(-1, keepdim=True)


def project(probabilities: Tensor, values: Tensor, atoms: Tensor) -> Tensor:
    """Move the probability of each of `values` onto the two nearest `atoms`, which rise in equal steps.

    result[i] = sum_j probabilities[j] * max(0, 1 - |clip(values[j]) - atoms[i]| / step)

    This keeps the mean, except that a value beyond the atoms counts as the nearest end.
    """
    same_shape(probabilities=probabilities, values=values)
    last = len(atoms) - 1
    place = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    below = place.long().clamp(0, last - 1)  # Also for a NaN, which then shows in the loss and is no wild index.
    upper = probabilities * (place - below)
    empty = probabilities.new_zeros(*probabilities.shape[:-1], last + 1)
    return empty.scatter_add(-1, below, probabilities - upper).scatter_add(-1, below + 1, upper)


def cross_entropy(log_probabilities: Tensor, target: Tensor) -> Tensor:
    """Return `-sum_j sum_i target[i] * log_probabilities[j, i]` as `[..., 1]`, for critics j along the first axis."""
    if log_probabilities.shape[1:] != target.shape:
        shapes = f"[critics, *{tuple(target.shape)}], not {tuple(log_probabilities.shape)}"
        raise ValueError(f"log_probabilities must be {shapes}.")
    return -(log_probabilities.sum(0) * target).sum(-1, keepdim=True)
