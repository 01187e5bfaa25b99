"""Setting a replay algorithm's networks by hand, watching its weights, and drawing from what it has stored."""

import copy
import math
from itertools import pairwise

import numpy as np
import torch

import lightning_rl as lrl
from tests.toys import Aim, same_weights, trainer

SMALL = {"actor": lrl.MLP([32]), "critic": lrl.MLP([32, 32]), "batch_size": 64, "lr": 3e-3}
GAMMA = 0.5


def shake(model):
    for weights in model.parameters():
        weights.data += 0.2 * torch.randn_like(weights)


def constant(tower, *values):
    tower.head.weight.data.zero_()
    tower.head.bias.data = torch.tensor(values)


def snapshots(model, steps):
    """Return the weights before the first update and after each."""
    seen, after_update = [], model.after_update
    model.build(lrl.RolloutDataModule(Aim).spaces)
    seen.append(copy.deepcopy(model.state_dict()))
    model.after_update = lambda: (after_update(), seen.append(copy.deepcopy(model.state_dict())))
    trainer(max_steps=steps).fit(model, lrl.RolloutDataModule(Aim, total_frames=400, seed=0))
    return seen


def moves(seen, prefix):
    parts = [
        {name: value for name, value in each.items() if name.startswith(prefix) and "epsilon" not in name}
        for each in seen
    ]
    return [not same_weights(before, after) for before, after in pairwise(parts)]


def gives(tower, *probabilities):
    constant(tower, *(math.log(max(share, 1e-30)) for shares in probabilities for share in shares))


def after(model, env, frames=120, **options):
    """Collect, and return the DataModule with its envs still open."""
    data = lrl.RolloutDataModule(env, **{"num_envs": 3, "total_frames": frames, "seed": 0} | options)
    batches = data.batches(model.build(data.spaces))
    next(batches)
    data.kept_open = batches
    return data


def sac(frames=120, **arguments):
    small = {"actor": lrl.MLP([4]), "critic": lrl.MLP([4]), "gamma": GAMMA, "prefill_frames": frames - 1}
    return lrl.SAC(**small | {"hindsight_goals": 4} | arguments)


def draw(model, count=400):
    return model.sampler.sample(count, np.random.default_rng(0))
