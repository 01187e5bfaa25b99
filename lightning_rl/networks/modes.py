"""Running a module in another mode for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, nn

# True while an update is recorded as one graph, where nothing may branch on a tensor's values.
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
_NO_CHANGE = nullcontext()


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off gradients, dropout and BatchNorm's updates in `modules`, which are all the layers of a network.

    Each goes back to its own mode afterwards. `train()` would also wake a layer that was left in evaluation mode.
    """
    training = [module for module in modules if module.training]
    _set_training(training, False)
    try:
        with torch.no_grad():
            yield
    finally:
        _set_training(training, True)


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        attributes = module.__dict__
        if "training" in attributes:  # This runs for each layer at every rollout, and `Module.__setattr__` is slow.
            attributes["training"] = training
        else:  # A scripted or compiled module hands the flag on.
            module.training = training


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Let gradients flow through what is computed in the block, but not into `parameters`."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True


def is_frozen(*modules: nn.Module) -> bool:
    """Whether the modules have weights, and none of them is trained."""
    trained = (weights.requires_grad for module in modules for weights in module.parameters())
    return not (next(trained, True) or any(trained))


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Leave mixed precision. bf16 rounds 0.999 to 1, which ruins log-probabilities, values and memory."""
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return _NO_CHANGE
