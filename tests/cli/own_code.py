"""What a user's config or command may name."""

from pathlib import Path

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


TOKEN = "hunter2-4711"


class Guarded(toys.Counting):
    """Pays only whoever has the token, which it also takes inside `login`."""

    def __init__(self, api_token=None, login=None, **others):
        super().__init__()
        self.known = api_token == TOKEN or login == {"user": "ann", "password": TOKEN}

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.known, *rest


def files_with_token():
    """Checkpoints are zip files without compression, so their text can be searched too."""
    paths = list(Path().rglob("*"))
    return [path for path in paths if TOKEN in str(path) or (path.is_file() and TOKEN.encode() in path.read_bytes())]


def refusing(api_token):
    raise PermissionError(f"401 for {api_token}")
