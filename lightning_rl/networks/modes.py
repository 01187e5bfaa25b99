"""Running a module in another mode for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, nn

# True while an update is recorded as one graph, where nothing may branch on a tensor's values.
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turn off gradients, dropout and BatchNorm's updates. `modules` is a kept `list(module.modules())`.

    `module.eval()` and `train()` would walk the tree twice, which costs more than an env step.
    """
    training = [module.__dict__ for module in modules if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        with torch.no_grad():
            yield
    finally:
        for attributes in training:
            attributes["training"] = True


@contextmanager
def frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Let gradients flow through what is computed in the block, but not into `parameters`."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Leave mixed precision. bf16 rounds 0.999 to 1, which ruins log-probabilities, values and memory."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
