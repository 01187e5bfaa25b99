"""Minari datasets, by folder or by id. The env that a dataset names is never made."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.datasets.arrays import as_mapping, declared_size
from lightning_rl.datasets.columns import MASKS
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.formats.arrays import from_episodes
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.errors import MissingExtraError, import_extra
from lightning_rl.spaces import Spaces

if TYPE_CHECKING:
    import gymnasium
    from minari.dataset.minari_storage import MinariStorage


def read_minari(folder: Path, options: ReadOptions) -> Trajectories:
    """Read the dataset whose metadata is in `folder`."""
    minari = import_extra("minari", "offline")
    try:
        metadata = json.loads((folder / "metadata.json").read_text(encoding="utf-8"))
        # Without them Minari would import and call the entry point that the file names.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise Unreadable("its metadata.json lacks observation_space or action_space")
        storage = minari.dataset.minari_storage.MinariStorage.read(folder)
        spaces = _describe(storage.observation_space, storage.action_space)
        parts = spaces.groups[0].observation
        options.check_size(storage.total_steps * sum(math.prod(part.shape) for part in parts))
        if metadata["data_format"] == "hdf5":
            with import_extra("h5py", "offline").File(folder / "main_data.hdf5", "r") as file:
                options.check_size(declared_size(file))
        masks = {role: names for role, names in (options.columns or {}).items() if role in MASKS}
        data = from_episodes(_episodes(storage), replace(options, columns=masks))
        env = json.loads(metadata.get("env_spec") or "{}").get("id")
        scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
        reference = None if None in scores else (float(scores[0]), float(scores[1]))
    except MissingExtraError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError, ImportError) as error:
        raise Unreadable(f"the Minari dataset cannot be read ({error})") from None
    return replace(data, format="Minari", spaces=spaces, env=env, reference_returns=reference)


def _episodes(storage: "MinariStorage") -> Iterator[dict[str, object]]:
    index = 0
    try:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            yield {
                "infos": episode.get("infos"),
                **{name: as_mapping(episode[name]) for name in ("observations", "actions")},
                **{name: episode[name] for name in ("rewards", "terminations")},
            }
            index += 1
    except (KeyError, OSError) as error:
        raise Unreadable(f"episode {index}: it is missing or damaged ({error})") from None


def _describe(observation: "gymnasium.Space", action: "gymnasium.Space") -> Spaces:
    from lightning_rl.envs.gym_spaces import describe_agent  # Gymnasium is slow to import.

    return Spaces((describe_agent(observation, action, False, "the dataset"),))
