"""Experience from envs."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDict

from lightning_rl.data import checksums
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.collector import TightCollector
from lightning_rl.data.demonstrations import Demonstrations
from lightning_rl.data.learner import Learner, Run, blaming_divergence
from lightning_rl.data.plan import Plan, plan_run
from lightning_rl.data.stream import Limits, Stream
from lightning_rl.data.trajectory_module import Source
from lightning_rl.distributed import World
from lightning_rl.envs.arrays import Array
from lightning_rl.envs.base import Envs, Episode
from lightning_rl.envs.lookup import find_function
from lightning_rl.envs.probe import Probe
from lightning_rl.envs.recipe import EnvRecipe, Stepping
from lightning_rl.envs.sizes import check_num_envs
from lightning_rl.errors import UsageError, check_count, check_number, optional
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import moved

if TYPE_CHECKING:
    from lightning_rl.data.torchrl_collector import TorchRLCollector

DEFAULT_FRAMES_PER_EPOCH = 10_000


class RolloutStream(Stream):
    """Each round collects a rollout with the latest weights and lets the algorithm make batches of it."""

    def __init__(
        self,
        learner: Learner,
        run: Run,
        collector: "TightCollector | TorchRLCollector",
        epoch_length: int | None,
        max_steps: int | None,
    ) -> None:
        super().__init__(learner, run, epoch_length, max_steps)
        self.collector = collector
        self._closed = False

    @property
    def position(self) -> int:
        return self.learner.frames

    def _gather(self) -> TensorDict:
        self.learner.before_rollout()
        with blaming_divergence(self.learner):
            rollout = self.collector.collect()
        mask = rollout.get("mask", None)
        frames = rollout.numel() * self.run.world.size if mask is None else self.run.world.total(int(mask.sum()))
        self.learner.frames += frames
        if (device := self.learner.rollout_device) is not None:
            rollout = moved(rollout, device)
        with self.learner.precision():
            return self.learner.prepare(rollout)

    def take_episodes(self) -> list[Episode]:
        return self.collector.take_episodes()

    def running_episodes(self) -> list[Episode]:
        return self.collector.running_episodes()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.collector.shutdown()

    def state_dict(self) -> State:
        return {**super().state_dict(), "collector": dict(self.collector.state_dict())}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        restored = self.collector.load_state_dict(state["collector"])
        if self.run.world.total(not restored) and self.run.world.rank == 0:
            warnings.warn(
                "The episodes in progress cannot be played again from their seeds and actions, so new ones start. "
                "The run goes on, but not exactly as one that never stopped.",
                stacklevel=1,
            )


class RolloutDataModule(ExperienceDataModule):
    """Streams experience from envs, and evaluates on separate ones.

    Args:
        env: A Gymnasium id, an import path, a class or a factory. It gives a Gymnasium env or vector env, a PettingZoo
            parallel env or a TorchRL env.
        num_envs: Envs per device. By default a vector env's own number, or the number that suits the algorithm.
        total_frames: The run ends at the first rollout boundary at or past this, counted over all devices.
        seed: Decides the weights, envs and sampling. By default it is drawn from torch's global generator.
        env_kwargs: Keyword arguments for the env.
        wrappers: Applied in order. Each is a class or function, an import path, the name of one of Gymnasium's, or
            `{name: arguments}`.
        max_episode_steps: Replaces the env's step limit.
        action_repeat: Hold each action for this many steps. They count as one frame.
        frame_stack: Show the networks this many of the latest observations.
        reward_scale: Training sees `reward_fn(reward) * reward_scale + reward_shift`. Logged returns stay raw.
        reward_shift: See `reward_scale`.
        reward_fn: A function from one reward to another, or its import path.
        stepping: "sync" in this process; "threads" for simulators that release the GIL, as MuJoCo does; "subprocess"
            for one process per env; "envpool" for that package's own build of the env.
        num_workers: If not 0, this many actor processes share the envs and collect while the learner trains. Only
            for algorithms with a replay, unless `collector` is one that waits for each update.
        refresh_interval: The rollouts between two refreshes of the actor processes' weights.
        frames_per_epoch: Frames between evaluations and checkpoints. By default a twentieth of the run.
        eval_episodes: Episodes per evaluation.
        eval_env_kwargs: Keyword arguments for the evaluation envs, on top of `env_kwargs`.
        eval_max_episode_steps: The evaluation envs' step limit. By default as in training.
        info_keys: Entries of `info` to log, as they are at an episode's last step.
        collector: A collector's class, a function that makes one, or its import path. It is called as TorchRL's
            `Collector` is. With `num_workers` above 1 it gets a list of that many env makers.
        demonstrations: Logged episodes of this env, as any source of a `TrajectoryDataModule`, for a replay algorithm.
        demonstration_share: The share of each batch that is drawn from them.
        demonstration_options: That DataModule's arguments for reading them, such as `columns` or `top_fraction`.
    """

    fixed_arguments: tuple[str, ...] = ("action_repeat", "frame_stack", "reward_scale", "reward_shift", "reward_fn")
    noted_arguments: tuple[str, ...] = ("env", "env_kwargs", "wrappers", "max_episode_steps")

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
    ) -> None:
        for name, kwargs in (("env_kwargs", env_kwargs), ("eval_env_kwargs", eval_env_kwargs)):
            if not isinstance(kwargs, Mapping | None):
                raise UsageError(f"{name} must be a dict of keyword arguments, not {kwargs!r}.")
        self.recipe = EnvRecipe(
            env, env_kwargs or {}, wrappers, max_episode_steps, action_repeat, frame_stack, stepping
        )
        eval_recipe = replace(
            self.recipe,
            kwargs={**self.recipe.kwargs, **(eval_env_kwargs or {})},
            max_episode_steps=optional(check_count, "eval_max_episode_steps", eval_max_episode_steps)
            or max_episode_steps,
        )
        super().__init__(seed, eval_recipe, eval_episodes, info_keys)
        self.num_envs = optional(check_count, "num_envs", num_envs)
        self.total_frames = optional(check_count, "total_frames", total_frames)
        self.frames_per_epoch = optional(check_count, "frames_per_epoch", frames_per_epoch)
        self.num_workers = check_count("num_workers", num_workers, low=0)
        self.refresh_interval = check_count("refresh_interval", refresh_interval)
        self.collector = find_function(collector, "collector") if collector else None
        shaping = (
            reward_fn and find_function(reward_fn, "reward_fn"),
            check_number("reward_scale", reward_scale),
            check_number("reward_shift", reward_shift),
        )
        self.reward_fn = None if shaping == (None, 1, 0) else functools.partial(_shape_rewards, *shaping)
        self.demonstrations = None
        if demonstrations is None:
            self.warn_unused(("demonstration_share", "demonstration_options"), "without demonstrations")
        else:
            self.demonstrations = Demonstrations(demonstrations, demonstration_share, demonstration_options)

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self.demonstrations is not None:  # A checkpoint names the log, and must not hold it.
            description["init_args"]["demonstrations"] = self.demonstrations.log.describe()["init_args"]["source"]
        return description

    def prepare_data(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations.log.prepare_data()

    def check_serves(self, learner: Learner) -> None:
        super().check_serves(learner)
        if self.demonstrations is not None and not learner.off_policy:
            raise UsageError(
                f"{type(learner).__name__} has no replay to mix demonstrations into. Use SAC, TD3, DQN or IQL, or "
                "train BC on them and give its checkpoint as initial_weights."
            )

    @functools.cached_property
    def _probed(self) -> Probe:
        """What one look at the env shows."""
        with isolated():
            envs = self.recipe.open(1, seed=0)
        envs.close()
        return Probe.of(envs)

    @functools.cached_property
    def spaces(self) -> Spaces:
        return self._probed.spaces

    def join(self, world: World) -> None:
        super().join(world)
        self.recipe = replace(self.recipe, device=world.device)

    def keep_refused_wrappers(self) -> None:
        super().keep_refused_wrappers()
        self.recipe = replace(self.recipe, already_trained=True)

    def identity(self) -> dict[str, Any]:
        """Know `reward_fn` by its code, which stays the same whether a script or an import path gives it."""
        identity, function = super().identity(), self.reward_fn and self.reward_fn.args[0]
        code = {f"reward_fn {checksums.VERSION}": checksums.code(function)} if function else {}
        if self.demonstrations is not None:
            identity["demonstrations"] = self.demonstrations.log.trajectories.fingerprint()
        return identity | {"reward_fn": function is not None} | code

    def _size(self, learner: Learner, limits: Limits) -> tuple[Run, int | None]:
        """Return the run, and the frames in an epoch if they are not a share of it."""
        total, epoch_length = self.total_frames, self.frames_per_epoch
        if total is None and limits.max_steps is None:
            if limits.max_epochs is None:
                raise UsageError("The run has no end. Give total_frames, or the Trainer's max_steps or max_epochs.")
            epoch_length = epoch_length or DEFAULT_FRAMES_PER_EPOCH
            total = limits.max_epochs * epoch_length
        own = self._probed.own_batch * max(1, self.num_workers) or self.num_workers or learner.default_num_envs
        return Run(self.run_seed, self.world, self.num_envs or own, total), epoch_length

    def plan(self, learner: Learner, limits: Limits) -> Plan | None:
        run, epoch_length = self._size(learner, limits)
        learner.run = run
        if run.total is None or (batches_of := learner.planned_batches(run)) is None:
            return None
        size = learner.rollout_size()  # An episode has at least one step, which bounds the number of rollouts.
        frames = (size.steps or size.episodes) * run.num_envs * run.world.size
        return plan_run(run.total, epoch_length, frames, batches_of, limits)

    def open_stream(self, learner: Any, limits: Limits) -> Stream:
        run, epoch_length = self._size(learner, limits)
        logged = self.demonstrations and self.demonstrations.for_env(self.spaces, self.recipe.name, self.reward_fn)
        in_numpy = self.collector is None and not self.num_workers and not self._probed.in_tensors
        collector = self._tight_collector(learner, run) if in_numpy else self._torchrl_collector(learner, run)
        self.stream = RolloutStream(learner, run, collector, epoch_length, limits.max_steps)  # So `close` finds it.
        if logged is not None:
            learner.adapt(logged)
        return self.stream

    def _opener(self, num_envs: int, frames_per_step: int) -> Callable[[int], Envs]:
        options: State = {"reward_fn": self.reward_fn, "info_keys": self.info_keys, "frames_per_step": frames_per_step}
        return functools.partial(open_training_envs, self.recipe, num_envs, **options)

    def _tight_collector(self, learner: Learner, run: Run) -> TightCollector:
        envs = self._opener(run.num_envs, run.num_envs * run.world.size)(run.derive("envs"))
        try:
            learner.begin(run)
            size = learner.rollout_size()
            return TightCollector(envs, learner.actors, size, learner.device, learner.precision, send_rollouts=False)
        except BaseException:
            envs.close()
            raise

    def _torchrl_collector(self, learner: Learner, run: Run) -> "TorchRLCollector":
        from lightning_rl.data.torchrl_collector import TorchRLCollector
        from lightning_rl.data.workers import ActorProcesses

        factory, workers = self.collector, self.num_workers
        if workers and factory is None:
            factory = ActorProcesses
            if not learner.off_policy:
                raise UsageError(
                    "num_workers collects with slightly old weights, which this algorithm cannot learn from. Use "
                    "stepping='subprocess' to step envs in parallel, or add "
                    "collector='torchrl.collectors.MultiSyncCollector'."
                )
        if workers:
            if run.num_envs % workers:
                raise UsageError(f"num_envs ({run.num_envs}) must be a multiple of num_workers ({workers}).")
            check_num_envs(run.num_envs, self.spaces)
            check_num_envs(workers, processes=True)
        share = run.num_envs // max(1, workers)
        opener = self._opener(share, run.num_envs * run.world.size)
        return TorchRLCollector(
            factory, opener, self._probed, learner, run, share, workers, self.refresh_interval, self.info_keys
        )


def open_training_envs(
    recipe: EnvRecipe, num_envs: int, seed: int, reward_fn: Any, info_keys: Sequence[str], frames_per_step: int = 0
) -> Envs:
    """Make envs that shape their rewards and report the chosen `info` keys."""
    envs = recipe.open(num_envs, seed)
    if envs.num_envs != num_envs:
        envs.close()
        raise UsageError(f"num_envs is {num_envs}, but {envs.name} is a batch of {envs.num_envs}. Leave num_envs out.")
    envs.reward_fn, envs.info_keys, envs.frames_per_step = reward_fn, info_keys, frames_per_step or num_envs
    return envs


def _shape_rewards(function: Any, scale: float, shift: float, rewards: Array) -> Array:
    if function is not None:
        shaped = np.reshape([function(reward) for reward in rewards.ravel().tolist()], rewards.shape)
        rewards = shaped if isinstance(rewards, np.ndarray) else rewards.new_tensor(shaped)
    return rewards * scale + shift
