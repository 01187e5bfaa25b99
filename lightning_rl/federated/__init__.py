"""Federated learning: the module, its clients, how they are merged, and their files."""

from lightning_rl.federated.merging import Contributions, FedAvg, FisherAvg, MergeRule

__all__ = ["Contributions", "FedAvg", "FisherAvg", "MergeRule"]
