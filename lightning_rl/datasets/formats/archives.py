"""Files of named arrays: HDF5 as D4RL, robomimic and d3rlpy write it, and npz."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

import numpy as np

from lightning_rl.datasets.arrays import Precision, as_column, as_numbers, declared_size
from lightning_rl.datasets.boundaries import endings_of
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.formats.arrays import from_episodes, from_flat
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.sources import compressed_table
from lightning_rl.datasets.storage import ReadsBlocks
from lightning_rl.errors import import_extra
from lightning_rl.foreign_files import conversion_advice, holds_sb3_model

if TYPE_CHECKING:
    from h5py import Dataset, File


T = TypeVar("T")


def read_hdf5(path: Path, options: ReadOptions) -> Trajectories:
    """Read a file, told apart by its keys."""
    h5py = import_extra("h5py", "offline")
    try:
        with h5py.File(path, "r") as file:
            if "num_episodes" in file and "actions" not in file:
                options.check_size(declared_size(file))
                return replace(from_episodes(_d3rlpy_episodes(file), options), format="d3rlpy v2 hdf5")
            if "episode_terminals" in file:
                return _read_d3rlpy_v1(file, options)
            if isinstance(file.get("data"), h5py.Group) and "actions" not in file:
                return _read_robomimic(file, options)
            if "episode_0" in file:
                raise Unreadable("it is part of a Minari dataset, but the metadata.json beside it is missing")
            return replace(from_flat(file, options), format="D4RL hdf5")
    except (OSError, KeyError, RuntimeError) as error:
        raise Unreadable(f"the HDF5 file is cut off or damaged ({error})") from None


def _read_d3rlpy_v1(file: "File", options: ReadOptions) -> Trajectories:
    # `terminals` is set on the last two rows of an episode, so it cannot split them.
    data = from_flat(file, options.with_columns({"terminals": []}))
    if getattr(file.get("terminals"), "size", None) == data.steps:
        terminals = as_column(file["terminals"], "'terminals'")[data.last_rows] != 0
        data = replace(data, endings=endings_of({"terminals": terminals}, data.episodes))
    return replace(data, format="d3rlpy v1 hdf5", discrete=_scalar(file, "discrete_action", bool))


def _read_robomimic(file: "File", options: ReadOptions) -> Trajectories:
    """Read the groups "data/demo_<i>". `columns` may choose among the observation's parts, as in "obs/object"."""
    names = sorted((name for name in file["data"] if re.fullmatch(r"demo_\d+", name)), key=lambda name: int(name[5:]))
    if not names:
        raise Unreadable("its group 'data' has no episodes called demo_0, demo_1 and so on")
    first = file["data"][names[0]]
    chosen = "observations" in (options.columns or {})

    def episode(name: str) -> dict[str, object]:
        demo = file["data"][name]
        groups = [group for group in ("obs", "next_obs") if chosen and group in demo]
        parts = {f"{group}/{key}": part for group in groups for key, part in demo[group].items()}
        # "dones" marks every step that led to a success, and the demonstration goes on past those.
        done = {"dones": np.ravel(demo["dones"])[-1]} if getattr(demo.get("dones"), "size", 0) else {}
        return {**demo, **parts, **done}

    # "states" are the simulator's, and stand in only where no observations were extracted from them.
    columns = {"observations": "obs" if "obs" in first else "states", "actions": "actions"}
    options = options.with_columns({"rewards": "rewards" if "rewards" in first else [], **columns})
    data = from_episodes(map(episode, names), options)
    labels = [re.sub(r"^\d+", lambda index: names[int(index[0])], str(label)) for label in data.labels or ()]
    return replace(data, format="robomimic hdf5", labels=labels)


def _scalar(file: "File", name: str, kind: Callable[[float], T]) -> T | None:
    if name not in file:
        return None
    if getattr(file[name], "shape", None) not in ((), (1,)) or file[name].dtype.kind not in "biuf":
        raise Unreadable(f"{name!r} is not one number")
    return kind(file[name][...].item())


def _d3rlpy_episodes(file: "File") -> Iterator[dict[str, object]]:
    for index in range(_scalar(file, "num_episodes", int) or 0):
        episode = {name: file.get(f"{name}_{index}") for name in ("observations", "actions", "rewards")}
        parts: dict[int, Dataset] = {}
        while (name := f"observations_{index}_{len(parts)}") in file:
            parts[len(parts)] = file[name]
        episode["observations"] = parts or episode["observations"]
        for name, value in episode.items():
            if value is None:
                raise Unreadable(f"episode {index}: the key '{name}_{index}' is missing")
        terminated = _scalar(file, f"terminated_{index}", bool)
        yield episode if terminated is None else episode | {"terminated": terminated}


@dataclass
class _Member(ReadsBlocks):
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
            if holds_sb3_model(archive):
                raise Unreadable(f"it is a model of Stable-Baselines3. {conversion_advice(path)}")
            members = {name[:-4]: _member(archive, name) for name in archive.namelist() if name.endswith(".npy")}
            names = archive.namelist()
            if len(names) == 1 and names[0].lower().endswith((".csv", ".tsv", ".txt", ".json", ".jsonl")):
                with archive.open(names[0]) as file:
                    raise compressed_table(path, "zip", file.read(200).decode("utf-8-sig", "replace"))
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
    pieces = [np.split(arrays["obs"], splits + extra), *(np.split(arrays[name], splits) for name in names[1:])]
    if "terminal" in members and members["terminal"].shape == (len(splits) + 1,):
        # imitation sets this at a time limit too.
        names.append("done")
        pieces.append(list(as_numbers(members["terminal"], "terminal")))
    episodes = (dict(zip(names, episode, strict=True)) for episode in zip(*pieces, strict=True))
    data = from_episodes(episodes, replace(options, columns=None if "rews" in names else {"rewards": []}))
    return replace(data, notes=list(dict.fromkeys([*data.notes, *precision.notes])))
