"""Our side of a workload. It uses only documented names, so that it runs on the last release too."""

import warnings

import lightning as L
from lightning.pytorch.loggers import Logger

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch, Turns
from benchmarks.speed.settings import TRANSFORMER_SIZE
from benchmarks.stored_runs import quiet_trainer


class Marks(Logger):
    """Marks a stopwatch whenever the run logs, and stops the run when the lap is over.

    A run logs between two rollouts, against its frames or offline its updates. A hook around each batch would change
    what is timed, since a compiled run could then not make many updates in one step.
    """

    name = "marks"
    version = 0

    def __init__(self, watch: Stopwatch) -> None:
        super().__init__()
        self.watch = watch
        self.trainer: L.Trainer | None = None

    def log_hyperparams(self, *_: object, **__: object) -> None:
        pass

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        if self.watch.mark(step):
            self.trainer.should_stop = True


def fit(model: L.LightningModule, data: L.LightningDataModule, watch: Stopwatch, **arguments: object) -> None:
    """Train until the lap is over, with no evaluation and no file. It is an error if a model fails to compile."""
    marks = Marks(watch)
    marks.trainer = quiet_trainer(limit_val_batches=0, logger=marks, **arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True")
        marks.trainer.fit(model, data)


def in_turns(settings: dict) -> None:
    train(settings, Turns(settings))


def train(settings: dict, watch: Stopwatch, **arguments: object) -> None:
    """Train on a workload. Its settings also say whether to `compile`."""
    if "file" in settings:
        model = offline_model(settings)
        data = lrl.TrajectoryDataModule(settings["file"], validation_fraction=0, seed=0)
        arguments["max_steps"] = settings["total_frames"]
    else:
        model = online_model(settings)
        same = ("num_envs", "total_frames", "seed", "env_kwargs", "stepping", "frames_per_epoch")
        env = settings["env"].replace("mpe2.", "mpe2/")
        data = lrl.RolloutDataModule(env, **{name: settings[name] for name in same if name in settings})
    fit(model, data, watch, **arguments)


def offline_model(settings: dict) -> L.LightningModule:
    if settings["algorithm"] == "DecisionTransformer":
        arguments = {name: settings[name] for name in TRANSFORMER_SIZE}
    else:
        network = lrl.MLP(settings["hidden_sizes"], settings["activation"])
        arguments = {"actor": network, "critic": network, "batch_size": settings["batch_size"]}
    return getattr(lrl, settings["algorithm"])(compile=settings["compile"], **arguments)


def online_model(settings: dict) -> L.LightningModule:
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
    arguments = {name: settings[name] for name in same if name in settings} | {
        "critic": network,
        "compile": settings["compile"],
    }
    arguments |= {
        "observation_scaling": "running" if settings["normalize_observations"] else "none",
        "normalize_rewards": settings["normalize_rewards"],
        "schedule": "constant",
    }
    if "replay_capacity" not in settings:
        arguments["actor"] = network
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
