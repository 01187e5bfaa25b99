"""Third-party simulators: their seeds, resets and step limits."""

import warnings

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from pettingzoo.classic import rps_v2
from torchrl.envs import GymEnv, PettingZooWrapper, StepCounter, TransformedEnv

import lightning_rl as lrl
from lightning_rl.envs.history import History
from lightning_rl.envs.making import EnvMaker
from lightning_rl.seeding import derive_seed
from tests.envs.helpers import opened, play, resumes_exactly, same, stored
from tests.runs import fit
from tests.toys import Counting, Team


def test_ale_loads_its_rom_once_and_plays_the_episodes_that_loading_would_give(monkeypatch):
    from ale_py import roms

    with opened("ALE/Breakout-v5", num_envs=1, max_episode_steps=30) as envs, monkeypatch.context() as patch:
        patch.setattr(roms, "get_rom_path", None)
        seen = play(envs, 60)["observation",][30:, 0]
    alone = gym.make("ALE/Breakout-v5")
    alone.reset(seed=derive_seed(0, 0, 1))
    actions = np.random.default_rng(0).integers(4, size=60)[30:]
    assert np.array_equal(seen, [alone.step(action)[0] for action in actions])


def test_ale_resumes_exactly():
    preprocessing = {"kwargs": {"frameskip": 1}, "wrappers": ["AtariPreprocessing"]}
    assert resumes_exactly("ALE/Breakout-v5", 25, num_envs=1, max_episode_steps=80, **preprocessing)


def test_minatars_sticky_action_ends_with_its_episode():
    assert resumes_exactly(
        "MinAtar/Breakout-v1", 14, num_envs=8, max_episode_steps=5, kwargs={"sticky_action_prob": 0.6}
    )


def test_vmas_training_does_not_notice_evaluation():
    recipe = {"env": "vmas/navigation", "max_episode_steps": 2, "kwargs": {"n_agents": 1}}
    with opened(**recipe) as training:
        alone = [play(training, 2) for _ in range(3)]
    with opened(**recipe) as training, opened(seed=1, **recipe) as evaluation:
        for expected in alone:
            evaluation.start(1)
            assert same(play(training, 2), expected)
    assert not same(alone[1], alone[2])


@pytest.mark.parametrize(
    "recipe",
    [
        {"env": "CartPole-v1", "stepping": "envpool"},
        {"env": lambda: envpool.make_gymnasium("CartPole-v1", num_envs=2)},
        {"env": lambda: envpool.make_gymnasium("CartPole-v1", num_envs=2), "wrappers": ["NormalizeReward"]},
    ],
)
def test_envpool_evaluates_from_the_same_starts(recipe):
    with opened(**recipe) as envs:
        first, played = envs.seen["observation",].copy(), []
        for _ in range(2):
            envs.start(0)
            assert not np.array_equal(envs.seen["observation",], first)
            played.append(play(envs, 40))
    assert same(*played)


@pytest.mark.parametrize("recipe", [{"env": "Pendulum-v1", "stepping": "envpool"}, {"env": "vmas/balance"}])
def test_envs_with_one_seed_do_not_go_through_their_first_episodes_again_after_a_resume(recipe):
    with opened(max_episode_steps=2, **recipe) as envs:
        key, history = envs.spaces.groups[0].key("observation"), History(envs)
        play(envs, 2, history)
        second = np.array(envs.seen[key].tolist())
    with opened(max_episode_steps=2, **recipe) as envs:
        History(envs).restore(stored(history))
        assert not np.array_equal(envs.seen[key], second)


@pytest.mark.parametrize(
    "env",
    [
        "mpe2/simple_spread_v4",
        rps_v2,
        lambda: PettingZooWrapper(EnvMaker("mpe2/simple_spread_v4").make()),
        lambda: TimeLimit(TimeLimit(Counting(99), 10), 20),
        lambda: TransformedEnv(GymEnv("Pendulum-v1", max_episode_steps=20), StepCounter(10)),
    ],
)
def test_max_episode_steps_also_lengthens_an_episode(env):
    with opened(env, num_envs=1, max_episode_steps=30) as envs:
        play(envs, 30)
        assert [episode.length for episode in envs.statistics.finished] == [30]


def test_an_env_that_keeps_data_under_the_name_state_trains():
    model = lrl.MAPPO(rollout_steps=16, batch_size=16, update_epochs=1)
    logged = fit(model, lrl.RolloutDataModule(rps_v2, 1, 16, eval_episodes=1)).callback_metrics
    assert not model.spaces.state and logged["eval/length"] == 15


class Mortal(Counting):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"died": 0.0}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"died": float(terminated)}


class Lenient(Team):
    def step(self, actions):
        return super().step({agent: actions[agent] for agent in self.agents})


def one_dies_early():
    team = Lenient(Mortal, length=4, truncate=True)
    team.envs["robot_0"] = Mortal(2)
    return team


class Masked(PettingZooWrapper):
    """Fills in zeros for an absent agent, as TorchRL's envs do."""

    def _step(self, tensordict):
        result = super()._step(tensordict)
        result["robot", "info", "died"] *= tensordict["robot", "mask"].to(torch.float32)
        return result


@pytest.mark.parametrize("env", [one_dies_early, lambda: Masked(one_dies_early(), use_mask=True, done_on_any=False)])
def test_info_counts_an_agent_that_left_early(env):
    with opened(env, num_envs=1, info_keys=["died"]) as envs:
        play(envs, 8)
        assert [episode.info for episode in envs.statistics.finished] == [{"died": 0.5}] * 2


def test_a_limit_that_the_env_overrules_is_pointed_out_and_the_advice_lifts_it():
    def lengths(seconds):
        kwargs = {"task_kwargs": {"time_limit": seconds}}
        with opened("dm_control/cartpole-balance-v0", kwargs=kwargs, max_episode_steps=8) as envs:
            play(envs, 8)
            return {episode.length for episode in envs.statistics.finished}

    with pytest.warns(UserWarning, match="cuts its episodes after 4 steps.*task_kwargs") as caught:
        assert lengths(0.04) == {4}
    assert sum("cuts its" in str(each.message) for each in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cuts its")
        assert lengths(1) == {8}


def test_an_action_that_is_not_finite_never_reaches_the_env():
    with opened("Pendulum-v1") as envs:
        with pytest.raises(lrl.RunError, match="The policy gave Pendulum-v1 an action of nan"):
            envs.step({("action",): np.float32([[0], [np.nan]])})
        assert np.isfinite(play(envs, 1)["observation",]).all()
