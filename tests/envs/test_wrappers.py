"""Gymnasium's wrappers: applied as they are, except that returns stay raw and drifting observations are refused."""

import json
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.envs.history import History
from lightning_rl.envs.making import EnvMaker
from lightning_rl.seeding import derive_seed
from tests.envs.helpers import opened, play, resumes_exactly, same, stored
from tests.runs import LAST, fit, ppo
from tests.toys import Counting, Team


class Board(gym.Env):
    """Shows random pictures or vectors, and pays 5 a step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode, action_space = "rgb_array", spaces.Box(-1, 1, (1,))

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 5.0, False, False, {}

    def render(self):
        return np.full((16, 16, 3), 99, np.uint8)


def board(sort="vector"):
    vector, picture = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (8, 8, 3), np.uint8)
    shown = {"vector": vector, "picture": picture, "dict": spaces.Dict(a=vector, b=spaces.Discrete(2))}[sort]
    return wrappers.TimeLimit(Board(shown), 4)


def half(values):
    return values / 2


ARGUMENTS = {
    "AddWhiteNoise": {"probability_of_noise_per_pixel": 0.1},
    "ClipReward": {"max_reward": 1},
    "DelayObservation": {"delay": 1},
    "DiscretizeAction": {"bins": 3},
    "DiscretizeObservation": {"bins": 3},
    "DtypeObservation": {"dtype": np.float64},
    "FilterObservation": {"filter_keys": ["a"]},
    "FrameStackObservation": {"stack_size": 2},
    "MaxAndSkipObservation": {"skip": 2},
    "ObstructView": {"obstructed_pixels_ratio": 0.1, "obstruction_width": 2},
    "RepeatAction": {"num_repeats": 2},
    "RescaleAction": {"min_action": np.float32(0), "max_action": np.float32(1)},
    "RescaleObservation": {"min_obs": np.float32(0), "max_obs": np.float32(1)},
    "ReshapeObservation": {"shape": (2, 1)},
    "ResizeObservation": {"shape": (4, 4)},
    "StickyAction": {"repeat_action_probability": 0.5},
    "TimeLimit": {"max_episode_steps": 4},
    "TransformAction": {"func": half, "action_space": None},
    "TransformObservation": {"func": half, "observation_space": None},
    "TransformReward": {"func": half},
    "VectorizeTransformAction": {"wrapper": wrappers.ClipAction},
    "VectorizeTransformObservation": {"wrapper": wrappers.FlattenObservation},
    "VectorizeTransformReward": {"wrapper": wrappers.ClipReward, "max_reward": 1},
}
SORTS = {"FilterObservation": "dict", "GrayscaleObservation": "picture", "ResizeObservation": "picture"}
# These need a screen, or packages that are not among the extras. AtariPreprocessing is tested on ALE.
UNTESTED = {"HumanRendering", "RecordVideo", "ArrayConversion", "JaxToNumpy", "JaxToTorch", "NumpyToTorch"}
SHIPPED = [(wrappers, name) for name in wrappers.__all__ if name not in {*UNTESTED, "vector", "AtariPreprocessing"}]
SHIPPED += [(wrappers.vector, name) for name in wrappers.vector.__all__ if name not in UNTESTED]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["as an argument", "in the factory"])
@pytest.mark.parametrize(("module", "name"), SHIPPED, ids=lambda value: getattr(value, "__name__", value))
def test_every_shipped_wrapper_acts_as_on_its_own_and_returns_stay_raw(module, name, given):
    arguments, single = ARGUMENTS.get(name, {}), partial(board, SORTS.get(name, "vector"))
    plain = single if module is wrappers else partial(SyncVectorEnv, [single])

    def wrapped():
        return getattr(module, name)(plain(), **arguments)

    recipe = {"env": wrapped} if given == "in the factory" else {"env": plain, "wrappers": [{name: arguments}]}
    if name == "NormalizeObservation":
        with pytest.raises(lrl.UsageError, match="observation_scaling='running'"):
            opened(**recipe)
        return
    with opened(num_envs=1, **recipe) as envs, closing(wrapped()) as alone:
        steps = 2 if name in ("RepeatAction", "MaxAndSkipObservation") else 4
        outcome = play(envs, steps)
        alone.reset(seed=derive_seed(0, 0, 0))
        for time in range(steps):
            observation, reward, *_ = alone.step(alone.action_space.sample())
            assert outcome["reward",][time].item() == np.float32(reward).item()
            for part in envs.spaces.groups[0].observation:
                seen = outcome[part.key("observation")][time]
                assert np.array_equal(seen.ravel(), np.ravel(part.pick(observation)).astype(seen.dtype))
        is_the_task = (name, given) == ("TransformReward", "in the factory")
        assert [episode.returns.item() for episode in envs.statistics.finished] == [10 if is_the_task else 20]
    assert module is wrappers.vector or resumes_exactly(**recipe)


def clipped(wrapper=partial(wrappers.ClipReward, max_reward=1)):  # noqa: B008
    return wrapper(board())


def normalized():
    return wrappers.ClipReward(wrappers.NormalizeReward(board()), max_reward=1e4)


def in_processes(make, **kwargs):
    return AsyncVectorEnv([make, make], context="fork", **kwargs)


def every_way(make):
    """Recipes for two of the envs that `make` makes."""
    recipes = {stepping: {"env": make, "stepping": stepping} for stepping in ("sync", "threads", "subprocess")}
    recipes["repeated"] = {"env": make, "action_repeat": 3}
    recipes["sync vector"] = {"env": lambda: SyncVectorEnv([make, make])}
    recipes["async vector"] = {"env": lambda: in_processes(make)}
    return [pytest.param(recipe, id=name) for name, recipe in recipes.items()]


@pytest.mark.parametrize(
    "recipe",
    [
        *every_way(clipped),
        {"env": lambda: wrappers.MaxAndSkipObservation(clipped(), 2)},
        {"env": lambda: SyncVectorEnv([clipped, board])},
        {"env": lambda: SyncVectorEnv([clipped] * 2, autoreset_mode=AutoresetMode.SAME_STEP)},
        {"env": lambda: wrappers.vector.NormalizeReward(in_processes(clipped))},
    ],
)
def test_returns_are_raw_wherever_the_reward_wrapper_is(recipe):
    with opened(**recipe) as envs:
        assert play(envs, 10)["reward",][0, 0] != 5
        assert {episode.returns.item() for episode in envs.statistics.finished} == {20}


def test_a_reward_wrapper_of_ones_own_still_reaches_the_env_beneath_it():
    class Bonus(gym.RewardWrapper):
        def reward(self, reward):
            return reward + self.env.count[0]

    with opened(Counting, wrappers=[Bonus]) as envs:
        assert play(envs, 3)["reward",][:, 0, 0].tolist() == [2, 3, 4]
        assert envs.statistics.finished[0].returns == 3


def test_the_logs_hold_raw_returns():
    data = lrl.RolloutDataModule(Counting, total_frames=16, num_envs=2, wrappers=["NormalizeReward"])
    logged = fit(ppo(), data).callback_metrics
    assert (logged["train/return"], logged["eval/return"]) == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", every_way(normalized))
def test_reward_statistics_are_resumed(recipe):
    assert resumes_exactly(**recipe)


def test_a_vector_wrappers_reward_statistics_are_resumed_though_its_episodes_are_not():
    recipe = {"env": lambda: SyncVectorEnv([board] * 2), "wrappers": ["NormalizeReward"]}
    with opened(**recipe) as whole, opened(**recipe) as resumed:
        play(whole, 7, history := History(whole))
        assert not History(resumed).restore(stored(history))
        assert resumed.backend.env.return_rms.var == whole.backend.env.return_rms.var != 1


def test_a_state_whose_returns_were_summed_above_the_wrapper_resumes():
    def as_released(state):
        del state["reward_statistics"]
        return state | {"returns": [returns / 5 for returns in state["returns"]]}

    assert resumes_exactly(clipped, change=as_released)


@pytest.mark.parametrize(("make", "previous"), [(clipped, 1), (normalized, 5)])
def test_agents_are_never_shown_a_reward_that_depends_on_one_envs_statistics(make, previous):
    with opened(make) as envs:
        play(envs, 2)
        assert (envs.seen["previous_reward",] == previous).all()


@pytest.mark.parametrize("recipe", every_way(lambda: wrappers.ClipAction(wrappers.NormalizeObservation(board()))))
def test_normalize_observation_is_refused_at_any_depth(recipe):
    with pytest.raises(lrl.UsageError, match="Remove it, and give the algorithm observation_scaling='running'"):
        opened(**recipe)


def test_observation_scaling_takes_its_place():
    assert fit(ppo(observation_scaling="running"), lrl.RolloutDataModule(board, 2, 16)).callback_metrics


def test_normalize_observation_with_frozen_statistics_is_applied():
    def frozen():
        env = wrappers.NormalizeObservation(Counting())
        env.obs_rms.mean, env.update_running_mean = np.float32([10]), False
        return env

    with opened(frozen) as envs:
        assert play(envs, 1)["observation",][0, 0] == pytest.approx(-9)


@pytest.mark.filterwarnings("default:NormalizeObservation")
def test_a_checkpoint_that_was_trained_with_normalize_observation_can_be_evaluated(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(EnvMaker, "_check_faults", lambda *_: None)
        data = lrl.RolloutDataModule("Pendulum-v1", 2, 8, wrappers=["NormalizeObservation"], max_episode_steps=3)
        fit(ppo(), data, root="run")
    capsys.readouterr()
    main(["evaluate", str(LAST), "--episodes", "1", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["length"] == 3 and "warning: NormalizeObservation" in err


@pytest.mark.parametrize(
    ("refused", "message", "mended"),
    [
        (
            {"env": lambda: SyncVectorEnv([board]), "wrappers": [{"DelayObservation": {"delay": 1}}]},
            "Pass a single env, and set num_envs",
            {"env": board},
        ),
        ({"env": Team, "wrappers": ["ClipAction"]}, "Remove it from wrappers", {"wrappers": []}),
    ],
)
def test_a_wrapper_for_another_family_is_refused_with_the_fix(refused, message, mended):
    with pytest.raises(lrl.UsageError, match=message):
        opened(**refused)
    with opened(**refused | mended) as envs:
        play(envs, 2)


class Doubling(Counting):
    """Observes the sum of its actions, and then doubles the action in place."""

    action_space = spaces.Box(1, 2, (1,))

    def step(self, action):
        self.count += action
        action *= 2
        return self.count.copy(), 0.0, False, False, {}


@pytest.mark.parametrize(
    "recipe",
    [
        {"env": Doubling, "action_repeat": 3},
        {"env": Doubling, "action_repeat": 3, "stepping": "subprocess"},
        {"env": partial(Team, Doubling), "action_repeat": 3},
        {"env": Doubling, "wrappers": [{"RepeatAction": {"num_repeats": 3}}]},
        {"env": Doubling, "wrappers": [{"MaxAndSkipObservation": {"skip": 3}}]},
    ],
)
def test_an_env_that_changes_its_action_gets_the_same_one_at_each_repeat(recipe):
    with opened(**recipe) as envs:
        group = envs.spaces.groups[0]
        envs.step({group.key("action"): np.ones((2, *group.agent_shape, 1))})
        assert (envs.seen[group.key("observation")] == 6).all()


def test_reward_wrappers_give_the_same_data_in_every_stepping():
    with opened(normalized) as one, opened(normalized, stepping="subprocess") as other:
        assert same(play(one, 9), play(other, 9))
