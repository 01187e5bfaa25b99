"""Training and evaluating in the same env, where there is only one."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict

from lightning_rl.data.collector import TightCollector
from lightning_rl.data.evaluation import LONGEST_UNLIMITED_EPISODE
from lightning_rl.data.learner import RolloutSize
from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.seeding import derive_seed


def check_one_instance(env_name: str, world: World, arguments: Mapping[str, object]) -> None:
    """Refuse a run that would need a second env, given the DataModule's arguments."""
    if world.size > 1:
        raise UsageError(f"{world.size} processes cannot share the one {env_name}. Use devices=1.")
    for name in ("eval_env_kwargs", "eval_max_episode_steps"):
        if arguments.get(name):
            raise UsageError(f"{name} needs an env of its own, and there is only one {env_name}. Leave it out.")


class InstanceCollector(TightCollector):
    """Lends its env to an evaluation between two training episodes.

    To get there it plays the running episode to its end, and those steps open the next rollout.

    Args:
        off_policy: Whether held steps may wait through an update. If not, the next rollout grows to take them all.
    """

    def __init__(self, *args: Any, off_policy: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.off_policy = off_policy
        self._held: list[TensorDict] = []

    def collect(self) -> TensorDict:
        if not self._held:
            return super().collect()
        count = self.size.steps if self.off_policy else len(self._held)
        parts, self._held = self._held[:count], self._held[count:]
        missing = self.size.steps - len(parts)
        return torch.cat([*parts, self._collect(missing)] if missing > 0 else parts, 1)

    def _collect(self, steps: int) -> TensorDict:
        size, self.size = self.size, RolloutSize(steps=steps)
        try:
            return super().collect()
        finally:
            self.size = size

    def _reach_an_end(self) -> str:
        """Play until no episode is running. Return why that cannot be done, or ""."""
        envs = self.envs
        if envs.num_envs > 1:
            return "the episodes of its envs do not end together"
        if envs.lengths.any() and envs.step_limit is None and envs.episode_counts[0] <= 1:
            return "its episode has no step limit, and none has ended yet"
        longest = (envs.step_limit or LONGEST_UNLIMITED_EPISODE) * envs.spaces.action_repeat  # A repeat may stop early.
        while envs.lengths.any() and len(self._held) < longest:
            self._held.append(self._collect(1))
        return "its episode has not ended" if envs.lengths.any() else ""

    @contextmanager
    def lent(self) -> Iterator[bool]:
        """Return a context that says whether the env is free. After it, training goes on with a new episode."""
        envs = self.envs
        if obstacle := self._reach_an_end():
            warnings.warn(
                f"There is only one {envs.name}, which is evaluated between training episodes, but {obstacle}. The "
                "evaluation is skipped. Give eval_episodes=0 to train without any, and use trainer.test afterwards.",
                stacklevel=1,
            )
            yield False
            return
        seed, frames, counts, finished = envs.seed, envs.frames, envs.episode_counts.copy(), envs.take_finished()
        statistics = envs.reward_statistics()
        try:
            yield True
        finally:
            envs.seed, envs.frames, envs.episode_counts[:], envs.finished = seed, frames, counts, finished
        envs.load_reward_statistics(statistics)
        envs.play_as(self.acting.actors, explore=True, training=True)
        envs.reseed(derive_seed(seed, "after evaluation", frames))
        envs.reset(envs.everyone)
