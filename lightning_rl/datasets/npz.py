"""npz files: imitation's, stable-baselines', or any flat arrays."""

import math
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_rl.datasets.arrays import as_numbers, declared_size
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.options import ReadOptions


@dataclass
class _Member:
    """An array in the archive, known by its header until it is asked for."""

    archive: zipfile.ZipFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype.hasobject:
            raise Unreadable(f"{self.name} holds Python objects or rows of unequal length, which are not opened")
        if math.prod(self.shape) * self.dtype.itemsize > self.archive.getinfo(self.name).file_size:
            raise Unreadable(f"{self.name} is cut off: it holds less than its shape {self.shape}")
        with self.archive.open(self.name) as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False), dtype)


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
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    return _Member(archive, name, shape, dtype)


def _read_imitation(members: dict[str, _Member], options: ReadOptions) -> Trajectories:
    """Split at `indices`. Each episode has one more observation than it has actions."""
    names: list[str] = [name for name in ("obs", "acts", "rews") if name in members]
    options.check_size(sum(declared_size(members[name]) for name in (*names, "indices")))
    splits = as_numbers(members["indices"], "indices").astype(np.int64).reshape(-1)
    arrays = {name: as_numbers(members[name], name) for name in names}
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
    return from_episodes(episodes, replace(options, columns=None if "rews" in names else {"rewards": []}))
