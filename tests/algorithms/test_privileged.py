"""Parts of an observation that critics see, and actors never."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from tests import cases, runs, toys
from tests.plants import Heater

NET = lrl.MLP([16])
GAUGE = np.float32([0.1, 0.2])
HIDDEN = {"privileged": ["draught"]}
MODELS = {
    "PPO": lambda: lrl.PPO(NET, NET, gamma=0.0, lr=0.02, rollout_steps=16, batch_size=32, update_epochs=4),
    "REINFORCE": lambda: lrl.REINFORCE(NET, NET, gamma=0.0, lr=0.03, baseline=True),
    "TD3": lambda: lrl.TD3(NET, NET, gamma=0.0, lr=0.01, updates_per_frame=0.15, batch_size=32),
}


def seen(draught):
    return {"gauge": GAUGE, "draught": np.float32([100 * draught])}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_critic_learns_from_a_part_that_the_policy_does_not_take(name):
    model = MODELS[name]()
    runs.fit(model, runs.data(Heater, total_frames=800, frames_per_epoch=800, **HIDDEN), root="run")
    assert model.value_of(seen(0.5)) - model.value_of(seen(-0.5)) == pytest.approx(1, abs=0.25)
    policy = lrl.load_policy(runs.LAST)
    assert policy(seen(0.5)) == policy(seen(np.nan)) == policy({"gauge": GAUGE})


def test_batches_hold_the_newest_privileged_frame_under_state():
    batch = toys.first_batch(lrl.SAC(NET, NET), Heater, frame_stack=3, **HIDDEN)
    assert list(batch["observation"].keys()) == ["gauge"]
    assert batch["observation", "gauge"].shape[1:] == (3, 2)
    power = (batch["action"] + 1) / 2
    torch.testing.assert_close(batch["next", "reward"], power + batch["state", "draught"] / 100)
    assert batch["next", "state", "draught"].shape == (len(batch), 1)


class WithState(toys.Team):
    def state(self):
        return np.float32([1, 2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("team", [toys.Team, WithState])
@pytest.mark.parametrize("algorithm", [partial(lrl.MAPPO, **cases.ON_POLICY), partial(lrl.MADDPG, **cases.REPLAY)])
def test_each_agents_critic_sees_the_privileged_parts_of_all(algorithm, team):
    model = algorithm(NET, NET)
    runs.fit(model, runs.data(partial(team, Heater), **HIDDEN))
    state = np.float32([1, 2, 3]) if team is WithState else None
    values = [model.value_of({"robot_0": seen(0), "robot_1": seen(x)}, state=state)["robot_0"] for x in (-1, 1)]
    assert values[0] != values[1]
    assert model.policy()({"robot_0": {"gauge": GAUGE}}).keys() == {"robot_0"}


@pytest.mark.slow
def test_earlier_versions_play_without_the_privileged_parts():
    model = lrl.MAPPO(NET, NET, **cases.ON_POLICY)
    runs.fit(model, runs.data(partial(toys.Team, Heater), opponent_pool=2, opponent_share=1.0, **HIDDEN))
    assert model.spaces.privileged == ("draught",) and model.updates > 0


def test_a_batched_simulators_critic_part_needs_only_its_name():
    def simulator(num_envs):
        def one():
            space = gym.spaces.Dict(policy=Heater.observation_space["gauge"], critic=gym.spaces.Box(-1e3, 1e3, (1,)))
            parts = lambda x: {"policy": x["gauge"], "critic": x["draught"]}  # noqa: E731
            return gym.wrappers.TransformObservation(Heater(), parts, space)

        return gym.vector.SyncVectorEnv([one] * num_envs)

    model = runs.ppo()
    runs.fit(model, runs.data(simulator, env_kwargs={}, privileged=["critic"], cost="watts"))
    assert model.actors[0].encoder.shape.vector == 2
    assert model.central.state_encoder.moments.variance > 1000


def heater_log():
    env, episodes = Heater(), []
    for number in range(20):
        actions = np.float32(np.random.default_rng(number).uniform(-1, 1, (7, 1)))
        steps = [(env.reset(seed=number)[0], 0.0), *(env.step(action)[:2] for action in actions)]
        observations = {key: np.stack([step[0][key] for step in steps]) for key in ("gauge", "draught")}
        episodes.append({"observations": observations, "actions": actions, "rewards": [x[1] for x in steps[1:]]})
    return episodes


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, Heater])
def test_a_logs_privileged_parts_reach_the_critic(env):
    model = lrl.IQL(NET, NET, gamma=0.0, lr=0.01, batch_size=32)
    runs.fit(model, lrl.TrajectoryDataModule(heater_log(), env, seed=0, updates_per_epoch=99, **HIDDEN), max_steps=99)
    values = [model.value_of(seen(draught), np.float32([0])) for draught in (-0.5, 0.5)]
    assert values[1] - values[0] == pytest.approx(1, abs=0.25)
    assert model.policy()({"gauge": GAUGE}).shape == (1,)


def test_demonstrations_bring_their_privileged_parts():
    batch = toys.first_batch(lrl.SAC(NET, NET), Heater, demonstrations=heater_log(), **HIDDEN)
    torch.testing.assert_close(batch["next", "reward"], (batch["action"] + 1) / 2 + batch["state", "draught"] / 100)


@pytest.mark.slow
def test_an_export_takes_no_privileged_part():
    model = runs.ppo()
    runs.fit(model, runs.data(Heater, **HIDDEN), max_steps=1)
    lrl.export_policy(model.policy(), "policy.pt2")
    assert len(torch.export.load("policy.pt2").graph_signature.user_inputs) == 1


class Switch(Heater):
    action_space = gym.spaces.Discrete(2)


@pytest.mark.parametrize(
    ("model", "env", "names", "message"),
    [
        (lrl.PPO, Heater, ["draugt"], "draught"),
        (lrl.PPO, Heater, ["draught", "gauge"], "nothing to observe"),
        (lrl.PPO, toys.Aim, ["draught"], "Make it a Dict"),
        (lrl.DQN, Switch, ["draught"], "acts by its critic"),
        (lrl.REINFORCE, Heater, ["draught"], "baseline=True"),
        (partial(lrl.MAPPO, critic_view="local"), partial(toys.Team, Heater), ["draught"], "critic_view"),
    ],
)
def test_what_cannot_work_is_refused(model, env, names, message):
    with pytest.raises(lrl.UsageError, match=message):
        runs.fit(model(), runs.data(env, privileged=names))
