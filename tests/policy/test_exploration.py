"""Random actions that are held for several steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lightning_rl as lrl
from tests.toys import Aim, Match, score

ENVS = 20_000


def explored(model, env, steps, epsilon=1.0, restart=None):
    """Return the actions of many envs that always show the same, as `[steps, envs]`, and the deterministic one."""
    torch.manual_seed(0)
    (actor,) = model.build(lrl.RolloutDataModule(env).spaces).actors
    actor.epsilon.fill_(epsilon)
    observation = torch.zeros(ENVS, *env().observation_space.shape)
    step = {"observation": observation} | {name: torch.zeros(ENVS, size) for name, size in actor.memory.items()}
    actions = []
    with torch.no_grad():
        for number in range(steps):
            step["is_init"] = torch.full((ENVS, 1), number in (0, restart))
            step |= actor(step, explore=True)
            actions.append(step["action"][:, 0])
        return torch.stack(actions), actor(step, explore=False)["action"][0, 0]


def test_a_random_action_lasts_n_steps_or_more_with_probability_one_in_n():
    actions, _ = explored(lrl.SAC(epsilon_hold=5), Aim, 6)
    lasting = (actions == actions[0]).float().mean(1)
    assert lasting.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 0], abs=0.01)


def test_nothing_is_held_with_a_hold_of_one_or_into_the_next_episode():
    unheld, _ = explored(lrl.SAC(epsilon_hold=1), Aim, 2)
    restarted, _ = explored(lrl.SAC(), Aim, 3, restart=2)
    assert not (unheld[0] == unheld[1]).any() and not (restarted[1] == restarted[2]).any()


def test_each_step_is_random_with_probability_epsilon():
    actions, preferred = explored(lrl.DQN(), Match, 12, epsilon=0.3)
    others = 1 - 1 / Match().action_space.n
    assert (actions != preferred).float().mean(1).tolist() == pytest.approx([0.3 * others] * 12, abs=0.012)


class Corridor(gym.Env):
    """Pays only for 14 steps to the right in a row, which independent random actions find once in 16,000 tries."""

    observation_space = spaces.Box(0, 14, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.float32([0]), {}

    def step(self, action):
        self.position += 1
        arrived = bool(action == 1 and self.position == 14)
        return np.float32([self.position]), float(arrived), arrived or bool(action == 0), False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("hold", "expected"), [(30, 1), (1, 0)])
def test_only_held_actions_find_the_end_of_a_corridor(hold, expected):
    model = lrl.DQN(epsilon_hold=hold, epsilon_end=1.0, batch_size=32, tau=0.1)
    assert score(model, Corridor, 1500, eval_episodes=1) == expected
