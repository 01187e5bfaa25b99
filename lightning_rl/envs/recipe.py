"""How to make a batch of envs."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lightning_rl.envs import sizes
from lightning_rl.envs import wrappers as gym_wrappers
from lightning_rl.envs.base import Envs
from lightning_rl.envs.early_limits import EarlyLimit
from lightning_rl.envs.gym_envs import GymEnvs
from lightning_rl.envs.gym_vector_envs import EnvPoolEnvs, GymVectorEnvs, is_envpool
from lightning_rl.envs.infos import totalled_keys
from lightning_rl.envs.lookup import EnvLike, WrapperLike, env_name, find_env, find_wrapper
from lightning_rl.envs.members import prepare
from lightning_rl.envs.old_api import explain_old_api, refuse_old_env
from lightning_rl.envs.pettingzoo_envs import PettingZooEnvs
from lightning_rl.envs.step_limits import lift_max_cycles, limit_steps, step_limit
from lightning_rl.envs.subprocesses import EnvProcesses, safe_to_fork
from lightning_rl.envs.tuple_agents import TupleAgents, has_tuple_of_agents
from lightning_rl.errors import (
    ActorDiedError,
    MissingExtraError,
    RefusedWrapperError,
    UsageError,
    check_choice,
    check_count,
    import_extra,
)
from lightning_rl.seeding import isolated

if TYPE_CHECKING:
    from torchrl.envs import EnvBase

Stepping = Literal["sync", "threads", "subprocess", "envpool"]

# Before more envs than this are made, one is opened to see what its observations take.
MANY_ENVS = 1024

_MADE: WeakValueDictionary[int, object] = WeakValueDictionary()


@dataclass(frozen=True)
class EnvRecipe:
    """An env and all that is done to it. `RolloutDataModule` explains the fields.

    Attributes:
        already_trained: Whether the env is for a policy that was trained in it. A wrapper that would be refused for a
            new run is then only warned of, since the policy cannot do without it.
        device: What a factory with a required `device` argument is given.
    """

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperLike] = ()
    max_episode_steps: int | None = None
    action_repeat: int = 1
    frame_stack: int = 1
    stepping: Stepping = "sync"
    already_trained: bool = field(default=False, compare=False)
    device: str = field(default="cpu", compare=False)
    info_keys: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        check_choice("stepping", self.stepping, ("sync", "threads", "subprocess", "envpool"))
        for name in ("max_episode_steps", "action_repeat", "frame_stack"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name)))
        for key in self.kwargs:
            if not isinstance(key, str):  # YAML reads the names `on` and `no` as true and false.
                raise UsageError(f"The env's arguments need names, not {key!r}. In YAML, put the name in quotes.")
        if isinstance(self.wrappers, str) or not isinstance(self.wrappers, Sequence):
            object.__setattr__(self, "wrappers", [self.wrappers])

    @property
    def name(self) -> str:
        """The env's name in messages."""
        return env_name(self.env)

    def make(self, num_envs: int = 1) -> Any:
        """Make the env as the user described it: with its arguments, step limit and wrappers."""
        found, kwargs = find_env(self.env), dict(self.kwargs)
        offered = {"num_envs": num_envs, "device": self.device}
        env: object
        try:
            if isinstance(found, str):
                _import_simulator(found)
                env = gym.make(found, **{"disable_env_checker": True, **kwargs})
            else:
                env = found(**{name: offered[name] for name in offered if self._needs(name)}, **kwargs)
                _check_new(env)
            if self.max_episode_steps:
                env = _with_step_limit(env, self.max_episode_steps)
            for wrapper in self.wrappers:
                env = gym_wrappers.apply_wrapper(find_wrapper(wrapper), env, self.name)
        except gym.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"{self.name} cannot be made: {error}") from None
        except (TypeError, gym.error.Error, ImportError) as error:
            explain_old_api(error, self.name)
            if isinstance(error, UsageError) or (isinstance(error, TypeError) and "argument" not in str(error)):
                raise
            raise UsageError(f"{self.name} cannot be made: {str(error).splitlines()[0]}") from error
        return env

    def _needs(self, name: str) -> bool:
        """Whether the env's factory has a required argument of this name, which `kwargs` leaves open."""
        found = find_env(self.env)
        return not isinstance(found, str) and name not in self.kwargs and name in _required_arguments(found)

    def open(self, num_envs: int, seed: int, set_up: Callable[[Envs], None] | None = None) -> Envs:
        """Make a batch of envs and start their episodes. A vector env keeps its own number of envs.

        Args:
            set_up: Gets the envs before they start.
        """
        processes = self.stepping == "subprocess"
        if num_envs > MANY_ENVS:
            with closing(self.open(1, seed)) as one:
                sizes.check_num_envs(num_envs, one.spaces, processes)
        elif processes:
            sizes.check_num_envs(num_envs, processes=True)
        try:
            with safe_to_fork():
                return self._open_and_start(num_envs, seed, set_up)
        except (TypeError, ActorDiedError) as error:
            explain_old_api(error, self.name)
            raise

    def _open_and_start(self, num_envs: int, seed: int, set_up: Callable[[Envs], None] | None) -> Envs:
        with isolated(seed):
            envs = self._open(num_envs, seed)
        try:
            self._check_wrappers(envs)
            envs.info_keys = self.info_keys
            if self.max_episode_steps:
                envs.early_limit = EarlyLimit(self.max_episode_steps // self.action_repeat)
            if set_up is not None:
                set_up(envs)
            envs.start(seed)
        except BaseException:
            envs.close()
            raise
        return envs

    def _check_wrappers(self, envs: Envs) -> None:
        if not envs.normalizes_observations:
            return
        message = (
            f"{envs.normalizer} gathers statistics in each copy of {self.name}, so evaluation and a saved policy "
            "see other observations than training. Remove it, and give the algorithm observation_scaling='running'."
        )
        if not self.already_trained:
            raise RefusedWrapperError(message)
        warnings.warn(message, stacklevel=1)

    def _open(self, num_envs: int, seed: int) -> Envs:
        if self.stepping == "envpool":
            return self._envpool(num_envs, seed)
        first = self.make(num_envs)
        batched = isinstance(first, VectorEnv) or ("EnvBase" in _kinds(first) and bool(first.batch_size))
        envs = self._batch_of(first, num_envs, seed)
        envs.keeps_its_size = batched and not self._needs("num_envs")
        return envs

    def _batch_of(self, first: Any, num_envs: int, seed: int) -> Envs:
        refuse_old_env(first, self.name)
        kinds = _kinds(first)
        if "AECEnv" in kinds:
            raise UsageError(
                f"{self.name} is turn-based: its agents {', '.join(map(str, first.possible_agents[:3]))} act one at a "
                "time. Pass its parallel_env, or wrap it in pettingzoo.utils.turn_based_aec_to_parallel."
            )
        if isinstance(first, VectorEnv):
            self._refuse("a vector env", "stepping", "action_repeat", "max_episode_steps")
            limit = getattr(first.spec, "max_episode_steps", None)
            if is_envpool(first.unwrapped):
                return EnvPoolEnvs(self.name, first, lambda _: self.make(num_envs), limit, self.frame_stack)
            return GymVectorEnvs(self.name, first, limit, self.frame_stack, 1)
        if isinstance(first, gym.Env) and _is_a_batch(first):
            raise UsageError(
                f"{self.name} steps {first.unwrapped.num_envs} envs at once, but is a gymnasium.Env. "  # type: ignore[attr-defined]
                "Make it a gymnasium.vector.VectorEnv, or wrap it in one."
            )
        if isinstance(first, gym.Env) and has_tuple_of_agents(first):
            self._refuse("an env with a Tuple of agents", "stepping")
            teams = [TupleAgents(env, self.name) for env in sizes.make_copies(first, self.make, num_envs)]
            return PettingZooEnvs(self.name, teams, self.max_episode_steps, self.frame_stack, self.action_repeat)
        if isinstance(first, gym.Env):
            return self._gymnasium(first, num_envs, seed)
        if "EnvBase" in kinds:  # Before PettingZoo: TorchRL has a ParallelEnv too.
            return self._torchrl(first, num_envs)
        if "ParallelEnv" in kinds or hasattr(first, "possible_agents"):
            self._refuse("a PettingZoo env", "stepping")
            envs = sizes.make_copies(first, self.make, num_envs)
            return PettingZooEnvs(self.name, envs, self.max_episode_steps, self.frame_stack, self.action_repeat)
        raise UsageError(
            f"{self.name} gave a {type(first).__name__}, which is not a Gymnasium env or vector env, a PettingZoo "
            "parallel env or a TorchRL env. Subclass gymnasium.Env."
        )

    def _refuse(self, kind: str, *fields: str) -> None:
        for name in fields:
            if getattr(self, name) != getattr(EnvRecipe, name):
                raise UsageError(
                    f"{name} cannot be applied to {kind}, which {self.name} is. Leave it out, and set it up in the env."
                )

    def _adapt(self, env: gym.Env) -> gym.Env:
        if self.frame_stack == 1:
            env = gym_wrappers.unstack(env)[0]
        if env.has_wrapper_attr("action_masks"):
            env = gym_wrappers.MaskInInfo(env)
        if self.action_repeat > 1:
            env = gym_wrappers.ActionRepeat(env, self.action_repeat, totalled_keys(self.info_keys))
        return env

    def _gymnasium(self, first: gym.Env, num_envs: int, seed: int) -> Envs:
        frame_stack = self.frame_stack if self.frame_stack > 1 else gym_wrappers.unstack(first)[1]
        shared = (step_limit(first), frame_stack, self.action_repeat)
        if self.stepping != "subprocess":
            envs = [self._adapt(env) for env in sizes.make_copies(first, self.make, num_envs)]
            return GymEnvs(
                self.name, envs, *shared, threads=usable_cores(num_envs) if self.stepping == "threads" else 1
            )
        with closing(self._adapt(first)) as sample:
            findings = prepare(sample)
        vector = EnvProcesses(self.name, lambda: self._adapt(self.make()), sample, num_envs, seed)
        return GymVectorEnvs(self.name, vector, *shared, findings)

    def _envpool(self, num_envs: int, seed: int) -> Envs:
        envpool = import_extra("envpool", "envpool")
        if self.wrappers or self.action_repeat > 1 or self.env not in envpool.list_all_envs():
            raise UsageError(
                f"stepping='envpool' needs one of envpool's own ids, with no wrappers or action_repeat, not "
                f"{self.name}. Use stepping='subprocess'."
            )
        limit = {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
        settings = {"num_threads": usable_cores(num_envs), **limit, **self.kwargs}

        def make(seed: int) -> VectorEnv:
            # envpool seeds env i with seed + i, which must stay a 32-bit number.
            return envpool.make_gymnasium(self.env, num_envs=num_envs, seed=seed % 2**30, **settings)

        pool: Any = make(seed)
        return EnvPoolEnvs(self.name, pool, make, pool.config["max_episode_steps"], self.frame_stack)

    def _torchrl(self, first: "EnvBase", num_envs: int) -> Envs:
        from torchrl.envs import SerialEnv

        from lightning_rl.envs.torchrl_envs import TorchRLEnvs
        from lightning_rl.envs.torchrl_transforms import normalizes_observations, warn_of_transforms

        self._refuse("a TorchRL env", "stepping", "action_repeat")
        normalizes = normalizes_observations(first)
        if num_envs == 1:  # As when the env is first looked at.
            warn_of_transforms(first, self.make, self.name)
        members = [] if first.batch_size else sizes.make_copies(first, self.make, num_envs)
        batch = SerialEnv(num_envs, [functools.partial(_itself, env) for env in members]) if members else first
        envs = TorchRLEnvs(self.name, batch, self.max_episode_steps, self.frame_stack, members)
        envs.normalizes_observations = normalizes
        return envs


def usable_cores(at_most: int) -> int:
    """Return how many cores this process may use, up to `at_most`."""
    return min(at_most, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _itself(env: object) -> object:
    return env


def _is_a_batch(env: gym.Env) -> bool:
    """Whether an env has a vector env's attributes, as those of GPU simulators do."""
    return getattr(env.unwrapped, "num_envs", 1) != 1 and hasattr(env.unwrapped, "single_observation_space")


def _kinds(env: object) -> set[str]:
    """Return the names of an env's classes, which tell its family without importing any."""
    return {cls.__name__ for cls in type(env).__mro__}


def _with_step_limit(env: object, steps: int) -> object:
    """Set a Gymnasium env's step limit. `Envs` cuts the episodes of others, so theirs only has to be long enough."""
    if isinstance(env, gym.Env):
        return env if isinstance(env, VectorEnv) else limit_steps(env, steps)
    if "EnvBase" in _kinds(env):
        from lightning_rl.envs.torchrl_envs import lift_step_limit

        lift_step_limit(env, steps)
    else:
        lift_max_cycles(env, steps)
    return env


def _check_new(env: object) -> None:
    """Refuse a factory that hands out one env twice. Evaluation would reset it in the middle of a training episode."""
    if hasattr(env, "step"):
        inner = getattr(env, "unwrapped", env) if hasattr(type(env), "unwrapped") else env
        if id(inner) in _MADE:
            raise UsageError("The env factory returned the same env twice. It must make a new one at each call.")
        _MADE[id(inner)] = inner


def _import_simulator(env_id: str) -> None:
    if "gymnasium.envs.mujoco" in str(gym.spec(env_id).entry_point):
        import_extra("mujoco", "mujoco")


def _required_arguments(factory: Any) -> list[str]:
    if isinstance(factory, functools.partial):
        return [name for name in _required_arguments(factory.func)[len(factory.args) :] if name not in factory.keywords]
    try:  # A TorchRL env's class has the signature of its metaclass.
        parameters = inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters
    except ValueError:
        return []
    return [name for name, each in parameters.items() if each.default is each.empty and name != "self"]
