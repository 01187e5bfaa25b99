"""`compile=True` for the collector: one step of all actors as a graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.actors import Acting, Actor
from lightning_rl.policy.exploration import EpsilonActor
from lightning_rl.tensors import Arrays, Key, as_tensors, nest


class CompiledActing:
    """Takes the steps of an `Acting`, with its memory and the live weights, for arrays that are refilled in place.

    Raises:
        NotCompilableError: If the actors have to run eagerly, as those do that may keep state in Python.
    """

    def __init__(self, acting: Acting, seen: Arrays, precision: Callable[[], AbstractContextManager[object]]) -> None:
        self._acting = acting
        self._precision = precision
        self._views = as_tensors(seen)
        self._tree = nest(self._views)
        self._keys: list[Key] = []
        self._explorers = [actor for actor in acting.actors if isinstance(actor, EpsilonActor)]
        self._random: list[EpsilonActor] = []
        self._graph: CheckedGraph | None = CheckedGraph(self._step, self._inputs())

    def _inputs(self) -> list[Tensor]:
        return [*self._views.values(), *map(torch.Tensor.contiguous, self._acting.memory.values())]

    def _step(self, inputs: list[Tensor]) -> list[Tensor]:
        """Do eagerly what the graph does. Return the new memory, and then the actions before any is made random."""
        acting = self._acting
        layers = list(acting.actors.modules())
        traceable = all(is_compile_safe(layer) for layer in layers if isinstance(layer, Actor))
        if not traceable or acting.device.type != "cpu":
            raise NotCompilableError("only actors that are compile_safe are compiled, and only on a CPU")
        step = dict(zip([*self._views, *acting.memory], inputs, strict=True)) | acting.settings
        with evaluating(layers), self._precision(), ExitStack() as stack:
            for explorer in self._explorers:
                stack.enter_context(explorer.randomizing_later())
            outputs = acting.actors(step, True)
        memory = [outputs.pop(key).contiguous() for key in acting.memory]
        self._keys = list(outputs)
        return [*memory, *outputs.values()]

    def ready(self) -> bool:
        """Prepare for a rollout, and return whether the graph would take its steps as the actors do.

        It would not once a callback has lowered `noise_std` or pruned the actors. Nor would it while one of several
        groups acts at random, since the draws would come in another order.
        """
        if self._graph is not None and self._graph.in_doubt:
            try:
                self._graph.check(self._inputs())
            except NotCompilableError:
                self._graph = None
        self._random = [actor for actor in self._explorers if actor.epsilon.item() > 0]
        in_order = not self._random or len(self._keys) == 1
        return in_order and self._graph is not None

    def __call__(self) -> Arrays:
        """Return each group's action for what is in `seen` now."""
        memory = self._acting.memory
        assert self._graph is not None
        outputs = self._graph(self._inputs())
        if memory:
            self._acting.memory = dict(zip(memory, outputs, strict=False))
        actions = outputs[len(memory) :]
        for actor in self._random:
            actions = [actor.randomize(actions[0], actor.group.of(self._tree))]
        return dict(zip(self._keys, map(torch.Tensor.numpy, actions), strict=True))


def is_compile_safe(actor: Actor) -> bool:
    """Whether an actor's class, or a parent whose methods it leaves as they are, declares `compile_safe`."""
    if any(map(callable, vars(actor).values())):  # A method may have been replaced on the instance.
        return False
    classes = type(actor).__mro__
    for place, cls in enumerate(classes):
        if "compile_safe" in vars(cls):
            return actor.compile_safe
        if _overrides(cls, classes[place + 1 :]):
            return False
    return False


def _overrides(cls: type, parents: Sequence[type]) -> bool:
    """Whether a class replaces a method or a property of its parents, other than the constructor."""
    own = {name for name, member in vars(cls).items() if callable(member) or hasattr(member, "__get__")}
    inherited = {name for parent in parents for name in vars(parent)}
    return bool((own & inherited) - {"__init__", "__dict__", "__weakref__"})
