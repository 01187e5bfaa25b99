"""Costs from `info`, and limits on their mean."""

from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import lightning_rl as lrl
from lightning_rl.algorithms.constraint import AIM, CostLimit, settled_cost
from lightning_rl.data.learner import Run
from lightning_rl.envs.episodes import Episode, mean_cost
from tests import runs, toys
from tests.compiling import fit as short_fit
from tests.plants import Heater

NET = lrl.MLP([8])
SPACES = lrl.RolloutDataModule(Heater, cost="watts").spaces


@pytest.mark.parametrize("model", [runs.ppo, partial(lrl.SAC, NET, NET), partial(lrl.REINFORCE, NET)])
@pytest.mark.parametrize("repeat", [1, 2])
def test_batches_hold_each_steps_cost(model, repeat):
    batch = toys.first_batch(model(), Heater, env_kwargs={"watts": 50}, cost="watts", action_repeat=repeat)
    torch.testing.assert_close(batch["next", "cost"], 25 * (batch["action"].clamp(-1, 1) + 1))


def test_costs_are_summed_over_several_steps_as_rewards_are():
    model = lrl.SAC(NET, NET, gamma=0.5, n_steps=3)
    batch = toys.first_batch(model, Heater, env_kwargs={"watts": 0, "standby": 4}, cost="watts")
    assert set(batch["next", "cost"].flatten().tolist()) == {4, 6, 7}
    torch.testing.assert_close(batch["next", "cost"], 4 * batch["next", "steps"])


def test_an_evaluations_cost_weighs_each_step_alike():
    episodes = [Episode(0, np.zeros(1), length, {"watts_mean": cost}) for length, cost in ((1, 1.0), (9, 0.0))]
    # The terms are 0.1 + 0.9 / 5 and 0.1 - 0.9 / 5, so the standard error is 0.18.
    assert mean_cost(episodes, SPACES) == pytest.approx({"cost": 0.1, "cost_high": 0.46})


def steer(explored, deployed, scale=1.0, shift=0.0):
    """Return the last multiplier, for costs that are functions of it."""
    limit, run = CostLimit(0.1 * scale + shift, SPACES), Run(total=400)
    for step in range(200):
        costs = torch.tensor([0.0, 2 * explored(limit.multiplier.item())]).view(1, 2, 1) * scale + shift
        limit.observe(TensorDict({"next": {"cost": costs}}, [1, 2]), run)
        if step % 10 == 9:
            limit.calibrate(deployed(limit.multiplier.item()) * scale + shift)
    return limit.multiplier.item()


@pytest.mark.parametrize("ratio", [1 / 3, 1, 3])
def test_the_multiplier_steers_the_deployed_cost_and_not_that_of_exploring(ratio):
    multiplier = steer(lambda x: 0.2 / x, lambda x: ratio * 0.2 / x)
    assert 0.5 * AIM * 0.1 < ratio * 0.2 / multiplier <= 0.11


def test_the_multiplier_is_the_same_in_any_units():
    cost = lambda multiplier: 0.2 / multiplier  # noqa: E731
    assert steer(cost, cost, scale=1e4, shift=-300) == pytest.approx(steer(cost, cost), rel=1e-3)


LEARNERS = {
    "PPO": (partial(lrl.PPO, NET, NET, gamma=0.0, lr=0.02, rollout_steps=8, batch_size=32, update_epochs=2), 4800),
    "SAC": (partial(lrl.SAC, NET, NET, gamma=0.0, lr=0.01, batch_size=32, updates_per_frame=0.25), 2000),
}


class Steady(Heater):
    """More power pays less and less, so each price of a watt has its own best power."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -((1 - float(action[0])) ** 2), *rest


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_the_best_checkpoint_keeps_the_limit_and_uses_most_of_it(name):
    make, frames = LEARNERS[name]
    data = lrl.RolloutDataModule(Steady, 4, frames, seed=0, env_kwargs={"watts": 1000}, cost="watts", eval_episodes=4)
    runs.fit(make(cost_limit=300), data, root="run")
    fresh = lrl.evaluate(runs.BEST, partial(Steady, watts=1000), episodes=50)
    assert 200 < fresh.metrics["cost"].value < 330


@pytest.mark.slow
def test_a_run_says_that_no_checkpoint_kept_the_limit():
    with pytest.warns(UserWarning, match="No evaluation kept cost_limit=-1"):
        runs.fit(runs.ppo(cost_limit=-1), runs.data(Heater, cost="watts"), root="run")
    assert runs.LAST.is_file() and not runs.BEST.exists()
    with pytest.warns(UserWarning, match="did not keep its cost_limit of -1"):
        lrl.load_policy("run")


class Trip(Heater):
    """Half of the episodes end after two steps that cost 1. The others have 38 steps that cost nothing."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        if self.steps == 1:
            self.short = self.draught > 0
        info = {"trip": float(self.short), **({"alarm": 1.0} if self.short else {})}
        return observation, reward, self.steps >= (2 if self.short else 38), False, info


def test_evaluate_gives_the_cost_that_a_limit_bounds():
    metrics = lrl.evaluate("random", Trip, episodes=10, cost="trip").metrics
    short = metrics["trip_mean"].value
    assert 0 < short < 1 and metrics["cost"].value == pytest.approx(2 * short / (2 * short + 38 * (1 - short)))
    with pytest.raises(lrl.RunError, match="cost is 'alarm'"):
        lrl.evaluate("random", lrl.RolloutDataModule(Trip, cost="alarm"), episodes=10)


@pytest.mark.parametrize(("limit", "rounds"), [(9.0, 0), (-2.0, 0), (3.4, 1), (1.5, 4)])
def test_more_episodes_are_played_while_the_limit_is_within_the_noise(limit, rounds):
    """Costs of 1 and 2 have a standard error of 0.5, and twice as many have one of 0.29."""
    pair = [Episode(0, np.zeros(1), 5, {"watts_mean": cost}) for cost in (1.0, 2.0)]
    asked = []
    settled_cost(limit, pair, lambda number: asked.append(number) or pair, SPACES)
    assert asked == list(range(rounds))


def test_an_evaluation_that_keeps_the_limit_only_within_its_noise_gives_no_best_checkpoint(monkeypatch):
    monkeypatch.setattr("lightning_rl.algorithms.constraint.FURTHER_ROUNDS", 0)

    def data():
        return runs.data(Trip, cost="trip", total_frames=24, eval_episodes=10)

    metrics = runs.fit(runs.ppo(), data()).callback_metrics
    between = (metrics["eval/cost"] + metrics["eval/cost_high"]).item() / 2
    with pytest.warns(UserWarning, match="No evaluation kept"):
        metrics = runs.fit(runs.ppo(cost_limit=between), data(), root="run").callback_metrics
    assert metrics["eval/cost"] < between and not runs.BEST.exists()


def test_a_limit_comes_with_initial_weights_only_for_the_same_cost():
    runs.fit(runs.ppo(cost_limit=2), runs.data(Heater, cost="watts"), root="run", max_steps=1)
    same = lrl.PPO(initial_weights=runs.LAST).build(SPACES)
    other = lrl.RolloutDataModule(Heater, cost="noise").spaces
    assert same.cost_limit == 2
    assert lrl.PPO(initial_weights=runs.LAST, cost_limit=None).build(other).constraint is None
    with pytest.raises(lrl.UsageError, match="is for the cost 'watts'"):
        lrl.PPO(initial_weights=runs.LAST).build(other)


@pytest.mark.slow
@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize("model", [runs.ppo, runs.replaying], ids=["PPO", "SAC"])
def test_a_traced_run_with_a_limit_and_privileged_parts_is_the_eager_one(model, monkeypatch):
    make = partial(model, lrl.SAC) if model is runs.replaying else model
    monkeypatch.setattr(lrl, "RolloutDataModule", partial(lrl.RolloutDataModule, cost="watts", privileged="draught"))
    eager, traced = (short_fit(make(cost_limit=0.3, compile=choice), Heater).model for choice in (False, True))
    assert traced.compiled_parts.in_use == {"acting", "storing", "updating"}
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: runs.fit(lrl.PPO(cost_limit=0.1), runs.data(Heater)), "needs a cost"),
        (lambda: runs.fit(lrl.SAC(cost_limit=0.1), runs.data(Heater, cost="watts", eval_episodes=0)), "eval_episodes"),
        (lambda: lrl.PPO(cost_limit=float("nan")), "cost_limit"),
        (lambda: lrl.MAPPO(cost_limit=0.1), "one agent"),
        (lambda: lrl.SAC(cost_limit=0.1, hindsight_goals=4), "hindsight_goals"),
        (lambda: lrl.Federated(lrl.PPO(cost_limit=0.1)), "cost_limit"),
        (lambda: runs.data(Heater, cost="watts", demonstrations="log.npz"), "holds no costs"),
        (lambda: runs.data(Heater, cost=["watts"]), "key of the env's info"),
    ],
)
def test_what_cannot_work_is_refused(start, message):
    with pytest.raises(lrl.UsageError, match=message):
        start()


def test_a_cost_that_info_lacks_stops_the_run_before_any_update():
    model = runs.ppo()
    with pytest.raises(lrl.RunError, match=r"cost is 'wats'.*every step's info"):
        runs.fit(model, runs.data(Heater, cost="wats", eval_episodes=0))
    assert model.updates == 0
