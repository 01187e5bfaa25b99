"""Calls of a loaded policy, for interfaces.py. It uses only documented names, and so runs on the release too."""

import itertools
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd

import lightning_rl as lrl
from benchmarks.peers.timing import Turns
from benchmarks.stored_runs import quiet_trainer

COLUMNS = [f"sensor_{number}" for number in range(500)]
CALLS_BETWEEN_MARKS = 10


def loaded(model: lrl.Algorithm, data: L.LightningDataModule) -> lrl.Policy:
    """Return the policy of a checkpoint after one update."""
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, data)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(Path(folder, "policy.ckpt"))
        return lrl.load_policy(Path(folder, "policy.ckpt"))


def call_in_turns(policy: lrl.Policy, observation: object, settings: dict) -> None:
    turns = Turns(settings)
    for calls in itertools.count(0, CALLS_BETWEEN_MARKS):
        turns.mark(calls)
        for _ in range(CALLS_BETWEEN_MARKS):
            policy(observation)


def wide_policy_and_table() -> tuple[lrl.Policy, pd.DataFrame]:
    steps = np.arange(200)
    values = np.random.default_rng(0).normal(size=(len(steps), len(COLUMNS) + 2))
    log = pd.DataFrame(values, columns=[*COLUMNS, "action", "reward"]).assign(episode=steps // 20)
    data = lrl.TrajectoryDataModule(log, validation_fraction=0, columns={"observations": "sensor_*"})
    return loaded(lrl.BC(), data), log[COLUMNS]


def call(settings: dict) -> None:
    policy = loaded(lrl.PPO(rollout_steps=64), lrl.RolloutDataModule("CartPole-v1", num_envs=1))
    call_in_turns(policy, np.zeros(4, np.float32), settings)


def call_named(settings: dict) -> None:
    policy, table = wide_policy_and_table()
    call_in_turns(policy, table.iloc[0].to_dict(), settings)


def call_series(settings: dict) -> None:
    policy, table = wide_policy_and_table()
    call_in_turns(policy, table.iloc[0], settings)


def call_table(settings: dict) -> None:
    call_in_turns(*wide_policy_and_table(), settings)
