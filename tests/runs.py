"""Tiny runs, and ways to interrupt and watch them."""

import os
import signal
from pathlib import Path

import lightning as L
from lightning.pytorch.loggers import Logger
from torch import nn

import lightning_rl as lrl
from tests import toys

LAST, BEST = Path("run/checkpoints/last.ckpt"), Path("run/checkpoints/best.ckpt")


def ppo(**arguments):
    """With `data()`: 8 frames and 4 updates a rollout."""
    small = {"actor": lrl.MLP([8]), "critic": lrl.MLP([8]), "rollout_steps": 4, "batch_size": 4, "update_epochs": 2}
    return lrl.PPO(**small | arguments)


def replaying(algorithm=lrl.DDPG, **arguments):
    """With `data()`: 8 frames a rollout, and 4 updates for each after the first two."""
    networks = {"critic": lrl.MLP([8])} | ({} if algorithm is lrl.DQN else {"actor": lrl.MLP([8])})
    small = {"rollout_steps": 4, "batch_size": 4, "prefill_frames": 16, "updates_per_frame": 0.5, "replay_size": 200}
    return algorithm(**networks | small | arguments)


def data(env=toys.Aim, **arguments):
    """Three epochs of three rollouts, none of which ends with an episode."""
    small = {"num_envs": 2, "total_frames": 72, "frames_per_epoch": 24, "seed": 0, "eval_episodes": 2}
    return lrl.RolloutDataModule(env, **small | {"env_kwargs": {"length": 7}} | arguments)


def fit(model, module=None, ckpt_path=None, root=None, **arguments):
    """Train, and return the Trainer. With a `root` it writes checkpoints there, and logs if asked to."""
    writing = {"default_root_dir": root, "logger": False} if root else {}
    fitter = toys.trainer(**writing | arguments)
    fitter.fit(model, module or data(), ckpt_path=ckpt_path)
    return fitter


class OwnNetwork(lrl.Network):
    """A user's network, with dropout so that it draws random numbers."""

    def __init__(self, width=6):
        self.width = width

    def build(self, input_size):
        return nn.Sequential(nn.Linear(input_size, self.width), nn.Dropout(0.2), nn.Softsign())


class CrashError(Exception):
    pass


def crash():
    raise CrashError


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


class At(L.Callback):
    """Calls `action` before one batch of one epoch, on every rank or on one."""

    def __init__(self, epoch, batch, action=terminate, rank=None):
        self.place, self.action, self.rank = (epoch, batch), action, rank

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == self.place and self.rank in (None, trainer.global_rank):
            self.action()


class Watch(L.Callback):
    """Keeps `look(trainer, model, batch)` from before each update, and the frames at each evaluation."""

    def __init__(self, look=lambda trainer, model, batch: None):
        self.look, self.seen, self.evaluated = look, [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.seen.append(self.look(trainer, pl_module, batch))

    def on_validation_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            self.evaluated.append(pl_module.frames)


class ListLogger(Logger):
    """A user's own logger."""

    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        self.settings = dict(params)

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def curve(self, name):
        return {step: metrics[name] for step, metrics in self.rows if name in metrics}
