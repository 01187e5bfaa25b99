"""Taking runs to their end, beside any other workers on the same folder."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from lightning_rl.errors import RunError, UsageError
from lightning_rl.results.reports import number
from lightning_rl.results.runs import read_result
from lightning_rl.sweeps.display import Display
from lightning_rl.sweeps.folders import (
    INPUTS,
    LOG,
    RECORD,
    Result,
    Run,
    claim,
    has_work,
    open_defaults,
    read_inputs,
    read_record,
    write_inputs,
)
from lightning_rl.sweeps.inputs import Checksums, Inputs, named_inputs
from lightning_rl.sweeps.processes import Listeners, Processes
from lightning_rl.sweeps.training import train_and_score

FIRST_FEW = 4
POLL_SECONDS = 0.5


class Runner:
    """Trains runs, records how each ended, and gives up if the first few all fail.

    Args:
        modules: The user's code, as `imported_inputs` names it, for stored runs that have no record of their own.
    """

    def __init__(self, root: Path, processes: Processes, display: Display, modules: Sequence[str]) -> None:
        self.root = root
        self.processes = processes
        self.display = display
        self.inputs = Inputs()
        self._modules = modules
        # How many of the first runs must fail for the sweep to give up, or None once any has succeeded.
        self._patience: int | None = FIRST_FEW
        self._started: list[Run] = []
        self._failed: set[Path] = set()

    def finish_all(self, runs: Sequence[Run], variants: int = 1) -> None:
        """End every run that has no score. Those that another worker has are waited for, and taken over if it dies."""
        for run in runs:
            run.check_folder()
        self.check_inputs(run.folder for run in runs)
        left = [run for run in runs if "score" not in run.result]
        if len(left) < len(runs):
            self.note_success()
        elif self._patience:
            self._patience = max(self._patience, variants)
        self.display.begin(len(runs), len(runs) - len(left), "runs")
        taken: list[Run] = []

        def finish_or_put_off(run: Run) -> None:
            if not self._finish_if_free(run):
                taken.append(run)

        self.processes.each(finish_or_put_off, left)
        if taken:
            self.display.say(f"Waiting for another worker, which has {', '.join(map(self._name, taken))}.")
        self.processes.each(self._finish_when_free, taken)

    def finish(self, run: Run, listeners: Listeners) -> Result:
        """Return a run's result, after training it if it has no score. A pruned run's is empty."""
        run.check_folder()
        result = run.result
        if "score" not in result:
            open_defaults(self.root)
            run.begin(afresh=bool(self.inputs.changed(read_inputs(run.folder) or {})))
            self._note(run.folder, named_inputs(run.settings))
            self._started.append(run)
            work = partial(train_and_score, run.settings, self.root, run.folder, run.scoring)
            listeners = {**listeners, "warning": self.display.warn, "modules": partial(self._note, run.folder)}
            try:
                result = self.processes.call(work, listeners, run.folder / LOG, run.settings["trainer"].get("devices"))
            except (UsageError, RunError) as error:
                result = {"error": " ".join(str(error).partition(" Go on with: ")[0].split())}
                self._failed.add(run.folder)
            finally:
                self._forget_outputs(run.folder)
            if result:
                run.end(result)
        if "error" not in result:
            self.note_success()
        return result

    def note_success(self) -> None:
        """Note that a run has worked, so that no later failures stop the sweep."""
        self._patience = None

    def check_not_hopeless(self) -> None:
        """Stop the sweep if the first runs to start have all failed. The first to end say less: failures are quick."""
        patience = self._patience
        if patience and sum(run.folder in self._failed for run in self._started[:patience]) == patience:
            raise failure(f"The first {patience} runs all failed, so the sweep has stopped.", self._started[0])

    def check_inputs(self, folders: Iterable[Path], going_on: bool = True) -> None:
        """Refuse runs that read different versions of their data or code. Those that failed start again instead.

        Args:
            going_on: Whether that must also be the present version. Runs that have all ended need only agree.
        """
        expected: Checksums = {}
        for folder in filter(_counts, folders):
            if read_inputs(folder) is None:
                self._note(folder, [*named_inputs(read_record(folder / RECORD)), *self._modules])
            recorded = read_inputs(folder) or {}
            if going_on:
                expected |= self.inputs.checksums(recorded.keys() - expected.keys())
            for name, checksum in recorded.items():
                if expected.setdefault(name, checksum) != checksum:
                    raise UsageError(
                        f"The {name} has changed, so {folder.relative_to(self.root)} would not compare with other "
                        "runs. Choose another --trainer.default_root_dir, or if no score can differ, delete each "
                        f"run's {INPUTS}."
                    )

    def _note(self, folder: Path, names: Iterable[str]) -> None:
        """Add to the record of what a run has read."""
        recorded = read_inputs(folder) or {}
        write_inputs(folder, recorded | self.inputs.checksums(sorted(set(names) - recorded.keys())))

    def _forget_outputs(self, folder: Path) -> None:
        """Drop the files that have changed while the run was going, as an env may be given one to write to."""
        recorded = read_inputs(folder) or {}
        files = {name: checksum for name, checksum in recorded.items() if name.startswith("file ")}
        if outputs := self.inputs.changed(files):
            write_inputs(folder, {name: checksum for name, checksum in recorded.items() if name not in outputs})

    def _name(self, run: Run) -> str:
        return run.folder.relative_to(self.root).as_posix()

    def _finish_when_free(self, run: Run) -> None:
        while not self._finish_if_free(run):
            self.processes.pause(POLL_SECONDS)

    def _finish_if_free(self, run: Run) -> bool:
        held = claim(run.folder)
        if held is None:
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


def _counts(folder: Path) -> bool:
    """Whether a run has work that a sweep would report or go on from."""
    return has_work(folder) and "error" not in read_result(folder)


def failure(opening: str, run: Run) -> RunError:
    """Return the error that ends a sweep, with the cause of one run's failure."""
    return RunError(f"{opening} See {run.folder / LOG}. {run.result.get('error', '')}".strip())
