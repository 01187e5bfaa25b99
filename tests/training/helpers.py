"""Envs and models that the tests of runs share."""

import lightning as L
import torch

import lightning_rl as lrl
from tests.envs.games import Duel
from tests.runs import data

TEAMS = {"red": "red_*", "blue": "blue_*"}


class Falling(L.Callback):
    """Makes each evaluation worse than the one before."""

    def on_validation_end(self, trainer, model):
        for name in ("eval/return", "eval/return/red"):
            trainer.callback_metrics[name] = torch.tensor(-float(model.frames))


def mappo():
    return lrl.MAPPO(lrl.MLP([8]), lrl.MLP([8]), rollout_steps=4, batch_size=8, update_epochs=1)


def duel(**options):
    return data(Duel, env_kwargs={}, **options)
