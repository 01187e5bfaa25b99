"""The folder that a run writes to: config.yaml, the logs and checkpoints/."""

import itertools
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl.errors import UsageError
from lightning_rl.training import internals

CONFIG, CHECKPOINTS, LAST, BEST = "config.yaml", "checkpoints", "last.ckpt", "best.ckpt"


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

    def save_last_now(self, trainer: L.Trainer) -> None:
        """Write last.ckpt. Every rank calls this."""
        if not trainer.fast_dev_run:
            trainer.save_checkpoint(self.last_model_path, weights_only=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the best score in a run's own folder. The saved paths are not trusted: the run may have moved."""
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
        self._own_logger = internals.has_default_logger(trainer)
        if self._own_logger:
            trainer.loggers = []
        found: list[Any] = trainer.checkpoint_callbacks
        self._theirs = [each for each in found if isinstance(each, ModelCheckpoint) and not _is_default(each)]
        self._homeless = [each for each in self._theirs if each.dirpath is None]
        self.checkpoint = RunCheckpoint(*monitor) if found else None
        if self.checkpoint is not None:
            trainer.callbacks = [*(each for each in trainer.callbacks if not _is_default(each)), self.checkpoint]  # type: ignore[attr-defined]

    def open(self, trainer: L.Trainer, step: int) -> None:
        """Settle on the folder, if the run writes anything. `step` is where the curves go on from."""
        if self.path is not None or trainer.fast_dev_run or not (self._own_logger or self.checkpoint):
            return
        chosen = (
            (_resumed_folder(trainer) or _claim(Path(trainer.default_root_dir))) if trainer.is_global_zero else None
        )
        self.path = path = Path(trainer.strategy.broadcast(chosen) or "")
        if self._own_logger:
            # purge_step hides what a killed run logged after its last checkpoint.
            resumed: dict[str, Any] = {"purge_step": step + 1} if step else {}
            trainer.loggers = [TensorBoardLogger(path, name="", version="", default_hp_metric=False, **resumed)]
        if self.checkpoint is not None:
            self.checkpoint.continues_in_place = path == _resumed_folder(trainer)
            self._place_checkpoints(self.checkpoint, path / CHECKPOINTS)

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
            partial.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
            partial.replace(self.path / CONFIG)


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
    return source.parents[1] if root == Path.cwd() or source.is_relative_to(root) else None


def _claim(root: Path) -> Path:
    """Take the first free folder. Creating its config file is atomic, so runs that start together get one each."""
    root = root.resolve()
    if root == Path.cwd():
        candidates: Any = (root / "lightning_logs" / f"version_{number}" for number in itertools.count())
    else:
        candidates = itertools.chain([root], (root / f"version_{number}" for number in itertools.count(1)))
    for folder in candidates:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not any((folder / CHECKPOINTS).glob("*.ckpt")) and _create(folder / CONFIG):
                break
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another default_root_dir.") from None
    return folder


def _create(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
