"""A model's policy, described on its own, so that loading it imports neither Lightning nor TorchRL.

The description has each actor's class and arguments, and an outline of what the model made of them. It serves whenever
building it again gives the same outline, whoever wrote the classes.
"""

import inspect
import zlib
from collections.abc import Mapping, Set
from contextlib import suppress

import torch
from torch import Tensor, nn

import lightning_rl
from lightning_rl.arguments import class_path, find_class, from_plain, unsaved
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.guards import AllocationLimit, refuse_other_classes
from lightning_rl.checkpoints.protocols import Model
from lightning_rl.policy import Actor, Actors, Policy
from lightning_rl.policy.reachable import Reachable
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State

# Building may allocate this many numbers beyond a few times those that the checkpoint holds.
SPARE_NUMBERS = 2**24


def describe_policy(model: Model, section: State) -> State | None:
    """Return how to build the policy of the model that `section` describes, or None if that takes the model itself."""
    each = [
        {"class_path": class_path(type(actor)), "made_with": actor.made_with, "settings": dict(actor.settings)}
        for actor in model.actors
    ]
    if unsaved(each):
        return None
    with suppress(Exception):  # A model that gives no policy is saved all the same.
        outline = _outline(model.actors)
        with isolated():
            policy = model.policy()
        is_plain = type(policy) is Policy and policy.deterministic
        if is_plain and _outline(policy.actors) == outline and _same_weights(policy.actors, model.actors):
            return {"each": each, "outline": outline, "belongs_to": _belongs_to(section)}
    return None


def rebuild_policy(checkpoint: State, deterministic: bool = True, device: torch.device | str = "cpu") -> Policy | None:
    """Return the policy that a checkpoint describes, or None if that takes the whole model."""
    section = checkpoint[SECTION]
    if section["actors"] is None:
        return None
    try:
        spaces = Spaces.from_dict(section["spaces"])
        actors = _rebuild_actors(checkpoint, spaces)
    except Exception:  # Rebuilding the model finds the same fault, and words it.
        return None
    if actors is None:
        return None
    return Policy(actors, spaces, deterministic, device, Reachable.saved_in(section))


def _rebuild_actors(checkpoint: State, spaces: Spaces) -> Actors | None:
    described = checkpoint[SECTION]["actors"]
    if described["belongs_to"] != _belongs_to(checkpoint[SECTION]):
        return None
    saved = checkpoint["state_dict"]
    weights = {name.removeprefix("actors."): x for name, x in saved.items() if name.startswith("actors.")}
    with isolated(), AllocationLimit(weights, SPARE_NUMBERS):
        actors = Actors(_rebuild_actor(group, own) for group, own in zip(spaces.groups, described["each"], strict=True))
    actors.load_state_dict(weights)
    return actors if _outline(actors) == described["outline"] else None


def _rebuild_actor(group: Group, described: State) -> Actor:
    cls = find_class(described["class_path"], Actor)  # type: ignore[type-abstract]
    if cls is None:
        raise LookupError(described["class_path"])
    refuse_other_classes(described["made_with"])
    positional, named = from_plain(described["made_with"], "actor")
    actor = cls(group, *positional, **named)
    actor.settings.update(described["settings"])
    return actor


def _belongs_to(section: State) -> list[object]:
    """Another release may give the actors' arguments another meaning, and the model's description may be edited."""
    spaces = {name: value for name, value in section["spaces"].items() if name != "wrappers"}  # No actor reads them.
    return [lightning_rl.__version__, zlib.crc32(repr([section["model"], spaces]).encode())]


def _same_weights(one: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def _outline(actors: Actors) -> int:
    """Sum up all about some actors that their state dict does not hold: their layers, attributes and hooks."""
    saved = {id(tensor) for tensor in actors.state_dict(keep_vars=True).values()}
    layers = []
    for name, layer in actors.named_modules():
        attributes = {key: value for key, value in sorted(vars(layer).items()) if key != "training"}
        layers.append([name, class_path(type(layer)), list(attributes), _plain(attributes, saved)])
    return zlib.crc32(repr(layers).encode())


def _plain(value: object, saved: Set[int]) -> object:
    """Return an attribute as plain data. The tensors whose ids are in `saved` go without their values."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Tensor):
        return None if id(value) in saved else value.tolist()
    if isinstance(value, Mapping):
        return [_plain(item, saved) for item in value.values()]
    if isinstance(value, list | tuple):
        return [_plain(item, saved) for item in value]
    if inspect.ismethod(value):
        raise TypeError("An object's method is hooked into the actors, and a copy of them would copy that object.")
    return value.__qualname__ if inspect.isroutine(value) else type(value).__qualname__
