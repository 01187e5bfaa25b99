import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from tests import runs, toys


def test_evaluate_plays_repeatable_episodes_in_the_runs_env(command, last):
    report = command.report("evaluate", last, "--episodes", 5)
    assert (report["env"], report["episodes"], len(report["returns"])) == ("CartPole-v1", 5, 5)
    assert report["return"] == report["length"] == pytest.approx(np.mean(report["returns"]))
    assert command.report("evaluate", last, "--episodes", 5) == report
    assert command.report("evaluate", last, "--episodes", 5, "--seed", 1)["returns"] != report["returns"]
    assert command.report("evaluate", last, "--episodes", 5, "--stochastic")["returns"] != report["returns"]
    assert command("evaluate", last, "--max_episode_steps", 3) == 0 and "return: 3.00 ± 0.00" in command.out
    assert "Pendulum-v1" in command.refusal("evaluate", last, "--env", "Pendulum-v1")


def test_an_env_that_a_script_gave_has_to_be_named(command):
    runs.fit(runs.ppo(), runs.data(toys.Counting), root="run")
    assert "--env" in command.refusal("evaluate", runs.BEST)
    assert command.report("evaluate", runs.BEST, "--env", "tests.toys:Counting")["return"] == 7
    resume = ("fit", "--ckpt_path", runs.LAST, "--config", "run/config.yaml", "--data.total_frames", 96)
    assert "import path with --data.env" in command.refusal(*resume)
    assert command.report(*resume, "--data.env", "tests.toys:Counting")["frames"] == 96


def test_json_is_all_that_reaches_standard_output(command, monkeypatch):
    def noisy():
        print("a banner")
        return toys.Counting()

    monkeypatch.setitem(gym.registry, "Noisy-v0", gym.envs.registration.EnvSpec("Noisy-v0", noisy))
    assert command.report("evaluate", "--random", "--env", "Noisy-v0", "--env_kwargs", "{}")["return"] == 3
    assert "a banner" in command.err


def test_inspect_describes_an_env_and_the_algorithms_that_fit(command):
    report = command.report("inspect", "Pendulum-v1")
    assert report["step_limit"] == 200
    assert set(report["algorithms"]) == {"PPO", "REINFORCE", "DDPG", "TD3", "SAC", "XQC", "Distill"}
    assert command("inspect", "mpe2/simple_spread_v4", "--env_kwargs", "{N: 2}") == 0
    assert "agent_0, agent_1\n" in command.out and command.out.endswith("algorithms: MADDPG, MAPPO, QMIX, VDN\n")


def test_inspect_describes_a_checkpoint_under_any_name(command, last):
    report = command.report("inspect", last)
    assert (report["frames"], report["updates"], report["resumable"]) == (48, 12, True)
    assert (report["model"]["class_path"], report["data"]["init_args"]["env"]) == ("lightning_rl.PPO", "CartPole-v1")
    assert command("inspect", shutil.copy(last, "policy.pt")) == 0
    assert "after 48 frames and 12 updates\nmodel: PPO(actor=MLP(hidden_sizes=[8]" in command.out
    assert "no checkpoint file at best.ckpt" in command.refusal("inspect", "best.ckpt")


@pytest.mark.parametrize("name", ["my run", "my run/", "my run/checkpoints"])
def test_inspect_leads_from_a_runs_folder_to_its_checkpoint(command, last, name):
    Path("run").rename("my run")
    assert command.report("inspect", name)["checkpoint"] == "my run/checkpoints/best.ckpt"


@pytest.mark.parametrize("name", ["logs", "logs/", "absent/"])
def test_inspect_speaks_of_a_folder(command, name):
    Path("logs").mkdir()
    assert "folder" in (line := command.refusal("inspect", name)) and "env" not in line


def test_an_env_wins_over_a_folder_of_its_name(command):
    Path("CartPole-v1").mkdir()
    assert command.report("inspect", "CartPole-v1")["step_limit"] == 500
