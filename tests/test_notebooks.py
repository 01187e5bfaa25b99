from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_notebook_runs_on_a_small_budget(path, monkeypatch):
    """The cells run in this process, since a new kernel would import torch and Lightning again for each notebook."""
    monkeypatch.setenv("NOTEBOOK_BUDGET", "0.005")
    monkeypatch.setenv("MPLBACKEND", "agg")
    notebook, names = nbformat.read(path, as_version=4), {"__name__": "notebook"}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, f"{path.name}, {cell.id}", "exec"), names)
