"""How to make a batch of envs."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from lightning_rl.envs import sizes
from lightning_rl.envs import wrappers as gym_wrappers
from lightning_rl.envs.base import Envs
from lightning_rl.envs.batches import BatchMaker, kinds_of
from lightning_rl.envs.early_limits import EarlyLimit
from lightning_rl.envs.lineup import Lineup
from lightning_rl.envs.lookup import EnvLike, WrapperLike, env_name, find_env, find_wrapper, is_ready
from lightning_rl.envs.old_api import explain_old_api
from lightning_rl.envs.reward_wrappers import IS_GIVEN
from lightning_rl.envs.step_limits import lift_max_cycles, limit_steps
from lightning_rl.envs.subprocesses import safe_to_fork
from lightning_rl.errors import (
    ActorDiedError,
    MissingExtraError,
    RefusedWrapperError,
    UsageError,
    check_choice,
    check_count,
    import_extra,
)
from lightning_rl.policy.wrappers import describe_wrappers
from lightning_rl.seeding import isolated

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
        _borrowed: A ready env's one batch, once it is open. `replace` hands the list on, so all copies share it.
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
    drop_observations: Sequence[str] = ()
    lineup: Lineup = field(default_factory=Lineup)
    _borrowed: list[Envs] = field(default_factory=list, compare=False, repr=False)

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
        dropped = self.drop_observations
        object.__setattr__(
            self, "drop_observations", tuple(map(str, dropped if isinstance(dropped, list | tuple) else [dropped]))
        )

    @property
    def name(self) -> str:
        """The env's name in messages."""
        return env_name(self.env)

    @property
    def is_instance(self) -> bool:
        """Whether the env is a ready one, of which no other may be made."""
        return is_ready(self.env) or (self.stepping != "envpool" and is_ready(find_env(self.env)))

    def make(self, num_envs: int = 1) -> Any:
        """Make the env as the user described it: with its arguments, step limit and wrappers."""
        found, kwargs = find_env(self.env), dict(self.kwargs)
        offered = {"num_envs": num_envs, "device": self.device}
        env: object
        try:
            if isinstance(found, str):
                _import_simulator(found)
                env = _make_registered(found, kwargs)
            elif is_ready(env := found):
                if kwargs:
                    raise UsageError(
                        f"{self.name} is a ready env, which takes no {', '.join(kwargs)}. Give that where it is made."
                    )
            else:
                env = found(**{name: offered[name] for name in offered if self.needs(name)}, **kwargs)
                _check_new(env)
            if self.max_episode_steps:
                env = _with_step_limit(env, self.max_episode_steps)
            for wrapper in self.wrappers:
                _mark_layers(env, given=False)
                env = gym_wrappers.apply_wrapper(find_wrapper(wrapper), env, self.name)
                _mark_layers(env, given=True)
        except gym.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"{self.name} cannot be made: {error}") from None
        except (TypeError, gym.error.Error, ImportError) as error:
            explain_old_api(error, self.name)
            if isinstance(error, UsageError) or (isinstance(error, TypeError) and "argument" not in str(error)):
                raise
            raise UsageError(f"{self.name} cannot be made: {str(error).splitlines()[0]}") from error
        return env

    def needs(self, name: str) -> bool:
        """Whether the env's factory has a required argument of this name, which `kwargs` leaves open."""
        found = find_env(self.env)
        is_factory = not (isinstance(found, str) or is_ready(found))
        return is_factory and name not in self.kwargs and name in _required_arguments(found)

    def open(self, num_envs: int, seed: int, set_up: Callable[[Envs], None] | None = None) -> Envs:
        """Make a batch of envs and start their episodes. A vector env keeps its own number of envs.

        A ready env gives the same batch each time, and is left where it is: whoever plays in it starts it.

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
                return self._open(num_envs, seed, set_up)
        except (TypeError, ActorDiedError) as error:
            explain_old_api(error, self.name)
            raise

    def _open(self, num_envs: int, seed: int, set_up: Callable[[Envs], None] | None) -> Envs:
        maker = BatchMaker(self, num_envs, seed)
        with isolated(seed):
            envs = self._borrowed[0] if self._borrowed else maker.make()
        try:
            if not self._borrowed:
                maker.dropped.check_all_met(self.name)
                self._check_agents(envs)
                envs.info_keys = self.info_keys
                envs.spaces = replace(envs.spaces, wrappers=describe_wrappers(self.wrappers))
                envs.early_limit = (
                    EarlyLimit(self.max_episode_steps // self.action_repeat) if self.max_episode_steps else None
                )
                self._borrowed.extend([envs] * envs.borrowed)
            self._check_wrappers(envs)
            if set_up is not None:
                set_up(envs)
            if not envs.borrowed:
                envs.start(seed)
        except BaseException:
            envs.close()
            raise
        return envs

    def _check_agents(self, envs: Envs) -> None:
        for name in ("teams", "fixed_agents", "eval_fixed_agents", "opponent_pool"):
            if getattr(self.lineup, name) and not envs.spaces.multi_agent:
                raise UsageError(f"{name} is for envs with many agents, and {self.name} has one. Leave it out.")

    def _check_wrappers(self, envs: Envs) -> None:
        for fault in envs.faults:
            if not self.already_trained:
                raise RefusedWrapperError(fault)
            warnings.warn(fault, stacklevel=1)


def _with_step_limit(env: object, steps: int) -> object:
    """Set a Gymnasium env's step limit. `Envs` cuts the episodes of others, so theirs only has to be long enough."""
    if isinstance(env, gym.Env):
        return env if isinstance(env, VectorEnv) else limit_steps(env, steps)
    if "EnvBase" in kinds_of(env):
        from lightning_rl.envs.torchrl_envs import lift_step_limit

        lift_step_limit(env, steps)
    else:
        lift_max_cycles(env, steps)
    return env


def _mark_layers(env: Any, given: bool) -> None:
    """Note on each wrapper or transform that has no such note yet whether it was given in `wrappers`."""
    layers: Sequence[object] = ()
    if isinstance(env, gym.Wrapper | VectorWrapper):
        layers = gym_wrappers.layers(env)[:-1]  # type: ignore[type-var]
    elif "EnvBase" in kinds_of(env):
        from lightning_rl.envs.torchrl_transforms import transforms_of

        layers = transforms_of(env)
    for layer in layers:
        vars(layer).setdefault(IS_GIVEN, given)


def _check_new(env: object) -> None:
    """Refuse a factory that hands out one env twice. Evaluation would reset it in the middle of a training episode."""
    if hasattr(env, "step"):
        inner = getattr(env, "unwrapped", env) if hasattr(type(env), "unwrapped") else env
        if id(inner) in _MADE:
            raise UsageError(
                "The env factory returned the same env twice. "
                "It must make a new one at each call. If there is only one, pass the env itself."
            )
        _MADE[id(inner)] = inner


def _make_registered(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env:
    try:
        return gym.make(env_id, **{"disable_env_checker": True, **kwargs})
    except TypeError as error:  # Gymnasium raises it again with all the arguments in its message, secrets too.
        raise error.__context__ or error from None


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
