"""Private parts and fine-tuning, which give each client a policy of its own."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

import lightning_rl as lrl
from lightning_rl.cli import main
from tests.algorithms.federated.tiny import LAST, algorithm, client_models, fit, pendulums, vector
from tests.toys import same_weights, trainer

SEEN = np.float32([0.6, 0.8, -2])


def with_held_out(**kwargs):
    return pendulums(held_out_env_kwargs=[{"g": 5}], **kwargs)


def logged(model):
    return {name.removeprefix("eval/"): value.item() for name, value in model.trainer.callback_metrics.items()}


@pytest.mark.slow
@pytest.mark.parametrize("targets", [False, True])
def test_private_parts_are_what_a_client_learns_alone_and_never_reach_the_server(targets):
    start = algorithm().build(pendulums().spaces)
    alone = client_models(fit(lrl.Federated(start, None)))
    model = fit(lrl.Federated(start, 12, targets, private=["critics"]), default_root_dir="run")
    for merged, own in zip(client_models(model), alone, strict=True):
        assert same_weights(merged.critics, own.critics)
        assert same_weights(merged.targets["critics"], own.targets["critics"])
        torch.testing.assert_close(vector(merged.actors), (vector(alone[0].actors) + vector(alone[1].actors)) / 2)
    server = lrl.load_model(LAST)
    assert same_weights(server.critics, start.critics)
    assert same_weights(server.targets["critics"], start.targets["critics"])
    assert server.policy()(SEEN) == model.clients[1].model.policy()(SEEN)
    with pytest.raises(lrl.UsageError, match="server gives no values"):
        server.value_of(SEEN)


def test_with_a_private_head_each_client_plays_its_own_policy(capsys):
    data = with_held_out()
    model = fit(lrl.Federated(algorithm(lr=0.05), 3, private=["head"]), data, default_root_dir="run")
    one, other = clients = [lrl.load_model(f"run/checkpoints/clients/client_{number}.ckpt") for number in (0, 1)]
    assert same_weights(one.actors[0].tower.body, other.actors[0].tower.body)
    assert one.policy()(SEEN) != other.policy()(SEEN)
    expected = {f"return/client_{n}": x.score(data.clients[n])["return"] for n, x in enumerate(clients)}
    expected["held_out_return"] = np.mean([x.score(data.held_out[0])["return"] for x in clients])
    expected |= {"own_policies": 1, "held_out_own_policies": 1}
    assert {name: logged(model)[name] for name in expected} == pytest.approx(expected)
    with pytest.raises(lrl.UsageError, match="server has no policy"):
        lrl.load_policy(LAST)
    assert main(["evaluate", LAST]) == 2 and "clients/client_0.ckpt" in capsys.readouterr().err
    steps = trainer().predict(model, data)[1]
    np.testing.assert_allclose(steps["actions"][0], other.policy()(steps["observations"][0]), atol=1e-6)


class Thrifty(gym.Wrapper):
    """Pays for nothing but a small torque."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, -abs(float(action[0])), *rest


@pytest.mark.slow
def test_the_clients_that_earned_the_best_score_are_kept_with_it():
    class Spoil(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                for each in client_models(model):
                    each.actors[0].tower.head.bias.data.fill_(100)

    def costly():
        return pendulums(wrappers=[Thrifty])

    model = fit(lrl.Federated(algorithm(), 3, private=["head"]), costly(), default_root_dir="run", callbacks=[Spoil()])
    last, best = logged(model)["return"], model.trainer.checkpoint_callback.best_model_score.item()
    assert best > last + 1
    for path, expected in ((LAST, last), ("run/checkpoints/best.ckpt", best)):
        (scores,) = trainer().validate(model, costly(), ckpt_path=path, verbose=False)
        assert (scores["eval/return"], scores["eval/own_policies"]) == pytest.approx((expected, 1))


@pytest.mark.parametrize(("interval", "own"), [(None, 1), (3, 0)])
def test_independent_clients_all_play_the_held_out_envs(interval, own):
    data = with_held_out()
    model = fit(lrl.Federated(algorithm(lr=0.05), interval), data)
    first, second = (each.score(data.held_out[0])["return"] for each in client_models(model))
    assert (first != second) == own
    assert logged(model)["held_out_return"] == pytest.approx((first + second) / 2, abs=1e-5)
    assert logged(model)["own_policies"] == logged(model)["held_out_own_policies"] == own


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "participation"), [(3, 1), (100, 1), (3, 0.5)])
def test_fine_tuning_follows_the_last_merge(interval, participation):
    def federation(**kwargs):
        return lrl.Federated(algorithm(), interval, participation=participation, **kwargs)

    short = fit(federation(), pendulums(total_frames=32))
    model = fit(federation(fine_tune_frames=8), with_held_out(), default_root_dir="run")
    assert torch.equal(vector(model.actors, model.critics), vector(short.actors, short.critics))
    assert [(each.frames, each.updates) for each in client_models(model)] == [(40, 12)] * 2
    files = [LAST, *(f"run/checkpoints/clients/client_{number}.ckpt" for number in (0, 1))]
    assert len({lrl.load_policy(file)(SEEN).item() for file in files}) == 3
    assert (logged(model)["own_policies"], logged(model)["held_out_own_policies"]) == (1, 0)


def test_private_parts_outlast_a_new_trainer():
    model = fit(lrl.Federated(algorithm(lr=0.05), 3, private=["critics"]))
    before = [vector(each.critics) for each in client_models(model)]
    started = []
    note = L.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: started.extend(vector(each.critics) for each in client_models(model))
    )
    fit(model, callbacks=[note], max_steps=1)
    torch.testing.assert_close(started, before, atol=0, rtol=0)


def test_a_private_batch_norm_is_allowed():
    critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = fit(lrl.Federated(algorithm(critic=critic), 3, private=["critics.0.0.tower.body"]))
    server, one, other = (x.critics[0][0].tower for x in (model, *client_models(model)))
    assert same_weights(one.head, other.head) and not same_weights(one.body, other.body)
    assert not any(x.running_mean.any() for x in server.modules() if isinstance(x, nn.BatchNorm1d))
