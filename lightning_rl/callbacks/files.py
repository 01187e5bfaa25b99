"""The files of a run: its folder, the default logger's events, best.ckpt and last.ckpt."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lightning_rl import internals
from lightning_rl.callbacks.base import RunCallback, find_callback
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.run_folder import BEST, CHECKPOINTS, CONFIG, LAST, RunFolder
from lightning_rl.errors import UsageError
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


class RunCheckpoint(ModelCheckpoint):
    """Keeps best.ckpt, and rewrites last.ckpt after every epoch. The stock one's goes stale when nothing improves."""

    def __init__(self, trainer: L.Trainer, monitor: str | None, mode: str) -> None:
        # Until it is placed, it answers ckpt_path="last" and "best" for the run before.
        earlier = find_callback(trainer, RunCheckpoint)
        super().__init__(
            dirpath=earlier.dirpath if earlier else Path(trainer.default_root_dir, CHECKPOINTS),
            filename="best",
            monitor=monitor,
            mode=mode,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self.best_model_path = earlier.best_model_path if earlier else ""
        self._in_place = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Do nothing: `RunFiles` chooses the folder, once it is known whether the run is a resumed one."""

    def place(self, folder: Path, in_place: bool) -> None:
        """Write into `folder`, which with `in_place` holds the checkpoints of the run that is being resumed."""
        self.dirpath, self.last_model_path, self.best_model_path = str(folder), str(folder / LAST), ""
        self._in_place = in_place

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.monitor is None or self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)
        elif trainer.state.fn == "fit" and not trainer.sanity_checking:
            rank_zero_warn(f"best.ckpt is not written until an evaluation has given {self.monitor}.")

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save_last_now(trainer)

    def save_last_now(self, trainer: L.Trainer) -> None:
        """Write last.ckpt. Every rank calls this."""
        if self.last_model_path:
            trainer.save_checkpoint(self.last_model_path, weights_only=False)

    def state_dict(self) -> State:
        return {"best_model_score": self.best_model_score}

    def load_state_dict(self, state_dict: State) -> None:
        """Take over the best score in a run's own folder. No paths are saved: the run may have moved."""
        score = state_dict["best_model_score"]
        if score is not None and self._in_place:
            best = Path(self.last_model_path).with_name(BEST)
            self.best_model_path = self.kth_best_model_path = str(best)
            self.best_model_score = self.kth_value = score
            self.best_k_models = {str(best): score}


def resume_advice(trainer: L.Trainer) -> str:
    """Return the sentence that tells how to go on from last.ckpt, or "" if there is none yet."""
    checkpoint = find_callback(trainer, RunCheckpoint)
    if checkpoint is None or not Path(checkpoint.last_model_path).is_file():
        return ""
    last = Path(checkpoint.last_model_path)
    if trainer.lightning_module.config is None:  # The command would know nothing of a script's classes and callbacks.
        return f"Go on with: trainer.fit(model, data, ckpt_path={str(last)!r})"
    # Only the config may name the user's own code.
    words = ["lightning-rl", "fit", "--config", str(last.parents[1] / CONFIG), "--ckpt_path", str(last)]
    return f"Go on with: {shlex.join(words)}"


class RunFiles(RunCallback):
    """Takes the run's folder, and points at it the default logger and the checkpoint callbacks that have no folder.

    Attributes:
        path: The folder, once it is chosen. A run that writes nothing has none.
    """

    def __init__(self, trainer: L.Trainer, model: "Algorithm") -> None:
        super().__init__(trainer, model)
        self.path: Path | None = None
        self._folder: RunFolder | None = None
        self._homeless: list[ModelCheckpoint] = []
        earlier = find_callback(trainer, RunFiles)
        self._logger: TensorBoardLogger | None = internals.hold_default_logger(
            trainer, earlier._logger if earlier else None
        )

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._homeless = [each for each in self._users_checkpoints() if each.dirpath is None]
        if not self.fitting and self._logger is not None and self.path is None:  # The fit before never started.
            internals.place_logger(self._logger, None)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        if self.fitting and checkpoint[SECTION]["run"] is not None:
            self._open(checkpoint[SECTION]["step"])

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._open(0)
        if self._folder is not None:
            self._folder.write_config(self.model.run_config(trainer))

    def _open(self, step: int) -> None:
        """Settle on the folder, if the run writes anything. `step` is where the curves go on from."""
        trainer, checkpoint = self.trainer, find_callback(self.trainer, RunCheckpoint)
        if self.path is not None or trainer.fast_dev_run or not (self._logger or checkpoint):
            return
        choice = trainer.strategy.broadcast(self._choose() if trainer.is_global_zero else None)
        if isinstance(choice, str):
            raise UsageError(choice)
        assert choice is not None
        self.path, in_place = choice
        if self._logger is not None:
            # The purge hides what a killed run logged after its last checkpoint.
            internals.place_logger(self._logger, self.path, purge_step=step + 1 if step else None)
        if checkpoint is not None:
            checkpoint.place(self.path / CHECKPOINTS, in_place)
            self._share_folder(checkpoint, self.path / CHECKPOINTS)

    def _choose(self) -> tuple[Path, bool] | str:
        """Return the folder and whether the run is being resumed in it, or why there is none."""
        try:
            self._folder = RunFolder(self.trainer.default_root_dir, self.trainer.ckpt_path)
        except UsageError as error:
            return str(error)
        return Path(str(self._folder.path)), self._folder.in_place

    def _users_checkpoints(self) -> list[ModelCheckpoint]:
        found = self.trainer.checkpoint_callbacks
        return [each for each in found if isinstance(each, ModelCheckpoint) and not isinstance(each, RunCheckpoint)]

    def _share_folder(self, ours: RunCheckpoint, folder: Path) -> None:
        """Keep the user's checkpoint callbacks and ours from writing different things under one name."""
        for theirs in self._homeless:
            theirs.dirpath = ours.dirpath
        for theirs in self._users_checkpoints():
            if Path(theirs.dirpath or "").resolve() != folder.resolve():
                continue
            if theirs.save_last == "link" or theirs.save_weights_only:
                theirs.CHECKPOINT_NAME_LAST = "last-weights" if theirs.save_weights_only else "last-link"
            elif theirs.save_last and f"{theirs.CHECKPOINT_NAME_LAST}{theirs.FILE_EXTENSION}" == LAST:
                theirs.last_model_path = ours.last_model_path
            if theirs.filename == ours.filename:
                ours.save_top_k = 0

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()
            self._folder = None
