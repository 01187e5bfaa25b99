import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.datasets import read_trajectories

ROOT = Path(__file__).parents[3]
RECIPES = sorted(
    path for name in ("bc", "decision_transformer", "iql", "td3bc") for path in (ROOT / "configs" / name).glob("*.yaml")
)


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Run the command in an empty folder, and return its report or, if it was refused, its message."""
    monkeypatch.chdir(tmp_path)

    def run(words, *more):
        capfd.readouterr()
        status = main([*words.split(), *map(str, more), "--json"])
        output, errors = capfd.readouterr()
        return errors.splitlines()[-1] if status else json.loads(output)

    return run


def random_log(env_id):
    env = gym.make(env_id)
    env.action_space.seed(0)
    return [
        {
            "observations": np.stack([env.reset(seed=episode * 3 + step)[0] for step in range(3)]),
            "actions": np.stack([env.action_space.sample() for _ in range(3)]),
            "rewards": np.full(3, episode),
        }
        for episode in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_recipe_trains_from_a_local_file(recipe, command):
    env = yaml.safe_load(recipe.read_text())["data"]["init_args"]["eval_env"]
    Path("log.pkl").write_bytes(pickle.dumps(random_log(env)))
    short = "--trainer.max_steps 1 --model.batch_size 2 --data.eval_episodes 1 --data.eval_max_episode_steps 2"
    report = command(f"fit --data.source log.pkl {short} --model.compile false --trainer.logger false --config", recipe)
    assert (report["updates"], report["eval/length"]) == (1, 2)
    assert ("eval/normalized_score" in report) == (env != "CartPole-v1")


@pytest.fixture
def constant_policy(fit):
    """A checkpoint of a policy that pushes with 0.5, trained with no env on a log whose actions span 0.5 to 1.5."""
    log = [{"obs": np.zeros((2, 3)), "actions": [0.5, 1.5], "rewards": [0, 0]}]
    model = lrl.BC(lrl.MLP([]), lr=1e-9)
    model.build(lrl.TrajectoryDataModule(log).spaces).actor.tower.head.bias.data.fill_(-1)
    model.actor.tower.head.weight.data.zero_()
    return fit(model, log, 1).checkpoint_callback.best_model_path


@pytest.mark.parametrize("output", ["set.pkl", "set-v0"])
def test_collect_records_the_steps_that_the_env_took(output, constant_policy, command):
    words = f"collect {constant_policy} --env Pendulum-v1 --max_episode_steps 50 --episodes 25 --noise 0.1 -o {output}"
    report = command(words)
    assert report == command(f"inspect {output}")
    data = read_trajectories(output)
    assert data.lengths.tolist() == [50] * 25
    assert (data.actions.mean(), data.actions.std()) == pytest.approx((0.5, 0.2), abs=0.02)
    cos, sin, speed = data.observations[()].T
    np.testing.assert_allclose(
        -data.rewards, np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * data.actions[:, 0] ** 2, atol=1e-4
    )
    assert "exists already" in command(words)


def test_evaluate_keeps_the_logs_units_in_an_env_with_other_bounds(logged, fit, command):
    log = logged(lambda level, seen, generator: np.array([0.4 + 0.2 * (len(seen) == 5)]), episodes=2)
    for episode in log:
        episode["observations"] *= 0
    checkpoint = fit(
        lrl.BC(lrl.MLP([]), observation_scaling="none", lr=1e-9), log, 1
    ).checkpoint_callback.best_model_path
    report = command(f"evaluate {checkpoint} --env MountainCarContinuous-v0 --max_episode_steps 1")
    # An untrained policy gives the middle of the log's range, and this env charges a tenth of its square.
    assert report["return"] == pytest.approx(-0.1 * 0.5**2, rel=0.01)


def test_inspect_takes_the_reading_options(command):
    Path("log.txt").write_text("Run;Level;Valve;Yield\n1;2;0,5;1,5\n2;3;0,25;2\n")
    assert command("inspect log.txt").startswith("error: log.txt: no column for the observations")
    columns = "{episode: run, observations: level, actions: valve, rewards: yield}"
    report = command("inspect log.txt --columns", columns)
    figures = [report[key] for key in ("episodes", "steps", "return_min", "return_mean", "return_max", "action_max")]
    assert figures == [2, 2, 1.5, 1.75, 2, 0.5]
    assert "over the limit" in command("inspect log.txt --max_gigabytes 1e-9 --columns", columns)
    assert "no such file" in command("inspect missing.h5")
