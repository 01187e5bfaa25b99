"""Network recipes, and the modules that are built from them."""

from lightning_rl.networks.base import Memory, Network
from lightning_rl.networks.cnn import CNN
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.recurrent import GRU, LSTM

__all__ = ["CNN", "GRU", "LSTM", "MLP", "Memory", "Network"]
