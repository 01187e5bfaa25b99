"""Each refusal of an env is one line, and the fix that it names works."""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FilterObservation, TimeLimit
from torchrl.data import NonTensor
from torchrl.envs import ExcludeTransform, GymEnv, SerialEnv

import lightning_rl as lrl
from lightning_rl.envs import sizes
from lightning_rl.envs.making import EnvMaker
from lightning_rl.envs.rendering import filmed
from lightning_rl.envs.shipped.body_masses import half_cheetah
from lightning_rl.envs.shipped.obstacle_cartpole import START
from tests.envs.helpers import opened, play
from tests.tensor_toys import Relay, TensorCounting
from tests.toys import Counting, OneLegal, Team


def follow(refused, message, mended):
    """Check that one recipe is refused with `message`, and that it works with the changes in `mended`."""
    with pytest.raises(lrl.UsageError, match=message) as caught, opened(**refused) as envs:
        play(envs, 3)
    assert "\n" not in str(caught.value)
    with opened(**refused | mended) as envs:
        play(envs, 3)


def like(base, **members):
    return type("Odd", (base,), members)


def changed(make, **attributes):
    def changed_env():
        env = make()
        vars(env).update(attributes)
        return env

    return changed_env


class Unseeded(Counting):
    def reset(self):
        return super().reset()


class Seeded(Counting):
    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)


class FourValues(Counting):
    def step(self, action):
        return super().step(action)[:4]


class Wordy(Counting):
    observation_space = spaces.Dict(count=Counting.observation_space, words=spaces.Text(5))

    def reset(self, **kwargs):
        return {"count": super().reset(**kwargs)[0], "words": "hello"}, {}

    def step(self, action):
        count, *rest = super().step(action)
        return {"count": count, "words": "hello"}, *rest


class LateMask(Counting):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": [1, 1]}


class EarlyMask(LateMask):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": [1, 1]}


def same_step():
    return SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.SAME_STEP)


def resetting(base, change):
    return like(base, reset=lambda self, **kwargs: change(*base.reset(self, **kwargs)))


def team_with(**attributes):
    class Odd(Team):
        def reset(self, **kwargs):
            self.possible_agents = list(self.envs)
            result = super().reset(**kwargs)
            vars(self).update(attributes)
            return result

    return Odd


def in_batches_of(size):
    return SerialEnv(size[0], partial(in_batches_of, size[1:])) if size else GymEnv("CartPole-v1")


class Chatty(Relay):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        specs = self.observation_spec.clone()
        specs["runner", "words"] = NonTensor(shape=(num_envs, 2))
        self.observation_spec = specs


NO_WORDS = partial(ExcludeTransform, ("runner", "words"))
OBSTACLES = "lightning_rl/ObstacleCartPole-v0"
AWARE = {"wrappers": ["TimeAwareObservation"], "max_episode_steps": 5}
TEAM = partial(Team, Counting)
DICT_STATE = changed(TEAM, state=lambda: {"a": np.zeros(1)})
DICT_ACTION = like(Counting, action_space=spaces.Dict(a=spaces.Text(2)))
SEED = r"Define it as reset\(self, seed=None, options=None\)"
FIVE = r"must return \(observation, reward, terminated, truncated, info\)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refused", "message", "mended"),
    [
        ({"env": Unseeded}, SEED, {"env": Seeded}),
        ({"env": Unseeded, "max_episode_steps": 5}, SEED, {"env": Seeded}),
        ({"env": Unseeded, "stepping": "subprocess"}, SEED, {"env": Seeded}),
        ({"env": lambda: SyncVectorEnv([Unseeded])}, SEED, {"env": lambda: SyncVectorEnv([Seeded])}),
        ({"env": like(Team, reset=Unseeded.reset)}, SEED, {"env": Team}),
        ({"env": FourValues}, FIVE, {"env": Counting}),
        ({"env": lambda: TimeLimit(FourValues(), 5)}, FIVE, {"env": Counting}),
        ({"env": FourValues, "stepping": "subprocess"}, FIVE, {"env": Counting}),
        ({"env": like(Counting, reset=lambda self, seed: 0)}, r"return \(observation, info\)", {"env": Counting}),
        ({"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'", {"env": "CartPole-v1"}),
        ({"env": "Counting"}, "give 'module:Class'", {"env": "tests.toys:Counting"}),
        ({"env": partial(lambda env: env, Counting())}, "make a new one at each call", {"env": lambda: Counting()}),
        ({"env": object}, "Subclass gymnasium.Env", {"env": Counting}),
        ({"env": Wordy}, "Wrap the env", {"wrappers": [partial(FilterObservation, filter_keys=["count"])]}),
        (
            {"env": DICT_ACTION},
            "Wrap the env to take one of",
            {"wrappers": [{"TransformAction": {"func": lambda a: {"a": a}, "action_space": spaces.Discrete(2)}}]},
        ),
        ({"env": LateMask}, "Return one from both", {"env": EarlyMask}),
        (
            {"env": same_step, "max_episode_steps": 2},
            "Leave it out, and set it up in the env",
            {"env": lambda: SyncVectorEnv([lambda: TimeLimit(Counting(), 2)]), "max_episode_steps": None},
        ),
        ({"env": Counting, "stepping": "envpool"}, "Use stepping='subprocess'", {"stepping": "subprocess"}),
        (
            {"env": DICT_STATE},
            "needs a state_space",
            {"env": changed(DICT_STATE, state_space=spaces.Dict(a=spaces.Box(0, 1, (1,))))},
        ),
        ({"env": changed(TEAM, possible_agents=[])}, "List every agent", {"env": TEAM}),
        ({"env": team_with(possible_agents=["robot_0"])}, "not in possible_agents. Add it there", {"env": TEAM}),
        ({"env": team_with(agents=[])}, "Fill its agents list", {"env": TEAM}),
        ({"env": resetting(Team, lambda seen, infos: ({}, infos))}, "no observation. Return one", {"env": Team}),
        ({"env": resetting(Team, lambda seen, infos: seen)}, r"return \(observations, infos\)", {"env": Team}),
        ({"env": resetting(Counting, lambda seen, info: ([0, 0], info))}, "Correct the space or", {"env": Counting}),
        ({"env": like(Counting, observation_space=spaces.Box(0, 9, (2,)))}, "Correct the space", {"env": Counting}),
        ({"env": like(Counting, step=lambda *_: ([0], [1, 2], False, False, {}))}, "one reward", {"env": Counting}),
        (
            {"env": like(TensorCounting, single_observation_space=spaces.Box(0, 9, (2,)))},
            "Correct the one or the other",
            {"env": TensorCounting},
        ),
        ({"env": in_batches_of, "kwargs": {"size": [2, 1]}}, "one batch axis, or none", {"kwargs": {"size": [2]}}),
        ({"env": in_batches_of, "kwargs": {"size": [2, 1]}}, "one batch axis, or none", {"kwargs": {"size": []}}),
        ({"env": Chatty}, "Remove it with a transform", {"wrappers": [lambda env: env.append_transform(NO_WORDS())]}),
        (
            {"env": OBSTACLES, "kwargs": {"obstacles": [], "obstacle_seed": 1}},
            "Give one",
            {"kwargs": {"obstacles": []}},
        ),
        ({"env": OBSTACLES, "kwargs": {"obstacles": [[START, 1]]}}, "Move its", {"kwargs": {"obstacles": [[0, 4]]}}),
        ({"env": OBSTACLES, "kwargs": {"obstacles": [0, 4]}}, "such as", {"kwargs": {"obstacles": [[0, 4], [10, -3]]}}),
        ({"env": Counting, "wrappers": ["TimeAwareObsrvation"]}, "mean 'TimeAwareObservation'", AWARE),
        (
            {"env": half_cheetah, "kwargs": {"mass_scale": {"tors": 2}}},
            "'torso'",
            {"kwargs": {"mass_scale": {"torso": 2}}},
        ),
    ],
)
def test_following_the_advice_mends_the_env(refused, message, mended):
    follow(refused, message, mended)


@pytest.fixture
def old_gym():
    return pytest.importorskip("gym")


@pytest.mark.parametrize("version", ["V21", "V26"])
@pytest.mark.parametrize("wrappers", [[], ["OrderEnforcing"]])
def test_an_env_of_the_old_gym_is_told_which_bridge_to_use(old_gym, version, wrappers):
    import shimmy

    members = {"observation_space": old_gym.spaces.Discrete(2), "action_space": old_gym.spaces.Discrete(2)}
    if version == "V21":
        members |= {"seed": lambda *_: None, "reset": lambda _: 0, "step": lambda *_: (1, 1.0, True, {})}
    else:
        members |= {"reset": lambda _, seed, options: (0, {}), "step": lambda *_: (1, 1.0, True, False, {})}
    env, bridge = like(old_gym.Env, **members), f"Gym{version}CompatibilityV0"
    mended = {"env": lambda: getattr(shimmy, bridge)(env=env())}
    follow({"env": env, "wrappers": wrappers}, rf"old gym package.*shimmy.{bridge}\(env=", mended)


def test_old_spaces_and_ids_and_old_envs_in_new_wrappers_are_recognised(old_gym, monkeypatch):
    import shimmy

    members = {"observation_space": old_gym.spaces.Discrete(2), "action_space": old_gym.spaces.Discrete(2)}
    env = like(old_gym.Env, reset=lambda *_, **__: (0, {}), step=lambda *_: (1, 1.0, True, False, {}), **members)
    spec = old_gym.envs.registration.EnvSpec("Old-v0", env, disable_env_checker=True)
    monkeypatch.setitem(old_gym.envs.registry, "Old-v0", spec)
    follow({"env": "Old-v0"}, r"V0\('Old-v0'\)", {"env": lambda: shimmy.GymV26CompatibilityV0("Old-v0")})
    follow({"env": lambda: TimeLimit(env(), 5)}, "port it: subclass gymnasium.Env", {"env": Seeded})
    follow({"env": like(Counting, **members)}, "Use gymnasium.spaces.Discrete", {"env": Counting})


def test_an_env_with_no_render_mode_can_be_filmed_once_it_has_one():
    class Drawn(OneLegal):
        def __init__(self, render_mode):
            super().__init__()

        def render(self):
            return np.zeros((2, 2, 3), np.uint8)

    with pytest.raises(lrl.UsageError, match="Give it one, and return a picture"):
        filmed(EnvMaker(OneLegal), print)
    with pytest.raises(lrl.UsageError, match=r"must return a picture of \[height, width, 3\]"):
        filmed(EnvMaker(like(Drawn, render=lambda self: None)), print)
    assert filmed(EnvMaker(Drawn), print)


@pytest.mark.parametrize(
    ("refused", "name", "mended"),
    [
        ({"env": "CartPole-v1", "num_envs": 10**6}, "num_envs", {"num_envs": 2}),
        ({"env": "CartPole-v1", "num_envs": 10**6, "stepping": "envpool"}, "num_envs", {"num_envs": 2}),
        ({"env": Counting, "num_envs": 10**4, "stepping": "subprocess"}, "num_envs", {"num_envs": 2}),
        ({"env": TEAM, "num_envs": 10**12}, "num_envs", {"num_envs": 2}),
        ({"env": Counting, "frame_stack": 1e9}, "frame_stack", {"frame_stack": 2}),
        ({"env": TEAM, "frame_stack": 1e30}, "frame_stack", {"frame_stack": 2}),
        (
            {"env": Counting, "wrappers": [{"FrameStackObservation": {"stack_size": 10**9}}]},
            "stack_size",
            {"wrappers": [{"FrameStackObservation": {"stack_size": 2}}]},
        ),
    ],
)
def test_absurd_sizes_are_refused_before_anything_large_is_allocated(refused, name, mended):
    with opened(**refused | mended):  # Imports are not counted.
        tracemalloc.start()
    try:
        follow(refused, rf"^{name}=[\d,]+ needs .* GB of memory.* Lower {name}\.$", mended)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_heavy_simulators_are_refused_once_a_few_have_shown_their_size(monkeypatch):
    made = []
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=len(made) * 10**8))
    monkeypatch.setattr(sizes.psutil, "Process", lambda: process)
    monkeypatch.setattr("lightning_rl.memory.free_memory", lambda: 10**10)
    with pytest.raises(lrl.UsageError, match=r"num_envs=1,000 needs 99.5 GB of memory, but 10.0 GB is free"):
        opened(lambda: made.append(1) or gym.make("CartPole-v1"), num_envs=1000)
    assert len(made) == 5
