"""What acts for the agents that are not learning in an episode: a function, or a policy's networks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.backends.base import EnvTraits
from lightning_rl.envs.gym_spaces import MASK
from lightning_rl.envs.lookup import find_function
from lightning_rl.envs.opponents.network_player import Turn, network_players
from lightning_rl.envs.roles import RANDOM, PlayerLike, is_checkpoint
from lightning_rl.errors import UsageError
from lightning_rl.loading import load_policy
from lightning_rl.policy import Policy
from lightning_rl.policy.actors import Actor, RandomActor
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Spaces


class Player(Protocol):
    def act(self, turns: Sequence[Turn]) -> list[Any]:
        """Return an action in the env's units for each turn."""


class FunctionPlayer:
    """Calls a function on each raw observation, and refuses an action that is not in the space.

    A function with an `action_mask` argument gets the mask too, and one that requires `agent` gets the agent's name.

    Args:
        name: What messages call the function. By default it goes by the agent that it plays.
    """

    def __init__(self, function: Callable[..., object], space: gym.Space, name: str = "") -> None:
        self.function = function
        self.space = space
        self.name = name
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            parameters = []
        self._takes_mask = any(each.name == MASK for each in parameters)
        self._takes_agent = any(each.name == "agent" and each.default is each.empty for each in parameters[1:])

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        return [self._act(turn) for turn in turns]

    def _act(self, turn: Turn) -> object:
        extras: dict[str, object] = {}
        if self._takes_mask:
            extras[MASK] = turn.mask
        if self._takes_agent:
            extras["agent"] = turn.agent
        returned = self.function(turn.observation, **extras)
        with suppress(ValueError, TypeError):
            action = _as_typed(returned, self.space)
            if self.space.contains(action):
                return action
        who = self.name or f"The function that plays {turn.agent!r}"
        shown = " ".join(repr(returned).split())[:100]
        hint = ", clipped to its bounds" if isinstance(self.space, gym.spaces.Box) else ""
        raise UsageError(f"{who} returned {shown}, which is not in {self.space}. Return an action of that space{hint}.")


def _as_typed(action: Any, space: gym.Space) -> object:
    """Return an action with the types and shapes of its space. One that would lose by that raises a `ValueError`."""
    if isinstance(space, gym.spaces.Dict) and isinstance(action, Mapping) and set(action) == set(space.keys()):
        return {key: _as_typed(action[key], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_as_typed(own, part) for own, part in zip(action, space.spaces, strict=True))
    if space.shape is None:
        return action
    values = np.asarray(as_numpy(action)).reshape(space.shape)
    if values.dtype.kind not in "fiub" or not np.isfinite(values).all():
        raise ValueError("It does not consist of finite numbers.")
    typed = values.astype(space.dtype)
    if not isinstance(space, gym.spaces.Box) and (typed != values).any():
        raise ValueError("A choice is a whole number.")
    return typed.item() if isinstance(space, gym.spaces.Discrete) else typed


def open_players(
    given: Mapping[str, PlayerLike],
    describe: Callable[[str], Group],
    spaces: Mapping[str, gym.Space],
    traits: EnvTraits,
) -> dict[str, Player]:
    """Return each agent's player. Agents that are given the same policy share one, and so act in one batch.

    Args:
        describe: Returns an agent's spaces and team.
        spaces: Each agent's action space.
        traits: Those of the envs that they play in.
    """
    players: dict[str, Player] = {}
    for player in {id(player): player for player in given.values()}.values():
        agents = [agent for agent, own in given.items() if own is player]
        if isinstance(player, str) and player == RANDOM:
            actors = {group: RandomActor(group) for group in map(describe, agents)}
            players |= network_players({x: actors[describe(x)] for x in agents}, True, traits)
        elif isinstance(player, Policy) or is_checkpoint(player):
            with isolated():
                policy = player if isinstance(player, Policy) else load_policy(player)  # type: ignore[arg-type]
            own = {agent: _actor_for(agent, describe(agent), policy, traits.spaces.action_repeat) for agent in agents}
            players |= network_players(own, not policy.deterministic, traits)
        else:
            function = find_function(player, "fixed agent")  # type: ignore[arg-type]
            players |= {agent: FunctionPlayer(function, spaces[agent]) for agent in agents}
    return players


def _actor_for(agent: str, wanted: Group, policy: Policy, repeat: int) -> Actor:
    """Return the actor that was trained for an agent, or else for its team, or else the only one that suits it."""
    if policy.spaces.action_repeat != repeat:
        raise UsageError(
            f"The policy that plays {agent!r} was trained with action_repeat={policy.spaces.action_repeat}, and this "
            f"run has {repeat}. Make them equal."
        )
    fitting = [actor for actor in policy.actors if _fits(actor.group, wanted) and not actor.settings]
    free = [actor for actor in fitting if actor.interchangeable]
    named = [actor for actor in fitting if agent in actor.group.agents]
    for found in (named, [actor for actor in free if actor.group.team == wanted.team], free):
        if len(found) == 1:
            return found[0]
    raise UsageError(
        f"The policy that plays {agent!r} has {'several actors' if free else 'no actor'} for {Spaces((wanted,))}. It "
        f"has {policy.spaces}. Use one that was trained for this agent and takes no target return, or give a function."
    )


def _fits(trained: Group, wanted: Group) -> bool:
    """Whether the agent's spaces have all that an actor reads, which may have been trained with parts dropped."""
    paths = [part.path for part in trained.observation]
    shown = tuple(part for part in wanted.observation if part.path in paths)
    offered = replace(
        wanted, observation=shown, agents=trained.agents, frame_stack=trained.frame_stack, masked=trained.masked
    )
    try:
        Spaces((trained,)).check_fits(Spaces((offered,)), "", "")
    except UsageError:
        return False
    return True
