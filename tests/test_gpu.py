"""The checks of a second device on CUDA. Without it, all of this is skipped."""

import pytest
import torch

import lightning_rl as lrl
from tests import toys
from tests.cases import CASES
from tests.compiling import MODELS, assert_same_as_eager
from tests.second_device import checks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
every_precision = pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])


@every_precision
@pytest.mark.parametrize("name", CASES)
def test_a_run_trains_stops_resumes_and_loads_on_either_device(name, precision):
    checks.a_run_trains_stops_resumes_and_loads_on_either_device("cuda", name, precision)


@every_precision
@pytest.mark.parametrize("name", checks.ON_DEVICE)
def test_an_env_on_the_device_trains_and_is_evaluated(name, precision):
    checks.an_env_on_the_device_trains_and_is_evaluated("cuda", name, precision)


@every_precision
@pytest.mark.parametrize(
    "make",
    [lambda: lrl.PPO(rollout_steps=32, lr=3e-3), lambda: lrl.SAC(replay_storage="device", updates_per_frame=0.25)],
    ids=["PPO", "SAC"],
)
def test_it_learns(make, precision):
    assert toys.score(make(), toys.Aim, 6000, {"accelerator": "cuda", "precision": precision}) > -0.1


@pytest.mark.parametrize("name", ["ppo", "ppo-beta-lstm", "mappo", "td3", "sac", "dqn", "vdn"])
def test_a_cuda_graph_gives_the_eager_weights(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same_as_eager(*MODELS[name], accelerator="cuda")


def test_accumulated_gradients_from_a_cuda_graph_give_the_eager_weights():
    assert_same_as_eager(*MODELS["ppo"], accelerator="cuda", accumulate_grad_batches=3)


def test_a_diverging_loss_is_blamed_and_not_the_env():
    checks.a_diverging_loss_is_blamed_and_not_the_env("cuda")


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.SAC])
def test_a_shared_encoder_and_plain_modules_train_and_answer_questions(algorithm):
    checks.a_shared_encoder_and_plain_modules_train_and_answer_questions("cuda", algorithm)
