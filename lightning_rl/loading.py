"""From a checkpoint to a model or a policy, with no env, Trainer or config."""

from typing import Any

import torch

import lightning_rl.federated.module  # noqa: F401  (a checkpoint can name only classes that are defined by then)
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import unsaved
from lightning_rl.checkpoints.format import SECTION, PathLike, read_checkpoint
from lightning_rl.checkpoints.models import rebuild_model
from lightning_rl.policy import Policy


def load_model(checkpoint: PathLike, device: torch.device | str = "cpu", **arguments: object) -> Any:
    """Rebuild whichever algorithm wrote a checkpoint.

    Args:
        arguments: Constructor arguments to give again: plain modules, and code of your own that is not imported.
    """
    return Algorithm.load_from_checkpoint(checkpoint, device, **arguments)


def load_policy(
    checkpoint: PathLike, deterministic: bool = True, device: torch.device | str = "cpu", **arguments: object
) -> Policy:
    """Return a checkpoint's policy: raw observations in, actions in the env's own units out.

    Args:
        arguments: As for `load_model`. A critic that was a plain module is needed only where it also acts, as DQN's.
    """
    contents = read_checkpoint(checkpoint)
    saved = contents[SECTION]["model"]["init_args"]
    arguments.pop("weights_only", None)  # Lightning's switch. Here it is always on.
    strict = arguments.pop("strict", None) is not False
    if "actor" in saved and "critic" not in arguments and unsaved(saved.get("critic")):
        model = rebuild_model(Algorithm, contents, arguments | {"critic": None}, strict, part="actors")  # type: ignore[type-abstract]
    else:
        model = Algorithm.from_checkpoint(contents, arguments, strict)
    return model.to(device).policy(deterministic)
