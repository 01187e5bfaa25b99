"""One client of a federation: a whole training run that is advanced a round at a time."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import lightning as L
import torch

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.checkpoints import resume
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.data.federated_module import FEWEST_EPISODES
from lightning_rl.data.learner import Limits
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.seeding import global_state, isolated, restore_globals
from lightning_rl.state import State
from lightning_rl.training.loop import Drawn
from lightning_rl.training.metrics import learning_rates
from lightning_rl.training.optimizers import ProgressLR
from lightning_rl.training.run_state import gather_ranks, restore_rank
from lightning_rl.training.setup import enter_training_mode


class Client:
    """An algorithm with its own envs, replay, optimiser and random state. It never communicates.

    Args:
        fine_tune_frames: The frames at the end of its run that no merge follows.
        may_fail: Whether an error from its envs is noted in `failure`, and not raised.
        merges_within_rollouts: Whether an on-policy algorithm's round may end before its rollout is used up.

    Attributes:
        episodes: The return and the length of every training episode so far.
        failure: The error that ended its part in the run.
        took_all: Whether all of a saved replay found a place.
    """

    def __init__(
        self,
        name: str,
        model: Algorithm,
        data: RolloutDataModule,
        trainer: L.Trainer,
        limits: Limits,
        fine_tune_frames: int = 0,
        may_fail: bool = False,
        merges_within_rollouts: bool = False,
    ) -> None:
        self.name = name
        self.model = model
        self.data = data
        self.accumulate = limits.accumulate
        self.may_fail = may_fail
        self._stops_anywhere = model.off_policy or merges_within_rollouts
        self.failure: str | None = None
        self.took_all = True
        model.trainer = trainer  # For its precision and clipping.
        enter_training_mode(model)
        with isolated():
            self.loop = model.start(data, limits)
            self._random_state = global_state()
        self._scaler = None if trainer.scaler is None else torch.amp.GradScaler(model.device.type)
        self.optimizer = model.make_optimizer()
        self._layout = {
            "kind": type(self.optimizer).__name__,
            "trained": resume.trained_weights(model, [self.optimizer]),
        }
        self._schedule = ProgressLR(self.optimizer, lambda: model.schedule(model.run.progress))
        self.episodes: list[tuple[float, int]] = []
        self._reported = 0
        self._last_merged_start = self._latest_start(fine_tune_frames) if fine_tune_frames else math.inf

    def choose_compiling(self, limits: Limits, clients: int) -> None:
        """Decide whether it compiles, given its own limits and the number of clients that share its graphs."""
        self.model.choose_compiling(limits, clients)
        self._start_updates()

    def _start_updates(self) -> None:
        self.model.updater.start(self.optimizer, accumulates=self.accumulate > 1, scaler=self._scaler)

    def _latest_start(self, fine_tune_frames: int) -> int:
        """Return the frame at which the last rollout may start that leaves so many frames after it."""
        run = self.loop.run
        if run.total is None:
            raise UsageError("fine_tune_frames counts back from the end of the run. Give the data total_frames.")
        size = self.model.rollout_size()
        most = run.total - (size.steps or size.episodes) * run.num_envs
        if fine_tune_frames > most:
            raise UsageError(
                f"fine_tune_frames ({fine_tune_frames}) leaves no rollout of the run's {run.total} frames to merge. "
                "Lower it, or raise total_frames."
            )
        return most - fine_tune_frames

    @property
    def done(self) -> bool:
        """Whether it has collected all its frames and made the updates that they earn."""
        return self.loop.done

    @property
    def merging(self) -> bool:
        """Whether it has yet to reach its fine-tuning. A rollout that is merged is so to its end."""
        frames = self.model.frames
        if self.loop.mid_round and not self.model.off_policy:
            frames -= self.model.rollout_size().steps * self.loop.run.num_envs
        return frames <= self._last_merged_start

    def round_length(self, interval: int) -> int:
        """Return the most updates that `train` makes."""
        batches_of = None if self._stops_anywhere else self.model.planned_batches(self.loop.run)
        rollout = 1 if batches_of is None else math.lcm(batches_of(1), self.accumulate) // self.accumulate
        return math.ceil(interval / rollout) * rollout

    def train(self, interval: int) -> None:
        """Act and learn for `interval` updates, or until the run is over or its fine-tuning is due.

        An on-policy algorithm usually goes on to the end of its rollout, since a merge would make the rest stale.
        """
        updates = self.model.updates
        goal = (updates // interval + 1) * interval if self._stops_anywhere else updates + interval
        with isolated():
            restore_globals(self._random_state)
            try:
                self._train_until(goal)
            except RunError as error:
                raise RunError(f"{self.name}: {error}") from error
            self._random_state = global_state()
        self.episodes += [(float(episode.returns[0]), episode.length) for episode in self.loop.stream.take_episodes()]

    def _train_until(self, goal: int) -> None:
        model = self.model
        loop = self.loop
        merging = self.merging
        for count, drawn in enumerate(self._draws(), 1):
            self._schedule.step()
            if self.accumulate > 1:
                loop.look_ahead()  # To know of the last batch in time to step on it.
            updated = count % self.accumulate == 0 or loop.done
            model.updater.run(drawn, updated, self.accumulate, self._scaler)
            loop.look_ahead()
            if model.updates >= goal and self._stops_anywhere:
                return
            if updated and loop.between_rounds and (model.updates >= goal or merging != self.merging):
                return

    def _draws(self) -> Iterator[Drawn]:
        with self.noting_failure():
            yield from self.loop

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keep an error from the envs in `failure`, if that is allowed. Diverged weights still stop the run."""
        try:
            yield
        except Exception as error:
            if not self.may_fail or not all(weights.isfinite().all() for weights in self.model.parameters()):
                raise
            self.failure = f"{type(error).__name__}: {error}"

    def leave(self) -> State:
        """Release the envs that have failed, and return `state_dict` without their episodes in progress."""
        with suppress(Exception):
            self.data.drop_stream()
        return self._learned() | {"run": None}

    def take_metrics(self, with_replay: bool = False) -> dict[str, float]:
        """Return the means since the last call. They are all that is told of its training.

        Episodes wait until there are several, and each counts in one mean only.
        """
        metrics = self.model.metrics.take() | learning_rates(self.optimizer)
        if with_replay and isinstance(self.model, OffPolicyAlgorithm):
            replay = self.model.experience.replay
            assert replay is not None
            metrics["train/replay_size"] = replay.filled
        fresh = self.episodes[self._reported :]
        if len(fresh) >= FEWEST_EPISODES:
            self._reported = len(self.episodes)
            metrics["train/return"], metrics["train/length"] = torch.tensor(fresh).mean(0).tolist()
        return metrics

    def checkpoint(self) -> State:
        """Return its weights and settings as a small checkpoint of the plain algorithm."""
        return small_checkpoint(self.model, self.data)

    def state_dict(self) -> State:
        """Return all that it needs to go on exactly. This is private: it holds the experience."""
        return self._learned() | {"run": gather_ranks(self.model, self._random_state)}

    def _learned(self) -> State:
        return {
            "weights": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "optimizer_layout": self._layout,
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
            "counters": self.model.counters(),
            "replay": self.model.replay_state(),
            "episodes": torch.tensor(self.episodes, dtype=torch.float64),
            "reported": self._reported,
        }

    def check_resumable(self, state: State) -> None:
        """Refuse a saved state whose optimiser was of another class, or trained other weights."""
        then = state.get("optimizer_layout", self._layout)
        if then != self._layout:
            other_kind = then["kind"] != self._layout["kind"]
            cause = resume.cannot_change([f"The optimiser ({then['kind']})" if other_kind else resume.FROZEN])
            raise UsageError(f"{cause}. Undo the change, or start a new run without ckpt_path.")

    def _load_optimizer(self, saved: dict[int, State], layout: State) -> None:
        """Give each weight its own saved state. A second `fit` may train other weights, or use another optimiser."""
        if layout["kind"] == self._layout["kind"]:
            by_name = {name: saved[number] for number, name in enumerate(layout["trained"]) if number in saved}
            own = {number: by_name[name] for number, name in enumerate(self._layout["trained"]) if name in by_name}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": own})

    def load_state_dict(self, state: State) -> None:
        """Go on from `state_dict`. Rates and other settings stay as this run gives them."""
        model = self.model
        # The file is mapped into memory, and the next save removes it.
        kept = copy.deepcopy({name: state[name] for name in ("optimizer", "run")})
        model.load_state_dict(state["weights"])
        self._load_optimizer(kept["optimizer"], state.get("optimizer_layout", self._layout))
        if state["scaler"] and self._scaler is not None:
            self._scaler.load_state_dict(state["scaler"])
        model.load_counters(state["counters"])
        self.took_all = model.load_replay_state([state["replay"]] if state["replay"] else [], World())
        if kept["run"]:
            with isolated():
                self._random_state = restore_rank(model, kept["run"]) or self._random_state
            self._start_updates()
        self.episodes = [(score, int(length)) for score, length in state["episodes"].tolist()]
        self._reported = state["reported"]


def small_checkpoint(model: Algorithm, data: RolloutDataModule) -> State:
    """Return a checkpoint that holds a model's weights and settings, and no run."""
    config = {"model": model.describe(), "data": data.describe()}
    return {
        "pytorch-lightning_version": L.__version__,
        "state_dict": model.state_dict(),
        SECTION: model.description() | {"config": config},
    }
