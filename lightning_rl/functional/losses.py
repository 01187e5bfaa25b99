"""Losses. Each returns one value per element, for `masked_mean` to reduce."""

import torch
from torch import Tensor

from lightning_rl.functional.returns import same_shape


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Average `values` where `mask` is true, or everywhere without one. An all-false mask gives 0."""
    if mask is None:
        return values.mean()
    same_shape(values=values, mask=mask)
    return torch.where(mask, values, 0.0).sum() / mask.sum().clamp_min(1)


def standardize(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return `(values - mean) / deviation` over the unmasked elements. A single element gives 0."""
    if mask is None:
        deviation, mean = torch.std_mean(values, correction=0)
        return (values - mean) / (deviation + 1e-8)
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """Return PPO's `-min(ratio * advantage, clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)`."""
    same_shape(ratio=ratio, advantage=advantage)
    cost = -advantage
    free, held = ratio * cost, ratio.detach().clamp(1 - clip_range, 1 + clip_range) * cost
    return torch.where(held > free, held, free)  # `maximum` and `clamp` take five times the operations on the way back.


def value_error(value: Tensor, target: Tensor, old_value: Tensor, clip_range: float | None) -> Tensor:
    """Return `(value - target)^2`, or the larger of that and the error of `value` held near `old_value`."""
    same_shape(value=value, target=target, old_value=old_value)
    error = torch.nn.functional.mse_loss(value, target, reduction="none")
    if clip_range is None:
        return error
    held = old_value + (value - old_value).clamp(-clip_range, clip_range)
    return torch.maximum(error, (held - target).square())


def td_error(values: Tensor, target: Tensor) -> Tensor:
    """Return `sum_j (values[j] - target)^2`, for the values of several critics along the first axis."""
    if values.shape[1:] != target.shape:
        raise ValueError(f"values must be [critics, *{tuple(target.shape)}], not {tuple(values.shape)}.")
    return (values - target).square().sum(0)


def expectile_error(value: Tensor, target: Tensor, expectile: float) -> Tensor:
    """Return `|expectile - [target < value]| * (target - value)^2`, whose mean is least at that expectile of target."""
    same_shape(value=value, target=target)
    error = target - value
    return torch.where(error < 0, 1 - expectile, expectile) * error.square()


def advantage_weight(advantage: Tensor, beta: float, largest: float) -> Tensor:
    """Return `min(exp(beta * advantage), largest)`, an action's weight in advantage-weighted regression."""
    return (beta * advantage).exp().clamp_max(largest)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Return `ratio - 1 - log(ratio)`, whose mean estimates KL(old, new) without bias and is never negative."""
    return log_ratio.expm1() - log_ratio


def window_priority(error: Tensor, mask: Tensor | None, mix: float) -> Tensor:
    """Return `mix * max|error| + (1 - mix) * mean|error|` over each window's unmasked steps, as `[batch]`."""
    size = error.abs().flatten(1)
    valid = torch.ones_like(size, dtype=torch.bool) if mask is None else mask.flatten(1)
    size = torch.where(valid, size, 0.0)
    return mix * size.amax(1) + (1 - mix) * size.sum(1) / valid.sum(1).clamp_min(1)
