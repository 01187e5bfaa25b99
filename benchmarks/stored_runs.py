"""Results that are stored run by run, so that a benchmark which was stopped goes on where it was."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L


class StoredRuns:
    """The rows of a JSON file. Delete a row, or the file, to have it measured again."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def ensure(self, run: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Print and return the row of `run`. A new one holds what `measure` gives."""
        row = next((row for row in self._rows() if run.items() <= row.items()), None)
        if row is None:
            row = run | measure()
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps([*self._rows(), row], indent=1) + "\n")
            partial.replace(self.path)
        print(row, flush=True)
        return row

    def _rows(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_text()) if self.path.exists() else []


def quiet_trainer(**arguments: Any) -> L.Trainer:
    """Return a Trainer that prints and writes nothing. By default it is on the CPU."""
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(**{"accelerator": "cpu"} | off | arguments)
