"""Experience from envs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

from lightning_rl.data import checksums
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.collector import InstanceCollector, check_one_instance
from lightning_rl.data.demonstrations import Demonstrations
from lightning_rl.data.env_control import EnvControl, find_goal_infos, open_goals
from lightning_rl.data.learner import Learner, Limits, Player, Run, blaming_divergence
from lightning_rl.data.opponents import OpponentPool, Rivalry
from lightning_rl.data.rollout_makers import rollout_makers
from lightning_rl.data.streams import RolloutStream, Stream
from lightning_rl.data.training_envs import EnvOpener, open_collector, shape_rewards
from lightning_rl.data.trajectory_module import Source
from lightning_rl.distributed import World
from lightning_rl.envs.access import Access
from lightning_rl.envs.batch import Probe
from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.goals import GoalInfos, Goals
from lightning_rl.envs.lookup import find_function, is_ready
from lightning_rl.envs.making import Stepping
from lightning_rl.errors import RefusedWrapperError, UsageError, check_count, check_number, optional
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

DEFAULT_FRAMES_PER_EPOCH = 10_000
DEFAULT_OPPONENT_INTERVAL = 10_000


class RolloutDataModule(ExperienceDataModule):
    """Streams experience from envs, and evaluates on separate ones.

    Args:
        env: A Gymnasium id, an import path, a class or a factory. It gives a Gymnasium env or vector env, a PettingZoo
            env or a TorchRL env. A ready env is used as the only one, for training and evaluation alike.
        num_envs: Envs per device. By default a vector env's own number, or the number that suits the algorithm. It is
            at most 500,000, or 4,096 with `stepping="subprocess"`.
        total_frames: The run ends at the first rollout boundary at or past this, counted over all devices.
        seed: Decides the weights, envs and sampling. By default it is drawn from torch's global generator.
        env_kwargs: Keyword arguments for the env.
        wrappers: Applied in order. Each is a class or function, an import path, the name of one of Gymnasium's, or
            `{name: arguments}`. On a vector env, a name stands for the version in `gymnasium.wrappers.vector`.
        max_episode_steps: Replaces the env's step limit. Reaching it is a truncation, so values still bootstrap. It can
            lengthen episodes under Gymnasium's `TimeLimit`, PettingZoo's `max_cycles`, VMAS's `max_steps` and TorchRL's
            `StepCounter`. Raise any other limit through `env_kwargs`.
        action_repeat: Hold each action for this many steps, or until a mask forbids it. Their rewards are summed, and
            they count as one frame.
        frame_stack: Show the networks this many of the latest observations, oldest first, and at most 100,000. An
            outermost `FrameStackObservation` is turned into this.
        reward_scale: Training sees `reward_fn(reward) * reward_scale + reward_shift`. Logged returns stay raw.
        reward_shift: What is added to each reward in training, after `reward_scale`.
        reward_fn: A function from one reward to another, or its import path.
        stepping: "sync" in this process; "cores" to deal the envs out among one process per core; "subprocess" for one
            process per env; "threads" for simulators that release the GIL; "envpool" for that package's own build.
        num_workers: If not 0, this many actor processes share the envs and collect while the learner trains. Only for
            algorithms with a replay, unless `collector` is one that waits for each update.
        refresh_interval: The rollouts between two refreshes of the actor processes' weights.
        frames_per_epoch: Frames between evaluations and checkpoints. By default a twentieth of the run.
        eval_episodes: Episodes per evaluation. With 0 there is none.
        eval_env_kwargs: Keyword arguments for the evaluation envs, on top of `env_kwargs`.
        eval_max_episode_steps: The evaluation envs' step limit. By default as in training. With no known limit,
            episodes are cut after 10,000 steps, with a warning.
        info_keys: Entries of `info` to log: "key" as it is at an episode's last step, or "key:sum" or "key:mean" over
            the episode, as `key_sum` and `key_mean`. A step without the entry counts as 0 in a sum, and not in a mean.
            Dots lead into nested dicts. "is_success" is logged unasked, and an episode that ends without it has failed.
        collector: A collector's class, a function that makes one, or its import path. It is called as TorchRL's
            `Collector` is. With `num_workers` above 1 it gets a list of that many env makers.
        demonstrations: Logged episodes of this env, as any source of a `TrajectoryDataModule`, for a replay algorithm.
        demonstration_share: The share of each batch that is drawn from them.
        demonstration_options: That DataModule's arguments for reading them, such as `columns` or `top_fraction`.
        best_metric: The evaluation's metric that picks best.ckpt, such as "eval/is_success". By default the return.
        best_mode: Whether its "max" or its "min" is best.
        drop_observations: The parts of a Dict or Tuple observation to leave out, such as "mission" or "camera.depth".
            The policy still takes whole observations.
        teams: Each team's agents, by name or by a pattern such as "red_*". Teams share no weights and no rewards. Each
            agent must be in exactly one, and a TorchRL env's group within one.
        fixed_agents: Who plays the agents that do not learn, by agent, team or pattern: a function from an observation
            to an action, its import path, a checkpoint, a policy, or "random". Where entries overlap, the one that
            covers fewer agents wins.
        eval_fixed_agents: The same, for evaluation alone. If it names all agents, the policy takes each side in turn.
        opponent_pool: How many earlier versions of the policy are kept as opponents. The first is taken at the start,
            and a new one replaces the oldest.
        opponent_share: The share of training episodes in which one side plays against such a version.
        opponent_interval: The frames between two versions. By default they are spread over the whole run.
        privileged: The parts of a Dict or Tuple observation that only critics and teachers see, such as a simulator's
            hidden state. Batches hold them under "state".
        cost: A key under which each step's `info` has a number. Batches hold it as `("next", "cost")`, and an
            algorithm's `cost_limit` bounds its mean. A flag counts as 0 or 1, an array as its mean, and a frame of
            repeated actions as the mean of its steps. Dots lead into nested dicts.
    """

    fixed_arguments: tuple[str, ...] = (
        "action_repeat",
        "frame_stack",
        "reward_scale",
        "reward_shift",
        "reward_fn",
        "opponent_pool",
    )
    noted_arguments: tuple[str, ...] = ("env", "env_kwargs", "wrappers", "max_episode_steps", "fixed_agents")

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int | None = None,
        total_frames: int | None = None,
        seed: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[str | dict[str, Any] | Callable[..., Any]] = (),
        max_episode_steps: int | None = None,
        action_repeat: int = 1,
        frame_stack: int = 1,
        reward_scale: float = 1.0,
        reward_shift: float = 0.0,
        reward_fn: str | Callable[[float], float] | None = None,
        stepping: Stepping = "sync",
        num_workers: int = 0,
        refresh_interval: int = 1,
        frames_per_epoch: int | None = None,
        eval_episodes: int = 10,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_max_episode_steps: int | None = None,
        info_keys: Sequence[str] = (),
        collector: str | Callable[..., Any] | None = None,
        demonstrations: Source | None = None,
        demonstration_share: float = 0.5,
        demonstration_options: dict[str, Any] | None = None,
        best_metric: str | None = None,
        best_mode: Literal["max", "min"] = "max",
        drop_observations: Sequence[str] = (),
        teams: dict[str, list[str] | str] | None = None,
        fixed_agents: dict[str, str | Callable[..., Any]] | None = None,
        eval_fixed_agents: dict[str, str | Callable[..., Any]] | None = None,
        opponent_pool: int = 0,
        opponent_share: float = 0.5,
        opponent_interval: int | None = None,
        privileged: Sequence[str] = (),
        cost: str | None = None,
    ) -> None:
        self.maker, eval_maker = rollout_makers(
            env=env,
            env_kwargs=env_kwargs,
            wrappers=wrappers,
            max_episode_steps=max_episode_steps,
            action_repeat=action_repeat,
            frame_stack=frame_stack,
            stepping=stepping,
            eval_env_kwargs=eval_env_kwargs,
            eval_max_episode_steps=eval_max_episode_steps,
            info_keys=info_keys,
            drop_observations=drop_observations,
            teams=teams,
            fixed_agents=fixed_agents,
            eval_fixed_agents=eval_fixed_agents,
            opponent_pool=opponent_pool,
            opponent_share=opponent_share,
            privileged=privileged,
            cost=cost,
        )
        evaluates = check_count("eval_episodes", eval_episodes, low=0) > 0
        super().__init__(
            seed,
            eval_maker if evaluates else None,
            eval_episodes or 1,
            self.maker.info_keys,
            best_metric,
            best_mode,
            only_env=is_ready(env),
        )
        self.opponent_interval = optional(check_count, "opponent_interval", opponent_interval)
        if not opponent_pool:
            self.warn_unused(("opponent_share", "opponent_interval"), "without an opponent_pool")
        self.training_envs = EnvControl(self._reach_training)
        self._goal_infos: GoalInfos | None = None
        self.num_envs = optional(check_count, "num_envs", num_envs)
        self.total_frames = optional(check_count, "total_frames", total_frames)
        self.frames_per_epoch = optional(check_count, "frames_per_epoch", frames_per_epoch)
        self.num_workers = check_count("num_workers", num_workers, low=0)
        self.refresh_interval = check_count("refresh_interval", refresh_interval)
        self.collector = find_function(collector, "collector") if collector else None
        shaping = (
            find_function(reward_fn, "reward_fn") if reward_fn else None,
            check_number("reward_scale", reward_scale),
            check_number("reward_shift", reward_shift),
        )
        self.reward_fn = None if shaping == (None, 1, 0) else functools.partial(shape_rewards, *shaping)
        self.demonstrations = None
        if demonstrations is None:
            self.warn_unused(("demonstration_share", "demonstration_options"), "without demonstrations")
        elif cost:
            raise UsageError("A log holds no costs, so cost and demonstrations cannot be used together. Leave one out.")
        else:
            self.demonstrations = Demonstrations(demonstrations, demonstration_share, demonstration_options)
            self.has_log = True

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self.demonstrations is not None:  # A checkpoint names the log, and must not hold it.
            description["init_args"]["demonstrations"] = self.demonstrations.log.describe()["init_args"]["source"]
        return description

    def adopt(self, spaces: Spaces, identity: Mapping[str, Any] | None = None) -> None:
        if self.demonstrations is not None and identity is not None:
            self.demonstrations.adopt(identity.get("demonstrations"))

    def prepare_data(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations.log.prepare_data()

    @functools.cached_property
    def _probed(self) -> Probe:
        """What one look at the env shows."""
        with isolated():
            envs = self.maker.open(1, seed=0)
        envs.close()
        return Probe.of(envs)

    @functools.cached_property
    def spaces(self) -> Spaces:
        return self._probed.spaces

    @property
    def step_limit(self) -> int | None:
        """The steps after which the env cuts an episode, where that is known."""
        return self._probed.step_limit

    def join(self, world: World) -> None:
        super().join(world)
        self._check_instance(world)
        self.maker = replace(self.maker, device=world.device)

    def _check_instance(self, world: World) -> None:
        if self.maker.is_instance:
            check_one_instance(self.maker.name, world, self.arguments)

    def __getstate__(self) -> State:
        if is_ready(self.maker.env):
            raise UsageError(
                f"There is only one {self.maker.name}, which cannot be copied to another process. Use devices=1."
            )
        return vars(self)

    @property
    def monitor(self) -> tuple[str, str]:
        if self.best_metric or not self.maker.roles.teams:
            return super().monitor
        return f"eval/{self._probed.best_metric}", self.best_mode

    def evaluate(
        self, learner: Player, settings: Sequence[Mapping[str, float]] = ({},), others: Sequence[int] = ()
    ) -> list[list[Episode]]:
        collector = self.stream.collector if isinstance(self.stream, RolloutStream) and not self.stream.closed else None
        if not isinstance(collector, InstanceCollector):
            return super().evaluate(learner, settings, others)
        with blaming_divergence(learner), collector.lent() as free:
            return super().evaluate(learner, settings, others) if free else [[] for _ in settings]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        try:
            _ = self._probed
        except RefusedWrapperError as refusal:  # With no evaluation env, it shows only here.
            self._refusal = refusal
            self.keep_refused_wrappers()

    def keep_refused_wrappers(self) -> None:
        super().keep_refused_wrappers()
        self.maker = replace(self.maker, already_trained=True)

    def identity(self) -> dict[str, Any]:
        """Know `reward_fn` by its code, which stays the same whether a script or an import path gives it."""
        identity, function = super().identity(), self.reward_fn and self.reward_fn.args[0]
        code = {f"reward_fn {checksums.VERSION}": checksums.code(function)} if function else {}
        if self.demonstrations is not None:
            identity["demonstrations"] = self.demonstrations.log.trajectories.fingerprint()
        if is_ready(self.maker.env):  # Its numbers change as it runs.
            del identity[f"the checksum of env {checksums.VERSION}"]
        return identity | {"reward_fn": function is not None} | code

    def _make_run(self, learner: Learner, limits: Limits) -> Run:
        total = self.total_frames
        epoch_length = self.frames_per_epoch
        if total is None and limits.max_steps is None:
            if limits.max_epochs is None:
                raise UsageError("The run has no end. Give total_frames, or the Trainer's max_steps or max_epochs.")
            epoch_length = epoch_length or DEFAULT_FRAMES_PER_EPOCH
            total = limits.max_epochs * epoch_length
        own = self._probed.own_batch * max(1, self.num_workers) or self.num_workers or learner.default_num_envs
        lengths = (total, epoch_length, limits.max_steps, self.step_limit)
        return Run(self.run_seed, self.world, self.num_envs or own, *lengths)

    def planned_run(self, learner: Learner, limits: Limits) -> Run | None:
        run = self._make_run(learner, limits)
        rollouts_may_grow = self._probed.is_instance and not learner.accepts_stale_rollouts
        return None if run.total is None or rollouts_may_grow else run

    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        run = self._make_run(learner, limits)
        logged = None
        if self.demonstrations is not None:
            logged = self.demonstrations.for_env(self.spaces, self.maker.name, self.reward_fn)
        attributes = dict(self.training_envs.values)
        self._goal_infos = find_goal_infos(self.maker, self.spaces, attributes) if learner.needs_goals else None
        pool = self._make_pool(learner, run)
        opener = EnvOpener(
            self.maker,
            run.num_envs,
            attributes,
            self.reward_fn,
            frames_per_step=run.num_envs * run.world.size,
            goal_infos=self._goal_infos,
            opponents=() if pool is None else pool.versions,
        )
        collector = open_collector(
            opener, self._probed, learner, run, self.collector, self.num_workers, self.refresh_interval
        )
        has_sides = self.maker.roles.teams or self.maker.roles.eval_fixed_agents
        rivalry = None if has_sides or run.world.rank else Rivalry(self.spaces, self.maker.name)
        self.stream = RolloutStream(learner, run, collector, pool, rivalry)  # So that `close` finds it.
        if self.training_envs.values:
            self.training_envs.check_count(collector.access().count)
        if logged is not None:
            learner.learn_from_log(logged)
        return self.stream

    def _make_pool(self, learner: Learner, run: Run) -> OpponentPool | None:
        size = self.maker.roles.opponent_pool
        if not size:
            return None
        interval = self.opponent_interval or math.ceil((run.total or size * DEFAULT_OPPONENT_INTERVAL) / size)
        return OpponentPool(learner.actors, size, interval)

    def goals(self) -> Goals:
        access = self._reach_training(needed=True)
        assert access is not None
        attributes = self.training_envs.values
        return open_goals(self.maker, self.spaces, access, attributes, self._cleanup, self.reward_fn, self._goal_infos)

    def _reach_training(self, needed: bool) -> Access | None:
        if self.maker.is_instance:
            return self.maker.open(1, self.run_seed).attributes
        stream = self.stream if isinstance(self.stream, RolloutStream) else None
        if stream is not None and (needed or not stream.closed):
            return stream.collector.access()
        if needed:
            raise UsageError("There are no training envs until a run has started. Reach them from a callback.")
        return None

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each training env, and return the results. A resumed run does not repeat the call."""
        return self.training_envs.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each training env. Before a run, envs are made for the purpose."""
        if self.stream is not None or self.maker.is_instance:
            return self.training_envs.get_attr(name)
        opener = EnvOpener(self.maker, self.num_envs or self._probed.own_batch or 1, self.training_envs.values)
        with isolated(), closing(opener(0, self.run_seed)) as envs:
            return envs.attributes.get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of each training env, also in a resumed run. A list or a tuple has one value for each."""
        self.training_envs.set_attr(name, values)

    def env_controls(self) -> dict[str, EnvControl]:
        return super().env_controls() | {"training": self.training_envs}
