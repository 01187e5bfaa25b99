"""The `Driver` of a federation, where a step is a round and the run's state lies with the clients."""

import math
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np

from lightning_rl import internals
from lightning_rl.callbacks.driver import Driver
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.checkpoints.saving import on_every_rank, read_part, save_with_parts, write_atomically
from lightning_rl.errors import RunError, UsageError
from lightning_rl.federated.returns import curve_svg, episodes_csv
from lightning_rl.optim.metrics import mean_figures

# With no save_interval, a round is saved once this many times the last save's duration has passed.
WORK_PER_SAVE = 10


class FederatedDriver(Driver):
    """Logs the clients' summaries, saves a file for each client, and gives up on a process that has gone."""

    def __init__(self, trainer: Any, model: Any) -> None:
        super().__init__(trainer, model)
        internals.skip_ddp_wrapper(trainer)
        self._latest_returns: dict[str, float] = {}
        self._curve: list[tuple[int, float]] = []
        self._next_save = 0.0

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        internals.set_collective_timeout(trainer, self.model.timeout)  # Starting up keeps the strategy's longer one.

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Do nothing: each client follows its own schedule, and accumulates its own gradients."""

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._after_step(trainer, updated=True)
        if self.folder.checkpoint is not None and not trainer.is_last_batch and self._save_is_due():
            self.folder.checkpoint.save_last_now(trainer)

    def _save_is_due(self) -> bool:
        if self.model.save_interval is not None:
            return self.trainer.global_step % self.model.save_interval == 0
        return not self.data.world.total(time.monotonic() < self._next_save)

    def _training_figures(self) -> dict[str, float]:
        own = {client.name: client.take_figures() for client in self.model.clients.values()}
        each = {name: figures for rank in self.data.world.gather(own) for name, figures in rank.items()}
        figures = mean_figures(each.values())
        self.model.check_finite(figures.get("loss/total", 0.0))
        if returns := {name: own["train/return"] for name, own in each.items() if "train/return" in own}:
            # A client with long episodes keeps its place in the mean between their ends.
            self._latest_returns |= returns
            figures["train/return"] = float(np.mean(list(self._latest_returns.values())))
            figures |= {f"train/return/{name}": value for name, value in returns.items()}
            self._curve.append((self.stream.step, figures["train/return"]))
        return figures

    def _run_state(self) -> dict[str, Any]:
        return {
            "run": {"seed": self.data.run_seed, "counts": self.model.counts.tolist()},
            "returns": {"latest": dict(self._latest_returns), "curve": list(self._curve)},
        }

    def _restore(self, section: dict[str, Any]) -> None:
        world, path = self.data.world, self.trainer.ckpt_path
        if len(set(world.gather((section.get("replay"), section["step"])))) > 1:
            raise UsageError(f"The hosts have different files at {path}. Copy the first host's to the others.")
        self._latest_returns, self._curve = section["returns"]["latest"], section["returns"]["curve"]
        lost = []
        for client in self.model.clients.values():
            if (state := read_part(section, path, client.name)) is None:
                lost.append(client.name)
            else:
                client.load_state_dict(state)
        if names := ", ".join(name for rank in world.gather(lost) for name in rank):
            if self.model.merge_interval is None:
                raise UsageError(f"The state of {names} is not beside {path}, and no merge can stand in for it.")
            if world.rank == 0:
                warnings.warn(
                    f"The state of {names} is missing beside {path}. Training there goes on from the server's weights, "
                    "with a new optimiser, and the replay is refilled.",
                    stacklevel=1,
                )
        self.model.count_progress()
        self._saved = None

    def _write(self, checkpoint: dict[str, Any], filepath: PathLike, with_bulk: bool) -> None:
        started, world, clients = time.monotonic(), self.data.world, self.model.clients.values()
        parts = {client.name: client.state_dict() for client in clients} if with_bulk else None
        save_with_parts(checkpoint, filepath, world, parts)
        if self.folder.checkpoint is not None and Path(filepath) == Path(self.folder.checkpoint.last_model_path):
            on_every_rank(world, lambda: self._write_clients(Path(filepath).with_name("clients")))
            self._next_save = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - started)

    def _write_clients(self, folder: Path) -> None:
        for client in self.model.clients.values():
            write_atomically(client.checkpoint(), folder / f"{client.name}.ckpt")
        self._write_returns()

    def _write_returns(self) -> None:
        if (folder := self.folder.path) is None:
            return
        for client in self.model.clients.values():
            write_atomically(episodes_csv(client.episodes), folder / "returns" / f"{client.name}.csv")
        if self.trainer.is_global_zero and (points := [point for point in self._curve if math.isfinite(point[1])]):
            picture = curve_svg(points, "Training return, mean over the clients", "frames per client")
            write_atomically(picture, folder / "returns.svg")

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if self.folder.checkpoint is None:  # Otherwise they were written with last.ckpt.
            on_every_rank(self.data.world, self._write_returns)
        internals.set_collective_timeout(trainer, None)
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: L.Trainer, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if trainer.world_size > 1 and _is_from_a_collective(exception):
            self.data.close()
            last = self.folder.checkpoint and self.folder.checkpoint.last_model_path
            raise RunError(
                f"Another process of the federation has died, or has not answered for {self.model.timeout:g} s (the "
                "model's timeout)." + f" Start all again with: lightning-rl fit --ckpt_path {last}" * bool(last)
            ) from exception


def _is_from_a_collective(exception: BaseException) -> bool:
    """Gloo reports a lost peer as a plain `RuntimeError`, so it is known by where it was raised."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(exception.__traceback__)]
    return isinstance(exception, RuntimeError) and bool(modules) and modules[-1].startswith("torch.distributed")
