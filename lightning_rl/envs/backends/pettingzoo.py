"""PettingZoo's parallel and turn-based envs."""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_rl.envs.access import Access, LocalAccess
from lightning_rl.envs.backends.tuple_agents import TupleAgents
from lightning_rl.envs.batch import RESERVED, Envs
from lightning_rl.envs.episodes import as_number, find
from lightning_rl.envs.gym_spaces import (
    MASK,
    DroppedParts,
    describe_action,
    describe_agent,
    find_mask,
    forbids,
    observation_parts,
    raw_mask,
)
from lightning_rl.envs.opponents.roles import Scoreboard
from lightning_rl.envs.reward_wrappers import Statistics, load_statistics, statistics_of, task_wrappers
from lightning_rl.envs.wrappers import own_copy
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Group, Space, Spaces, group_name

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

    from lightning_rl.envs.making import EnvMaker


ByAgent = dict[Hashable, Any]


class Turns:
    """Shows an AEC env as a parallel env in which only `movers` act. Agents that have ended are stepped out here.

    A step gives the observations of the next mover and of the agents that ended, and everyone's reward for the move.

    Attributes:
        agents: The agents that are still in the game. Each read of the env's own goes through all its wrappers.
        movers: The agent whose turn it is, or none once the game is over.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.possible_agents = env, getattr(env, "possible_agents", None)
        self.observation_space, self.action_space = env.observation_space, env.action_space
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
        rewards = dict(self.env.rewards)
        observations, terminations, truncations, infos = self._go_to_next_mover()
        return observations, rewards, terminations, truncations, infos

    def _go_to_next_mover(self) -> tuple[ByAgent, ...]:
        env, observations, terminations, truncations = self.env, {}, {}, {}
        infos, self.agents, self.movers = dict(env.infos), list(env.agents), []
        while self.agents:
            agent = env.agent_selection
            observations[agent] = env.observe(agent)
            terminations[agent], truncations[agent] = env.terminations[agent], env.truncations[agent]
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


class Result(NamedTuple):
    """What a step of one env led to. `live` has the agents that go on, and `raw` any rewards beneath wrappers."""

    observations: ByAgent
    terminations: ByAgent
    truncations: ByAgent
    infos: ByAgent
    rewards: ByAgent
    live: list[Hashable]
    raw: ByAgent


class PettingZooEnvs(Envs):
    """Envs whose agents may leave and join. An episode ends when none is left.

    TorchRL's wrapper takes over three times as long a step, and fails on text in `info`.
    """

    def __init__(self, maker: "EnvMaker", envs: list[Any], dropped: DroppedParts) -> None:
        self.envs, self.name, self._recipe, self._dropped = envs, maker.name, maker, dropped
        name, repeat, first = self.name, maker.action_repeat, envs[0].reset(seed=0)
        if not (isinstance(first, tuple) and len(first) == 2):
            raise UsageError(f"{name}.reset() must return (observations, infos), as PettingZoo parallel envs do.")
        if not getattr(envs[0], "possible_agents", None):
            raise UsageError(f"{name} has no possible_agents. List every agent that can ever appear there.")
        self.roles = maker.roles.roles([str(agent) for agent in envs[0].possible_agents], name)
        learners = [agent for agent in envs[0].possible_agents if str(agent) not in self.roles.fixed]
        groups = tuple(replace(x, frame_stack=maker.frame_stack) for x in self._form_groups(learners, first[1]))
        cut_at = maker.max_episode_steps and math.ceil(maker.max_episode_steps / repeat)
        limit = cut_at or getattr(getattr(envs[0], "unwrapped", envs[0]), "max_cycles", None)
        spaces = Spaces(groups, _state_parts(envs[0], name), repeat, turn_based=isinstance(envs[0], Turns))
        super().__init__(name, spaces, len(envs), limit)
        self.cut_at, roles = cut_at, maker.roles
        if isinstance(envs[0], TupleAgents):
            self.reward_wrappers = task_wrappers(envs[0].env)
        if isinstance(envs[0], TupleAgents) and envs[0].wraps_rewards:
            self._keep_raw_rewards()
            self.normalizes_rewards = bool(statistics_of(envs[0].env))
        competitive = bool(roles.teams or spaces.turn_based or roles.opponent_pool or self.roles.rotates)
        if competitive or roles.has_other_players:
            self.scoreboard = Scoreboard(self.roles, spaces, competitive)
        places = {
            agent: (number, slot) for number, group in enumerate(groups) for slot, agent in enumerate(group.agents)
        }
        self._places = {agent: places[str(agent)] for agent in learners}
        self._rows = [
            {
                **{name: self.outcome[group.key(name)] for name in ("reward", "terminated", "truncated")},
                "mask": self.frame[group.key("mask")],
            }
            for group in groups
        ]
        self._live: list[list[Hashable]] = [[] for _ in envs]
        self._infos: list[Mapping[Any, Any]] = [{}] * len(envs)
        self._env_steps = np.zeros(len(envs), np.int64)  # In each episode, where a frame may be several.
        self._action_space = functools.cache(lambda agent: describe_action(envs[0].action_space(agent), name))
        self._parting_infos: list[dict[Hashable, dict[str, object]]] = [{} for _ in envs]

    def _describe(self, agent: Hashable) -> Group:
        """Return an agent's spaces and its team."""
        env, source = self.envs[0], f"agent {agent!r} in {self.name}"
        observed = self._dropped.kept(env.observation_space(agent), source)
        described = describe_agent(observed, env.action_space(agent), False, source)
        return replace(described, team=self.roles.team_of(str(agent)))

    def _form_groups(self, agents: list[Hashable], infos: Mapping) -> list[Group]:
        members: dict[Group, list[Hashable]] = {}
        masked: set[Group] = set()
        for agent in agents:
            members.setdefault(described := self._describe(agent), []).append(agent)
            acts = agent in getattr(self.envs[0], "movers", self.envs[0].agents)
            shown = [infos.get(agent)] if acts else infos.values()
            if any(isinstance(info, Mapping) and MASK in info for info in shown) and not described.action.continuous:
                masked.add(described)
        groups: list[Group] = []
        for described, own in members.items():
            stems, team = {group_name(agent) for agent in own}, described.team
            label = stems.pop() if len(stems) == 1 else "agents"
            if team:
                label = team if sum(other.team == team for other in members) == 1 else f"{team}_{label}"
            while label in RESERVED or any(label == group.name for group in groups):
                label = f"{label}_{len(groups)}"
            names = tuple(map(str, own))
            groups.append(replace(described, name=label, agents=names, masked=described.masked or described in masked))
        return groups

    def _place(self, agent: Hashable) -> tuple[int, int]:
        if agent not in self._places:
            raise UsageError(f"{self.name} has an agent {agent!r} that is not in possible_agents. Add it there.")
        return self._places[agent]

    def _write(self, index: int, observations: Mapping, infos: Mapping, live: list[Hashable]) -> None:
        for rows in self._rows:
            rows["mask"][index] = False
        for agent in live:
            number, slot = self._place(agent)
            self._rows[number]["mask"][index, slot] = True
            if agent not in observations:
                raise UsageError(f"{self.name} lists {agent!r} in agents but gave it no observation. Return one.")
        for agent in dict.fromkeys([*live, *self._live[index]]):
            if agent in observations:
                self._write_agent(index, agent, observations[agent], infos.get(agent))
        self._write_state(index)
        self._live[index], self._infos[index] = live, infos

    def _write_state(self, index: int) -> None:
        if self.spaces.state:
            state = self.envs[index].state()
            for part in self.spaces.state:
                self.frame[part.key("state")][index] = part.read(state, f"{self.name}.state()")

    def _write_agent(self, index: int, agent: Hashable, observation: object, info: object) -> None:
        number, slot = self._places[agent]
        group, source = self.spaces.groups[number], f"agent {agent!r} in {self.name}"
        for part in group.observation:
            self.frame[group.key("observation", part.name)][index, slot] = part.read(observation, source)
        if not group.action.continuous:
            mask = find_mask(group, observation, info, source)
            if group.masked:
                self.frame[group.key(MASK)][index, slot] = group.read_mask(mask, source)

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            self._write(index, *self._reset_one(index, seed))

    def _reset_one(self, index: int, seed: int) -> tuple[ByAgent, ByAgent, list[Hashable]]:
        for values in self.frame.values():
            values[index] = 0
        observations, infos = self.envs[index].reset(seed=seed)
        self._live[index], self._parting_infos[index] = [], {}
        self._env_steps[index] = 0
        if not self.envs[index].agents:
            raise UsageError(f"{self.name} has no live agent after reset(). Fill its agents list there.")
        return observations, infos, list(self.envs[index].agents)

    def _step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        self._clear_results()
        for index in active.tolist():
            acting = self._live[index]
            self._conclude(index, self._play(index, self._chosen(index, actions), acting, acting))

    def _clear_results(self) -> None:
        for rows in self._rows:
            rows["reward"][:] = rows["terminated"][:] = rows["truncated"][:] = 0
        for raw in self.raw_rewards.values():
            raw[:] = 0

    def _chosen(self, index: int, actions: list[np.ndarray]) -> ByAgent:
        """Return the actions of one env's live agents."""
        return {agent: actions[self._places[agent][0]][index, self._places[agent][1]] for agent in self._live[index]}

    def _play(self, index: int, chosen: ByAgent, before: list[Hashable], learners: list[Hashable]) -> Result:
        """Step one env, and hold the actions for `action_repeat` steps.

        They are let go when the live agents change from `before`, or a mask forbids any of them.
        """
        env, repeat, totals = self.envs[index], self.spaces.action_repeat, dict[Hashable, Any]()
        raw: ByAgent = {}
        for _ in range(repeat):
            sent = chosen if repeat == 1 else {agent: own_copy(action) for agent, action in chosen.items()}
            observations, rewards, terminations, truncations, infos = env.step(sent)
            self._env_steps[index] += 1
            totals = rewards if repeat == 1 else summed(totals, rewards)
            if self.raw_rewards:
                raw = summed(raw, env.raw_rewards)
            for key in self.info_report.totalled if learners else ():
                values = [value for agent in learners if (value := find(infos.get(agent), key)) is not None]
                self.info_report.add(key, as_number(values or find(infos, key)), rows=index)
            live = [agent for agent in env.agents if not (terminations.get(agent) or truncations.get(agent))]
            if live != before or (repeat > 1 and self._any_forbidden(chosen, observations, infos)):
                break
        if live and live != before and not self.spaces.turn_based:
            # An agent that has ended and is still listed may have been reset already, and show its new life.
            observations = {x: seen for x, seen in observations.items() if x in live or x not in env.agents}
        return Result(observations, terminations, truncations, infos, totals, live, raw)

    def _any_forbidden(self, chosen: ByAgent, observations: ByAgent, infos: ByAgent) -> bool:
        for agent, action in chosen.items():
            mask = raw_mask(observations.get(agent), infos.get(agent))
            if mask is not None and forbids(mask, action, self._action_space(agent), f"agent {agent!r} in {self.name}"):
                return True
        return False

    def _elapsed(self) -> np.ndarray:
        return self.lengths if self.spaces.turn_based else self._env_steps // self.spaces.action_repeat

    def _conclude(self, index: int, result: Result) -> None:
        """Write one env's rewards, the flags of the agents that have left, and its next frame."""
        for agent in result.rewards.keys() & self._places.keys():
            number, slot = self._places[agent]
            self._rows[number]["reward"][index, slot] = result.rewards[agent]
            if result.raw:
                self.raw_rewards[self.spaces.groups[number].name][index, slot] = result.raw[agent]
        for agent in self._live[index]:
            if agent not in result.live:
                number, slot = self._places[agent]
                truncated = bool(result.truncations.get(agent))
                self._rows[number]["truncated"][index, slot] = truncated
                # An agent that drops out with no flag has ended for good.
                self._rows[number]["terminated"][index, slot] = result.terminations.get(agent) or not truncated
                info = result.infos.get(agent, self._infos[index].get(agent))
                self._parting_infos[index][agent] = dict(info) if isinstance(info, Mapping) else {}
        self._write(index, result.observations, result.infos, result.live)

    def _info(self, index: int, key: str) -> object:
        """Return the value of each agent that has one: from this step, or else from the step at which it left."""
        parted = {agent: x for agent, x in self._parting_infos[index].items() if agent not in self._live[index]}
        values = {
            agent: value
            for agent, info in (*parted.items(), *self._infos[index].items())
            if (value := find(info, key)) is not None
        }
        return list(values.values()) or find(self._infos[index], key)

    def _add_infos(self) -> None:
        """Do nothing: `_play` adds those of each of the env's own steps."""

    def access(self) -> Access:
        return LocalAccess(self.name, [env.env if isinstance(env, TupleAgents | Turns) else env for env in self.envs])

    def reward_statistics(self) -> list[Statistics]:
        return [statistics_of(env.env) for env in self.envs] if self.normalizes_rewards else []

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        for env, own in zip(self.envs, statistics, strict=False):
            load_statistics(env.env, own)

    def _close(self) -> None:
        for env in self.envs:
            env.close()


def summed(totals: ByAgent, rewards: ByAgent) -> ByAgent:
    """Return each agent's total with its reward added."""
    return totals | {agent: totals.get(agent, 0.0) + reward for agent, reward in rewards.items()}


def _state_parts(env: "ParallelEnv", name: str) -> tuple[Space, ...]:
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        return ()
    except TypeError:
        if all(callable(getattr(each, "state", None)) for each in (env, getattr(env, "unwrapped", env))):
            raise
        return ()  # The env keeps its own data under that name, and has no such method.
    if state is None:
        return ()
    if (space := getattr(env, "state_space", None)) is not None and not callable(space):
        return observation_parts(space, f"{name}.state()")
    if isinstance(state, Mapping):
        raise UsageError(f"{name}.state() returns a dict, so the env needs a state_space that describes it.")
    return (Space.box(np.shape(state)),)
