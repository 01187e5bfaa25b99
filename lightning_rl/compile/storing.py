"""Taking a rollout into a replay as a graph."""

from collections.abc import Callable

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.errors import NotCompilableError
from lightning_rl.tensors import as_arrays, flatten, to_tensordict


class CompiledStoring:
    """Does what `store` does, through a graph while that is among the `parts`. All rollouts are laid out alike."""

    def __init__(self, store: Callable[[TensorDict], None], model: nn.Module, parts: CompiledParts) -> None:
        self._store = store
        self._model = model
        self._parts = parts
        self._graph: CheckedGraph | None = None
        self._rollout: TensorDict | None = None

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
            self._rollout = rollout
            self._steps = as_arrays(flatten(rollout))
            self._inputs = list(self._steps.values())
        if self._graph is None:
            self._layout = rollout.shape, list(self._steps)
            self._graph = CheckedGraph(self._work, self._inputs, owners=self._model.modules)
        elif self._graph.in_doubt:
            self._graph.check(self._inputs)
        self._graph(self._inputs)

    def _work(self, inputs: list[Tensor]) -> list[Tensor]:
        shape, keys = self._layout
        self._store(to_tensordict(dict(zip(keys, inputs, strict=True)), shape))
        return []
