"""Clients that join, stay away, fail, or change places."""

from functools import partial

import gymnasium as gym
import lightning as L
import pytest
import torch

import lightning_rl as lrl
from tests.algorithms.federated.tiny import LAST, SHARED, algorithm, client_models, fit, pendulums, vector
from tests.toys import same_weights, trainer


class Fragile(gym.Wrapper):
    """A pendulum that breaks after so many steps."""

    def __init__(self, steps=10**6):
        super().__init__(gym.make("Pendulum-v1").unwrapped)
        self.steps = steps

    def step(self, action):
        self.steps -= 1
        if self.steps < 0:
            raise OSError("the arm is stuck")
        return self.env.step(action)


def fragile(*steps, **kwargs):
    return lrl.FederatedDataModule(Fragile, [{"steps": x} if x else {} for x in steps], **SHARED | kwargs)


def resume(model, data, **kwargs):
    return fit(model, data, ckpt_path=LAST, default_root_dir="run", **kwargs)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The data is not", "error:The state of")
def test_a_client_joins_from_the_servers_weights_and_ends_with_the_others():
    before = fit(default_root_dir="run")
    started = []
    note = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda _, x: started.append(vector(x.clients[2].model)))
    model = resume(None, pendulums((8, 12, 10), total_frames=80), callbacks=[note])
    assert torch.equal(started[0], vector(before))
    assert [(x.frames, int(x.counters()["stored_frames"])) for x in client_models(model)] == [
        (80, 80),
        (80, 80),
        (80, 40),
    ]
    assert (model.frames, model.updates) == (200, 32 + 32 + 12)
    assert "eval/return/client_2" in model.trainer.callback_metrics


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The state of")
def test_a_client_that_is_left_out_comes_back_with_all_that_it_had():
    def federation():
        return lrl.Federated(algorithm(), 3, private=["critics"])

    critics = vector(fit(federation(), default_root_dir="run").clients[0].model.critics)
    gone = lrl.FederatedDataModule(["Gone-v0", "Pendulum-v1"], [{"g": 8}, {"g": 12}], left_out=[0], **SHARED)
    with pytest.warns(UserWarning, match="the env of client_0 was"):
        alone = resume(federation(), type(gone)(**gone.arguments | {"total_frames": 60}))
    assert (list(alone.clients), alone.frames) == ([1], 100)
    assert torch.equal(vector(alone.actors), vector(alone.clients[1].model.actors))
    assert "eval/return/client_0" not in alone.trainer.callback_metrics

    def check(_, model):
        returned = model.clients[0].model
        assert torch.equal(vector(returned.critics), critics) and returned.counters()["stored_frames"] == 40
        assert torch.equal(vector(returned.actors), vector(alone.actors))

    with pytest.warns(UserWarning, match="the env of client_0 was"):
        callbacks = [L.pytorch.callbacks.LambdaCallback(on_train_start=check)]
        model = resume(federation(), pendulums(total_frames=80), callbacks=callbacks)
    assert (model.frames, [x.frames for x in client_models(model)]) == (140, [80, 80])


def test_a_client_leaves_and_returns_between_fits_of_one_trainer():
    model, fitter = lrl.Federated(algorithm(), 3), trainer()
    for total, left_out in ((20, []), (28, [1]), (36, [])):
        fitter.fit(model, pendulums(total_frames=total, left_out=left_out))
    assert [int(x.counters()["stored_frames"]) for x in client_models(model)] == [36, 28]
    assert "return/client_1" in model.score(pendulums())


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        pendulums,
        lambda gravities: lrl.FederatedDataModule([partial(gym.make, "Pendulum-v1", g=g) for g in gravities], **SHARED),
    ],
)
def test_clients_cannot_swap_their_envs(data):
    fit(data=data((8, 10, 12)), default_root_dir="run", max_steps=1)
    for gravities in ((8, 12, 10), (8, 12, 14)):
        with pytest.raises(lrl.UsageError, match="client_1 now has the env that client_2 had"):
            resume(None, data(gravities))
    with pytest.warns(UserWarning, match="The data is not .*client_1"):
        resume(None, data((8, 12, 12)), max_steps=2)


@pytest.mark.slow
def test_a_failing_env_stops_the_run_unless_its_client_may_be_dropped():
    with pytest.raises(OSError, match="stuck"):
        fit(data=fragile(None, 22))
    with pytest.warns(UserWarning, match="client_1 is dropped .* OSError: the arm is stuck"):
        model = fit(lrl.Federated(algorithm(), 3, drop_failed_clients=True), fragile(None, 22), default_root_dir="run")
    assert same_weights(model.actors, fit(data=fragile(None)).actors)  # It failed before the first merge.
    assert (model.frames, list(model.clients)) == (60, [0])
    with pytest.warns(UserWarning, match="The data is not"):
        mended = resume(None, fragile(None, None, total_frames=60))
    assert [int(x.counters()["stored_frames"]) for x in client_models(mended)] == [60, 40]


def test_a_client_whose_evaluation_env_fails_is_dropped_too():
    data = fragile(None, 45, eval_max_episode_steps=50)
    with pytest.warns(UserWarning, match="client_1 is dropped"):
        model = fit(lrl.Federated(algorithm(), 3, drop_failed_clients=True), data)
    metrics = model.trainer.callback_metrics
    assert metrics["eval/return"] == metrics["eval/return/client_0"] and model.clients[0].model.frames == 40


@pytest.mark.filterwarnings("ignore:client_0 is dropped")
def test_the_run_stops_when_no_client_is_left():
    with pytest.raises(lrl.RunError, match=r"No client is left.*stuck"):
        fit(lrl.Federated(algorithm(), 3, drop_failed_clients=True), fragile(22, 30))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:client_1 is dropped")
def test_a_process_goes_on_after_its_last_client_has_gone(tmp_path):
    def run(folder, **settings):
        inner = algorithm(observation_scaling="running")
        model = lrl.Federated(inner, 3, private=["head"], fine_tune_frames=4, drop_failed_clients=True)
        fitter = trainer(default_root_dir=tmp_path / folder, **settings)
        fitter.fit(model, fragile(None, 30, None, None, left_out=[3], held_out_env_kwargs=[{}]))
        return model.state_dict(), {name: x for name, x in fitter.callback_metrics.items() if "eval/" in name}

    two = run("two", devices=2, strategy="ddp_spawn" if torch.cuda.is_available() else "ddp_fork")
    torch.testing.assert_close(two, run("one"), atol=1e-5, rtol=1e-4)
