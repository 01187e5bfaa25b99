"""The contract on a CUDA device. Without one, all of this is skipped."""

import pytest
import torch

import lightning_rl as lrl
from tests import runs, toys
from tests.test_contract import CASES, play, train, train_with_stops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PRECISIONS = ["32-true", "16-mixed", "bf16-mixed"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_a_run_trains_stops_resumes_and_loads_on_either_device(name, precision):
    case = CASES[name]
    model, fitter = train_with_stops(case, accelerator="cuda", precision=precision)
    assert (model.frames, fitter.callback_metrics["eval/return"].isfinite()) == (train(case)[0].frames, True)
    assert toys.same_weights(lrl.load_model(runs.LAST), model.cpu())
    for device in ("cpu", "cuda"):
        assert len(play(lrl.load_policy(runs.LAST, device=device), case.env())[1]) == 6


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "make",
    [lambda: lrl.PPO(rollout_steps=32, lr=3e-3), lambda: lrl.SAC(replay_storage="device", updates_per_frame=0.25)],
    ids=["PPO", "SAC"],
)
def test_it_learns(make, precision):
    assert toys.score(make(), toys.Aim, 6000, {"accelerator": "cuda", "precision": precision}) > -0.1
