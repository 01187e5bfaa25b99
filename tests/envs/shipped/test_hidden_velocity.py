import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lightning_rl.envs.shipped  # noqa: F401

TASKS = [
    ("lightning_rl/CartPoleNoVelocity-v0", "CartPole-v1", [0, 2]),
    ("lightning_rl/PendulumNoVelocity-v0", "Pendulum-v1", [0, 1]),
]


@pytest.mark.parametrize(("hidden_id", "full_id", "visible"), TASKS)
def test_is_the_full_task_without_its_velocities(hidden_id, full_id, visible):
    hidden, full = gym.make(hidden_id), gym.make(full_id)
    assert hidden.spec.max_episode_steps == full.spec.max_episode_steps
    full.action_space.seed(0)
    for seed in (3, None):
        np.testing.assert_array_equal(hidden.reset(seed=seed)[0], full.reset(seed=seed)[0][visible])
        done = False
        while not done:
            action = full.action_space.sample()
            observation, *outcome = hidden.step(action)
            full_observation, *full_outcome = full.step(action)
            np.testing.assert_array_equal(observation, full_observation[visible])
            assert outcome == full_outcome
            done = outcome[1] or outcome[2]


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("env_id", [task[0] for task in TASKS])
def test_passes_the_env_checker(env_id, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    check_env(gym.make(env_id).unwrapped)
