"""Opening the envs that a run trains in, and the collector that suits them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.data.collector import InstanceCollector, TightCollector
from lightning_rl.data.learner import Learner, Run
from lightning_rl.data.opponents import CompiledTurns
from lightning_rl.envs.access import Values
from lightning_rl.envs.arrays import Array
from lightning_rl.envs.backends.base import SelfPlay, Shortcut
from lightning_rl.envs.batch import Envs, Probe
from lightning_rl.envs.goals import GoalInfos
from lightning_rl.envs.making import EnvMaker
from lightning_rl.envs.sizes import check_num_envs
from lightning_rl.errors import UsageError
from lightning_rl.policy.actors import Actors

if TYPE_CHECKING:
    from lightning_rl.data.torchrl_collector import TorchRLCollector


@dataclass(frozen=True)
class EnvOpener:
    """Opens one process's training envs. It can be sent to another process.

    Attributes:
        attributes: What `set_attr` has been given.
        frames_per_step: The frames that the whole run gains while these envs take a step.
        actors: The policy, for envs in which it meets itself.
        goal_infos: For `hindsight_goals`, the entries of `info` that go into rollouts.
        opponents: The earlier versions of the policy to play against. The list may grow later.
        shortcut: As for `SelfPlay`.
    """

    maker: EnvMaker
    num_envs: int
    attributes: Values
    reward_fn: Callable[[Array], Array] | None = None
    frames_per_step: int = 0
    actors: Actors | None = None
    goal_infos: GoalInfos | None = None
    opponents: Sequence[Actors] = ()
    shortcut: Shortcut | None = None

    def __call__(self, process: int, seed: int) -> Envs:
        self_play = None
        if self.actors is not None:
            self_play = SelfPlay(
                self.actors, explore=True, training=True, versions=self.opponents, shortcut=self.shortcut
            )
        envs = self.maker.open(
            self.num_envs,
            seed,
            attributes=self.attributes,
            batch_number=process,
            reward_fn=self.reward_fn,
            frames_per_step=self.frames_per_step,
            self_play=self_play,
            watcher=self.goal_infos,
        )
        if envs.num_envs != self.num_envs:
            envs.close()
            size = "one ready env" if envs.traits.user_owned and envs.num_envs == 1 else f"a batch of {envs.num_envs}"
            raise UsageError(f"num_envs is {self.num_envs}, but {envs.name} is {size}. Leave num_envs out.")
        if envs.traits.user_owned:
            envs.start(seed)
        return envs


def shape_rewards(function: Callable[[float], float] | None, scale: float, shift: float, rewards: Array) -> Array:
    """Return `function(reward) * scale + shift` for each reward."""
    if function is not None:
        shaped = np.reshape([function(reward) for reward in rewards.ravel().tolist()], rewards.shape)
        rewards = shaped if isinstance(rewards, np.ndarray) else rewards.new_tensor(shaped)
    return rewards * scale + shift


def open_collector(
    opener: EnvOpener,
    probe: Probe,
    learner: Learner,
    run: Run,
    factory: Callable[..., Any] | None,
    workers: int,
    refresh_interval: int,
) -> "TightCollector | TorchRLCollector":
    """Begin the learner's run, and return its collector. The last arguments are those of `RolloutDataModule`."""
    if (factory or workers) and (probe.is_instance or probe.plays_itself):
        need = "there is only one of it" if probe.is_instance else "self-play needs the present weights inside it"
        raise UsageError(
            f"{'num_workers' if workers else 'collector'} cannot be used with {opener.maker.name}, as {need}. "
            "Leave it out."
        )
    if probe.is_instance or not (factory or workers or probe.in_tensors):
        shortcut = functools.partial(CompiledTurns, learner.compiled_parts)
        return _tight_collector(replace(opener, actors=learner.actors, shortcut=shortcut), learner, run)
    from lightning_rl.data.torchrl_collector import ActorProcesses, TorchRLCollector

    if workers and factory is None:
        factory = ActorProcesses
        if not learner.accepts_stale_rollouts:
            raise UsageError(
                "num_workers collects with slightly old weights, which this algorithm cannot learn from. Use "
                "stepping='subprocess' to step envs in parallel, or add "
                "collector='torchrl.collectors.MultiSyncCollector'."
            )
    if workers:
        if run.num_envs % workers:
            raise UsageError(f"num_envs ({run.num_envs}) must be a multiple of num_workers ({workers}).")
        check_num_envs(run.num_envs, probe.spaces)
        check_num_envs(workers, processes=True)
    if opener.goal_infos is not None:
        probe = replace(probe, outcome=(*probe.outcome, *opener.goal_infos.keys))
    share = run.num_envs // max(1, workers)
    return TorchRLCollector(
        factory, replace(opener, num_envs=share), probe, learner, run, share, workers, refresh_interval
    )


def _tight_collector(opener: EnvOpener, learner: Learner, run: Run) -> TightCollector:
    envs = opener(0, run.derive("envs"))
    try:
        learner.begin(run)
        kind: Callable[..., TightCollector] = TightCollector
        if envs.traits.user_owned:
            kind = functools.partial(InstanceCollector, holds_steps=learner.accepts_stale_rollouts)
        size = learner.rollout_size()
        refills = not learner.keeps_rollouts
        return kind(envs, learner.actors, size, learner.device, learner.precision, learner.compiled_parts, refills)
    except BaseException:
        envs.close()
        raise
