"""The commands that only play a policy do without Lightning, and no import leaves the garbage collector off."""

import gc
import json
import subprocess
import sys

import pytest

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.importing import importing
from tests import runs

PROGRAM = """
import contextlib, gc, sys
from lightning_rl.cli import main
assert main(["evaluate", "run", "--episodes", "2", "--json"]) == 0
with contextlib.redirect_stdout(None):
    assert main(["inspect", "run"]) == main(["collect", "run", "--episodes", "1", "--output", "log.pkl"]) == 0
assert not {"lightning", "torchrl", "tensordict", "torch._dynamo"} & sys.modules.keys()
assert gc.isenabled() and gc.get_freeze_count() > 100_000
"""


@pytest.mark.slow
def test_evaluate_does_without_lightning_and_plays_as_it_does_with_the_whole_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = {"env_kwargs": {"g": 5.0}, "eval_env_kwargs": {"g": 20.0}, "eval_max_episode_steps": 6, "frame_stack": 2}
    runs.fit(runs.ppo(), lrl.RolloutDataModule("Pendulum-v1", 2, 8, 0, eval_episodes=1, **options), root="run")
    printed = subprocess.run([sys.executable, "-c", PROGRAM], check=True, stdout=subprocess.PIPE).stdout
    (tmp_path / "same.yaml").write_text("data: {frame_stack: 2}")
    capsys.readouterr()
    assert main(["evaluate", "run", "--episodes", "2", "--json", "--config", "same.yaml"]) == 0
    assert json.loads(printed) == json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_collector_is_left_as_it_was_found(enabled):
    frozen = gc.get_freeze_count()
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), importing():
            assert not gc.isenabled()
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, frozen)
    finally:
        gc.enable()
