"""Envs whose step costs a few microseconds, for the features that Pendulum and CartPole cannot show."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv

EPISODE_STEPS = 100
SEEN = Box(-1, 1, (8,))
# Ready-made observations, since drawing one costs more than the rest of a step.
TABLE = np.random.default_rng(0).uniform(-1, 1, (1024, *SEEN.shape)).astype(np.float32)


class Reach(gym.Env):
    """A point moves in a square, and loses 1 at each step that ends away from its goal."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict(achieved_goal=action_space, desired_goal=action_space)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: dict) -> np.ndarray:
        return (np.square(achieved_goal - desired_goal).sum(-1) < 0.01) - 1.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action: np.ndarray) -> tuple:
        self.place = 0.9 * self.place + 0.1 * action
        self.steps += 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, self.steps == EPISODE_STEPS, {}


class Car(gym.Env):
    """Pays for the gear and the throttle whose product is what it shows first."""

    observation_space = SEEN
    action_space = Dict(gear=Discrete(3), throttle=Box(-1, 1, (1,)))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.first = int(self.np_random.integers(len(TABLE) - EPISODE_STEPS))
        self.steps = 0
        return TABLE[self.first], {}

    def step(self, action: dict) -> tuple:
        miss = int(action["gear"]) * action["throttle"].item() - TABLE[self.first + self.steps, 0].item()
        self.steps += 1
        return TABLE[self.first + self.steps], -abs(miss), False, self.steps == EPISODE_STEPS, {}


class Guessers:
    """Agents that each pick one of four choices, and are paid for the one that the count of steps names."""

    choices = Discrete(4)

    def __init__(self, agents: int) -> None:
        super().__init__()
        self.metadata = {"name": type(self).__name__}
        self.possible_agents = [f"agent_{number}" for number in range(agents)]

    def observation_space(self, agent: str) -> Box:
        return SEEN

    def action_space(self, agent: str) -> Discrete:
        return self.choices


class Together(Guessers, ParallelEnv):
    """All agents act at once."""

    def _observe(self) -> dict[str, np.ndarray]:
        return dict(zip(self.possible_agents, TABLE[self.steps :], strict=False))

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple:
        acted = self.agents
        rewards = {agent: float(actions[agent] == self.steps % 4) for agent in acted}
        self.steps += 1
        over = self.steps == EPISODE_STEPS
        if over:
            self.agents = []
        infos = {agent: {} for agent in acted}
        return self._observe(), rewards, dict.fromkeys(acted, False), dict.fromkeys(acted, over), infos


class InTurn(Guessers, AECEnv):
    """The agents act one after another, twenty times each."""

    def observe(self, agent: str) -> np.ndarray:
        return TABLE[self.steps % len(TABLE)]

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.steps = 0

    def step(self, action: int | None) -> None:
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.rewards[self.agents[self.steps % len(self.agents) - 1]] = 0.0
        self.rewards[agent] = self._cumulative_rewards[agent] = float(action == self.steps % 4)
        self.steps += 1
        self.agent_selection = self.agents[self.steps % len(self.agents)]
        if self.steps == 20 * len(self.agents):
            self.terminations = dict.fromkeys(self.agents, True)
