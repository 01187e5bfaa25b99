"""The eager update, or its loss and gradients, traced into one graph and compiled."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter, itemgetter
from typing import Any, Protocol, cast

import lightning as L
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_rl import internals
from lightning_rl.compile import loops  # noqa: F401  # It gives recurrent layers their compiled steps.
from lightning_rl.compile.fingerprint import hidden
from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.replay.sampler import Draw, Source, as_batch
from lightning_rl.tensors import Array, flatten

MOST_GRAPHS = 6
# The optimiser's settings that a graph holds as constants. A scheduler may change them after any update.
_ADAM_SETTINGS = itemgetter("betas", "eps", "weight_decay")
_RATE = itemgetter("lr")
_TRAINED = attrgetter("requires_grad")
_LAYOUT = attrgetter("shape", "dtype")


class Traced(Protocol):
    """What a graph needs of an algorithm, which is also a `LightningModule`. `Algorithm` documents the members."""

    run: Any
    frames: int
    recorded: dict[str, Tensor]

    @property
    def device(self) -> torch.device: ...

    @property
    def frozen_groups(self) -> tuple[str, ...]: ...

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...

    def precision(self) -> AbstractContextManager[object]: ...


class UpdateGraph:
    """A graph, and what its last call recorded. The next call overwrites that.

    Attributes:
        names: Those of the recorded single numbers.
        numbers: Their values: an array on a CPU, and otherwise a tensor.
        arrays: All else that was recorded.
        recorded: Both, as `Algorithm.recorded` has them.
        gradients: Those of the weights that the work named.
    """

    def __init__(self, run: CheckedGraph, names: list[str], arrays: list[str], weights: list[Tensor]) -> None:
        self.run = run
        self.names = tuple(names)
        self._numbers, *others = run.outputs
        self.numbers: Array = self._numbers.numpy() if self._numbers.is_cpu else self._numbers
        self.arrays = dict(zip(arrays, others, strict=False))
        self.recorded = dict(zip(names, self._numbers, strict=True)) | self.arrays
        self.gradients = dict(zip(weights, others[len(arrays) :], strict=True))

    def copy_recorded(self) -> dict[str, Tensor]:
        """Return `recorded` in tensors that may be kept."""
        numbers = dict(zip(self.names, self._numbers.clone().unbind(), strict=True))
        return numbers | {name: values.clone() for name, values in self.arrays.items()}


class _Graphs(ABC):
    """Runs `_work` as a graph. There is one for each kind of batch and set of frozen groups or frozen weights.

    Attributes:
        frozen_groups: The frozen groups of the work that is being recorded, if any is.
    """

    def __init__(self, model: Traced) -> None:
        self.model = model
        self._module = cast(L.LightningModule, model)
        self.frozen_groups: tuple[str, ...] | None = None
        self._graphs: dict[Hashable, UpdateGraph] = {}
        self._in_use: dict[Hashable, UpdateGraph] = {}  # Those for the weights that are trained at present.
        self._weights = list(model.parameters())
        self._source = _SourceCopy()

    @abstractmethod
    def _work(self, batch: TensorDict, variant: Any) -> dict[Tensor, Tensor]:
        """Do eagerly what the graph will do. Return any weights' gradients that it is to give."""

    def _prepare(self) -> None:  # noqa: B027
        """Make the tensors that the work would otherwise make for itself, before each time that it is recorded."""

    def _run(self, drawn: Draw | TensorDict, variant: Hashable = None, watched: bool = True) -> UpdateGraph:
        """Call the batch's graph, and return it. Nothing has changed if `NotCompilableError` is raised.

        Args:
            watched: Whether a hook may have frozen or thawed weights since the last call, and raised no doubt.
        """
        if not isinstance(drawn, Draw):
            drawn = Draw(drawn.shape, flatten(drawn))
        inputs = drawn.choice.values()
        source = 0 if drawn.source is None else self._source.take(drawn.source)
        key = (variant, self.model.frozen_groups, drawn.shape, drawn.read, source, *drawn.choice, *map(_LAYOUT, inputs))
        if watched:
            self._in_use.clear()
        graph = self._in_use.get(key)
        if graph is None or graph.run.needs_check(self.model.frames):
            graph = self._in_use[key] = self._find((key, *map(_TRAINED, self._weights)), drawn, variant)
        graph.run(inputs)
        return graph

    def _find(self, key: Hashable, drawn: Draw, variant: Hashable) -> UpdateGraph:
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = self._compile(drawn, variant)
        elif graph.run.needs_check(self.model.frames):
            graph.run.check(drawn.choice.values())
        return graph

    def _compile(self, drawn: Draw, variant: Hashable) -> UpdateGraph:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        shape, choice, read, source = drawn
        keys = list(choice)
        if source is not None:
            source = self._source.copy
        names: list[str] = []
        arrays: list[str] = []
        weights: list[Tensor] = []

        def work(inputs: list[Tensor]) -> list[Tensor]:
            with self._without_counters():
                batch = as_batch(Draw(shape, dict(zip(keys, inputs, strict=True)), read, source))
                gradients = self._work(batch, variant)
            recorded = self.model.recorded
            names[:] = [name for name, value in recorded.items() if not value.ndim]
            arrays[:] = [name for name, value in recorded.items() if value.ndim]
            weights[:] = gradients
            numbers = torch.stack([recorded[name].to(self.model.device, torch.float32) for name in names])
            return [numbers, *(recorded[name] for name in arrays), *gradients.values()]

        run = CheckedGraph(work, choice.values(), self._prepare, self._module.modules)
        return UpdateGraph(run, names, arrays, weights)

    @contextmanager
    def _without_counters(self) -> Iterator[None]:
        """Hide what changes between two updates with no hook's doing, and so between two checks of a graph."""
        model = self.model
        counters: list[tuple[object, str, str]] = [(model, name, f"self.{name}") for name in ("frames", "updates")]
        counters += [(model.run, name, f"self.run.{name}") for name in ("progress", "rng")]
        if (trainer := internals.trainer_of(self._module)) is not None:
            counters += [(owner, name, "global_step") for owner, name in internals.step_counters(trainer)]
            counters += [(owner, name, "the Trainer's metrics") for owner, name in internals.logged_metrics(trainer)]
        self.frozen_groups = model.frozen_groups
        try:
            with hidden(counters):
                yield
        finally:
            self.frozen_groups = None


class _SourceCopy:
    """A copy, which stays in place, of the tensors that the present draws are read from."""

    def __init__(self) -> None:
        self.copy = Source()
        self._number = 0
        self._taken: Callable[[], Source | None] = lambda: None
        self._copies: dict[Hashable, tuple[int, Source]] = {}

    def take(self, source: Source) -> int:
        """Copy a source, unless it is the last one, and return a number that stands for its layout."""
        if source is not self._taken():
            self._taken = weakref.ref(source)  # It is to be freed before the next is made.
            layout = (*source, *map(_LAYOUT, source.values()))
            if layout not in self._copies:
                room = Source({key: values.new_empty(values.shape) for key, values in source.items()})
                self._copies[layout] = len(self._copies) + 1, room
            self._number, self.copy = self._copies[layout]
            for key, values in source.items():
                self.copy[key].copy_(values.detach())
        return self._number


class CompiledUpdate(_Graphs):
    """Makes the whole eager update, on the same parameters and AdamW state, as a graph.

    Args:
        update: Is given a batch, and the `variant` of the call.
    """

    def __init__(self, model: Traced, optimizer: Optimizer, update: Callable[[TensorDict, Any], None]) -> None:
        super().__init__(model)
        self.optimizer = optimizer
        self.update = update
        self._rates: list[Tensor] = []
        self._rate_values: list[float] = []
        self._settings: list[Any] = []

    def __call__(self, drawn: Draw | TensorDict, variant: Hashable = None, watched: bool = True) -> UpdateGraph:
        """Update the model, and return the graph that did. The arguments are those of `_run`."""
        groups = self.optimizer.param_groups
        if (settings := list(map(_ADAM_SETTINGS, groups))) != self._settings:
            if settings[: len(self._settings)] != self._settings:
                raise NotCompilableError("the optimiser's betas, eps or weight decay change")
            self._settings = settings
        if (rates := list(map(_RATE, groups))) != self._rate_values:
            self._rates += [torch.zeros((), device=self.model.device) for _ in groups[len(self._rates) :]]
            for tensor, rate in zip(self._rates, rates, strict=False):
                tensor.fill_(rate)
            self._rate_values = [float(rate) for rate in rates]
        return self._run(drawn, variant, watched)

    def _work(self, batch: TensorDict, variant: Any) -> dict[Tensor, Tensor]:
        """Update with the rates as tensors, so that a schedule needs no new graph."""
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            raise NotCompilableError("the optimiser has a hook, which a graph would not call")
        groups = self.optimizer.param_groups
        settings = [dict(group) for group in groups]
        self.optimizer.zero_grad()
        try:
            for group, rate in zip(groups, self._rates, strict=False):
                group.update(lr=rate, fused=True)
            self.update(batch, variant)
        finally:
            self.optimizer.zero_grad()
            for group, own in zip(groups, settings, strict=True):
                group.update(own)
        return {}

    def _prepare(self) -> None:
        """Make Adam's state where it has none, as the first step of a fused one would."""
        for group in self.optimizer.param_groups:
            for weights in group["params"]:
                if not (own := self.optimizer.state[weights]):
                    own["step"] = weights.new_zeros(())
                    own["exp_avg"] = torch.zeros_like(weights)
                    own["exp_avg_sq"] = torch.zeros_like(weights)
                own["step"] = own["step"].to(weights.device, torch.float32)  # An unfused AdamW counts on the CPU.


class CompiledGradients(_Graphs):
    """Works out a loss and its gradients as a graph. The loss's `backward` then hands them over as usual.

    So DDP, gradient accumulation, a loss scaler and any optimiser see nothing new.
    """

    def __init__(self, model: Traced, loss: Callable[[TensorDict], Tensor], scaler: GradScaler | None) -> None:
        super().__init__(model)
        self.loss = loss
        self.scaler = scaler
        self._scale = torch.ones((), device=model.device)

    def __call__(self, batch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and what it recorded."""
        if self.scaler is not None:  # 16-bit gradients have to be worked out at the scale that they will be asked for.
            self._scale.copy_(self.scaler.scale(torch.ones_like(self._scale)))
        graph = self._run(batch)
        recorded = graph.copy_recorded()
        gradients = graph.gradients
        return _KnownGradients.apply(recorded["loss/total"], self._scale, gradients.values(), *gradients), recorded

    def _work(self, batch: TensorDict, variant: Any) -> dict[Tensor, Tensor]:
        trained = [weights for weights in self.model.parameters() if weights.requires_grad]
        if any(weights._backward_hooks for weights in trained):
            raise NotCompilableError("a weight has a hook, which would be given its gradient twice")
        with torch.enable_grad():
            with self.model.precision():
                loss = self.loss(batch)
            gradients = torch.autograd.grad(loss * self._scale, trained, allow_unused=True)
        return {weights: own for weights, own in zip(trained, gradients, strict=True) if own is not None}


class _KnownGradients(torch.autograd.Function):
    """Gives a loss whose gradients for `weights` are `gradients / scale`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, scale: Tensor, gradients: Iterable[Tensor], *weights: Tensor) -> Tensor:
        context.scale, context.gradients = scale, list(gradients)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(context.gradients, outer[0] / context.scale)
