"""From a checkpoint to a model or a policy, with no env, Trainer or config."""

import warnings
from typing import TYPE_CHECKING, Any

import torch

from lightning_rl.arguments import unsaved
from lightning_rl.checkpoints.actors import rebuild_actors
from lightning_rl.checkpoints.format import SECTION, PathLike, read_checkpoint
from lightning_rl.policy import Policy
from lightning_rl.policy.reachable import Reachable, TargetCheckingPolicy
from lightning_rl.policy.wrappers import name_wrapper
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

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
        checkpoint: A file, or a run's folder for the best checkpoint of its newest run. Either may be a URL.
        arguments: Constructor arguments to give again: plain modules, and code of your own that is not imported.
    """
    model = _algorithm().load_from_checkpoint(checkpoint, device, **arguments)
    _name_wrappers(model.spaces)
    return model


def load_policy(
    checkpoint: PathLike, deterministic: bool = True, device: torch.device | str = "cpu", **arguments: object
) -> Policy:
    """Return a checkpoint's policy: raw observations in, actions in the env's own units out.

    Args:
        checkpoint: As for `load_model`.
        arguments: As for `load_model`. A critic that was a plain module is needed only where it also acts, as DQN's.
    """
    policy = _policy_in(read_checkpoint(checkpoint), deterministic, device, arguments)
    _name_wrappers(policy.spaces)
    return policy


def _name_wrappers(spaces: Spaces) -> None:
    if spaces.wrappers:
        warnings.warn(
            f"The policy was trained under wrappers: {', '.join(map(name_wrapper, spaces.wrappers))}. It acts in an "
            "env that has them. If yours does not, use policy.wrap(env).",
            stacklevel=3,
        )


def _policy_in(contents: State, deterministic: bool, device: torch.device | str, arguments: dict[str, Any]) -> Policy:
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
