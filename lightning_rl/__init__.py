"""Reinforcement learning as PyTorch Lightning modules, on TorchRL collectors and TensorDicts."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_rl.importing import importing as _importing

if TYPE_CHECKING:
    from lightning_rl.algorithms import (
        BC,
        DDPG,
        DQN,
        IQL,
        MADDPG,
        MAPPO,
        PPO,
        QMIX,
        REINFORCE,
        SAC,
        TD3,
        TD3BC,
        VDN,
        XQC,
        DecisionTransformer,
        Distill,
    )
    from lightning_rl.algorithms.base import Algorithm
    from lightning_rl.algorithms.critics import ValueCritic
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
    from lightning_rl.algorithms.offline import OfflineAlgorithm
    from lightning_rl.algorithms.transitions import Transitions
    from lightning_rl.conversion.api import convert
    from lightning_rl.data.federated_module import FederatedDataModule
    from lightning_rl.data.learner import RolloutSize
    from lightning_rl.data.rollout_module import RolloutDataModule
    from lightning_rl.data.trajectory_module import TrajectoryDataModule
    from lightning_rl.errors import RunError, UsageError
    from lightning_rl.estimation.callback import EstimateReturn
    from lightning_rl.estimation.estimator import Estimate, estimate
    from lightning_rl.federated.merging import FedAvg, FisherAvg, MergeRule
    from lightning_rl.federated.module import Federated
    from lightning_rl.federated.shared_adam import SharedAdam
    from lightning_rl.judging.api import evaluate
    from lightning_rl.loading import load_model, load_policy
    from lightning_rl.networks import CNN, GRU, LSTM, MLP, Memory, Network
    from lightning_rl.policy import Policy
    from lightning_rl.results.evaluations import Comparison, Evaluation
    from lightning_rl.results.export import export_policy
    from lightning_rl.results.video import LogVideos
    from lightning_rl.spaces import Spaces
    from lightning_rl.sweeps.api import sweep
    from lightning_rl.training.logging import RunProgressBar

__version__ = "0.1.0"

# Importing torch and Lightning takes seconds, so each name's module is loaded when the name is first used.
_HOMES = {
    "algorithms": [
        "BC",
        "DDPG",
        "DQN",
        "IQL",
        "MADDPG",
        "MAPPO",
        "PPO",
        "QMIX",
        "REINFORCE",
        "SAC",
        "TD3",
        "TD3BC",
        "VDN",
        "XQC",
        "DecisionTransformer",
        "Distill",
    ],
    "conversion.api": ["convert"],
    "federated.merging": ["FedAvg", "FisherAvg", "MergeRule"],
    "federated.module": ["Federated"],
    "federated.shared_adam": ["SharedAdam"],
    "data.federated_module": ["FederatedDataModule"],
    "data.rollout_module": ["RolloutDataModule"],
    "data.trajectory_module": ["TrajectoryDataModule"],
    "data.learner": ["RolloutSize"],
    "algorithms.critics": ["ValueCritic"],
    "algorithms.transitions": ["Transitions"],
    "training.logging": ["RunProgressBar"],
    "errors": ["RunError", "UsageError"],
    "estimation.callback": ["EstimateReturn"],
    "estimation.estimator": ["Estimate", "estimate"],
    "judging.api": ["evaluate"],
    "results.evaluations": ["Comparison", "Evaluation"],
    "loading": ["load_model", "load_policy"],
    "networks": ["CNN", "GRU", "LSTM", "MLP", "Memory", "Network"],
    "policy": ["Policy"],
    "results.export": ["export_policy"],
    "results.video": ["LogVideos"],
    "spaces": ["Spaces"],
    "sweeps.api": ["sweep"],
    "algorithms.base": ["Algorithm"],
    "algorithms.off_policy": ["OffPolicyAlgorithm"],
    "algorithms.offline": ["OfflineAlgorithm"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with _importing(own_process=False):
                return getattr(importlib.import_module(f"lightning_rl.{home}"), name)
    raise AttributeError(f"module 'lightning_rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
