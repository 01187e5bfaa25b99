"""Earlier versions of the policy, for it to play against."""

from lightning_rl.networks.given import copy_modules
from lightning_rl.policy.actors import Actors
from lightning_rl.state import State


class OpponentPool:
    """Keeps a copy of the actors from the run's start and after every `interval` frames. The oldest gives way.

    Attributes:
        versions: The copies. The envs hold this very list.
    """

    def __init__(self, actors: Actors, size: int, interval: int) -> None:
        self.actors, self.size, self.interval = actors, size, interval
        self.versions: list[Actors] = []
        self._taken = self._due_at = 0

    def update(self, frames: int) -> None:
        """Take a copy if one is due."""
        if frames >= self._due_at:
            self._keep(self._taken % self.size, self.actors.state_dict())
            self._taken, self._due_at = self._taken + 1, (frames // self.interval + 1) * self.interval

    def _keep(self, slot: int, weights: State) -> None:
        if slot == len(self.versions):
            self.versions.append(copy_modules(self.actors).eval().requires_grad_(False))
        self.versions[slot].load_state_dict(weights)

    def state_dict(self) -> State:
        """Return the copies' weights, and when the next one is due."""
        weights = [{name: x.to("cpu", copy=True) for name, x in each.state_dict().items()} for each in self.versions]
        return {"weights": weights, "taken": self._taken, "due_at": self._due_at}

    def load_state_dict(self, state: State) -> None:
        """Undo `state_dict`."""
        for slot, weights in enumerate(state["weights"]):
            self._keep(slot, weights)
        self._taken, self._due_at = state["taken"], state["due_at"]
