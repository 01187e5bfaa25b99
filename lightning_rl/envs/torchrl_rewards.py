"""The task's reward in a TorchRL env, from beneath the transforms that only shape it for training."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import ClipTransform, EnvBase, ParallelEnv, RewardClipping, Transform, VecNorm, VecNormV2

from lightning_rl.envs.reward_wrappers import IS_GIVEN
from lightning_rl.envs.torchrl_transforms import base_of, is_gathering, transforms_of

SHAPING = (RewardClipping, ClipTransform, VecNorm, VecNormV2)
# The method that each member of a batch gets. TorchRL passes a call of it on to all members, in any process.
MEMBER_REWARDS = "lightning_rl_raw_rewards"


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
