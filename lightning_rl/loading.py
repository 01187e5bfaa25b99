"""From a checkpoint to a model or a policy, with no env, Trainer or config."""

import warnings
from typing import Any

import torch

import lightning_rl
from lightning_rl.arguments import unsaved
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.policies import rebuild_policy
from lightning_rl.files import PathLike
from lightning_rl.policy import Policy
from lightning_rl.policy.wrappers import name_wrapper
from lightning_rl.spaces import Spaces
from lightning_rl.state import State


def load_model(checkpoint: PathLike, device: torch.device | str = "cpu", **arguments: object) -> Any:
    """Rebuild whichever algorithm wrote a checkpoint.

    Args:
        checkpoint: A file, or a run's folder for the best checkpoint of its newest run. Either may be a URL.
        device: Where the weights are put.
        arguments: Constructor arguments to give again: plain modules, and code of your own that is not imported.
    """
    model = _algorithm().load_from_checkpoint(checkpoint, device, **arguments)
    _name_wrappers(model.spaces)
    return model


def load_policy(
    checkpoint: PathLike, deterministic: bool = True, device: torch.device | str = "cpu", **arguments: object
) -> Policy:
    """Return a checkpoint's policy: raw observations in, actions in the env's own units out.

    It imports neither Lightning nor TorchRL, nor an algorithm of your own whose policy is just its actors as their
    constructors made them. The whole model is rebuilt, which takes seconds longer, for a plain module, for a layer or a
    hook that was added to an actor afterwards, and for a checkpoint of another release.

    Args:
        checkpoint: As for `load_model`.
        deterministic: Whether the policy takes its likeliest action, or samples as in training.
        device: Where the policy computes.
        arguments: As for `load_model`. A critic that was a plain module is needed only where it also acts, as DQN's.
    """
    contents = read_checkpoint(checkpoint)
    arguments.pop("weights_only", None)  # Lightning's switch. Here it is always on.
    strict = arguments.pop("strict", None) is not False
    policy = None if arguments else rebuild_policy(contents, deterministic, device)
    if policy is None:
        policy = _acting_model(contents, arguments, strict).to(device).policy(deterministic)
    _name_wrappers(policy.spaces)
    _name_broken_limit(contents, checkpoint)
    return policy


def _name_wrappers(spaces: Spaces) -> None:
    if spaces.wrappers:
        warnings.warn(
            f"The policy was trained under wrappers: {', '.join(map(name_wrapper, spaces.wrappers))}. It acts in an "
            "env that has them. If yours does not, use policy.wrap(env).",
            stacklevel=3,
        )


def _name_broken_limit(contents: State, checkpoint: PathLike) -> None:
    cost = contents["state_dict"].get("constraint.evaluated")
    limit = contents[SECTION]["model"]["init_args"].get("cost_limit")
    if cost is not None and limit is not None and cost > limit:
        warnings.warn(
            f"The policy in {checkpoint} did not keep its cost_limit of {limit:g}: by its last evaluation a step may "
            f"cost {cost:.4g} on average. Deploy a best.ckpt, which a run writes only when it keeps the limit.",
            stacklevel=3,
        )


def _acting_model(contents: State, arguments: dict[str, object], strict: bool) -> Any:
    """Rebuild as much of a model as its policy needs."""
    saved = contents[SECTION]["model"]["init_args"]
    lacks_critic = "actor" in saved and "critic" not in arguments and unsaved(saved.get("critic"))
    if lacks_critic:
        return _algorithm().from_checkpoint(contents, arguments | {"critic": None}, strict, part="actors")
    return _algorithm().from_checkpoint(contents, arguments, strict)


def _algorithm() -> Any:
    """Return the base of all models. A file names its class by a public name, and finds only those that are defined.

    Asking the package for these names defines them, which takes seconds.
    """
    _ = lightning_rl.PPO, lightning_rl.Federated
    return lightning_rl.Algorithm
