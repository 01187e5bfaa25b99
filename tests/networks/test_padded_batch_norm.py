"""BatchNorm never counts the padding of sequences."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lightning_rl as lrl
from lightning_rl.algorithms import interface
from tests import runs, toys

NORMED = lrl.MLP([4], batch_norm=True)
BEFORE = lrl.GRU(4, before=NORMED)
LOG = [{"observations": np.arange(4.0), "actions": np.linspace(0, 1, 4), "rewards": np.ones(4)}] * 2
TEAM = partial(runs.data, partial(toys.Team, toys.Match), env_kwargs={})
CASES = {
    "PPO": (partial(runs.ppo, actor=BEFORE), runs.data),
    "the other network": (partial(runs.ppo, actor=lrl.GRU(4), critic=NORMED), runs.data),
    "an encoder": (partial(runs.replaying, lrl.SAC, critic=lrl.GRU(4), encoder=NORMED), runs.data),
    "REINFORCE": (partial(lrl.REINFORCE, BEFORE), runs.data),
    "VDN": (partial(lrl.VDN, BEFORE), TEAM),
    "BC": (partial(lrl.BC, BEFORE), partial(lrl.TrajectoryDataModule, LOG)),
    "IQL": (partial(lrl.IQL, BEFORE), partial(lrl.TrajectoryDataModule, LOG)),
}


@pytest.mark.parametrize(("model", "data"), CASES.values(), ids=CASES)
def test_batch_norm_beside_memory_is_refused(model, data):
    with pytest.raises(lrl.UsageError, match="BatchNorm would count the padding"):
        runs.fit(model(), data(), max_steps=1)


def test_a_frozen_one_is_allowed():
    before = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    model = runs.replaying(actor=lrl.GRU(4, before=before))
    runs.fit(model, runs.data(total_frames=32))
    assert model.updates and not before[1].running_mean.any()


def test_a_stored_run_loads_and_resumes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(interface, "refuse_batch_norm_with_memory", lambda model: None)
        runs.fit(runs.ppo(actor=BEFORE), runs.data(total_frames=8), root="run")
    assert np.isfinite(lrl.load_policy("run")([0.1, 0.2])).all()
    model = runs.ppo(actor=BEFORE)
    runs.fit(model, runs.data(total_frames=16), runs.LAST, root="run")
    assert model.frames == 16


def test_reinforce_shows_it_only_the_real_steps_of_uneven_episodes():
    layer, rows = nn.BatchNorm1d(4), []
    layer.register_forward_hook(lambda layer, inputs, _: rows.extend(inputs[0] if layer.training else ()))
    model = lrl.REINFORCE(nn.Sequential(layer))
    runs.fit(model, lrl.RolloutDataModule("CartPole-v1", seed=0, eval_episodes=0), max_steps=1)
    assert len(rows) == len(torch.stack(rows).unique(dim=0)) == model.frames
