"""PettingZoo's turn-based envs, shown as parallel ones."""

from collections.abc import Hashable
from typing import Any

from lightning_rl.errors import UsageError

ByAgent = dict[Hashable, Any]


class Turns:
    """Shows an AEC env as a parallel env in which only `movers` act. Agents that have ended are stepped out here.

    A step gives the observations of the next mover and of the agents that ended, and the move's rewards that are not 0.

    Attributes:
        agents: The agents that are still in the game. Each read of the env's own goes through all its wrappers.
        movers: The agent whose turn it is, or none once the game is over.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.possible_agents = getattr(env, "possible_agents", None)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.unwrapped = env.unwrapped
        self.agents: list[Hashable] = []
        self.movers: list[Hashable] = []

    @property
    def state_space(self) -> object:
        """The env's own, if it has one."""
        return getattr(self.env, "state_space", None)

    def state(self) -> object:
        """Return the env's global state, or None if it has no such method."""
        return self.env.state() if callable(self.unwrapped.state) else None

    def reset(self, seed: int | None = None) -> tuple[ByAgent, ByAgent]:
        """Start a game."""
        self.env.reset(seed=seed)
        observations, _, _, infos = self._go_to_next_mover()
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Make the mover's move."""
        self.env.step(actions[self.movers[0]])
        rewards = {agent: reward for agent, reward in self.env.rewards.items() if reward != 0}
        observations, terminations, truncations, infos = self._go_to_next_mover()
        return observations, rewards, terminations, truncations, infos

    def _go_to_next_mover(self) -> tuple[ByAgent, ...]:
        env = self.env
        observations = {}
        terminations = {}
        truncations = {}
        infos = dict(env.infos)
        self.agents = list(env.agents)
        self.movers = []
        while self.agents:
            agent = env.agent_selection
            observations[agent] = env.observe(agent)
            terminations[agent] = env.terminations[agent]
            truncations[agent] = env.truncations[agent]
            if not (terminations[agent] or truncations[agent]):
                self.movers = [agent]
                break
            env.step(None)
            self.agents = list(env.agents)
            if agent in self.agents:
                raise UsageError(
                    f"{env} keeps {agent!r} in agents after it has ended. In step(), hand such an agent's action to "
                    "self._was_dead_step, as PettingZoo asks."
                )
        return observations, terminations, truncations, infos

    def close(self) -> None:
        """Close the env."""
        self.env.close()
