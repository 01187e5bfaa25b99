"""Taking a rollout into a replay as a graph."""

from collections.abc import Callable

import numpy as np
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.errors import NotCompilableError
from lightning_rl.tensors import Key, as_arrays, flatten, to_tensordict


class CompiledStoring:
    """Does what `store` does, through a graph while that is among the `parts`."""

    def __init__(self, store: Callable[[TensorDict], None], model: nn.Module, parts: CompiledParts) -> None:
        self._store = store
        self._model = model
        self._parts = parts
        self._graph: CheckedGraph | None = None
        self._rollout: TensorDict | None = None
        self._inputs: list[np.ndarray] = []
        self._layout: dict[Key, tuple[int, ...]] = {}

    def __call__(self, rollout: TensorDict) -> None:
        """Store a rollout."""
        if "storing" in self._parts.in_use:
            try:
                self._through_graph(rollout)
                return
            except NotCompilableError:
                self._parts.give_up("storing")
        self._store(rollout)

    def _through_graph(self, rollout: TensorDict) -> None:
        if rollout is not self._rollout:  # A collector may refill the same one.
            self._look_at(rollout)
        if self._graph is None:
            self._graph = CheckedGraph(self._work, self._inputs, owners=self._model.modules)
        elif self._graph.in_doubt:
            self._graph.check(self._inputs)
        self._graph(self._inputs)

    def _look_at(self, rollout: TensorDict) -> None:
        steps = as_arrays(flatten(rollout))
        layout = {key: values.shape for key, values in steps.items()}
        self._layout = self._layout or layout
        if layout != self._layout:
            raise NotCompilableError("its rollouts change their shape")
        self._rollout = rollout
        self._inputs = [steps[key] for key in self._layout]

    def _work(self, inputs: list[Tensor]) -> list[Tensor]:
        steps = dict(zip(self._layout, inputs, strict=True))
        self._store(to_tensordict(steps, steps["is_init",].shape[:2]))
        return []
