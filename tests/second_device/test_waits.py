"""How often the host waits for a device, on average. Set-up, logging and evaluation are left out."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector

import lightning_rl as lrl
from lightning_rl.algorithms import base
from lightning_rl.data.rollout_module import RolloutStream
from lightning_rl.envs.shipped.batched_pendulum import BatchedPendulum
from lightning_rl.training.logging import Logging
from tests import toys
from tests.cases import ALGORITHMS, online, teacher
from tests.processes import result_in_child
from tests.second_device import emulator
from tests.second_device.checks import PENDULUMS
from tests.tensor_toys import TensorCounting

pytestmark = pytest.mark.slow

ENVS, STEPS, EPISODE = 2, 64, 25
NET, GRU = lrl.MLP([8]), lrl.GRU(4)
AIM, MATCH = partial(toys.Aim, length=EPISODE), partial(toys.Match, length=EPISODE)
ROUNDS = {"rollout_steps": 32, "batch_size": 16, "update_epochs": 2}
REPLAY = {"batch_size": 4, "prefill_frames": 16, "updates_per_frame": 0.2, "replay_size": 100}
MEMORY, ON_DEVICE = {"sequence_length": 2, "burn_in": 1}, {"replay_storage": "device"}
ON_CPU_ENVS = {
    "PPO": (partial(lrl.PPO, NET, NET, **ROUNDS), AIM),
    "REINFORCE": (partial(lrl.REINFORCE, NET, NET, baseline=True), partial(toys.Match, length=4)),
    "DDPG": (partial(lrl.DDPG, NET, NET, noise="ou", **REPLAY), AIM),
    "TD3": (partial(lrl.TD3, NET, NET, prioritized=True, n_steps=2, **REPLAY | ON_DEVICE), AIM),
    "SAC": (partial(lrl.SAC, GRU, GRU, observation_scaling="running", **REPLAY | MEMORY), AIM),
    "XQC": (partial(lrl.XQC, **REPLAY), AIM),
    "DQN": (partial(lrl.DQN, NET, prioritized=True, **REPLAY), MATCH),
    "Distill": (partial(lrl.Distill, teacher, NET, rollout_steps=1, **REPLAY), AIM),
    "MAPPO": (partial(lrl.MAPPO, GRU, GRU, sequence_length=2, **ROUNDS), toys.Shifts),
    "MADDPG": (partial(lrl.MADDPG, NET, NET, **REPLAY | ON_DEVICE), partial(toys.Team, AIM)),
    "VDN": (partial(lrl.VDN, GRU, **REPLAY | MEMORY), toys.Shifts),
    "QMIX": (partial(lrl.QMIX, NET, **REPLAY), toys.Shifts),
}
ON_DEVICE_ENVS = {
    "PPO": (partial(lrl.PPO, GRU, NET, sequence_length=2, **ROUNDS), PENDULUMS),
    "SAC": (partial(lrl.SAC, NET, NET, **REPLAY | ON_DEVICE), PENDULUMS),
    "DQN": (partial(lrl.DQN, NET, **REPLAY | ON_DEVICE), TensorCounting),
}


def counting(owner, method, total):
    """Return a patch that adds the waits inside a method to `total`."""
    original = getattr(owner, method)

    def call(*args, **kwargs):
        with emulator.host_waits() as waits:
            result = original(*args, **kwargs)
        total.update(waits)
        return result

    return patch.object(owner, method, call)


def count_waits(model, data, precision, **limits):
    """Return the waits at each place, for a step of all envs and for an update."""
    fitter = toys.trainer(accelerator=emulator.NAME, precision=precision, limit_val_batches=0, **limits)
    collecting, updating = Counter(), Counter()
    with ExitStack() as stack:
        stack.enter_context(patch.object(base, "FUSING_DEVICES", [emulator.NAME]))  # As on CUDA.
        stack.enter_context(counting(RolloutStream, "collect", collecting))
        stack.enter_context(counting(lrl.Algorithm, "store", collecting))
        stack.enter_context(counting(fitter.fit_loop, "advance", updating))
        stack.enter_context(counting(Logging, "_log", Counter()))
        fitter.fit(model, data)
    counts = (max(1, model.frames // ENVS), model.updates)
    assert model.updates >= 10
    return [{at: n / count for at, n in x.items()} for x, count in zip((collecting, updating), counts, strict=True)]


def online_waits(make, env, precision):
    limit = {"env_kwargs": {"episode_steps": EPISODE}} if env == PENDULUMS else {}
    frames = ENVS * STEPS
    return count_waits(make(), lrl.RolloutDataModule(env, ENVS, frames, 0, frames_per_epoch=frames, **limit), precision)


def waits_of_torchrls_own_loop():
    env = BatchedPendulum(ENVS, emulator.install(), EPISODE)
    policy = TensorDictModule(lambda seen: seen[:, :1] * 1, ["observation"], ["action"])
    batches = iter(Collector(env, policy, frames_per_batch=ENVS * STEPS, total_frames=-1))
    next(batches)
    with emulator.host_waits() as waits:
        next(batches)
    return waits.total() / STEPS


def test_every_online_algorithm_is_counted():
    assert set(ON_CPU_ENVS) >= {name for name, case in ALGORITHMS.items() if case.source is online}


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "32-true") for name in ON_CPU_ENVS), ("PPO", "16-mixed"), ("DDPG", "16-mixed")]
)
def test_a_step_of_cpu_envs_waits_at_most_twice_and_an_update_hardly_ever(name, precision):
    step, update = result_in_child(online_waits, *ON_CPU_ENVS[name], precision)
    assert 0.9 <= sum(step.values()) <= 2, step
    assert sum(update.values()) < 0.1, update


@pytest.mark.parametrize("name", ON_DEVICE_ENVS)
def test_envs_on_the_device_wait_no_more_than_in_torchrls_own_loop(name):
    step, update = result_in_child(online_waits, *ON_DEVICE_ENVS[name], "32-true")
    assert sum(step.values()) < result_in_child(waits_of_torchrls_own_loop) + 0.1, step
    assert sum(update.values()) < 0.1, update


def offline_waits(name):
    case = ALGORITHMS[name]
    data, limits = case.source(case.env, 0, 1)
    return count_waits(case.make(case.network), data, "32-true", **limits)[1]


@pytest.mark.parametrize("name", [name for name, case in ALGORITHMS.items() if case.source.__name__ == "offline"])
def test_an_update_on_logs_hardly_ever_waits(name):
    update = result_in_child(offline_waits, name)
    assert sum(update.values()) < 0.1, update


def bytes_brought_to_the_host(name):
    """Return how many bytes come to the host for each frame that is collected, with many envs."""
    make, env = ON_DEVICE_ENVS[name]
    check, moved = emulator._check, []

    def noting(op, given, written):
        if op == "copy_" and given["self"].is_cpu and not given["src"].is_cpu:
            moved.append(given["src"].nbytes)
        check(op, given, written)

    model = make(**({"batch_size": 4096} if name == "PPO" else {"updates_per_frame": 0.001, "replay_size": 50_000}))
    data = lrl.RolloutDataModule(env, 1024, 1024 * 32, 0, frames_per_epoch=1024 * 32)
    watched = patch.object(emulator, "_check", noting)
    with (
        patch.object(RolloutStream, "collect", watched(RolloutStream.collect)),
        patch.object(lrl.Algorithm, "store", watched(lrl.Algorithm.store)),
    ):
        toys.trainer(accelerator=emulator.NAME, limit_val_batches=0).fit(model, data)
    return sum(moved) / model.frames


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_of_a_thousand_envs_on_the_device_only_flags_come_to_the_host(name):
    assert result_in_child(bytes_brought_to_the_host, name) < torch.float32.itemsize
