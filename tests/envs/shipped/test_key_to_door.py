import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lightning_rl as lrl
import lightning_rl.envs.shipped

ID = "lightning_rl/KeyToDoor-v0"


def towards(observation):
    down, right = observation[-2:]
    return int(down > 0) if down else 2 + int(right > 0)


def away(observation):
    return towards(observation) ^ 1


def play(env, seed, in_key_room, in_door_room):
    seen, rewards, ended = [env.reset(seed=seed)[0]], [], False
    while not ended:
        action = in_key_room(seen[-1]) if seen[-1][0] else in_door_room(seen[-1]) if seen[-1][2] else 0
        observation, reward, ended, truncated, info = env.step(action)
        assert env.observation_space.contains(observation) and not truncated
        seen.append(observation)
        rewards.append(reward)
    return np.array(seen), rewards, info


def test_it_is_a_valid_env():
    check_env(gym.make(ID, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("size", [2, 4, 7])
def test_only_the_key_and_then_the_door_pay_and_later_rooms_do_not_show_the_key(size):
    env, crossing = gym.make(ID, size=size, wait_steps=3), 2 * size - 2
    for seed in range(30):
        seen, rewards, info = play(env, seed, towards, towards)
        assert rewards == [0] * (len(rewards) - 1) + [1] and info == {"has_key": True}
        assert seen[:, :2].sum(0).tolist() == [crossing, 3]

        without, rewards, info = play(env, seed, away, towards)
        assert not any(rewards) and info == {"has_key": False}
        assert np.array_equal(without[crossing:], seen[crossing:])

        assert play(env, seed, towards, away)[1] == [0] * (2 * crossing + 3)


def test_a_room_needs_two_cells():
    with pytest.raises(lrl.UsageError, match="size must be a whole number of at least 2"):
        gym.make(ID, size=1)
