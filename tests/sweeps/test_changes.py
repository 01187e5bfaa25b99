"""A sweep never reports scores of other data or code, keeps no secret, and opens what a release stored."""

import errno
import fcntl
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import lightning_rl as lrl
from lightning_rl.sweeps.folders import claim
from lightning_rl.sweeps.inputs import Inputs, named_inputs
from lightning_rl.sweeps.plan import as_earlier_sweeps_wrote, checksum, plain
from lightning_rl.sweeps.ranges import Choices
from lightning_rl.sweeps.study import Study
from tests.cli.own_code import TOKEN, files_with_token
from tests.sweeps.dial import TINY, worth

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "fixtures" / "format_2" / "sweeps"
SHORT = {"data.total_frames": 8}
OFFLINE = {"model": "BC", "data.source": "log.npz", "trainer": {"accelerator": "cpu", "max_steps": 2}}
RATES = {"model.lr": {"low": 1e-4, "high": 1e-2}}
PLANT = """
from tests import toys

class Plant(toys.Counting):
    def step(self, action):
        import tariff

        observation, _, *rest = super().step(action)
        return observation, tariff.price(), *rest
"""


def write_log(action):
    steps = np.arange(40.0)
    np.savez("log.npz", observations=steps, actions=steps * action, rewards=steps, terminals=np.ones(40, bool))


def score(report):
    return report["groups"][0]["runs"][0]["score"]


def test_a_changed_log_is_refused_until_it_is_back_or_vouched_for():
    write_log(0.5)
    first = lrl.sweep(OFFLINE, seeds=[1], folder="out")
    write_log(0.25)
    with pytest.raises(lrl.UsageError, match=r"The log log.npz has changed.*inputs.json"):
        lrl.sweep(OFFLINE, seeds=[1, 2], folder="out")
    write_log(0.5)
    assert lrl.sweep(OFFLINE, seeds=[1], folder="out") == first
    write_log(0.25)
    Path("out/seed_1/inputs.json").unlink()
    assert lrl.sweep(OFFLINE, seeds=[1], folder="out") == first


def test_changed_code_is_refused_but_a_run_that_failed_starts_again(monkeypatch, tmp_path):
    def sweep(tariff):
        Path("tariff.py").write_text(tariff)
        return lrl.sweep(TINY, {"data.env": "plant:Plant"}, seeds=[1])

    monkeypatch.syspath_prepend(tmp_path)
    Path("plant.py").write_text(PLANT)
    with pytest.raises(lrl.RunError, match="ZeroDivisionError"):
        sweep("left = list(range(25))\ndef price():\n    return 1 / left.pop()")
    report = sweep("def price():\n    return 2")
    assert score(report) == 6 and report["groups"][0]["runs"][0]["cpu_seconds"] is not None
    assert Path("out/seed_1/failed_checkpoints/last.ckpt").is_file()
    assert sweep("# Euros.\ndef price():\n\n    return (2)") == report
    with pytest.raises(lrl.UsageError, match="The module tariff has changed"):
        sweep("def price():\n    return 3")


def test_a_storage_s_trials_of_another_log_are_refused():
    write_log(0.5)
    options = {"search": RATES, "trials": 1, "final_seeds": [1], "storage": "sqlite:///study.db"}
    lrl.sweep(OFFLINE, folder="here", **options)
    write_log(0.25)
    for folder, fix in (("here", "default_root_dir"), ("there", "another --storage")):
        with pytest.raises(lrl.UsageError, match=f"The log log.npz has changed.*{fix}"):
            lrl.sweep(OFFLINE, folder=folder, **options)


def test_a_script_counts_by_what_its_env_uses(monkeypatch):
    def checksums(source):
        script = {"__name__": "__main__"}
        exec(source, script)
        monkeypatch.setitem(vars(sys.modules["__main__"]), "Env", script["Env"])
        return Inputs().checksums(named_inputs({"data": {"env": "__main__:Env"}}))

    source = "import math\nRATE = 2\ndef pay(x):\n    return math.exp(RATE * x)\nseeds = [1]\nlevel = 1\n"
    source += "class Env:\n    size = {3}\n    @property\n    def reward(self):\n        return pay(self.level) + 0.5\n"
    first = checksums(source)
    assert list(first) == ["definition Env"]
    assert checksums("\n" + source.replace("[1]", "[1, 2]").replace("level = 1", "level = 5")) == first
    for old, new in (("RATE = 2", "RATE = 3"), ("exp", "log"), ("0.5", "0.6"), ("{3}", "{4}"), ("+", "-")):
        assert checksums(source.replace(old, new)) != first


def test_files_and_weights_that_the_settings_name_count():
    for name in ("prices.csv", "start.ckpt"):
        Path(name).write_text("1")
    settings = {
        "model": {"initial_weights": "start.ckpt"},
        "data": {"env_kwargs": {"table": "prices.csv", "unit": "."}},
    }
    recorded = Inputs().checksums(named_inputs(settings))
    for name in ("prices.csv", "start.ckpt"):
        Path(name).write_text("2")
    assert Inputs().changed(recorded) == ["checkpoint start.ckpt", "file prices.csv"]


def test_the_sweeps_of_a_release_open_and_are_watched_from_then_on():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    write_log(0.5)
    assert score(lrl.sweep(TINY, {"data.env_kwargs.level": 1}, seeds=[1], folder="seeds")) == worth(1)
    report = lrl.sweep(OFFLINE, search=RATES, trials=1, final_seeds=[1], folder="search")
    assert len(report["search"]["trials"]) == 1 and not report["search"]["scoring_half"]
    assert not list(Path().rglob("*.ckpt"))
    write_log(0.25)
    with pytest.raises(lrl.UsageError, match="has changed"):
        lrl.sweep(OFFLINE, search=RATES, trials=1, final_seeds=[1], folder="search")


def test_a_sweep_s_runs_get_their_secret_and_its_files_do_not():
    guarded = {"data.env": "tests.cli.own_code:Guarded", "trainer.default_root_dir": None} | SHORT
    given = {"data.env_kwargs.api_token": TOKEN}
    report = lrl.sweep(TINY, guarded, given, search=RATES, trials=1, final_seeds=[1])
    assert score(report) == 3
    assert (
        lrl.sweep(TINY, guarded, {"data.env_kwargs.api_token": "new"}, search=RATES, trials=1, final_seeds=[1])
        == report
    )
    report = lrl.sweep(TINY, guarded, grid={"data.env_kwargs.api_token": ["wrong", TOKEN]}, seeds=[1])
    assert [(x["label"][-8:], x["mean"]["value"]) for x in report["groups"]] == [("secret_1", 0), ("secret_2", 3)]
    choices = Choices([TOKEN])
    claimed = Study(Path("drawn"), None, "name", "max", True).claim({"api_token": choices}, budget=1, seed=0)
    assert claimed.values == {"api_token": TOKEN} and choices.shown("api_token", TOKEN) == "secret_1"
    assert files_with_token() == []


def test_a_run_s_error_does_not_repeat_its_secret():
    settings = {"data.env": "tests.cli.own_code:refusing", "data.env_kwargs.api_token": TOKEN}
    with pytest.raises(lrl.RunError, match=r"401 for \*\*\*"):
        lrl.sweep(TINY, settings, seeds=[1])
    assert files_with_token() == []


def test_names_are_taken_as_typed(command):
    write_log(0.5)
    for name in ("1e3", "logs #2"):
        shutil.copy("log.npz", name)
    words = ["--model=BC", "--trainer.max_steps=2", "--trainer.default_root_dir", "null", "--seeds=1"]
    report = command.report("sweep", *words, "--grid", "data.source", "1e3", "logs #2")
    assert [group["values"]["data.source"] for group in report["groups"] if group["mean"]] == ["1e3", "logs #2"]
    assert Path(report["folder"]).name == "null"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_needs_no_flock(monkeypatch, code):
    def missing(*args):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", missing)
    held = claim(Path("fresh"))
    assert held is not None and claim(Path("fresh")) is None
    held.release()
    assert score(lrl.sweep(TINY, SHORT, search=RATES, trials=1, final_seeds=[1])) == worth(3)


def test_a_sweep_of_sac_keeps_the_folder_that_the_release_gave_it():
    by_name = [{"model": {"class_path": "lightning_rl.SAC", "init_args": {"gamma": 0.9}}}]
    by_object = plain(as_earlier_sweeps_wrote({"model": lrl.SAC(gamma=0.9)}, []))
    assert (checksum(by_object), checksum(by_name)) == ("449fb65b", "31d49505")
