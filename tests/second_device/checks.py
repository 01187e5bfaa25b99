"""What has to hold on a second device. Each check runs on the emulated one, and on CUDA if there is any."""

import pytest
import torch
from lightning_utilities import apply_to_collection

import lightning_rl as lrl
from tests import runs, toys
from tests.cases import CASES, outcome, play, train, train_with_stops
from tests.tensor_toys import Relay, TensorCounting

PENDULUMS = "lightning_rl/BatchedPendulum-v0"
# Runs whose envs, and replay, live on the learner's device.
ON_DEVICE = {
    "ppo": (runs.ppo, PENDULUMS),
    "recurrent sac": (
        lambda: runs.replaying(lrl.SAC, actor=lrl.GRU(4), sequence_length=2, burn_in=1, replay_storage="device"),
        PENDULUMS,
    ),
    "mappo with masks": (lambda: lrl.MAPPO(lrl.GRU(4), rollout_steps=4, batch_size=8, sequence_length=2), Relay),
    "dqn on a vector env": (lambda: runs.replaying(lrl.DQN, replay_storage="device"), TensorCounting),
}


def a_run_trains_stops_resumes_and_loads_on_either_device(device, name, precision, exact=False):
    case, where = CASES[name], {"accelerator": device, "precision": precision}
    model, fitter = train_with_stops(case, **where)
    got, expected = outcome(model, fitter), outcome(*(train(case, **where) if exact else train(case)))
    assert (got["step"], got["frames"], got["score"].isfinite()) == (expected["step"], expected["frames"], True)
    assert not exact or toys.same_weights(got, expected)
    assert toys.same_weights(lrl.load_model(runs.LAST), model.cpu())
    for path in runs.LAST.parent.rglob("*.*"):
        devices = set()
        apply_to_collection(torch.load(path), torch.Tensor, lambda x, devices=devices: devices.add(x.device.type))
        assert devices == {"cpu"}, path
    here, there = (play(lrl.load_policy(runs.LAST, device=each), case.env())[1] for each in ("cpu", device))
    torch.testing.assert_close(there, here, atol=1e-3, rtol=1e-3)


def an_env_on_the_device_trains_and_is_evaluated(device, name, precision):
    make, env = ON_DEVICE[name]
    limit = {"max_episode_steps": 5} if env is PENDULUMS else {}
    watch = runs.Watch(lambda trainer, model, batch: {x.device.type for x in batch.values(True, True)})
    module = runs.data(env, env_kwargs={}, **limit)
    fitter = runs.fit(make(), module, accelerator=device, precision=precision, callbacks=[watch])
    assert set.union(*watch.seen) == {device} == {module.stream.collector._makers[0].local.device.type}
    assert fitter.callback_metrics["eval/return"].isfinite() and fitter.callback_metrics["train/return"].isfinite()


def a_diverging_loss_is_blamed_and_not_the_env(device):
    for model in (runs.replaying(), runs.ppo()):
        model.loss = lambda batch, sound=model.loss: sound(batch) * torch.nan
        with pytest.raises(lrl.RunError, match="The loss or its gradient became nan"):
            runs.fit(model, runs.data("Pendulum-v1", env_kwargs={}, frames_per_epoch=72), accelerator=device)


def a_shared_encoder_and_plain_modules_train_and_answer_questions(device, algorithm):
    make = runs.ppo if algorithm is lrl.PPO else lambda **given: runs.replaying(lrl.SAC, **given)
    model = make(encoder=torch.nn.Linear(2, 8).to(device), critic=torch.nn.LazyLinear(8))
    assert len(runs.fit(model, accelerator=device).predict(model, runs.data())) == 2
    seen = torch.randn(5, 2).numpy()
    on_cpu = model.value_of(seen), model.policy()(seen)
    torch.testing.assert_close((model.to(device).value_of(seen), model.policy()(seen)), on_cpu, atol=1e-4, rtol=1e-3)
