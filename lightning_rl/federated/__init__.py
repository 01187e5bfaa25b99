"""Federated learning: the module, its clients, how they are merged, and their files."""

from lightning_rl.federated.merging import Contributions, FedAvg, FisherAvg, MergeRule
from lightning_rl.federated.shared_adam import SharedAdam

__all__ = ["Contributions", "FedAvg", "FisherAvg", "MergeRule", "SharedAdam"]
