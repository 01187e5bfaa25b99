"""The speed benchmark's workloads. Our side and the peers' scripts are built from the same dicts.

`warmup_frames` run first and are timed apart; `frames` is the steady part. Both are whole numbers of rollouts.
`rollout_steps` is per env. `batch_size` counts frames, and a frame of a multi-agent env holds every agent.
Actor and critic share no weights. In a recurrent workload each is one recurrent layer of `recurrent_size` and
the dense `hidden_sizes`. A replay workload acts at random for `random_frames`, then takes
`updates_per_rollout` gradient steps after each rollout. Nothing is evaluated, logged to disk or saved.
"""

from typing import Any

_PPO = {
    "algorithm": "PPO",
    "seed": 0,
    "hidden_sizes": [64, 64],
    "activation": "tanh",
    "lr": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "max_grad_norm": 0.5,
    "batch_size": 64,
    "update_epochs": 10,
    "normalize_observations": False,
    "normalize_rewards": False,
}
_REPLAY = {
    "seed": 0,
    "num_envs": 1,
    "hidden_sizes": [64, 64],
    "activation": "relu",
    "lr": 1e-3,
    "gamma": 0.99,
    "replay_capacity": 100_000,
    "random_frames": 500,
    "updates_per_rollout": 1,
    "warmup_frames": 1000,
    "normalize_observations": False,
    "normalize_rewards": False,
}
_SAC = _REPLAY | {"algorithm": "SAC", "rollout_steps": 1, "tau": 0.005}
TRANSFORMER_SIZE = {"batch_size": 64, "context_length": 20, "hidden_size": 128, "num_layers": 3, "num_heads": 1}

WORKLOADS: dict[str, dict[str, Any]] = {
    "ppo_hopper": _PPO
    | {
        "env": "Hopper-v5",
        "num_envs": 16,
        "rollout_steps": 128,
        "normalize_observations": True,
        "normalize_rewards": True,
        "warmup_frames": 2 * 2048,
        "frames": 6 * 2048,
    },
    "ppo_pendulum": _PPO
    | {"env": "Pendulum-v1", "num_envs": 4, "rollout_steps": 512, "warmup_frames": 2 * 2048, "frames": 6 * 2048},
    "ddpg_pendulum": _REPLAY
    | {
        "algorithm": "DDPG",
        "env": "Pendulum-v1",
        "rollout_steps": 1,
        "batch_size": 256,
        "tau": 0.005,
        "exploration_noise": 0.1,  # a Gaussian's deviation, as a share of half the action range
        "frames": 1700,
    },
    "sac_pendulum": _SAC | {"env": "Pendulum-v1", "batch_size": 128, "frames": 6000},
    "sac_halfcheetah": _SAC | {"env": "HalfCheetah-v5", "hidden_sizes": [256, 256], "batch_size": 256, "frames": 1000},
    "dqn_cartpole": _REPLAY
    | {
        "algorithm": "DQN",
        "env": "CartPole-v1",
        "rollout_steps": 4,
        "batch_size": 64,
        "max_grad_norm": 10.0,
        "target_interval_frames": 500,
        "epsilon": 0.05,
        "frames": 9000,
    },
    "recurrent_ppo_cartpole": _PPO
    | {
        "env": "CartPole-v1",
        "recurrent": "lstm",
        "recurrent_size": 64,
        "hidden_sizes": [64],
        "num_envs": 8,
        "rollout_steps": 32,
        "batch_size": 128,
        "update_epochs": 4,
        "warmup_frames": 2 * 256,
        "frames": 18 * 256,
    },
    # Agents share parameters, and the critic sees the env's global state.
    "gru_mappo_spread": _PPO
    | {
        "algorithm": "MAPPO",
        "env": "mpe2.simple_spread_v4",
        "env_kwargs": {"N": 3, "max_cycles": 25, "continuous_actions": True},
        "recurrent": "gru",
        "recurrent_size": 64,
        "hidden_sizes": [64],
        "num_envs": 8,
        "rollout_steps": 25,
        "batch_size": 100,
        "update_epochs": 5,
        "warmup_frames": 2 * 200,
        "frames": 7 * 200,
    },
    # The paper's size, on random data of Hopper's shape. Here the "frames" are updates, each with its sampling.
    "decision_transformer": TRANSFORMER_SIZE | {"algorithm": "DecisionTransformer", "warmup_frames": 4, "frames": 20},
    # No peer and no learning: our own ways of stepping envs, with every core.
    "stepping_hopper": {"env": "Hopper-v5", "num_envs": 16, "frames": 4096},
    "stepping_humanoid": {"env": "Humanoid-v5", "num_envs": 16, "frames": 2048},
}

# Each peer is peers/<name>.py, with its requirements in peers/<name>.txt.
PEERS: dict[str, list[str]] = {
    "ppo_hopper": ["run_sb3", "run_sbx", "run_rltools"],
    "ppo_pendulum": ["run_sb3", "run_sbx"],
    "ddpg_pendulum": ["run_sb3"],
    "sac_pendulum": ["run_rltools"],
    "sac_halfcheetah": ["run_rltools"],
    "dqn_cartpole": ["run_sb3"],
    "recurrent_ppo_cartpole": ["run_sb3_contrib"],
    "gru_mappo_spread": ["run_benchmarl"],
    "decision_transformer": ["run_d3rlpy"],
}

# For time_to_return.py. Stable-Baselines3 has its default arguments, inside the VecNormalize that it advises.
TIME_TO_RETURN: dict[str, Any] = {
    "env": "Hopper-v5",
    "recipe": "ppo/hopper",
    "target_return": 2400,
    "normalize_observations": True,
    "normalize_rewards": True,
    "eval_interval_frames": 10 * 2048,
    "eval_episodes": 5,
    "max_frames": 1_000_000,
}
