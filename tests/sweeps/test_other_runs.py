"""Sweeps of offline runs and federations, and the benchmark that is a sweep."""

import json
from pathlib import Path

import numpy as np
import pytest

import lightning_rl as lrl
from benchmarks.scores import recipes
from lightning_rl.arguments import to_yaml
from lightning_rl.cli.sweep import describe
from tests import toys
from tests.sweeps.dial import TINY, worth

pytestmark = pytest.mark.slow

OFFLINE = {"model": lrl.BC(actor=lrl.MLP([16])), "data.source": "log.npz", "data.updates_per_epoch": 20}
OFFLINE |= {"trainer": {"accelerator": "cpu", "max_steps": 40, "default_root_dir": "out"}}


@pytest.fixture
def _log():
    """The best actions of `toys.Aim`."""
    goals = np.random.default_rng(0).uniform(-0.7, 0.7, (200, 2)).astype(np.float32)
    actions = np.float32([4, -0.05]) + goals * np.float32([2, 0.05])
    np.savez("log.npz", observations=goals, actions=actions, rewards=np.zeros(200), terminals=np.ones(200, bool))


@pytest.mark.usefixtures("_log")
def test_an_offline_search_with_no_env_finds_the_lowest_held_out_loss():
    report = lrl.sweep(
        OFFLINE, search={"model.lr": {"low": 1e-6, "high": 1e-2, "log": True}}, trials=2, final_seeds=[1]
    )
    assert (report["metric"], report["mode"]) == ("loss/validation", "min")
    slower, faster = sorted(report["search"]["trials"], key=lambda trial: trial["values"]["model.lr"])
    assert report["search"]["best"] == faster and faster["score"] < slower["score"]
    (run,) = report["groups"][0]["runs"]
    model = lrl.load_model(f"{run['folder']}/checkpoints/last.ckpt")
    chooser = lrl.load_model(f"out/trial_{faster['number']}/seed_0/checkpoints/last.ckpt")
    first, second = (lrl.TrajectoryDataModule("log.npz", scoring_half=half) for half in ("first", "second"))
    assert sorted([*first.validation[1], *second.validation[1]]) == list(lrl.TrajectoryDataModule("log.npz").split[1])
    for score, trained, data in ((faster["score"], chooser, first), (run["score"], model, second)):
        (validated,) = toys.trainer().validate(trained, data, verbose=False)
        assert score == pytest.approx(validated["loss/validation"])
    assert "scoring_half" not in Path("out/best.yaml").read_text()
    assert run["step_unit"] == "updates" and "Final loss/validation" in describe(report)


@pytest.mark.usefixtures("_log")
def test_a_search_needs_episodes_for_its_report_too():
    with pytest.raises(lrl.UsageError, match="two held-out episodes"):
        lrl.sweep(OFFLINE, {"data.validation_fraction": 0.005}, search="default")


@pytest.mark.usefixtures("_log")
def test_an_offline_run_with_an_env_is_scored_there():
    report = lrl.sweep(OFFLINE, {"data.eval_env": toys.Aim}, grid={"model.lr": [1e-6, 2e-2]}, seeds=[1], jobs=2)
    untrained, trained = (group["runs"][0] for group in report["groups"])
    assert report["metric"] == "eval/return" and trained["fresh_episodes"]
    assert untrained["score"] < -0.2 and trained["score"] > -0.05


@pytest.mark.usefixtures("_log")
def test_a_critic_s_loss_is_not_taken_for_a_score():
    with pytest.raises(lrl.UsageError, match=r"Nothing measures.*--data.eval_env"):
        lrl.sweep(OFFLINE, {"model": "IQL"}, search="default")


def test_a_federation_is_searched_and_scored_over_its_clients():
    client = lrl.DQN(critic=lrl.MLP([4]), batch_size=4, prefill_frames=4, updates_per_frame=1)
    data = {"env": TINY["data"]["env"], "client_env_kwargs": [{"level": 1}, {"level": 2}], "total_frames": 12}
    settings = {"model": lrl.Federated(client), "data": data, "trainer": TINY["trainer"]}
    ranges = {"model.algorithm.lr": {"low": 1e-4, "high": 1e-2}, "model.merge_interval": {"low": 2, "high": 4}}
    report = lrl.sweep(settings, search=ranges, trials=1, final_seeds=[1])
    (run,), drawn = report["groups"][0]["runs"], report["search"]["best"]["values"]
    assert run["score"] == (worth(1) + worth(2)) / 2 and run["metrics"]["eval/return/client_0"] == worth(1)
    trained = lrl.load_model(f"{run['folder']}/checkpoints/last.ckpt").arguments
    assert (trained["algorithm"].lr, trained["merge_interval"]) == tuple(drawn.values())


def test_the_score_benchmark_adds_seeds_and_starts_anew_when_the_recipe_changes():
    def measure(level, seeds):
        data = TINY["data"] | {"env_kwargs": {"level": level}}
        Path("dial.yaml").write_text(to_yaml(TINY | {"data": data}))
        recipes.measure("dial.yaml", seeds, jobs=1, runs=Path("runs"), results=Path("results"))
        saved = json.loads(Path("results/dial.json").read_text())
        return saved["random"], {seed: run["return"] for seed, run in saved["seeds"].items()}

    assert measure(1, [1]) == (worth(1), {"1": worth(1)})
    assert measure(1, [2]) == (worth(1), {"1": worth(1), "2": worth(1)})
    assert measure(2, [2]) == (worth(2), {"2": worth(2)})
