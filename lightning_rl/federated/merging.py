"""Merge rules: how the server's next parameters follow from those of a round's clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer

from lightning_rl.arguments import Configurable
from lightning_rl.distributed import World
from lightning_rl.errors import UsageError, check_number
from lightning_rl.functional.averaging import average


@dataclass(frozen=True)
class Contributions:
    """The shared parameters of a round's clients. Nothing leaves a process until a method is called.

    Attributes:
        shares: The weight of each of the round's clients, by its number. They add up to 1.
        own: The parameters of those that are in this process.
        optimizers: Their optimisers.
        like: Tensors of the same shapes, since a process may have none of the round's clients.
    """

    shares: Mapping[int, float]
    own: Mapping[int, Sequence[Tensor]]
    optimizers: Mapping[int, Optimizer]
    like: Sequence[Tensor]
    world: World

    def mean(self, of: Callable[[Tensor, Optimizer], Tensor] = lambda weights, _: weights) -> Tensor:
        """Return the weighted mean as one vector. A process sends one sum, however many clients it has.

        Args:
            of: Turns one of a client's parameters, given its optimiser, into a tensor of the same shape to average.
        """
        members = ((self.shares[n], [of(x, self.optimizers[n]) for x in tensors]) for n, tensors in self.own.items())
        return parameters_to_vector(average(self.like, members, self.world))

    def stack(self) -> Tensor:
        """Return `[clients, parameters]` in the order of `shares`. This shows every process each client's own."""
        own = {number: parameters_to_vector(tensors).cpu() for number, tensors in self.own.items()}
        each = {number: vector for rank in self.world.gather(own) for number, vector in rank.items()}
        return torch.stack([each[number] for number in self.shares]).to(self.like[0].device)


class MergeRule(Configurable, ABC):
    """What a user subclasses to merge in another way. The constructor's arguments are saved in checkpoints.

    Attributes:
        shares_targets: Whether each merge gives the clients the server's target networks, which trail the merged
            parameters. Every process can work those out, so nothing more is sent.
        within_rollouts: Whether PPO's clients are merged between a rollout's updates too, and not only after the last.
    """

    part_of_model = True
    shares_targets = False
    within_rollouts = False

    def check(self, optimizer: Optimizer) -> None:
        """Refuse, before training starts, clients whose optimiser the rule cannot work with."""

    def hand_out(self, parameters: Sequence[Tensor], optimizer: Optimizer, state: dict[str, Tensor]) -> None:
        """Give a client whatever it needs of `state`, before each round that it trains in and that ends in a merge."""

    @abstractmethod
    def merge(self, server: Tensor, clients: Contributions, state: dict[str, Tensor]) -> Tensor:
        """Return the server's next parameters. Every process calls this, and all must come to the same result.

        Args:
            server: The shared parameters from before the round, as one vector.
            state: Whatever the rule keeps from one merge to the next. It starts empty, and is saved with the run.
        """


class FedAvg(MergeRule):
    """The weighted mean of the clients' parameters (McMahan et al., 2017).

    Args:
        momentum: Nesterov momentum on the server's steps. Clients with little data pull in different directions, so
            their mean moves slowly, and momentum adds up what they agree on.
    """

    momentum = 0.0

    def __init__(self, momentum: float = 0.0) -> None:
        self.momentum = check_number("momentum", momentum, 0, 0.99)

    def average(self, clients: Contributions) -> Tensor:
        """Return the parameters that the round leads to without momentum."""
        return clients.mean()

    def merge(self, server: Tensor, clients: Contributions, state: dict[str, Tensor]) -> Tensor:
        mean = self.average(clients)
        if not self.momentum:
            return mean
        if "velocity" not in state or state["velocity"].shape != mean.shape:  # A resumed run may merge other parts.
            state["velocity"] = torch.zeros_like(mean)
        state["velocity"] = self.momentum * state["velocity"] + (mean - server)
        return mean + self.momentum * state["velocity"]


class FisherAvg(FedAvg):
    """A mean in which each client's say in a parameter grows with its squared gradients there.

    Adam gives every client steps of about the same size, however much is at stake for it. Weighting by Adam's second
    moment, `sum(v * parameters) / sum(v)`, keeps those with little at stake from outvoting one that is failing. It is
    Fisher merging (Matena and Raffel, 2022) with `v` as the estimate, and it sends twice as much as `FedAvg`.
    """

    def check(self, optimizer: Optimizer) -> None:
        require_adam(self, optimizer)

    def average(self, clients: Contributions) -> Tensor:
        return clients.mean(lambda weights, adam: _say(weights, adam) * weights) / clients.mean(_say)


def require_adam(rule: MergeRule, optimizer: Optimizer) -> None:
    """Refuse an optimiser that does not keep Adam's moments."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        raise UsageError(f"{type(rule).__name__} needs Adam or AdamW, not {type(optimizer).__name__}. Use FedAvg.")


def _say(weights: Tensor, adam: Optimizer) -> Tensor:
    """Return Adam's second moment without its bias. Where no client has had a gradient, all have the same say."""
    state = adam.state.get(weights)
    if not state:
        return torch.full_like(weights, 1e-16)
    return state["exp_avg_sq"] / (1 - adam.defaults["betas"][1] ** state["step"].clamp(min=1)) + 1e-16
