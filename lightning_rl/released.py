"""What keeps programs for earlier releases working: their import paths, and an error for hooks that are gone."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_rl.errors import UsageError

PACKAGE = "lightning_rl."
_DATASETS = (
    *("arrays", "cells", "columns", "container", "episodic", "fitting", "flat", "hdf5", "layout", "minari_sets", "npz"),
    *("options", "pickles", "reading", "selection", "summary", "table", "windows", "writing"),
)
# A released module, and the modules that now have its names.
MOVED: dict[str, tuple[str, ...]] = {
    "algorithms.federated": ("federated.module",),
    "data.priorities": ("replay.priorities",),
    "data.replay": ("replay.layout", "replay.buffer"),
    "data.storage": ("replay.storage",),
    "data.trajectories": ("datasets",),
    **{f"data.trajectories.{name}": (f"datasets.{name}",) for name in _DATASETS},
    "training": (),
    "training.algorithm": ("algorithms.base",),
    "training.checkpoints": ("checkpoints.format",),
    "training.client": ("federated.client",),
    "training.compiled": ("optim.compiled",),
    "training.gradients": ("optim.clipping",),
    "training.initial_weights": ("checkpoints.initial_weights",),
    "training.metrics": ("optim.metrics",),
    "training.off_policy": ("algorithms.off_policy",),
    "training.offline": ("algorithms.offline",),
    "training.progress": ("callbacks.progress",),
    "training.resume": ("checkpoints.resume",),
    "training.run_folder": ("checkpoints.run_folder", "callbacks.files"),
    "training.saving": ("checkpoints.saving",),
    "training.schedules": ("optim.schedules",),
    "training.signals": ("callbacks.signals",),
    "training.stepping": ("optim.update",),
    "training.windows": ("replay.reader",),
}

_ACTOR_CRITIC = (
    "next_action",
    "actor_loss",
    "has_target_actor",
    "_value_targets",
    "_value_of",
    "_history",
    "_action_codes",
)
# Members that an algorithm had in a release, and what to override in their place.
REMOVED: dict[str, dict[str, str]] = {
    **{
        name: dict.fromkeys(_ACTOR_CRITIC, "group_loss") | {"critic_inputs": "critic_observations"}
        for name in ("DDPG", "TD3", "SAC")
    },
    "DQN": {"_target": "value_target"},
    "PPO": {"_group_loss": "group_loss"},
}


def is_ours(definition: object) -> bool:
    """Whether a class or a function is the library's, and not a user's."""
    return getattr(definition, "__module__", "").startswith(PACKAGE)


def refuse_removed_members(cls: type) -> None:
    """Refuse a subclass that overrides a member which nothing calls any longer."""
    for base in cls.__mro__:
        removed = REMOVED.get(base.__name__, {}) if is_ours(base) else {}
        for name, successor in removed.items():
            if hasattr(cls, name):
                raise UsageError(
                    f"{cls.__name__} defines {name}, which {base.__name__} no longer uses. Override {successor} in its "
                    f"place, or give {name} another name if it is your own."
                )


class _MovedModules(MetaPathFinder, Loader):
    """Imports each path in `MOVED` as a module that looks its names up in their present homes."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        known = name.startswith(PACKAGE) and name.removeprefix(PACKAGE) in MOVED
        return ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.removeprefix(PACKAGE)]:
            names: dict[str, Any] = vars(importlib.import_module(PACKAGE + home))
            vars(module).update({key: x for key, x in names.items() if key == "__all__" or not key.startswith("__")})


def keep_import_paths() -> None:
    """Make the paths in `MOVED` importable."""
    sys.meta_path.append(_MovedModules())
