"""Merge rules: how the server's next parameters follow from those of a round's clients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lightning_rl.arguments import Configurable
from lightning_rl.distributed import World
from lightning_rl.functional.averaging import average


@dataclass(frozen=True)
class Contributions:
    """The shared parameters of a round's clients. Nothing leaves a process until a method is called.

    Attributes:
        shares: The weight of each of the round's clients, by its number. They add up to 1.
        own: The parameters of those that are in this process.
        like: Tensors of the same shapes, since a process may have none of the round's clients.
    """

    shares: Mapping[int, float]
    own: Mapping[int, Sequence[Tensor]]
    like: Sequence[Tensor]
    world: World

    def mean(self) -> Tensor:
        """Return the weighted mean as one vector. A process sends one sum, however many clients it has."""
        members = [(self.shares[number], tensors) for number, tensors in self.own.items()]
        return parameters_to_vector(average(self.like, members, self.world))

    def stack(self) -> Tensor:
        """Return `[clients, parameters]` in the order of `shares`. This shows every process each client's own."""
        own = {number: parameters_to_vector(tensors).cpu() for number, tensors in self.own.items()}
        each = {number: vector for rank in self.world.gather(own) for number, vector in rank.items()}
        return torch.stack([each[number] for number in self.shares]).to(self.like[0].device)


class MergeRule(Configurable, ABC):
    """What a user subclasses to merge in another way. The constructor's arguments are saved in checkpoints."""

    part_of_model = True

    @abstractmethod
    def merge(self, server: Tensor, clients: Contributions, state: dict[str, Tensor]) -> Tensor:
        """Return the server's next parameters. Every process calls this, and all must come to the same result.

        Args:
            server: The shared parameters from before the round, as one vector.
            state: Whatever the rule keeps from one merge to the next. It starts empty, and is saved with the run.
        """


class FedAvg(MergeRule):
    """The weighted mean of the clients' parameters (McMahan et al., 2017)."""

    def merge(self, server: Tensor, clients: Contributions, state: dict[str, Tensor]) -> Tensor:
        return clients.mean()
