"""Checkpoints that earlier versions wrote still open. `tests/fixtures/make_checkpoints.py` made them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lightning_rl as lrl
from lightning_rl.checkpoints.format import FORMAT
from lightning_rl.checkpoints.resume import changed_arguments
from lightning_rl.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


def every(pattern):
    return pytest.mark.parametrize(
        "path", sorted(FIXTURES.glob(f"format_*/{pattern}")), ids=lambda path: f"{path.parent.name}/{path.stem}"
    )


def in_order(action):
    return list(action.values()) if isinstance(action, dict) else action


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_every_format_has_fixtures(number):
    assert all(list((FIXTURES / f"format_{number}").glob(pattern)) for pattern in ("*.ckpt", "stopped_*"))


@pytest.mark.slow
@every("*.ckpt")
def test_a_policy_acts_as_it_did(path):
    policy, expected = lrl.load_policy(path), json.loads(path.with_name("actions.json").read_text())[path.stem]
    for observation, action in zip(expected["observations"], expected["actions"], strict=True):
        np.testing.assert_allclose(in_order(policy(observation)), in_order(action), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@every("stopped_*")
def test_a_stopped_run_goes_on_from_its_checkpoint_alone(path, capfd, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the command sets is undone.
    last = shutil.copytree(path, Path("run")) / "checkpoints/last.ckpt"
    assert lrl.load_model(last).frames == 32
    assert main(["fit", "--ckpt_path", str(last), "--trainer.accelerator", "cpu"]) == 0
    model = lrl.load_model(last)
    assert (model.frames, model.updates) == (72, {"PPO": 36, "DDPG": 28}[type(model).__name__])
    assert "refilled" not in capfd.readouterr().err


def test_a_network_saved_before_it_gained_an_argument_counts_as_having_the_default():
    saved = lrl.PPO(actor=lrl.MLP([8])).describe()
    del saved["init_args"]["actor"]["init_args"]["batch_norm"]
    assert changed_arguments(lrl.PPO(actor=lrl.MLP([8])), {"model": saved}) == []
    assert changed_arguments(lrl.PPO(actor=lrl.MLP([8], batch_norm=True)), {"model": saved}) == ["actor"]
