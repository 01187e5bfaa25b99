"""Tiny envs, each solved only if one mechanism works, and a quiet way to train on them."""

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import lightning_rl as lrl
from tests.second_device import emulator


def trainer(**kwargs):
    """A Trainer that writes and prints nothing, unless it is given a `default_root_dir`."""
    if kwargs.get("accelerator") == emulator.NAME:
        kwargs |= emulator.trainer_arguments(kwargs.pop("precision", "32-true"))
    writes = "default_root_dir" in kwargs
    quiet = {"logger": writes, "enable_checkpointing": writes, "enable_progress_bar": False}
    return L.Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **kwargs})


def score(model, env, total_frames, trainer_kwargs=None, **data_kwargs):
    """Train, and return the final evaluation's return."""
    defaults = {"seed": 0, "frames_per_epoch": total_frames, "eval_episodes": 20}
    fitter = trainer(**(trainer_kwargs or {}))
    fitter.fit(model, lrl.RolloutDataModule(env, total_frames=total_frames, **defaults | data_kwargs))
    return fitter.callback_metrics["eval/return"].item()


def first_batch(model, env, **data_kwargs):
    """Build the model, and return the first batch that it would train on."""
    data = lrl.RolloutDataModule(env, **{"total_frames": 400, "seed": 0} | data_kwargs)
    return next(iter(data.batches(model if model.built else model.build(data.spaces))))


def two_layers(width, frozen=()):
    """Return two layers of the same shape, and freeze those whose numbers are given."""
    return torch.nn.Sequential(*(torch.nn.Linear(width, width).requires_grad_(n not in frozen) for n in range(2)))


def same_weights(one, other):
    """Whether two models or state dicts are equal bit for bit."""
    one, other = (x.state_dict() if isinstance(x, torch.nn.Module) else x for x in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


# With these, a replay algorithm's networks see the numbers that a test works out by hand.
RAW = {"observation_scaling": "bounds", "normalize_rewards": False}


class Counting(gym.Env):
    """Observes 0, 1, 2, ... and pays 1 a step. With `reuse` it changes one array in place."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=False, reuse=False):
        self.length, self.truncate, self.reuse = length, truncate, reuse
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count if self.reuse else self.count.copy(), {}

    def step(self, action):
        self.count += 1
        over = bool(self.count[0] >= self.length)
        info = {"count": float(self.count[0]), "text": "words"}
        return (
            self.count if self.reuse else self.count.copy(),
            1.0,
            over and not self.truncate,
            over and self.truncate,
            info,
        )


class Aim(gym.Env):
    """Shows a point in [-1, 1]^2 (plus `offset`), and pays minus the squared miss in those units. Best: 0."""

    def __init__(self, low=(2.0, -0.1), high=(6.0, 0.0), offset=0.0, length=1):
        self.action_space = spaces.Box(np.float32(low), np.float32(high))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.offset, self.length = offset, length

    def _show(self):
        self.goal = self.np_random.uniform(-0.7, 0.7, 2)
        return np.float32(self.goal + self.offset)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        low, high = self.action_space.low, self.action_space.high
        reward = -float(np.square(2 * (action - low) / (high - low) - 1 - self.goal).sum())
        self.steps += 1
        return self._show(), reward, self.steps >= self.length, False, {}


class Match(gym.Env):
    """Shows one of 2, 3, 4, and pays 1 for the action that is 3 less. Best: 1 a step."""

    observation_space = spaces.Discrete(19, start=2)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, length=1):
        self.length = length

    def _show(self):
        self.cue = int(self.np_random.integers(2, 5))
        return self.cue

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        assert action in (-1, 0, 1), action
        reward, self.steps = float(action == self.cue - 3), self.steps + 1
        return self._show(), reward, self.steps >= self.length, False, {}


class Recall(gym.Env):
    """Shows a sign at the first step only, and pays 1 for giving it at the last. Without memory: 0.5."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length=3, continuous=False):
        self.length, self.continuous = length, continuous
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps = self.np_random.choice([-1.0, 1.0]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.length
        said = float(action[0]) if self.continuous else 2.0 * action - 1
        return np.float32([0, self.steps == self.length - 1]), over * (1 + said * self.sign) / 2, over, False, {}


class OneLegal(gym.Env):
    """Has one legal action among many, and fails on any other. `source` says where the mask is given."""

    def __init__(self, source="info", n=1400):
        self.source, self.n, self.action_space = source, n, spaces.Discrete(n)
        self.observation_space = spaces.Box(0, 1, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=spaces.MultiBinary(n))
        if source == "method":
            self.action_masks = lambda: np.arange(n) == self.legal

    def _show(self):
        self.legal = int(self.np_random.integers(1, self.n))
        seen, mask = np.float32([self.steps / 4]), np.int8(np.arange(self.n) == self.legal)
        if self.source == "observation":
            return {"observation": seen, "action_mask": mask}, {}
        return seen, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show()

    def step(self, action):
        assert action == self.legal, f"illegal action {action}"
        self.steps += 1
        observation, info = self._show()
        return observation, 1.0, False, self.steps == 4, info


class Lamp(gym.Env):
    """A Dict of a uint8 image and a float64 vector. The answer takes both: which half is lit, and a sign. Best: 1."""

    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, channels_first=False):
        self.channels_first = channels_first
        shape = (3, 8, 8) if channels_first else (8, 8, 3)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, shape, np.uint8), vector=spaces.Box(-1, 1, (1,), np.float64)
        )

    def _show(self):
        self.half, self.sign = self.np_random.integers(2, size=2)
        image = np.zeros((8, 8, 3), np.uint8)
        image[4 * self.half : 4 * self.half + 4, :, 1] = 255
        return {
            "image": image.transpose(2, 0, 1) if self.channels_first else image,
            "vector": np.array([2.0 * self.sign - 1]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        reward = (int(action[0] == self.half) + int(action[1] == 2 * self.sign)) / 2
        return self._show(), reward, True, False, {}


class Team(ParallelEnv):
    """`n` agents, each in its own copy of a single-agent env. With `state`, the state is their joined observations."""

    metadata = {"name": "team"}  # noqa: RUF012

    def __init__(self, env=Aim, n=2, state=False, **kwargs):
        self.possible_agents = [f"robot_{number}" for number in range(n)]
        self.envs = {agent: env(**kwargs) for agent in self.possible_agents}
        self.has_state = state

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return np.concatenate([np.ravel(self.seen[agent]) for agent in self.possible_agents]).astype(np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = np.random.default_rng(seed).integers(2**31, size=len(self.agents)).tolist()
        results = {agent: self.envs[agent].reset(seed=seeds[number]) for number, agent in enumerate(self.agents)}
        self.seen = {agent: result[0] for agent, result in results.items()}
        return dict(self.seen), {agent: result[1] for agent, result in results.items()}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.seen |= {agent: result[0] for agent, result in results.items()}
        self.agents = [agent for agent, result in results.items() if not (result[2] or result[3])]
        return tuple({agent: result[part] for agent, result in results.items()} for part in range(5))


class Shifts(ParallelEnv):
    """Worker 0 is terminated at step 2 with a reward of 7 and an all-false mask. Worker 2 joins at step 1.

    At step 4 worker 1 is truncated and worker 2 terminated. Each observes the step, and every other reward is 1.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012
    possible_agents = ("worker_0", "worker_1", "worker_2")

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(0, 4, (1,)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _show(self, agents):
        masks = {agent: [0, 0, 0] if (agent, self.steps) == ("worker_0", 2) else [0, 1, 1] for agent in agents}
        return {
            agent: {"observation": np.float32([self.steps]), "action_mask": np.int8(masks[agent])} for agent in agents
        }

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, ["worker_0", "worker_1"]
        return self._show(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents) and 0 not in actions.values(), actions
        self.steps += 1
        present = self.agents + ["worker_2"] * (self.steps == 1)
        ended = {agent: (agent, self.steps) in (("worker_0", 2), ("worker_2", 4)) for agent in present}
        cut = {agent: (agent, self.steps) == ("worker_1", 4) for agent in present}
        rewards = {
            agent: 7.0 if (agent, self.steps) == ("worker_0", 2) else float(agent in actions) for agent in present
        }
        self.agents = [agent for agent in present if not (ended[agent] or cut[agent])]
        infos = {agent: {"note": "late", "steps": self.steps} if self.steps > 2 else {} for agent in present}
        return self._show(present), rewards, ended, cut, infos
