"""A checkpoint's actors, described on their own, so that loading a policy imports neither Lightning nor TorchRL.

The description is a short cut and never the only record. Whenever it does not serve, the whole model is rebuilt.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import lightning_rl
from lightning_rl.arguments import Configurable, find_class, from_plain, unsaved
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.networks import Network
from lightning_rl.networks.transformer import CausalTransformer
from lightning_rl.policy import Actors, DeterministicActor, GreedyActor, SquashedActor, StochasticActor
from lightning_rl.policy.decision import DecisionActor
from lightning_rl.policy.history import HistoryActor, WindowActor
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

_ACTORS = (StochasticActor, DeterministicActor, GreedyActor, SquashedActor, HistoryActor, WindowActor, DecisionActor)
KINDS: dict[str, type] = {cls.__name__: cls for cls in _ACTORS}
# Building may allocate this many numbers beyond a few times those that the checkpoint holds.
SPARE_NUMBERS = 2**24


def describe_actors(actors: Actors, section: State) -> State | None:
    """Return how to build the actors of the model that `section` describes, if they are all the library's own."""
    each = [{"kind": type(x).__name__, "made_with": x.made_with, "settings": dict(x.settings)} for x in actors]
    if unsaved(each) or any(KINDS.get(type(actor).__name__) is not type(actor) for actor in actors):
        return None
    return {"each": each, "belongs_to": _belongs_to(section)}


def rebuild_actors(checkpoint: State) -> tuple[Actors, Spaces] | None:
    """Return a checkpoint's actors with their weights, and its spaces, or None if the whole model has to be rebuilt."""
    section = checkpoint[SECTION]
    with suppress(Exception):  # The long way finds the same fault, and words it.
        if section["actors"]["belongs_to"] != _belongs_to(section) or not _only_networks(section["actors"]["each"]):
            return None
        spaces, state = Spaces.from_dict(section["spaces"]), checkpoint["state_dict"]
        weights = {name.removeprefix("actors."): x for name, x in state.items() if name.startswith("actors.")}
        actors = Actors()
        with isolated(), _Budget(4 * sum(x.numel() for x in weights.values()) + SPARE_NUMBERS):
            for group, own in zip(spaces.groups, section["actors"]["each"], strict=True):
                positional, named = from_plain(own["made_with"], "actor")
                actors.append(KINDS[own["kind"]](group, *positional, **named))
                actors[-1].settings.update(own["settings"])
        actors.load_state_dict(weights)
        return actors, spaces
    return None


def _belongs_to(section: State) -> list[object]:
    """Another release may give the actors' arguments another meaning, and the model's description may be edited."""
    spaces = {name: value for name, value in section["spaces"].items() if name != "wrappers"}  # No actor reads them.
    return [lightning_rl.__version__, zlib.crc32(repr([section["model"], spaces]).encode())]


def _only_networks(plain: object) -> bool:
    if isinstance(plain, dict):
        cls = find_class(plain["class_path"], Configurable) if "class_path" in plain else Network
        return issubclass(cls or object, Network | CausalTransformer) and _only_networks(list(plain.values()))
    return all(map(_only_networks, plain)) if isinstance(plain, list | tuple) else True


class _Budget(TorchFunctionMode):
    """Stops a build that allocates too many numbers. The meta device would do it too, but takes seconds to start."""

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.left = numbers

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.full):
            self.left -= torch.Size(args if isinstance(args[0], int) else args[0]).numel()
            if self.left < 0:
                raise MemoryError
        return function(*args, **kwargs or {})
