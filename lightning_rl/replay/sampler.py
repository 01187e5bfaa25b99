"""The one interface that algorithms draw their batches from, and a mixture of two samplers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.tensors import Array, Key, Tensors, as_arrays, move, to_tensordict

Choice = Mapping[Key, Array]
# Batches that are drawn at once take at most this much memory, unless a single one does.
BLOCK_BYTES = 2**21


class Source(dict[Key, Tensor]):
    """Tensors that many draws in a row are read from, such as a rollout's. They must not change in that time."""


def _as_they_are(choice: Choice) -> Tensors:
    return {key: torch.as_tensor(values) for key, values in choice.items()}


class Draw(NamedTuple):
    """A batch that has been chosen but not yet read, so that a compiled update can read it inside its graph.

    Attributes:
        choice: What tells it from other batches, such as random numbers. A graph gets them as tensors.
        read: Turns the choice, and any `source`, into the batch's entries. It can be traced, and changes nothing.
    """

    shape: tuple[int, ...]
    choice: Choice
    read: Callable[..., Tensors] = _as_they_are
    source: Source | None = None


def as_batch(drawn: Draw | TensorDict) -> TensorDict:
    """Read a batch, unless that has been done."""
    if not isinstance(drawn, Draw):
        return drawn
    shape, choice, read, source = drawn
    return to_tensordict(read(choice) if source is None else read(choice, source), shape)


@dataclass(frozen=True)
class Window:
    """What a sample is.

    Attributes:
        n_steps: Rewards are summed over up to this many steps, and "next" is the step after those.
        length: The steps to learn from, or 0 for single transitions. Windows start at multiples of it in an episode.
        burn_in: The steps before them, which only warm up the memory.
        next_action: Whether "next" also has the "action" that was taken there, and "acted", false where none was.
    """

    gamma: float
    n_steps: int = 1
    length: int = 0
    burn_in: int = 0
    next_action: bool = False


class Sampler(ABC):
    """Gives batches of past experience. One that wraps others, to mix or relabel them, works on what they `draw`.

    Attributes:
        device: Where its steps are kept.
    """

    window: Window
    device = torch.device("cpu")

    def sample(
        self, count: int, rng: np.random.Generator, device: torch.device | str = "cpu", beta: float = 1.0
    ) -> TensorDict:
        """Return `count` transitions, `[count, ...]`, or windows, `[count, length, ...]`.

        Under "next" are the observation up to `n_steps` later, the discounted "reward" until then, and the "discount"
        for its value, which is 0 after a termination. A window also has "mask", false past its episode's end; "window",
        every step from the burn-in to the last next observation, with the states from before the first; and
        "steps_ahead", how much later each next observation is.

        With priorities there are "index", for `set_priorities`, and "weight", `(probability / smallest) ** -beta`.
        """
        return to_tensordict(move(self.draw(count, rng, beta), device), [count])

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        """Return the entries of `sample` as a flat dict, not yet moved. It uses only `rng`, and changes nothing."""

    def choose(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Choice:
        """Do the part of `draw` that cannot be traced, which by default is all of it."""
        return self.draw(count, rng, beta)

    def read(self, choice: Choice) -> Tensors:
        """Do the rest of `draw`."""
        return dict(choice)

    @abstractmethod
    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        """Replace the priorities of all the items of one batch, in their order."""


def draws_in_blocks(sampler: Sampler, shape: tuple[int, ...], batches: int, rng: np.random.Generator) -> Iterator[Draw]:
    """Yield batches of a sampler that never changes, on a CPU. Drawing many at once costs little more than one."""
    size = 1
    while batches:
        size = min(size, batches)
        block = as_arrays(sampler.draw(size * shape[0], rng))
        stacked = [values.reshape(size, shape[0], *values.shape[1:]) for values in block.values()]
        for entries in zip(*stacked, strict=True):
            yield Draw(shape, dict(zip(block, entries, strict=True)))
        batches -= size
        size = max(1, BLOCK_BYTES * size // sum(values.nbytes for values in stacked))


class Mixture(Sampler):
    """A batch starts with the items of `main`, and has its entries. Each sampler keeps its own priorities.

    Args:
        share: The share of each batch that comes from `added`. It is rounded so that each gives at least one item.
    """

    def __init__(self, main: Sampler, added: Sampler, share: float) -> None:
        self.main = main
        self.added = added
        self.share = share
        self.window = main.window
        self.device = main.device

    def _from_main(self, count: int) -> int:
        return count - min(max(round(self.share * count), 1), count - 1)

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        return self.read(self.choose(count, rng, beta))

    def choose(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Choice:
        first = self._from_main(count)
        parts = {"main": self.main.choose(first, rng, beta), "added": self.added.choose(count - first, rng, beta)}
        return {(name, *key): values for name, part in parts.items() for key, values in part.items()}

    def read(self, choice: Choice) -> Tensors:
        main = move(self.main.read(_part(choice, "main")), self.device)
        added = move(self.added.read(_part(choice, "added")), self.device)
        return {key: torch.cat([values, added[key]]) for key, values in main.items()}

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        first = self._from_main(len(index))
        self.main.set_priorities(index[:first], priorities[:first])
        self.added.set_priorities(index[first:], priorities[first:])


def _part(choice: Choice, name: str) -> Choice:
    return {key[1:]: values for key, values in choice.items() if key[0] == name}
