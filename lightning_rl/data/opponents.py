"""Earlier versions of the policy to play against, their graphs, and noticing agents that are opposed."""

import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from lightning_rl.compile.acting import CompiledActing
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.envs.episodes import Episode
from lightning_rl.errors import NotCompilableError
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy.actors import Acting, Actors
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays

# Two agents look opposed if their returns correlate below this, over the latest episodes.
OPPOSED = -0.8
FEWEST_EPISODES = 30
MOST_EPISODES = 500


class OpponentPool:
    """Keeps a copy of the actors from the run's start and after every `interval` frames. The oldest gives way.

    Attributes:
        versions: The copies. The envs hold this very list.
    """

    def __init__(self, actors: Actors, size: int, interval: int) -> None:
        self.actors = actors
        self.size = size
        self.interval = interval
        self.versions: list[Actors] = []
        self._taken = self._due_at = 0

    def update(self, frames: int) -> None:
        """Take a copy if one is due."""
        if frames >= self._due_at:
            self._keep(self._taken % self.size, self.actors.state_dict())
            self._taken = self._taken + 1
            self._due_at = (frames // self.interval + 1) * self.interval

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
        self._taken = state["taken"]
        self._due_at = state["due_at"]


class CompiledTurns:
    """The `Shortcut` by which the policy plays the other seats through a graph, whenever the collector has one.

    Actors of the same shapes share one build, so a pool's versions need no more than the first.
    """

    def __init__(self, parts: CompiledParts, acting: Acting, seen: Arrays) -> None:
        self._parts = parts
        self._acting = acting
        self._seen = seen
        self._compiled: CompiledActing | None = None

    def __call__(self) -> Arrays | None:
        if "acting" not in self._parts.in_use:
            return None
        try:
            self._compiled = self._compiled or CompiledActing(self._acting, self._seen, nullcontext)
            return self._compiled() if self._compiled.ready() else None
        except NotCompilableError:  # Eager acting gives the same actions.
            self._parts.give_up("acting")
            return None


class Rivalry:
    """Watches whether the returns of a run's latest episodes have a fixed sum or move against each other."""

    def __init__(self, spaces: Spaces, env_name: str) -> None:
        self.spaces = spaces
        self.env_name = env_name
        self._returns: deque[np.ndarray] = deque(maxlen=MOST_EPISODES)
        self._warned = False

    def note(self, episodes: Sequence[Episode]) -> None:
        """Take in training episodes that have ended."""
        if len(self.spaces.agents) < 2:
            return
        # In an episode against the pool, only one side's return is known.
        returns = [episode.returns for episode in episodes[-MOST_EPISODES:] if "win_rate" not in episode.info]
        self._returns.extend(returns)
        if returns and not self._warned and (pair := self._pair()) is not None:
            self._warn(pair)

    def opposed(self) -> bool | None:
        """Whether the mean over all agents cannot judge the policy, or None while there are too few episodes to say."""
        if self._returns and self._pair() is not None:
            return True
        informative = len(self._returns) >= FEWEST_EPISODES and np.ptp(np.nan_to_num(self._returns)) > 0
        return False if informative else None

    def _pair(self) -> tuple[int, int] | None:
        return opposed_pair(np.nan_to_num(self._returns))

    def _warn(self, pair: tuple[int, int]) -> None:
        self._warned = True
        one, other = (self.spaces.agents[place] for place in pair)
        if self.spaces.turn_based:
            advice = "To measure it against something fixed, give eval_fixed_agents={'*': 'random'}."
        else:
            advice = (
                "Agents with equal spaces also share one network, and team rewards cancel out. Give teams, such as "
                f"{{'first': [{one!r}], 'second': [{other!r}]}}, or for self-play eval_fixed_agents={{'*': 'random'}}."
            )
        warnings.warn(
            f"The rewards of {one!r} and {other!r} in {self.env_name} look opposed, so eval/return, which is the mean "
            f"over all agents, cannot tell how good the policy is, and best.ckpt is the latest. {advice}",
            stacklevel=1,
        )


def opposed_pair(returns: np.ndarray) -> tuple[int, int] | None:
    """Return the places of two agents that look opposed, given returns of `[episodes, agents]`."""
    sizes = np.abs(returns).sum(1)
    if sizes.any() and (np.abs(returns.sum(1)) <= 1e-5 * sizes).all():
        widest = returns[sizes.argmax()]
        first, second = sorted((int(widest.argmax()), int(widest.argmin())))
        return first, second
    if len(returns) < FEWEST_EPISODES:
        return None
    scores = (returns - returns.mean(0)) / np.maximum(returns.std(0), 1e-6)
    correlations = scores.T @ scores / len(returns)
    first, second = sorted(divmod(int(correlations.argmin()), len(correlations)))
    fixed_sum = returns.sum(1).std() < 1e-5 * returns.std(0).max()  # As when one of several players wins a point.
    return (first, second) if fixed_sum or correlations.min() < OPPOSED else None
