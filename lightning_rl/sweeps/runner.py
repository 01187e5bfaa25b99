"""Taking runs to their end, beside any other workers on the same folder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lightning_rl.cli.plot import number
from lightning_rl.errors import RunError, UsageError
from lightning_rl.sweeps.display import Display
from lightning_rl.sweeps.folders import LOG, Result, Run, claim
from lightning_rl.sweeps.processes import Listeners, Processes
from lightning_rl.sweeps.training import train_and_score

FIRST_FEW = 4
POLL_SECONDS = 0.5


class Runner:
    """Trains runs, records how each ended, and gives up if the first few all fail.

    Attributes:
        patience: How many of the first runs must fail for that, or None once any has succeeded.
    """

    def __init__(self, root: Path, processes: Processes, display: Display) -> None:
        self.root, self.processes, self.display = root, processes, display
        self.patience: int | None = FIRST_FEW
        self._started: list[Run] = []
        self._failed: set[Path] = set()

    def finish_all(self, runs: Sequence[Run], variants: int = 1) -> None:
        """End every run that has no score. Those that another worker has are waited for, and taken over if it dies."""
        for run in runs:
            run.check_folder()
        left = [run for run in runs if "score" not in run.result]
        self.patience = self.patience and max(self.patience, variants) if len(left) == len(runs) else None
        self.display.begin(len(runs), len(runs) - len(left), "runs")
        taken: list[Run] = []
        self.processes.each(lambda run: None if self._finish_if_free(run) else taken.append(run), left)
        if taken:
            self.display.say(f"Waiting for another worker, which has {', '.join(map(self._name, taken))}.")
        self.processes.each(self._finish_when_free, taken)

    def _name(self, run: Run) -> str:
        return run.folder.relative_to(self.root).as_posix()

    def _finish_when_free(self, run: Run) -> None:
        while not self._finish_if_free(run):
            self.processes.pause(POLL_SECONDS)

    def _finish_if_free(self, run: Run) -> bool:
        if (held := claim(run.folder)) is None:
            return False
        name = self._name(run)
        show: Callable[..., None] = partial(self.display.progress, name)
        try:
            result = self.finish(run, {"progress": show, "evaluation": lambda value, share, _: show(share, value)})
        finally:
            held.release()
        self.display.end(name, number(result["score"]) if "score" in result else f"failed. {result['error']}")
        self.check_not_hopeless()
        return True

    def finish(self, run: Run, listeners: Listeners) -> Result:
        """Return a run's result, after training it if it has no score. A pruned run's is empty."""
        run.check_folder()
        if "score" not in (result := run.result):
            run.begin()
            self._started.append(run)
            work = partial(train_and_score, run.settings, self.root, run.folder, run.scoring)
            listeners = {**listeners, "warning": self.display.warn}
            try:
                result = self.processes.call(work, listeners, run.folder / LOG, run.settings["trainer"].get("devices"))
            except (UsageError, RunError) as error:
                result = {"error": " ".join(str(error).partition(" Go on with: ")[0].split())}
                self._failed.add(run.folder)
            if result:
                run.end(result)
        if "error" not in result:
            self.patience = None
        return result

    def check_not_hopeless(self) -> None:
        """Stop the sweep if the first runs to start have all failed. The first to end say less: failures are quick."""
        patience = self.patience
        if patience and sum(run.folder in self._failed for run in self._started[:patience]) == patience:
            raise failure(f"The first {patience} runs all failed, so the sweep has stopped.", self._started[0])


def failure(opening: str, run: Run) -> RunError:
    """Return the error that ends a sweep, with the cause of one run's failure."""
    return RunError(f"{opening} See {run.folder / LOG}. {run.result.get('error', '')}".strip())
