"""The `CheckpointIO` plugin, through which Lightning writes and reads a run's checkpoints."""

import contextlib
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Protocol, cast

import lightning as L
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_rl import internals
from lightning_rl.checkpoints.format import SECTION, in_present_format, read_checkpoint
from lightning_rl.checkpoints.models import describe_in
from lightning_rl.checkpoints.protocols import TrainedModel
from lightning_rl.checkpoints.requeue import Job
from lightning_rl.checkpoints.saving import Part, on_every_rank, parts_beside, remove_parts, set_aside, write_atomically
from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.files import Location, PathLike
from lightning_rl.run_layout import find_checkpoint
from lightning_rl.state import State


class HasParts(Protocol):
    """A run with state that is too large, or too private, for the checkpoint itself.

    Attributes:
        unused_save: The token of the save that it was resumed from, if it could not take in all of its parts.
    """

    unused_save: str | None

    def parts(self) -> Mapping[str, State] | None:
        """Return this rank's state, by the name of its owner."""

    def after_save(self, path: Location) -> None:
        """Write whatever else goes with a checkpoint. Every rank calls this."""


class RunIO(CheckpointIO):
    """Saves atomically, with each rank's replay in a file beside the checkpoint, and opens only plain data.

    Lightning calls a plugin on rank 0 alone. The other ranks take part through `after_dump`.

    Args:
        given: The Trainer's plugin. One of the user's own goes on writing and reading the checkpoint itself.

    Attributes:
        job: The SLURM job that this `fit` belongs to, if there is one.
    """

    def __init__(self, trainer: L.Trainer, given: CheckpointIO) -> None:
        super().__init__()
        self.trainer = trainer
        self.given: CheckpointIO = given.given if isinstance(given, RunIO) else given
        self.run: HasParts | None = given.run if isinstance(given, RunIO) else None
        self.job = Job.of(trainer)
        self._users_own = type(self.given) is not TorchCheckpointIO
        self._world = World()
        self._still_needed: dict[Location, list[Part]] = {}
        self._unread: str | None = None
        self._read_ahead: dict[str, State] = {}

    @property
    def _model(self) -> TrainedModel:
        return cast(TrainedModel, self.trainer.lightning_module)

    def read_ahead(self) -> tuple[State, str] | None:
        """Return, once, the checkpoint that the Trainer will load and its path. Lightning does so after `setup`."""
        path = self._unread
        self._unread = None
        if path is None:
            return None
        self._read_ahead[path] = self.load_checkpoint(path)
        return self._read_ahead[path], path

    # What `internals.hook_checkpoints` calls, on every rank.

    def requeued_checkpoint(self) -> str | None:
        """Return what a SLURM job that is started again goes on from."""
        return None if self.job is None else self.job.newest_save

    def choose_checkpoint(self, path: PathLike) -> str:
        """Return the file that a `ckpt_path` stands for."""
        self._unread = find_checkpoint(path, resuming=self.trainer.state.fn == "fit")
        return self._unread

    def before_restore(self, checkpoint: State) -> None:
        """Let the model check a checkpoint, whether or not a subclass has its own `on_load_checkpoint`."""
        self._model.accept_checkpoint(checkpoint)

    def after_dump(self, checkpoint: State) -> None:
        """Complete a checkpoint, and take part in the save that follows."""
        if "format" not in checkpoint.get(SECTION, ()):  # A subclass has its own `on_save_checkpoint`.
            describe_in(checkpoint, self._model)
        if self.job is not None:
            checkpoint[SECTION]["job"] = self.job.key
        self._world = World()
        if torch.distributed.is_initialized():
            trainer = self.trainer
            self._world = World(trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device))
        if self._world.rank > 0:
            self._save(checkpoint, None)

    # The plugin.

    def save_checkpoint(self, checkpoint: State, path: PathLike, storage_options: object = None) -> None:
        if "state_dict" in checkpoint:
            self._save(checkpoint, Location(path), storage_options)
            return
        # Bare weights, on their way home from a spawned process. Saving in the background would drop their metadata.
        plugin = self.given.checkpoint_io if isinstance(self.given, AsyncCheckpointIO) else self.given
        assert plugin is not None
        plugin.save_checkpoint(checkpoint, str(path), storage_options)

    def _save(self, checkpoint: State, given_path: Location | None, storage_options: object = None) -> None:
        world = self._world
        self._world = World()
        finite = all(weights.isfinite().all() for weights in checkpoint["state_dict"].values())
        own = (given_path, finite, self._is_for_resuming(checkpoint, given_path), uuid.uuid4().hex[:12])
        path, finite, resumable, token = world.gather(own)[0]
        assert path is not None
        if not finite:
            raise RunError(f"The weights are no longer finite, so {path} was not written. Try a lower lr.")
        run = self.run if resumable else None
        states = run.parts() if run else None
        parts = {Part.beside(path, token, owner): state for owner, state in (states or {}).items()}
        if states is not None:
            checkpoint[SECTION]["replay"] = token

        def write_parts() -> None:
            for part, state in parts.items():
                write_atomically(state, part.file)

        def write_checkpoint() -> None:
            if world.rank == 0:
                self._replace(checkpoint, path, token, storage_options)

        try:
            on_every_rank(world, write_parts)
            on_every_rank(world, write_checkpoint)
        except RunError:
            with contextlib.suppress(OSError):  # An upload may also fail after it has arrived.
                if _recorded_token(path) != token:
                    remove_parts(parts)
            raise
        if world.size > 1:
            self._tidy_other_hosts(world, path, token)
        if run is not None and world.size == self.trainer.world_size:
            run.after_save(path)

    def _is_for_resuming(self, checkpoint: State, path: Location | None) -> bool:
        """Whether the replay goes with it. A callback may rank many checkpoints, and those stay small."""
        ranked = [
            Location(each)
            for callback in self.trainer.checkpoint_callbacks
            for each in (*getattr(callback, "best_k_models", ()), getattr(callback, "best_model_path", ""))
        ]
        return bool(checkpoint[SECTION].get("run")) and path not in ranked

    def _replace(self, checkpoint: State, path: Location, token: str, storage_options: object) -> None:
        """Write the checkpoint, and once it is whole remove the parts of the saves before it."""
        unused = self.run and self.run.unused_save
        if unused and any(part.token == unused for part in parts_beside(path)):
            set_aside(path, unused)
        earlier = [part for part in parts_beside(path) if part.token != token]
        if self._users_own:
            self.given.save_checkpoint(checkpoint, str(path), storage_options)
        else:
            write_atomically(checkpoint, path)
        internals.after_writes(self.given, partial(self._remove_replaced, path, earlier))

    def _remove_replaced(self, path: Location, parts: list[Part]) -> None:
        """Spare those that the file at `path` records: a user's plugin may return before it has written."""
        recorded = _recorded_token(path) if self._users_own and parts else None
        self._still_needed[path] = [part for part in parts if part.token == recorded]
        remove_parts(part for part in parts if part.token != recorded)

    def _tidy_other_hosts(self, world: World, path: Location, token: str) -> None:
        """Where hosts share no disk, each removes the parts of the saves that rank 0 has given up."""
        found = parts_beside(path)
        kept = {token, self.run and self.run.unused_save, *world.gather([part.token for part in found])[0]}
        remove_parts(part for part in found if part.token not in kept)

    def load_checkpoint(self, path: PathLike, map_location: object = None, weights_only: bool | None = None) -> State:
        if str(path) in self._read_ahead:
            return self._read_ahead.pop(str(path))
        if self._users_own:
            return in_present_format(self.given.load_checkpoint(str(path), weights_only=True), path)
        return read_checkpoint(path)

    def remove_checkpoint(self, path: PathLike) -> None:
        internals.after_writes(self.given, partial(self._remove, Location(path), parts_beside(Location(path))))

    def _remove(self, path: Location, parts: list[Part]) -> None:
        if self._users_own:
            self.given.remove_checkpoint(str(path))
        else:
            path.remove()
        remove_parts(parts)

    def teardown(self) -> None:
        self.given.teardown()
        for path, parts in list(self._still_needed.items()):
            self._remove_replaced(path, parts)


def _recorded_token(path: Location) -> str | None:
    """Return the token of the parts that the file records. A user's plugin may have a place or a format of its own."""
    try:
        return read_checkpoint(path)[SECTION].get("replay")
    except UsageError:
        return None
