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
from lightning_rl.policy.exploration import EpsilonActor
from lightning_rl.released import is_ours
from lightning_rl.tensors import Arrays, Key, as_tensors, nest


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

        self._acting, self._keys, self._seen, self._tree = acting, keys, list(views.values()), nest(views)
        self._constants, self._slots = Constants(layers, ignored=["training"]), Slots(actors)
        self._explorers = [actor for actor in actors if isinstance(actor, EpsilonActor)]
        for explorer in self._explorers:
            explorer.randomized_later = True
        try:
            with evaluating(layers):
                state: list[Tensor] = [*actors.parameters(), *actors.buffers()]
                self._graph = as_graph(step, state, [*self._seen, *acting.memory.values()])
        finally:
            for explorer in self._explorers:
                del explorer.randomized_later

    def ready(self) -> bool:
        """Prepare for a rollout, and return whether the graph would take its steps as the actors do.

        It would not once a callback has lowered `noise_std` or pruned the actors. Nor would it while one of several
        groups acts at random, since the draws would come in another order.
        """
        self._random = [actor for actor in self._explorers if actor.epsilon.item() > 0]
        in_order = not self._random or len(self._keys) == 1
        return in_order and not (self._constants.changed() or self._slots.changed())

    def __call__(self) -> Arrays:
        """Return each group's action for what is in `seen` now."""
        memory = self._acting.memory
        outputs = self._graph([*self._seen, *map(torch.Tensor.contiguous, memory.values())])
        if memory:
            self._acting.memory = dict(zip(memory, outputs, strict=False))
        actions = outputs[len(memory) :]
        for actor in self._random:
            actions = [actor.randomize(actions[0], actor.group.of(self._tree))]
        return dict(zip(self._keys, map(torch.Tensor.numpy, actions), strict=True))
