"""The base classes, and one file for each algorithm."""

from lightning_rl.algorithms.bc import BC
from lightning_rl.algorithms.ddpg import DDPG
from lightning_rl.algorithms.decision_transformer import DecisionTransformer
from lightning_rl.algorithms.distill import Distill
from lightning_rl.algorithms.dqn import DQN
from lightning_rl.algorithms.iql import IQL
from lightning_rl.algorithms.maddpg import MADDPG
from lightning_rl.algorithms.mappo import MAPPO
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.algorithms.qmix import QMIX
from lightning_rl.algorithms.reinforce import REINFORCE
from lightning_rl.algorithms.sac import SAC
from lightning_rl.algorithms.td3 import TD3
from lightning_rl.algorithms.td3bc import TD3BC
from lightning_rl.algorithms.vdn import VDN
from lightning_rl.algorithms.xqc import XQC

__all__ = [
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
]
