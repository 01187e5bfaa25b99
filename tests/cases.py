"""A small run of every algorithm, with and without memory. A new one joins the contract by a line in `ALGORITHMS`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

import lightning_rl as lrl
import lightning_rl.algorithms
from tests import runs, toys
from tests.plants import Heater

AIM, MATCH = functools.partial(toys.Aim, length=7), functools.partial(toys.Match, length=7)
AIMING_TEAM, MATCHING_TEAM = (functools.partial(toys.Team, env) for env in (AIM, MATCH))
MEMORY = lrl.GRU(4, before=lrl.MLP([8]))
ON_POLICY = {"rollout_steps": 4, "batch_size": 4, "update_epochs": 2, "sequence_length": 2}
# The replay wraps around, and statistics are running ones, so that both have to be saved and shared.
REPLAY = {"rollout_steps": 4, "batch_size": 4, "prefill_frames": 16, "updates_per_frame": 0.5, "replay_size": 48}
REPLAY |= {"sequence_length": 2, "burn_in": 1, "observation_scaling": "running", "schedule": "cosine"}
CLIENT = REPLAY | {"observation_scaling": "bounds", "prefill_frames": 8}
LOGGED = {"batch_size": 4, "sequence_length": 2, "burn_in": 1, "schedule": "cosine"}
TRANSFORMER = {"hidden_size": 8, "num_layers": 1, "context_length": 3, "max_timestep": 8, "batch_size": 4}


def online(env, seed, ranks):
    return runs.data(env, env_kwargs={}, seed=seed, total_frames=72 * ranks, frames_per_epoch=24 * ranks), {}


def limited(env, seed, ranks):
    sizes = {"total_frames": 72 * ranks, "frames_per_epoch": 24 * ranks}
    return runs.data(env, seed=seed, privileged=["draught"], cost="watts", **sizes), {}


def teacher(observation):
    return [4 + observation[0], 0.0]


def federation(env, seed, ranks):
    sizes = {"num_envs": 2, "total_frames": 48, "frames_per_epoch": 24, "eval_episodes": 1}
    return lrl.FederatedDataModule([env] * max(2, ranks), seed=seed, **sizes), {}


def offline(env, seed, ranks):
    generator, actions = np.random.default_rng(0), env().action_space
    actions.seed(0)
    log = [
        {
            "observations": generator.normal(size=(8, 2)).astype(np.float32),
            "actions": np.stack([actions.sample() for _ in range(7)]),
            "rewards": generator.normal(size=7),
        }
        for _ in range(6)
    ]
    return lrl.TrajectoryDataModule(log, env, seed=seed, updates_per_epoch=5, eval_episodes=2), {"max_steps": 15}


@dataclass(frozen=True)
class Case:
    """`make(network)` gives the model, and `source(env, seed, ranks)` its data and the Trainer's limits."""

    make: Callable
    env: Callable
    source: Callable = online
    takes_network: bool = True
    batches_share_a_round: bool = True
    steps_once: bool = True  # Whether a step of the Trainer is one update.
    network: lrl.Network = field(default_factory=lambda: lrl.MLP([8]))


ALGORITHMS = {
    "PPO": Case(lambda net: lrl.PPO(net, net, **ON_POLICY), AIM),
    "REINFORCE": Case(lambda net: lrl.REINFORCE(net, net, baseline=True), MATCH, batches_share_a_round=False),
    "DDPG": Case(lambda net: lrl.DDPG(net, net, noise="ou", **REPLAY), AIM),
    "TD3": Case(lambda net: lrl.TD3(actor=net, critic=net, prioritized=True, n_steps=2, **REPLAY), AIM),
    "SAC": Case(lambda net: lrl.SAC(actor=net, critic=net, **REPLAY), AIM),
    "XQC": Case(lambda net: lrl.XQC(net, net, atoms=11, **REPLAY), AIM, network=lrl.MLP([8], batch_norm=True)),
    "DQN": Case(lambda net: lrl.DQN(net, prioritized=True, target_interval=5, epsilon_frames=50, **REPLAY), MATCH),
    "MAPPO": Case(lambda net: lrl.MAPPO(net, net, **ON_POLICY), MATCHING_TEAM),
    "MADDPG": Case(lambda net: lrl.MADDPG(net, net, **REPLAY), AIMING_TEAM),
    "VDN": Case(lambda net: lrl.VDN(net, **REPLAY), MATCHING_TEAM),
    "QMIX": Case(lambda net: lrl.QMIX(net, **REPLAY), functools.partial(MATCHING_TEAM, state=True)),
    "BC": Case(lambda net: lrl.BC(net, context_length=3, batch_size=4), AIM, offline),
    "DecisionTransformer": Case(lambda _: lrl.DecisionTransformer(**TRANSFORMER), AIM, offline, takes_network=False),
    "IQL": Case(lambda net: lrl.IQL(net, net, prioritized=True, n_steps=2, **LOGGED), AIM, offline),
    "TD3BC": Case(lambda net: lrl.TD3BC(net, net, critic_penalty=0.1, **LOGGED), AIM, offline),
    "Distill": Case(lambda net: lrl.Distill(teacher, net, **REPLAY), AIM),
    "Federated": Case(lambda net: lrl.Federated(lrl.DDPG(net, net, **CLIENT), 2), AIM, federation, steps_once=False),
}
WITH_NETWORK = [name for name, case in ALGORITHMS.items() if case.takes_network]
CASES = ALGORITHMS | {
    f"{name}-recurrent": replace(ALGORITHMS[name], network=(lrl.GRU, lrl.LSTM)[number % 2](4, before=lrl.MLP([8])))
    for number, name in enumerate(WITH_NETWORK)
}
CASES |= {
    "PPO-limited": Case(lambda net: lrl.PPO(net, net, cost_limit=0.6, **ON_POLICY), Heater, limited, network=MEMORY),
    "SAC-limited": Case(lambda net: lrl.SAC(net, net, cost_limit=0.6, **REPLAY), Heater, limited, network=MEMORY),
}


def train(case, seed=0, ranks=1, **arguments):
    model, (module, limits) = case.make(case.network), case.source(case.env, seed, ranks)
    return model, runs.fit(model, module, **limits | {"devices": ranks} | arguments)


def outcome(model, fitter):
    """Return all that two equal runs have in common."""
    counts = {"step": fitter.global_step, "epoch": fitter.current_epoch}
    score = {"score": fitter.callback_metrics["eval/return"]}
    return model.state_dict() | score | {name: torch.tensor(count) for name, count in counts.items()}


def train_with_stops(case, **arguments):
    """Crash, which goes back to an epoch's end; resume and be told to stop within a round; resume again."""
    with pytest.raises(runs.CrashError):
        train(case, root="run", callbacks=[runs.At(1, 1, runs.crash)], **arguments)
    with pytest.raises(SystemExit):
        train(case, root="run", ckpt_path=runs.LAST, callbacks=[runs.At(1, 0)], **arguments)
    if case.batches_share_a_round and case.steps_once:
        assert "round" in torch.load(runs.LAST)["lightning_rl"]["run"]["ranks"][0]["stream"]
    return train(case, root="run", ckpt_path=runs.LAST, **arguments)


def play(policy, env):
    observations, actions = [env.reset(seed=5)[0]], []
    for _ in range(6):
        actions.append(policy(observations[-1]))
        observations.append(env.step(actions[-1])[0])
    return observations[:-1], actions
