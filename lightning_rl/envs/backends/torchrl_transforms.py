"""What a TorchRL env's transforms do, and the task's reward from beneath them."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import (
    ActionMask,
    AutoResetTransform,
    ClipTransform,
    Compose,
    EnvBase,
    FrameSkipTransform,
    ObservationNorm,
    ParallelEnv,
    RewardClipping,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
    VecNorm,
    VecNormV2,
)

from lightning_rl.envs.reward_wrappers import IS_GIVEN
from lightning_rl.envs.wrappers import drifting_observations
from lightning_rl.policy.module import as_key

SHAPING = (RewardClipping, ClipTransform, VecNorm, VecNormV2)
# The method that each member of a batch gets. TorchRL passes a call of it on to all members, in any process.
MEMBER_REWARDS = "lightning_rl_raw_rewards"


def base_of(env: EnvBase) -> EnvBase:
    """Return the env beneath all transforms."""
    return base_of(env.base_env) if isinstance(env, TransformedEnv) else env


def transforms_of(env: EnvBase) -> list[Transform]:
    """Return an env's transforms in the order that a step's result meets them, without those of its members."""
    if not isinstance(env, TransformedEnv):
        return []
    return transforms_of(env.base_env) + _flattened(env.transform)


def _flattened(transform: Transform) -> list[Transform]:
    if isinstance(transform, Compose):
        return [inner for each in transform for inner in _flattened(each)]
    return [transform]


def members_of(env: EnvBase) -> list[EnvBase]:
    """Return the envs that a batch is made of. For those in other processes, a closed copy of each sort stands in."""
    batch = base_of(env)
    if isinstance(batch, SerialEnv):
        if batch.is_closed:
            batch.start()
        return batch._envs
    if not isinstance(batch, ParallelEnv):
        return []
    makers = zip(batch.create_env_fn, batch.create_env_kwargs, strict=True)
    sorts = {(id(make), repr(kwargs)): (make, kwargs) for make, kwargs in makers}
    copies = [make(**kwargs) for make, kwargs in sorts.values()]
    for env in copies:
        env.close(raise_if_closed=False)
    return copies


def has_auto_reset(envs: Sequence[EnvBase]) -> bool:
    """Whether any of the envs was made with `auto_reset=True`."""
    return any(isinstance(transform, AutoResetTransform) for env in envs for transform in transforms_of(env))


def hides_final_observation(envs: Sequence[EnvBase]) -> bool:
    """Whether any of the envs resets itself, and ends an episode with NaN or with the next one's observation."""
    for env in envs:
        if vars(env).get("_torchrl_native_autoreset"):
            return True
        for transform in transforms_of(env):
            if isinstance(transform, VecGymEnvTransform) and transform.final_name not in base_of(env).observation_spec:
                return True
    return has_auto_reset(envs)


def is_gathering(transform: Transform) -> bool:
    """Whether a transform scales by statistics that it goes on gathering."""
    return isinstance(transform, VecNorm | VecNormV2) and not transform.frozen


def transform_faults(envs: Sequence[EnvBase], make: Callable[[], EnvBase] | None, name: str) -> list[str]:
    """Return what would make a policy learn or act wrongly, given a batch and its members.

    Args:
        make: Makes another copy of the env, to compare with.
    """
    faults = []
    for env in envs:
        for transform in transforms_of(env):
            if is_gathering(transform) and not set(transform.in_keys) <= set(env.reward_keys):
                faults.append(drifting_observations("VecNorm", name))
            if isinstance(transform, ActionMask) and (key := as_key(transform.in_keys[1])[-1]) != "action_mask":
                faults.append(
                    f"The mask {key!r} of {name} would only be observed, and illegal actions taken. Call it "
                    "'action_mask', as torchrl.envs.RenameTransform can."
                )
            if isinstance(transform, FrameSkipTransform) and transform.frame_skip > 1 and _has_mask(env):
                faults.append(
                    f"Frame skipping would hold an action after the mask of {name} has forbidden it. Remove it, and "
                    "repeat actions in the env."
                )
    if _scalings_differ(envs, make):
        faults.append(
            f"ObservationNorm has other statistics in each copy of {name}, so evaluation and a saved policy see other "
            "observations than training. Give it a fixed loc and scale, or remove it and give the algorithm "
            "observation_scaling='running'."
        )
    return list(dict.fromkeys(faults))


def _has_mask(env: EnvBase) -> bool:
    return any(as_key(key)[-1] == "action_mask" for key in env.full_observation_spec.keys(True, True))


def _scalings_differ(envs: Sequence[EnvBase], make: Callable[[], EnvBase] | None) -> bool:
    if not any(map(_scalings, envs)):
        return False
    if make is not None:
        other = make()
        envs = [*envs, other, *members_of(other)]
        other.close(raise_if_closed=False)
    first_of_size: dict[torch.Size, list[Tensor]] = {}  # Members are compared with members, and batches with batches.
    for env in envs:
        if own := _scalings(env):
            first = first_of_size.setdefault(env.batch_size, own)
            if not all(torch.equal(one.cpu(), two.cpu()) for one, two in zip(first, own, strict=False)):
                return True
    return False


def _scalings(env: EnvBase) -> list[Tensor]:
    scalers = [each for each in transforms_of(env) if isinstance(each, ObservationNorm)]
    return [values for each in scalers for values in (each.loc, each.scale) if not is_lazy(values)]


def _reward_transforms(env: EnvBase) -> list[Transform]:
    return [each for each in transforms_of(env) if set(each.out_keys or ()) & set(env.reward_keys)]


def _shapes(transform: Transform) -> bool:
    return isinstance(transform, SHAPING) or vars(transform).get(IS_GIVEN, False)


def shaping_transforms(envs: Sequence[EnvBase]) -> list[Transform]:
    """Return the transforms that clip or normalise rewards, or that change them and came as `wrappers`."""
    return [each for env in envs for each in _reward_transforms(env) if _shapes(each)]


def normalizes_rewards(envs: Sequence[EnvBase]) -> bool:
    """Whether a transform scales rewards by running statistics."""
    return any(map(is_gathering, shaping_transforms(envs)))


def _through_the_task(transforms: Sequence[Transform], step: TensorDictBase, raw: TensorDictBase) -> TensorDictBase:
    """Apply the task's own among `transforms` to a step's raw result. Copies do it, so that no count moves twice."""
    for transform in transforms:
        if not _shapes(transform):
            raw = copy.copy(transform)._step(step, raw)
    return raw


class _Tap:
    """Sums the task's rewards on their way to an env's first shaping transform. Frame skipping sends several."""

    def __init__(self, env: EnvBase) -> None:
        self.keys = env.reward_keys
        self.total: TensorDictBase | None = None
        self.later = list(itertools.dropwhile(lambda each: not _shapes(each), _reward_transforms(env)))
        tapped = self.later[0] if self.later else env
        self.inner_step = tapped._step
        vars(tapped)["_step"] = self.before_transform if self.later else self.after_env

    def before_transform(self, step: TensorDictBase, result: TensorDictBase) -> TensorDictBase:
        if result is not step:  # `VecNormV2` passes a reset through here too.
            self._add(step, result)
        return self.inner_step(step, result)

    def after_env(self, step: TensorDictBase) -> TensorDictBase:
        result = self.inner_step(step)
        self._add(step, result)
        return result

    def _add(self, step: TensorDictBase, result: TensorDictBase) -> None:
        raw = result.clone(False).update(result.select(*self.keys, strict=False).clone())
        rewards = _through_the_task(self.later, step, raw).select(*self.keys)
        self.total = rewards if self.total is None else self.total + rewards

    def take(self) -> TensorDictBase:
        total = self.total
        self.total = None
        return total

    def take_arrays(self) -> dict[object, np.ndarray]:
        """Do as `take` does, in a form that is cheap to send to another process."""
        return {key: values.numpy(force=True) for key, values in self.take().items(True, True)}


def _tapped(make: Callable[..., EnvBase], **kwargs: object) -> EnvBase:
    return _as_member(make(**kwargs))


def _as_member(env: EnvBase) -> EnvBase:
    vars(env)[MEMBER_REWARDS] = _Tap(env).take_arrays
    return env


class RawRewards:
    """Gives the task's rewards in an env that has shaping transforms, or whose `members` have.

    A `ParallelEnv` with such members must not have started its processes.
    """

    def __init__(self, env: EnvBase, members: Sequence[EnvBase]) -> None:
        self.env = env
        self._transforms = _reward_transforms(env)
        self._tap = None if shaping_transforms(members) else _Tap(env)
        if self._tap is not None:
            return
        batch = base_of(env)
        if isinstance(batch, ParallelEnv):
            batch.create_env_fn = [functools.partial(_tapped, make) for make in batch.create_env_fn]
        else:
            for member in members:
                _as_member(member)

    def take(self, step: TensorDictBase) -> TensorDictBase:
        """Return the rewards of the step that has just been taken."""
        if self._tap is not None:
            return self._tap.take()
        raw = step["next"].clone()
        for index, rewards in enumerate(getattr(base_of(self.env), MEMBER_REWARDS)()):
            for key, values in rewards.items():
                raw[key][index] = torch.as_tensor(values).reshape(raw[key][index].shape)
        return _through_the_task(self._transforms, step, raw)
