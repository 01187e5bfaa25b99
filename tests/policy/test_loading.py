"""A policy is loaded from its own description whenever that gives the model's policy, whoever wrote the classes."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.checkpoints.policies import rebuild_policy
from tests import runs
from tests.release.stored_runs import RUNS

SEEN = np.float32([0.5, -0.5, 2])


def save(cls):
    model = cls(lrl.MLP([8])).build(lrl.RolloutDataModule("Pendulum-v1").spaces)
    torch.save({"state_dict": model.state_dict(), "lightning_rl": model.description()}, "saved.ckpt")
    return model


class Passing(lrl.PPO):
    def build_networks(self, spaces):
        super().build_networks(spaces)

    def policy(self, deterministic=True):
        return super().policy(deterministic)


class OtherLayer(lrl.PPO):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.actors[0].tower.body[1] = torch.nn.Softsign()


class Hooked(lrl.PPO):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.actors[0].tower.body.register_forward_hook(lambda layer, inputs, outputs: outputs + 1)


class OtherWeights(lrl.PPO):
    def policy(self, deterministic=True):
        policy = super().policy(deterministic)
        policy.actors[0].tower.head.bias += 0.5
        return policy


@pytest.mark.slow
def test_a_subclass_that_only_calls_super_loads_with_neither_itself_nor_lightning():
    expected = save(Passing).policy()(SEEN)
    program = (
        f"import sys, lightning_rl as lrl; print(lrl.load_policy('saved.ckpt')({SEEN.tolist()})[0]);"
        "assert not {'lightning', 'torchrl'} & set(sys.modules)"
    )
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert float(child.stdout) == pytest.approx(expected[0])


@pytest.mark.parametrize("cls", [OtherLayer, Hooked, OtherWeights])
def test_a_subclass_that_changes_its_policy_loads_with_the_change(cls):
    model = save(cls)
    assert rebuild_policy(read_checkpoint("saved.ckpt")) is None
    np.testing.assert_array_equal(lrl.load_policy("saved.ckpt")(SEEN), model.policy()(SEEN))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_training_leaves_a_policy_that_loads_without_its_model(name):
    model, _ = RUNS[name].fit()
    has_policy = not isinstance(model, lrl.Federated) or model.shares_policy
    assert (rebuild_policy(read_checkpoint(runs.LAST)) is not None) == has_policy
