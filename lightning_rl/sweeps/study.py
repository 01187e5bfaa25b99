"""An Optuna study that workers share: handing out trials, and taking over those of a worker that has died."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from filelock import BaseFileLock
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import UsageError
from lightning_rl.seeding import derive_seed
from lightning_rl.settings.classes import Settings
from lightning_rl.sweeps.folders import claim, lock
from lightning_rl.sweeps.ranges import Ranges

JOURNAL = "study.log"
# A run reports its evaluations in this many steps, so that trials with other rollouts and epochs can be compared.
STEPS = 20
UNPRUNED_TRIALS = 5
UNPRUNED_STEPS = STEPS // 4
# A trial with no folder here is another host's, and is taken over once it has shown no sign of life for this long.
SILENCE_SECONDS = 600.0
HEARTBEAT_SECONDS = 30.0
OPEN_ATTEMPTS = 3


@dataclass
class Claimed:
    """A trial that this job works on, until it releases `lock`."""

    trial: optuna.Trial
    values: Settings
    lock: BaseFileLock
    reported: int
    heartbeat: float = 0.0

    def show_life(self) -> None:
        """Tell other hosts that the trial is still going."""
        if time.time() > self.heartbeat + HEARTBEAT_SECONDS:
            self.heartbeat = time.time()
            self.trial.set_user_attr("heartbeat", self.heartbeat)

    def is_poor(self, value: float, share: float | None, epoch: int) -> bool:
        """Report an evaluation, and return whether to prune. A run of unknown length counts its epochs as steps."""
        step = epoch + 1 if share is None else int(share * STEPS)
        while self.reported < step:
            self.reported += 1
            self.trial.report(value, self.reported)
        return share != 1 and self.trial.should_prune()


class Study:
    """The trials of one search, in the sweep's folder or at a storage's URL."""

    def __init__(self, root: Path, url: str | None, name: str, mode: str, prune: bool) -> None:
        self.root = root
        self.name = name
        self._one_folder = url is None
        self._silent: dict[int, tuple[object, float]] = {}
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, UNPRUNED_STEPS) if prune else optuna.pruners.NopPruner()
        for attempts_left in reversed(range(OPEN_ATTEMPTS)):  # Hosts that start together race to make the tables.
            try:
                with lock(root):
                    self._storage = optuna.storages.get_storage(url or optuna.storages.JournalStorage(Journal(root)))
                    self.study = optuna.create_study(
                        storage=self._storage,
                        study_name=name,
                        pruner=pruner,
                        direction="maximize" if mode == "max" else "minimize",
                        load_if_exists=True,
                    )
                break
            except (SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
                if not attempts_left or not isinstance(error, SQLAlchemyError | RuntimeError):
                    raise UsageError(
                        f"Cannot open the storage: {str(error.__cause__ or error).splitlines()[0].rstrip('.')}. Give a "
                        "URL such as sqlite:///study.db, and install its database's driver."
                    ) from None
                time.sleep(0.5)

    def folder(self, number: int) -> Path:
        """Return the folder that a trial's runs are in."""
        return self.root / f"trial_{number}"

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Return the trials in these states, or all."""
        return self.study.get_trials(deepcopy=False, states=states or None)

    @property
    def best_trial(self) -> FrozenTrial:
        return self.study.best_trial

    def complete(self, trial: optuna.Trial, score: float) -> None:
        """End a trial with its score, unless another host has ended it."""
        self.study.tell(trial, score, skip_if_finished=True)

    def prune(self, trial: optuna.Trial) -> None:
        """End a trial without a score, unless another host has ended it."""
        self.study.tell(trial, state=TrialState.PRUNED, skip_if_finished=True)

    def claim(self, ranges: Ranges, budget: int, seed: int) -> Claimed | None:
        """Return an abandoned trial, or else a new one if the budget allows."""
        with lock(self.root):
            trial, held, reported = self._abandoned() or (None, None, 0)
            if trial is None:
                if len(self.trials()) - len(self.trials(TrialState.WAITING)) >= budget:
                    return None
                trial = self.study.ask()
                held = claim(self.folder(trial.number))
            if held is None:
                raise UsageError(f"{self.root} is in use by another search. Choose another --trainer.default_root_dir.")
            # With one seed for all, each worker and each restart would draw the same first values.
            self.study.sampler = optuna.samplers.TPESampler(seed=derive_seed(seed, trial.number), constant_liar=True)
            return Claimed(trial, {key: span.draw(trial, key) for key, span in ranges.items()}, held, reported)

    def _abandoned(self) -> tuple[optuna.Trial, BaseFileLock, int] | None:
        for running in self.trials(TrialState.RUNNING):
            folder = self.folder(running.number)
            may_be_taken = self._one_folder or folder.is_dir() or self._has_fallen_silent(running)
            if may_be_taken and (held := claim(folder)):
                study_id = self._storage.get_study_id_from_name(self.name)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, running.number)
                if not self._storage.get_trial(trial_id).state.is_finished():
                    return optuna.Trial(self.study, trial_id), held, running.last_step or 0
                held.release()
        return None

    def _has_fallen_silent(self, trial: FrozenTrial) -> bool:
        """Go by how long the heartbeat has stood still, since the hosts' clocks may differ."""
        heartbeat = trial.user_attrs.get("heartbeat")
        if trial.number not in self._silent or self._silent[trial.number][0] != heartbeat:
            self._silent[trial.number] = heartbeat, time.monotonic()
        return time.monotonic() - self._silent[trial.number][1] > SILENCE_SECONDS


class Journal(JournalFileBackend):
    """Optuna's journal file, less any line that a full disk or a power cut has left unfinished."""

    def __init__(self, root: Path) -> None:
        self.path = root / JOURNAL
        self.writing = lock(root, f".{JOURNAL}.lock")  # Optuna's own lock is a file that a killed worker leaves behind.
        super().__init__(str(self.path), self.writing)  # type: ignore[arg-type]
        with self.writing:
            lines = self.path.read_text().splitlines(keepends=True)
            whole = list(filter(_is_whole, lines))
            if whole != lines:
                write_atomically("".join(whole), self.path)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.writing:  # Another worker's line may have been cut off since the file was opened.
            with self.path.open("r+b") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                if file.read() not in (b"", b"\n"):
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            super().append_logs(logs)


def _is_whole(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return line.endswith("\n") and isinstance(json.loads(line), dict)
    return False
