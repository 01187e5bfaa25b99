"""`action_repeat` with masks."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import FrameSkipTransform

import lightning_rl as lrl
from lightning_rl.envs.roles import AgentRoles
from lightning_rl.spaces import Space
from lightning_rl.spaces.composite import is_legal
from tests.data.rollouts import rollout
from tests.tensor_toys import Relay
from tests.toys import Team


class Gate(gym.Env):
    """Observes the step. One choice is legal, and it changes at the steps 2 and 7. It fails on any other."""

    def __init__(self, source="info", action="plain", changes=(2, 7)):
        self.source, self.changes = source, changes
        choice = spaces.Discrete(2, start=5)
        self.action_space = choice if action == "plain" else spaces.Dict(gear=choice, push=spaces.Box(-1, 1, (1,)))
        self.observation_space = spaces.Box(0, 99, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(step=self.observation_space, action_mask=spaces.MultiBinary(2))
        if source == "method":
            self.action_masks = self._mask

    def _mask(self):
        return np.int8(np.arange(2) == sum(self.steps >= step for step in self.changes) % 2)

    def _show(self):
        step = np.float32([self.steps])
        if self.source == "observation":
            return {"step": step, "action_mask": self._mask()}, {}
        return step, {"action_mask": self._mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._show()

    def step(self, action):
        assert self._mask()[(action["gear"] if isinstance(action, dict) else action) - 5]
        self.steps += 1
        observation, info = self._show()
        return observation, 1.0, False, False, info


def gates():
    """Two agents, whose masks change at different steps."""
    changes = iter([(2,), (7,)])
    return Team(lambda: Gate(changes=next(changes)))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Gate, {}),
        (Gate, {"stepping": "subprocess"}),
        (partial(Gate, "observation"), {}),
        (partial(Gate, "method"), {}),
        (partial(Gate, action="dict"), {}),
        (gates, {}),
        (gates, {"roles": AgentRoles(fixed_agents={"robot_1": "random"})}),
    ],
)
def test_a_repeat_stops_where_a_mask_forbids_the_action_and_the_limit_counts_the_envs_steps(env, options):
    data = rollout(env, num_envs=1, steps=7, action_repeat=3, max_episode_steps=12, **options)[0]["next"]
    rewards = data.get("robot", data)["reward"].flatten(1)[:, 0]
    assert rewards[:4].tolist() == [2, 3, 2, 3]
    assert data["done"].ravel().tolist() == [False] * 4 + [True, False, False]


def test_wrappers_that_would_hold_a_forbidden_action_are_refused():
    with pytest.raises(lrl.UsageError, match="with action_repeat"):
        rollout(Gate, wrappers=[{"RepeatAction": {"num_repeats": 3}}])
    with pytest.raises(lrl.UsageError, match="repeat actions in the env"):
        rollout(lambda: Relay(2, "cpu").append_transform(FrameSkipTransform(2)))


def test_every_choice_must_be_legal_unless_none_of_its_values_is():
    space = Space.of("multi_discrete", (2,), "int64", 0, np.array([1, 2]))
    masks = np.array([[1, 0, 0, 1, 0], [1, 0, 1, 0, 0], [0, 0, 0, 1, 0]], bool)
    assert is_legal(space, np.array([[0, 1]] * 3), masks).tolist() == [True, False, True]
