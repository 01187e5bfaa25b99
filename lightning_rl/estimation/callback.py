"""The estimate during training."""

from typing import Any

import lightning as L
import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_rl.data.trajectory_module import TrajectoryDataModule
from lightning_rl.errors import UsageError, check_count, optional
from lightning_rl.estimation.estimator import Estimate, Estimator, as_log
from lightning_rl.training.callback import find_callback
from lightning_rl.training.logging import Logging


class EstimateReturn(L.Callback):
    """Logs `estimate/return` at each validation. Where there is no env to evaluate in, it picks `best.ckpt`.

    It also logs `low`, `high`, `uncovered` and `log_return` under `estimate/`.

    Args:
        source: Another log to estimate from, as a source or a `TrajectoryDataModule`. By default the run's own.
        horizon: The most steps of an episode; by default those of the log's longest.

    Attributes:
        latest: The last `Estimate`.
    """

    picks_best = ("estimate/return", "max")

    def __init__(self, source: Any = None, horizon: int | None = None) -> None:
        self.source = source
        self.horizon = optional(check_count, "horizon", horizon)
        self.latest: Estimate | None = None
        self._estimator: Estimator | None = None

    def on_fit_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._prepare(trainer, pl_module)

    def _prepare(self, trainer: Any, model: Any) -> Estimator:
        if self.source is None and not isinstance(trainer.datamodule, TrajectoryDataModule):
            raise UsageError("EstimateReturn needs a log, and this run has an env. Give it one as its source.")
        data = trainer.datamodule if self.source is None else as_log(self.source)
        episodes = np.arange(data.trajectories.episodes)
        if isinstance(trainer.datamodule, TrajectoryDataModule):
            episodes = trainer.datamodule.scored(episodes)
        self._estimator = Estimator(data, {type(model).__name__: model.policy()}, self.horizon, episodes=episodes)
        return self._estimator

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        estimator = self._estimator or self._prepare(trainer, pl_module)
        own = estimator(pl_module.policy(), type(pl_module).__name__) if trainer.is_global_zero else None
        latest = self.latest = trainer.strategy.broadcast(own)
        assert latest is not None
        metrics = {f"estimate/{name}": latest[name] for name in ("return", "low", "high", "uncovered", "log_return")}
        logging = find_callback(trainer, Logging)
        if trainer.state.fn == "fit" and logging:
            logging.publish(metrics)
        else:
            pl_module.log_dict(metrics, batch_size=1)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for doubt in self.latest.warnings if self.latest else ():
            rank_zero_warn(f"Do not trust the last estimate. {doubt}")

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._estimator = None
