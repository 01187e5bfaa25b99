"""Small files in the format of Stable-Baselines3, and the actions and values that its models give for them.

Nothing here uses the package, so the answers are an independent check. `benchmarks.scores.converted` compares with the
library itself.
"""

import base64
import collections
import enum
import io
import json
import pickle
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

VECTOR = spaces.Box(-np.inf, np.inf, (3,))
LOPSIDED = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
MODULES = {"PPO": "common", "A2C": "common", "SAC": "sac", "TD3": "td3", "DDPG": "td3", "DQN": "dqn"}
TrainFreq = collections.namedtuple("TrainFreq", "frequency unit")


class Unit(enum.Enum):
    STEP = "step"
    EPISODE = "episode"


class Attributes:
    """An object that is pickled with these attributes."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


def constant(value):
    return lambda _: value


def linear(first):
    return lambda remaining: remaining * first


REPLAY = {"buffer_size": 300, "batch_size": 8, "tau": 0.02, "gradient_steps": 1, "action_noise": None}
REPLAY |= {"train_freq": TrainFreq(1, Unit.STEP)}
ON_POLICY = {"n_steps": 8, "gae_lambda": 0.8, "ent_coef": 0.01, "vf_coef": 0.7, "max_grad_norm": 0.9}
SETTINGS = {
    "PPO": ON_POLICY | {"batch_size": 4, "n_epochs": 2, "clip_range": constant(0.3), "clip_range_vf": None},
    "A2C": ON_POLICY | {"normalize_advantage": False},
    "SAC": REPLAY | {"ent_coef": "auto", "target_entropy": np.float32(-1.5), "target_update_interval": 1},
    "TD3": REPLAY | {"policy_delay": 3, "target_policy_noise": 0.15, "target_noise_clip": 0.4},
    "DDPG": REPLAY | {"policy_delay": 1, "target_policy_noise": 0.1, "target_noise_clip": 0.0},
    "DQN": REPLAY | {"tau": 1.0, "target_update_interval": 40, "exploration_final_eps": 0.02, "max_grad_norm": 7},
}


class Task(gym.Env):
    """Shows random observations of a space, and keeps the actions that it gets."""

    actions = None

    def __init__(self, observation=VECTOR, action=LOPSIDED, info=None):
        self.observation_space, self.action_space, self.info = observation, action, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), dict(self.info)

    def step(self, action):
        self.steps += 1
        if self.actions is not None:
            self.actions.append(action)
        return self.observation_space.sample(), 1.0, False, self.steps == 5, dict(self.info)


class Normalizer:
    """A VecNormalize with random statistics."""

    def __init__(self, space=VECTOR, keys=None, **changes):
        rng = np.random.default_rng(0)

        def moments(shape):
            return Attributes(mean=rng.normal(size=shape), var=rng.uniform(0.01, 2, shape), count=5000.0001)

        if isinstance(space, spaces.Dict):
            self.obs_rms = {key: moments(space[key].shape) for key in keys}
        else:
            self.obs_rms = moments(space.shape)
        self.ret_rms = Attributes(mean=np.float64(3.0), var=np.float64(16.0), count=4000.0001)
        space.sample()  # It then holds a random generator.
        usual = {"norm_obs": True, "norm_reward": True, "clip_obs": 10.0, "epsilon": 1e-8, "norm_obs_keys": keys}
        vars(self).update(usual, observation_space=space, **changes)

    def __call__(self, observation):
        def standardised(values, moments):
            scaled = (values - moments.mean) / np.sqrt(moments.var + self.epsilon)
            return np.clip(scaled, -self.clip_obs, self.clip_obs).astype(np.float32)

        if not self.norm_obs:
            return observation
        if isinstance(observation, dict):
            return observation | {key: standardised(observation[key], x) for key, x in self.obs_rms.items()}
        return standardised(observation, self.obs_rms)

    def save(self, path="vecnormalize.pkl"):
        Path(path).write_bytes(pickle.dumps(self))
        return path


def features(space, observation):
    """Return a batch of observations as the first layer gets them."""
    if isinstance(space, spaces.Dict):
        return torch.cat([features(part, observation[key]) for key, part in space.items()], 1)
    values = torch.tensor(np.asarray(observation)).reshape(len(observation), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = [space.n] if isinstance(space, spaces.Discrete) else space.nvec
        values = torch.cat([torch.eye(count)[values[:, at]] for at, count in enumerate(counts)], 1)
    return values.float()


def observations(space, count=64, spread=1.0):
    """Return a batch of random observations. Unbounded numbers have the deviation `spread`."""
    if isinstance(space, spaces.Dict):
        return {key: observations(part, count, spread) for key, part in space.items()}
    space.seed(1)
    values = np.array([space.sample() for _ in range(count)])
    return values * spread if isinstance(space, spaces.Box) and not space.is_bounded() else values


class Peer:
    """A model with random weights.

    Args:
        shared: The widths of the layers that an old PPO's actor and critic share.
        data: Changes to the attributes that are saved.
    """

    def __init__(
        self, algorithm="PPO", observation=VECTOR, action=None, sizes=(6, 5), shared=(), data=None, **policy_kwargs
    ):
        self.algorithm, self.observation, self.policy_kwargs = algorithm, observation, policy_kwargs
        self.action = action or (spaces.Discrete(3) if algorithm == "DQN" else LOPSIDED)
        self.on_policy = algorithm in ("PPO", "A2C")
        self.activation = policy_kwargs.get("activation_fn", nn.Tanh if self.on_policy else nn.ReLU)
        self.parts, self.extra = {}, {}
        inputs = features(observation, observations(observation, 1)).shape[1]
        outputs = spaces.flatdim(self.action)
        if self.on_policy:
            inputs = self._add("mlp_extractor.shared_net", inputs, shared)
            latent = self._add("mlp_extractor.policy_net", inputs, sizes)
            self.parts["action_net"] = nn.Linear(latent, outputs)
            self.parts["value_net"] = nn.Linear(self._add("mlp_extractor.value_net", inputs, [4]), 1)
            if isinstance(self.action, spaces.Box):
                self._add_log_std("log_std", latent, outputs)
        elif algorithm == "DQN":
            self._add("q_net.q_net", inputs, sizes, outputs)
            self._add("q_net_target.q_net", inputs, sizes, outputs)
        else:
            self._add_actor(inputs, sizes, outputs)
            for number in range(policy_kwargs.get("n_critics", 1 if algorithm == "DDPG" else 2)):
                self._add(f"critic.qf{number}", inputs + outputs, [7], 1)
                self._add(f"critic_target.qf{number}", inputs + outputs, [7], 1)
        self.variables = {"log_ent_coef": torch.tensor([-3.0])} if algorithm == "SAC" else {}
        self.last_rate = 2e-4
        self.data = {
            "policy_class": {"__module__": f"stable_baselines3.{MODULES[algorithm]}.policies"},
            "policy_kwargs": policy_kwargs,
            "observation_space": observation,
            "action_space": self.action,
            "n_envs": 2,
            "num_timesteps": 1600,
            "_n_updates": 50,
            "_last_obs": observations(observation, 2),
            "_last_original_obs": None,
            "ep_info_buffer": collections.deque([{"r": 1.0, "l": 5}, {"r": np.float32(4.0), "l": 5}], 100),
            "learning_rate": 2e-4,
            "gamma": 0.9,
        }
        self.data |= SETTINGS[algorithm] | (data or {})

    def _add(self, name, inputs, sizes, outputs=None):
        layers = self.parts[name] = nn.Sequential()
        for size in sizes:
            layers.extend([nn.Linear(inputs, size), self.activation().eval()])
            if isinstance(layers[-1], nn.PReLU):
                nn.init.uniform_(layers[-1].weight)
            inputs = size
        if outputs:
            layers.append(nn.Linear(inputs, outputs))
        return inputs

    def _add_log_std(self, name, latent, outputs):
        columns = outputs if self.policy_kwargs.get("full_std", True) else 1
        self.extra[name] = torch.rand((latent, columns) if self.policy_kwargs.get("use_sde") else (outputs,)) - 3

    def _add_actor(self, inputs, sizes, outputs):
        if self.algorithm != "SAC":
            self._add("actor.mu", inputs, sizes, outputs)
            return
        latent = self._add("actor.latent_pi", inputs, sizes)
        mean = self.parts["actor.mu"] = nn.Linear(latent, outputs)
        if not self.policy_kwargs.get("use_sde"):
            self.parts["actor.log_std"] = nn.Linear(latent, outputs)
            return
        self._add_log_std("actor.log_std", latent, outputs)
        if limit := self.policy_kwargs.get("clip_mean", 2.0):
            mean.weight.data *= 10  # So that the limit is reached.
            self.parts["actor.mu"] = nn.Sequential(mean, nn.Hardtanh(-limit, limit))

    @torch.no_grad()
    def run(self, observation, *names, action=None):
        """Return what these parts, one after the other, make of a batch."""
        values = features(self.observation, observation)
        if action is not None:
            scaled = 2 * (action - self.action.low) / (self.action.high - self.action.low) - 1
            values = torch.cat([values, torch.tensor(scaled).float()], 1)
        for name in names:
            values = self.parts[name](values)
        return values.numpy()

    def outputs(self, observation):
        """Return the means, the logits or the action values."""
        names = {"SAC": ["actor.latent_pi", "actor.mu"], "DQN": ["q_net.q_net"]}.get(self.algorithm, ["actor.mu"])
        if self.on_policy:
            names = ["mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"]
        return self.run(observation, *names)

    def predict(self, observation):
        outputs, space = self.outputs(observation), self.action
        if isinstance(space, spaces.Discrete):
            return outputs.argmax(1)
        if isinstance(space, spaces.MultiDiscrete):
            return np.stack([x.argmax(1) for x in np.split(outputs, space.nvec.cumsum()[:-1], 1)], 1)
        if isinstance(space, spaces.MultiBinary):
            return (outputs > 0).astype(int)
        outputs = outputs.reshape(-1, *space.shape)
        if self.on_policy and not self.policy_kwargs.get("squash_output"):
            return outputs.clip(space.low, space.high)
        return space.low + (np.tanh(outputs) + 1) / 2 * (space.high - space.low)

    def value(self, observation):
        """Return the value of the observations, or the lower of the first two critics' values of the actions."""
        if self.on_policy:
            return self.run(observation, "mlp_extractor.shared_net", "mlp_extractor.value_net", "value_net")[:, 0]
        if self.algorithm == "DQN":
            return self.outputs(observation).max(1)
        critics = [name for name in ("critic.qf0", "critic.qf1") if name in self.parts]
        return np.min([self.run(observation, x, action=self.predict(observation))[:, 0] for x in critics], 0)

    def save(self, path="model.zip", old=False, change=lambda data: data):
        """Write the zip. `old` is the layout of release 0.8, and `change` edits the JSON."""
        weights = {f"{name}.{key}": x for name, part in self.parts.items() for key, x in part.state_dict().items()}
        files = {
            "policy.pth": weights | self.extra,
            "tensors.pth" if old else "pytorch_variables.pth": self.variables,
            "policy.optimizer.pth": {"state": {}, "param_groups": [{"lr": self.last_rate}]},
        }
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data", json.dumps(change({name: entry(x) for name, x in self.data.items()})))
            for name, content in files.items():
                torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=not old)
                archive.writestr(name, buffer.getvalue())
        return path

    def env(self):
        return Task(self.observation, self.action)


def is_json(value):
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def entry(value):
    """Return an attribute as the JSON has it: itself, or its pickle with its own attributes as text."""
    if is_json(value):
        return value
    own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    pickled = {":type:": str(type(value)), ":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
    return pickled | {name: x if is_json(x) else str(x) for name, x in own.items()}
