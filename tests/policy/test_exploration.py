"""Random actions that are held for several steps, the prefill, and noise that is correlated in time."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lightning_rl as lrl
from tests import runs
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


@pytest.mark.parametrize(
    ("total", "share", "frames"),
    [(100_000, 0.05, 5000), (10**6, 0.05, 10_000), (10_000, 0.05, 1000), (2000, 0.05, 500), (100_000, 0, 1000)],
)
def test_the_prefill_is_a_share_of_the_run(total, share, frames):
    model = lrl.DDPG(prefill_share=share, rollout_steps=500, batch_size=2)
    runs.fit(model, lrl.RolloutDataModule(Aim, total_frames=total, eval_episodes=0), max_steps=1)
    assert frames <= model.frames <= frames + 500 and model.experience.pace.prefill == frames


class Listening(lrl.PPO):
    """Keeps the actions of each rollout, as `[envs, time]`. They are its noise, since it hardly learns."""

    def prepare(self, rollout):
        self.heard = [*getattr(self, "heard", []), rollout["action"][..., 0].clone()]
        return super().prepare(rollout)


def noise_of_two_rollouts(**arguments):
    model = Listening(rollout_steps=250, batch_size=2000, update_epochs=1, lr=1e-9, **arguments)
    runs.fit(
        model, runs.data(num_envs=8, env_kwargs={"length": 50}, total_frames=4000, frames_per_epoch=4000), root="a"
    )
    return model.heard


def correlation(first, second):
    return np.corrcoef(first.flatten(), second.flatten())[0, 1]


def test_ppos_noise_is_correlated_only_early_in_a_run_and_within_an_episode():
    early, late = noise_of_two_rollouts(correlated_share=0.5)
    episodes = early.view(-1, 50)
    assert correlation(episodes[:, :-1], episodes[:, 1:]) == pytest.approx(0.8, abs=0.04)
    assert abs(correlation(early[:, 49:-1:50], early[:, 50::50])) < 0.45
    assert correlation(late[:, :-1], late[:, 1:]) == pytest.approx(0, abs=0.06)
    assert [early.std(), late.std()] == pytest.approx([1, 1], abs=0.1)


def test_trained_weights_go_on_without_correlated_noise():
    noise_of_two_rollouts()
    early, _ = noise_of_two_rollouts(initial_weights="a/checkpoints/last.ckpt", correlated_share=0.5)
    assert correlation(early[:, :-1], early[:, 1:]) == pytest.approx(0, abs=0.06)


def test_a_clones_output_beyond_the_bounds_keeps_sacs_log_probability_small():
    actor = lrl.SAC().build(lrl.RolloutDataModule("Pendulum-v1").spaces).actors[0]
    actor.cloned = True
    gaussian = actor.gaussian(torch.tensor([[1.5, -10.0], [0.5, -10.0]]))
    action, log_prob = gaussian.squashed_sample()
    assert action.flatten().tolist() == pytest.approx([1, 0.5], abs=1e-3)
    assert log_prob[0] - log_prob[1] < 15
