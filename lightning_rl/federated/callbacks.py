"""The run's callbacks for a federation, where a step is a round and the run's state lies with the clients."""

import io
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from lightning_rl import internals
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.saving import on_every_rank, read_part, saved_parts, write_atomically
from lightning_rl.errors import UsageError
from lightning_rl.federated.client import Client
from lightning_rl.federated.roster import Roster
from lightning_rl.files import Location
from lightning_rl.run_layout import BEST, LAST
from lightning_rl.state import State
from lightning_rl.training.callback import Model, RunCallback, find_callback, the_callback
from lightning_rl.training.diagnosis import Diagnosis
from lightning_rl.training.files import RunCheckpoint, RunFiles
from lightning_rl.training.logging import Logging
from lightning_rl.training.metrics import mean_metrics
from lightning_rl.training.run_state import RunState
from lightning_rl.training.signals import Signals
from lightning_rl.training.trends import Trend

# With no save_interval, a round is saved once this many times the last save's duration has passed.
WORK_PER_SAVE = 10
CLIENT_FOLDERS = {LAST: "clients", BEST: "best_clients"}


class Federation(Model, Protocol):
    """What these callbacks need of `Federated`, which documents the members."""

    merge_interval: int | None
    save_interval: int | None
    keep_interval: int | None
    timeout: float
    log_clients: bool
    clients: dict[int, Client]
    roster: Roster
    server: Any

    @property
    def personal(self) -> bool: ...

    def warn_unused(self, names: Iterable[str], condition: str) -> None: ...

    def server_state(self) -> State: ...

    def server_checkpoint(self) -> State: ...

    def client_states(self) -> dict[str, State]: ...

    def restore_clients(self, read: Callable[[str], State | None], resuming: bool) -> tuple[list[str], list[str]]: ...


def client_file(checkpoint: Location, name: str) -> Location | None:
    """Return where a client's checkpoint lies that goes with the server's last.ckpt or best.ckpt."""
    folder = CLIENT_FOLDERS.get(checkpoint.name)
    return None if folder is None else checkpoint.parent / folder / f"{name}.ckpt"


class ClientStates(RunState):
    """Saves each client's state in a file of its own, on the client's host."""

    model: Federation

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        for verdict in dict.fromkeys(client.model.compiled_parts.verdict for client in self.model.clients.values()):
            if verdict:
                rank_zero_info(verdict)

    def _section(self) -> State:
        return {"run": {"seed": self.data.run_seed} | self.model.server_state()}

    def parts(self) -> Mapping[str, State]:
        the_callback(self.trainer, ClientFiles).note_save()
        return self.model.client_states()

    def after_save(self, path: Location) -> None:
        the_callback(self.trainer, ClientFiles).after_save(path)

    def _restore(self, section: State, parts: Mapping[str, State] | None = None) -> None:
        world = self.data.world
        path = self.trainer.ckpt_path or ""
        if len(set(world.gather((section.get("replay"), section.get("step"))))) > 1:
            raise UsageError(f"The hosts have different files at {path}. Copy the first host's to the others.")
        files = saved_parts(section, path) if parts is None else []
        read = partial(read_part, files) if parts is None else parts.get
        taken, lost = self.model.restore_clients(read, resuming=parts is None)
        if names := ", ".join(name for rank in world.gather(lost) for name in rank):
            if self.model.merge_interval is None:
                raise UsageError(f"The state of {names} is not beside {path}, and no merge can stand in for it.")
            if world.rank == 0:
                warnings.warn(
                    f"The state of {names} is missing beside {path}. Training there goes on from the server's weights, "
                    "with a new optimiser, and the replay is refilled.",
                    stacklevel=1,
                )
        all_taken = {name for rank in world.gather(taken) for name in rank}
        crowded = not all(client.took_all for client in self.model.clients.values())
        if parts is None:
            self._keep_save(section, crowded or any(file.owner not in all_taken for file in files))


class ClientLogging(Logging):
    """Logs the means of the clients' summaries.

    Attributes:
        curve: The frames and the mean training return at each log.
    """

    model: Federation

    def __init__(self, trainer: L.Trainer, model: Federation) -> None:
        super().__init__(trainer, model)
        self._latest_returns: dict[str, float] = {}
        self.curve: list[tuple[int, float]] = []

    def training_metrics(self) -> dict[str, float]:
        own = {client.name: client.take_metrics(self.model.log_clients) for client in self.model.clients.values()}
        each = {name: metrics for rank in self.data.world.gather(own) for name, metrics in rank.items()}
        metrics = mean_metrics(each.values())
        if self.model.log_clients:
            metrics |= {f"{key}/{name}": value for name, own in each.items() for key, value in own.items()}
        if returns := {name: own["train/return"] for name, own in each.items() if "train/return" in own}:
            # A client with long episodes keeps its place in the mean between their ends.
            self._latest_returns = {name: x for name, x in self._latest_returns.items() if name in each} | returns
            metrics["train/return"] = float(np.mean(list(self._latest_returns.values())))
            metrics |= {f"train/return/{name}": value for name, value in returns.items()}
            self.curve.append((self.stream.step, metrics["train/return"]))
            self._episode_metrics["train/return"] = metrics["train/return"]
        return metrics

    def _stand_in_for_episodes(self) -> None:
        """Give callbacks the lowest number until a client has reported a mean. Running episodes stay private."""
        metrics = {"train/return": torch.finfo(torch.float32).min} | self._episode_metrics
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint[SECTION]["returns"] = {"latest": dict(self._latest_returns), "curve": list(self.curve)}

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if self.fitting:
            self._latest_returns, self.curve = (checkpoint[SECTION]["returns"][key] for key in ("latest", "curve"))


class ClientDiagnosis(Diagnosis):
    """Judges a federation by the means that it has logged, so nothing more leaves a client."""

    model: Federation

    @property
    def algorithm(self) -> Any:
        return self.model.server

    @property
    def learners(self) -> list[Any]:
        return [client.model for client in self.model.clients.values()]

    @property
    def can_play(self) -> bool:
        return False  # Policies are compared episode by episode.

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        super().note_metrics(metrics)
        if "train/return" in metrics:
            self.history.means.add(self.sign * metrics["train/return"])

    def training_trend(self) -> tuple[str, Trend | None]:
        return "train/return", self.history.means.trend(1)


class ClientFiles(RunCallback):
    """Saves between rounds, and writes each client's checkpoint and returns whenever last.ckpt is written.

    Where the clients' own policies earn the score that picks best.ckpt, they are kept with that too.
    """

    model: Federation

    def __init__(self, trainer: L.Trainer, model: Federation) -> None:
        super().__init__(trainer, model)
        self._save_started = self._next_save = 0.0
        self._best_score: Tensor | None = None

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: TensorDict, batch_idx: int
    ) -> None:
        model = self.model
        checkpoint = find_callback(trainer, RunCheckpoint)
        if checkpoint is None:
            return
        if model.keep_interval and batch["merges"] and model.roster.merges % model.keep_interval == 0:
            on_every_rank(self.data.world, lambda: self._keep_server(Location(checkpoint.last_model_path)))
        if not trainer.is_last_batch and self._save_is_due():
            checkpoint.save_last_now(trainer)

    def _keep_server(self, last: Location) -> None:
        if self.trainer.is_global_zero and last.name:
            file = last.parent / "merges" / f"merge_{self.model.roster.merges:06}.ckpt"
            write_atomically(self.model.server_checkpoint(), file)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        ours = find_callback(trainer, RunCheckpoint)
        if ours is not None and ours.best_model_score is not self._best_score and self.model.personal:
            self._best_score = ours.best_model_score
            on_every_rank(self.data.world, lambda: self._write_clients(Location(ours.best_model_path)))

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        checkpoint = find_callback(trainer, RunCheckpoint)
        self._best_score = None if checkpoint is None else checkpoint.best_model_score
        if checkpoint is None and self.model.merge_interval is not None:
            self.model.warn_unused(["keep_interval"], "with enable_checkpointing=False")

    def _save_is_due(self) -> bool:
        if self.model.save_interval is not None:
            return self.trainer.global_step % self.model.save_interval == 0
        return not self.data.world.total(time.monotonic() < self._next_save)

    def note_save(self) -> None:
        """Start timing a save."""
        self._save_started = time.monotonic()

    def after_save(self, path: Location) -> None:
        """Write the clients' files, if `path` is last.ckpt."""
        checkpoint = find_callback(self.trainer, RunCheckpoint)
        if checkpoint is not None and path == Location(checkpoint.last_model_path):
            on_every_rank(self.data.world, lambda: self._write_last(path))
            self._next_save = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - self._save_started)

    def _write_last(self, path: Location) -> None:
        self._write_clients(path)
        self._write_returns()

    def _write_clients(self, beside: Location) -> None:
        for client in self.model.clients.values():
            if (file := client_file(beside, client.name)) is not None:
                write_atomically(client.checkpoint(), file)

    def _write_returns(self) -> None:
        if (folder := the_callback(self.trainer, RunFiles).path) is None:
            return
        for client in self.model.clients.values():
            write_atomically(episodes_csv(client.episodes), folder / "returns" / f"{client.name}.csv")
        points = [point for point in the_callback(self.trainer, ClientLogging).curve if math.isfinite(point[1])]
        if self.trainer.is_global_zero and points:
            picture = curve_svg(points, "Training return, mean over the clients", "frames per client")
            write_atomically(picture, folder / "returns.svg")

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if find_callback(trainer, RunCheckpoint) is None:  # Otherwise they were written with last.ckpt.
            on_every_rank(self.data.world, self._write_returns)


class ClientTimeouts(Signals):
    """Also gives up on a process that has gone."""

    model: Federation

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        internals.set_collective_timeout(trainer, self.model.timeout)  # Starting up keeps the strategy's longer one.

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        internals.set_collective_timeout(trainer, None)
        super().on_train_end(trainer, pl_module)

    def lost_peer(self) -> str:
        seconds = self.model.timeout
        return (
            f"Another process of the federation has died, or has not answered for {seconds:g} s (the model's timeout)."
        )


def episodes_csv(episodes: Sequence[tuple[float, int]]) -> str:
    """Return a row for each pair of return and length, with the frames of all episodes up to its end."""
    import pandas as pd

    table = pd.DataFrame(episodes, columns=["return", "length"])
    table.insert(0, "frames", table["length"].cumsum())
    return table.to_csv(index=False, lineterminator="\n", na_rep="nan")


def curve_svg(points: Sequence[tuple[float, float]], title: str, x_label: str) -> str:
    """Return a line through one or more points, with a labelled grid."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(*zip(*points, strict=True), color="#0072b2", marker="o", markevery=[-1], gid="curve")
    axes.set_title(title, parse_math=False, usetex=False)
    axes.set_xlabel(x_label, parse_math=False, usetex=False)
    axes.set_xlim(left=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
    axes.grid(color="0.9")
    picture = io.StringIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
