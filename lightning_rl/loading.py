"""From a checkpoint to a model or a policy, with no env, Trainer or config."""

from typing import Any

import torch

import lightning_rl.federated.module  # noqa: F401  (a checkpoint can name only classes that are defined by then)
from lightning_rl.algorithms.module import RLModule
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.policy import Policy


def load_model(checkpoint: PathLike, device: torch.device | str = "cpu", **arguments: Any) -> Any:
    """Rebuild whichever algorithm wrote a checkpoint.

    Args:
        arguments: Constructor arguments to give again, where the file names code of your own that is not imported.
    """
    return RLModule.load_from_checkpoint(checkpoint, device, **arguments)


def load_policy(
    checkpoint: PathLike, deterministic: bool = True, device: torch.device | str = "cpu", **arguments: Any
) -> Policy:
    """Return a checkpoint's policy: raw observations in, actions in the env's own units out."""
    return load_model(checkpoint, device, **arguments).policy(deterministic)
