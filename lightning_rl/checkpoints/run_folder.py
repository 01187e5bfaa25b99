"""The folder that a run writes to: config.yaml, the logs and checkpoints/."""

import errno
import itertools
import os
from pathlib import Path
from typing import IO, Any

import lightning as L
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl import internals
from lightning_rl.errors import RunError, UsageError

CONFIG, CHECKPOINTS, LAST, BEST, LOCK = "config.yaml", "checkpoints", "last.ckpt", "best.ckpt", ".lock"
# The first line of a run's config. A file without it is somebody's own, and is never replaced.
HEADER = "# The settings of this lightning-rl run.\n"


class RunLogger(TensorBoardLogger):
    """The default logger, pointed at the run's folder."""

    def save(self) -> None:
        super().save()
        self.experiment.flush()


class RunCheckpoint(ModelCheckpoint):
    """Keeps best.ckpt, and rewrites last.ckpt after every epoch. The stock one's goes stale when nothing improves."""

    def __init__(self, monitor: str, mode: str) -> None:
        super().__init__(
            filename="best", monitor=monitor, mode=mode, save_on_train_epoch_end=False, enable_version_counter=False
        )
        self.continues_in_place = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Do nothing: `RunFolder` chooses the folder, once it is known whether the run is a resumed one."""

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save_last_now(trainer)

    def save_last_now(self, trainer: Any) -> None:
        """Write last.ckpt. Every rank calls this."""
        if not trainer.fast_dev_run:
            trainer.save_checkpoint(self.last_model_path, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best_model_score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the best score in a run's own folder. No paths are saved: the run may have moved."""
        score = state_dict["best_model_score"]
        if score is not None and self.continues_in_place:
            best = Path(self.last_model_path).with_name(BEST)
            self.best_model_path = self.kth_best_model_path = str(best)
            self.best_model_score = self.kth_value = score
            self.best_k_models = {str(best): score}


class RunFolder:
    """Chooses the folder, and points the default logger and the checkpoint callbacks at it.

    It is `default_root_dir` itself, or `version_N` beneath if another run is there. With no root chosen it is
    `lightning_logs/version_N`. A run resumed from its last.ckpt stays where it was.
    """

    def __init__(self, trainer: L.Trainer, monitor: tuple[str, str]) -> None:
        if "://" in trainer.default_root_dir:
            raise UsageError("default_root_dir must be a local or mounted folder, so that saves can be atomic.")
        self.path: Path | None = None
        self._lock: IO[str] | None = None
        self._own_logger = internals.has_default_logger(trainer) or list(map(type, trainer.loggers)) == [RunLogger]
        if self._own_logger:
            trainer.loggers = []
        found: list[Any] = trainer.checkpoint_callbacks
        self._theirs = [each for each in found if isinstance(each, ModelCheckpoint) and not _is_default(each)]
        self._homeless = [each for each in self._theirs if each.dirpath is None]
        self.checkpoint = RunCheckpoint(*monitor) if found else None
        if self.checkpoint is not None:
            trainer.callbacks = [*(each for each in trainer.callbacks if not _is_default(each)), self.checkpoint]  # type: ignore[attr-defined]

    def open(self, trainer: Any, step: int) -> None:
        """Settle on the folder, if the run writes anything. `step` is where the curves go on from."""
        if self.path is not None or trainer.fast_dev_run or not (self._own_logger or self.checkpoint):
            return
        path, in_place, refusal = trainer.strategy.broadcast(self._choose(trainer) if trainer.is_global_zero else None)
        if refusal:
            raise UsageError(refusal)
        self.path = path
        if self._own_logger:
            # purge_step hides what a killed run logged after its last checkpoint.
            resumed: dict[str, Any] = {"purge_step": step + 1} if step else {}
            trainer.loggers = [RunLogger(path, name="", version="", default_hp_metric=False, **resumed)]
        if self.checkpoint is not None:
            self.checkpoint.continues_in_place = in_place
            self._place_checkpoints(self.checkpoint, path / CHECKPOINTS)

    def _choose(self, trainer: L.Trainer) -> Any:
        """Return the folder, whether the run is being resumed in it, and why it cannot be used, if so."""
        resumed = _resumed_folder(trainer)
        try:
            path = resumed or _claim(Path(trainer.default_root_dir))
            self._lock = (path / LOCK).open("w")
        except OSError as error:
            return None, False, f"Cannot write to {error.filename}: {error.strerror}. Choose another default_root_dir."
        if _held_elsewhere(self._lock):
            return None, False, f"The run in {path} is still going. Stop it first, or choose another default_root_dir."
        return path, resumed is not None, None

    def close(self) -> None:
        """Let another process resume the run."""
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _place_checkpoints(self, ours: RunCheckpoint, folder: Path) -> None:
        ours.dirpath, ours.last_model_path = str(folder), str(folder / LAST)
        for theirs in self._homeless:
            theirs.dirpath = ours.dirpath
        for theirs in self._theirs:
            if Path(theirs.dirpath or "").resolve() == folder.resolve():
                if theirs.save_last:
                    theirs.save_last, theirs.last_model_path = False, ours.last_model_path
                if theirs.filename == ours.filename:
                    ours.save_top_k = 0

    def write_config(self, config: dict[str, Any]) -> None:
        """Record how the run was set up, in the form that `fit --config` reads."""
        if self.path is not None:
            partial = self.path / f".{CONFIG}.partial"
            try:
                partial.write_text(HEADER + yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
                partial.replace(self.path / CONFIG)
            except OSError as error:
                raise RunError(f"Could not save {self.path / CONFIG}: {error.strerror}.") from error


def _held_elsewhere(file: IO[str]) -> bool:
    """Lock a file until it is closed or the process dies. Forked env workers do not inherit this kind of lock."""
    if hasattr(os, "lockf"):
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except OSError as error:  # Any other error is from a file system that has no locks.
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def _is_default(callback: Any) -> bool:
    """Whether this is the checkpoint callback that the Trainer adds by itself, or ours from an earlier fit."""
    return isinstance(callback, RunCheckpoint) or (
        type(callback) is ModelCheckpoint
        and callback.state_key == ModelCheckpoint().state_key
        and (callback.dirpath, callback.filename, callback.save_top_k, callback.save_last) == (None, None, 1, None)
    )


def _resumed_folder(trainer: L.Trainer) -> Path | None:
    source, root = Path(trainer.ckpt_path or "").resolve(), Path(trainer.default_root_dir).resolve()
    if source.parts[-2:] != (CHECKPOINTS, LAST):
        return None
    config = source.parents[1] / CONFIG
    if config.is_file() and HEADER.strip().encode() not in config.read_bytes():
        return None
    return source.parents[1] if root == Path.cwd() or source.is_relative_to(root) else None


def _claim(root: Path) -> Path:
    """Take the first free folder. Creating its config file is atomic, so runs that start together get one each."""
    root = root.resolve()
    if root == Path.cwd():
        candidates: Any = (root / "lightning_logs" / f"version_{number}" for number in itertools.count())
    else:
        candidates = itertools.chain([root], (root / f"version_{number}" for number in itertools.count(1)))
    for folder in candidates:
        folder.mkdir(parents=True, exist_ok=True)
        if not any((folder / CHECKPOINTS).glob("*.ckpt")) and _create(folder / CONFIG):
            break
    return folder


def _create(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
