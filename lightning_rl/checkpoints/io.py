"""The `CheckpointIO` plugin, through which Lightning writes and reads a run's checkpoints."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import lightning as L
import torch
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from lightning_rl.checkpoints.format import SECTION, PathLike, read_checkpoint
from lightning_rl.checkpoints.models import describe_in
from lightning_rl.checkpoints.saving import remove_parts, save_with_parts, write_atomically
from lightning_rl.data.base import world_of
from lightning_rl.distributed import World
from lightning_rl.errors import RunError
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


class HasParts(Protocol):
    """A run with state that is too large, or too private, for the checkpoint itself."""

    def parts(self) -> Mapping[str, State] | None:
        """Return this rank's state, by the name of its owner."""

    def after_save(self, path: Path) -> None:
        """Write whatever else goes with a checkpoint. Every rank calls this."""


class RunIO(CheckpointIO):
    """Saves atomically, with each rank's replay in a file beside the checkpoint, and opens only plain data.

    Lightning calls a plugin on rank 0 alone. The other ranks take part through `join`, from the last hook of the save.

    Args:
        given: The Trainer's plugin. One of the user's own goes on writing and reading the checkpoint itself.
    """

    def __init__(self, trainer: L.Trainer, given: CheckpointIO) -> None:
        super().__init__()
        self.trainer = trainer
        self.given: CheckpointIO = given.given if isinstance(given, RunIO) else given
        self.run: HasParts | None = given.run if isinstance(given, RunIO) else None
        self._users_own = type(self.given) is not TorchCheckpointIO
        self._world = World()

    def join(self, checkpoint: State) -> None:
        """Take part in the save that is under way. Every rank calls this."""
        self._world = world_of(self.trainer) if torch.distributed.is_initialized() else World()
        if self._world.rank > 0:
            self._save(checkpoint, None)

    def save_checkpoint(self, checkpoint: State, path: PathLike, storage_options: object = None) -> None:
        if "state_dict" not in checkpoint:  # Bare weights, on their way home from a spawned process.
            self.given.save_checkpoint(checkpoint, Path(path), storage_options)
            return
        if "format" not in checkpoint.get(SECTION, ()):  # A subclass has its own `on_save_checkpoint`.
            describe_in(checkpoint, cast("Algorithm", self.trainer.lightning_module))
        self._save(checkpoint, Path(path), storage_options)

    def _save(self, checkpoint: State, given_path: Path | None, storage_options: object = None) -> None:
        world, self._world = self._world, World()
        finite = all(weights.isfinite().all() for weights in checkpoint["state_dict"].values())
        path, finite, resumable = world.gather((given_path, finite, self._is_for_resuming(checkpoint, given_path)))[0]
        assert path is not None
        if not finite:
            raise RunError(f"The weights are no longer finite, so {path} was not written. Try a lower lr.")

        def write() -> None:
            if self._users_own:
                self.given.save_checkpoint(checkpoint, str(path), storage_options)
            else:
                write_atomically(checkpoint, path)

        run = self.run if resumable else None
        parts = run.parts() if run else None
        if parts is not None and world.size < self.trainer.world_size and torch.distributed.is_initialized():
            warnings.warn(
                f"Only the first device's replay is saved, as {type(self.trainer.lightning_module).__name__} overrides "
                "on_save_checkpoint. Call super().on_save_checkpoint(checkpoint) at its end.",
                stacklevel=1,
            )
        save_with_parts(checkpoint, path, world, parts, write)
        if run is not None and world.size == self.trainer.world_size:
            run.after_save(path)

    def _is_for_resuming(self, checkpoint: State, path: Path | None) -> bool:
        """Whether the replay goes with it. A callback may rank many checkpoints, and those stay small."""
        ranked = [
            Path(each)
            for callback in self.trainer.checkpoint_callbacks
            for each in (*getattr(callback, "best_k_models", ()), getattr(callback, "best_model_path", ""))
        ]
        return bool(checkpoint[SECTION].get("run")) and path not in ranked

    def load_checkpoint(self, path: PathLike, map_location: object = None, weights_only: bool | None = None) -> State:
        return self.given.load_checkpoint(str(path), weights_only=True) if self._users_own else read_checkpoint(path)

    def remove_checkpoint(self, path: PathLike) -> None:
        self.given.remove_checkpoint(str(path))
        remove_parts(Path(path))

    def teardown(self) -> None:
        self.given.teardown()
