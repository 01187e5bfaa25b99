"""The user's own function or object as a policy, such as a thermostat or a PID controller."""

import dis
import functools
import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.gym_spaces import MASK, forbids
from lightning_rl.envs.opponents.network_player import Turn
from lightning_rl.envs.opponents.players import FunctionPlayer
from lightning_rl.errors import UsageError
from lightning_rl.policy import Policy
from lightning_rl.spaces import Composite, Group, Path, Space
from lightning_rl.tensors import Arrays

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
# Where a turn's memory holds the episode's own player.
PLAYER = ("player",)


class Rule:
    """Gives each episode a controller of its own, so that none depends on another.

    A function serves as it is. An object, or the one behind a method, is copied, and a class is called with no
    arguments. Whatever has a `reset` method is then reset.

    Args:
        shared: Objects that are never copied along, such as the user's only env.
    """

    def __init__(self, given: Callable[..., Any], name: str, shared: Iterable[object] = ()) -> None:
        self.name = name
        self._given = given
        self._is_class = inspect.isclass(_unwrapped(given))
        self._shared: dict[int, Any] = {id(each): each for each in shared}
        self._fault = "" if self._is_class else self._try_copying()
        if self._fault and _reset_of(given) is None:
            warnings.warn(
                f"{name} cannot be copied ({self._fault}), so it serves all episodes at once. If it keeps state, give "
                "its class instead. If it keeps none, call it from a function.",
                stacklevel=1,
            )
        if hidden := _hidden_controller(given):
            warnings.warn(
                f"{name} is a function that may keep state in {hidden}, but it serves all episodes at once. Keep the "
                "state in an object, and give that or its method. Each episode then gets a copy.",
                stacklevel=1,
            )

    def _try_copying(self) -> str:
        """Return why there can be no copies, or ""."""
        if inspect.isfunction(_unwrapped(self._given)) and _reset_of(self._given):
            return "it is a function"
        copies = dict(self._shared)
        try:
            deepcopy(self._given, copies)
        except Exception as error:  # Each kind of handle refuses in its own way.
            return str(error).partition("\n")[0][:80] or type(error).__name__
        # With a generator each, all episodes would draw the same numbers.
        self._shared |= {key: each for key, each in copies.items() if isinstance(each, GENERATORS)}
        return ""

    def begin(self, alone: bool) -> Callable[..., Any]:
        """Return the controller for a new episode. `alone` says that no other is at play during it."""
        if self._is_class:
            controller = self._instance()
        elif not self._fault:
            controller = deepcopy(self._given, dict(self._shared))
        elif alone or _reset_of(self._given) is None:
            controller = self._given
        else:
            raise UsageError(
                f"{self.name} has a reset(), so each episode needs its own copy, but it cannot be copied "
                f"({self._fault}). Give a class that takes no arguments, or with one agent set num_envs to 1."
            )
        if reset := _reset_of(controller):
            reset()
        return controller

    def _instance(self) -> Callable[..., Any]:
        try:
            inspect.signature(self._given).bind()
        except TypeError as error:
            raise UsageError(f"The class {self.name} cannot be made: {error}. Give an object of it instead.") from None
        made = self._given()
        if not callable(made):
            raise UsageError(f"An object of {self.name} cannot be called. Give it a __call__(self, observation).")
        return made


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _reset_of(controller: object) -> Callable[[], object] | None:
    inner = _unwrapped(controller)
    reset = getattr(inner.__self__ if inspect.ismethod(inner) else inner, "reset", None)
    return reset if callable(reset) else None


def _hidden_controller(function: object) -> str:
    """Return an outer variable that a function assigns, or an object with state that it uses, or ""."""
    if not inspect.isfunction(function):
        return ""
    for step in dis.get_instructions(function):
        if step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
        ):
            return step.argval
    try:
        used = inspect.getclosurevars(function)
    except ValueError:  # One of its variables has no value yet.
        return ""
    return next((name for name, value in {**used.globals, **used.nonlocals}.items() if _keeps_state(value)), "")


def _keeps_state(value: object) -> bool:
    if isinstance(value, Policy):
        remembers = any(actor.remembers or actor.group.frame_stack > 1 for actor in value.actors)
        return remembers or value.spaces.action_repeat > 1
    is_env = hasattr(type(value), "step") and hasattr(value, "action_space")
    return callable(getattr(type(value), "reset", None)) and not is_env


class RulePlayer:
    """Plays a rule in a batch of envs, one raw observation at a time. In a game it takes the other seats too."""

    def __init__(self, rule: Rule, envs: Envs) -> None:
        self._rule = rule
        self._envs = envs
        self._alone = envs.num_envs == 1 and len(envs.spaces.agents) <= 1
        self._groups = {agent: group for group in envs.spaces.groups for agent in group.agents or [""]}
        self._spaces = {group.name: _as_gym_space(group.action) for group in envs.spaces.groups}
        self._memories: dict[tuple[int, str], Arrays] = {}
        self._warned = False

    def actions(self, active: np.ndarray) -> Arrays:
        """Return each group's actions in the env's units. The rule chooses them in the `active` envs."""
        seen = {key: as_numpy(values) for key, values in self._envs.seen.items()}
        chosen = {}
        for group in self._envs.spaces.groups:
            actions = chosen[group.key("action")] = _idle_actions(group, seen)
            present = seen.get(group.key("mask"))
            for index in active.tolist():
                for slot, agent in enumerate(group.agents or [""]):
                    place = (index, slot) if group.agents else (index,)
                    if present is None or present[place][0]:
                        action = self._act(self._turn(group, agent, place, seen))
                        actions[place] = np.reshape(group.action.pick(action), group.action.shape)
        return chosen

    def _turn(self, group: Group, agent: str, place: tuple[int, ...], seen: Arrays) -> Turn:
        index = place[0]
        if seen[group.key("is_init")][place][0] or (index, agent) not in self._memories:
            self._memories[index, agent] = {}
        # The env's own outermost frame stack has been taken off, and is made again in `seen`.
        raw = self._envs.backend.raw(index, agent) if group.frame_stack == 1 else None
        observation, info = raw or _from_arrays(group, place, seen)
        return Turn(agent, observation, info, self._memories[index, agent])

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        """Return an action in the env's units for each turn."""
        return [self._act(turn) for turn in turns]

    def _act(self, turn: Turn) -> object:
        name = self._rule.name
        group = self._groups[turn.agent]
        memory: dict[Any, Any] = turn.memory
        if PLAYER not in memory:
            who = f"{name}, as {turn.agent!r}," if turn.agent else name
            memory[PLAYER] = FunctionPlayer(self._rule.begin(self._alone), self._spaces[group.name], who)
        try:
            (action,) = memory[PLAYER].act([turn])
        except Exception as error:
            if not isinstance(error, UsageError):
                error.add_note(f"{name} is called with one observation of {self._envs.name}, and not with a batch.")
            raise
        if not self._warned and turn.mask is not None and forbids(turn.mask, action, group.action, self._envs.name):
            self._warned = True
            warnings.warn(
                f"{name} chose {action!r}, which the action mask of {self._envs.name} forbids. To see the mask, give "
                "it an argument called action_mask.",
                stacklevel=1,
            )
        return action


def _idle_actions(group: Group, seen: Arrays) -> np.ndarray:
    """Return a legal action for every env and agent. A batch steps those too whose results do not count."""
    space = group.action
    actions = np.zeros((*seen[group.key("is_init")].shape[:-1], space.size), space.policy_dtype)
    if group.masked:
        by_choice = np.split(seen[group.key(MASK)], np.cumsum(space.choices)[:-1], -1)
        actions[..., -len(by_choice) :] = np.stack([legal.argmax(-1) for legal in by_choice], -1)
    return space.to_env(actions)


def _from_arrays(group: Group, place: tuple[int, ...], seen: Arrays) -> tuple[object, dict[str, object]]:
    """Return one agent's rows of a batch as an observation of the declared types, and an `info` with its mask."""
    rows = {x.path: np.array(seen[group.key("observation", x.name)][place], x.dtype) for x in group.observation}
    observation = as_observation({path: values[()] for path, values in rows.items()})
    info: dict[str, object] = {MASK: seen[group.key(MASK)][place].astype(np.int8)} if group.masked else {}
    return observation | info if isinstance(observation, dict) else observation, info


def as_observation(parts: Mapping[Path, Any]) -> Any:
    """Put an observation's parts into dicts and tuples. A tuple has None in the place of a part that is dropped."""
    if () in parts:
        return parts[()]
    names = dict.fromkeys(path[0] for path in parts)
    each = {name: as_observation({path[1:]: x for path, x in parts.items() if path[0] == name}) for name in names}
    places = [name for name in names if isinstance(name, int)]
    return tuple(each.get(place) for place in range(max(places) + 1)) if len(places) == len(names) else each


def _as_gym_space(space: Space) -> gym.Space:
    if isinstance(space, Composite):
        parts = [(part.path[-1], _as_gym_space(part)) for part in space.parts]
        return gym.spaces.Dict(parts) if space.kind == "dict" else gym.spaces.Tuple(x for _, x in parts)  # type: ignore[arg-type]
    widest = np.inf if space.dtype.startswith("float") else 2.0**62  # A float cannot hold the largest int64.
    low, high = (bound.clip(-widest, widest).reshape(space.shape) for bound in space.bounds)
    if space.kind == "discrete":
        return gym.spaces.Discrete(space.choices[0], start=int(low))
    if space.continuous:
        dtype: Any = np.dtype(space.dtype).type
        return gym.spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    if space.kind == "multi_binary":
        return gym.spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    return gym.spaces.MultiDiscrete(np.reshape(space.choices, space.shape), start=low.astype(np.int64))
