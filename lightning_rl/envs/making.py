"""How to make a batch of envs, and which backend suits each kind."""

import functools
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from lightning_rl.envs import sizes
from lightning_rl.envs import wrappers as gym_wrappers
from lightning_rl.envs.access import Values, set_all
from lightning_rl.envs.backends.base import Backend, BackendSettings, SelfPlay
from lightning_rl.envs.backends.gym_list import GymListBackend
from lightning_rl.envs.backends.gym_shares import GymSharesBackend
from lightning_rl.envs.backends.gym_vector import (
    DECLARE_MODE,
    AsVectorEnv,
    EnvPoolBackend,
    GymVectorBackend,
    is_envpool,
)
from lightning_rl.envs.backends.pettingzoo import PettingZooBackend
from lightning_rl.envs.backends.tuple_agents import TupleAgents, has_tuple_of_agents
from lightning_rl.envs.backends.turns import Turns
from lightning_rl.envs.batch import Envs, StepWatcher
from lightning_rl.envs.episodes import totalled_keys
from lightning_rl.envs.gym_spaces import DroppedParts
from lightning_rl.envs.lookup import (
    EnvLike,
    WrapperLike,
    env_name,
    find_env,
    find_wrapper,
    is_ready,
)
from lightning_rl.envs.old_api import explain_old_api, refuse_old_env
from lightning_rl.envs.opponents.matches import MatchBackend
from lightning_rl.envs.processes import deal
from lightning_rl.envs.reward_wrappers import IS_GIVEN, report_raw_reward
from lightning_rl.envs.roles import AgentRoles
from lightning_rl.envs.stages import RewardFunction
from lightning_rl.envs.wrappers import lift_max_cycles, limit_steps, step_limit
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

if TYPE_CHECKING:
    from torchrl.envs import EnvBase


Stepping = Literal["sync", "cores", "threads", "subprocess", "envpool"]

# Before more envs than this are made, one is opened to see what its observations take.
MANY_ENVS = 1024

_MADE: WeakValueDictionary[int, object] = WeakValueDictionary()


@dataclass(frozen=True)
class EnvMaker:
    """An env and all that is done to it. `RolloutDataModule` explains the fields.

    Attributes:
        already_trained: Whether the env is for a policy that was trained in it. A wrapper that would be refused for a
            new run is then only warned of, since the policy cannot do without it. The env need not have the
            `privileged` parts either.
        device: What a factory with a required `device` argument is given.
        _shared: A ready env's one backend, once it is open. `replace` hands the list on, so all copies share it.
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
    roles: AgentRoles = field(default_factory=AgentRoles)
    privileged: Sequence[str] = ()
    cost: str = ""
    _shared: list[Backend] = field(default_factory=list, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("stepping", self.stepping, get_args(Stepping))
        for name in ("max_episode_steps", "action_repeat", "frame_stack"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name)))
        for key in self.kwargs:
            if not isinstance(key, str):  # YAML reads the names `on` and `no` as true and false.
                raise UsageError(f"The env's arguments need names, not {key!r}. In YAML, put the name in quotes.")
        if isinstance(self.wrappers, str) or not isinstance(self.wrappers, Sequence):
            object.__setattr__(self, "wrappers", [self.wrappers])
        for name in ("drop_observations", "privileged"):
            object.__setattr__(self, name, as_part_names(getattr(self, name)))

    @property
    def name(self) -> str:
        """The env's name in messages."""
        return env_name(self.env)

    @property
    def is_instance(self) -> bool:
        """Whether the env is a ready one, of which no other may be made."""
        return is_ready(self.env) or (self.stepping != "envpool" and is_ready(find_env(self.env)))

    def with_cost(self, key: str) -> "EnvMaker":
        """Return a maker whose steps must have this entry of `info` as their cost. With "" they have none."""
        means = [f"{key}:mean"] if key else []
        return replace(self, cost=key, info_keys=tuple(dict.fromkeys([*self.info_keys, *means])))

    def make(self, num_envs: int = 1) -> Any:
        """Make the env as the user described it: with its arguments, step limit and wrappers."""
        found = find_env(self.env)
        kwargs = dict(self.kwargs)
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

    def open(
        self,
        num_envs: int,
        seed: int,
        *,
        attributes: Values | None = None,
        batch_number: int = 0,
        reward_fn: RewardFunction | None = None,
        frames_per_step: int | None = None,
        self_play: SelfPlay | None = None,
        watcher: StepWatcher | None = None,
    ) -> Envs:
        """Make a batch of envs and start their episodes. A vector env keeps its own number of envs.

        A ready env gives the same backend each time, and is left where it is: whoever plays in it starts it. `Envs`
        explains the last arguments.

        Args:
            attributes: What to set on the envs before they start.
            batch_number: How many equal batches come before this one, and take their share of `attributes` first.
        """
        self._check_size(num_envs, seed)
        asked_steps = self.max_episode_steps and self.max_episode_steps // self.action_repeat
        try:
            with ExitStack() as on_failure:
                backend = self._shared[0] if self._shared else self._make_backend(num_envs, seed)
                if not backend.traits.user_owned:
                    on_failure.callback(backend.close)
                self._check_faults(backend.traits.faults)
                spaces = backend.traits.spaces.with_privileged(self.privileged, self.name, not self.already_trained)
                spaces = replace(spaces, cost=self.cost)
                envs = Envs(backend, reward_fn, frames_per_step, asked_steps, self_play, watcher, spaces)
                set_all(envs.attributes, attributes or {}, batch_number)
                if not backend.traits.user_owned:
                    envs.start(seed)
                on_failure.pop_all()
        except (TypeError, ActorDiedError) as error:
            explain_old_api(error, self.name)
            raise
        return envs

    def _check_size(self, num_envs: int, seed: int) -> None:
        processes = self.stepping == "subprocess"
        if num_envs > MANY_ENVS:
            with closing(self.open(1, seed)) as one:
                sizes.check_num_envs(num_envs, one.spaces, processes)
        elif processes:
            sizes.check_num_envs(num_envs, processes=True)

    def _make_backend(self, num_envs: int, seed: int) -> Backend:
        maker = BackendMaker(self, num_envs, seed)
        with isolated(seed):
            backend = maker.make()
        try:
            maker.settings.dropped.check_all_met(self.name)
            self._check_agents(backend.traits.spaces.multi_agent)
        except BaseException:
            if not backend.traits.user_owned:
                backend.close()
            raise
        if backend.traits.user_owned:
            self._shared.append(backend)
        return backend

    def _check_agents(self, multi_agent: bool) -> None:
        for name in ("teams", "fixed_agents", "eval_fixed_agents", "opponent_pool"):
            if getattr(self.roles, name) and not multi_agent:
                raise UsageError(f"{name} is for envs with many agents, and {self.name} has one. Leave it out.")

    def _check_faults(self, faults: Sequence[str]) -> None:
        for fault in faults:
            if not self.already_trained:
                raise RefusedWrapperError(fault)
            warnings.warn(fault, stacklevel=1)


def as_part_names(names: object) -> tuple[str, ...]:
    """Return an argument that names one or several parts of an observation. Those of a Tuple go by number."""
    return tuple(map(str, names if isinstance(names, list | tuple) else [names]))


def _with_step_limit(env: object, steps: int) -> object:
    """Set a Gymnasium env's step limit. `Envs` cuts the episodes of others, so theirs only has to be long enough."""
    if isinstance(env, gym.Env):
        return env if isinstance(env, VectorEnv) else limit_steps(env, steps)
    if "EnvBase" in kinds_of(env):
        from lightning_rl.envs.backends.torchrl import lift_step_limit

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
        from lightning_rl.envs.backends.torchrl_transforms import transforms_of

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
    if "gymnasium.envs.box2d" in str(gym.spec(env_id).entry_point):
        import_extra("Box2D", "box2d")


def _required_arguments(factory: Any) -> list[str]:
    if isinstance(factory, functools.partial):
        return [name for name in _required_arguments(factory.func)[len(factory.args) :] if name not in factory.keywords]
    try:  # A TorchRL env's class has the signature of its metaclass.
        parameters = inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters
    except ValueError:
        return []
    return [name for name, each in parameters.items() if each.default is each.empty and name != "self"]


class BackendMaker:
    """Chooses and makes the backend for one batch of an `EnvMaker`'s envs. Their episodes are not started."""

    def __init__(self, maker: EnvMaker, num_envs: int, seed: int) -> None:
        self.maker = maker
        self.name = maker.name
        self.seed = seed
        self.is_instance = maker.is_instance
        self.num_envs = 1 if self.is_instance else num_envs
        self.settings = BackendSettings(
            name=maker.name,
            frame_stack=maker.frame_stack,
            action_repeat=maker.action_repeat,
            max_episode_steps=maker.max_episode_steps,
            info_keys=maker.info_keys,
            dropped=DroppedParts(maker.drop_observations),
            roles=maker.roles,
            wrappers=(),
            user_owned=self.is_instance,
        )

    def make(self) -> Backend:
        """Return the backend."""
        if self.is_instance:
            self._refuse("a ready env", "stepping")
        if self.maker.stepping == "envpool":
            return self._envpool()
        first = self.maker.make(self.num_envs)
        batched = isinstance(first, VectorEnv) or ("EnvBase" in kinds_of(first) and bool(first.batch_size))
        self.settings = replace(
            self.settings,
            wrappers=describe_wrappers(self.maker.wrappers),
            keeps_its_size=batched and not self.maker.needs("num_envs"),
        )
        return self._backend_for(first)

    def _backend_for(self, first: Any) -> Backend:
        refuse_old_env(first, self.name)
        kinds = kinds_of(first)
        if "AECEnv" in kinds:
            self._refuse("a turn-based env", "stepping", "action_repeat")
            return self._pettingzoo([Turns(env) for env in self._copies(first)])
        if isinstance(first, VectorEnv):
            return self._vector(first)
        if isinstance(first, gym.Env) and _is_a_batch(first):
            if "autoreset_mode" in first.metadata:
                return self._vector(AsVectorEnv(first))
            raise UsageError(
                f"{self.name} steps {first.unwrapped.num_envs} envs at once, so it is taken as a VectorEnv, but does "  # type: ignore[attr-defined]
                f"not say when it resets. {DECLARE_MODE}"
            )
        if isinstance(first, gym.Env) and has_tuple_of_agents(first, may_try=not self.is_instance):
            self._refuse("an env with a Tuple of agents", "stepping")
            return self._pettingzoo([TupleAgents(x, self.name, report_raw_reward(x)) for x in self._copies(first)])
        if isinstance(first, gym.Env):
            return self._gymnasium(first)
        if "EnvBase" in kinds:  # Before PettingZoo: TorchRL has a ParallelEnv too.
            return self._torchrl(first)
        if "ParallelEnv" in kinds or hasattr(first, "possible_agents"):
            self._refuse("a PettingZoo env", "stepping")
            return self._pettingzoo(self._copies(first))
        raise UsageError(
            f"{self.name} gave a {type(first).__name__}, which is not a Gymnasium env or vector env, a PettingZoo "
            "env or a TorchRL env. Subclass gymnasium.Env."
        )

    def _copies(self, first: Any) -> list[Any]:
        return sizes.make_copies(first, self.maker.make, self.num_envs)

    def _refuse(self, kind: str, *fields: str) -> None:
        for name in fields:
            if getattr(self.maker, name) != getattr(type(self.maker), name):
                raise UsageError(
                    f"{name} cannot be applied to {kind}, which {self.name} is. Leave it out, and set it up in the env."
                )

    def _vector(self, env: VectorEnv) -> Backend:
        self._refuse("a vector env", "stepping", "action_repeat", "max_episode_steps")
        limit = getattr(env.spec, "max_episode_steps", None)
        if is_envpool(env.unwrapped):
            again = None if self.is_instance else lambda _: self.maker.make(self.num_envs)
            return EnvPoolBackend(self.settings, env, limit, again)
        return GymVectorBackend(self.settings, env, limit)

    def _pettingzoo(self, envs: list[Any]) -> Backend:
        backend = PettingZooBackend(self.settings, envs)
        if backend.traits.spaces.turn_based or self.maker.roles.has_other_players:
            return MatchBackend(self.settings, backend)
        return backend

    def _adapt(self, env: gym.Env) -> gym.Env:
        maker = self.maker
        if maker.frame_stack == 1:
            env = gym_wrappers.unstack(env)[0]
        if env.has_wrapper_attr("action_masks"):
            env = gym_wrappers.MaskInInfo(env)
        if maker.action_repeat > 1:
            env = gym_wrappers.ActionRepeat(env, maker.action_repeat, self.name, totalled_keys(maker.info_keys))
        return env

    def _gymnasium(self, first: gym.Env) -> Backend:
        maker = self.maker
        frame_stack = maker.frame_stack if maker.frame_stack > 1 else gym_wrappers.unstack(first)[1]
        settings = replace(self.settings, frame_stack=frame_stack)
        limit = step_limit(first)
        cores = usable_cores(self.num_envs)

        def in_a_list(env: gym.Env, count: int) -> Backend:
            envs = [self._adapt(each) for each in sizes.make_copies(env, maker.make, count)]
            return GymListBackend(settings, envs, limit, threads=cores if maker.stepping == "threads" else 1)

        def in_a_worker(count: int) -> Backend:
            return in_a_list(maker.make(), count)

        if maker.stepping == "subprocess":
            with closing(self._adapt(first)) as sample:
                settings.dropped.kept(sample.observation_space, self.name)  # It notes the parts that there are.
            return GymSharesBackend(self.name, deal(self.num_envs, self.num_envs), self.seed, in_a_worker)
        if maker.stepping == "cores" and cores > 1:
            here = functools.partial(in_a_list, first)
            return GymSharesBackend(self.name, deal(self.num_envs, cores), self.seed, in_a_worker, here)
        return in_a_list(first, self.num_envs)

    def _envpool(self) -> Backend:
        envpool = import_extra("envpool", "envpool")
        maker = self.maker
        if maker.wrappers or maker.action_repeat > 1 or maker.env not in envpool.list_all_envs():
            raise UsageError(
                f"stepping='envpool' needs one of envpool's own ids, with no wrappers or action_repeat, not "
                f"{self.name}. Use stepping='subprocess'."
            )
        limit = {"max_episode_steps": maker.max_episode_steps} if maker.max_episode_steps else {}
        options = {"num_threads": usable_cores(self.num_envs), **limit, **maker.kwargs}

        def make(seed: int) -> VectorEnv:
            # envpool seeds env i with seed + i, which must stay a 32-bit number.
            return envpool.make_gymnasium(maker.env, num_envs=self.num_envs, seed=seed % 2**30, **options)

        pool: Any = make(self.seed)
        return EnvPoolBackend(self.settings, pool, pool.config["max_episode_steps"], make)

    def _torchrl(self, first: "EnvBase") -> Backend:
        from lightning_rl.envs.backends.torchrl import TorchRLBackend, in_series

        self._refuse("a TorchRL env", "stepping", "action_repeat")
        maker = self.maker
        if maker.roles.has_other_players:
            raise UsageError(
                f"fixed_agents, eval_fixed_agents and opponent_pool need a PettingZoo env or a Tuple of agents, and "
                f"{self.name} is a TorchRL env. Script those agents in the env, or freeze their group's actor."
            )
        first_look = self.num_envs == 1 and not self.is_instance
        members = [] if first.batch_size else self._copies(first)
        batch = in_series(members) if members else first
        return TorchRLBackend(self.settings, batch, members, maker.make if first_look else None)


def usable_cores(at_most: int) -> int:
    """Return how many cores this process may use, up to `at_most`."""
    return min(at_most, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _is_a_batch(env: gym.Env) -> bool:
    """Whether an env has a vector env's attributes, as those of GPU simulators do."""
    return getattr(env.unwrapped, "num_envs", 1) != 1 and hasattr(env.unwrapped, "single_observation_space")


def kinds_of(env: object) -> set[str]:
    """Return the names of an env's classes, which tell its family without importing any."""
    return {cls.__name__ for cls in type(env).__mro__}
