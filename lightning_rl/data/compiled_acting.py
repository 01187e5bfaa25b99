"""`compile=True` for the collector: one step of all actors as a graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lightning_rl.errors import NotCompilableError
from lightning_rl.graphs.constants import Constants, Slots
from lightning_rl.graphs.work import as_graph
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actor
from lightning_rl.released import is_ours
from lightning_rl.tensors import Arrays, Key, as_tensors


class CompiledActing:
    """Takes the steps of an `Acting`, with its memory and the live weights, for arrays that are refilled in place.

    Raises:
        NotCompilableError: If the actors have to run eagerly. A user's actor does, since it may keep state in Python.
    """

    def __init__(self, acting: Acting, seen: Arrays, precision: Callable[[], AbstractContextManager[object]]) -> None:
        actors, views, keys = acting.actors, as_tensors(seen), list[Key]()
        layers = list(actors.modules())
        own = all(is_ours(type(x)) and not any(map(callable, vars(x).values())) for x in layers if isinstance(x, Actor))
        if not own or acting.device.type != "cpu":
            raise NotCompilableError("only the library's own actors are compiled, and only on a CPU")

        def step(inputs: list[Tensor]) -> list[Tensor]:
            with precision():
                outputs = actors(dict(zip([*views, *acting.memory], inputs, strict=True)) | acting.settings, True)
            memory = [outputs.pop(key).contiguous() for key in acting.memory]
            keys[:] = outputs
            return [*memory, *outputs.values()]

        self._acting, self._keys, self._seen = acting, keys, list(views.values())
        self._constants, self._slots = Constants(layers, ignored=["training"]), Slots(actors)
        with evaluating(layers):
            state: list[Tensor] = [*actors.parameters(), *actors.buffers()]
            self._graph = as_graph(step, state, [*self._seen, *acting.memory.values()])

    @property
    def stale(self) -> bool:
        """Whether the actors have changed, as when a callback lowers `noise_std` or prunes them."""
        return self._constants.changed() or self._slots.changed()

    def __call__(self) -> Arrays:
        """Return each group's action for what is in `seen` now."""
        memory = self._acting.memory
        outputs = self._graph([*self._seen, *map(torch.Tensor.contiguous, memory.values())])
        if memory:
            self._acting.memory = dict(zip(memory, outputs, strict=False))
        return dict(zip(self._keys, map(torch.Tensor.numpy, outputs[len(memory) :]), strict=True))
