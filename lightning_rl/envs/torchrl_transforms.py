"""TorchRL transforms under which a policy would quietly learn or act wrongly."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torchrl.envs import ActionMask, EnvBase, ObservationNorm, Transform, VecNorm, VecNormV2

from lightning_rl.policy.module import as_key


def transforms_of(env: EnvBase) -> list[Transform]:
    """Return an env's transforms, but not those of the envs inside a `SerialEnv` or a `ParallelEnv`."""
    return [x for x in env.modules() if isinstance(x, Transform)]


def normalizes_observations(env: EnvBase) -> bool:
    """Whether a transform scales observations by statistics that it goes on gathering."""
    gathering = [x for x in transforms_of(env) if isinstance(x, VecNorm | VecNormV2) and not x.frozen]
    return any(as_key(key)[-1] != "reward" for transform in gathering for key in transform.in_keys)


def warn_of_transforms(env: EnvBase, make: Callable[[], EnvBase] | None, name: str) -> None:
    """Warn of a mask that would be missed, and of a scaling that differs from copy to copy."""
    for transform in transforms_of(env):
        if isinstance(transform, ActionMask) and (key := as_key(transform.in_keys[1]))[-1] != "action_mask":
            warnings.warn(
                f"The mask {key[-1]!r} of {name} is only observed, so illegal actions will be taken. Call it "
                "'action_mask', as torchrl.envs.RenameTransform can.",
                stacklevel=1,
            )
    if make is not None and (own := _scalings(env)):
        other = make()
        other.close(raise_if_closed=False)
        if not all(map(torch.equal, own, _scalings(other))):
            warnings.warn(
                f"ObservationNorm has other statistics in each copy of {name}, so evaluation and a saved policy see "
                "other observations than training. Give it a fixed loc and scale, or remove it and give the algorithm "
                "observation_scaling='running'.",
                stacklevel=1,
            )


def _scalings(env: EnvBase) -> list[Tensor]:
    return [x for each in transforms_of(env) if isinstance(each, ObservationNorm) for x in (each.loc, each.scale)]
