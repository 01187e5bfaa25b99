"""A student that learns a teacher's actions."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from tests import runs, toys
from tests.plants import Heater

NET = lrl.MLP([16])


class Told(gym.Wrapper):
    """A `Recall` whose sign is also given at every step, for a teacher."""

    def __init__(self):
        super().__init__(toys.Recall())
        self.observation_space = gym.spaces.Dict(seen=self.env.observation_space, sign=gym.spaces.Discrete(2))

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return {"seen": observation, "sign": int(self.env.sign > 0)}, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return {"seen": observation, "sign": int(self.env.sign > 0)}, *rest


@pytest.mark.slow
@pytest.mark.parametrize(("actor", "low", "high"), [(lrl.GRU(8), 1, 1), (NET, 0.2, 0.8)], ids=["GRU", "MLP"])
def test_only_a_student_with_memory_matches_a_privileged_teacher(actor, low, high):
    student = lrl.Distill(lambda observation: observation["sign"], actor, lr=0.03, updates_per_frame=0.125)
    assert low <= toys.score(student, Told, 640, privileged=["sign"]) <= high


def stored(teacher, env, **data):
    """Return what a student has stored of one env's first steps, the teacher's actions among it."""
    model = lrl.Distill(teacher, NET, rollout_steps=3, prefill_frames=24)
    rollouts, observe = [], model.observe
    model.observe = lambda rollout: (observe(rollout), rollouts.append(rollout.clone()))
    toys.first_batch(model, env, num_envs=2, **data)
    return torch.cat(rollouts, 1)[1]


@pytest.mark.parametrize("own_stack", [1, 2])
def test_a_policy_teaches_with_its_own_memory_and_frame_stack(own_stack):
    teacher = lrl.PPO(lrl.GRU(4), NET).build(lrl.RolloutDataModule(Heater, frame_stack=3).spaces)
    teacher.actors[0].tower.head.weight.data.normal_()
    steps = stored(teacher, Heater, privileged=["draught"], frame_stack=own_stack)
    policy, expected = teacher.policy(), []
    for step in steps.unbind(0):
        if step["is_init"]:
            policy.reset()
        gauge = step["observation", "gauge"].reshape(-1, 2)[-1]
        expected.append(policy({"gauge": gauge, "draught": step["state", "draught"]}))
    np.testing.assert_allclose(steps["action"], np.stack(expected), atol=1e-6)
    assert steps["action"].std() > 0.01


class Counter:
    def reset(self):
        self.calls = 0

    def __call__(self, observation):
        self.calls += 1
        return self.calls / 10


def test_a_controller_with_state_has_a_copy_for_each_env():
    expected = [(step % 7 + 1) / 10 for step in range(15)]
    np.testing.assert_allclose(stored(Counter(), Heater)["action"][:, 0], expected, atol=1e-6)


def test_a_function_gives_actions_in_the_envs_units_and_gets_the_mask():
    assert stored(lambda _: [9.0, -0.075], toys.Aim)["action"][0].tolist() == pytest.approx([1, -0.5])
    steps = stored(lambda _, action_mask: action_mask.argmax(), partial(toys.OneLegal, n=5))
    assert steps["action_mask"].gather(1, steps["action"]).all()


def aim(observation):
    return np.float32([4 + 2 * observation[0], -0.05 + 0.05 * observation[1]])


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    root = tmp_path_factory.mktemp("student")
    data = lrl.RolloutDataModule(toys.Aim, total_frames=800, frames_per_epoch=800, seed=0)
    runs.fit(lrl.Distill(aim, NET, lr=0.02), data, root=root)
    return root


@pytest.mark.slow
def test_a_student_loads_without_its_teacher(student):
    seen = np.float32([0.5, -0.5])
    np.testing.assert_allclose(lrl.load_model(student).policy()(seen), aim(seen), rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "frames"), [(partial(lrl.PPO, rollout_steps=16), 1024), (partial(lrl.SAC, batch_size=32), 320)]
)
def test_ppo_and_sac_go_on_from_a_student_without_collapsing(student, algorithm, frames):
    returns = runs.ListLogger()
    model = algorithm(initial_weights=str(student))
    runs.fit(model, lrl.RolloutDataModule(toys.Aim, total_frames=frames, seed=0), logger=returns)
    assert min(returns.curve("eval/return").values()) > -0.03  # An untrained policy has -0.33.


@pytest.mark.parametrize(
    ("teacher", "env", "message"),
    [
        (None, toys.Aim, "needs a teacher"),
        (3, toys.Aim, "teacher must be"),
        (lambda _: [1.0], toys.Aim, r"returned \[1.0\]"),
        (lambda _: [np.nan, 0], toys.Aim, "not a legal action"),
        (lambda _: 2, toys.Match, "returned 2"),
        (lambda _: 0, toys.OneLegal, "not a legal action"),
        (lrl.PPO().build(lrl.RolloutDataModule(toys.Match).spaces), toys.Aim, "the teacher has"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, env, message):
    with pytest.raises(lrl.UsageError, match=message):
        toys.first_batch(lrl.Distill(teacher, NET), env)
