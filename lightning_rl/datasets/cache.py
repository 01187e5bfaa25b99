"""Large sources, converted once to a folder of .npy files that every process maps."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.options import ReadOptions, TooLargeForMemory, is_large
from lightning_rl.datasets.sources import local_path
from lightning_rl.datasets.storage import on_disk
from lightning_rl.files import file_lock
from lightning_rl.spaces import Spaces

_FORMAT = 3  # Raise it when a source would be read differently, so that older conversions are made again.
_INDEX = "index.json"


def read_or_map(
    sources: Sequence[str], files: Sequence[Path], options: ReadOptions, read: Callable[[ReadOptions], Trajectories]
) -> Trajectories:
    """Return what `read` gives: in memory if it is small, and otherwise mapped from its conversion.

    Args:
        sources: The absolute paths or patterns that the user named. Each choice of them and of the options has one
            conversion, which is replaced when `files` change.
    """
    root = options.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning_rl", "logs")
    what = repr((sources, replace(options, cache_dir=None, max_gigabytes=1, clip_actions=False)))
    name = f"{files[0].stem[:40]}-{hashlib.sha256(what.encode()).hexdigest()[:16]}"
    folder = local_path(root) / name
    stats = [file.stat() for file in files]
    stamp = [_FORMAT, *([str(x.resolve()), y.st_size, y.st_mtime_ns] for x, y in zip(files, stats, strict=True))]
    if options.cache_dir is None and _index(folder, stamp) is None and not is_large(sum(x.st_size for x in stats)):
        try:
            return read(replace(options, may_map=True))
        except TooLargeForMemory:
            pass
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(Path(f"{folder}.lock")):
            if _index(folder, stamp) is None:
                shutil.rmtree(folder, ignore_errors=True)
                with on_disk(folder.parent):
                    _save(read(options), folder, stamp)
            return _load(folder, _index(folder, stamp))
    except OSError as error:
        raise Unreadable(
            f"it cannot be converted in {folder.parent} ({error.strerror or error}). Choose another cache_dir"
        ) from None


def _index(folder: Path, stamp: list[Any]) -> Any:
    """Return the description of a conversion, if it is whole and its files have not changed since."""
    try:
        index = json.loads((folder / _INDEX).read_text("utf-8"))
        whole = all((folder / name).stat().st_size == size for name, size in index["sizes"].items())
    except (OSError, ValueError):
        return None
    return index if whole and index["stamp"] == stamp else None


def _save(data: Trajectories, folder: Path, stamp: list[Any]) -> None:
    sizes: dict[str, int] = {}

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray):
            file = folder / f"{len(sizes)}.npy"
            np.save(file, value, allow_pickle=False)
            sizes[file.name] = file.stat().st_size
            return {"array": file.name}
        if isinstance(value, Spaces):
            return {"spaces": plain(value.to_dict())}
        if isinstance(value, dict):
            return {"dict": [plain(item) for item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [plain(item) for item in value]}
        return [plain(item) for item in value] if isinstance(value, list) else value

    folder.mkdir()
    content = {field.name: plain(getattr(data, field.name)) for field in fields(data)}
    # It is written last, so an interrupted conversion has none.
    (folder / _INDEX).write_text(json.dumps({"stamp": stamp, "sizes": sizes, "fields": content}, default=str), "utf-8")


def _load(folder: Path, index: dict[str, Any]) -> Trajectories:
    kinds: dict[str, Callable[[Any], object]] = {
        "array": lambda name: np.asarray(np.load(folder / name, mmap_mode="r")),
        "spaces": Spaces.from_dict,
        "dict": dict,
        "tuple": tuple,
    }

    def restored(value: object) -> Any:
        if isinstance(value, dict):
            [(kind, content)] = value.items()
            return kinds[kind](restored(content))
        return [restored(item) for item in value] if isinstance(value, list) else value

    data = Trajectories(**{name: restored(value) for name, value in index["fields"].items()})
    return replace(data, folder=folder, notes=[*data.notes, f"Its arrays are mapped from {folder}."])
