"""The manual's examples and notebook 5, word for word as the release had them, still run."""

from pathlib import Path

import pytest

from tests.examples import EXAMPLES, run_example

pytestmark = pytest.mark.slow

FILES = sorted((Path(__file__).parents[1] / "fixtures/release_2/programs").glob("*.txt"))
# Those that today's manual still has are run as its examples.
PROGRAMS = {path.stem: code for path in FILES if (code := path.read_text()) not in EXAMPLES.values()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_written_against_the_release_runs(name, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_BUDGET", "0.0128")  # Two rollouts.
    monkeypatch.setenv("MPLBACKEND", "agg")
    for trainer in run_example(name, PROGRAMS[name], monkeypatch):
        assert all(weights.isfinite().all() for weights in trainer.lightning_module.parameters())


def test_no_program_is_lost():
    assert len(FILES) == 37
