"""Saving recorded episodes as a Decision Transformer pickle or a Minari dataset."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.datasets.arrays import as_mapping
from lightning_rl.datasets.container import PartPath
from lightning_rl.datasets.sources import is_minari_id
from lightning_rl.errors import UsageError, import_extra
from lightning_rl.spaces import Composite, Group, Space

if TYPE_CHECKING:
    import gymnasium


@dataclass(frozen=True)
class RecordedEpisode:
    """One whole episode, in the env's own units.

    Attributes:
        observations: Each part by its path, with one more row than there are actions.
        actions: An array, or the dicts and tuples of arrays that the action space has.
        terminated: Whether the task ended it, rather than a time limit.
        masks: The legal actions at each of the observations, if the env gives them.
    """

    observations: dict[PartPath, np.ndarray]
    actions: Any
    rewards: np.ndarray
    terminated: bool
    masks: np.ndarray | None = None

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `terminated` and `truncated` for each step."""
        last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        return last & self.terminated, last & (not self.terminated)


def write_pickle(path: Path, episodes: Sequence[RecordedEpisode]) -> None:
    """Write a list of dicts, as the Decision Transformer's own scripts do."""
    content = []
    for episode in episodes:
        terminals, timeouts = episode.flags()
        arrays = {
            "observations": _nest({key: part[:-1] for key, part in episode.observations.items()}, _indexed),
            "next_observations": _nest({key: part[1:] for key, part in episode.observations.items()}, _indexed),
            "actions": as_mapping(episode.actions),
            "rewards": episode.rewards,
            "terminals": terminals,
            "timeouts": timeouts,
        }
        if episode.masks is not None:
            arrays["action_mask"] = episode.masks[:-1]
            arrays["next_action_mask"] = episode.masks[1:]
        content.append(arrays)
    with _complete(path) as draft, draft.open("wb") as file:
        pickle.dump(content, file, protocol=4)


def write_minari(
    path: Path, episodes: Sequence[RecordedEpisode], group: Group, env: str | None, description: str
) -> None:
    """Write a dataset folder. `minari.load_dataset` finds it by its name if it lies in Minari's cache.

    Args:
        env: The id of the registered env that the episodes came from, if `gymnasium.make(env)` gives that very env.
    """
    import gymnasium

    minari = import_extra("minari", "offline")
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=_nest(episode.observations, tuple),
            actions=episode.actions,
            rewards=episode.rewards,
            terminations=episode.flags()[0],
            truncations=episode.flags()[1],
            infos={} if episode.masks is None else {"action_mask": episode.masks},
        )
        for episode in episodes
    ]
    spaces = {part.path: _gymnasium_space(part) for part in group.observation}
    with _complete(path) as draft:
        draft.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            draft / "data",
            observation_space=_nest(spaces, gymnasium.spaces.Tuple, gymnasium.spaces.Dict),
            action_space=_gymnasium_space(group.action),
            env_spec=gymnasium.registry.get(env) if env else None,
            jpeg_encoding=False,
        )
        dataset_id = path.name if is_minari_id(path.name) else "collected-v0"
        storage.update_metadata(
            {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
        )
        storage.update_episodes(buffers)


@contextmanager
def _complete(path: Path) -> Iterator[Path]:
    """Yield a draft that becomes `path` once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            draft = Path(folder, path.name).resolve()  # Minari cannot measure a dataset at a relative path.
            yield draft
            draft.replace(path)
    except OSError as error:
        raise UsageError(
            f"{path}: it cannot be written ({os.strerror(error.errno) if error.errno else error})."
        ) from None


def _indexed(parts: list[np.ndarray]) -> dict[int, np.ndarray]:
    return dict(enumerate(parts))


def _nest(
    parts: Mapping[PartPath, object], as_tuple: Callable[..., object], as_dict: Callable[..., object] = dict
) -> Any:
    """Rebuild the Dict and Tuple structure that the paths describe."""
    if () in parts:
        return parts[()]
    branches = {
        key: _nest({path[1:]: part for path, part in parts.items() if path[0] == key}, as_tuple, as_dict)
        for key in dict.fromkeys(path[0] for path in parts)
    }
    return as_tuple(list(branches.values())) if 0 in branches else as_dict(branches)


def _gymnasium_space(space: Space) -> "gymnasium.Space":
    from gymnasium import spaces

    if isinstance(space, Composite):
        parts = [(str(part.path[-1]), _gymnasium_space(part)) for part in space.parts]
        return spaces.Dict(parts) if space.kind == "dict" else spaces.Tuple(part for _, part in parts)
    low, high = (bound.reshape(space.shape) for bound in space.bounds)
    if space.kind == "discrete":
        return spaces.Discrete(space.choices[0], start=int(low))
    if space.kind == "multi_discrete":
        return spaces.MultiDiscrete((high - low + 1).astype(np.int64), start=low.astype(np.int64))
    if space.kind == "multi_binary":
        return spaces.MultiBinary(space.shape)
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=np.dtype(space.dtype).type)
