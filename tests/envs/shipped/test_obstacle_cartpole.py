import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lightning_rl.envs.shipped import obstacle_view
from lightning_rl.envs.shipped.obstacle_cartpole import ObstacleCartPole
from lightning_rl.envs.shipped.obstacle_world import State, infeasible
from lightning_rl.errors import UsageError

ID = "lightning_rl/ObstacleCartPole-v0"


def play(env, policy, seed=0):
    observation, _ = env.reset(seed=seed)
    total, terminated, truncated = 0.0, False, False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, info = env.step([policy(observation)])
        assert observation in env.observation_space
        total += reward
    return total, info


@pytest.mark.filterwarnings("error::UserWarning:gymnasium")
def test_passes_the_env_checker_in_every_render_mode(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    check_env(gym.make(ID).unwrapped)


def test_the_goal_pays_the_distance_and_a_bonus():
    total, info = play(gym.make(ID, obstacles=[]), lambda _: 1)
    assert info == {"collision": False, "is_success": True}
    assert total == pytest.approx(4 + 20, abs=0.045)


def test_leaving_the_track_costs_the_distance_and_a_penalty():
    total, info = play(gym.make(ID, obstacles=[]), lambda _: -1)
    assert info == {"collision": True, "is_success": False}
    assert total == pytest.approx(-1 - 10, abs=0.025)


def test_holding_the_pole_tilted_clears_drawn_layouts():
    def lean_forward(observation):
        angle, turning = math.atan2(observation[3], observation[2]), 2 * observation[4]
        return 0.49 * math.tan(angle) + 3 * (angle - 1.0) + 1.5 * turning

    env = gym.make(ID)
    assert all(play(env, lean_forward, seed)[1]["is_success"] for seed in range(30))


def test_a_fast_pole_cannot_jump_a_corner_within_a_step():
    env = ObstacleCartPole(obstacles=[(4, 4.9)])
    env.state = State(1.0, 40, 0.2, 2)
    assert not infeasible([1.0, 3.0], [0.2, 0.3], env.obstacles).any()
    assert env.step([0])[4]["collision"]


def test_the_observation_shows_the_next_two_obstacles():
    env = ObstacleCartPole(obstacles=[(15, 4.5), (-10, 4.5), (0, -3.5)])

    def seen(position):
        env.state = State(position, 0, math.pi / 2, 0)
        return env._observe()[5:].tolist()

    assert seen(-20) == pytest.approx([0.5, 0.8, 1, -0.8])
    assert seen(2) == pytest.approx([-0.1, -0.8, 0.65, 0.8])
    assert seen(10) == pytest.approx([0.25, 0.8, 1, 0])


def test_layouts_follow_the_reset_seed_unless_they_have_their_own():
    def layout(seed, **arguments):
        env = ObstacleCartPole(**arguments)
        env.reset(seed=seed)
        return env.obstacles

    assert layout(0) == layout(0) != layout(1)
    assert layout(0, obstacle_seed=5) == layout(1, obstacle_seed=5) != layout(0, obstacle_seed=6)
    assert len(layout(0, num_obstacles=5)) == 5


def test_frames_need_no_screen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "none-such")
    env = gym.make(ID, obstacles=[(10, 4.5)], render_mode="rgb_array")
    env.reset(seed=0)
    frame = env.render()
    assert tuple(frame[112 - 4 * 16, 512 + 10 * 16]) == obstacle_view.OBSTACLE
    assert tuple(frame[112 - 8, 512 - 20 * 16]) == obstacle_view.POLE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obstacles": [1, 2]}, r"\[x, y\] centres"),
        ({"obstacles": [[1, 2], [3]]}, r"\[x, y\] centres"),
        ({"obstacles": [[0, math.nan]]}, "finite"),
        ({"obstacles": [[-20, 3]]}, "at the start"),
        ({"obstacles": [], "obstacle_seed": 1}, "Give one"),
        ({"num_obstacles": -1}, "num_obstacles"),
        ({"render_mode": "ansi"}, "rgb_array"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        ObstacleCartPole(**arguments)


@pytest.mark.parametrize("action", [[np.nan], [0, 1]])
def test_a_bad_action_is_refused(action):
    with pytest.raises(UsageError, match="one number"):
        ObstacleCartPole().step(action)
