"""What a run read beside its settings: logs, checkpoints, files and code. A sweep never mixes two versions of them."""

import ast
import functools
import hashlib
import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from lightning_rl.arguments import hide_secrets, is_for_env
from lightning_rl.data.checksums import outline
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.sources import find_files
from lightning_rl.envs.lookup import NAMESPACES
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.run_layout import find_checkpoint
from lightning_rl.settings.classes import Settings
from lightning_rl.settings.played_env import LOG_KEYS
from lightning_rl.settings.saved import PLAYER_KEYS

# In Python 3.11, two threads that parse at once can raise a SystemError.
_PARSING = threading.Lock()

# A checksum for each input, under a name such as "log plant.csv" or "module my_env".
Checksums = dict[str, str]


def named_inputs(settings: Settings) -> list[str]:
    """Name the logs, checkpoints, other files, and parts of the script that the settings name."""
    definitions, specs = script_parts(settings)
    names = [f"definition {name}" for name in definitions] + [f"env {name}" for name in specs]
    for keys, text in _texts(hide_secrets(settings)):
        for_env = any(map(is_for_env, keys))
        if keys & set(LOG_KEYS) and not for_env:
            names.append(f"log {text}")
        elif keys & {"initial_weights", *PLAYER_KEYS} and not for_env:
            names.append(f"checkpoint {text}")
        elif keys & {"model", "data"} and os.path.isfile(text):  # noqa: PTH113  (`Path` raises for a long text)
            names.append(f"file {text}")
    return names


def _texts(value: object, keys: frozenset[object] = frozenset()) -> Iterator[tuple[frozenset[object], str]]:
    """Yield each text within the settings, and the keys above it."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, keys | {key})


def imported_inputs(settings: Settings) -> list[str]:
    """Name the user's modules in this process: those that are not installed, and the packages that settings name."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    named = {found[1] for _, text in _texts(settings) if (found := re.match(r"(\w+)[\w.]*:\w", text))}
    names = []
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or package in ("lightning_rl", "__main__", "__mp_main__"):
            continue
        if package in named or not file.startswith(installed):
            names.append(f"module {name}")
    return names


class Inputs:
    """Sums up inputs as they are now. A file is read again only if it has been written to."""

    def __init__(self) -> None:
        self._files: dict[tuple[Path, int, int], str] = {}

    def checksums(self, names: Iterable[str]) -> Checksums:
        """Return the checksums of those inputs that can be found from here."""
        found = {}
        for name in names:
            try:
                if parts := self._parts(*name.split(" ", 1)):
                    found[name] = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
            except (OSError, ImportError, ValueError, SyntaxError, Unreadable, UsageError):
                continue  # The run that needs it says what is wrong.
        return found

    def changed(self, recorded: Checksums) -> list[str]:
        """Return the names of the recorded inputs that are different now."""
        return [name for name, checksum in self.checksums(recorded).items() if checksum != recorded[name]]

    def _parts(self, kind: str, name: str) -> list[object]:
        if kind == "log":
            found = find_files(name, [])
            files = [file for path in found for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
            return [self._file(file) for file in files if file.is_file()]
        if kind == "checkpoint":
            with Location(find_checkpoint(name)).reading() as file:
                return [self._file(file)]
        if kind == "file":
            return [self._file(Path(name))]
        if kind == "module":
            return self._module(name)
        if kind == "env" and (spec := gym.registry.get(name)):
            return [outline([spec.entry_point, spec.kwargs, spec.max_episode_steps])]
        script = vars(sys.modules["__main__"])
        if kind == "definition" and name in script:
            # The script's own file would not do, as it is edited to add seeds, and a notebook has none.
            return [outline(script[name])]
        return []

    def _file(self, path: Path) -> str:
        status = path.stat()
        key = (path, status.st_size, status.st_mtime_ns)
        if key not in self._files:
            with path.open("rb") as file:
                self._files[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._files[key]

    def _module(self, name: str) -> list[object]:
        """Take a module's code without its comments and layout."""
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            return []
        path = Path(spec.origin)
        if path.suffix != ".py":
            return [self._file(path)]
        with _PARSING:
            return [ast.unparse(ast.parse(path.read_bytes()))]


def script_parts(settings: object) -> tuple[dict[str, object], dict[str, EnvSpec]]:
    """Return what the settings name of this script: its classes and functions, and the env ids that it knows."""
    texts = set(_all_texts(settings))
    specs = {key: spec for key, spec in gym.registry.items() if texts & {key, key.rpartition("-v")[0]}}
    texts |= set(_all_texts([spec.entry_point for spec in specs.values()]))
    script = vars(sys.modules["__main__"])
    names = {found[1] for text in texts if (found := re.match(r"__main__[.:](\w+)", text))} & script.keys()
    return {name: script[name] for name in names}, specs


def script_definitions(settings: object) -> Callable[[], None]:
    """Return a function that gives the `script_parts` to another process."""
    objects, specs = script_parts(settings)
    try:
        return functools.partial(_define, cloudpickle.dumps((objects, specs)))
    except (TypeError, cloudpickle.pickle.PicklingError) as error:
        raise UsageError(
            f"{', '.join([*objects, *specs])} cannot be sent to the runs' processes: {error}. Move it to a module."
        ) from None


def _all_texts(value: object) -> Iterator[str]:
    """Yield each text within the settings, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _all_texts(item)
    elif isinstance(value, dict):
        yield from _all_texts([*value, *value.values()])


def _define(pickled: bytes) -> None:
    objects, specs = cloudpickle.loads(pickled)
    vars(sys.modules["__main__"]).update(objects)
    # A package that registers its own envs, as ALE does, is imported on the way.
    gym.registry.update({key: spec for key, spec in specs.items() if key.partition("/")[0] not in NAMESPACES})
