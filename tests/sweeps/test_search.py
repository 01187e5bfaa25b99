import math
import os
import signal
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.trial import TrialState

import lightning_rl as lrl
from lightning_rl import algorithms
from lightning_rl.arguments import argument_defaults, to_yaml
from lightning_rl.settings.classes import build_value
from lightning_rl.settings.config_files import read_config
from lightning_rl.sweeps import study
from lightning_rl.sweeps.plan import Plan
from lightning_rl.sweeps.ranges import SHIPPED, Choices, extremes, read_ranges
from tests import processes, toys
from tests.sweeps import dial
from tests.sweeps.dial import TINY, worth

pytestmark = pytest.mark.slow

LEVEL = "data.env_kwargs.level"
LEVELS = {LEVEL: {"low": 0.0, "high": 6.0}}


def test_a_search_prunes_poor_trials_and_reports_its_winner_on_other_seeds(command):
    Path("dial.yaml").write_text(to_yaml(TINY))
    whole = {"model.gamma": {"low": 0, "high": 1}, "model.update_epochs": {"low": 1, "high": 2}}
    Path("ranges.yaml").write_text(to_yaml(LEVELS | whole))
    words = ["--config", "dial.yaml", "--search", "ranges.yaml", "--final_seeds", 8]
    report = command.report("sweep", *words, "--trials", 7)
    trials, best = report["search"]["trials"], report["search"]["best"]
    worths = [worth(trial["values"][LEVEL]) for trial in trials]
    for number, trial in enumerate(trials):
        earlier = [x for x, other in zip(worths[:number], trials, strict=False) if other["state"] == "complete"]
        poor = number >= 5 and worths[number] < statistics.median(earlier)
        assert trial["state"] == ("pruned" if poor else "complete")
        assert lrl.load_model(f"out/trial_{number}/seed_0/checkpoints/last.ckpt").frames == (8 if poor else 32)
        assert 0 < trial["values"]["model.gamma"] < 1 and type(trial["values"]["model.update_epochs"]) is int
    assert len(set(worths)) == 7 and "pruned" in [trial["state"] for trial in trials]
    assert best["number"] == worths.index(max(worths))
    (run,) = report["groups"][0]["runs"]
    assert run["seed"] == 8 and run["score"] == pytest.approx(max(worths))
    again = command.report("fit", "--config", "out/best.yaml", "--data.seed", 8)
    assert toys.same_weights(lrl.load_model(again["last"]), lrl.load_model(f"{run['folder']}/checkpoints/last.ckpt"))

    assert command("sweep", *words, "--trials", 7) == 0
    assert f"Trial {best['number']} won" in command.out and "seed 8" in command.out
    assert "other settings: seeds" in command.refusal("sweep", *words, "--seeds", 1)


def test_a_trial_averages_its_seeds_and_the_lowest_can_be_best():
    ranges = {"model.actor": [lrl.MLP([4]), lrl.MLP([4, 4])], "data.env_kwargs.length": {"low": 1, "high": 50}}
    aiming = {"data.env": toys.Aim, "data.total_frames": 8}
    report = lrl.sweep(TINY, aiming, search=ranges, trials=2, seeds=[3, 5], final_seeds=[0], mode="min", jobs=2)
    trials = report["search"]["trials"]
    assert all(len(set(x["scores"])) == 2 and x["score"] == pytest.approx(sum(x["scores"]) / 2) for x in trials)
    assert report["search"]["best"]["score"] == min(x["score"] for x in trials) < max(x["score"] for x in trials)
    assert read_config("out/best.yaml")["model"]["init_args"]["actor"]["class_path"] == "lightning_rl.MLP"


def test_a_search_whose_first_trials_fail_stops_and_goes_on_once_mended():
    def search():
        return lrl.sweep(TINY, {"data.env_kwargs.fault": "raise"}, search=LEVELS, trials=5, final_seeds=[1])

    with pytest.raises(lrl.RunError, match=r"first 4 runs all failed.*the dial broke"):
        search()
    Path("mended").touch()
    trials = search()["search"]["trials"]
    assert [trial.get("error") for trial in trials] == ["ZeroDivisionError: the dial broke"] * 4 + [None]


def gated_search(folder="out", trials=2, **options):
    return lrl.sweep(TINY, search=LEVELS, trials=trials, final_seeds=[1], folder=folder, **options)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_search_takes_its_runs_along_and_the_same_call_resumes_them():
    unbroken = gated_search("unbroken")
    dial.GATE.write_text(str(unbroken["search"]["trials"][1]["values"][LEVEL]))
    (victim := processes.CONTEXT.Process(target=gated_search)).start()
    try:
        (run,) = dial.waiting()
    finally:
        victim.kill()
        victim.join()
    dial.wait_until(lambda: has_ended(run))
    kept = Path("out/trial_0/seed_0/result.json").stat().st_mtime_ns
    assert lrl.load_model("out/trial_1/seed_0/checkpoints/last.ckpt").frames == 16
    dial.GATE.unlink()
    assert gated_search()["search"]["trials"] == unbroken["search"]["trials"]
    assert Path("out/trial_0/seed_0/result.json").stat().st_mtime_ns == kept
    resumed, whole = (Path(root, "trial_1/seed_0") for root in ("out", "unbroken"))
    assert toys.same_weights(*(lrl.load_model(run / "checkpoints/last.ckpt") for run in (resumed, whole)))
    assert '"cpu_seconds": null' in (resumed / "result.json").read_text()
    assert (resumed / "curve.json").read_text() == (whole / "curve.json").read_text()


def gated_seeds():
    return lrl.sweep(TINY, grid={LEVEL: [1.0, 2.0]}, seeds=[1])


def test_a_second_worker_does_the_other_runs_and_then_resumes_a_killed_worker_s():
    dial.GATE.write_text("1.0")
    (victim := processes.CONTEXT.Process(target=gated_seeds)).start()
    (first,) = dial.waiting()
    with ThreadPoolExecutor(1) as pool:
        try:
            survivor = pool.submit(gated_seeds)
            dial.wait_until(lambda: survivor.done() or Path(f"out/{LEVEL}=2.0/seed_1/result.json").exists())
            assert not survivor.done() and dial.waiting() == [first]
        finally:
            victim.kill()
            victim.join()
            dial.wait_until(lambda: has_ended(first))
            dial.GATE.unlink()
    resumed, whole = (group["runs"][0] for group in survivor.result()["groups"])
    assert (resumed["score"], resumed["frames"], resumed["cpu_seconds"]) == (worth(1), 32, None)
    assert whole["score"] == worth(2) and whole["cpu_seconds"] is not None


def test_sigterm_saves_the_runs_and_records_no_failure(capfd):
    def stop():
        dial.waiting()
        os.kill(os.getpid(), signal.SIGTERM)
        dial.wait_until(lambda: "Got SIGTERM" in Path("out/trial_0/seed_0/output.log").read_text())
        dial.GATE.unlink()

    dial.GATE.touch()
    threading.Thread(target=stop).start()
    with pytest.raises(SystemExit, match="143"):
        gated_search(trials=1)
    assert lrl.load_model("out/trial_0/seed_0/checkpoints/last.ckpt").frames == 24
    assert "The same command goes on" in capfd.readouterr().err
    assert [trial["state"] for trial in gated_search(trials=1)["search"]["trials"]] == ["complete"]


@pytest.mark.parametrize("shared", ["folder", "storage"])
def test_two_workers_share_one_study(shared):
    folders, storage = (["out", "out"], None) if shared == "folder" else (["here", "there"], "sqlite:///study.db")
    dial.GATE.touch()
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(gated_search, folder, trials=2, storage=storage) for folder in folders]
        dial.waiting(2)  # Each worker has one job, so each now has a trial.
        dial.GATE.unlink()
    one, other = (worker.result() for worker in workers)
    assert one["search"]["trials"] == other["search"]["trials"]
    assert len({trial["score"] for trial in one["search"]["trials"]}) == 2 == len(list(Path().glob("*/trial_*")))
    assert (one["groups"] == other["groups"]) == (shared == "folder")
    assert one["groups"][0]["mean"] == other["groups"][0]["mean"]


def test_another_host_s_trial_is_taken_over_only_when_it_falls_silent(monkeypatch):
    storage, now = optuna.storages.InMemoryStorage(), [0.0]
    monkeypatch.setattr(study.time, "monotonic", lambda: now[0])
    here, there = (study.Study(Path(name), storage, "shared", "max", True) for name in ("here", "there"))
    ranges = {"x": Choices([[1], [2], [3]])}
    theirs = there.claim(ranges, budget=1, seed=0)
    assert here.claim(ranges, 1, 0) is None
    now[0] += study.SILENCE_SECONDS + 1
    theirs.show_life()
    assert here.claim(ranges, 1, 0) is None
    now[0] += study.SILENCE_SECONDS + 1
    ours = here.claim(ranges, 1, 5)
    assert (ours.trial.number, ours.values) == (0, theirs.values) and len(here.trials(TrialState.RUNNING)) == 1


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("model.lrr: [1, 2]", "Did you mean 'lr'"),
        ("model.gamma: {low: 0.9, high: 1.5}", "gamma must be a finite number from 0 to 1, not 1.5"),
        ("model.batch_size: {low: 1.5, high: 4}", "batch_size must be a whole number"),
        ("model.lr: {low: 1e-2, high: 1e-3}", "low below high"),
        ("model.lr: {low: 0, high: 1, log: true}", "a low above 0"),
        ("model.lr: {low: 0.1, high: 1, step: 0.4}", "must lead from 0.1 to 1"),
        ("model.lr: {low: 0.1, high: 1, step: 1e-320}", "too small for its range"),
        ("model.lr: {low: 0.1, high: 1, step: 1e-30}", "too small for its range"),
        ("model.lr: {low: -1.5e+308, high: 1.5e+308}", "too wide"),
        ("model.lr: {low: tiny, high: 1}", "low end of model.lr"),
        ("model.lr: {low: 0.1, high: 1, logs: true}", "Did you mean 'log'"),
        ("model.lr: {min: 0.1, max: 1}", "Write a list of choices"),
        ("model.lr: []", "Write a list of choices"),
        ("", "Write a list of choices"),
        ("data.seed: [1, 2]", "Give --seeds"),
    ],
)
def test_a_bad_range_is_refused_before_anything_runs(command, written, said):
    Path("ranges.yaml").write_text(written)
    assert said in command.refusal("sweep", "--config", "tiny.yaml", "--search", "ranges.yaml")
    assert not Path("run").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted({*algorithms.__all__, "Federated"}))
def test_every_algorithm_takes_its_default_ranges(name):
    inner = {"model.algorithm": "TD3"} if name == "Federated" else {}
    offline = getattr(lrl, name).data_module == "TrajectoryDataModule"
    plan = Plan([{"model": name} | inner | {"data.source" if offline else "data.env": "unread"}])
    ranges = read_ranges("default", plan)
    assert len(ranges) >= 3 and ("model.algorithm.lr" if inner else "model.lr") in ranges
    for values in extremes(ranges):
        assert isinstance(build_value(plan.variant(values).settings["model"]), getattr(lrl, name))


@pytest.mark.parametrize("value", [math.nan, None, 0.5, "0.25", [64, 64], {"class_path": "GRU"}])
def test_any_choice_comes_back_from_the_study_s_file(value):
    ranges, opened = {"x": Choices([value])}, partial(study.Study, Path("out"), None, "name", "max", True)
    opened().claim(ranges, budget=1, seed=0).lock.release()
    resumed = opened().claim(ranges, budget=1, seed=0)
    assert resumed.trial.number == 0 and resumed.values["x"] is value


@pytest.mark.parametrize("written_on", [False, True])
def test_a_line_of_the_study_that_was_cut_off_does_no_harm(written_on):
    ranges, opened = {"x": Choices([1, 2, 3])}, partial(study.Study, Path("out"), None, "name", "max", True)

    def finish_one(worker):
        claimed = worker.claim(ranges, budget=9, seed=0)
        worker.study.tell(claimed.trial, claimed.trial.number)
        claimed.lock.release()

    def cut_off():
        with journal.open("a") as file:
            file.write(last[:20] + last * written_on)

    finish_one(opened())
    journal = Path("out/study.log")
    last = journal.read_text().splitlines(keepends=True)[-1]
    cut_off()
    finish_one(running := opened())
    if not written_on:  # Only a worker that knows nothing of this would write on after such a line.
        cut_off()
    finish_one(running)
    assert [trial.value for trial in opened().trials()] == [0, 1, 2]


def test_two_ends_in_a_list_are_warned_of():
    with pytest.warns(UserWarning, match="only 2 combinations"), pytest.raises(lrl.UsageError, match="above 0"):
        lrl.sweep(TINY, search={"model.lr": [0, 1e-2]})


def test_no_shipped_range_is_mistyped():
    for name, ranges in read_config(str(SHIPPED)).items():
        assert ranges.keys() - {"gamma"} <= argument_defaults(getattr(lrl, name)).keys()
