"""Our side of a workload. It uses only documented names, so that it runs on the last release too."""

import time
import warnings
from dataclasses import dataclass

import lightning as L

import lightning_rl as lrl
from benchmarks.speed.settings import TRANSFORMER_SIZE
from benchmarks.stored_runs import quiet_trainer


@dataclass(frozen=True)
class Clocks:
    wall: float
    cpu: float


class Stopwatch(L.Callback):
    """Reads the clocks when training starts and after each epoch, so the warm-up must be a whole number of epochs.

    A hook that ran between two updates would change what is timed, since a compiled run then updates eagerly.

    Attributes:
        marks: The clocks, by the frames trained on, or offline by the updates.
    """

    def __init__(self) -> None:
        self.marks: dict[int, Clocks] = {}

    def on_train_start(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        self.marks[0] = Clocks(time.perf_counter(), time.process_time())

    def on_train_epoch_end(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        offline = isinstance(trainer.datamodule, lrl.TrajectoryDataModule)
        self.marks[model.updates if offline else model.frames] = Clocks(time.perf_counter(), time.process_time())

    def result(self, start: int, end: int) -> dict[str, float]:
        """Return the times of the steady part, from `start` to `end`, and of the warm-up before it."""
        return {
            "frames": end - start,
            "seconds": self.marks[end].wall - self.marks[start].wall,
            "cpu_seconds": self.marks[end].cpu - self.marks[start].cpu,
            "warmup_seconds": self.marks[start].wall - self.marks[0].wall,
        }


def ours(settings: dict, compile: bool, ranks: int = 1) -> dict[str, float]:
    """Time a workload."""
    watch = Stopwatch()
    train(settings, compile, watch, ranks)
    return watch.result(settings["warmup_frames"], settings["warmup_frames"] + settings["frames"])


def train(settings: dict, compile: bool, callback: L.Callback, ranks: int = 1) -> None:
    """Train on a workload, in epochs as long as its warm-up."""
    start = settings["warmup_frames"]
    end = start + settings["frames"]
    if settings["algorithm"] == "DecisionTransformer":
        model = lrl.DecisionTransformer(**{name: settings[name] for name in TRANSFORMER_SIZE}, compile=compile)
        data = lrl.TrajectoryDataModule(settings["file"], validation_fraction=0, updates_per_epoch=start, seed=0)
        limits = {"max_steps": end}
    else:
        model = build(settings, compile)
        env = settings["env"].replace("mpe2.", "mpe2/")
        data = lrl.RolloutDataModule(
            env, settings["num_envs"], end, settings["seed"], settings.get("env_kwargs"), frames_per_epoch=start
        )
        limits = {}
    fit(model, data, devices=ranks, callbacks=[callback], **limits)


def fit(model: lrl.Algorithm, data: L.LightningDataModule, **arguments: object) -> None:
    """Train without evaluating, logging or saving. It is an error if a model that is to compile does not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True is ignored")
        quiet_trainer(limit_val_batches=0, **arguments).fit(model, data)


def build(settings: dict, compile: bool) -> L.LightningModule:
    network = lrl.MLP(settings["hidden_sizes"], settings["activation"])
    if "recurrent" in settings:  # Our dense layer comes before the memory, and the peers' after it.
        network = {"gru": lrl.GRU, "lstm": lrl.LSTM}[settings["recurrent"]](settings["recurrent_size"], before=network)
    same = (
        "lr",
        "gamma",
        "batch_size",
        "rollout_steps",
        "gae_lambda",
        "clip_range",
        "update_epochs",
        "max_grad_norm",
        "tau",
    )
    arguments = {name: settings[name] for name in same if name in settings} | {"critic": network, "compile": compile}
    arguments |= {
        "observation_scaling": "running" if settings["normalize_observations"] else "none",
        "schedule": "constant",
    }
    if "replay_capacity" not in settings:
        arguments |= {"actor": network, "normalize_rewards": settings["normalize_rewards"]}
    else:
        rate = settings["updates_per_rollout"] / settings["rollout_steps"] / settings["num_envs"]
        arguments |= {"replay_size": settings["replay_capacity"], "prefill_frames": settings["random_frames"]}
        arguments |= {"updates_per_frame": rate, "n_steps": 1}
    if settings["algorithm"] == "DDPG":
        arguments |= {"actor": network, "noise_std": settings["exploration_noise"]}
    if settings["algorithm"] == "SAC":
        arguments["actor"] = network
    if settings["algorithm"] == "DQN":
        arguments |= {"epsilon_start": settings["epsilon"], "epsilon_end": settings["epsilon"], "double": False}
        arguments["target_interval"] = round(settings["target_interval_frames"] * rate)
    if "recurrent" in settings:
        arguments["sequence_length"] = settings["rollout_steps"]
    return getattr(lrl, settings["algorithm"])(**arguments)
