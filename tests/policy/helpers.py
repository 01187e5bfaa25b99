"""What the tests of policies share."""

from functools import partial

import torch

import lightning_rl as lrl
from tests import toys

AIM = partial(toys.Aim, length=7)


def shaken(model, env=AIM, **arguments):
    model.build(lrl.RolloutDataModule(env, **arguments).spaces)
    for weights in model.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    return model
