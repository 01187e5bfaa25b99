"""One file per algorithm."""

from lightning_rl.algorithms.bc import BC
from lightning_rl.algorithms.decision_transformer import DecisionTransformer
from lightning_rl.algorithms.mappo import MAPPO
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.algorithms.reinforce import REINFORCE

__all__ = ["BC", "MAPPO", "PPO", "REINFORCE", "DecisionTransformer"]
