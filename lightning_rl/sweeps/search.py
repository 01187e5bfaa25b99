"""Running a search's trials, and picking its winner."""

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.trial import FixedTrial, FrozenTrial, TrialState

from lightning_rl.arguments import hide_secrets, to_yaml
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import RunError, UsageError
from lightning_rl.results.reports import Report, number
from lightning_rl.settings.classes import Settings
from lightning_rl.settings.merging import overlay
from lightning_rl.sweeps.folders import Run, check_record, has_work, lock, read_inputs, read_record
from lightning_rl.sweeps.plan import Plan, Variant, checksum, rounded_label, trainer_without_folder
from lightning_rl.sweeps.ranges import Ranges
from lightning_rl.sweeps.runner import POLL_SECONDS, Runner
from lightning_rl.sweeps.study import Claimed, Study
from lightning_rl.sweeps.training import Scoring

RECORD = "search_record.yaml"
BEST = "best.yaml"
STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass
class Search:
    """Draws `trials` sets of values from the ranges, and scores each by its mean over `seeds`.

    Attributes:
        halved: Whether the score comes from logged episodes, half of which are then kept for the winner's report.
        study: The trials, once `run` has opened them.
    """

    plan: Plan
    ranges: Ranges
    seeds: Sequence[int]
    trials: int
    scoring: Scoring
    runner: Runner
    halved: bool
    study: Study = field(init=False)

    def run(self, storage: str | None, prune: bool) -> tuple[Variant, Report]:
        """Work until all trials have ended, here or elsewhere. Write best.yaml, and return the winner and a report."""
        runner = self.runner
        with _quiet_optuna():
            self.study = Study(runner.root, storage, self._take_folder(storage), self.scoring.mode, prune)
            self._check_inputs()
            if self.study.trials(TrialState.COMPLETE):
                runner.note_success()
            ended = len(self.study.trials(*STATES))
            runner.display.begin(max(self.trials, ended), ended, "trials")
            runner.processes.each(self._work, range(runner.processes.jobs))
        runner.check_inputs(self._folders(), going_on=False)
        trials = [self._describe(trial) for trial in self.study.trials(*STATES)]
        if not self.study.trials(TrialState.COMPLETE):
            raise RunError(f"No trial has a score. Mend the cause, and raise --trials. {trials[-1].get('error', '')}")
        best = self._describe(self.study.best_trial)
        winner = self.plan.variant(self._values(self.study.best_trial), best["values"])
        config = runner.root / BEST
        text = f"# The settings of trial {best['number']}.\n{to_yaml(hide_secrets(winner.settings))}"
        with lock(runner.root):
            write_atomically(text, config)
        report: Report = {"study": self.study.name, "seeds": list(self.seeds), "trials": trials}
        report |= {"best": best, "config": str(config), "scoring_half": self.halved}
        return self._on_half(winner, "second"), report

    def _on_half(self, variant: Variant, half: str) -> Variant:
        if not self.halved:
            return variant
        return Variant(overlay(variant.settings, [{"data.scoring_half": half}]), variant.values)

    def _folders(self) -> list[Path]:
        return sorted(self.runner.root.glob("trial_*/seed_*"))

    def _check_inputs(self) -> None:
        """Refuse trials of other data or code. Those from other hosts and folders are known only by the storage."""
        self.runner.check_inputs(self._folders())
        for trial in self.study.trials(TrialState.COMPLETE):
            if not self.study.folder(trial.number).is_dir():
                for name in self.runner.inputs.changed(trial.user_attrs.get("inputs", {})):
                    raise UsageError(
                        f"The {name} has changed since the storage's trial {trial.number}. Give another --storage."
                    )

    def _take_folder(self, storage: str | None) -> str:
        """Return the study's name, which is the same wherever the same search is started.

        A search that has begun keeps its record, and so its name and the episodes that score its trials.
        """
        root = self.runner.root
        ranges = {key: asdict(span) for key, span in self.ranges.items()}
        settings = {key: x for key, x in self.plan.base.items() if key != "trainer"}
        trainer = trainer_without_folder(self.plan.base)
        search = settings | {"trainer": trainer, "ranges": ranges, "seeds": list(self.seeds)} | asdict(self.scoring)
        if self.halved:
            search["scoring_half"] = True
        record = search | {"storage": storage and storage.rpartition("@")[2].partition("?")[0]}  # With no password.
        with lock(root):
            check_record(root / RECORD, record, self._folders())
            has_begun = (root / RECORD).is_file() and any(map(has_work, self._folders()))
            if not has_begun:
                write_atomically(to_yaml(hide_secrets(record)), root / RECORD)
            record = read_record(root / RECORD)
        self.halved = "scoring_half" in record
        del record["storage"]
        return f"lightning-rl-{checksum(record)}"

    def _work(self, job: int) -> None:
        while True:
            self.runner.processes.pause(0)
            self.runner.display.count(len(self.study.trials(*STATES)))
            claimed = self.study.claim(self.ranges, self.trials, self.plan.base.get("seed_everything") or 0)
            if claimed:
                try:
                    with contextlib.suppress(UpdateFinishedTrialError):  # Another host took it over, and was quicker.
                        self._try(claimed)
                finally:
                    claimed.lock.release()
                self.runner.check_not_hopeless()
            elif self.study.trials(TrialState.RUNNING):
                self.runner.processes.pause(POLL_SECONDS)
            else:
                return

    def _try(self, claimed: Claimed) -> None:
        trial = claimed.trial
        scores = []
        for index in range(len(self.seeds)):
            result = self._run_seed(claimed, index)
            if "score" not in result:
                break
            scores.append(result["score"])
        if "score" in result:
            trial.set_user_attr("scores", scores)
            trial.set_user_attr("inputs", read_inputs(self._folder(claimed, 0)) or {})
            mean = statistics.fmean(scores)
            self.study.complete(trial, mean)
            outcome = number(mean)
        elif "error" in result:
            trial.set_user_attr("error", result["error"])
            # Optuna's sampler learns nothing from a trial in its state FAIL, but ranks a pruned one below all scores.
            self.study.prune(trial)
            outcome = f"failed. {result['error']}"
        else:
            self.study.prune(trial)
            outcome = "pruned"
        label = rounded_label(self._shown(claimed.values))
        self.runner.display.end(f"trial_{trial.number}", f"{outcome} ({label})")

    def _folder(self, claimed: Claimed, index: int) -> Path:
        return self.study.folder(claimed.trial.number) / f"seed_{self.seeds[index]}"

    def _run_seed(self, claimed: Claimed, index: int) -> Report:
        """Train one of a trial's seeds. The first one's curve decides whether the trial is pruned."""
        folder = self._folder(claimed, index)

        def progress(share: float | None, value: float | None = None) -> None:
            claimed.show_life()
            self.runner.display.progress(folder.parent.name, (index + (share or 0)) / len(self.seeds), value)

        def evaluation(value: float, share: float | None, epoch: int) -> bool:
            progress(share, value)
            return index == 0 and claimed.is_poor(value, share, epoch)

        try:
            settings = self._on_half(self.plan.variant(claimed.values), "first").seeded(self.seeds[index])
        except UsageError as error:  # Choices that are each sound may not go together.
            return {"error": str(error)}
        run = Run(folder, settings, self.scoring)
        return self.runner.finish(run, {"progress": progress, "evaluation": evaluation})

    def _values(self, trial: FrozenTrial) -> Settings:
        drawn = FixedTrial(trial.params)
        return {key: x.draw(drawn, key) for key, x in self.ranges.items() if key in trial.params}  # type: ignore[arg-type]

    def _shown(self, values: Settings) -> Settings:
        return {key: self.ranges[key].shown(key, value) for key, value in values.items()}

    def _describe(self, trial: FrozenTrial) -> Report:
        values = self._shown(self._values(trial))
        state = "failed" if "error" in trial.user_attrs else STATES[trial.state]
        score = {"score": trial.value} if trial.state == TrialState.COMPLETE else {}
        notes = {name: trial.user_attrs[name] for name in ("scores", "error") if name in trial.user_attrs}
        return {"number": trial.number, "state": state, "values": values} | score | notes


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
