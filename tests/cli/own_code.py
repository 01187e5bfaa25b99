"""What a user's config or command may name."""

import gymnasium as gym
import pandas as pd
from torch import nn

import lightning_rl as lrl
from tests import runs, toys

RECEIVED = []


class Receiving(toys.Counting):
    """Notes the arguments that it is made with."""

    def __init__(self, **kwargs):
        super().__init__()
        RECEIVED.append(kwargs)


class Noting(gym.Wrapper):
    def __init__(self, env, **kwargs):
        super().__init__(env)
        RECEIVED.append(kwargs)


class Market(toys.Counting):
    """An episode has a step for each row of `prices`, and `extra` more."""

    def __init__(self, prices, extra=0):
        super().__init__(len(prices) + extra)


class Shortening(gym.wrappers.TimeLimit):
    def __init__(self, env):
        super().__init__(env, 2)


def prices():
    return pd.DataFrame({"price": [1.0, 2.0, 3.0, 4.0]})


def market():
    return Market(prices(), extra=1)


def shortened():
    return Shortening(toys.Counting(7))


class Encoded(lrl.PPO):
    def __init__(self, encoder: lrl.Network | None = None, **kwargs):
        super().__init__(**kwargs)


class Activated(runs.OwnNetwork):
    def __init__(self, layer: nn.Module):
        super().__init__()
