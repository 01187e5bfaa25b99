"""Linear regression that sets its own penalty."""

import torch
from torch import Tensor

# The penalties that are tried, as powers of ten of the features' largest squared singular value.
PENALTY_POWERS = (-10, 2)


def ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Return the `w` of least `|features @ w - targets|^2 + penalty * |w|^2`, for `[rows, size]` and `[rows]`.

    The penalty is the one under which each row is best predicted from all the others, so noise is not fitted.
    """
    left, sizes, right = torch.linalg.svd(features.double(), full_matrices=False)
    along = left.T @ targets.double()
    first, last = PENALTY_POWERS
    penalties = sizes[0].square().clamp_min(1e-30) * torch.logspace(first, last, 2 * (last - first) + 1).double()
    kept = sizes.square()[:, None] / (sizes.square()[:, None] + penalties)
    # A row's error when it is left out is its residual over one minus its leverage.
    errors = (targets[:, None] - left @ (kept * along[:, None])) / (1 - left.square() @ kept)
    penalty = penalties[errors.square().sum(0).argmin()]
    return right.T @ (along * sizes / (sizes.square() + penalty))
