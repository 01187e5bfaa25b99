"""Acting: memory, exploration and frozen normalisation. Every actor is imported here, so that a checkpoint finds it."""

from lightning_rl.policy.actors import Actor, Actors, NetworkActor, StochasticActor
from lightning_rl.policy.decision import DecisionActor
from lightning_rl.policy.exploration import DeterministicActor, GreedyActor, SquashedActor
from lightning_rl.policy.history import HistoryActor, WindowActor
from lightning_rl.policy.policy import Policy

__all__ = [
    "Actor",
    "Actors",
    "DecisionActor",
    "DeterministicActor",
    "GreedyActor",
    "HistoryActor",
    "NetworkActor",
    "Policy",
    "SquashedActor",
    "StochasticActor",
    "WindowActor",
]
