"""The suite for default arguments, on budgets that take a moment."""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import lightning_rl as lrl
from benchmarks.scores import defaults, suite
from benchmarks.scores.units import TASK_REWARD, RandomUnits
from tests import processes, toys  # noqa: F401  (so that a sweep uses the tests' fork server)


@pytest.mark.slow
def test_every_row_has_an_env_that_its_algorithm_fits():
    spaces = {}
    for row in suite.rows():
        key = (row.env, str(row.env_kwargs))
        spaces[key] = spaces.get(key) or lrl.RolloutDataModule(row.env, env_kwargs=row.env_kwargs).spaces
        assert getattr(lrl, row.algorithm).misfit(spaces[key]) is None
    assert [len(defaults.choose_rows([name], "plain")) for name in ("PPO", "DQN", "SAC", "TD3")] == [11, 5, 7, 7]


@pytest.mark.parametrize("seed", range(3))
def test_random_units_leave_the_task_as_it_is(seed):
    plain, other = gym.make("Pendulum-v1"), RandomUnits(gym.make("Pendulum-v1"), seed, shift_reward=True)
    plain.reset(seed=0), other.reset(seed=0)
    low, high = other.action_space.low, other.action_space.high
    steps = [(plain.step(np.float32([4 * x - 2])), other.step(low + x * (high - low))) for x in np.linspace(0, 1, 30)]
    own, theirs = (np.array([[*step[0], step[1]] for step in side]) for side in zip(*steps, strict=True))
    assert [step[4][TASK_REWARD] for _, step in steps] == pytest.approx(own[:, -1], abs=1e-3)
    for one, changed in zip(own.T, theirs.T, strict=True):
        assert np.corrcoef(one, changed)[0, 1] == pytest.approx(1, abs=1e-4)
        assert changed.std() != pytest.approx(one.std(), rel=0.01)
    assert not other.observation_space.is_bounded("above")


def test_a_reward_is_shifted_only_where_that_keeps_the_task():
    assert RandomUnits(toys.Match(), 0).reward_shift == 0
    shifted = RandomUnits(toys.Match(), 0, shift_reward=True)
    shifted.reset(seed=0)
    with pytest.raises(ValueError, match="would change the task"):
        shifted.step(0)


def test_the_table_has_capped_scores_and_marks_what_did_not_learn():
    def run(task, side, seed, earned, **more):
        return {"algorithm": "DQN", "task": task, "side": side, "seed": seed, "return": earned} | more

    runs = [run("cartpole", "plain", 2, 20, not_learned="So.", commit="abc"), run("cartpole", "plain", 1, 260)]
    runs += [run("taxi", "plain", 1, 9), run("cartpole", "peer", 1, 68)]
    assert suite.score_table({"random": {"cartpole": 20, "taxi": -200}, "runs": runs}).splitlines()[2:] == [
        "| DQN | cartpole | 50k | 0.25 | 1: 260, 2: 20† | 500 |  | 0.10 (1: 68) |",
        "| DQN | taxi | 100k | 1.00 | 1: 9 | 8 |  |  |",
        "| **DQN** | Mean of 2 of 5 tasks |  | **0.62** |  |  |  |  |",
        "",
        "Our runs are of commit abc. A run with a † said that it had not learned.",
    ]
    assert suite.score_table(suite.Results(Path("none.json")).read()) == ""


@pytest.mark.slow
def test_runs_are_stored_once_and_again_when_a_default_changes(monkeypatch, capsys):
    def benchmark(*words):
        monkeypatch.setattr(sys, "argv", ["defaults", "SAC", "pendulum", "--results=r.json", "--seeds", "1", *words])
        defaults.main()
        return capsys.readouterr().out.count("s of CPU")

    monkeypatch.setitem(suite.TASKS, "pendulum", replace(suite.TASKS["pendulum"], replay_frames=4, episodes=2))
    monkeypatch.setattr(defaults, "RANDOM_EPISODES", 2)
    results = suite.Results(Path("r.json"))
    assert benchmark("--units", "--model", "lr=0.01", "--data", "eval_episodes=1") == 1 and not results.path.exists()
    assert benchmark("--units") == 1
    (run,) = results.read()["runs"]
    assert -2000 < run["return"] < -500 and "too short" in run["not_learned"] and run["commit"]
    assert results.read()["defaults"][run["defaults"]]["tau"] == lrl.SAC().tau
    assert benchmark("--units") == 0

    job = defaults.Job(defaults.choose_rows(["SAC", "pendulum"], "units")[0], "units", 1)
    with results.changing() as saved:
        del saved["defaults"][run["defaults"]]["tau"]
        assert defaults.is_stored(saved, job)
        saved["defaults"][run["defaults"]]["tau"] = 0.123
        assert not defaults.is_stored(saved, job)
