"""Gymnasium envs that have an agent at each place of a Tuple, as level-based foraging and rware do."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.backends.gym_list import check_reset
from lightning_rl.envs.gym_spaces import MASK
from lightning_rl.envs.members import mend_resets
from lightning_rl.envs.reward_wrappers import RAW_REWARD
from lightning_rl.envs.wrappers import Info, MaskInInfo, step_limit
from lightning_rl.errors import UsageError

ByAgent = dict[str, Any]


def has_tuple_of_agents(env: gym.Env, may_try: bool = True) -> bool:
    """Whether an env's Tuples hold agents, and not the parts of one agent's observation and action.

    Its `n_agents` says so. Without that, one step is tried, to see whether each place gets a reward of its own.
    """
    observations = env.observation_space
    actions = env.action_space
    if not (isinstance(observations, gym.spaces.Tuple) and isinstance(actions, gym.spaces.Tuple)):
        return False
    if len(observations) != len(actions):
        return False
    if env.has_wrapper_attr("n_agents"):
        return bool(env.get_wrapper_attr("n_agents") == len(actions))
    if not may_try:
        return False
    try:
        trial = TupleAgents(env, "")
        seen, infos = trial.reset(seed=0)
        chosen = [_legal_action(trial.action_space(agent), seen[agent], infos[agent]) for agent in trial.agents]
        reward: Any = env.step(tuple(chosen))[1]
        return np.shape(reward)[:1] == (len(actions),)
    except Exception:  # As one agent's env, it fails again and the fault is named.
        return False


def _legal_action(space: gym.Space, observation: object, info: Info) -> object:
    mask: Any = observation.get(MASK, info.get(MASK)) if isinstance(observation, Mapping) else info.get(MASK)
    if isinstance(space, gym.spaces.Discrete) and np.shape(mask) == (space.n,):
        return space.start + np.argmax(np.asarray(mask))
    space.seed(0)
    return space.sample()


class TupleAgents:
    """Shows such an env as a PettingZoo parallel env, whose agents are "agent_0", "agent_1" and so on.

    A reward or a flag is one for each agent, or one for all. An agent that has ended repeats its last action, unpaid.

    Args:
        wraps_rewards: Whether its `info` holds the rewards from beneath reward wrappers.

    Attributes:
        raw_rewards: Those of the last step, if it does.
    """

    def __init__(self, env: Any, name: str, wraps_rewards: bool = False) -> None:
        self.wraps_rewards = wraps_rewards
        self.raw_rewards = ByAgent()
        self.env: Any = MaskInInfo(env) if env.has_wrapper_attr("action_masks") else env
        self.name = name
        self.max_cycles = step_limit(env)
        self.possible_agents = [f"agent_{number}" for number in range(len(env.action_space))]
        self.agents: list[str] = []
        self._actions: ByAgent = {}
        mend_resets(env)
        if env.has_wrapper_attr("state_space"):
            self.state_space = env.get_wrapper_attr("state_space")

    def observation_space(self, agent: str) -> gym.Space:
        """Return one agent's."""
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> gym.Space:
        """Return one agent's."""
        return self.env.action_space[self.possible_agents.index(agent)]

    def state(self) -> object:
        """Return the env's global state, or None if it has no such method."""
        method = getattr(self.env.unwrapped, "state", None)
        return method() if callable(method) else None

    def reset(self, seed: int | None = None) -> tuple[ByAgent, ByAgent]:
        """Start an episode."""
        observations, info = check_reset(self.env.reset(seed=seed), self.name)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations, "observations"), self._infos(info)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Apply the live agents' actions."""
        self._actions |= actions
        observations, *results, info = self.env.step(tuple(self._actions[agent] for agent in self.possible_agents))
        rewards, terminations, truncations = map(self._numbers, results, ("rewards", "flags", "flags"))
        rewards = {agent: rewards[agent] for agent in self.agents}
        if self.wraps_rewards:
            raw = self._numbers(info[RAW_REWARD], "rewards")
            self.raw_rewards = {agent: raw[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return self._by_agent(observations, "observations"), rewards, terminations, truncations, self._infos(info)

    def _by_agent(self, values: Any, what: str) -> ByAgent:
        if len(values) != len(self.possible_agents):
            raise UsageError(
                f"{self.name} has {len(self.possible_agents)} agents, but gave {len(values)} {what}. Give one for each."
            )
        return dict(zip(self.possible_agents, values, strict=True))

    def _numbers(self, values: Any, what: str) -> ByAgent:
        if isinstance(values, list | tuple) or np.ndim(values):
            return self._by_agent(values, what)
        return dict.fromkeys(self.possible_agents, values)

    def _infos(self, info: Info) -> ByAgent:
        if MASK not in info:
            return dict.fromkeys(self.possible_agents, info)
        return {agent: {**info, MASK: mask} for agent, mask in self._by_agent(info[MASK], "action masks").items()}

    def close(self) -> None:
        """Close the env."""
        self.env.close()
