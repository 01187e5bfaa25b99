"""The stream of a run that collects its own experience."""

import math
import warnings
from typing import TYPE_CHECKING

from tensordict import TensorDict

from lightning_rl.data.collector import TightCollector
from lightning_rl.data.learner import Learner, Run, blaming_divergence
from lightning_rl.data.opponents import OpponentPool, Rivalry
from lightning_rl.envs.access import Access
from lightning_rl.envs.batch import Episode
from lightning_rl.envs.making import EnvMaker
from lightning_rl.envs.opponents.matches import MatchEnvs
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import moved
from lightning_rl.training.loop import Stream

if TYPE_CHECKING:
    from lightning_rl.data.torchrl_collector import TorchRLCollector

DEFAULT_OPPONENT_INTERVAL = 10_000


class RolloutStream(Stream):
    """Each round collects a rollout with the latest weights and lets the algorithm make batches of it.

    Attributes:
        pool: The earlier versions that the policy plays against, if it does.
        rivalry: What watches for opposed rewards, if the run has not been told of any.
    """

    pool: OpponentPool | None = None
    rivalry: Rivalry | None = None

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
        self.closed = False

    def meet_opponents(self, maker: EnvMaker, spaces: Spaces, interval: int | None) -> None:
        """Start the pool that the recipe asks for. If it says nothing of sides, watch whether there are any."""
        roles, run = maker.roles, self.run
        if size := roles.opponent_pool:
            assert isinstance(self.collector, TightCollector) and isinstance(self.collector.envs, MatchEnvs)
            interval = interval or math.ceil((run.total or size * DEFAULT_OPPONENT_INTERVAL) / size)
            self.pool = OpponentPool(self.learner.actors, size, interval)
            self.collector.envs.versions = self.pool.versions
        if not (roles.teams or roles.eval_fixed_agents) and run.world.rank == 0:
            self.rivalry = Rivalry(spaces, maker.name)

    @property
    def position(self) -> int:
        return self.learner.frames

    def _gather(self) -> TensorDict:
        self.learner.begin_round()
        self.learner.before_rollout()
        if self.pool is not None:
            self.pool.update(self.learner.frames)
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
        episodes = self.collector.take_episodes()
        if self.rivalry is not None:
            self.rivalry.note(episodes)
        return episodes

    def running_episodes(self) -> list[Episode]:
        return self.collector.running_episodes()

    def access(self) -> Access:
        """Return the way to the envs' attributes and methods."""
        return self.collector.envs.attributes if isinstance(self.collector, TightCollector) else self.collector.access()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.collector.shutdown()

    def state_dict(self) -> State:
        pool = {} if self.pool is None else {"pool": self.pool.state_dict()}
        return {**super().state_dict(), "collector": dict(self.collector.state_dict()), **pool}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self.pool is not None:
            self.pool.load_state_dict(state["pool"])
        restored = self.collector.load_state_dict(state["collector"])
        if self.run.world.total(not restored) and self.run.world.rank == 0:
            warnings.warn(
                "The episodes in progress cannot be played again from their seeds and actions, so new ones start. "
                "The run goes on, but not exactly as one that never stopped.",
                stacklevel=1,
            )
