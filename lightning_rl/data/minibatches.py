"""Cutting a rollout into shuffled minibatches."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.spaces import Spaces
from lightning_rl.tensors import flatten, send, to_tensordict


def split_into_chunks(rollout: TensorDict, length: int | None, spaces: Spaces) -> TensorDict:
    """Turn `[envs, time]` into single steps, `[items]`, or into sequences, `[items, length]`.

    Where `length` does not divide the time, each env's last sequence is padded with masked copies of its last step.
    """
    flat = flatten(rollout)
    envs, steps = rollout.shape
    if length is None:
        return to_tensordict({key: values.flatten(0, 1) for key, values in flat.items()}, [envs * steps])
    if steps % length:
        times = torch.arange(steps + -steps % length, device=rollout["is_init"].device)
        flat = {key: values[:, times.clamp(max=steps - 1)] for key, values in flat.items()}
        for group in spaces.groups:
            flat.setdefault(group.key("mask"), torch.ones_like(flat[group.key("is_init")]))[:, steps:] = False
    chunks = {key: values.reshape(-1, length, *values.shape[2:]) for key, values in flat.items()}
    return to_tensordict(chunks, chunks["is_init",].shape[:2])


def minibatches(experience: TensorDict, items: int, rng: np.random.Generator) -> Iterator[TensorDict]:
    """Yield every item once, in random order, at least `items` at a time. None is left with a remnant of one or two."""
    flat = flatten(experience)
    order = send(rng.permutation(len(experience)), flat["is_init",].device)
    shuffled = to_tensordict({key: values.index_select(0, order) for key, values in flat.items()}, experience.shape)
    count = max(1, len(experience) // items)
    size, larger = divmod(len(experience), count)
    yield from shuffled.split([size + 1] * larger + [size] * (count - larger))
