"""What acts for the agents that are not learning in an episode: a function, or a policy's networks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch

from lightning_rl.envs.gym_spaces import MASK
from lightning_rl.envs.lookup import find_function
from lightning_rl.envs.roles import RANDOM, PlayerLike, is_checkpoint
from lightning_rl.errors import UsageError
from lightning_rl.loading import load_policy
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy import Policy
from lightning_rl.policy.actors import Actor, Actors, RandomActor
from lightning_rl.policy.policy import read_frames, read_masks
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Arrays, as_arrays, as_tensors, move, nest


@dataclass(frozen=True)
class Turn:
    """One agent's move that is due.

    Attributes:
        memory: What its player keeps for the rest of the episode. It is empty at first.
    """

    agent: str
    observation: Any
    info: object
    memory: Arrays

    @property
    def mask(self) -> object:
        """The legal actions, from the observation or from `info`, or None."""
        holders = (holder for holder in (self.observation, self.info) if isinstance(holder, Mapping))
        return next((holder[MASK] for holder in holders if MASK in holder), None)


class Player(Protocol):
    def act(self, turns: Sequence[Turn]) -> list[Any]:
        """Return an action in the env's units for each turn."""


class FunctionPlayer:
    """Calls a function on each raw observation. One with an `action_mask` argument gets that too."""

    def __init__(self, function: Callable[..., object], space: gym.Space) -> None:
        self.function = function
        self.space = space
        try:
            self._takes_mask = MASK in inspect.signature(function).parameters
        except ValueError:  # Some built-in functions have no signature.
            self._takes_mask = False

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        return [self._act(turn) for turn in turns]

    def _act(self, turn: Turn) -> object:
        action: Any = self.function(turn.observation, **({MASK: turn.mask} if self._takes_mask else {}))
        if (
            isinstance(self.space, gym.spaces.Box)
            and np.size(action) == np.prod(self.space.shape)
            and action is not None
        ):
            action = np.asarray(action, self.space.dtype).reshape(self.space.shape)
        if not self.space.contains(action):
            raise UsageError(
                f"The function that plays {turn.agent!r} returned {action!r}, which is not in {self.space}. Return an "
                "action of that space."
            )
        return action


class NetworkPlayer:
    """Acts with actors, once for all turns that share one.

    Args:
        actors: Each agent's actor.
    """

    def __init__(self, actors: Mapping[str, Actor], explore: bool) -> None:
        self.actors = actors
        self.explore = explore
        self._modules = {actor: list(actor.modules()) for actor in actors.values()}

    @classmethod
    def of(cls, actors: Actors, explore: bool) -> "NetworkPlayer":
        """Return the player of all agents that `actors` were made for."""
        return cls({agent: actor for actor in actors for agent in actor.group.agents}, explore)

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        actions: dict[int, object] = {}
        for actor, modules in self._modules.items():
            if own := [number for number, turn in enumerate(turns) if self.actors[turn.agent] is actor]:
                with evaluating(modules):
                    actions |= zip(own, self._act(actor, [turns[number] for number in own]), strict=True)
        return [actions[number] for number in range(len(turns))]

    def _act(self, actor: Actor, turns: Sequence[Turn]) -> list[Any]:
        group = actor.group
        rows = [_inputs(actor, turn) for turn in turns]
        step = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        if group.agents:  # Agents do not see each other, so a turn fills the whole agent axis where its place matters.
            width = 1 if actor.interchangeable else len(group.agents)
            step = {key: np.repeat(values[:, None], width, 1) for key, values in step.items()}
        device = next((weights.device for weights in actor.parameters()), torch.device("cpu"))
        chosen = actor(nest(move(as_tensors(step), device)), self.explore)
        outputs = as_arrays({(name,): x.float() if x.is_floating_point() else x for name, x in chosen.items()})
        if group.agents:
            slots = [0 if actor.interchangeable else group.agents.index(turn.agent) for turn in turns]
            outputs = {key: values[np.arange(len(turns)), slots] for key, values in outputs.items()}
        actions = group.action.to_env(outputs.pop(("action",)))
        for number, turn in enumerate(turns):
            turn.memory.update({key: values[number : number + 1] for key, values in outputs.items()})
            turn.memory["is_init",] = np.zeros((1, 1), bool)
        return list(group.action.one_by_one(actions))


def _inputs(actor: Actor, turn: Turn) -> Arrays:
    """Return what an actor takes for one turn, each entry as `[1, ...]`."""
    group = actor.group
    memory = turn.memory
    source = f"agent {turn.agent!r}"
    if not memory:
        memory |= {(name,): np.zeros((1, size), np.float32) for name, size in actor.memory.items()}
        memory["is_init",] = np.ones((1, 1), bool)
    earlier = {part.name: memory[key] for part in group.observation if (key := part.key("observation")) in memory}
    frames = read_frames(group, turn.observation, None, source, earlier, memory["is_init",][:, 0])
    inputs = {part.key("observation"): frames[part.name] for part in group.observation}
    if group.frame_stack > 1:
        memory |= inputs
    if group.action.choices:
        inputs[MASK,] = read_masks(group, turn.observation, turn.mask, None, source)
    return memory | inputs | {("previous_reward",): np.zeros((1, 1), np.float32)}


def open_players(
    given: Mapping[str, PlayerLike], describe: Callable[[str], Group], spaces: Mapping[str, gym.Space], repeat: int
) -> dict[str, Player]:
    """Return each agent's player. Agents that are given the same policy share one, and so act in one batch.

    Args:
        describe: Returns an agent's spaces and team.
        spaces: Each agent's action space.
        repeat: The run's `action_repeat`.
    """
    players: dict[str, Player] = {}
    for player in {id(player): player for player in given.values()}.values():
        agents = [agent for agent, own in given.items() if own is player]
        if isinstance(player, str) and player == RANDOM:
            actors = {group: RandomActor(group) for group in map(describe, agents)}
            players |= dict.fromkeys(agents, NetworkPlayer({x: actors[describe(x)] for x in agents}, True))
        elif isinstance(player, Policy) or is_checkpoint(player):
            with isolated():
                policy = player if isinstance(player, Policy) else load_policy(player)  # type: ignore[arg-type]
            own = {agent: _actor_for(agent, describe(agent), policy, repeat) for agent in agents}
            players |= dict.fromkeys(agents, NetworkPlayer(own, not policy.deterministic))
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
