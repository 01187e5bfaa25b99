"""Network recipes, and the modules that are built from them."""

from lightning_rl.networks.base import Memory, Network
from lightning_rl.networks.feedforward import CNN, MLP
from lightning_rl.networks.recurrent import GRU, LSTM
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import build_tower

__all__ = ["CNN", "GRU", "LSTM", "MLP", "Memory", "Network", "Target", "build_tower"]
