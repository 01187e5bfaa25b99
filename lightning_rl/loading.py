"""From a checkpoint to a model or a policy, with no env, Trainer or config."""

from typing import TYPE_CHECKING, Any

import torch

from lightning_rl.arguments import unsaved
from lightning_rl.checkpoints.actors import rebuild_actors
from lightning_rl.checkpoints.format import SECTION, PathLike, read_checkpoint
from lightning_rl.policy import Policy
from lightning_rl.policy.reachable import Reachable, TargetCheckingPolicy

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


def _algorithm() -> type["Algorithm"]:
    """Import the algorithms, which takes seconds. A checkpoint can name only classes that are defined by then."""
    import lightning_rl.federated.module  # noqa: F401
    from lightning_rl.algorithms.base import Algorithm

    return Algorithm


def load_model(checkpoint: PathLike, device: torch.device | str = "cpu", **arguments: object) -> Any:
    """Rebuild whichever algorithm wrote a checkpoint.

    Args:
        arguments: Constructor arguments to give again: plain modules, and code of your own that is not imported.
    """
    return _algorithm().load_from_checkpoint(checkpoint, device, **arguments)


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
    if not arguments and (found := rebuild_actors(contents)):
        if reachable := Reachable.saved_in(contents[SECTION]):
            return TargetCheckingPolicy(reachable, *found, deterministic, device)
        return Policy(*found, deterministic, device)
    from lightning_rl.checkpoints.models import rebuild_model

    if "actor" in saved and "critic" not in arguments and unsaved(saved.get("critic")):
        model = rebuild_model(_algorithm(), contents, arguments | {"critic": None}, strict, part="actors")
    else:
        model = _algorithm().from_checkpoint(contents, arguments, strict)
    return model.to(device).policy(deterministic)
