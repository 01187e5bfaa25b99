"""The contract on a CUDA device. Without one, all of this is skipped."""

import pytest
import torch
from lightning_utilities import apply_to_collection

import lightning_rl as lrl
from tests import runs, toys
from tests.test_contract import CASES, play, train, train_with_stops
from tests.training.test_compiled import MODELS, assert_same_as_eager

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PRECISIONS = ["32-true", "16-mixed", "bf16-mixed"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_a_run_trains_stops_resumes_and_loads_on_either_device(name, precision):
    case = CASES[name]
    model, fitter = train_with_stops(case, accelerator="cuda", precision=precision)
    assert (model.frames, fitter.callback_metrics["eval/return"].isfinite()) == (train(case)[0].frames, True)
    assert toys.same_weights(lrl.load_model(runs.LAST), model.cpu())
    for path in runs.LAST.parent.rglob("*.*"):
        devices = set()
        apply_to_collection(
            torch.load(path), torch.Tensor, lambda tensor, devices=devices: devices.add(tensor.device.type)
        )
        assert devices == {"cpu"}, path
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


@pytest.mark.parametrize("name", ["ppo", "ppo-beta-lstm", "mappo", "td3", "sac", "dqn", "vdn"])
def test_a_cuda_graph_gives_the_eager_weights(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same_as_eager(*MODELS[name], accelerator="cuda")


def test_a_diverging_loss_is_blamed_and_not_the_env():
    model = runs.replaying()
    sound = model.loss
    model.loss = lambda batch: sound(batch) * torch.nan
    with pytest.raises(lrl.RunError, match="The loss or its gradient became nan"):
        runs.fit(model, runs.data("Pendulum-v1", env_kwargs={}, frames_per_epoch=72), accelerator="cuda")


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.SAC])
def test_a_shared_encoder_and_plain_modules_train_and_answer_questions(algorithm):
    make = runs.ppo if algorithm is lrl.PPO else lambda **given: runs.replaying(lrl.SAC, **given)
    model = make(encoder=torch.nn.Linear(2, 8).cuda(), critic=torch.nn.LazyLinear(8))
    assert len(runs.fit(model, accelerator="cuda").predict(model, runs.data())) == 2
    seen = torch.randn(5, 2).numpy()
    on_cpu = model.value_of(seen), model.policy()(seen)
    torch.testing.assert_close((model.cuda().value_of(seen), model.policy()(seen)), on_cpu, atol=1e-4, rtol=1e-3)
