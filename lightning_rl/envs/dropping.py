"""Leaving out the parts of an observation that cannot, or should not, be learned from."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from lightning_rl.envs.gym_spaces import MASK, observation_parts
from lightning_rl.errors import UsageError, suggestion

Path = tuple[str | int, ...]


class DroppedParts:
    """The parts that `drop_observations` names. A part is read by its path, so the env's observations stay whole."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names, self._met = names, dict[str, None]()
        if MASK in names:
            raise UsageError(
                f"{MASK!r} says which actions are legal, and is not observed. Remove it from drop_observations."
            )

    def has(self, path: Path) -> bool:
        """Whether the part at `path`, or one that holds it, is dropped."""
        names = [".".join(map(str, path[: depth + 1])) for depth in range(len(path))]
        self._met |= dict.fromkeys(names)
        return any(name in self.names for name in names)

    def kept(self, space: object, source: str) -> object:
        """Return a Gymnasium space in which each dropped part is empty, so that the others keep their places."""
        kept = self._kept(space, source, ())
        if self.names and all(part.path == (MASK,) for part in observation_parts(kept, source)):
            raise UsageError(f"drop_observations leaves {source} nothing to observe. Keep at least one part.")
        return kept

    def _kept(self, space: object, source: str, path: Path) -> Any:
        if self.has(path):
            return spaces.Dict()
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._kept(child, source, (*path, key))) for key, child in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([self._kept(child, source, (*path, at)) for at, child in enumerate(space)])
        if path and isinstance(space, spaces.Space):
            try:
                observation_parts(space, source, path)
            except UsageError as error:
                raise UsageError(f"{error} {self.advice(path)}") from None
        return space

    def advice(self, path: Path) -> str:
        """Return the sentence that tells how to drop a part too."""
        return f"Or leave it out, with drop_observations={[*self.names, '.'.join(map(str, path))]}."

    def check_all_met(self, source: str) -> None:
        """Refuse a name that no agent's observation has."""
        for name in self.names:
            if name not in self._met:
                known = f"Its parts are {', '.join(self._met)}." if self._met else "It has no named parts."
                raise UsageError(
                    f"drop_observations names {name!r}, which the observation of {source} does not have."
                    f"{suggestion(name, self._met) or f' {known}'}"
                )
