"""TorchRL envs, with one agent or many."""

import math
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import (
    EnvBase,
    GymWrapper,
    ParallelEnv,
    PettingZooWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.libs.vmas import VmasWrapper

from lightning_rl.envs.access import Access, LocalAccess
from lightning_rl.envs.backends.base import RESERVED, Backend, BackendSettings, Buffers, EnvTraits
from lightning_rl.envs.backends.torchrl_transforms import (
    RawRewards,
    base_of,
    has_auto_reset,
    hides_final_observation,
    members_of,
    normalizes_rewards,
    shaping_transforms,
    transform_faults,
    transforms_of,
)
from lightning_rl.envs.episodes import SUCCESS, Start, info_metrics
from lightning_rl.envs.roles import Roles, Scoreboard
from lightning_rl.envs.wrappers import lift_max_cycles, lift_time_limits
from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.policy.module import BOOKKEEPING, as_key, for_spec
from lightning_rl.processes import end_all, requeue_signals_blocked
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.spaces import Group, Space, Spaces, from_leaves
from lightning_rl.tensors import Key


class TorchRLBackend(Backend):
    """A TorchRL env with one batch axis, on its own device. Groups are the nested places of its action keys.

    Args:
        members: The envs that the batch is made of, if it was put together here.
        make_another: Makes one more copy of the env, whose transforms should be the same.
    """

    def __init__(
        self,
        settings: BackendSettings,
        env: EnvBase,
        members: Sequence[EnvBase],
        make_another: Callable[[], EnvBase] | None = None,
    ) -> None:
        name = settings.name
        if len(env.batch_size) != 1:
            raise UsageError(f"{name} has the batch size {tuple(env.batch_size)}. Give it one batch axis, or none.")
        self.env = env
        self._name = name
        self._dropped = settings.dropped
        self._members = members
        self._action_parts = group_action_keys(env)
        self._action_keys = list(self._action_parts)
        self._sources: dict[Key, tuple[Key, TensorSpec | None]] = {}
        self._in_processes = isinstance(base_of(env), ParallelEnv)
        self._processes: set[BaseProcess] = set()
        self._vmas_state = list(_shared_vmas_state())
        self._set_seed = self._simulating()(env.set_seed)
        if isinstance(base_of(env), VmasWrapper):  # Whoever seeds this env means this batch's random state.
            vars(env)["set_seed"] = self._set_seed
        self._raw: RawRewards | None = None
        self.traits = self._read_transforms(self._find_traits(settings), make_another)
        self.buffers = Buffers(self.traits)

        self._data: TensorDictBase = None
        self._last: TensorDictBase = None
        self._acted: dict[str, Tensor] = {}  # For each group of agents, those that took the last step.
        self._info_keys = {metric.key for metric in info_metrics([*settings.info_keys, SUCCESS])}
        # For each of those keys and each group, every agent's value at the last step at which it acted.
        self._agent_infos: dict[tuple[str, str], Tensor] = {}

    def _find_traits(self, settings: BackendSettings) -> EnvTraits:
        env = self.env
        name = self._name
        cut_at = _take_over_vmas_limit(env, settings.max_episode_steps)
        groups = tuple(self._describe(key, name) for key in self._action_keys)
        if len(groups) > 1 and not all(group.agents for group in groups):
            raise UsageError(f"{name} has actions both for agents and for itself: {env.action_keys}. Keep one kind.")
        for taken in RESERVED & {group.name for group in groups}:
            raise UsageError(f"{name} has a group called {taken!r}, which is a key of a batch. Rename the group.")
        state: tuple[Space, ...] = ()
        if groups[0].agents and "state" in env.full_observation_spec.keys(leaves_only=True):
            state = (_space(env.full_observation_spec["state"], 1, name),)
            self._sources["state",] = (("state",), env.full_observation_spec["state"])
        scoreboard = None
        if settings.roles.teams and groups[0].agents:
            roles = settings.roles.roles(Spaces(groups).agents, name)
            groups = tuple(replace(group, team=_team_of(group, roles, name)) for group in groups)
            scoreboard = Scoreboard(roles, Spaces(groups), competitive=True)
        return settings.traits(
            Spaces(groups, state),
            env.batch_size[0],
            step_limit=cut_at,
            cut_at=cut_at,
            device=_device_of(env),
            replayable=False,
            steps_as_a_batch=True,
            scoreboard=scoreboard,
        )

    def _read_transforms(self, traits: EnvTraits, make_another: Callable[[], EnvBase] | None) -> EnvTraits:
        """Return the traits with what the transforms add to them."""
        members = members_of(self.env)
        envs = [self.env, *members]
        faults = tuple(transform_faults(envs, make_another, self._name))
        self._auto_resets = has_auto_reset(envs)
        self._hides_final = hides_final_observation(envs)
        if self._in_processes and shaping_transforms(members) and not base_of(self.env).is_closed:
            out_of_reach = (
                f"The processes of {self._name} clip or normalise rewards and have started, so returns would be logged "
                "as shaped. Put that transform around the ParallelEnv, or hand the env over before its first reset."
            )
            return replace(traits, faults=(*faults, out_of_reach))
        shaping = shaping_transforms(envs)
        if shaping:
            self._raw = RawRewards(self.env, members)
        return replace(
            traits,
            faults=faults,
            shapes_rewards=bool(shaping),
            normalizes_rewards=normalizes_rewards(envs),
            reward_wrappers=tuple(dict.fromkeys(type(each).__name__ for each in shaping)),
        )

    @contextmanager
    def _simulating(self) -> Iterator[None]:
        """Give VMAS this batch's own random state, and tell of a dead worker in one line."""
        shared = _shared_vmas_state()
        others = list(shared)
        shared[:] = self._vmas_state or shared
        try:
            yield
        except (RuntimeError, ValueError, EOFError, ConnectionError) as error:
            # After a death TorchRL gives the other workers 0.1 s to end, and fails to close those that take longer.
            words = r"worker.* dead|process failed|Cannot close a process|process object is closed"
            lost = isinstance(error, EOFError | ConnectionError) or re.search(words, str(error))
            if not (self._in_processes and lost):
                raise
            end_all(self._processes & set(multiprocessing.active_children()))
            cause = str(error).partition("\n")[0] or "its pipe was closed"
            cause = "TorchRL found it ended." if isinstance(error, ValueError) else cause
            raise ActorDiedError(f"A process of {self._name} died: {cause}") from None
        finally:
            self._vmas_state = list(shared)
            shared[:] = others

    def reseed(self, seed: int) -> None:
        # Some envs seed torch's global generator. A ParallelEnv starts its workers at its first call, which is this.
        others = set(multiprocessing.active_children())
        with isolated(), requeue_signals_blocked() if self._in_processes else nullcontext():
            self._set_seed(derive_seed(seed, 0, 0))
        self._processes |= set(multiprocessing.active_children()) - others

    def _describe(self, action_key: Key, name: str) -> Group:
        place = action_key[:-1]
        specs = self.env.full_observation_spec
        holder = self.env.full_action_spec[place] if place else self.env.full_action_spec
        many = len(holder.shape) == 2
        agents = _group_map(self.env).get(place[-1]) if many else ()
        agents = agents or tuple(f"{place[-1]}_{number}" for number in range(holder.shape[1] if many else 0))
        axes = 2 if many else 1
        place = place if many else ()
        own = specs[place] if place else specs
        keys = [key for key in map(as_key, own.keys(True, True)) if key[0] not in BOOKKEEPING]
        leaves = [
            replace(_space(self.env.full_action_spec[key], axes, name), path=path)
            for path, key in self._action_parts[action_key].items()
        ]
        group = Group((), from_leaves(leaves), ".".join(place), tuple(agents))
        parts = []
        for key in (key for key in keys if not self._dropped.has(key)):
            try:
                part = replace(_space(own[key], axes, name), path=() if len(keys) == 1 else key)
            except UsageError as error:
                raise UsageError(f"{error} {self._dropped.advice(key)}") from None
            self._sources[group.key("observation", part.name)] = ((*place, *key), own[key])
            parts.append(part)
        if keys and not parts:
            raise UsageError(f"drop_observations leaves {name} nothing to observe. Keep at least one part.")
        masked = "action_mask" in own.keys(leaves_only=True) and not group.action.continuous
        if masked:
            self._sources[group.key("action_mask")] = ((*place, "action_mask"), None)
        if many and "mask" in own.keys(leaves_only=True):
            self._sources[group.key("mask")] = ((*place, "mask"), None)
        return replace(group, observation=tuple(parts), masked=masked)

    def _write(self, data: TensorDictBase, rows: Tensor | None = None) -> None:
        for key, (source, spec) in self._sources.items():
            values = data[source]
            if isinstance(spec, OneHot):
                values = spec.to_categorical(values, safe=False)
            frame = self.buffers.frame[key]
            values = self.buffers.arrays.of(values).reshape(frame.shape)
            if rows is None:
                frame.copy_(values)
            else:
                self.buffers.arrays.put(frame, rows, values)

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        chosen = self.buffers.rows(indices)
        if len(indices) == self.traits.num_envs:
            with self._simulating():
                if self._auto_resets:  # After an ending, its first reset shows the episode that it had begun by itself.
                    self.env.reset()
                self._data = self.env.reset()
        else:
            for key, spec in zip(self.env.reset_keys, self._done_specs(), strict=True):
                self._data[key] = (
                    chosen.view(-1, *[1] * (len(spec.shape) - 1)).expand(spec.shape).to(spec.device).clone()
                )
            with self._simulating():
                self._data = self.env.reset(self._data).exclude(*self.env.reset_keys)
        for values in self._agent_infos.values():
            self.buffers.arrays.put(values, chosen, np.nan)
        for group in self.traits.spaces.groups:
            if group.agents:
                self.buffers.arrays.put(self.buffers.frame[group.key("mask")], chosen, True)
        self._write(self._data, chosen)

    def _done_specs(self) -> list[TensorSpec]:
        return [self.env.full_done_spec[(*as_key(key)[:-1], "done")] for key in self.env.reset_keys]

    def restart(self, ended: np.ndarray, starts: Iterable[Start]) -> None:
        may_be_cut = self.traits.cut_at is not None or not self.traits.spaces.multi_agent
        cut_alone = may_be_cut and len(ended) < self.traits.num_envs
        if self._auto_resets and cut_alone and not self._read((), "done", (self.traits.num_envs, 1))[ended].all():
            raise UsageError(
                f"max_episode_steps cannot end an episode of {self._name}, which was made with auto_reset=True and "
                "ignores a reset of some of its envs. Leave it out, and set the limit in the env."
            )
        self.reset(ended, starts)

    def hides_final_observation(self) -> bool:
        return self._hides_final

    def step(self, actions: list[Tensor], active: np.ndarray) -> None:
        for keys, group, action in zip(self._action_parts.values(), self.traits.spaces.groups, actions, strict=True):
            for leaf, values in zip(group.action.leaves, group.action.split(action).values(), strict=True):
                spec = self.env.full_action_spec[key := keys[tuple(map(str, leaf.path))]]
                self._data[key] = for_spec(values, leaf, spec, spec.shape)
        with self._simulating():
            stepped = self.env.step(self._data)
            raw = None if self._raw is None else self._raw.take(stepped)
        self._last = stepped["next"]
        self._data = self.env.step_mdp(stepped)
        over = self._read((), "done", (self.traits.num_envs, 1, 1), optional=True)
        for group, key in zip(self.traits.spaces.groups, self._action_keys, strict=True):
            place = key[:-1] if group.agents else ()
            reward, terminated, truncated = (
                self.buffers.results[group.key(n)] for n in ("reward", "terminated", "truncated")
            )
            reward[:] = self._read(place, "reward", reward.shape)
            if raw is not None:
                self.buffers.raw_rewards[group.name][:] = self._read(place, "reward", reward.shape, source=raw)
            terminated[:] = self._read(place, "terminated", reward.shape)
            truncated[:] = self._read(place, "truncated", reward.shape, optional=True)
            truncated |= self._read(place, "done", reward.shape) & ~terminated
            if group.agents:
                self._acted[group.name] = self.buffers.frame[group.key("mask")][..., 0].clone()
                self._note_infos(group, place)
        # Where there is no final observation, the one before stands in.
        self._write(self._last, ~over[:, 0, 0] if self._hides_final else None)
        for group in self.traits.spaces.groups:
            if group.agents:
                terminated = self.buffers.results[group.key("terminated")]
                truncated = self.buffers.results[group.key("truncated")]
                truncated |= over & ~terminated
                self.buffers.frame[group.key("mask")] &= ~(terminated | truncated)

    def _read(
        self, place: Key, name: str, shape: tuple[int, ...], optional: bool = False, source: TensorDictBase = None
    ) -> Tensor:
        """Return a group's entry of the last step or of `source`, or else the env's, ready to broadcast to `shape`."""
        source = self._last if source is None else source
        values = source.get((*place, name), source.get(name, None))
        if values is None and not optional:
            raise UsageError(f"{self._name} gives no {name!r}, in the agents' group or at the top level.")
        array = (
            self.buffers.arrays.zeros((self.traits.num_envs,), bool)
            if values is None
            else self.buffers.arrays.of(values)
        )
        if array.numel() not in (self.traits.num_envs, math.prod(shape)) and name == "reward":
            raise UsageError(
                f"{self._name} gives rewards of shape {tuple(array.shape)}. Sum them to one for each env or agent."
            )
        return array.reshape(self.traits.num_envs, -1, *[1] * (len(shape) - 2))

    def _entry(self, place: Key, key: str) -> Tensor | None:
        """Return the last step's tensor under `place` and a key whose dots may lead into nested entries."""
        for path in dict.fromkeys([(key,), tuple(key.split("."))]):
            with suppress(ValueError):  # The path leads through a tensor.
                if isinstance(values := self._last.get((*place, *path), None), Tensor):
                    return values
        return None

    def _agent_info(self, group: Group, place: Key, key: str) -> Tensor | None:
        values = self._entry((*place, "info"), key)
        return (
            values
            if values is None
            else self.buffers.arrays.of(values).float().reshape(*self._acted[group.name].shape, -1).mean(-1)
        )

    def _note_infos(self, group: Group, place: Key) -> None:
        for key in self._info_keys:
            if (means := self._agent_info(group, place, key)) is not None:
                latest = self._agent_infos.setdefault((key, group.name), torch.full_like(means, np.nan))
                self.buffers.arrays.put(latest, self._acted[group.name], means)

    def _env_info(self, key: str) -> Tensor | None:
        """Return an entry that belongs to each env as a whole."""
        beside_actions = (
            () if self.traits.spaces.multi_agent else ((*action[:-1], "info") for action in self._action_keys)
        )
        places = dict.fromkeys([(), ("info",), *beside_actions])
        return next((values for place in places if (values := self._entry(place, key)) is not None), None)

    def may_have_info(self, key: str) -> bool:
        return self._last is not None and (
            self._env_info(key) is not None or any(key == x for x, _ in self._agent_infos)
        )

    def info(self, index: int, key: str) -> object:
        if not self.may_have_info(key):
            return None
        if (values := self._env_info(key)) is not None:
            return values[index]
        return torch.cat([rows[index] for (name, _), rows in self._agent_infos.items() if name == key]).nanmean()

    def info_column(self, key: str) -> Tensor:
        if (values := self._env_info(key)) is not None:
            return self.buffers.arrays.of(values).float().reshape(self.traits.num_envs, -1).mean(1)
        columns = [torch.full((self.traits.num_envs, 1), np.nan, device=self.traits.device)]
        for group, action in zip(self.traits.spaces.groups, self._action_keys, strict=True):
            if group.agents and (means := self._agent_info(group, action[:-1], key)) is not None:
                columns.append(means.where(self._acted[group.name], np.nan))
        return torch.cat(columns, 1).nanmean(1)

    def access(self) -> Access:
        return LocalAccess(self._name, self._members or [self.env], hides_envs=not self._members)

    def close(self) -> None:
        if not self.env.is_closed:
            with suppress(ActorDiedError), self._simulating():  # A dead worker cannot be told to close.
                self.env.close()


class _LeftOpen(TransformedEnv):
    """Shows an env's specs, and does not close it."""

    def close(self, **kwargs: object) -> None:
        pass


def in_series(envs: Sequence[EnvBase]) -> SerialEnv:
    """Return a batch of these very envs. TorchRL first asks for one more, to read its specs and close it."""
    return SerialEnv(len(envs), iter([_LeftOpen(envs[0], auto_unwrap=False), *envs]).__next__)


def group_action_keys(env: EnvBase) -> dict[Key, dict[Key, Key]]:
    """Return each group's action keys by their path within its action. A group that has only one has the path `()`.

    A group is known by the key of its whole action, whose parent holds the group's other entries.
    """
    by_place: dict[Key, list[Key]] = {}
    for key in map(as_key, env.action_keys):
        place = key[: key.index("action")] if "action" in key else key[:-1]
        has_agents = place and len(env.full_action_spec[place].shape) == 2
        by_place.setdefault(place if has_agents else (), []).append(key)
    groups: dict[Key, dict[Key, Key]] = {}
    for place, keys in by_place.items():
        if len(keys) == 1:
            groups[keys[0]] = {(): keys[0]}
        else:
            skipped = len(place) + all(key[len(place)] == "action" for key in keys)
            groups[*place, "action"] = {key[skipped:]: key for key in keys}
    return groups


def _group_map(env: EnvBase) -> dict[str, Sequence[str]]:
    """Return the names of each group's agents, where the env gives them."""
    named = None if isinstance(base_of(env), BatchedEnvBase) else getattr(env, "group_map", None)
    return named if isinstance(named, dict) else {}


def _team_of(group: Group, roles: Roles, name: str) -> str:
    if len(teams := sorted(set(map(roles.team_of, group.agents)))) > 1:
        raise UsageError(
            f"teams divides the group {group.name!r} of {name} between {' and '.join(teams)}. Make the env with a "
            "group for each team, as its group_map argument does."
        )
    return teams[0]


def _space(spec: TensorSpec, axes: int, name: str) -> Space:
    """Describe what one agent has of a spec that starts with `axes` batch and agent axes."""
    if isinstance(spec, Composite) or -1 in spec.shape or spec.dtype is None:
        raise UsageError(
            f"{name} has a spec with no fixed array shape: {type(spec).__name__}. Remove it with a transform."
        )
    if isinstance(spec, OneHot | MultiOneHot):
        spec = spec.to_categorical_spec()
    shape = tuple(spec.shape[axes:])
    first = (0,) * axes
    if isinstance(spec, Binary):
        return Space.of("multi_binary", shape, "int64", 0, 1)
    if isinstance(spec, MultiCategorical):
        return Space.of("multi_discrete", shape, "int64", 0, spec.nvec.expand(spec.shape)[first].cpu().numpy() - 1)
    if isinstance(spec, Categorical):
        return Space.of("multi_discrete" if shape else "discrete", shape, "int64", 0, spec.n - 1)
    dtype = str(spec.dtype).removeprefix("torch.")
    if isinstance(spec, Bounded):
        return Space.box(shape, spec.low[first].cpu().numpy(), spec.high[first].cpu().numpy(), dtype)
    return Space.box(shape, 0, 255, dtype) if dtype == "uint8" else Space.box(shape, dtype=dtype)


def _device_of(env: EnvBase) -> torch.device:
    return torch.device(env.device or next(iter(env.full_action_spec.values(True, True))).device or "cpu")


def _shared_vmas_state() -> list[object]:
    """Return the list in which VMAS keeps one random state for all its envs, or an empty one if it is not in use."""
    module = sys.modules.get("vmas.simulator.environment.environment")
    return getattr(getattr(module, "Environment", None), "vmas_random_state", [])


def lift_step_limit(env: EnvBase, steps: int) -> None:
    """Let no `StepCounter`, nor a Gymnasium or PettingZoo env inside, end an episode before `steps`."""
    for member in members_of(env) if isinstance(base_of(env), SerialEnv) else ():
        lift_step_limit(member, steps)
    for transform in transforms_of(env):
        if isinstance(transform, StepCounter) and transform.max_steps is not None:
            transform.max_steps = max(transform.max_steps, steps)
    # TorchRL's wrappers have no public name for the env that they wrap.
    if isinstance(base := base_of(env), GymWrapper) and isinstance(base._env, gym.Env):
        lift_time_limits(base._env, steps * base.frame_skip)
    elif isinstance(base, PettingZooWrapper):
        lift_max_cycles(base._env, steps)


def _take_over_vmas_limit(env: EnvBase, cut_at: int | None) -> int | None:
    """VMAS reports its time limit as a termination, so the limit is lifted there and applied here."""
    base = base_of(env)
    if not isinstance(base, VmasWrapper):
        return cut_at
    own = base._env.max_steps
    base._env.max_steps = None
    return cut_at or own
