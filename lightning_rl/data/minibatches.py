"""Cutting a rollout into shuffled minibatches."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.replay.sampler import Choice, Draw, Source
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Array, Tensors, flatten, send, to_tensordict

ITEMS = ("items",)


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


def minibatches(experience: TensorDict, items: int, rng: np.random.Generator, passes: int = 1) -> Iterator[Draw]:
    """In each pass, yield every item once, in random order and at least `items` at a time, so with no remnant."""
    flat = Source(flatten(experience))
    device = flat["is_init",].device
    total, *others = experience.shape
    count = max(1, total // items)
    size, larger = divmod(total, count)
    ends = list(itertools.accumulate([size + 1] * larger + [size] * (count - larger), initial=0))
    for _ in range(passes):
        order: Array = rng.permutation(total)
        if device.type != "cpu":
            order = send(order, device)
        for start, end in itertools.pairwise(ends):
            yield Draw((end - start, *others), {ITEMS: order[start:end]}, _read_items, flat)


def _read_items(choice: Choice, experience: Tensors) -> Tensors:
    items = torch.as_tensor(choice[ITEMS])
    return {key: values.index_select(0, items) for key, values in experience.items()}
