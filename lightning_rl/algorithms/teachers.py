"""What a teacher would have done at each step of a student's rollout."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.data.rules import Rule, as_observation
from lightning_rl.envs.gym_spaces import MASK
from lightning_rl.envs.lookup import find_function
from lightning_rl.envs.roles import is_checkpoint
from lightning_rl.errors import UsageError
from lightning_rl.loading import load_policy
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy import Policy
from lightning_rl.policy.graph import GroupGraph, part_key
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Path, Spaces
from lightning_rl.spaces.composite import is_legal
from lightning_rl.tensors import Tensors


class Teacher(Protocol):
    def label(self, rollout: TensorDict, state: Tensor | None) -> tuple[np.ndarray, Tensor | None]:
        """Return its actions in the student's policy units, and what it remembers for the next rollout."""


def open_teacher(given: Any, spaces: Spaces, num_envs: int, device: torch.device) -> Teacher:
    """Return the teacher for a checkpoint, a model, a policy, or a function or its import path."""
    with isolated():
        if is_checkpoint(given):
            with warnings.catch_warnings(action="ignore"):  # Its wrappers are compared with the student's.
                given = load_policy(given)
        elif isinstance(given, torch.nn.Module) and hasattr(given, "policy"):
            given = given.policy()  # type: ignore[operator]
        if isinstance(given, Policy):
            return PolicyTeacher(given, spaces, device)
    return FunctionTeacher(find_function(given, "teacher"), spaces.groups[0], num_envs)


def _newest_frames(rollout: TensorDict, group: Group) -> dict[Path, Tensor]:
    """Return every part of the env's observations, the privileged ones too, as `[envs, time, ...]`."""
    frames = {part.path: rollout[part.key("observation")] for part in group.observation}
    if group.frame_stack > 1:
        frames = {path: stacks[:, :, -1] for path, stacks in frames.items()}
    return frames | {part.path: rollout[part.key("state")] for part in group.privileged}


class PolicyTeacher:
    """A trained policy, with its own memory and its own stack of frames."""

    def __init__(self, policy: Policy, spaces: Spaces, device: torch.device) -> None:
        own = policy.spaces.groups[0]
        self._group = spaces.groups[0]
        parts = {part.path: part for part in (*self._group.observation, *self._group.privileged)}
        read = tuple(parts[part.path] for part in own.observation if part.path in parts) or tuple(parts.values())
        offered = replace(self._group, observation=read, privileged=(), frame_stack=own.frame_stack)
        policy.spaces.check_fits(Spaces((offered,)), "the teacher", "the student's env")
        for name in ("action_repeat", "wrappers"):
            then, now = (getattr(each, name) for each in (policy.spaces, spaces))
            if then != now:
                message = f"The teacher was trained with {name}={then!r}, and its student has {now!r}. Make them equal."
                warnings.warn(message, stacklevel=1)
        self._graph = GroupGraph(copy_modules(policy.actors)[0]).to(device)

    def label(self, rollout: TensorDict, state: Tensor | None) -> tuple[np.ndarray, Tensor | None]:
        graph = self._graph
        frames = _newest_frames(rollout, self._group)
        steps: Tensors = {part_key(part): frames[part.path] for part in graph.group.observation}
        steps |= {(name,): rollout[name] for name in ("is_init", "previous_reward", MASK) if name in rollout}
        first = {key: values.to(rollout["is_init"].device) for key, values in graph.examples(len(rollout)).items()}
        actions = []
        for time in range(rollout.shape[1]):
            memory = {} if state is None else {("state",): state}
            action, state = graph.decide(first | memory | {key: values[:, time] for key, values in steps.items()})
            actions.append(action)
        return self._group.action.restate(torch.stack(actions, 1).cpu().numpy(), graph.group.action), state


class FunctionTeacher:
    """A function from one observation to an action. An object is copied for each episode, as in `evaluate`."""

    def __init__(self, function: Callable[..., Any], group: Group, num_envs: int) -> None:
        self._group = group
        self._rule = Rule(function, "The teacher")
        self._alone = num_envs == 1
        self._each = [self._rule.begin(self._alone) for _ in range(num_envs)]
        self._takes_mask = MASK in inspect.signature(self._each[0]).parameters

    def label(self, rollout: TensorDict, state: Tensor | None) -> tuple[np.ndarray, Tensor | None]:
        space = self._group.action
        frames = {path: x.cpu().numpy().copy() for path, x in _newest_frames(rollout, self._group).items()}
        masks = rollout[MASK].cpu().numpy() if self._group.masked else None
        is_init = rollout["is_init"].cpu().numpy()
        actions = np.zeros((*rollout.shape, space.size), space.policy_dtype)
        for env, time in np.ndindex(*rollout.shape):
            if is_init[env, time]:
                self._each[env] = self._rule.begin(self._alone)
            mask = None if masks is None else masks[env, time]
            observation = as_observation({path: values[env, time] for path, values in frames.items()})
            if mask is not None and isinstance(observation, dict):
                observation[MASK] = mask
            action = self._each[env](observation, **({MASK: mask} if self._takes_mask else {}))
            actions[env, time] = self._in_policy_units(action, mask)
        return actions, None

    def _in_policy_units(self, action: object, mask: np.ndarray | None) -> np.ndarray:
        """Real numbers beyond the bounds are clipped, as a policy's are."""
        space = self._group.action
        try:
            values = np.asarray(space.pick(action), np.float64).reshape(space.shape)
        except (KeyError, IndexError, TypeError, ValueError):
            raise self._refusal(action) from None
        flat = values.ravel()
        is_choice = np.concatenate([np.full(leaf.size, not leaf.continuous) for leaf in space.leaves])
        clipped = np.clip(flat, *space.bounds)
        fits = np.isfinite(flat).all() and (np.rint(clipped) == flat)[is_choice].all()
        if not fits or (mask is not None and not is_legal(space, space.from_env(values), mask)):
            raise self._refusal(action)
        return space.from_env(clipped.reshape(space.shape))

    def _refusal(self, action: object) -> UsageError:
        return UsageError(
            f"The teacher returned {action!r}, which is not a legal action of {self._group.action}. Return one as the "
            "env takes it."
        )
