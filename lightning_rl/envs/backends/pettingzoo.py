"""PettingZoo's parallel and turn-based envs."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_rl.envs.access import Access, LocalAccess
from lightning_rl.envs.backends.base import RESERVED, Backend, BackendSettings, Buffers, EnvTraits, Farewell
from lightning_rl.envs.backends.tuple_agents import TupleAgents
from lightning_rl.envs.backends.turns import ByAgent, Turns
from lightning_rl.envs.episodes import Start, as_number, find, totalled_keys
from lightning_rl.envs.gym_spaces import (
    MASK,
    describe_action,
    describe_agent,
    find_mask,
    forbids,
    observation_parts,
    raw_mask,
)
from lightning_rl.envs.reward_wrappers import Statistics, load_statistics, statistics_of, task_wrappers
from lightning_rl.envs.roles import Scoreboard
from lightning_rl.envs.wrappers import own_copy
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Group, Space, Spaces, group_name
from lightning_rl.tensors import Key

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv


class Result(NamedTuple):
    """What a step of one env led to. `live` has the agents that go on, and `raw` any rewards beneath wrappers."""

    observations: ByAgent
    terminations: ByAgent
    truncations: ByAgent
    infos: ByAgent
    rewards: ByAgent
    live: list[Hashable]
    raw: ByAgent


class Seat:
    """One learner's entries of the buffers, as views of `[envs, ...]`."""

    def __init__(self, buffers: Buffers, number: int, group: Group, slot: int, source: str) -> None:
        self.number = number
        self.group = group
        self.slot = slot
        self.source = source
        self.raw: dict[int, tuple[object, object]] = {}
        arrays = buffers.results | buffers.frame
        self.parts = [(x, arrays[group.key("observation", x.name)][:, slot]) for x in group.observation]
        self.legal = arrays[group.key(MASK)][:, slot] if group.masked else None
        self.reward = arrays[group.key("reward")][:, slot]
        self.task_reward = buffers.task_reward(group)[:, slot]
        self.terminated = arrays[group.key("terminated")][:, slot, 0]
        self.truncated = arrays[group.key("truncated")][:, slot, 0]
        self.present = arrays[group.key("mask")][:, slot, 0]

    def write(self, index: int, observation: object, info: object) -> None:
        """Write what the agent sees in one env."""
        self.raw[index] = (observation, info)
        for part, rows in self.parts:
            rows[index] = part.read(observation, self.source)
        if not self.group.action.continuous:
            mask = find_mask(self.group, observation, info, self.source)
            if self.legal is not None:
                self.legal[index] = self.group.read_mask(mask, self.source)


class PettingZooBackend(Backend):
    """Envs whose agents may leave and join. An episode ends when none is left.

    TorchRL's wrapper takes over three times as long a step, and fails on text in `info`. `reset` and `step` are made of
    public parts, which `MatchBackend` puts together in another way.

    Attributes:
        roles: Who plays each agent. Only those that learn have a place in the buffers.
        live: For each env, the learners that act next.
    """

    def __init__(self, settings: BackendSettings, envs: list[Any]) -> None:
        name = settings.name
        first = envs[0].reset(seed=0)
        if not (isinstance(first, tuple) and len(first) == 2):
            raise UsageError(f"{name}.reset() must return (observations, infos), as PettingZoo parallel envs do.")
        if not getattr(envs[0], "possible_agents", None):
            raise UsageError(f"{name} has no possible_agents. List every agent that can ever appear there.")
        self.envs = envs
        self.roles = settings.roles.roles([str(agent) for agent in envs[0].possible_agents], name)
        self.live: list[list[Hashable]] = [[] for _ in envs]
        self._name = name
        self._dropped = settings.dropped
        learners = [agent for agent in envs[0].possible_agents if str(agent) not in self.roles.fixed]
        groups = tuple(self._form_groups(learners, first[1]))
        self.traits = self._find_traits(settings, groups)
        self.buffers = Buffers(self.traits)

        self._by_name = by_name = {str(agent): agent for agent in learners}
        self._seats = {
            by_name[agent]: Seat(self.buffers, number, group, slot, f"agent {by_name[agent]!r} in {name}")
            for number, group in enumerate(groups)
            for slot, agent in enumerate(group.agents)
        }
        self._presence = [self.buffers.frame[group.key("mask")] for group in groups]
        self._env_steps = np.zeros(len(envs), np.int64)  # In each episode, where a frame may be several.
        self._action_space = functools.cache(lambda agent: describe_action(envs[0].action_space(agent), name))
        self._infos: list[Mapping[Any, Any]] = [{}] * len(envs)
        self._parting_infos: list[dict[Hashable, dict[str, object]]] = [{} for _ in envs]
        # For each entry of `info` that is totalled, each env's sum and count within the last step.
        self._info_totals = {key: np.zeros((2, len(envs))) for key in totalled_keys(settings.info_keys)}

    def _find_traits(self, settings: BackendSettings, groups: tuple[Group, ...]) -> EnvTraits:
        env = self.envs[0]
        asked = settings.roles
        spaces = Spaces(groups, _state_parts(env, self._name), turn_based=isinstance(env, Turns))
        cut_at = settings.max_episode_steps and math.ceil(settings.max_episode_steps / settings.action_repeat)
        own_limit = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
        competitive = bool(asked.teams or spaces.turn_based or asked.opponent_pool or self.roles.rotates)
        is_scored = competitive or asked.has_other_players
        shapes_rewards = isinstance(env, TupleAgents) and env.wraps_rewards
        return settings.traits(
            spaces,
            len(self.envs),
            step_limit=cut_at or (own_limit and math.ceil(own_limit / settings.action_repeat)),
            cut_at=cut_at,
            shapes_rewards=shapes_rewards,
            normalizes_rewards=shapes_rewards and bool(statistics_of(env.env)),
            reward_wrappers=task_wrappers(env.env) if isinstance(env, TupleAgents) else (),
            scoreboard=Scoreboard(self.roles, spaces, competitive) if is_scored else None,
        )

    def describe(self, agent: Hashable) -> Group:
        """Return an agent's spaces and its team."""
        env = self.envs[0]
        source = f"agent {agent!r} in {self._name}"
        observed = self._dropped.kept(env.observation_space(agent), source)
        described = describe_agent(observed, env.action_space(agent), False, source)
        return replace(described, team=self.roles.team_of(str(agent)))

    def _form_groups(self, agents: list[Hashable], infos: Mapping) -> list[Group]:
        members: dict[Group, list[Hashable]] = {}
        masked: set[Group] = set()
        acting = self.envs[0].movers if isinstance(self.envs[0], Turns) else self.envs[0].agents
        for agent in agents:
            described = self.describe(agent)
            members.setdefault(described, []).append(agent)
            shown = [infos.get(agent)] if agent in acting else infos.values()
            if any(isinstance(info, Mapping) and MASK in info for info in shown) and not described.action.continuous:
                masked.add(described)
        groups: list[Group] = []
        for described, own in members.items():
            stems = {group_name(agent) for agent in own}
            team = described.team
            label = stems.pop() if len(stems) == 1 else "agents"
            if team:
                label = team if sum(other.team == team for other in members) == 1 else f"{team}_{label}"
            while label in RESERVED or any(label == group.name for group in groups):
                label = f"{label}_{len(groups)}"
            names = tuple(map(str, own))
            groups.append(replace(described, name=label, agents=names, masked=described.masked or described in masked))
        return groups

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        for index, start in zip(indices.tolist(), starts, strict=True):
            self.write(index, *self.reset_one(index, start.seed))

    def reset_one(self, index: int, seed: int) -> tuple[ByAgent, ByAgent, list[Hashable]]:
        """Reset one env, and return its observations, its infos and its live agents."""
        for values in self.buffers.frame.values():
            values[index] = 0
        observations, infos = self.envs[index].reset(seed=seed)
        self.live[index] = []
        self._parting_infos[index] = {}
        self._env_steps[index] = 0
        if not self.envs[index].agents:
            raise UsageError(f"{self._name} has no live agent after reset(). Fill its agents list there.")
        return observations, infos, list(self.envs[index].agents)

    def step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        self.clear_results()
        for index in active.tolist():
            acting = self.live[index]
            self.conclude(index, self.play(index, self.chosen(index, actions), acting, acting))

    def clear_results(self) -> None:
        """Forget the rewards, flags and totals of the last step."""
        for values in (*self.buffers.results.values(), *self.buffers.raw_rewards.values(), *self._info_totals.values()):
            values[...] = 0

    def chosen(self, index: int, actions: list[np.ndarray]) -> ByAgent:
        """Return the actions of one env's live agents."""
        seats = self._seats
        return {agent: actions[seats[agent].number][index, seats[agent].slot] for agent in self.live[index]}

    def play(self, index: int, chosen: ByAgent, before: list[Hashable], learners: list[Hashable]) -> Result:
        """Step one env, and hold the actions for `action_repeat` steps.

        They are let go when the live agents change from `before`, or a mask forbids any of them.
        """
        env = self.envs[index]
        repeat = self.traits.spaces.action_repeat
        totals: ByAgent = {}
        raw: ByAgent = {}
        for _ in range(repeat):
            sent = chosen if repeat == 1 else {agent: own_copy(action) for agent, action in chosen.items()}
            observations, rewards, terminations, truncations, infos = env.step(sent)
            self._env_steps[index] += 1
            if repeat == 1:
                totals = rewards
            else:
                add_rewards(totals, rewards)
            if self.buffers.raw_rewards:
                add_rewards(raw, env.raw_rewards)
            if learners and self._info_totals:
                self._add_infos(index, infos, learners)
            live = list(env.agents)
            if any(terminations.values()) or any(truncations.values()):
                live = [agent for agent in live if not (terminations.get(agent) or truncations.get(agent))]
            if live != before or (repeat > 1 and self._any_forbidden(chosen, observations, infos)):
                break
        if live and live != before and not self.traits.spaces.turn_based:
            # An agent that has ended and is still listed may have been reset already, and show its new life.
            observations = {x: seen for x, seen in observations.items() if x in live or x not in env.agents}
        return Result(observations, terminations, truncations, infos, totals, live, raw)

    def _add_infos(self, index: int, infos: ByAgent, learners: list[Hashable]) -> None:
        for key, totals in self._info_totals.items():
            values = [value for agent in learners if (value := find(infos.get(agent), key)) is not None]
            mean = as_number(values or find(infos, key))
            if math.isfinite(mean):
                totals[:, index] += (mean, 1)

    def _any_forbidden(self, chosen: ByAgent, observations: ByAgent, infos: ByAgent) -> bool:
        for agent, action in chosen.items():
            mask = raw_mask(observations.get(agent), infos.get(agent))
            if mask is not None and forbids(
                mask, action, self._action_space(agent), f"agent {agent!r} in {self._name}"
            ):
                return True
        return False

    def elapsed(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.traits.spaces.turn_based else self.frames_played()

    def frames_played(self) -> np.ndarray:
        """Return the steps of each env's episode, of which `action_repeat` count as one."""
        return self._env_steps // self.traits.spaces.action_repeat

    def conclude(self, index: int, result: Result, endings: Mapping[Hashable, str] | None = None) -> None:
        """Write one env's rewards, the flags of the agents that have left, and its next frame.

        Args:
            endings: The flag that each agent first left with, if it may have come back since, and left again.
        """
        for agent, reward in result.rewards.items():
            if (seat := self._seats.get(agent)) is not None:
                seat.reward[index] = reward
                if result.raw:
                    seat.task_reward[index] = result.raw[agent]
        for agent in self._leaving(index, result.live):
            seat = self._seats[agent]
            truncated = bool(result.truncations.get(agent))
            seat.truncated[index] = truncated
            # An agent that drops out with no flag has ended for good.
            seat.terminated[index] = bool(result.terminations.get(agent)) or not truncated
            info = result.infos.get(agent, self._infos[index].get(agent))
            self._parting_infos[index][agent] = dict(info) if isinstance(info, Mapping) else {}
        for agent, ending in (endings or {}).items():
            self._seats[agent].terminated[index] = ending == "terminated"
            self._seats[agent].truncated[index] = ending == "truncated"
        self.write(index, result.observations, result.infos, result.live)

    def _leaving(self, index: int, live: list[Hashable]) -> list[Hashable]:
        """Return the learners that have acted in an env, and are not in `live`."""
        if live == self.live[index]:
            return []
        staying = set(live)
        return [agent for agent in self.live[index] if agent not in staying]

    def write(self, index: int, observations: Mapping, infos: Mapping, live: list[Hashable]) -> None:
        """Write one env's frame, in which the learners in `live` act next."""
        for present in self._presence:
            present[index] = False
        for agent in live:
            if (seat := self._seats.get(agent)) is None:
                raise UsageError(f"{self._name} has an agent {agent!r} that is not in possible_agents. Add it there.")
            if agent not in observations:
                raise UsageError(f"{self._name} lists {agent!r} in agents but gave it no observation. Return one.")
            seat.present[index] = True
            seat.write(index, observations[agent], infos.get(agent))
        for agent in self._leaving(index, live):
            if agent in observations:
                self._seats[agent].write(index, observations[agent], infos.get(agent))
        self._write_state(index)
        self.live[index] = live
        self._infos[index] = infos

    def _write_state(self, index: int) -> None:
        if self.traits.spaces.state:
            state = self.envs[index].state()
            for part in self.traits.spaces.state:
                self.buffers.frame[part.key("state")][index] = part.read(state, f"{self._name}.state()")

    def farewell(self, index: int, agent: Hashable, observation: object, info: object) -> list[Farewell]:
        """Return the entries of the frame that a learner which has just left sees, and the state."""
        seat = self._seats[agent]
        seat.write(index, observation, info)
        self._write_state(index)
        group = seat.group
        frame = self.buffers.frame
        places: dict[Key, tuple[int, ...]] = {part.key("state"): (index,) for part in self.traits.spaces.state}
        places |= {key: (index, seat.slot) for key in frame if key[0] == group.name and key != group.key("mask")}
        return [Farewell(key, place, frame[key][place].copy()) for key, place in places.items()]

    def info(self, index: int, key: str) -> object:
        """Return the value of each agent that has one: from this step, or else from the step at which it left."""
        live = set(self.live[index])
        parted = {agent: x for agent, x in self._parting_infos[index].items() if agent not in live}
        values = {
            agent: value
            for agent, info in (*parted.items(), *self._infos[index].items())
            if (value := find(info, key)) is not None
        }
        return list(values.values()) or find(self._infos[index], key)

    def raw(self, index: int, agent: str) -> tuple[object, object]:
        return self._seats[self._by_name[agent]].raw[index]

    def info_totals(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        sums, counts = self._info_totals[key]
        return np.where(counts > 0, sums, np.nan), counts

    def access(self) -> Access:
        return LocalAccess(self._name, [env.env if isinstance(env, TupleAgents | Turns) else env for env in self.envs])

    def reward_statistics(self) -> list[Statistics]:
        return [statistics_of(env.env) for env in self.envs] if self.traits.normalizes_rewards else []

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        for env, own in zip(self.envs, statistics, strict=False):
            load_statistics(env.env, own)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def add_rewards(totals: ByAgent, rewards: ByAgent) -> None:
    """Add each agent's reward to its total."""
    for agent, reward in rewards.items():
        totals[agent] = totals.get(agent, 0.0) + reward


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
