import gymnasium as gym
import lightning as L
import numpy as np
import pytest

import lightning_rl as lrl


class Valve(gym.Env):
    """Five steps. The action, from 0 to 100, is paid out as a reward from 0 to 1. The observation is far from 0."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, discrete=False, steps=5, bounded=True):
        box = gym.spaces.Box(0, 100, (1,)) if bounded else gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space, self.steps = gym.spaces.Discrete(2, start=1) if discrete else box, steps
        self.discrete = discrete

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        reward = float(action - 1) if self.discrete else float(action[0]) / 100
        return self._observe(), reward, self.time == self.steps, False, {}

    def _observe(self):
        return np.array([1000 + self.time, self.np_random.uniform()], np.float32)


@pytest.fixture
def valve():
    return Valve


@pytest.fixture
def logged():
    """Record `Valve` episodes. `behave(level, observations so far, generator)` acts; each episode draws a level."""

    def steady(level, seen, generator):
        return np.array([100 * level], np.float32)

    def record(behave=steady, episodes=60, **kwargs):
        env, generator, log = Valve(**kwargs), np.random.default_rng(0), []
        for seed in range(episodes):
            level, seen, actions, rewards = generator.uniform(), [env.reset(seed=seed)[0]], [], []
            for _ in range(env.steps):
                actions.append(behave(level, seen, generator))
                observation, reward, *_ = env.step(actions[-1])
                seen.append(observation)
                rewards.append(reward)
            log.append({"observations": np.stack(seen), "actions": np.stack(actions), "rewards": np.array(rewards)})
        return log

    return record


@pytest.fixture
def fit(tmp_path):
    """Train for `updates`, in one epoch unless the data says otherwise, and return the Trainer."""

    def run(model, source, updates, data=None, ckpt_path=None, **trainer):
        module = lrl.TrajectoryDataModule(source, **{"seed": 0, "updates_per_epoch": updates, **(data or {})})
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "accelerator": "cpu"}
        trainer = L.Trainer(**{"max_steps": updates, "default_root_dir": tmp_path, **quiet, **trainer})
        trainer.fit(model, module, ckpt_path=ckpt_path)
        return trainer

    return run


@pytest.fixture
def small_transformer():
    def make(**arguments):
        sizes = {"hidden_size": 16, "num_layers": 2, "context_length": 3, "max_timestep": 20, "batch_size": 32}
        return lrl.DecisionTransformer(**{**sizes, "lr": 5e-3, "schedule": "linear", **arguments})

    return make
