import argparse
import json
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from lightning_rl.cli import plot
from lightning_rl.errors import UsageError
from lightning_rl.results.curves import Panel, draw_curves


def command(*words):
    parser = argparse.ArgumentParser()
    plot.add_arguments(parser)
    return json.loads(json.dumps(plot.run(parser.parse_args(map(str, words))), allow_nan=False))


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_folder_alone_gives_a_picture_and_the_final_scores(tmp_path, write_run):
    for seed, score in enumerate([0, 1, 3, 100]):
        write_run(f"ppo{seed}", {"eval/return": {10: 500, 20: score}}, seed=seed)
    write_run("young", {"train/return": {1: 0}})
    report = command(tmp_path)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    (group,) = report["groups"]
    assert (group["mean"]["value"], group["interquartile_mean"]["value"]) == (26, 2)
    text = plot.describe(report)
    assert "Pendulum-v1  PPO    4     20 frames  26 [" in text
    assert "young: it logged no eval/return" in text
    assert "share a seed" not in text


FAILURES = {
    "not finite": {"eval/return": {10: 500, 20: float("nan")}},
    "crashed": {"eval/return": {10: 500}, "run/failed": {15: 1}},
    "crashed before an evaluation": {"run/failed": {5: 1}},
}


@pytest.mark.slow
@pytest.mark.parametrize("scalars", FAILURES.values(), ids=FAILURES)
def test_a_seed_that_failed_is_not_left_out_and_its_group_comes_last(tmp_path, write_run, scalars):
    write_run("bold0", scalars, lr=1.0)
    write_run("bold1", {"eval/return": {10: 500, 20: 500}}, seed=1, lr=1.0)
    write_run("calm", lr=2.0)
    report = command(tmp_path, "-o", tmp_path / "out.svg")
    calm, bold = report["groups"]
    assert (calm["mean"]["value"], bold["mean"], bold["failed"]) == (2, None, 1)
    assert "bold0 failed" in plot.describe(report) and "lr=1 (1 failed)" in (tmp_path / "out.svg").read_text()


def test_a_run_that_was_resumed_after_a_crash_has_not_failed(write_run, write_events):
    folder = write_run("a", {"eval/return": {10: 1}, "run/failed": {15: 1}})
    assert command(folder)["groups"][0]["failed"] == 1
    write_events(folder, {"eval/return": {20: 7}})
    assert command(folder)["groups"][0]["mean"]["value"] == 7


def test_a_group_with_a_failed_run_has_no_mean_curve():
    (axes,) = draw_curves(Panel({"a": [([1, 2], [0, 2]), ([1, 2], [2, 4])]}, failed={"a": 1})).axes
    assert lines(axes) == [[[1, 0], [2, 2]], [[1, 2], [2, 4]]] and not axes.collections


def test_offline_runs_get_a_panel_of_updates_and_repeated_seeds_a_note(tmp_path, write_run):
    write_run("online")
    write_run("online/version_1")
    write_run("online/version_2", {"eval/return": {10: 1.0, 20: 4.0}})
    write_run("offline", model="BC", data="TrajectoryDataModule")
    report = command(tmp_path, "-o", tmp_path / "new/out.svg")
    picture = (tmp_path / "new/out.svg").read_text()
    assert "<!-- frames -->" in picture
    assert "<!-- updates -->" in picture
    assert "Runs of PPO share a seed" in plot.describe(report) and "version_1: it repeats" in plot.describe(report)
    assert report["groups"][0]["mean"]["value"] == 3


def test_dollar_signs_stay_text(tmp_path, write_run):
    for name, site in [("a", "${SITE}_$ID"), ("b", "$x^2$")]:
        write_run(name, {"cost/$_$": {1: 1.0}}, env="$Plant_$-v0", site=site)
    report = command(tmp_path, "--metric", "cost/$_$", "-o", tmp_path / "out.pdf")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        command(tmp_path, "--metric", "cost/$_$", "-o", tmp_path / "out.svg")
    drawn = {text.text for text in ElementTree.parse(tmp_path / "out.svg").findall(".//{*}text")}
    for text in ("PPO, site=${SITE}_$ID", "PPO, site=$x^2$", "$Plant_$-v0", "cost/$_$"):
        assert text in drawn
        assert text in plot.describe(report)


def test_training_returns_serve_when_nothing_was_evaluated(tmp_path, write_run):
    write_run("a", {"train/return": {10: 1, 20: 2}, "time/seconds": {10: 1, 20: 2}})
    assert command(tmp_path, "--x", "time", "-o", tmp_path / "out.svg")["metric"] == "train/return"
    assert "<!-- seconds -->" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "absent is not a folder"),
        (["empty"], "No TensorBoard events"),
        (["silent"], "logged nothing yet"),
        (["a", "--metric", "eval/retrun"], "Did you mean 'eval/return'"),
        (["a", "--x", "time"], "--x frames"),
        (["a", "-o", "out.txt"], r"\.png, \.svg"),
        (["a", "-o", "a/config.yaml/out.png"], "Choose another place"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, monkeypatch, write_run, words, message):
    write_run("a")
    write_run("silent", {})
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        command(*words)


def test_the_advice_on_a_missing_metric_or_time_works(write_run):
    folder = write_run("a", {"loss/total": {1: 2.0}})
    with pytest.raises(UsageError, match="Give --metric one of: loss/total"):
        command(folder)
    with pytest.raises(UsageError, match="Plot with --x frames"):
        command(folder, "--metric", "loss/total", "--x", "time")
    assert command(folder, "--metric", "loss/total", "--x", "frames")["groups"][0]["mean"]["value"] == 2


def test_a_short_run_ends_the_mean_without_hiding_the_longer_one():
    (axes,) = draw_curves(Panel({"a": [([1, 2], [0, 2]), ([1, 2, 3], [2, 4, 9])]})).axes
    assert lines(axes) == [[[1, 1], [2, 3]], [[2, 4], [3, 9]]]
    edges = sorted(set(axes.collections[0].get_paths()[0].vertices[:, 1]))
    assert edges == pytest.approx([1 - 12.7062, 3 - 12.7062, 1 + 12.7062, 3 + 12.7062], abs=1e-3)


def test_runs_that_share_no_stretch_are_drawn_apart():
    (axes,) = draw_curves(Panel({"a": [([1], [5]), ([2, 3], [6, 7])]})).axes
    assert lines(axes) == [[[1, 5]], [[2, 6], [3, 7]]]
    assert axes.lines[0].get_marker() == "o"


def test_a_label_keeps_its_colour_across_panels():
    runs = [([1, 2], [1, 2])]
    first, second = draw_curves(Panel({"a": runs, "b": runs}), Panel({"b": runs})).axes
    assert first.lines[0].get_color() != first.lines[1].get_color() == second.lines[0].get_color()


def test_reading_and_drawing_need_neither_torch_nor_lightning(write_run):
    code = (
        "import sys; from lightning_rl.results import curves, runs;"
        "runs.find_runs(sys.argv[1:]); sys.exit(bool({'torch', 'lightning'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code, write_run("a")], check=True)
