"""npz files: imitation's, stable-baselines', or any flat arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from lightning_rl.datasets.arrays import as_numbers, declared_size
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.precision import Precision


@dataclass
class _Member:
    """An array in the archive, known by its header until it is asked for."""

    archive: zipfile.ZipFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        self._check()
        with self.archive.open(self.name) as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False), dtype)

    def read_blocks(self, rows: int) -> Iterator[np.ndarray]:
        """Yield so many rows at a time."""
        self._check()
        with self.archive.open(self.name) as file:
            if _header(file)[1] or not math.prod(self.shape):  # In Fortran order a row is spread over the whole array.
                yield np.asarray(self)
                return
            for start in range(0, self.shape[0], rows):
                shape = (min(rows, self.shape[0] - start), *self.shape[1:])
                yield np.frombuffer(file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)

    def _check(self) -> None:
        if self.dtype.hasobject:
            raise Unreadable(f"{self.name} holds Python objects or rows of unequal length, which are not opened")
        if math.prod(self.shape) * self.dtype.itemsize > self.archive.getinfo(self.name).file_size:
            raise Unreadable(f"{self.name} is cut off: it holds less than its shape {self.shape}")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)


def read_npz(path: Path, options: ReadOptions) -> Trajectories:
    """Read an archive of arrays. Object arrays, such as imitation's `infos`, are never loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name[:-4]: _member(archive, name) for name in archive.namelist() if name.endswith(".npy")}
            if not members:
                raise Unreadable("it is a zip archive with no arrays. Save a spreadsheet as CSV")
            if {"obs", "acts", "indices"} <= members.keys():
                return replace(_read_imitation(members, options), format="imitation npz")
            kind = "stable-baselines npz" if "episode_starts" in members else "npz"
            return replace(from_flat(members, options), format=kind)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError) as error:
        raise Unreadable(f"the archive is cut off or damaged ({error})") from None


def _member(archive: zipfile.ZipFile, name: str) -> _Member:
    with archive.open(name) as file:
        shape, _, dtype = _header(file)
    return _Member(archive, name, shape, dtype)


def _read_imitation(members: dict[str, _Member], options: ReadOptions) -> Trajectories:
    """Split at `indices`. Each episode has one more observation than it has actions."""
    names: list[str] = [name for name in ("obs", "acts", "rews") if name in members]
    options.check_size(sum(declared_size(members[name]) for name in (*names, "indices")))
    splits = as_numbers(members["indices"], "indices").astype(np.int64).reshape(-1)
    arrays = {name: as_numbers(members[name], name) for name in names}
    precision = Precision()
    precision.add_source(members, {"observations": ["obs"], "actions": ["acts"]})
    if (np.diff(splits, prepend=0, append=len(arrays["acts"])) < 0).any():
        raise Unreadable(f"indices must rise from 0 to at most the {len(arrays['acts'])} steps")
    if len(arrays["obs"]) != len(arrays["acts"]) + len(splits) + 1:
        raise Unreadable(
            f"obs has {len(arrays['obs'])} rows, but {len(arrays['acts'])} steps in {len(splits) + 1} episodes need "
            "one for each step and one more for each episode"
        )
    extra = np.arange(1, len(splits) + 1)
    pieces = [np.split(arrays[name], splits + extra * (name == "obs")) for name in names]
    if "terminal" in members and members["terminal"].shape == (len(splits) + 1,):
        # imitation sets this at a time limit too.
        names, pieces = [*names, "done"], [*pieces, list(as_numbers(members["terminal"], "terminal"))]
    episodes = (dict(zip(names, episode, strict=True)) for episode in zip(*pieces, strict=True))
    data = from_episodes(episodes, replace(options, columns=None if "rews" in names else {"rewards": []}))
    return replace(data, notes=list(dict.fromkeys([*data.notes, *precision.notes])))
