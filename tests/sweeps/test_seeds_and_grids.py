import json
import os
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import lightning_rl as lrl
from lightning_rl.cli.sweep import describe
from lightning_rl.sweeps.plan import Plan, Variant
from lightning_rl.sweeps.processes import Processes, gpu_share
from tests import processes, toys
from tests.sweeps.dial import TINY, worth

pytestmark = pytest.mark.slow


def scores(report):
    return {group["label"]: [run.get("score") for run in group["runs"]] for group in report["groups"]}


def test_each_seed_is_the_run_that_fit_makes_and_is_scored_on_the_test_episodes(command):
    words = ["--config", "tiny.yaml", "--data.env", "tests.toys:Aim", "--trainer.logger", "CSVLogger"]
    words += ["--trainer.logger.save_dir", "tables"]
    report = command.report("sweep", *words, "--seeds", 4, 7, "--jobs", 2, "--episodes", 5)
    (group,) = report["groups"]
    first, second = group["runs"]
    alone = command.report("fit", *words, "--data.seed", 7, "--trainer.default_root_dir", "alone")
    model = lrl.load_model("run/seed_7/checkpoints/last.ckpt")
    assert toys.same_weights(model, lrl.load_model(alone["last"]))
    (tested,) = toys.trainer().test(model, lrl.RolloutDataModule(toys.Aim, seed=7, eval_episodes=5), verbose=False)
    assert second["score"] == pytest.approx(tested["eval/return"]) != first["score"]
    assert list(second["curve"]) == ["24", "48"] and second["curve"]["48"] == alone["eval/return"] != second["score"]
    assert group["mean"]["value"] == pytest.approx((first["score"] + second["score"]) / 2)
    assert group["mean"]["high"] - group["mean"]["value"] == pytest.approx(
        6.3531 * abs(first["score"] - second["score"]), rel=1e-4
    )
    assert json.loads(Path("run/summary.json").read_text()) == report
    assert Path(report["picture"]).read_bytes().startswith(b"\x89PNG")
    assert len(list(Path("tables").rglob("metrics.csv"))) == 3

    saved = Path("run/seed_7/result.json").stat().st_mtime_ns
    assert command("sweep", *words, "--seeds", 7, "--episodes", 5, "--trainer.enable_progress_bar", "true") == 0
    assert f"{second['score']:.4g}" in command.out and "5 fresh episodes" in command.out
    assert Path("run/seed_7/result.json").stat().st_mtime_ns == saved
    Path("run/seed_7/result.json").unlink()  # As if it had been killed between its last save and its score.
    (again,) = command.report("sweep", *words, "--seeds", 7, "--episodes", 5)["groups"][0]["runs"]
    assert again == second | {"cpu_seconds": None}
    line = command.refusal("sweep", *words, "--seeds", 7, "--episodes", 5, "--model.lr", 0.1)
    assert "model.lr was not set and is now 0.1" in line


def test_groups_are_compared_with_the_best_seed_by_seed():
    report = lrl.sweep(TINY, {"data.total_frames": 8}, grid={"data.env_kwargs.level": [1, 2]}, seeds=[1, 2])
    worse, best = report["groups"]
    assert (worse["difference"], best["difference"]) == (
        dict.fromkeys(("value", "low", "high"), worth(1) - worth(2)),
        None,
    )
    _, heading, _, last, _ = describe(report).splitlines()
    assert heading.endswith("difference from the best") and last.endswith("-6 [-6, -6]")


def test_a_small_model_s_result_does_not_depend_on_the_jobs(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for jobs in (1, 2):
        lrl.sweep(TINY, {"data.total_frames": 8}, seeds=[1], jobs=jobs, folder=f"jobs_{jobs}")
    assert toys.same_weights(*(lrl.load_model(f"jobs_{jobs}/seed_1/checkpoints/last.ckpt") for jobs in (1, 2)))


def test_failures_are_recorded_with_their_causes_and_tried_again():
    grid = {"data.env_kwargs.fault": ["raise", "die", "diverge", None]}
    settings = {"data.env_kwargs.level": 1, "model.normalize_rewards": False}
    report = lrl.sweep(TINY, settings, grid=grid, seeds=[1], jobs=2)
    raised, died, diverged, sound = (group["runs"][0] for group in report["groups"])
    assert raised["error"] == "ZeroDivisionError: the dial broke" and "SIGKILL" in died["error"]
    assert "Try a lower lr" in diverged["error"] and sound["score"] == worth(1)
    assert "in step" in Path(raised["folder"], "output.log").read_text()
    assert [(group["rank"], group["failed"]) for group in report["groups"]] == [(2, 1), (2, 1), (2, 1), (1, 0)]
    _, _, best, *others = describe(report).splitlines()
    assert "fault=null" in best and others[0].split()[1:] == ["failed"] * 3 and "the dial broke" in describe(report)

    Path("mended").touch()
    again = lrl.sweep(TINY, settings, grid={"data.env_kwargs.fault": ["raise"]}, seeds=[1])
    assert scores(again) == {"data.env_kwargs.fault=raise": [worth(1)]}
    assert not list(Path("out").rglob("version_*"))


def test_a_sweep_stops_if_its_first_runs_all_fail():
    with pytest.raises(lrl.RunError, match=r"first 4 runs all failed.*logs no eval/retrun. Did you mean 'eval/return'"):
        lrl.sweep(TINY, seeds=range(9), metric="eval/retrun")
    assert len(list(Path("out").rglob("result.json"))) == 4
    assert scores(lrl.sweep(TINY, {"data.info_keys": ["count"]}, seeds=[0], metric="eval/count")) == {"PPO": [2.0]}


def test_a_script_s_own_class_and_env_id_reach_the_runs(monkeypatch):
    script = vars(sys.modules["__main__"])
    monkeypatch.setitem(script, "Short", type("Short", (toys.Counting,), {"__module__": "__main__"}))
    monkeypatch.setitem(gym.registry, "Five-v0", gym.envs.registration.EnvSpec("Five-v0", lambda: toys.Counting(5)))
    monkeypatch.setitem(script, "Long", type("Long", (toys.Counting,), {"__module__": "__main__"}))
    long = gym.envs.registration.EnvSpec("Long-v0", "__main__:Long", kwargs={"length": 7})
    monkeypatch.setitem(gym.registry, "Long-v0", long)
    report = lrl.sweep(TINY, grid={"data.env": [script["Short"], "Five-v0", "Long-v0"]}, seeds=[1])
    assert scores(report) == {"data.env=__main__:Short": [3], "data.env=Five-v0": [5], "data.env=Long-v0": [7]}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--grid model.lrr 1 2", "Did you mean 'lr'"),
        ("--grid model.gamma 0.9 2", "gamma must be a finite number from 0 to 1"),
        ("--grid model PPO SAC", "SAC cannot learn discrete actions"),
        ("--grid model.lr 1e-3 0.001", "a value of model.lr twice"),
        ("--grid model.lr 1e-3 -1e-3", "lr must be a number above 0, not -0.001"),
        ("--grid model.lr", "needs a list of values"),
        ("--grid data.seed 1 2", "Give --seeds"),
        ("--grid model.lr 1 --grid model.lr 2", "names a key twice"),
        ("--grid model.lr 1 --search default", "not both"),
        ("--model.lr 1e-3 3e-4", "--grid model.lr 1e-3 3e-4"),
        ("--data.total_frames null", "Give --data.total_frames"),
        ("--seeds 1 1", "must all differ"),
        ("--seed 1 2", "Did you mean 'seeds'"),
        ("--jobs 0", "jobs must be a whole number of at least 1"),
        ("--trials 3", "Give --search"),
        ("--ckpt_path last.ckpt", "initial_weights"),
        ("--search default --seeds 1 2 --final_seeds 2 3", "uses seed 2"),
        ("--search absent.yaml", "no file of ranges"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(command, words, said):
    assert said in command.refusal("sweep", "--config", "tiny.yaml", *words.split())
    assert not Path("run").exists()


def test_somebody_else_s_folder_is_left_alone():
    Path("out/seed_2").mkdir(parents=True)
    Path("out/seed_2/notes.txt").write_text("mine")
    with pytest.raises(lrl.UsageError, match="was not made by a sweep"):
        lrl.sweep(TINY)
    assert [path.name for path in Path("out").rglob("*")] == ["seed_2", "notes.txt"]


def test_python_objects_become_settings_or_are_refused():
    data = lrl.RolloutDataModule(toys.Aim, total_frames=1e4, env_kwargs={"low": (2.0, 1.0), "offset": 5.0})
    settings = Plan([{"model": lrl.SAC(actor=lrl.GRU(8)), "data": data}]).variant({}).settings
    assert settings["model"]["init_args"]["actor"]["init_args"]["hidden_size"] == 8
    given = settings["data"]["init_args"]
    assert given["env"] == "tests.toys:Aim" and repr(given["total_frames"]) == "10000"
    assert repr(given["env_kwargs"]) == "{'low': {'python_type': 'tuple', 'value': [2.0, 1.0]}, 'offset': 5.0}"
    in_memory = lrl.TrajectoryDataModule({"observations": [0]})
    for layer in ({"data.env": lambda: None}, {"data.env_kwargs.kind": toys.Aim}, {"data": in_memory}):
        with pytest.raises(lrl.UsageError, match="must fit a config file"):
            Plan([layer])
    with pytest.raises(lrl.UsageError, match="initial_weights"):
        Plan([{"model": lrl.PPO().build(lrl.RolloutDataModule(toys.Aim).spaces)}])


def test_objects_need_no_keys_and_are_labelled_as_calls():
    plan = Plan([lrl.RolloutDataModule(toys.Aim), lrl.PPO()])
    variants = plan.grid({"model": [lrl.PPO(actor=lrl.GRU(8), lr=1e30), lrl.SAC(), lrl.TD3]})
    assert [x.label for x in variants] == ["model=PPO(actor=GRU(hidden_size=8), lr=1e+30)", "model=SAC()", "model=TD3"]
    assert variants[2].settings["data"]["init_args"]["env"] == "tests.toys:Aim"
    with pytest.raises(lrl.UsageError, match="not a Trainer"):
        Plan([toys.trainer()])


def test_a_grid_lays_classes_before_their_arguments_and_configs_below_flags():
    plan = Plan(["ppo/pendulum", {"data.total_frames": 7}])
    models = [x.settings["model"] for x in plan.grid({"model.tau": [0.5], "model": ["SAC", "TD3"]})]
    assert [model["class_path"] for model in models] == ["lightning_rl.SAC", "lightning_rl.TD3"]
    assert all(model["init_args"]["tau"] == 0.5 and model["init_args"]["gamma"] == 0.95 for model in models)
    (dqn,) = plan.grid({"config": ["dqn/cartpole"]})
    assert dqn.settings["model"]["class_path"] == "lightning_rl.DQN"
    assert (dqn.settings["data"]["init_args"]["env"], dqn.settings["data"]["init_args"]["total_frames"]) == (
        "CartPole-v1",
        7,
    )


@given(st.lists(st.text(max_size=300) | st.lists(st.integers()), min_size=2, max_size=2, unique_by=str))
@example(["a, b", "a,b"])
def test_different_values_get_different_plain_folder_names(values):
    one, other = (Variant({}, {"data.env": value}).folder_name for value in values)
    assert one != other and Path(one).name == one and len(one.encode()) < 255


def test_gpus_are_dealt_out_in_turn():
    gpus = ["4", "5", "6", "7"]
    assert [gpu_share(gpus, slot, "auto") for slot in (0, 1, 4)] == [["4"], ["5"], ["4"]]
    assert [gpu_share(gpus, slot, 2) for slot in (0, 1, 2)] == [["4", "5"], ["6", "7"], ["4", "5"]]
    assert gpu_share(gpus, 1, [0, 2]) == gpu_share(gpus, 1, -1) == gpu_share(gpus, 1, 9) == gpus


class GpusWhenUnpickled:
    """Unpickling imports the library, which is when a driver may read the visible GPUs."""

    def __reduce__(self):
        return os.getenv, ("CUDA_VISIBLE_DEVICES",)


def test_a_job_has_its_own_gpu_before_it_imports_anything(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert Processes(2, prelude=int).call(partial("{0}".format, GpusWhenUnpickled()), {}, log=None) == "4"


def imports_optuna():
    return callable(lrl.sweep) and "optuna" in sys.modules


def test_only_a_search_needs_optuna(monkeypatch):
    assert processes.in_child(imports_optuna) == (0, False)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(lrl.UsageError, match=r"optuna is not installed.*\[search\]"):
        lrl.sweep(TINY, search="default")
