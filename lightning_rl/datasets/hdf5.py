"""HDF5 files: D4RL's, robomimic's, and both versions of d3rlpy's."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lightning_rl.datasets.arrays import as_column, declared_size
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.endings import endings_of
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.errors import import_extra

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
    first, chosen = file["data"][names[0]], "observations" in (options.columns or {})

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
