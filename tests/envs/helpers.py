"""Stepping a batch of envs with no algorithm."""

from contextlib import closing
from io import BytesIO

import numpy as np
import torch

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.history import History
from lightning_rl.envs.making import EnvMaker


def opened(env, num_envs=2, seed=0, **recipe):
    return closing(EnvMaker(env, **recipe).open(num_envs, seed))


def play(envs, steps, history=None, seed=0):
    """Take seeded random actions, and return each outcome as `[time, envs, ...]`."""
    random, outcomes = np.random.default_rng(seed), []
    for _ in range(steps):
        actions = {}
        for group in envs.spaces.groups:
            shape, action = (envs.num_envs, *group.agent_shape, group.action.size), group.action
            drawn = random.uniform(-1, 1, shape) if action.continuous else random.integers(action.choices, size=shape)
            actions[group.key("action")] = drawn
        envs.step(actions)
        if history is not None:
            history.add(actions)
        outcomes.append({key: as_numpy(values).copy() for key, values in envs.outcome.items()})
    return {key: np.stack([outcome[key] for outcome in outcomes]) for key in outcomes[0]}


def same(one, other):
    return all(np.array_equal(one[key], other[key]) for key in one)


def stored(history):
    """Return a history's state as it comes back from a checkpoint."""
    torch.save(history.state_dict(), file := BytesIO())
    return torch.load(BytesIO(file.getvalue()), weights_only=True)


def resumes_exactly(env, steps=7, change=lambda state: state, **recipe):
    with opened(env, **recipe) as whole, opened(env, **recipe) as resumed:
        play(whole, steps, history := History(whole))
        restored = History(resumed).restore(change(stored(history)))
        return restored and same(play(whole, steps, seed=1), play(resumed, steps, seed=1))
