"""Small games for two sides."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Duel(ParallelEnv):
    """All see one sign. A side scores for each agent that names its own answer, and is paid its lead over the other.

    Red's answer is the sign and blue's is the opposite, so one network cannot serve both.
    """

    metadata = {"name": "duel"}  # noqa: RUF012

    def __init__(self, red=2, blue=2, length=1, continuous=False):
        self.sides = [[f"{side}_{number}" for number in range(n)] for side, n in (("red", red), ("blue", blue))]
        self.possible_agents = [agent for pair in zip(*self.sides, strict=False) for agent in pair]
        self.possible_agents += [agent for side in self.sides for agent in side if agent not in self.possible_agents]
        self.length, self.continuous = length, continuous

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self.continuous else spaces.Discrete(2)

    def _show(self):
        self.sign = self.rng.choice([-1.0, 1.0])
        return {agent: np.float32([self.sign]) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.steps = np.random.default_rng(seed), list(self.possible_agents), 0
        return self._show(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        right = {x: bool(np.sum(action) > 0) == ((self.sign > 0) == ("red" in x)) for x, action in actions.items()}
        lead = np.mean([right[x] for x in self.sides[0]]) - np.mean([right[x] for x in self.sides[1]])
        rewards = {agent: lead if "red" in agent else -lead for agent in self.agents}
        self.steps += 1
        over, infos = dict.fromkeys(self.agents, self.steps == self.length), {x: {"right": right[x]} for x in right}
        self.agents = [] if self.steps == self.length else self.agents
        return self._show(), rewards, over, dict.fromkeys(over, False), infos


def blue_is_right(observation):
    return int(observation[0] < 0)


def blue_is_wrong(observation):
    return int(observation[0] > 0)


class TakingTurns(AECEnv):
    """A game of "a" and "b", who move in `order`. A subclass has `start`, `observe`, and `move`, which pays."""

    metadata = {"name": "turns"}  # noqa: RUF012
    possible_agents = ("a", "b")
    order = "ababa"

    def observation_space(self, agent):
        return spaces.Box(-10, 10, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def start(self, rng):
        pass

    def over(self):
        return self.moves == len(self.order)

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.possible_agents), 0, self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.start(np.random.default_rng(seed))

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.moves, self._cumulative_rewards[agent] = self.moves + 1, 0
        self.rewards = dict.fromkeys(self.agents, 0) | self.move(agent, int(action))
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.over())
        self.agent_selection = self.order[self.moves % len(self.order)]
        return None


class Ledger(TakingTurns):
    """Everyone sees the number of moves made. Move n pays "a" 10 ** (n - 1), and "b" minus twice that."""

    def __init__(self, order="ababa"):
        self.order = order

    def observe(self, agent):
        return np.float32([self.moves])

    def move(self, agent, action):
        return {"a": 10.0 ** (self.moves - 1), "b": -2 * 10.0 ** (self.moves - 1)}


class Nim(TakingTurns):
    """Take one or two of 4 to 8 sticks. Whoever takes the last one wins, and the loser learns so out of turn."""

    order = "ab"

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))

    def start(self, rng):
        self.sticks = int(rng.integers(4, 9))

    def observe(self, agent):
        return {"observation": self.sticks, "action_mask": np.int8([self.sticks > 0, self.sticks > 1])}

    def move(self, agent, action):
        assert action < self.sticks
        self.sticks -= action + 1
        return {} if self.sticks else {each: 1 if each == agent else -1 for each in self.agents}

    def over(self):
        return self.sticks == 0


class Secrets(TakingTurns):
    """Each sees its own sign at its first move only, and is paid 1 for naming it at its second, on the next move."""

    order = "ababa"

    def start(self, rng):
        self.signs, self.due = dict(zip("ab", rng.choice([-1, 1], 2), strict=True)), {}

    def observe(self, agent):
        return np.float32([self.signs[agent] if self.moves < 2 else 0])

    def move(self, agent, action):
        paid, self.due = self.due, {agent: float(2 * action - 1 == self.signs[agent])} if self.moves in (3, 4) else {}
        return paid
