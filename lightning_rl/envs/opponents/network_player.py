"""Letting an actor take the turns that are due, in one batch."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from lightning_rl.envs.backends.base import EnvTraits, Shortcut
from lightning_rl.envs.gym_spaces import MASK, raw_mask
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.tower import SeparateTowers
from lightning_rl.policy.actors import Acting, Actor, Actors
from lightning_rl.policy.policy import read_frames, read_masks
from lightning_rl.tensors import Arrays, Key, as_arrays, as_tensors, move

# Empty rows cost as much as full ones, and more turns than this take several calls.
MOST_ROWS = 64
IS_INIT = ("is_init",)
GOING_ON = np.zeros((1, 1), bool)


class Turn(NamedTuple):
    """One agent's move that is due.

    Attributes:
        memory: What its player keeps for the rest of the episode, each entry as `[1, ...]`. It is empty at first.
    """

    agent: str
    observation: Any
    info: object
    memory: Arrays

    @property
    def mask(self) -> object:
        """The legal actions, from the observation or from `info`, or None."""
        return raw_mask(self.observation, self.info)


class NetworkPlayer:
    """Plays with one actor. Each turn gets a place in arrays of `[rows, (columns), ...]`, which stay, as a graph needs.

    An actor that tells its agents apart has a column for each of them, and any other has one. Agents do not see each
    other, so any turns can share a row.

    Args:
        agents: Those that it plays.
    """

    def __init__(
        self, actor: Actor, agents: Sequence[str], explore: bool, traits: EnvTraits, shortcut: Shortcut | None
    ) -> None:
        group = actor.group
        self._group = group
        self._columns = {} if actor.interchangeable else {agent: at for at, agent in enumerate(group.agents)}
        self._width = len(self._columns) or 1
        one_row_each = bool(self._columns) or traits.spaces.turn_based
        self._rows = min(MOST_ROWS, traits.num_envs * (1 if one_row_each else len(agents)))
        self._places: Arrays = {}  # Each entry as `[places, ...]`, under the key that it has within its group.
        self._observed = [(part.name, part.key("observation")) for part in group.observation]
        self._stacked = self._observed if group.frame_stack > 1 else []

        stack = (group.frame_stack,) if group.frame_stack > 1 else ()
        self._seen: Arrays = {IS_INIT: np.zeros((self._rows, 1), bool)}
        self._seen |= self._allocate(IS_INIT, (1,), bool) | self._allocate(("previous_reward",), (1,), np.float32)
        for part in group.observation:
            self._seen |= self._allocate(part.key("observation"), (*stack, *part.shape), part.stored_dtype)
        # It is known whether learners get masks. Without a needless one, their graph's build may serve here too.
        plays_learners = group in traits.spaces.groups and set(agents) <= set(group.agents)
        self._takes_masks = group.masked or (bool(group.action.choices) and not plays_learners)
        if self._takes_masks:
            self._seen |= self._allocate((MASK,), (group.action.mask_size,), bool)
        memory: Arrays = {}
        for name, size in actor.memory.items():
            memory |= self._allocate((name,), (size,), np.float32)
        self._memory = as_tensors(memory)

        device = next((weights.device for weights in actor.parameters()), torch.device("cpu"))
        self._acting = Acting(Actors([actor]), self._rows, device, explore)
        self._shortcut = shortcut(self._acting, self._seen) if shortcut else None
        self._modules = list(actor.modules())
        self._separate = [module for module in self._modules if isinstance(module, SeparateTowers)]

    def _allocate(self, key: Key, shape: tuple[int, ...], dtype: DTypeLike) -> Arrays:
        """Make room for an entry, and return it as the actor takes it."""
        self._places[key] = np.zeros((self._rows * self._width, *shape), dtype)
        columns = (self._width,) if self._group.agents else ()
        return {self._group.key(*key): self._places[key].reshape(self._rows, *columns, *shape)}

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        """Return an action in the env's units for each turn, and update their memories."""
        actions: dict[int, object] = {}
        for numbers, places in self._sittings(turns):
            actions.update(zip(numbers, self._act([turns[number] for number in numbers], places), strict=True))
        return [actions[number] for number in range(len(turns))]

    def _sittings(self, turns: Sequence[Turn]) -> Iterable[tuple[list[int], list[int]]]:
        """Return, for each call that these turns need, the numbers of its turns and their places."""
        sittings: dict[int, tuple[list[int], list[int]]] = {}
        taken = [0] * self._width
        for number, turn in enumerate(turns):
            column = self._columns[turn.agent] if self._columns else 0
            call, row = divmod(taken[column], self._rows)
            taken[column] += 1
            numbers, places = sittings.setdefault(call, ([], []))
            numbers.append(number)
            places.append(row * self._width + column)
        return sittings.values()

    def _act(self, turns: Sequence[Turn], places: list[int]) -> list[Any]:
        group = self._group
        for key, values in self._places.items():  # What earlier turns left could change how many numbers are drawn.
            values[...] = key in (IS_INIT, (MASK,))
        for turn, place in zip(turns, places, strict=True):
            self._seat(turn, place)
        if self._memory:
            self._acting.memory.update(move(self._memory, self._acting.device))
        chosen = self._shortcut() if self._shortcut else None
        if chosen is None:
            chosen = self._act_eagerly(sorted({place % self._width for place in places}))
        for key, values in as_arrays(self._acting.memory).items():
            remembered = values.reshape(-1, 1, values.shape[-1])[places]
            for turn, own in zip(turns, remembered, strict=True):
                turn.memory[key[-1],] = own
        actions = chosen[group.key("action")].reshape(-1, group.action.size).take(places, 0)
        return list(group.action.one_by_one(group.action.to_env(actions)))

    def _seat(self, turn: Turn, place: int) -> None:
        """Write a turn's inputs, and have it remember its frames."""
        group = self._group
        memory = turn.memory
        source = f"agent {turn.agent!r}"
        for key, values in memory.items():
            self._places[key][place] = values
        earlier = {name: memory[key] for name, key in self._stacked if key in memory}
        frames = read_frames(group, turn.observation, None, source, earlier, self._places[IS_INIT][place])
        for name, key in self._observed:
            self._places[key][place] = frames[name][0]
        for name, key in self._stacked:
            memory[key] = frames[name]
        memory[IS_INIT] = GOING_ON
        if self._takes_masks and (group.masked or turn.mask is not None):
            self._places[MASK,][place] = read_masks(group, turn.observation, turn.mask, None, source)

    def _act_eagerly(self, columns: list[int]) -> Arrays:
        with evaluating(self._modules), torch.inference_mode(), ExitStack() as stack:
            for towers in self._separate:
                stack.enter_context(towers.only(columns))
            return self._acting(self._seen)


def network_players(
    actors: Mapping[str, Actor], explore: bool, traits: EnvTraits, shortcut: Shortcut | None = None
) -> dict[str, NetworkPlayer]:
    """Return each agent's player, given its actor. Agents with one actor share a player."""
    played: dict[Actor, list[str]] = {}
    for agent, actor in actors.items():
        played.setdefault(actor, []).append(agent)
    players = {actor: NetworkPlayer(actor, agents, explore, traits, shortcut) for actor, agents in played.items()}
    return {agent: players[actor] for agent, actor in actors.items()}
