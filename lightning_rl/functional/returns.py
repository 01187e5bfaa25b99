"""Returns, advantages and bootstrapped targets. Sequences are `[batch, time, ...]`."""

import torch
from torch import Tensor


def same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would broadcast: `[n]` against `[n, 1]` gives a wrong loss and no error."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {shapes}.")


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """Return `reward + gamma * next_value`, or `reward` alone where the episode terminated.

    A time limit is no ending: a truncated step still bootstraps. All tensors have one shape.
    """
    same_shape(reward=reward, next_value=next_value, terminated=terminated)
    return reward + gamma * next_value.masked_fill(terminated, 0.0)


def discounted_returns(reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    """Return `G[t] = reward[t] + gamma * G[t + 1]`, with nothing carried back across a `done` step."""
    same_shape(reward=reward, done=done)
    steps, later = [], torch.zeros_like(reward[:, 0])
    for now, discount in zip(reward.unbind(1)[::-1], (gamma * ~done).to(reward).unbind(1)[::-1], strict=True):
        later = torch.addcmul(now, discount, later)
        steps.append(later)
    return torch.stack(steps[::-1], 1)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Return generalised advantage estimates. All tensors are `[batch, time, ...]`.

    delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
    advantage[t] = delta[t] + gamma * gae_lambda * (not done[t]) * advantage[t + 1]
    """
    same_shape(reward=reward, value=value)
    return discounted_returns(td_target(reward, next_value, terminated, gamma) - value, done, gamma * gae_lambda)


def running_returns(reward: Tensor, is_init: Tensor, before: Tensor, gamma: float) -> Tensor:
    """Return `R[t] = reward[t] + gamma * R[t - 1]`, restarting at `is_init`. `before` is `R[-1]`, `[batch, ...]`.

    Its deviation is the scale that reward normalisation divides by.
    """
    first = reward[:, :1] + gamma * before.unsqueeze(1).masked_fill(is_init[:, :1], 0.0)
    return discounted_returns(torch.cat([first, reward[:, 1:]], 1).flip(1), is_init.flip(1), gamma).flip(1)


def explained_variance(value: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return `1 - Var(target - value) / Var(target)` where `mask` is true: 1 if perfect, 0 for a constant value."""
    same_shape(value=value, target=target)
    weights = torch.ones_like(target) if mask is None else mask.to(target.dtype)
    shares = weights / weights.sum().clamp_min(1)
    error, spread = ((shares * (x - (shares * x).sum()).square()).sum() for x in (target - value, target))
    return shares.sum() - error / spread.clamp_min(1e-12)  # The shares add up to 1, or to 0 if nothing is unmasked.
