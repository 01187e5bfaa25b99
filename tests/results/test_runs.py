import pytest

from lightning_rl.errors import UsageError
from lightning_rl.results.runs import find_runs, group_runs


def test_a_nested_run_keeps_its_own_logs_and_is_found_once(tmp_path, write_run):
    outer = write_run("a", {"eval/return": {10: 1.0}})
    inner = write_run("a/version_1", {"eval/return": {5: 7.0}})
    runs = find_runs([tmp_path, outer, inner])
    assert [(run.folder, run.scalars["eval/return"]) for run in runs] == [(outer, {10: 1.0}), (inner, {5: 7.0})]


def test_a_resume_replaces_what_was_logged_after_its_checkpoint(write_run, write_events):
    folder = write_run("a", {"eval/return": {10: 1, 20: 2, 30: 3, 40: 4}, "train/return": {20: 2, 25: 2, 35: 3}})
    write_events(folder, {"hp_metric": {0: -1}, "train/return": {20: 8}, "eval/return": {30: 9}})
    write_events(folder, {})
    assert find_runs([folder])[0].scalars == {"eval/return": {10: 1, 20: 2, 30: 9}, "train/return": {20: 8}}


def test_large_steps_stay_exact_and_half_written_or_nan_points_are_dropped(tmp_path, write_events):
    file = write_events(tmp_path, {"eval/return": {1: float("nan"), 2**24 + 1: 5.0, 2**25: 6.0}})
    file.write_bytes(file.read_bytes()[:-9])
    assert find_runs([tmp_path])[0].scalars == {"eval/return": {2**24 + 1: 5.0}}


def test_csv_logs_beneath_a_run_are_joined_in_order_of_version(write_run):
    folder = write_run("a", {})
    for version, rows in [(2, "1,10,\n,10,0.5\n2,20,\n"), (10, "7,20,\n8,30,\n9,4")]:
        (logs := folder / f"lightning_logs/version_{version}").mkdir(parents=True)
        (logs / "metrics.csv").write_text("eval/return,step,loss/actor\n" + rows)
    (run,) = find_runs([folder])
    assert run.scalars == {"eval/return": {10: 1, 20: 7, 30: 8}, "loss/actor": {10: 0.5}}


def test_time_is_interpolated_at_the_metrics_steps(write_run):
    folder = write_run("a", {"eval/return": {10: 1, 30: 2}, "time/seconds": {0: 0, 20: 4, 30: 9}})
    assert find_runs([folder])[0].curve("eval/return", against_time=True).x.tolist() == [2, 9]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.yaml", b"model: [", "not a YAML mapping"),
        ("metrics.csv", b"name,score\nx,1\n", "step column"),
        ("events.out.tfevents.1", b"\x02" + bytes(11) + b"\xff" * 6, "damaged"),
    ],
)
def test_a_bad_file_is_named(write_run, name, content, message):
    folder = write_run("a", {})
    (folder / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        find_runs([folder])


def sizes(folder):
    return {label: len(runs) for label, runs in group_runs(find_runs([folder])).items()}


def test_seeds_folders_and_reporting_do_not_split_a_group(tmp_path, write_run):
    write_run("a", seed=0, batch_size=100)
    write_run("b", seed=1, batch_size=100.0, ckpt_path="last.ckpt", trainer={"enable_progress_bar": False})
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "c"}}
    write_run("c", seed=2, batch_size=100, trainer={"logger": logger, "callbacks": [{"class_path": "RichProgressBar"}]})
    assert sizes(tmp_path) == {"PPO": 3}


def test_arguments_that_no_longer_exist_do_not_split_a_group(tmp_path, write_run):
    write_run("stored", model="SAC", seed=0, noise="gaussian", noise_std=0.2, ou_theta=0.15, output_penalty=None)
    write_run("new", model="SAC", seed=1)
    assert sizes(tmp_path) == {"SAC": 2}


def test_labels_name_only_what_differs_among_the_same_classes(tmp_path, write_run):
    write_run("a", lr=0.1, gamma=0.9)
    write_run("b", lr=0.2, gamma=0.9)
    write_run("c", lr=0.2, gamma=0.9, actor={"class_path": "lightning_rl.GRU", "init_args": {"hidden_size": 8}})
    write_run("d", model="DDPG", lr=0.3, tau=0.1)
    assert list(sizes(tmp_path)) == ["PPO, actor=None, lr=0.1", "PPO, actor=None, lr=0.2", "PPO, actor=GRU", "DDPG"]


def test_a_long_label_gives_way_to_the_fewest_settings_that_tell_its_group(tmp_path, write_run):
    for name, size in (("a", 1), ("b", 2)):
        write_run(name, lr=size / 10, **dict.fromkeys(["update_epochs", "rollout_steps", "batch_size"], size))
    write_run("c", model="DDPG", lr=0.3)
    assert list(sizes(tmp_path)) == ["PPO, lr=0.1, +3 more", "PPO, lr=0.2, +3 more", "DDPG"]
    (first, *_) = find_runs([tmp_path])
    assert first.shared_settings["model.update_epochs"] == 1 and "seed_everything" not in first.shared_settings


def test_runs_without_a_config_stand_alone(tmp_path, write_events):
    for name in ("a/version_0", "b/version_0"):
        write_events(tmp_path / name, {"eval/return": {1: 1.0}})
    assert sizes(tmp_path) == {"a/version_0/": 1, "b/version_0/": 1}
