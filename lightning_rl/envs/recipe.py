"""How to make a batch of envs."""

import functools
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from lightning_rl.envs import wrappers as gym_wrappers
from lightning_rl.envs.base import Envs
from lightning_rl.envs.gym_envs import GymEnvs
from lightning_rl.envs.gym_vector_envs import GymVectorEnvs
from lightning_rl.envs.lookup import EnvLike, WrapperLike, env_name, find_env, find_wrapper
from lightning_rl.envs.pettingzoo_envs import PettingZooEnvs
from lightning_rl.envs.worker_signals import outlast_stop_signals
from lightning_rl.errors import MissingExtraError, UsageError, check_choice, check_count, import_extra
from lightning_rl.seeding import derive_seed, isolated, seed_globals

Stepping = Literal["sync", "threads", "subprocess", "envpool"]

_MADE: WeakValueDictionary[int, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class EnvRecipe:
    """An env and all that is done to it. `RolloutDataModule` explains the fields."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperLike] = ()
    max_episode_steps: int | None = None
    action_repeat: int = 1
    frame_stack: int = 1
    stepping: Stepping = "sync"

    def __post_init__(self) -> None:
        check_choice("stepping", self.stepping, ("sync", "threads", "subprocess", "envpool"))
        for name in ("max_episode_steps", "action_repeat", "frame_stack"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name)))
        if isinstance(self.wrappers, str) or not isinstance(self.wrappers, Sequence):
            object.__setattr__(self, "wrappers", [self.wrappers])

    @property
    def name(self) -> str:
        """The env's name in messages."""
        return env_name(self.env)

    def make(self, num_envs: int = 1) -> Any:
        """Make the env as the user described it: with its arguments, step limit and wrappers."""
        found, kwargs = find_env(self.env), dict(self.kwargs)
        try:
            if isinstance(found, str):
                _import_simulator(found)
                env = gym.make(found, **{"disable_env_checker": True, **kwargs})
            else:
                env = found(**{"num_envs": num_envs} if _needs_num_envs(found, kwargs) else {}, **kwargs)
                _check_new(env)
            if isinstance(env, gym.Env) and not isinstance(env, VectorEnv) and self.max_episode_steps:
                env = gym_wrappers.limit_steps(env, self.max_episode_steps)
            for wrapper in self.wrappers:
                env = find_wrapper(wrapper)(env)
        except gym.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"{self.name} cannot be made: {error}") from None
        except (TypeError, gym.error.Error, ImportError) as error:
            if isinstance(error, UsageError) or (isinstance(error, TypeError) and "argument" not in str(error)):
                raise
            raise UsageError(f"{self.name} cannot be made: {str(error).splitlines()[0]}") from error
        return env

    def open(self, num_envs: int, seed: int) -> Envs:
        """Make a batch of envs and start their episodes. A vector env keeps its own number of envs."""
        with isolated(seed):
            envs = self._open(num_envs, seed)
        try:
            envs.start(seed)
        except BaseException:
            envs.close()
            raise
        return envs

    def _open(self, num_envs: int, seed: int) -> Envs:
        if self.stepping == "envpool":
            return self._envpool(num_envs, seed)
        first = self.make(num_envs)
        kinds = {cls.__name__ for cls in type(first).__mro__}
        if "AECEnv" in kinds:
            raise UsageError(
                f"{self.name} is turn-based: its agents {', '.join(map(str, first.possible_agents[:3]))} act one at a "
                "time. Pass its parallel_env, or wrap it in pettingzoo.utils.turn_based_aec_to_parallel."
            )
        if isinstance(first, VectorEnv):
            self._refuse("a vector env", "stepping", "action_repeat", "max_episode_steps")
            limit = getattr(first.spec, "max_episode_steps", None)
            return GymVectorEnvs(self.name, first, limit, self.frame_stack, 1)
        if isinstance(first, gym.Env):
            return self._gymnasium(first, num_envs, seed)
        if "ParallelEnv" in kinds or hasattr(first, "possible_agents"):
            self._refuse("a PettingZoo env", "stepping")
            envs = self._with_others(first, num_envs)
            return PettingZooEnvs(self.name, envs, self.max_episode_steps, self.frame_stack, self.action_repeat)
        if "EnvBase" in kinds:
            return self._torchrl(first, num_envs)
        raise UsageError(
            f"{self.name} gave a {type(first).__name__}, which is not a Gymnasium env or vector env, a PettingZoo "
            "parallel env or a TorchRL env. Subclass gymnasium.Env."
        )

    def _refuse(self, kind: str, *fields: str) -> None:
        for name in fields:
            if getattr(self, name) != getattr(EnvRecipe, name):
                raise UsageError(f"{name} cannot be applied to {kind}, which {self.name} is. Set it up in the env.")

    def _with_others(self, first: Any, num_envs: int) -> list[Any]:
        return [first, *(self.make() for _ in range(num_envs - 1))]

    def _adapt(self, env: gym.Env) -> gym.Env:
        if self.frame_stack == 1:
            env = gym_wrappers.unstack(env)[0]
        if env.has_wrapper_attr("action_masks"):
            env = gym_wrappers.MaskInInfo(env)
        return gym_wrappers.ActionRepeat(env, self.action_repeat) if self.action_repeat > 1 else env

    def _gymnasium(self, first: gym.Env, num_envs: int, seed: int) -> Envs:
        frame_stack = self.frame_stack if self.frame_stack > 1 else gym_wrappers.unstack(first)[1]
        shared = (gym_wrappers.step_limit(first), frame_stack, self.action_repeat)
        if self.stepping != "subprocess":
            envs = [self._adapt(env) for env in self._with_others(first, num_envs)]
            return GymEnvs(
                self.name, envs, *shared, threads=usable_cores(num_envs) if self.stepping == "threads" else 1
            )
        first.close()
        makers = [
            functools.partial(self._in_worker, os.getpid(), derive_seed(seed, "worker", n)) for n in range(num_envs)
        ]
        # TorchRL makes "spawn" the default, which imports torch again in every worker and needs a __main__ guard.
        context = "fork" if sys.platform == "linux" else None
        vector = AsyncVectorEnv(makers, context=context, autoreset_mode=AutoresetMode.DISABLED)
        return GymVectorEnvs(self.name, vector, *shared)

    def _in_worker(self, parent: int, seed: int) -> gym.Env:
        if os.getpid() != parent:
            outlast_stop_signals(parent)
            seed_globals(seed)
        return self._adapt(self.make())

    def _envpool(self, num_envs: int, seed: int) -> Envs:
        envpool = import_extra("envpool", "envpool")
        if self.wrappers or self.action_repeat > 1 or self.env not in envpool.list_all_envs():
            raise UsageError(
                f"stepping='envpool' needs one of envpool's own ids, with no wrappers or action_repeat, not "
                f"{self.name}. Use stepping='subprocess'."
            )
        limit = {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
        settings = {"num_threads": usable_cores(num_envs), **limit, **self.kwargs}
        # envpool seeds env i with seed + i, which must stay a 32-bit number.
        pool = envpool.make_gymnasium(self.env, num_envs=num_envs, seed=seed % 2**30, **settings)
        return GymVectorEnvs(self.name, pool, pool.config["max_episode_steps"], self.frame_stack, 1)

    def _torchrl(self, first: Any, num_envs: int) -> Envs:
        from torchrl.envs import SerialEnv

        from lightning_rl.envs.torchrl_envs import TorchRLEnvs

        self._refuse("a TorchRL env", "stepping", "action_repeat")
        if not first.batch_size:
            first.close(raise_if_closed=False)
            first = SerialEnv(num_envs, self.make)
        return TorchRLEnvs(self.name, first, self.max_episode_steps, self.frame_stack)


def usable_cores(at_most: int) -> int:
    """Return how many cores this process may use, up to `at_most`."""
    return min(at_most, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _check_new(env: Any) -> None:
    """Refuse a factory that hands out one env twice. Evaluation would reset it in the middle of a training episode."""
    if hasattr(env, "step"):
        inner = env.unwrapped if hasattr(type(env), "unwrapped") else env
        if id(inner) in _MADE:
            raise UsageError("The env factory returned the same env twice. It must make a new one at each call.")
        _MADE[id(inner)] = inner


def _import_simulator(env_id: str) -> None:
    if "gymnasium.envs.mujoco" in str(gym.spec(env_id).entry_point):
        import_extra("mujoco", "mujoco")


def _needs_num_envs(factory: Any, kwargs: Mapping[str, Any]) -> bool:
    try:
        parameter = inspect.signature(factory).parameters.get("num_envs")
    except ValueError:
        return False
    return parameter is not None and parameter.default is parameter.empty and "num_envs" not in kwargs
