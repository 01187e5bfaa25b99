"""Grouping runs that repeat one experiment, and naming each group by what sets it apart."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightning_rl.results.runs import LoggedRun

_IGNORED_KEYS = (
    "seed_everything",
    "data.seed",
    "ckpt_path",
    "trainer.default_root_dir",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.enable_checkpointing",
)
_IGNORED_CALLBACKS = ("ProgressBar", "ModelSummary", "Checkpoint")
_MODEL = "model.class_path"

Experiment = dict[str, str]


def group_runs(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Group runs whose configs agree but for seeds, folders and reporting, under labels such as "PPO, lr=0.001".

    A run without a config stands alone, under its folder's name.
    """
    repeats: dict[tuple[tuple[str, str], ...], list[LoggedRun]] = defaultdict(list)
    for run in runs:
        if run.settings:
            repeats[tuple(sorted(_experiment(run).items()))].append(run)
    experiments = [dict(items) for items in repeats]
    groups = {_label(one, experiments): members for one, members in zip(experiments, repeats.values(), strict=True)}
    if loose := [run for run in runs if not run.settings]:
        root = Path(os.path.commonpath([run.folder.parent for run in loose]))
        groups |= {f"{run.folder.relative_to(root).as_posix()}/": [run] for run in loose}
    return groups


def without_repeats(runs: Sequence[LoggedRun], metric: str) -> list[LoggedRun]:
    """Drop each run that has another's seed and went just as that one did. It would narrow an interval for nothing."""
    kept: list[LoggedRun] = []
    for run in sorted(runs, key=lambda run: -len(run.scalars.get(metric, {}))):
        if not any(_repeats(run, other, metric) for other in kept):
            kept.append(run)
    return [run for run in runs if run in kept]


def _repeats(run: LoggedRun, longer: LoggedRun, metric: str) -> bool:
    own = run.scalars.get(metric, {})
    same_seed = run.seed is not None and run.seed == longer.seed
    return same_seed and bool(own) and own.items() <= longer.scalars[metric].items()


def _experiment(run: LoggedRun) -> Experiment:
    """The settings that bear on learning, as text. One that is null counts as absent."""
    settings = dict(run.settings)
    if isinstance(callbacks := settings.get("trainer.callbacks"), list):
        settings["trainer.callbacks"] = [callback for callback in callbacks if not _only_reports(callback)] or None
    return {
        key: str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for key, value in settings.items()
        if value is not None and not any(f"{key}.".startswith(f"{ignored}.") for ignored in _IGNORED_KEYS)
    }


def _only_reports(callback: object) -> bool:
    return str(callback.get("class_path") if isinstance(callback, dict) else callback).endswith(_IGNORED_CALLBACKS)


def _label(one: Experiment, rivals: list[Experiment]) -> str:
    """Name classes first. Arguments are then compared only among the experiments that use the same classes."""
    keys = sorted({key for rival in rivals for key in rival}, key=lambda key: (key != _MODEL, key.count("."), key))
    words = []
    for key in (key for key in keys if key.endswith("class_path")):
        classes = {rival.get(key, "None") for rival in rivals}
        if len(classes) > 1 or (key == _MODEL and key in one):
            path = one.get(key, "None")
            name = path.rpartition(".")[2]
            name = path if sum(other.rpartition(".")[2] == name for other in classes) > 1 else name
            words.append(name if key == _MODEL else f"{_short(key, keys)}={name}")
            rivals = [rival for rival in rivals if rival.get(key) == one.get(key)]
    words += [f"{_short(key, keys)}={one.get(key)}" for key in keys if len({rival.get(key) for rival in rivals}) > 1]
    return ", ".join(words) or "run"


def _short(key: str, keys: list[str]) -> str:
    """Drop the leading `model.`, `data.` or `trainer.` where the rest says enough."""
    name = key.removesuffix(".class_path")
    rest = name.partition(".")[2]
    shared = sum(other.partition(".")[2] == key.partition(".")[2] for other in keys) > 1
    return rest if rest and not shared else name
