"""One entry point for every source, told apart by content."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.arrays import blocks
from lightning_rl.datasets.container import Trajectories, Unreadable, part_name
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.frames import from_frame
from lightning_rl.datasets.hdf5 import read_hdf5
from lightning_rl.datasets.minari_sets import cached_folder, data_folder, download, is_minari_id, read_minari
from lightning_rl.datasets.npz import read_npz
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.pickles import read_pickle
from lightning_rl.datasets.table import read_csv
from lightning_rl.errors import UsageError, suggestion

if TYPE_CHECKING:
    from pandas import DataFrame

_SUFFIXES = (".pkl", ".pickle", ".npz", ".h5", ".hdf5", ".csv", ".tsv", ".txt")
_HDF5 = b"\x89HDF\r\n\x1a\n"
# Protocol 2 and later announce themselves. The older ones start by opening a list or a dict.
_PICKLE = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(lp0", b"(lp1", b"(dp0", b"(dp1", b"]q", b"}q")
_OTHER_FORMATS = {
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"): "it is compressed. Unpack it first",
    (b"\x93NUMPY",): "it holds one array. Save observations, actions, rewards and end flags with numpy.savez",
    (b"\xd0\xcf\x11\xe0",): "it is an Excel workbook. Save it as CSV",
    (b"PAR1",): "it is a Parquet file. Save it as CSV, or pass the DataFrame that pandas reads from it",
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the data. Run: git lfs pull",
}


def read_trajectories(source: object, options: ReadOptions | None = None) -> Trajectories:
    """Read and check logged episodes.

    Args:
        source: A file, a Minari folder or id, a dict of flat arrays, a DataFrame, or a list of one dict per episode.
    """
    options = options or ReadOptions()
    on_disk = isinstance(source, str | os.PathLike)
    name = str(source) if on_disk else source.source if isinstance(source, Trajectories) else "the arrays"
    try:
        # A number too large for float32 becomes infinite, and is refused below with its place.
        with np.errstate(over="ignore"):
            data = _read_path(name, options) if on_disk else _read_memory(source, options)
        data = options.cut(data)
        _check_finite(data)
    except (Unreadable, OSError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UsageError(f"{name}: {cause}{'.' * (cause[-1] not in '.?')}") from None
    return replace(data, source=name)


def names_dataset(name: str) -> bool:
    """Whether `name` means logged data rather than an env."""
    path = Path(name).expanduser()
    if path.is_file() or data_folder(path) or name.lower().endswith(_SUFFIXES) or name.startswith(("/", ".", "~")):
        return True
    if path.is_dir():  # A folder of runs may be named after their env.
        return "/" in name or not (is_minari_id(name) or name.isidentifier())
    # A Gymnasium id has at most one namespace.
    return is_minari_id(name) and (name.count("/") > 1 or cached_folder(name).is_dir())


def fetch(name: str) -> None:
    """Download the Minari dataset that `name` means, unless it is here already or `name` looks like a local path."""
    if is_minari_id(name) and not Path(name).parent.exists() and not cached_folder(name).is_dir():
        download(name)


def _read_memory(source: object, options: ReadOptions) -> Trajectories:
    if isinstance(source, Trajectories):
        return source
    if isinstance(source, Mapping):
        return from_flat(source, options)
    if hasattr(source, "columns"):
        return from_frame(_as_frame(source), options)
    if isinstance(source, Iterable):
        return from_episodes(source, options)
    raise Unreadable(f"a {type(source).__name__} is not a path, a dict of arrays or a list of episodes")


def _as_frame(table: "DataFrame") -> "DataFrame":
    """Return a pandas DataFrame, also for one of another library, such as Polars."""
    import pandas as pd

    if isinstance(table, pd.DataFrame):
        return table
    arrays = {name: table[name].to_numpy() for name in table.columns}
    return pd.DataFrame({name: array if array.ndim == 1 else list(array) for name, array in arrays.items()})


def _read_path(name: str, options: ReadOptions) -> Trajectories:
    path = Path(name).expanduser()
    if not path.exists():
        fetch(name)
        if is_minari_id(name) and cached_folder(name).is_dir():
            path = cached_folder(name)
        else:
            neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise Unreadable(f"there is no such file or folder.{suggestion(path.name, neighbours)}")
    if folder := data_folder(path):
        return read_minari(folder, options)
    if path.is_dir():
        raise Unreadable("it is a folder, but not a Minari dataset: it has no data/metadata.json")
    with path.open("rb") as file:
        head = file.read(520)
    # MATLAB puts 512 bytes of its own before the HDF5 signature.
    if _HDF5 in (head[:8], head[512:]):
        return read_hdf5(path, options)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(path, options)
    if head.startswith(_PICKLE):
        return read_pickle(path, options)
    for signatures, advice in _OTHER_FORMATS.items():
        if head.startswith(signatures):
            raise Unreadable(advice)
    return read_csv(path, options)


def _check_finite(data: Trajectories) -> None:
    arrays = {part_name(path): part for path, part in data.observations.items()}
    for name, array in (arrays | {"actions": data.actions, "rewards": data.rewards}).items():
        if array is None or array.dtype.kind != "f":
            continue
        for start, block in blocks(array):
            if not np.isfinite(block).all():
                row, column = np.argwhere(~np.isfinite(block))[0]
                value = "NaN" if np.isnan(block[row, column]) else "infinite, or too large for float32"
                element = f"[{column}]" * (block.shape[1] > 1)
                raise Unreadable(f"{data.locate(start + row)}: {name}{element} is {value}")
