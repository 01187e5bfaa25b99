"""A trained policy as a user calls it, with one observation or a batch of them."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_rl.errors import UsageError
from lightning_rl.networks.given import copy_modules
from lightning_rl.networks.modes import full_precision
from lightning_rl.policy.actors import Actor, Actors, expand_settings
from lightning_rl.policy.reachable import Reachable, as_vectors
from lightning_rl.policy.wrappers import apply_wrappers, name_wrapper
from lightning_rl.spaces import Composite, Group, Space, Spaces, group_name, mask_row
from lightning_rl.spaces.composite import is_legal
from lightning_rl.tensors import Arrays, Tensors, nest

if TYPE_CHECKING:
    from torchrl.envs import EnvBase

    from lightning_rl.policy.module import PolicyModule


_ONLY_AGENT = ""
Frames = dict[str, np.ndarray]


@dataclass
class _Agent:
    """What one agent carries from call to call. Every array has a row for each env."""

    actor: Actor
    calls: np.ndarray
    reward: np.ndarray
    action: np.ndarray
    memory: dict[str, Tensor]
    frames: Frames = field(default_factory=dict)


class Policy:
    """Raw observations in, actions in the env's own units out.

    It works on a frozen copy of the actors, and owns their memory. It also stacks frames and repeats actions as in
    training, so it is called once for each step of the plain env. Observations with a leading axis stand for that many
    envs, and each has its own memory.

    A shape that could be one observation or a batch, such as four frames under `frame_stack=4`, is read as one, unless
    `reset(mask)` has announced a batch of that size. A policy with memory, a frame stack or repeated actions refuses a
    batch of another size until `reset()`. It stops repeating an action as soon as the mask forbids it.

    A policy that learned from named columns takes a dict, a named tuple, a numpy record or a pandas row with those
    names in any order, and ignores other entries. A DataFrame, a structured array or a list of such rows is a batch. A
    plain array is read in the order of training, which `lightning-rl inspect` shows.

    Args:
        reachable: For a Decision Transformer, the returns that its log achieved. A target far beyond gets one warning.
    """

    def __init__(
        self,
        actors: Actors,
        spaces: Spaces,
        deterministic: bool = True,
        device: torch.device | str = "cpu",
        reachable: Reachable | None = None,
    ) -> None:
        self.spaces = spaces
        self.deterministic = deterministic
        self.device = torch.device(device)
        self._on_cpu = self.device.type == "cpu"
        self._reachable = reachable
        self.actors = copy_modules(actors).to(device).eval().requires_grad_(False)
        self.reset()

    def reset(self, mask: ArrayLike | None = None, **settings: ArrayLike | None) -> None:
        """Start an episode in every env, or only in those of a batch where `mask` is true.

        A Decision Transformer takes `target_return`: one number, or one for each env.
        """
        if mask is None:
            self._settings = expand_settings(self.actors, settings, _most_rows(settings), self.device)
            self._agents: dict[Hashable, _Agent] = {}
            self._announced_envs: int | None = None
            return
        restart = np.asarray(mask)
        if restart.dtype != bool or restart.ndim != 1:
            raise UsageError(f"reset takes one flag for each env, such as terminated | truncated, not {mask!r}.")
        self._resize(len(restart))
        self._announced_envs = len(restart)
        flags = torch.tensor(restart, device=self.device)
        for key, values in expand_settings(self.actors, settings, len(restart), self.device).items():
            if key[-1] in settings:
                self._settings[key] = _where(flags, values, self._settings[key])
        for agent in self._agents.values():
            agent.calls[restart] = 0
            agent.reward[restart] = 0.0
            agent.memory = {name: _where(flags, torch.zeros_like(x), x) for name, x in agent.memory.items()}

    def __call__(
        self, observation: Any, reward: Any = None, action_mask: Any = None, deterministic: bool | None = None
    ) -> Any:
        """Return the next action, or one for each env of a batch.

        With many agents, each argument is a dict over the live agents, and so is the result. An agent that was
        missing from the last call starts afresh, unless the env is turn-based.

        Args:
            observation: As the env, or a vector env, returned it.
            reward: The last step's reward.
            action_mask: Flags for the legal actions. By default, a Dict observation's "action_mask". A policy that was
                trained with masks needs one.
            deterministic: Overrides the policy's own setting for this call.
        """
        explore = not (self.deterministic if deterministic is None else deterministic)
        if not self.spaces.multi_agent:
            masks = {_ONLY_AGENT: _given_mask(observation, action_mask)}
            observations = {_ONLY_AGENT: _in_order(self.spaces.groups[0], observation)}
            return self._act(observations, {_ONLY_AGENT: reward}, masks, explore=explore)[_ONLY_AGENT]
        if not all(isinstance(value, Mapping) for value in (observation, reward or {}, action_mask or {})):
            raise UsageError(f"This policy takes dicts over the live agents, of {', '.join(self.spaces.agents)}.")
        return self._act(observation, reward or {}, action_mask or {}, explore=explore)

    @property
    def wrappers(self) -> list[str]:
        """The DataModule's `wrappers` in training, innermost first. The policy acts in an env that has them."""
        return [name_wrapper(wrapper) for wrapper in self.spaces.wrappers]

    def wrap(self, env: Any, *own: Callable[[Any], Any]) -> Any:
        """Return a plain env inside the wrappers that the policy was trained under.

        Args:
            own: Those that are your own code or took code as an argument, in order. A policy holds only their names.
        """
        return apply_wrappers(env, self.spaces.wrappers, own)

    def as_module(self, env: "EnvBase | None" = None) -> "PolicyModule":
        """Return the policy as a `TensorDictModule`, for `env.rollout` and TorchRL's collectors.

        It keeps its memory, frame stack and context in the entry "policy_state". Each env of a batch forgets when its
        episode ends or a reset changes its observation, and with an `InitTracker` at every reset. Use one module for
        one env or collector at a time.

        Args:
            env: The TorchRL env that it will act in, whose action spec it then follows. Discrete actions need it,
                unless a collector supplies it. In a TensorDict that no env made they are indices.
        """
        from lightning_rl.policy.module import PolicyModule

        return PolicyModule(self.actors, self.spaces.action_repeat, self._settings, not self.deterministic, env)

    def _act(self, observations: Mapping, rewards: Mapping, masks: Mapping, *, explore: bool) -> dict[Hashable, Any]:
        if not observations:
            self._agents = {}
            return {}
        first = next(iter(observations))
        known = self._agents.get(first)
        group = (known.actor if known else self._actor_of(first)).group
        size = batch_size(group, observations[first], self._announced_envs)
        if known is None or len(known.calls) != (size or 1):
            self._resize(size or 1)
        present = {name: self._agents.get(name) or self._new_agent(name, size or 1) for name in observations}
        same_agents = present.keys() == self._agents.keys()
        self._agents = self._agents | present if self.spaces.turn_based else present
        if self.spaces.action_repeat > 1:
            legal = [self._may_repeat(name, observations[name], masks.get(name), size) for name in present]
            ended = ~(np.all(legal, 0) & same_agents)
            for agent in present.values():  # As in training, all choose again when one cannot go on.
                agent.calls[ended] += -agent.calls[ended] % self.spaces.action_repeat
        deciding: dict[Actor, dict[Hashable, Arrays]] = {}
        for name, agent in present.items():
            if rewards.get(name) is not None:
                agent.reward += np.asarray(rewards[name], np.float64).reshape(-1)
            repeating = self._repeating(agent)
            if repeating is None or not repeating.all():
                inputs = self._inputs(name, observations[name], masks.get(name), size, repeating)
                deciding.setdefault(agent.actor, {})[name] = inputs
        for actor, each in deciding.items():
            self._decide(actor, each, explore)
        for agent in present.values():
            agent.calls += 1
        return {name: _as_returned(agent, size) for name, agent in present.items()}

    def _resize(self, envs: int) -> None:
        """Go on with another number of envs, which is possible only where nothing is remembered."""
        sizes = {len(agent.calls) for agent in self._agents.values()} - {envs}
        remembers = self.spaces.action_repeat > 1 or any(
            actor.remembers or actor.group.frame_stack > 1 for actor in self.actors
        )
        wrong = {len(values) for values in self._settings.values()} - {1, envs}
        if remembers:
            wrong |= sizes
        if wrong:
            raise UsageError(f"The policy is acting for {min(wrong)} envs, not {envs}. Call policy.reset() first.")
        if sizes:
            self._agents = {}

    def _repeating(self, agent: _Agent) -> np.ndarray | None:
        """Return the envs in which an agent repeats its action and does not choose, or None if there are none."""
        if self.spaces.action_repeat == 1:
            return None
        repeating = agent.calls % self.spaces.action_repeat != 0
        return repeating if repeating.any() else None

    def _may_repeat(self, name: Hashable, observation: object, mask: object, size: int | None) -> np.ndarray:
        """Return the envs in which an agent has no action that has become illegal."""
        agent = self._agents[name]
        group = agent.actor.group
        if group.action.continuous:
            return np.ones(len(agent.calls), bool)
        masks = read_masks(group, observation, mask, size, _source(group, name))
        is_new = agent.calls == 0
        return is_new | is_legal(group.action, group.action.from_env(agent.action) * ~is_new[:, None], masks)

    def _new_agent(self, name: Hashable, envs: int) -> _Agent:
        actor = self._actor_of(name)
        action = np.zeros((envs, *actor.group.action.shape), actor.group.action.dtype)
        memory = {key: torch.zeros(envs, size, device=self.device) for key, size in actor.memory.items()}
        return _Agent(actor, np.zeros(envs, np.int64), np.zeros(envs), action, memory)

    def _actor_of(self, name: Hashable) -> Actor:
        for actor in self.actors:
            if not actor.group.agents or str(name) in actor.group.agents:
                return actor
        alike = [actor for actor in self.actors if group_name(name) in map(group_name, actor.group.agents)]
        if len(alike) != 1 or not alike[0].interchangeable:
            raise UsageError(
                f"The policy was trained for {', '.join(self.spaces.agents)}, not {name!r}. A new agent needs a name "
                "like those of one group, and a model with shared parameters and no agent ids."
            )
        return alike[0]

    def _inputs(
        self, name: Hashable, observation: object, mask: object, size: int | None, repeating: np.ndarray | None
    ) -> Arrays:
        agent = self._agents[name]
        group = agent.actor.group
        is_init = agent.calls == 0
        source = _source(group, name)
        frames = read_frames(group, observation, size, source, agent.frames, is_init, self.spaces.action_repeat)
        if repeating is not None:
            for part, earlier in agent.frames.items():
                frames[part][repeating] = earlier[repeating]
        agent.frames = frames
        arrays = {part.key("observation"): frames[part.name] for part in group.observation}
        arrays["is_init",] = is_init[:, None]
        reward = agent.reward.astype(np.float32)
        reward[is_init] = 0.0
        arrays["previous_reward",] = reward[:, None]
        mask = _given_mask(observation, mask)
        has_mask = mask is not None or group.masked or group.agents  # A group's agents need the same inputs.
        if has_mask and not group.action.continuous:
            arrays["action_mask",] = read_masks(group, observation, mask, size, source)
        return arrays

    def _decide(self, actor: Actor, inputs: dict[Hashable, Arrays], explore: bool) -> None:
        group = actor.group
        names = list(inputs)
        slots = list(range(len(names)))
        if group.agents and not actor.interchangeable:
            # Each agent has its own place on the agent axis. Agents do not see each other, so any row fills a gap.
            at = {group.agents.index(str(name)): name for name in names}
            slots = list(at)
            names = [at.get(slot, names[0]) for slot in range(len(group.agents))]
        step = self._step(actor, [inputs[name] for name in names], [self._agents[name].memory for name in names])
        with torch.set_grad_enabled(False), full_precision(self.device):
            outputs = dict(actor(nest(step), explore))
        actions = group.action.to_env(outputs.pop("action").cpu().numpy())
        for name, slot in zip(inputs, slots, strict=True):
            agent = self._agents[name]
            action = actions[:, slot] if group.agents else actions
            memory = {key: x[:, slot] for key, x in outputs.items()} if group.agents else outputs
            repeating = self._repeating(agent)
            if repeating is None:
                agent.action = action
                agent.reward.fill(0.0)
                agent.memory = memory
            else:
                agent.action[~repeating] = action[~repeating]
                agent.reward[~repeating] = 0.0
                flags = torch.tensor(repeating, device=self.device)
                agent.memory = {key: _where(flags, agent.memory[key], values) for key, values in memory.items()}

    def _step(self, actor: Actor, rows: list[Arrays], memories: list[dict[str, Tensor]]) -> Tensors:
        """Return an actor's inputs, from those of each of its agents."""
        group = actor.group
        arrays = rows[0]
        memory = memories[0]
        if group.agents:
            arrays = {key: np.stack([row[key] for row in rows], 1) for key in arrays}
            memory = {key: torch.stack([each[key] for each in memories], 1) for key in memory}
        step = {key: torch.from_numpy(values) for key, values in arrays.items()}
        if not self._on_cpu:
            step = {key: values.to(self.device) for key, values in step.items()}
        is_init = step["is_init",]
        for key in actor.settings:
            each_env = self._settings[group.key(key)].flatten(1)[:, 0]
            step[key,] = each_env.view(-1, *[1] * (is_init.ndim - 1)).expand(is_init.shape)
        if self._reachable is not None and arrays["is_init",].any():
            starts = {key: values[is_init[:, 0]].cpu() for key, values in step.items()}
            if self._reachable.warn_if_far(starts["target_return",][:, 0], as_vectors(starts, group)):
                self._reachable = None
        for key, values in memory.items():
            step[key,] = values
        return step


def _in_order(group: Group, observation: object) -> object:
    """Return a table's rows as numbers in the model's order, so that their names are looked up only once."""
    part, *others = group.observation
    if part.columns and not (part.path or others):
        with suppress(KeyError, IndexError, TypeError, ValueError):  # Reading it will say what is wrong.
            return part.pick(observation)
    return observation


def _given_mask(observation: object, mask: object) -> object:
    """Return `mask`, or else a Dict observation's "action_mask"."""
    if mask is None and type(observation) is not np.ndarray and isinstance(observation, Mapping):
        return observation.get("action_mask")
    return mask


def _source(group: Group, name: Hashable) -> str:
    return f"agent {name!r}" if group.agents else "the policy's caller"


def _as_returned(agent: _Agent, size: int | None) -> Any:
    space = agent.actor.group.action
    if not isinstance(space, Composite):
        return _array_as_returned(space, agent.action.copy(), size)
    each = space.split(agent.action)
    return space.nest({leaf.path: _array_as_returned(leaf, each[leaf.path], size) for leaf in space.leaves})


def _array_as_returned(space: Space, actions: np.ndarray, size: int | None) -> Any:
    actions = space.in_categories(actions)
    if size is not None:
        return actions
    return actions.tolist()[0] if space.kind == "discrete" else actions[0]


def _where(flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Take `chosen` in the envs whose flag is true, and `other` in the rest."""
    return torch.where(flags.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _most_rows(settings: Mapping[str, ArrayLike | None]) -> int:
    return max((np.size(value) for value in settings.values() if value is not None), default=1)


def batch_size(group: Group, observation: object, expected: int | None = None) -> int | None:
    """Return the length of an observation's leading axis, or None if it is a single one.

    A shape that may be either, such as a whole frame stack, is a single observation unless `expected` says otherwise.
    """
    if type(observation) is np.ndarray and observation.shape == group.observation[0].shape and expected is None:
        return None
    try:
        shapes = [(part, np.shape(part.pick(observation))) for part in group.observation]
    except (KeyError, IndexError, TypeError, ValueError):
        return None  # Reading it will say what is wrong.
    batched = all(shape and _fits(group, part, shape[1:]) for part, shape in shapes)
    single = all(_fits(group, part, shape) for part, shape in shapes)
    if not batched:
        return None
    _, (size, *_) = shapes[0]
    if size == 0:
        raise UsageError("The batch of observations is empty. Give at least one.")
    return None if single and size != expected else size


def _fits(group: Group, part: Space, shape: tuple[int, ...]) -> bool:
    return shape == part.shape or part.size == 1 == math.prod(shape) or _is_stack(group, part, shape)


def _is_stack(group: Group, part: Space, shape: tuple[int, ...]) -> bool:
    """Whether this is the shape of a whole stack, as Gymnasium's FrameStackObservation hands over."""
    return group.frame_stack > 1 and not part.path and shape == (group.frame_stack, *part.shape)


def read_frames(
    group: Group,
    observation: object,
    size: int | None,
    source: str,
    earlier: Frames,
    is_init: np.ndarray,
    repeat: int = 1,
) -> Frames:
    """Return each part as `[envs, ...]`, stacked onto the `earlier` frames where the group stacks them.

    Args:
        size: What `batch_size` gave.
        is_init: `[envs]`, true where an episode starts. There the stack is filled with the first frame.
        repeat: The env's steps between two frames of a stack. With several, only a given stack's newest frame serves.
    """
    frames = {}
    depth = group.frame_stack
    leading = () if size is None else (size,)
    for part in group.observation:
        whole = depth > 1 and not part.path and _is_stack(group, part, np.shape(part.pick(observation))[len(leading) :])
        values = part.read(observation, source, (*leading, depth) if whole else leading).astype(part.stored_dtype)
        if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:  # `all` is slower.
            raise UsageError(f"The observation of {source} holds NaN or infinity.")
        values = values if leading else values[None]
        if whole and repeat > 1:
            values = values[:, -1]
            whole = False
        if depth > 1 and not whole:
            newest = values
            values = np.repeat(newest[:, None], depth, 1)
            if part.name in earlier:
                values[~is_init] = np.concatenate([earlier[part.name][:, 1:], newest[:, None]], 1)[~is_init]
        frames[part.name] = values
    return frames


def read_masks(group: Group, observation: object, mask: object, size: int | None, source: str) -> np.ndarray:
    """Return the legal actions as `[envs, mask_size]`: from `mask`, or else a Dict observation's "action_mask"."""
    mask = _given_mask(observation, mask)
    if mask is None and group.masked:
        raise UsageError(
            f"The policy was trained with action masks, and {source} has none. Without one it takes actions that it "
            'never learned about. Give the action_mask, as in action_mask=info["action_mask"], or all ones where '
            "every action is legal."
        )
    if size is None or mask is None:
        return group.read_mask(mask, source)[None].repeat(size or 1, 0)
    wrong = UsageError(f"The action mask of {source} must have a row for each of the {size} observations.")
    if isinstance(group.action, Composite):
        try:
            return np.stack([group.read_mask(mask_row(mask, row), source) for row in range(size)])
        except IndexError:
            raise wrong from None
    rows = np.concatenate(mask, 1) if isinstance(mask, tuple) else np.asarray(mask)
    if rows.ndim != 2 or len(rows) != size:
        raise wrong
    group.read_mask(rows[0], source)
    return rows.astype(bool)
