"""Running a search's trials, and picking its winner."""

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.trial import FixedTrial, FrozenTrial, TrialState

from lightning_rl.arguments import to_yaml
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.cli import Report
from lightning_rl.cli.plot import number
from lightning_rl.cli.settings import Settings
from lightning_rl.errors import RunError, UsageError
from lightning_rl.sweeps.folders import Run, check_record, lock
from lightning_rl.sweeps.plan import Plan, Variant, checksum
from lightning_rl.sweeps.ranges import Ranges
from lightning_rl.sweeps.runner import POLL_SECONDS, Runner
from lightning_rl.sweeps.study import Claimed, Study
from lightning_rl.sweeps.training import Scoring

RECORD, BEST = "search_record.yaml", "best.yaml"
STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass
class Search:
    """Draws `trials` sets of values from the ranges, and scores each by its mean over `seeds`."""

    plan: Plan
    ranges: Ranges
    seeds: Sequence[int]
    trials: int
    scoring: Scoring
    runner: Runner

    def run(self, storage: str | None, prune: bool) -> tuple[Variant, Report]:
        """Work until all trials have ended, here or elsewhere. Write best.yaml, and return the winner and a report."""
        runner = self.runner
        with _quiet_optuna():
            self.study = Study(runner.root, storage, self._take_folder(storage), self.scoring.mode, prune)
            if self.study.trials(TrialState.COMPLETE):
                runner.patience = None
            ended = len(self.study.trials(*STATES))
            runner.display.begin(max(self.trials, ended), ended, "trials")
            runner.processes.each(self._work, range(runner.processes.jobs))
        trials = [self._describe(trial) for trial in self.study.trials(*STATES)]
        if not self.study.trials(TrialState.COMPLETE):
            raise RunError(f"No trial has a score. Mend the cause, and raise --trials. {trials[-1].get('error', '')}")
        best = self._describe(self.study.study.best_trial)
        winner, config = self.plan.variant(best["values"]), runner.root / BEST
        with lock(runner.root):
            write_atomically(f"# The settings of trial {best['number']}.\n{to_yaml(winner.settings)}", config)
        report = {"study": self.study.study.study_name, "seeds": list(self.seeds), "trials": trials}
        return winner, report | {"best": best, "config": str(config)}

    def _take_folder(self, storage: str | None) -> str:
        """Return the study's name, which is the same wherever the same search is started."""
        root, ranges = self.runner.root, {key: asdict(span) for key, span in self.ranges.items()}
        settings = {key: x for key, x in self.plan.base.items() if key != "trainer"}
        trainer = {key: x for key, x in (self.plan.base.get("trainer") or {}).items() if key != "default_root_dir"}
        search = settings | {"trainer": trainer, "ranges": ranges, "seeds": list(self.seeds)} | asdict(self.scoring)
        record = search | {"storage": storage and storage.rpartition("@")[2].partition("?")[0]}  # With no password.
        with lock(root):
            check_record(root / RECORD, record, root.glob("trial_*/seed_*"))
            write_atomically(to_yaml(record), root / RECORD)
        return f"lightning-rl-{checksum(search)}"

    def _work(self, job: int) -> None:
        while True:
            self.runner.processes.pause(0)
            self.runner.display.count(len(self.study.trials(*STATES)))
            if claimed := self.study.claim(self.ranges, self.trials, self.plan.base.get("seed_everything") or 0):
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
        trial, scores = claimed.trial, []
        for index in range(len(self.seeds)):
            if "score" not in (result := self._run_seed(claimed, index)):
                break
            scores.append(result["score"])
        if "score" in result:
            trial.set_user_attr("scores", scores)
            self.study.study.tell(trial, mean := statistics.fmean(scores), skip_if_finished=True)
            outcome = number(mean)
        elif "error" in result:
            trial.set_user_attr("error", result["error"])
            self.study.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
            outcome = f"failed. {result['error']}"
        else:
            self.study.study.tell(trial, state=TrialState.PRUNED, skip_if_finished=True)
            outcome = "pruned"
        label = Variant({}, claimed.values).short_label
        self.runner.display.end(f"trial_{trial.number}", f"{outcome} ({label})")

    def _run_seed(self, claimed: Claimed, index: int) -> Report:
        """Train one of a trial's seeds. The first one's curve decides whether the trial is pruned."""
        folder, seed = self.study.folder(claimed.trial.number), self.seeds[index]

        def progress(share: float | None, value: float | None = None) -> None:
            claimed.show_life()
            self.runner.display.progress(folder.name, (index + (share or 0)) / len(self.seeds), value)

        def evaluation(value: float, share: float | None, epoch: int) -> bool:
            progress(share, value)
            return index == 0 and claimed.is_poor(value, share, epoch)

        try:
            settings = self.plan.variant(claimed.values).seeded(seed)
        except UsageError as error:  # Choices that are each sound may not go together.
            return {"error": str(error)}
        run = Run(folder / f"seed_{seed}", settings, self.scoring)
        return self.runner.finish(run, {"progress": progress, "evaluation": evaluation})

    def _describe(self, trial: FrozenTrial) -> Report:
        drawn = FixedTrial(trial.params)
        values: Settings = {key: x.draw(drawn, key) for key, x in self.ranges.items() if key in trial.params}  # type: ignore[arg-type]
        score = {"score": trial.value} if trial.state == TrialState.COMPLETE else {}
        notes = {name: trial.user_attrs[name] for name in ("scores", "error") if name in trial.user_attrs}
        return {"number": trial.number, "state": STATES[trial.state], "values": values} | score | notes


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
