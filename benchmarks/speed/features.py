"""Frames a second with each feature, eager and compiled, and the share of the plain algorithm's gain that it keeps.

    python -m benchmarks.speed.features
    python -m benchmarks.speed.features sac hindsight --trial
    python -m cProfile -o hindsight.prof -m benchmarks.speed.features hindsight --sides compiled --trial --seconds 5

Everything trains in this process, on one thread and in cheap envs. Arguments that a row does not name are the defaults.
"""

import logging
import warnings
from functools import partial

import numpy as np
import torch

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch
from benchmarks.speed import rounds
from benchmarks.speed.cheap_envs import Car, InTurn, Reach, Together
from benchmarks.speed.hopper_log import random_steps
from benchmarks.speed.rounds import Sides, repeat
from benchmarks.speed.settings import FEATURES
from benchmarks.speed.tables import feature_table
from benchmarks.speed.training import fit

LAP_SECONDS = 1.0
TOTAL_FRAMES = 200_000
PREFILL_FRAMES = 200
CLIENTS = 3
GRU = {"actor": lrl.GRU(64), "critic": lrl.GRU(64)}
PENDULUM = {"env": "Pendulum-v1"}
CARTPOLE = {"env": "CartPole-v1"}
TEAM = {"env": Together, "env_kwargs": {"agents": 3}}
DUEL = {"env": Together, "env_kwargs": {"agents": 2}}
GAME = {"env": InTurn, "env_kwargs": {"agents": 50}}


def pendulum_log() -> dict[str, np.ndarray]:
    steps = random_steps(np.random.default_rng(0), 10_000)
    steps["observations"] = steps["observations"][:, :3] * 2 - 1
    steps["actions"] = steps["actions"][:, :1] * 4 - 2
    return steps


# Each row's algorithm, its arguments, and those of its DataModule.
ROWS = {
    "sac": (lrl.SAC, {}, PENDULUM),
    "priorities": (lrl.SAC, {"prioritized": True}, PENDULUM),
    "n_steps": (lrl.SAC, {"n_steps": 5}, PENDULUM),
    "hindsight": (lrl.SAC, {"hindsight_goals": 4}, {"env": Reach}),
    "demonstrations": (lrl.SAC, {}, PENDULUM | {"demonstrations": pendulum_log()}),
    "maddpg": (lrl.MADDPG, {}, TEAM),
    "federation": (lrl.SAC, {}, PENDULUM | {"client_env_kwargs": [{"g": 9 + each} for each in range(CLIENTS)]}),
    "offline": (lrl.IQL, {}, {"source": pendulum_log(), "validation_fraction": 0}),
    "dqn": (lrl.DQN, {}, CARTPOLE),
    "replay_memory": (lrl.DQN, {"critic": GRU["critic"]}, CARTPOLE),
    "qmix": (lrl.QMIX, {}, TEAM),
    "ppo": (lrl.PPO, {}, PENDULUM),
    "ppo_memory": (lrl.PPO, GRU, PENDULUM),
    "mixed_actions": (lrl.PPO, {}, {"env": Car}),
    "mappo": (lrl.MAPPO, {}, DUEL),
    "opponent_pool": (lrl.MAPPO, {}, DUEL | {"opponent_pool": 5, "opponent_interval": 2048}),
    "turns": (lrl.MAPPO, {"rollout_steps": 64}, GAME),
    "turns_separate": (lrl.MAPPO, {"rollout_steps": 64, "share_parameters": False}, GAME),
}
# Its graph would hold 100 networks, and takes too long to build.
EAGER_ONLY = ("turns_separate",)


def lap(name: str, compile: bool, seconds: float) -> dict[str, float]:
    """Start a run, and time what follows its first log. By then it has made updates, and so has its graphs."""
    algorithm, arguments, source = ROWS[name]
    if issubclass(algorithm, lrl.OffPolicyAlgorithm) and "env" in source:
        arguments = arguments | {"prefill_frames": PREFILL_FRAMES}
    model = algorithm(compile=compile, **arguments)
    limits = {}
    if "source" in source:
        data = lrl.TrajectoryDataModule(seed=0, **source)
        limits["max_steps"] = TOTAL_FRAMES // 2
    elif "client_env_kwargs" in source:
        model = lrl.Federated(model)
        data = lrl.FederatedDataModule(total_frames=TOTAL_FRAMES // 2, seed=0, **source)
    else:
        data = lrl.RolloutDataModule(total_frames=TOTAL_FRAMES, seed=0, **source)
    frames_to_fill_pool = source.get("opponent_pool", 0) * source.get("opponent_interval", 0)
    watch = Stopwatch(max(1, frames_to_fill_pool), seconds)
    fit(model, data, watch, **limits)
    result = watch.lap()
    if "client_env_kwargs" in source:  # A federation logs against the frames of one client.
        result["frames"] *= CLIENTS
    return result


def sides_of(name: str, seconds: float) -> Sides:
    sides = {"eager": repeat(lap, name, False, seconds)}
    if name not in EAGER_ONLY:
        sides["compiled"] = repeat(lap, name, True, seconds)
    return sides


def main() -> None:
    parser = rounds.make_parser(description=__doc__, rows=FEATURES, results="features")
    parser.add_argument("--seconds", type=float, default=LAP_SECONDS, help="the least that a side trains in a round")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(feature_table(rounds.measure(args, FEATURES, partial(sides_of, seconds=args.seconds))))


if __name__ == "__main__":
    main()
