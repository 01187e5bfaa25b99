"""The speed benchmarks' rows. Our side and the peers' scripts are built from the same dicts.

A workload is the start of a run of `total_frames`, which decides how often we log and end an epoch. `warmup_frames`
run first, and are not timed. Offline the "frames" are updates, each with its sampling, on random data of Hopper's
shape. `rollout_steps` is per env. `batch_size` counts frames, and a frame of a multi-agent env holds every agent.
Actor and critic share no weights. In a recurrent workload each is one recurrent layer of `recurrent_size` and
the dense `hidden_sizes`. A replay workload acts at random for `random_frames`, then takes
`updates_per_rollout` gradient steps after each rollout. Each of the `peers` is peers/<name>.py.
"""

from typing import Any

LAP_SECONDS = 2.0
_PPO = {
    "algorithm": "PPO",
    "seed": 0,
    "num_envs": 16,
    "rollout_steps": 128,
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
    "total_frames": 1_000_000,
    "warmup_frames": 2 * 2048,
}
_HOPPER = _PPO | {"env": "Hopper-v5", "normalize_observations": True, "normalize_rewards": True}
_RECURRENT = _PPO | {"recurrent_size": 64, "hidden_sizes": [64], "num_envs": 8, "total_frames": 250_000}
_REPLAY = {
    "seed": 0,
    "num_envs": 1,
    "rollout_steps": 1,
    "hidden_sizes": [64, 64],
    "activation": "relu",
    "lr": 1e-3,
    "gamma": 0.99,
    "replay_capacity": 100_000,
    "random_frames": 500,
    "updates_per_rollout": 1,
    "normalize_observations": False,
    "normalize_rewards": False,
    "total_frames": 100_000,
    "warmup_frames": 550,
}
_SAC = _REPLAY | {"algorithm": "SAC", "tau": 0.005, "peers": ["run_rltools"]}
_OFFLINE = {
    "hidden_sizes": [256, 256],
    "activation": "relu",
    "batch_size": 256,
    "total_frames": 100_000,
    "warmup_frames": 20,
    "peers": ["run_d3rlpy"],
}
TRANSFORMER_SIZE = {"batch_size": 64, "context_length": 20, "hidden_size": 128, "num_layers": 3, "num_heads": 1}

WORKLOADS: dict[str, dict[str, Any]] = {
    "sac_halfcheetah": _SAC
    | {"label": "SAC, HalfCheetah, 256x256", "env": "HalfCheetah-v5", "hidden_sizes": [256, 256], "batch_size": 256},
    "sac_pendulum": _SAC | {"label": "SAC, Pendulum, 64x64", "env": "Pendulum-v1", "batch_size": 128},
    "ppo_pendulum": _PPO
    | {
        "label": "PPO, Pendulum, 16 envs",
        "env": "Pendulum-v1",
        "peers": ["run_rltools", "run_sb3", "run_sbx"],
        "simulator": True,
    },
    "ppo_hopper": _HOPPER
    | {"label": "PPO, Hopper, 16 envs", "peers": ["run_rltools", "run_sb3", "run_sbx"], "simulator": True},
    "ppo_hopper_both_cores": _HOPPER
    | {
        "label": "PPO, Hopper, 16 envs on both cores",
        "stepping": "cores",
        "in_release": {"stepping": "threads"},
        "peers": ["run_rltools"],
    },
    "ddpg_pendulum": _REPLAY
    | {
        "label": "DDPG, Pendulum",
        "algorithm": "DDPG",
        "env": "Pendulum-v1",
        "batch_size": 256,
        "tau": 0.005,
        "exploration_noise": 0.1,  # a Gaussian's deviation, as a share of half the action range
        "peers": ["run_sb3"],
    },
    "dqn_cartpole": _REPLAY
    | {
        "label": "DQN, CartPole",
        "algorithm": "DQN",
        "env": "CartPole-v1",
        "rollout_steps": 4,
        "batch_size": 64,
        "max_grad_norm": 10.0,
        "target_interval_frames": 500,
        "epsilon": 0.05,
        "total_frames": 400_000,
        "peers": ["run_sb3"],
    },
    # The paper's size. A longer run would log less often than every 50 updates, which take several seconds.
    "decision_transformer": TRANSFORMER_SIZE
    | {
        "label": "Decision Transformer (updates)",
        "algorithm": "DecisionTransformer",
        "total_frames": 25_000,
        "warmup_frames": 4,
        "peers": ["run_d3rlpy"],
    },
    "iql": _OFFLINE | {"label": "IQL, 256x256 (updates)", "algorithm": "IQL"},
    "td3bc": _OFFLINE | {"label": "TD3BC, 256x256 (updates)", "algorithm": "TD3BC"},
    "recurrent_ppo_cartpole": _RECURRENT
    | {
        "label": "LSTM PPO, CartPole",
        "env": "CartPole-v1",
        "recurrent": "lstm",
        "rollout_steps": 32,
        "batch_size": 128,
        "update_epochs": 4,
        "warmup_frames": 2 * 256,
        "peers": ["run_sb3_contrib"],
    },
    # Agents share parameters, and the critic sees the env's global state.
    "gru_mappo_spread": _RECURRENT
    | {
        "label": "GRU MAPPO, simple_spread",
        "algorithm": "MAPPO",
        "env": "mpe2.simple_spread_v4",
        "env_kwargs": {"N": 3, "max_cycles": 25, "continuous_actions": True},
        "recurrent": "gru",
        "rollout_steps": 25,
        "batch_size": 100,
        "update_epochs": 5,
        "warmup_frames": 2 * 200,
        "peers": ["run_benchmarl"],
    },
}

# Our own ways of stepping envs, with every core and no learning.
STEPPINGS = ("sync", "cores", "threads", "subprocess", "envpool")
STEPPING = {
    f"stepping_{name.lower()}": {"label": name, "env": f"{name}-v5", "num_envs": 16, "warmup_frames": 1}
    for name in ("Hopper", "Humanoid")
}

# The workloads whose first build is timed.
BUILDS = {f"build_{name}": name for name in ("dqn_cartpole", "sac_pendulum", "ppo_hopper", "decision_transformer")}

# Our side sets only the env, the frames and the seed. The rest is for Stable-Baselines3, and spells out our sizes.
WHOLE_RUN: dict[str, Any] = {
    "algorithm": "TD3",
    "env": "Pendulum-v1",
    "total_frames": 60_000,
    "seed": 0,
    "num_envs": 1,
    "rollout_steps": 1,
    "updates_per_rollout": 1,
    "hidden_sizes": [128, 128],
    "activation": "relu",
    "batch_size": 128,
    "lr": 1e-3,
    "gamma": 0.99,
    "tau": 0.01,
    "exploration_noise": 0.3,
    "n_steps": 3,
    "replay_capacity": 1_000_000,
    "random_frames": 3000,
    "normalize_observations": False,
    "normalize_rewards": False,
}

# The rows of features.py: each one's label, and the plain row whose gain it should keep.
FEATURES = {
    "sac": ("SAC", "sac"),
    "priorities": ("SAC with priorities", "sac"),
    "n_steps": ("SAC with 5-step returns", "sac"),
    "hindsight": ("SAC with hindsight", "sac"),
    "demonstrations": ("SAC with demonstrations", "sac"),
    "maddpg": ("MADDPG, 3 agents", "sac"),
    "federation": ("A federation of 3 SAC clients", "sac"),
    "offline": ("IQL on a small log (updates)", "sac"),
    "dqn": ("DQN", "dqn"),
    "replay_memory": ("DQN with a GRU", "dqn"),
    "qmix": ("QMIX, 3 agents", "dqn"),
    "ppo": ("PPO", "ppo"),
    "ppo_memory": ("PPO with GRUs", "ppo"),
    "mixed_actions": ("PPO with mixed actions", "ppo"),
    "mappo": ("MAPPO, 2 agents", "ppo"),
    "opponent_pool": ("MAPPO, 2 agents, with a pool of 5 opponents", "ppo"),
    "turns": ("MAPPO, 50 agents in turn", "ppo"),
    "turns_separate": ("MAPPO, 50 agents in turn, with separate weights", "ppo"),
}

# The rows of joined.py: each one's label, and the parts whose graphs it joins.
JOINED = {
    "sac_pendulum": ("A frame of SAC on Pendulum", ("storing", "updating", "acting")),
    "ppo_pendulum": ("Four updates of PPO on Pendulum", ("updating",) * 4),
}

# The algorithms of default_cost.py, and their envs.
DEFAULT_COSTS = {"PPO": "Pendulum-v1", "DQN": "CartPole-v1", "SAC": "Pendulum-v1", "TD3": "Pendulum-v1"}

# The rows of interfaces.py, and their labels.
INTERFACES = {
    "fit": "The smallest `lightning-rl fit`",
    "evaluate": "`lightning-rl evaluate` of one episode",
    "inspect": "`lightning-rl inspect ENV`",
    "inspect_checkpoint": "`lightning-rl inspect` of a checkpoint",
    "collect": "`lightning-rl collect` of 20 episodes",
    "export": "`lightning-rl export` as a `torch.export` graph",
    "load_policy": "A process that calls `load_policy` and acts once",
    "import_torch": "A process that only imports torch",
    "call": "A policy's call on one observation",
    "call_named": "A policy's call on a dict of 500 named columns",
    "call_series": "A policy's call on a pandas row of 500 columns",
    "call_table": "A policy's call on a DataFrame of 200 such rows",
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
