"""One client of a federation: a whole training run that is advanced a round at a time."""

import copy

import lightning as L
import torch

from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.callbacks.setup import enter_training_mode
from lightning_rl.checkpoints import resume
from lightning_rl.checkpoints.format import SECTION, activations
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.data.stream import Limits
from lightning_rl.errors import RunError
from lightning_rl.optim.metrics import learning_rates
from lightning_rl.optim.schedules import ProgressLR
from lightning_rl.seeding import global_state, isolated, restore_globals
from lightning_rl.state import State


class Client:
    """An algorithm with its own envs, replay, optimiser and random state. It never communicates.

    Attributes:
        episodes: The return and the length of every training episode so far.
    """

    def __init__(
        self, name: str, model: OffPolicyAlgorithm, data: RolloutDataModule, trainer: L.Trainer, limits: Limits
    ) -> None:
        self.name, self.model, self.data, self.accumulate = name, model, data, limits.accumulate
        model.trainer = trainer  # For its precision and clipping.
        enter_training_mode(model)
        with isolated():
            self.stream = data.start(model, limits)
            self._random_state = global_state()
        self._scaler = None if trainer.scaler is None else torch.amp.GradScaler(model.device.type)
        self.optimizer = model.make_optimizer(fused=self._scaler is None)
        self._schedule = ProgressLR(self.optimizer, lambda: model.schedule(model.run.progress))
        model.updater.start(self.optimizer, accumulates=self.accumulate > 1, scaler=self._scaler)
        self.episodes: list[tuple[float, int]] = []
        self._reported = 0

    @property
    def done(self) -> bool:
        """Whether it has collected all its frames and made the updates that they earn."""
        return self.stream.finished and not self.stream.mid_round

    def train(self, interval: int) -> None:
        """Act and learn until the count of updates is the next multiple of `interval`, or the run is over."""
        goal = (self.model.updates // interval + 1) * interval
        with isolated():
            restore_globals(self._random_state)
            try:
                self._train_until(goal)
            except RunError as error:
                raise RunError(f"{self.name}: {error}") from error
            self._random_state = global_state()
        self.episodes += [(float(episode.returns[0]), episode.length) for episode in self.stream.take_episodes()]

    def _train_until(self, goal: int) -> None:
        for count, batch in enumerate(self.stream, 1):
            self._schedule.step()
            if self.accumulate > 1:
                self.stream.look_ahead()  # To know of the last batch in time to step on it.
            updated = count % self.accumulate == 0 or self.done
            self.model.updater.run(batch, updated, self.accumulate, self._scaler)
            self.model.finish_batch(batch, updated)
            self.stream.look_ahead()
            if self.model.updates >= goal:
                return

    def take_metrics(self) -> dict[str, float]:
        """Return the means since the last call. They are all that is told of its training."""
        metrics = self.model.tally.take() | learning_rates(self.optimizer)
        fresh, self._reported = self.episodes[self._reported :], len(self.episodes)
        if fresh:
            metrics["train/return"], metrics["train/length"] = torch.tensor(fresh).mean(0).tolist()
        return metrics

    def checkpoint(self) -> State:
        """Return its weights and settings as a small checkpoint of the plain algorithm."""
        config = {"model": self.model.describe(), "data": self.data.describe()}
        return {
            "pytorch-lightning_version": L.__version__,
            "state_dict": self.model.state_dict(),
            SECTION: self.model.description() | {"config": config, "activations": activations(self.model)},
        }

    def state_dict(self) -> State:
        """Return all that it needs to go on exactly. This is private: it holds the experience."""
        return {
            "weights": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
            "settled": dict(self.model.settled),
            "replay": self.model.bulk_state(),
            "run": resume.gather_state(self.stream, self.model.carry, self._random_state),
            "episodes": torch.tensor(self.episodes, dtype=torch.float64),
            "reported": self._reported,
        }

    def load_state_dict(self, state: State) -> None:
        """Go on from `state_dict`. Rates and other settings stay as this run gives them."""
        model = self.model
        # The file is mapped into memory, and the next save removes it.
        kept = copy.deepcopy({name: state[name] for name in ("optimizer", "run")})
        model.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": kept["optimizer"]})
        if state["scaler"] and self._scaler is not None:
            self._scaler.load_state_dict(state["scaler"])
        model.settled |= state["settled"]
        model.load_bulk_state(state["replay"])
        if (own := resume.own_state(kept["run"], self.stream)) is not None:
            with isolated():
                self._random_state = resume.restore_own(own, model, self.stream)
        self.episodes = [(score, int(length)) for score, length in state["episodes"].tolist()]
        self._reported = state["reported"]
