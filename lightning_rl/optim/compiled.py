"""`compile=True`: loss, gradients, clipping and the Adam step as one graph."""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl import internals
from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import TRACING
from lightning_rl.optim.adam import CpuAdamW, adam_state
from lightning_rl.optim.clipping import clip
from lightning_rl.optim.constants import Constants
from lightning_rl.optim.metrics import GRAD_NORM
from lightning_rl.seeding import isolated
from lightning_rl.tensors import Tensors, flatten, to_tensordict

MOST_GRAPHS = 6
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class NotCompilableError(Exception):
    """The update cannot be one graph. The message says why."""


def obstacle(trainer: Any) -> str | None:
    """Return why this Trainer's updates cannot be compiled, if they cannot."""
    optimizer = trainer.optimizers[0]
    plain_adam = type(optimizer) in (torch.optim.AdamW, CpuAdamW) and not any(
        group["amsgrad"] or group["maximize"] for group in optimizer.param_groups
    )
    reasons = {
        "it runs on several devices": trainer.world_size > 1,
        "gradients are accumulated": trainer.accumulate_grad_batches > 1,
        "16-mixed precision scales the loss": internals.scales_loss(trainer),
        "the optimiser is not the library's AdamW": not plain_adam,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def say_eager(reason: str) -> None:
    """Tell the user that `compile=True` has no effect."""
    warnings.warn(f"compile=True is ignored and the run goes on eagerly, because {reason}.", stacklevel=1)


class CompiledUpdate:
    """Makes the same update as Lightning's eager step, on the same parameters and optimiser state.

    The eager code is run once under a tracer, with every tensor of the model, the optimiser and the batch as an input,
    and the recorded graph is compiled. So `loss` may use any Python, but what changes from update to update must reach
    it as a tensor. There is one graph for each shape of batch and each set of resting groups.
    """

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self._graphs: dict[Any, Callable[..., Any]] = {}
        self._constants = Constants(model)
        self._rates = torch.zeros(len(optimizer.param_groups), device=model.device)
        self._rate_values: list[float] = []

    def __call__(self, batch: TensorDict) -> dict[str, Tensor]:
        """Update the model, and return what `loss` recorded. Nothing has changed if `NotCompilableError` is raised."""
        if (name := self._constants.stale()) is not None:
            raise NotCompilableError(f"loss reads {name}, which changes; hand it over in the batch or a buffer")
        key, flat = self._read(batch)
        if key not in self._graphs:
            self._graphs[key] = self._compile(list(flat), batch.shape, list(flat.values()))
        return self._run(key, flat)

    def ready_for(self, batch: TensorDict) -> Callable[[], dict[str, Tensor]] | None:
        """Return the update on this batch, to be called, if it has been compiled and so cannot fail."""
        key, flat = self._read(batch)
        return partial(self._run, key, flat) if key in self._graphs and self._constants.stale() is None else None

    def _read(self, batch: TensorDict) -> tuple[Any, Tensors]:
        """Return what picks the batch's graph, and its tensors."""
        flat = {name: value.contiguous() for name, value in flatten(batch).items()}
        return (self.model.resting, batch.shape, *flat, *[value.shape for value in flat.values()]), flat

    def _run(self, key: Any, flat: Tensors) -> dict[str, Tensor]:
        if (rates := [group["lr"] for group in self.optimizer.param_groups]) != self._rate_values:
            self._rates.copy_(torch.tensor(rates))
            self._rate_values = rates
        recorded = self._graphs[key](flat.values())
        if recorded["loss/total"].is_cpu:  # Elsewhere this would stall the device, so it waits for the next log.
            self.model.check_finite(recorded["loss/total"].item())
        return recorded

    def _gather_state(self) -> list[Tensor]:
        state = [*self.model.parameters(), *self.model.buffers(), self._rates]
        for group in self.optimizer.param_groups:
            for weights in group["params"]:
                state += [adam_state(self.optimizer, group, weights)[name] for name in ADAM_STATE]
        return state

    @torch.no_grad()
    def _compile(self, keys: list[Any], shape: torch.Size, leaves: list[Tensor]) -> Callable[..., Any]:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        state = self._gather_state()
        names: list[str] = []

        def update(*tensors: Tensor) -> list[Tensor]:
            recorded = self._update(to_tensordict(dict(zip(keys, tensors[len(state) :], strict=True)), shape))
            names.extend(recorded)
            return list(recorded.values())

        before, token = [tensor.clone() for tensor in state], TRACING.set(True)
        examples = [leaf.clone() for leaf in leaves]  # Two leaves that are one tensor would be traced as one input.
        try:
            with isolated():
                graph = make_fx(update)(*state, *examples)
                plain = [tensor.detach() for tensor in state]
                compiled = _optimize(graph, plain, examples)
                compiled(*plain, *examples)
        except (NotCompilableError, UsageError):
            raise
        except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
            raise NotCompilableError(f"of {type(error).__name__}: {str(error).strip().splitlines()[0]}") from error
        finally:
            TRACING.reset(token)
            torch._foreach_copy_(state, before)

        def run(batch: Iterable[Tensor]) -> dict[str, Tensor]:
            return dict(zip(names, compiled(*plain, *batch), strict=True))

        @torch.no_grad()  # As when it was built, or Dynamo would build it again.
        def run_on_cuda(batch: Iterable[Tensor]) -> dict[str, Tensor]:
            return {name: value.clone() for name, value in run(batch).items()}  # A CUDA graph reuses its outputs.

        return run_on_cuda if self.model.device.type == "cuda" else run

    def _update(self, batch: TensorDict) -> dict[str, Tensor]:
        model = self.model
        model.recorded = {}
        with torch.enable_grad():
            with model.precision(), self._constants.noting_reads():
                loss = model.loss(batch)
            active = [
                (n, group) for n, group in enumerate(self.optimizer.param_groups) if group["name"] not in model.resting
            ]
            trained = [weights for _, group in active for weights in group["params"]]
            gradient_of = dict(zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True))
        recorded = {**model.recorded, "loss/total": loss.detach()}
        for number, group in active:
            gradients = {w: gradient_of[w].clone() for w in group["params"] if gradient_of[w] is not None}
            if gradients:
                recorded[GRAD_NORM + group["name"]] = clip(list(gradients.values()), *model.clipping())
                self._adam_step(group, self._rates[number], gradients)
        return recorded

    def _adam_step(self, group: dict[str, Any], rate: Tensor, gradients: dict[Tensor, Tensor]) -> None:
        first, second = group["betas"]
        step = self.optimizer.state[next(iter(gradients))]["step"] + 1
        # Inductor works an `exp` out once, but would repeat `beta**step` for every weight.
        first_power, second_power = ((step * math.log(beta or 1e-30)).exp() for beta in (first, second))
        step_size, correction = rate / (1 - first_power), (1 - second_power).rsqrt()
        for weights, gradient in gradients.items():
            count, average, square = (self.optimizer.state[weights][name] for name in ADAM_STATE)
            count.copy_(step)
            average.lerp_(gradient, 1 - first)
            square.lerp_(gradient * gradient, 1 - second)
            decayed = weights * (1 - rate * group["weight_decay"]) if group["weight_decay"] else weights
            weights.copy_(decayed - step_size * average / (square.sqrt() * correction + group["eps"]))


def _optimize(graph: Any, state: list[Tensor], examples: list[Tensor]) -> Callable[..., Any]:
    """Compile with Inductor, whose on-disk cache makes later runs start sooner."""
    # fallback_random draws the eager update's random numbers, from the generator that checkpoints save.
    options: dict[str, Any] = {"fallback_random": True}
    if state[0].device.type == "cuda":
        for tensor in state:
            torch._dynamo.mark_static_address(tensor)
        return torch.compile(graph, fullgraph=True, dynamic=False, options={**options, "triton.cudagraphs": True})
    # The graph is already fixed, so Dynamo would add only its checks at every call.
    return torch._inductor.compile(graph, [*state, *examples], {**options, "size_asserts": False})
