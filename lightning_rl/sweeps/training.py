"""What happens in a run's own process: checking settings, training, and scoring the result."""

import json
import math
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import DEFAULTS, argument_defaults, as_config, class_path, map_dicts, to_yaml, unsaved
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.checkpoints.stored_settings import as_call
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.data.trajectory_module import TrajectoryDataModule
from lightning_rl.errors import RunError, UsageError, suggestion
from lightning_rl.files import file_lock
from lightning_rl.networks.given import copy_modules
from lightning_rl.results.runs import flatten
from lightning_rl.run_layout import CHECKPOINTS, LAST, LOCK
from lightning_rl.settings.classes import Settings
from lightning_rl.settings.lightning_cli import RunCLI, prepare, secrets_off_the_command_line, train
from lightning_rl.settings.merging import overlay
from lightning_rl.sweeps.inputs import imported_inputs
from lightning_rl.sweeps.processes import Tell
from lightning_rl.training.diagnosis import verdict_of
from lightning_rl.training.setup import choose_monitor

CURVE = "curve.json"
# The defaults that a sweep began with, by class. With the entry `EARLIER`, they are the `EARLIER_DEFAULTS`.
DEFAULTS_FILE = "defaults.yaml"
EARLIER = "of_an_earlier_release"
DEFAULTS_LOCK = ".defaults.lock"
LOGGERS_LOCK = ".loggers.lock"
NEWS_SECONDS = 0.5


@dataclass(frozen=True)
class Scoring:
    """What a run is judged by: a metric, whether its "max" or "min" is best, and how many fresh episodes to play."""

    metric: str
    mode: str
    episodes: int


@dataclass(frozen=True)
class Checked:
    """Settings that can be trained.

    Attributes:
        values: Each one as the parser read it.
        monitor: The metric and mode that pick best.ckpt.
        held_out: The episodes of a log that are not trained on, or None for a run that learns from an env.
        modules: The user's code that has been imported.
    """

    values: dict[str, object]
    has_env: bool
    monitor: tuple[str, str] | None
    held_out: int | None
    modules: list[str]


def check(candidates: Sequence[Settings], tell: Tell) -> list[Checked]:
    """Make each candidate's model and data without training, so that `fit`'s refusals come before any run."""
    checked = []
    data = None
    data_settings = None
    for settings in candidates:
        cli, _ = prepare([], None, _as_flags(settings))
        _check_ends(cli)
        if data is None or settings["data"] != data_settings:  # Logs are slow to read, and large to keep.
            data = cli.datamodule
            data_settings = settings["data"]
        monitor = held_out = None
        try:
            cli.model.check_data(data)
            cli.model.build(data.spaces)
            monitor = choose_monitor(cli.trainer, cli.model, data)
            if isinstance(data, TrajectoryDataModule):
                held_out = len(data.validation[1])
        except UsageError:
            raise
        except Exception:  # The user's own code has crashed, which its run will record.
            pass
        has_env = data.evaluator.maker is not None
        checked.append(Checked(flatten(cli.parsed()), has_env, monitor, held_out, imported_inputs(settings)))
    return checked


def train_and_score(settings: Settings, root: Path, folder: Path, scoring: Scoring, tell: Tell) -> dict[str, Any]:
    """Train in `folder`, from its last.ckpt if it has one. Return the result, which is empty if it was pruned."""
    last = folder / CHECKPOINTS / LAST
    resumed = str(last) if last.is_file() else None
    flags = _as_flags(overlay(settings, [{"trainer.default_root_dir": str(folder)}]))
    with file_lock(folder / LOCK):  # Wait for whatever is left of an earlier process.
        started = time.process_time()
    cli, _ = prepare([], resumed, flags)
    if not resumed:
        flags += _keep_defaults(cli, root)
    sys.argv = ["lightning-rl", "fit", *flags, *(["--ckpt_path", resumed] if resumed else [])]  # For further ranks.
    reporting = Reporting(settings, folder, scoring.metric, tell)
    cli.trainer.callbacks.append(reporting)  # type: ignore[attr-defined]
    try:
        with secrets_off_the_command_line([], resumed, flags):
            if not isinstance(settings["trainer"].get("logger"), bool | None):
                _open_loggers(cli.trainer, root)
            train(cli, resumed)
    except SystemExit:
        if reporting.pruned:
            return {}
        raise
    finally:
        tell("modules", imported_inputs(settings))  # An env may import more as it runs.
    cpu_seconds = time.process_time() - started
    step_unit = cli.datamodule.stream.unit
    fresh = _play_fresh_episodes(cli.model, cli.datamodule, scoring.episodes)
    score = fresh.get(scoring.metric, next(reversed(reporting.curve.values()), math.nan))
    if not math.isfinite(score):
        raise RunError(f"The run ended with no finite {scoring.metric}.")
    return {
        "score": score,
        "fresh_episodes": scoring.metric in fresh,
        "metrics": {name: value for name, value in fresh.items() if math.isfinite(value)},
        "frames": cli.model.frames,
        "updates": cli.model.updates,
        "cpu_seconds": None if resumed else round(cpu_seconds, 1),
        "env": cli.datamodule.evaluator.maker.name if fresh else "",
        "step_unit": step_unit,
        "not_learned": verdict_of(cli.trainer),
        "curve": {step: value for step, value in reporting.curve.items() if math.isfinite(value)},
    }


def _keep_defaults(cli: RunCLI, root: Path) -> list[str]:
    """Give a new run the defaults that the sweep's other runs had. Return the flags that tell further ranks."""
    model: Algorithm = cli.model
    with file_lock(root / DEFAULTS_LOCK):
        recorded = yaml.safe_load((root / DEFAULTS_FILE).read_bytes())
        before = len(recorded)
        stored = _with_defaults(model, recorded)
        if len(recorded) > before:
            write_atomically(to_yaml(recorded), root / DEFAULTS_FILE)
    model.take_defaults(stored)
    kept = model.unusual_arguments()
    if not kept:
        return []
    warnings.warn(f"New runs keep the defaults that this sweep began with: {as_call(kept)}.", stacklevel=1)
    if cli.trainer.num_devices == 1:
        return []
    model.check_data(cli.datamodule)
    described = copy_modules(model).build(cli.datamodule.spaces).describe()  # With what `initial_weights` bring.
    return _as_flags({"model": map_dicts(as_config(described), lambda x: {k: x[k] for k in x if not unsaved(x[k])})})


def _with_defaults(model: Algorithm, recorded: Settings) -> Settings:
    """Describe a model by the defaults that are recorded for its class. Today's are recorded if there are none."""
    parts = {name: _with_defaults(x, recorded) for name, x in model.arguments.items() if isinstance(x, Algorithm)}
    if EARLIER in recorded:
        return {"init_args": parts}
    return {"init_args": parts, DEFAULTS: recorded.setdefault(class_path(type(model)), model.library_defaults())}


class Reporting(L.Callback):
    """Tells the sweep how the run is going, keeps its curve whatever the logger, and stops it if it is pruned."""

    compile_safe = True
    every_update = False

    def __init__(self, settings: Settings, folder: Path, metric: str, tell: Tell) -> None:
        self.settings = settings
        self.file = folder / CURVE
        self.metric = metric
        self.tell = tell
        self.curve: dict[str, float] = json.loads(self.file.read_text()) if self.file.is_file() else {}
        self.pruned = False
        self._next_news = 0.0

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self.tell("modules", imported_inputs(self.settings))

    def on_train_batch_end(self, trainer: Any, *args: object, **kwargs: object) -> None:
        if time.monotonic() > self._next_news:
            self.tell("progress", _share_done(trainer))
            self._next_news = time.monotonic() + NEWS_SECONDS

    def on_validation_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if self.metric not in trainer.callback_metrics:
            logged = sorted(trainer.callback_metrics)
            raise UsageError(
                f"The run logs no {self.metric}.{suggestion(self.metric, logged)} Give --metric one of: "
                f"{', '.join(logged)}."
            )
        step = trainer.datamodule.stream.step
        value = float(trainer.callback_metrics[self.metric])
        self.curve = {key: x for key, x in self.curve.items() if int(key) < step} | {str(step): value}
        write_atomically(json.dumps(self.curve), self.file)
        if self.tell("evaluation", value, _share_done(trainer), trainer.current_epoch):
            self.pruned = True
            signal.raise_signal(signal.SIGTERM)  # The run saves, on all its ranks, and stops.


def _share_done(trainer: Any) -> float | None:
    stream = trainer.datamodule.stream
    return min(1.0, stream.position / stream.run.total) if stream.run.total else None


def _as_flags(settings: Settings) -> list[str]:
    return [f"--{key}={to_yaml(value)}" for key, value in settings.items()]


def _check_ends(cli: RunCLI) -> None:
    trainer: Any = cli.trainer
    if trainer.num_nodes > 1:
        raise UsageError("Each run of a sweep stays on one host. Remove num_nodes, and start the sweep on each host.")
    limits = [trainer.max_steps, trainer.max_epochs]
    key = "trainer.max_steps"
    if isinstance(cli.datamodule, RolloutDataModule):
        limits.append(cli.datamodule.total_frames)
        key = "data.total_frames"
    has_limit = any((limit or 0) > 0 for limit in limits)
    has_stopper = any(isinstance(callback, EarlyStopping | Timer) for callback in trainer.callbacks)
    if not (has_limit or has_stopper or trainer.fast_dev_run):
        raise UsageError(f"The runs would never end. Give --{key}.")


def _open_loggers(trainer: L.Trainer, root: Path) -> None:
    """Open a run's loggers in turn with other runs'. Together they would take the same version, or experiment."""
    with file_lock(root / LOGGERS_LOCK):
        for logger in trainer.loggers:
            getattr(logger, "experiment", None)


def _play_fresh_episodes(model: Algorithm, trained_on: ExperienceDataModule, episodes: int) -> dict[str, float]:
    """Play the episodes of `Trainer.test`, in this process alone and with nothing logged."""
    if trained_on.evaluator.maker is None:
        return {}
    kind: Any = type(trained_on)
    count = {"eval_episodes": episodes} if "eval_episodes" in argument_defaults(kind) else {}
    with closing(kind(**trained_on.arguments | count)) as data, model.without_training():
        data.setup("test")
        return {f"eval/{name}": value for name, value in model.score(data).items()}
