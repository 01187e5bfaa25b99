"""The user's own function or object, in every kind of env."""

import threading
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from tests import runs, toys
from tests.envs.games import Nim, Secrets
from tests.judging.plants import Echo, Ramp, half, idle, model
from tests.plants import Heater
from tests.structured import Drive
from tests.tensor_toys import Relay, TensorCounting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def efforts(rule, env=Echo, episodes=12, **arguments):
    """Return the mean of what a rule gave at the episodes' last steps, and a tenth of their mean length."""
    result = lrl.evaluate(rule, env, episodes, info_keys=["effort"], **{"num_envs": 4} | arguments)
    return result["effort"], pytest.approx(result.length / 10)


@pytest.mark.parametrize("stepping", ["sync", "subprocess"])
def test_a_rule_gets_the_envs_own_observation_and_the_env_its_very_action(stepping):
    seen = []

    def rule(observation):
        seen.append(observation)
        return 1e-30

    result = lrl.evaluate(rule, lrl.RolloutDataModule(Echo, stepping=stepping), 2, info_keys=["effort", "luck"])
    assert {(each.dtype.name, each.shape) for each in seen} == {("float64", (2,))} and len(seen) == 2 * result.length
    assert (result["effort"], result["luck"]) == (1e-30, (seen[0][0] + seen[1][0]) / 2)


def test_a_rule_gets_the_envs_own_frame_stack():
    def env():
        return gym.wrappers.FrameStackObservation(Echo(steps=3), 2)

    assert efforts(lambda stack: (stack[0, 1] + stack[1, 1]) / 10, env)[0] == pytest.approx(0.3)


class Forgetful:
    """Has state, and no `reset`."""

    steps = 0

    def act(self, observation):
        self.steps += 1
        return 0.1 * self.steps


@pytest.mark.parametrize("rule", [Ramp(), Ramp, Ramp().__call__, partial(Ramp()), Forgetful().act])
def test_each_episode_has_a_controller_of_its_own(rule):
    effort, expected = efforts(rule)
    assert effort == expected and not hasattr(rule, "seen")


def test_copies_share_their_random_numbers_generator():
    class Noisy:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __call__(self, observation):
            return self.rng.uniform(0, 0.5)

    rule, env = Noisy(), partial(Echo, steps=1)
    noise = np.subtract(lrl.evaluate(rule, env, 8).returns, lrl.evaluate(idle, env, 8).returns)
    assert noise == pytest.approx(rule.rng.uniform(0, 0.5, 8), abs=1e-5)


def test_a_controller_that_cannot_be_copied_plays_alone():
    rule = Ramp()
    rule.port = threading.Lock()
    with pytest.raises(lrl.UsageError, match=r"cannot be copied \(cannot pickle.*set num_envs to 1"):
        lrl.evaluate(rule, Echo)
    effort, expected = efforts(rule, num_envs=1)
    assert effort == expected
    stateful = Forgetful()
    stateful.port = threading.Lock()
    with pytest.warns(UserWarning, match="serves all episodes at once"):
        lrl.evaluate(stateful.act, Echo, 1)


def test_a_function_that_hides_a_controller_is_warned_of():
    plain, remembering = model().policy(), model(network=lrl.GRU(4)).policy()
    lrl.evaluate(lambda seen: plain(seen), Echo, 2)
    with pytest.warns(UserWarning, match="may keep state in remembering"):
        lrl.evaluate(lambda seen: remembering(seen), Echo, 2)


def test_a_ready_env_serves_every_policy_and_stays_open():
    class Oracle:
        def __init__(self, env):
            self.env = env

        def __call__(self, observation):
            assert self.env.luck == observation[0]
            return 0.5

    env = gym.wrappers.ClipReward(Echo(), 0, 0.1)
    env.close = pytest.fail
    policies = {"oracle": Oracle(env.unwrapped), "stacked": model(frame_stack=2), "held": model(action_repeat=2)}
    results = lrl.evaluate(policies, env, 3)
    expected = lrl.evaluate(policies | {"oracle": half}, Echo, 3, num_envs=1)
    assert [(x.name, x.returns) for x in results] == [(x.name, pytest.approx(x.returns, abs=1e-5)) for x in expected]


@pytest.mark.parametrize("action", [None, "0.5", np.nan, 0.8, [0.1, 0.2], {"push": 0.1}, [[0.1], []], half])
def test_a_bad_action_is_refused(action):
    with pytest.raises(lrl.UsageError, match=r"^mine returned .*, which is not in Box\(-0.1, 0.7"):
        lrl.evaluate({"mine": lambda _: action}, Echo)


def test_a_choice_may_be_any_whole_number_of_the_space():
    for as_given in (int, float, np.int8, torch.tensor, lambda x: [x]):
        assert lrl.evaluate(lambda cue, as_given=as_given: as_given(cue - 3), toys.Match, 5).value == 1
    assert lrl.evaluate(lambda seen: seen[0] > 0, toys.Counting, 2).value == 3
    for action in (0.5, 2):
        with pytest.raises(lrl.UsageError, match=r"not in Discrete\(3, start=-1\)"):
            lrl.evaluate(lambda _, action=action: action, toys.Match)


def test_a_rules_own_error_says_how_it_is_called():
    with pytest.raises(IndexError, match="one observation of Echo, and not with a batch"):
        lrl.evaluate(lambda seen: seen[:, 0], Echo)


def batched(make, mode="NEXT_STEP"):
    mode = gym.vector.AutoresetMode[mode]
    return lambda num_envs: gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_a_rule_that_asks_gets_the_mask(source):
    env = partial(toys.OneLegal, source, 9)
    for each in [env] if source == "method" else [env, batched(env)]:  # A batch steps idle envs too, and legally.
        assert lrl.evaluate(lambda _, action_mask: action_mask.argmax(), each, 5, num_envs=3).returns == (4,) * 5


def test_an_illegal_action_is_left_to_the_env_with_a_warning():
    with pytest.warns(UserWarning, match="chose 0, which the action mask .* forbids"), pytest.raises(AssertionError):
        lrl.evaluate(lambda _: 0, toys.OneLegal)


def test_actions_and_observations_keep_their_structure():
    def lamp(seen):
        assert seen["image"].dtype == np.uint8 and seen["vector"].dtype == np.float64
        return seen["image"][7, 0, 1] > 0, seen["vector"][0] + 1

    for as_env in (lambda env: env, batched):
        assert lrl.evaluate(lamp, as_env(toys.Lamp), 6).value == 1
    assert lrl.evaluate(Drive.expert, partial(Drive, 3), 4).value == 0


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_a_batch_plays_the_same_episodes_though_policies_end_them_at_other_times(mode):
    class Quitting(Echo):
        def step(self, action):
            observation, _, over, *rest = super().step(action)
            self.np_random.normal()
            return observation, self.luck * (self.time == 1), over or action[0] > 0.4, *rest

    quick, slow = lrl.evaluate([half, idle], batched(Quitting, mode), 7, num_envs=3)
    assert quick.returns == slow.returns and len(set(slow.returns)) == 7 and quick.length == 1 < slow.length


def test_envs_of_tensors():
    class Counter(Forgetful):
        def __call__(self, observation):
            assert observation.tolist() == [self.steps] and isinstance(observation, np.ndarray)
            return self.act(observation) > 0

    for mode in ("SAME_STEP", "NEXT_STEP"):
        assert lrl.evaluate(Counter, partial(TensorCounting, mode=mode), 5, num_envs=2).returns == (3, 4, 3, 4, 3)
    runners = lrl.evaluate(lambda _, action_mask: action_mask.argmax(), Relay, 3, num_envs=2)
    assert (runners["return/runner_0"], runners["return/runner_1"], runners.value) == (5, 2, 3.5)
    options = {"env_kwargs": {"episode_steps": 1}, "num_envs": 2}
    _, pushing = lrl.evaluate([idle, lambda _: 2], "lightning_rl/BatchedPendulum-v0", 5, **options)
    assert (pushing.difference_low, pushing.difference_high) == pytest.approx((-0.004, -0.004), abs=1e-5)


class Remembering:
    """Names the sign that it saw first."""

    def reset(self):
        self.sign = 0

    def __call__(self, observation):
        self.sign = self.sign or observation[0]
        return self.sign > 0


def test_each_agent_has_a_controller_of_its_own():
    assert lrl.evaluate(Remembering(), partial(toys.Team, toys.Recall, 3), 8)["team_return"] == 3
    seats = lrl.evaluate(Remembering(), Secrets, 8, num_envs=3)
    assert (seats["return/a"], seats["return/b"]) == (1, 1)
    asked = []
    lrl.evaluate(lambda seen, agent: asked.append((agent[-1], seen["observation"][0])) or 1, toys.Shifts, 1)
    assert asked == [("0", 0), ("1", 0), ("0", 1), ("1", 1), ("2", 1), ("1", 2), ("2", 2), ("1", 3), ("2", 3)]


def test_a_rule_plays_a_game_against_itself_and_against_others():
    def perfect(seen):
        return max(seen["observation"] % 3, 1) - 1

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # An illegal move is warned of.
        itself = lrl.evaluate(perfect, Nim, 40, num_envs=4)
    assert itself["return/a"] == -itself["return/b"] > 0.4  # The first player loses only with 6 sticks.
    best, other = lrl.evaluate(["random", perfect], Nim, 60, fixed_agents={"*": "random"})
    assert best.name == "perfect" and other.worse and best["win_rate"] > 0.7


def test_a_function_that_assigns_an_outer_variable_is_warned_of():
    integral = 0.0

    def controller(observation):
        nonlocal integral
        integral += 0.01
        return np.float32([integral])

    with pytest.warns(UserWarning, match="may keep state in integral"):
        lrl.evaluate(controller, Heater, episodes=2)


def test_a_quantity_that_is_1_for_one_policy_is_no_rate():
    policies = {"full": lambda seen: np.float32([1]), "half": lambda seen: np.float32([0])}
    full, _ = lrl.evaluate(policies, Heater, episodes=4, info_keys=["watts"])
    assert (full.metrics["watts"].low, full.metrics["watts"].high) == (1, 1)


def test_a_runs_own_env_without_its_arguments_is_warned_of():
    runs.fit(runs.ppo(), runs.data(Heater), root="run", max_steps=1)
    with pytest.warns(UserWarning, match="env_kwargs for length, and plays here without them"):
        lrl.evaluate(runs.LAST, Heater, episodes=1)
    with warnings.catch_warnings(action="error"):
        lrl.evaluate(runs.LAST, Heater, episodes=1, env_kwargs={"length": 3})
