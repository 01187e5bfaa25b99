"""One step of all actors as a graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from torch import Tensor

from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.actors import Acting, Actor
from lightning_rl.policy.exploration import EpsilonActor
from lightning_rl.tensors import Arrays, Key, as_tensors


class CompiledActing:
    """Takes the steps of an `Acting`, with its memory and the live weights, for arrays that are refilled in place.

    An actor whose `epsilon` is 0 draws nothing for it, so there is one graph for each set of such actors.

    Raises:
        NotCompilableError: If the actors have to run eagerly, as those do that may keep state in Python.
    """

    def __init__(self, acting: Acting, seen: Arrays, precision: Callable[[], AbstractContextManager[object]]) -> None:
        traceable = all(is_compile_safe(layer) for layer in acting.actors.modules() if isinstance(layer, Actor))
        if not traceable or acting.device.type != "cpu":
            raise NotCompilableError("only actors that are compile_safe are compiled, and only on a CPU")
        self._acting = acting
        self._precision = precision
        self._seen = as_tensors(seen)
        self._explorers = [actor for actor in acting.actors if isinstance(actor, EpsilonActor)]
        self._keys: list[Key] = []
        self._graphs: dict[tuple[bool, ...], tuple[CheckedGraph, Arrays]] = {}

    def ready(self) -> bool:
        """Prepare for a rollout. Return False for one of random actions alone, which repays no graph.

        Raises:
            NotCompilableError: If the actors' work has changed, as when a callback has lowered `noise_std`.
        """
        epsilons = [actor.epsilon.item() for actor in self._explorers]
        if 1.0 in epsilons:
            return False
        self._randomizing = tuple(map(bool, epsilons))
        if self._randomizing not in self._graphs:
            self._graphs[self._randomizing] = self._compile()
        self._graph, self._actions = self._graphs[self._randomizing]
        if self._graph.needs_check():
            self._graph.check(self._acting.memory.values())
        return True

    def _compile(self) -> tuple[CheckedGraph, Arrays]:
        memory = self._acting.memory
        graph = CheckedGraph(self._step, memory.values(), owners=self._acting.actors.modules)
        return graph, dict(zip(self._keys, map(Tensor.numpy, graph.outputs[len(memory) :]), strict=True))

    def _step(self, memories: list[Tensor]) -> list[Tensor]:
        """Do eagerly what the graph does. Return the new memory, and then the actions."""
        acting = self._acting
        step = self._seen | dict(zip(acting.memory, memories, strict=True)) | acting.settings
        with evaluating(acting.actors.modules()), self._precision(), ExitStack() as stack:
            for explorer, randomizing in zip(self._explorers, self._randomizing, strict=True):
                stack.enter_context(explorer.traced(randomizing))
            outputs = acting.actors(step, True)
        memory = [outputs.pop(key) for key in acting.memory]
        self._keys = list(outputs)
        return [*memory, *outputs.values()]

    def __call__(self) -> Arrays:
        """Return each group's action for what is in `seen` now. The next call overwrites the memory that it leaves."""
        memory = self._acting.memory
        outputs = self._graph(memory.values())
        if memory:
            memory.update(zip(list(memory), outputs, strict=False))
        return {key: values.copy() for key, values in self._actions.items()}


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
