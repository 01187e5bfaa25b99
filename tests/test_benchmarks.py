"""The benchmarks are too slow to run here, but must keep up with the package and the manual."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from benchmarks.speed import calls, training
from benchmarks.speed.settings import WORKLOADS

ROOT = Path(__file__).parents[1]
# The peers' scripts need environments of their own.
SCRIPTS = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file.read_text()
    for file in sorted((ROOT / "benchmarks").rglob("*.py"))
    if file.parent.name != "peers" and file.name != "__init__.py"
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_and_answers_help(name, monkeypatch):
    script = importlib.import_module(name)
    if "description=__doc__" in SCRIPTS[name]:
        monkeypatch.setattr(sys, "argv", [name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            script.main()


def test_every_command_in_the_manual_exists():
    pages = [ROOT / "README.md", ROOT / "Makefile", *(ROOT / "docs").glob("*.md")]
    named = {name for page in pages for name in re.findall(r"-m (benchmarks[\w.]*\w)", page.read_text())}
    assert {name for name in named if name not in SCRIPTS and f"{name}.__main__" not in SCRIPTS} == set()


def test_the_stopwatch_times_what_follows_the_warm_up():
    settings = WORKLOADS["dqn_cartpole"] | {"random_frames": 64, "warmup_frames": 80, "frames": 100}
    result = training.ours(settings, compile=False)
    assert result["frames"] == 100
    assert min(result.values()) > 0


def test_a_frame_of_sac_makes_one_training_step():
    settings = calls.SETTINGS["SAC"] | {"random_frames": 8, "batch_size": 8, "warmup_frames": 12, "frames": 24}
    counts = [times for _, name, times in calls.count(settings) if name.endswith(".training_step")]
    assert counts == [1]
