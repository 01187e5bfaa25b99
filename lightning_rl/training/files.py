"""The files of a run: its folder, the default logger's events, best.ckpt and last.ckpt."""

import shlex
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl import internals
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.io import RunIO
from lightning_rl.checkpoints.requeue import Job
from lightning_rl.checkpoints.resume import NEW_SCORE
from lightning_rl.checkpoints.saving import RunFolder
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.run_layout import BEST, CHECKPOINTS, CONFIG, LAST, runs_in
from lightning_rl.state import State
from lightning_rl.training.callback import Model, RunCallback, find_callback


def take_over_files(trainer: L.Trainer) -> None:
    """Send the Trainer's checkpoints through `RunIO`. After a `fit` in other processes, point it at that folder."""
    io = RunIO(trainer, trainer.strategy.checkpoint_io)
    trainer.strategy.checkpoint_io = io
    internals.hook_checkpoints(trainer, io)
    if trainer.state.fn == "fit" or find_callback(trainer, RunFiles):
        return
    folder = internals.noted_folder(trainer)
    if (logger := internals.hold_default_logger(trainer)) is not None:
        internals.place_logger(trainer, logger, folder)
    for callback in trainer.checkpoint_callbacks:
        is_default(callback)  # Asked now, so that a later `fit` still knows.
        if folder is not None and isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(Location(folder) / CHECKPOINTS)


def is_default(callback: L.Callback) -> bool:
    """Whether it is the Trainer's own `ModelCheckpoint`, or one that cannot be told from it."""
    return internals.is_default(callback, ModelCheckpoint())


class RunCheckpoint(internals.KnowsItsLast):
    """Keeps best.ckpt, and rewrites last.ckpt after every epoch. The stock one's goes stale when nothing improves."""

    def __init__(self, trainer: L.Trainer, monitor: str | None, mode: str) -> None:
        # Until it is placed, it answers ckpt_path="last" and "best" for the run before.
        earlier = find_callback(trainer, RunCheckpoint)
        super().__init__(
            dirpath=earlier.dirpath if earlier else str(_newest_run(Location(trainer.default_root_dir)) / CHECKPOINTS),
            filename="best",
            monitor=monitor,
            mode=mode,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self.best_model_path = earlier.best_model_path if earlier else ""
        self._in_place = False
        self._opposed = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Do nothing: `RunFiles` chooses the folder, once it is known whether the run is a resumed one."""

    def place(self, folder: Location, in_place: bool) -> None:
        """Write into `folder`, which with `in_place` holds the checkpoints of the run that is being resumed."""
        self.dirpath = str(folder)
        self.last_model_path = str(folder / LAST)
        self.best_model_path = ""
        self._in_place = in_place

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        in_run = trainer.state.fn == "fit" and not trainer.sanity_checking
        if not _keeps_cost_limit(trainer):
            return
        if self.monitor is None or self.monitor in trainer.callback_metrics:
            if in_run and self._score_cannot_judge(trainer.datamodule):  # type: ignore[attr-defined]
                self.best_k_models = {}
            super().on_validation_end(trainer, pl_module)
        elif in_run:
            rank_zero_warn(f"best.ckpt is not written until an evaluation has given {self.monitor}.")

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        cost = trainer.callback_metrics.get("eval/cost_high")
        if cost is not None and not self.best_model_path and not _keeps_cost_limit(trainer):
            rank_zero_warn(
                f"No evaluation kept cost_limit={pl_module.cost_limit:g}, so there is no best.ckpt. The last policy's "
                f"steps may cost {cost:.4g} on average. Raise total_frames, or check that any policy can keep it."
            )

    def _score_cannot_judge(self, data: ExperienceDataModule) -> bool:
        """Whether the score is a mean over agents that play against each other. Every rank calls this."""
        if self.monitor != "eval/return" or not data.spaces.multi_agent:
            return False
        rivalry = None if data.stream is None else data.stream.rivalry  # Rank 0 alone has one.
        verdict = data.world.gather(None if rivalry is None else rivalry.opposed())[0]
        if verdict is not None:
            self._opposed = verdict
        return self._opposed

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save_last_now(trainer)

    def save_last_now(self, trainer: L.Trainer) -> None:
        """Write last.ckpt. Every rank calls this."""
        if self.last_model_path:
            trainer.save_checkpoint(self.last_model_path, weights_only=False)

    def state_dict(self) -> State:
        return {"best_model_score": self.best_model_score, "opposed": self._opposed}

    def load_state_dict(self, state_dict: State) -> None:
        """Take over the best score in a run's own folder. No paths are saved: the run may have moved."""
        self._opposed = state_dict.get("opposed", False)
        score = state_dict["best_model_score"]
        if score is not None and self._in_place:
            best = Location(self.last_model_path).parent / BEST
            self.best_model_path = self.kth_best_model_path = str(best)
            self.best_model_score = self.kth_value = score
            self.best_k_models = {str(best): score}


def _keeps_cost_limit(trainer: L.Trainer) -> bool:
    """Whether the model has no `cost_limit`, or the last evaluation kept it by more than its own noise."""
    limit: Any = trainer.lightning_module.cost_limit
    cost = trainer.callback_metrics.get("eval/cost_high")
    return limit is None or (cost is not None and bool(cost <= limit))


def _newest_run(root: Location) -> Location:
    """The working directory is the root of unrelated runs, so none of them is taken."""
    return root if root == Location(".") else [root, *runs_in(root)][-1]


def resume_advice(trainer: L.Trainer) -> str:
    """Return the sentence that tells how to go on from last.ckpt, or "" if there is none yet."""
    checkpoint = find_callback(trainer, RunCheckpoint)
    if checkpoint is None or not (last := Location(checkpoint.last_model_path)).is_file():
        return ""
    if trainer.lightning_module.config is None:  # The command would know nothing of a script's classes and callbacks.
        return f"Go on with: trainer.fit(model, data, ckpt_path={str(last)!r})"
    # Only the config may name the user's own code, and the command reads a config only from this machine.
    config = ["--config", str(last.parent.parent / CONFIG)] if last.local else []
    words = ["lightning-rl", "fit", *config, "--ckpt_path", str(last)]
    return f"Go on with: {shlex.join(words)}"


class RunFiles(RunCallback):
    """Takes the run's folder, and points at it the default logger and the checkpoint callbacks that have no folder.

    Attributes:
        path: The folder, once it is chosen. A run that writes nothing has none.
    """

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self.path: Location | None = None
        self._folder: RunFolder | None = None
        self._homeless: list[ModelCheckpoint] = []
        io = trainer.strategy.checkpoint_io
        self._job = io.job if isinstance(io, RunIO) else None
        self._logger = internals.hold_default_logger(trainer)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._homeless = [each for each in self._users_checkpoints() if each.dirpath is None]
        if not self.fitting and self._logger is not None and self.path is None:  # The fit before never started.
            self._logger = internals.place_logger(trainer, self._logger, None)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        if self.fitting and checkpoint[SECTION]["run"] is not None:
            self._open(checkpoint[SECTION]["step"])
            if checkpoint[SECTION].get(NEW_SCORE):
                self._keep_best(checkpoint[SECTION]["step"])

    def _keep_best(self, step: int) -> None:
        """Copy best.ckpt, which the next evaluation replaces whatever it scores."""
        if self._folder is not None and (best := self._folder.path / CHECKPOINTS / BEST).is_file():
            best.copy_to(best.parent / f"best-until-{step}.ckpt")

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._open(0)
        if self._folder is not None:
            self._folder.write_config(self.model.run_config(trainer))

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._job is not None and Location(trainer.ckpt_path or "") == self._job.last:
            self._retire(self._job)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._job is not None and trainer.is_global_zero:
            self._retire(self._job)
            self._job.forget()

    def _retire(self, job: Job) -> None:
        """Remove the checkpoints that Lightning wrote for a requeue, which the run has gone past."""
        if self.trainer.is_global_zero:
            for file in job.lightnings_files():
                self.trainer.strategy.remove_checkpoint(str(file))

    def await_restart(self) -> None:
        """Let the next start of this SLURM job, if there is one, go on in this folder."""
        if self._job is not None and self.path is not None and self.trainer.is_global_zero:
            self._job.note_folder(self.path)

    def _open(self, step: int) -> None:
        """Settle on the folder, if the run writes anything. `step` is where the curves go on from."""
        trainer = self.trainer
        checkpoint = find_callback(trainer, RunCheckpoint)
        if self.path is not None or trainer.fast_dev_run or not (self._logger or checkpoint):
            return
        trainer.strategy.barrier()  # A rank may still be reading the root's newest run, for `initial_weights`.
        choice = trainer.strategy.broadcast(self._choose() if trainer.is_global_zero else None)
        if isinstance(choice, str):
            raise UsageError(choice)
        assert choice is not None
        self.path, in_place = choice
        internals.note_folder(trainer, str(self.path))
        if self.path != Location(trainer.default_root_dir):
            rank_zero_info(f"The run's folder is {self.path}.")
        if self._logger is not None:
            # The purge hides what a killed run logged after its last checkpoint.
            self._logger = internals.place_logger(trainer, self._logger, str(self.path), step + 1 if step else None)
        if checkpoint is not None:
            checkpoint.place(self.path / CHECKPOINTS, in_place)
            self._share_folder(checkpoint, self.path / CHECKPOINTS)

    def _choose(self) -> tuple[Location, bool] | str:
        """Return the folder and whether the run is being resumed in it, or why there is none."""
        source = self.trainer.ckpt_path
        if source and self._job is not None and (last := self._job.last) is not None and not last.is_file():
            source = last  # A requeued run without checkpoints of its own has only Lightning's.
        try:
            self._folder = RunFolder(self.trainer.default_root_dir, source)
        except UsageError as error:
            return str(error)
        return self._folder.path, self._folder.in_place

    def _users_checkpoints(self) -> list[ModelCheckpoint]:
        found = self.trainer.checkpoint_callbacks
        return [each for each in found if isinstance(each, ModelCheckpoint) and not isinstance(each, RunCheckpoint)]

    def _share_folder(self, ours: RunCheckpoint, folder: Location) -> None:
        """Keep the user's checkpoint callbacks and ours from writing different things under one name."""
        for theirs in self._homeless:
            theirs.dirpath = ours.dirpath
        for theirs in self._users_checkpoints():
            if Location(theirs.dirpath or "") != folder:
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
