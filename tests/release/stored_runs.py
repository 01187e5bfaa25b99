"""The runs that the releases stopped and stored. These definitions belong to the stored files, and never change."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import lightning_rl as lrl
from tests import runs, toys

FIXTURES = Path(__file__).parents[1] / "fixtures"
AIM, MATCH = functools.partial(toys.Aim, length=7), functools.partial(toys.Match, length=7)
AIMING_TEAM, MATCHING_TEAM = (functools.partial(toys.Team, env) for env in (AIM, MATCH))
# The rates are high, so that a resume that goes wrong ends far from the right policy.
ON_POLICY = {"lr": 1e-2, "rollout_steps": 4, "batch_size": 4, "update_epochs": 2}
CLIENT = {"lr": 1e-2, "rollout_steps": 4, "batch_size": 4, "updates_per_frame": 0.5, "prefill_frames": 8}
CLIENT |= {"replay_size": 48, "schedule": "cosine"}
REPLAY = CLIENT | {"prefill_frames": 16, "observation_scaling": "running"}
WINDOWS = REPLAY | {"sequence_length": 2, "burn_in": 1}
TRANSFORMER = {"lr": 1e-2, "hidden_size": 8, "num_layers": 1, "context_length": 3, "max_timestep": 8, "batch_size": 4}


def mlp():
    return lrl.MLP([8])


def cnn():
    return lrl.CNN([[2, 3, 2]], [8])


def online(env):
    return lrl.RolloutDataModule(env, num_envs=2, total_frames=72, frames_per_epoch=24, eval_episodes=1, seed=0)


def federation(env):
    return lrl.FederatedDataModule([env] * 2, num_envs=2, total_frames=48, frames_per_epoch=24, eval_episodes=1, seed=0)


def episodes():
    """Six episodes in the spaces of `toys.Aim`, made without random numbers."""
    waves = np.sin(np.arange(6 * 8 * 5, dtype=np.float64) ** 2).astype(np.float32).reshape(6, 8, 5)
    return [
        {"observations": wave[:, :2], "actions": wave[:7, 2:4] * [1.5, 0.04] + [4, -0.05], "rewards": wave[:7, 4]}
        for wave in waves
    ]


def logged(env):
    return lrl.TrajectoryDataModule(episodes(), env, updates_per_epoch=5, eval_episodes=1, seed=0)


def demonstrated(env):
    sizes = {"num_envs": 2, "total_frames": 72, "frames_per_epoch": 24, "eval_episodes": 1}
    return lrl.RolloutDataModule(env, demonstrations=episodes(), seed=0, **sizes)


class Reach(gym.Env):
    """Moves along a line for seven steps, and is paid minus its distance from a goal."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.Box(-9, 9, (1,))))

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.float32(self.np_random.uniform(-2, 2, (2, 1)))
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, self.steps == 7, {}


def from_a_log():
    """A model that has learned from a log, and now goes on in an env."""
    if not Path("offline.ckpt").exists():
        runs.fit(lrl.TD3BC(mlp(), mlp(), batch_size=4), logged(AIM), max_steps=3).save_checkpoint("offline.ckpt")
    return lrl.TD3(mlp(), mlp(), initial_weights="offline.ckpt", handover_updates=60, **REPLAY)


@dataclass(frozen=True)
class Run:
    model: Callable
    env: Callable
    data: Callable = online
    limits: dict = field(default_factory=dict)
    discrete: bool = False

    def fit(self, **arguments):
        """Train in the folder "run", and return the model and the Trainer."""
        model = self.model()
        return model, runs.fit(model, self.data(self.env), root="run", **self.limits, **arguments)


RUNS = {
    "PPO-images": Run(lambda: lrl.PPO(cnn(), cnn(), **ON_POLICY), toys.Lamp, discrete=True),
    "REINFORCE-baseline": Run(lambda: lrl.REINFORCE(mlp(), mlp(), baseline=True, lr=1e-2), AIM),
    "TD3-prioritized": Run(lambda: lrl.TD3(actor=mlp(), critic=mlp(), prioritized=True, n_steps=2, **REPLAY), AIM),
    "SAC": Run(lambda: lrl.SAC(actor=mlp(), critic=mlp(), **REPLAY), AIM),
    "SAC-recurrent": Run(lambda: lrl.SAC(actor=lrl.GRU(4, before=mlp()), critic=lrl.GRU(4), **WINDOWS), AIM),
    "DQN-images": Run(lambda: lrl.DQN(cnn(), dueling=True, target_interval=5, **REPLAY), toys.Lamp, discrete=True),
    "MAPPO": Run(lambda: lrl.MAPPO(mlp(), mlp(), **ON_POLICY), AIMING_TEAM),
    "MADDPG-recurrent": Run(lambda: lrl.MADDPG(lrl.LSTM(4), lrl.LSTM(4), noise="ou", **WINDOWS), AIMING_TEAM),
    "VDN": Run(lambda: lrl.VDN(mlp(), **REPLAY), MATCHING_TEAM, discrete=True),
    "BC": Run(lambda: lrl.BC(mlp(), context_length=3, batch_size=4, lr=1e-2), AIM, logged, {"max_steps": 15}),
    "DecisionTransformer": Run(lambda: lrl.DecisionTransformer(**TRANSFORMER), AIM, logged, {"max_steps": 15}),
    "Federated": Run(lambda: lrl.Federated(lrl.DDPG(mlp(), mlp(), **CLIENT), 2), AIM, federation),
    "Federated-images": Run(lambda: lrl.Federated(lrl.DQN(cnn(), **CLIENT), 2), toys.Lamp, federation, discrete=True),
}
FIRST_RELEASE = list(RUNS)
LOGGED = {"lr": 1e-2, "batch_size": 4}
RUNS |= {
    "XQC": Run(lambda: lrl.XQC(*[lrl.MLP([8], batch_norm=True)] * 2, atoms=11, **REPLAY), AIM),
    "DQN-categorical": Run(lambda: lrl.DQN(mlp(), atoms=11, **REPLAY), MATCH, discrete=True),
    "QMIX": Run(lambda: lrl.QMIX(mlp(), **REPLAY), MATCHING_TEAM, discrete=True),
    "IQL-prioritized": Run(lambda: lrl.IQL(mlp(), mlp(), prioritized=True, **LOGGED), AIM, logged, {"max_steps": 15}),
    "TD3BC": Run(lambda: lrl.TD3BC(mlp(), mlp(), **LOGGED), AIM, logged, {"max_steps": 15}),
    "SAC-hindsight": Run(lambda: lrl.SAC(mlp(), mlp(), hindsight_goals=2, **REPLAY), Reach),
    "SAC-demonstrations": Run(lambda: lrl.SAC(mlp(), mlp(), prioritized=True, **REPLAY), AIM, demonstrated),
    "TD3-handover": Run(from_a_log, AIM),
    "Federated-private": Run(
        lambda: lrl.Federated(lrl.PPO(mlp(), mlp(), **ON_POLICY), 4, private=["critics"], merge_rule=lrl.FisherAvg()),
        AIM,
        federation,
    ),
}
# The checkpoint format of each release, and its runs.
STORED = {1: FIRST_RELEASE, 2: list(RUNS)}


def folder(release):
    return FIXTURES / f"release_{release}/stopped"


def numbers(action):
    parts = action.values() if isinstance(action, dict) else [action]
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


def behaviour(policy, run):
    """Return a policy's actions on six observations in a row, which do not depend on those actions.

    A choice hides small changes, so discrete policies also give quantiles of their weights, whatever those are named.
    """
    env = run.env()
    found = {"actions": [numbers(policy(env.reset(seed=seed)[0])) for seed in range(6)]}
    if run.discrete:
        weights = torch.cat([each.flatten() for each in policy.actors.parameters()])
        found["weights"] = weights.quantile(torch.linspace(0, 1, 17)).tolist()
    return found


def behaviours(run):
    """Return the behaviour of last.ckpt in the folder "run", and of each client's checkpoint."""
    files = [runs.LAST, *sorted(runs.LAST.parent.glob("clients/*.ckpt"))]
    return {file.stem: behaviour(lrl.load_policy(file), run) for file in files}


def counts(model):
    return {"frames": model.frames, "updates": model.updates}
