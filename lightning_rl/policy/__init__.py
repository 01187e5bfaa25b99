"""Acting: memory, exploration and frozen normalisation."""

from lightning_rl.policy.actors import Actor, Actors, NetworkActor, StochasticActor
from lightning_rl.policy.exploration import DeterministicActor, GreedyActor, SquashedActor
from lightning_rl.policy.policy import Policy

__all__ = [
    "Actor",
    "Actors",
    "DeterministicActor",
    "GreedyActor",
    "NetworkActor",
    "Policy",
    "SquashedActor",
    "StochasticActor",
]
