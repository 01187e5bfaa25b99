"""The benchmarks are too slow to run here, but must keep up with the package and the manual."""

import importlib
import itertools
import re
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl as lrl
from benchmarks import report
from benchmarks.peers import timing
from benchmarks.speed import calls, features, processes, rounds, tables, training
from benchmarks.speed.settings import FEATURES, WHOLE_RUN, WORKLOADS
from benchmarks.stored_runs import quiet_trainer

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


def test_a_lap_starts_after_the_warm_up_and_lasts_its_seconds(monkeypatch):
    monkeypatch.setattr(timing, "_read", lambda frames: timing.Reading(frames, frames / 100, frames / 200))
    watch = timing.Stopwatch(warmup_frames=150, seconds=2)
    assert [watch.mark(frames) for frames in (0, 100, 200, 300, 300, 400)] == [False] * 5 + [True]
    assert watch.lap() == {"frames": 200, "seconds": 2, "cpu_seconds": 1}


def test_our_side_is_marked_when_it_logs_and_stops_after_its_lap():
    # It logs after every 10 updates, which 40 frames earn. The first update comes at frame 64.
    changes = {"random_frames": 64, "total_frames": 20_000, "compile": False}
    watch = timing.Stopwatch(warmup_frames=120, seconds=0)
    training.train(WORKLOADS["dqn_cartpole"] | changes, watch, log_every_n_steps=10)
    assert watch.lap()["frames"] == 40


LAPS = """
from benchmarks.peers.timing import Turns
turns = Turns({"warmup_frames": 1, "lap_seconds": 0})
for frames in (0, 1, 3, 7):
    print("chatter", end="")
    turns.mark(frames)
"""


def test_a_process_makes_one_lap_at_each_turn_and_its_early_end_is_an_error():
    laps = processes.laps(processes.python(processes.CHECKOUT, "-c", LAPS))
    assert [lap["frames"] for lap in itertools.islice(laps, 2)] == [2, 4]
    with pytest.raises(processes.FailedError, match="over before its last lap"):
        next(laps)


def test_a_stopped_benchmark_goes_on_and_a_failed_row_holds_up_no_other(tmp_path):
    measured = []

    def lap(name):
        measured.append(name)
        assert measured != ["a", "a"]
        return {"seconds": 1.0, "cpu_seconds": 1.0}

    def measure(*names):
        args = rounds.make_parser("", "ab", "").parse_args([*names, "--rounds=2", f"--results={tmp_path}/r.json"])
        return rounds.measure(args, "ab", lambda name: {"side": rounds.repeat(lap, name)})

    with pytest.raises(SystemExit, match=r"failed: a$"):
        measure()
    assert {name: len(row["rounds"]) for name, row in measure().items()} == {"a": 2, "b": 2}
    measure("b")
    assert "".join(measured) == "aabb" + "aa" + "bb"


def stored(**rates):
    laps = [
        {side: {"frames": x, "seconds": 1} for side, x in zip(rates, each, strict=True)}
        for each in zip(*rates.values(), strict=True)
    ]
    return {"processor": "", "rounds": laps}


def test_a_multiple_is_the_median_over_the_rounds():
    results = {"sac_pendulum": stored(run_rltools=[100, 200, 400], compiled=[300, 300, 800])}
    assert tables.peer_table(results).endswith("| RLtools | 200 | 2.00 (1.50 to 3.00) |  |  |")


def test_a_features_gain_is_compared_with_its_plain_algorithms():
    results = {"sac": stored(eager=[100], compiled=[800]), "hindsight": stored(eager=[50], compiled=[300])}
    assert tables.feature_table(results).endswith("| 50.0 | 300 | 6.00 | 75% of SAC's |")
    assert list(features.ROWS) == list(FEATURES)


def test_the_manual_has_the_stored_speeds():
    page = (ROOT / "docs" / "results.md").read_text()
    for name, content in report.speed_sections().items():
        assert f"<!-- {name} -->\n{content}\n<!-- /{name} -->" in page, "Run python -m benchmarks.report."


def test_the_peers_whole_run_has_our_default_sizes():
    model = lrl.TD3()
    network = lrl.MLP(tuple(WHOLE_RUN["hidden_sizes"]), WHOLE_RUN["activation"])
    assert repr(model.actor_network) == repr(model.critic_network) == repr(network)
    for name in ("lr", "gamma", "tau"):
        assert getattr(model, name) == WHOLE_RUN[name]
    assert model.updates_per_frame == WHOLE_RUN["updates_per_rollout"]
    sizes = []
    watch = LambdaCallback(on_train_batch_start=lambda trainer, model, batch, index: sizes.append(len(batch)))
    data = lrl.RolloutDataModule(WHOLE_RUN["env"], total_frames=8, eval_episodes=0)
    quiet_trainer(callbacks=[watch]).fit(model, data)
    assert set(sizes) == {WHOLE_RUN["batch_size"]}


def test_a_frame_of_sac_makes_one_training_step():
    settings = calls.SETTINGS["SAC"] | {"random_frames": 8, "batch_size": 8, "frames_per_epoch": 12}
    counts = [times for _, name, times in calls.count(settings) if name.endswith(".training_step")]
    assert counts == [1]
