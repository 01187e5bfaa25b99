"""Save models with Stable-Baselines3, and record its actions for them and for the Zoo's. It runs in `run_sb3`'s env.

Its models train only for a moment and then get noise on their weights, since an untrained actor gives nearly 0.
"""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 1000
WEIGHT_NOISE = 0.1
# Each file's algorithm, env and normaliser.
ZOO = {
    "ppo_hopper": ("PPO", "Hopper-v5", "ppo_hopper_vecnormalize.pkl"),
    "ppo_pendulum_gsde": ("PPO", "Pendulum-v1", None),
    "sac_pendulum": ("SAC", "Pendulum-v1", None),
    "dqn_cartpole": ("DQN", "CartPole-v1", None),
}
PARTS = {
    "switches": spaces.MultiBinary(3),
    "speed": spaces.Box(-np.inf, np.inf, (2,)),
    "gear": spaces.Discrete(4),
    "grid": spaces.Box(-3, 5, (2, 2)),
    "dials": spaces.MultiDiscrete([2, 3]),
}
ACTIONS = {
    "Box": spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5])),
    "MultiDiscrete": spaces.MultiDiscrete([3, 4]),
    "MultiBinary": spaces.MultiBinary(4),
}


class Panel(gym.Env):
    """Shows random values of every kind of space, in an order that is not the alphabet's."""

    def __init__(self, action: str) -> None:
        self.observation_space = spaces.Dict(list(PARTS.items()), seed=0)
        self.action_space = ACTIONS[action]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        return self.observation_space.sample(), float(np.sum(action)), self.np_random.random() < 0.1, False, {}


def make_env(name: str) -> gym.Env:
    return Panel(name) if name in ACTIONS else gym.make(name)


def own_models() -> dict[str, tuple[str, str, dict | None, dict]]:
    """Return each one's algorithm, env, and the arguments of its VecNormalize and of itself."""
    from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
    from torch import nn

    def policy(**arguments: object) -> dict:
        return {"policy_kwargs": arguments}

    gsde = {"use_sde": True}
    noise = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.2))}
    return {
        "ppo": ("PPO", "Pendulum-v1", {}, {"learning_rate": lambda remaining: 1e-3 * remaining}),
        "ppo_squashed_gsde": ("PPO", "Pendulum-v1", None, gsde | policy(squash_output=True, activation_fn=nn.ELU)),
        "ppo_dict_multidiscrete": (
            "PPO",
            "MultiDiscrete",
            {"norm_obs_keys": ["speed"]},
            policy(activation_fn=nn.PReLU),
        ),
        "a2c": ("A2C", "CartPole-v1", None, {}),
        "a2c_dict_multibinary": ("A2C", "MultiBinary", None, policy(activation_fn=nn.Mish)),
        "sac": ("SAC", "Pendulum-v1", {"clip_obs": 1.5, "epsilon": 0.01}, {}),
        "sac_dict_gsde": ("SAC", "Box", None, gsde | policy(net_arch=[64, 64], activation_fn=nn.Tanh, clip_mean=0.5)),
        "td3": ("TD3", "Hopper-v5", {"clip_obs": 200.0}, {"train_freq": (1, "episode"), "gradient_steps": 2}),
        "ddpg": ("DDPG", "Pendulum-v1", None, noise),
        "dqn": ("DQN", "Acrobot-v1", {}, {}),
        "dqn_discrete": ("DQN", "FrozenLake-v1", None, {}),
    }


def save_own(name: str, algorithm: str, env: str, normalizing: dict | None, arguments: dict, folder: Path) -> dict:
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env(lambda: make_env(env), seed=0)
    normalizer = None if normalizing is None else VecNormalize(envs, **normalizing)
    short = {"PPO": {"n_steps": 64, "n_epochs": 1}, "A2C": {"n_steps": 32}}.get(algorithm, {"buffer_size": 1000})
    kind = "MultiInputPolicy" if env in ACTIONS else "MlpPolicy"
    model = getattr(sb3, algorithm)(kind, normalizer or envs, seed=0, **short | arguments).learn(108)
    for weights in model.policy.parameters():
        weights.data += (
            WEIGHT_NOISE * torch.randn_like(weights) * (8 / weights.shape[-1] ** 0.5 if weights.ndim > 1 else 1)
        )
    model.save(folder / f"{name}.zip")
    if normalizer is not None:
        normalizer.save(folder / f"{name}.pkl")
    record(model, normalizer, env, folder / f"{name}.npz")
    return {"zip": str(folder / f"{name}.zip"), "env": env, "normalizer": normalizer and str(folder / f"{name}.pkl")}


def load_zoo(name: str, algorithm: str, env: str, statistics: str | None, zoo: Path, folder: Path) -> dict:
    """Old gym's spaces and old Python's functions do not load, so they are replaced."""
    import pickle

    import stable_baselines3 as sb3

    made = make_env(env)
    replaced = {"observation_space": made.observation_space, "action_space": made.action_space, "train_freq": 1}
    replaced |= dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "exploration_schedule"), 0.1)
    model = getattr(sb3, algorithm).load(
        zoo / f"{name}.zip", device="cpu", custom_objects=replaced | {"buffer_size": 1}
    )
    sys.modules |= {"gym": gym, "gym.spaces": spaces, "gym.spaces.box": spaces.box}
    normalizer = statistics and pickle.loads((zoo / statistics).read_bytes())
    record(model, normalizer, env, folder / f"{name}.npz")
    for module in ("gym", "gym.spaces", "gym.spaces.box"):
        del sys.modules[module]
    return {"zip": str(zoo / f"{name}.zip"), "env": env, "normalizer": statistics and str(zoo / statistics)}


def record(model: object, normalizer: object, env: str, path: Path) -> None:
    """Store raw observations and the model's actions there. A tenth of the steps that lead to them are random."""
    played = make_env(env)
    played.action_space.seed(0)
    observation, _ = played.reset(seed=0)
    observations = []
    actions = []
    for step in range(STEPS):
        action, _ = model.predict(
            normalizer.normalize_obs(observation) if normalizer else observation, deterministic=True
        )
        observations.append(observation)
        actions.append(action)
        observation, _, terminated, truncated, _ = played.step(
            action[()] if step % 10 else played.action_space.sample()
        )
        if terminated or truncated:
            observation, _ = played.reset()
    if env in ACTIONS:
        np.savez(path, actions=actions, **{key: [each[key] for each in observations] for key in PARTS})
    else:
        np.savez(path, actions=actions, observations=observations)


def main() -> None:
    settings = json.loads(sys.argv[1])
    folder = Path(settings["folder"])
    files = {name: save_own(name, *each, folder) for name, each in own_models().items()}
    files |= {name: load_zoo(name, *each, Path(settings["zoo"]), folder) for name, each in ZOO.items()}
    print(json.dumps(files))


if __name__ == "__main__":
    main()
