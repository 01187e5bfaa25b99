"""Federations of on-policy algorithms, and the running statistics that they pool."""

import copy

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_rl as lrl
from lightning_rl.distributed import World
from lightning_rl.federated.sharing import pool_statistics
from lightning_rl.networks.normalization import RunningMoments
from tests.algorithms.federated.tiny import LAST, SHARED, algorithm, client_models, fit, pendulums, ppo
from tests.toys import Aim, same_weights


def single(**kwargs):
    return pendulums(num_envs=1, **kwargs)


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), min_size=1, max_size=4))
def test_pooled_statistics_are_those_of_all_values(rounds):
    generator, server, seen = torch.Generator().manual_seed(0), RunningMoments(2), []
    for counts in rounds:
        clients = [copy.deepcopy(server) for _ in counts]
        for number, (client, count) in enumerate(zip(clients, counts, strict=True)):
            seen.append(torch.randn(count, 2, generator=generator) + 10 * number)
            client.update(seen[-1])
        pool_statistics(server, clients, World())
    values = torch.cat(seen)
    assert server.count == len(values)
    if len(values):
        torch.testing.assert_close(server.mean, values.mean(0), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(server.variance, values.var(0, correction=0), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("make", [ppo, lambda: algorithm(observation_scaling="running")])
def test_the_server_scales_by_every_clients_observations_unless_those_are_private(make):
    model = fit(lrl.Federated(make(), 3), single())
    server, *clients = (each.actors[0].encoder.moments for each in (model, *client_models(model)))
    assert server.count == 80 and all(same_weights(server, each) for each in clients)
    model = fit(lrl.Federated(make(), 3, private=["moments"]), single())
    counts = [each.actors[0].encoder.moments.count for each in (model, *client_models(model))]
    assert counts == [0, 40, 40]


@pytest.mark.parametrize("make", [ppo, lambda: lrl.REINFORCE(lrl.MLP((8,)), baseline=True)])
def test_one_client_equals_the_plain_algorithm(make):
    plain = fit(make(), lrl.RolloutDataModule("Pendulum-v1", num_envs=1, **SHARED))
    model = fit(lrl.Federated(make(), 1), lrl.FederatedDataModule(["Pendulum-v1"], num_envs=1, **SHARED))
    assert plain.updates >= 6
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("interval", "updates"), [(1, [4, 8, 12, 16, 20]), (5, [8, 16, 20])])
def test_a_round_ends_with_a_rollout(interval, updates):
    seen = []
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, x, *__: seen.append(x.updates // 2))
    fit(lrl.Federated(ppo(), interval), single(), callbacks=[note])
    assert seen == updates


def test_the_schedule_spans_the_rounds_of_max_steps():
    model = fit(lrl.Federated(ppo(schedule="linear", lr=0.1), 1), single(total_frames=None), max_steps=2)
    assert model.clients[0].optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5 / 8)


def test_a_stopped_run_goes_on_exactly():
    whole = fit(lrl.Federated(ppo(), 1), single())
    fit(lrl.Federated(ppo(), 1), single(), default_root_dir="run", max_steps=2)
    assert same_weights(fit(lrl.Federated(ppo(), 1), single(), ckpt_path=LAST), whole)


def test_the_server_learns_what_its_clients_do():
    model = lrl.Federated(ppo(rollout_steps=16, batch_size=128, update_epochs=8, lr=0.02), 1)
    sizes = {"num_envs": 8, "total_frames": 1280, "frames_per_epoch": 1280, "eval_episodes": 50}
    fit(model, lrl.FederatedDataModule([Aim, Aim], seed=0, **sizes))
    assert model.trainer.callback_metrics["eval/return"] > -0.1  # Aiming at the centre scores -0.33.
