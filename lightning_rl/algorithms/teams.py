"""Whose reward an agent learns from."""

from typing import Literal

import torch
from torch import Tensor

Rewards = Literal["individual", "team"]
REWARDS = ("individual", "team")


def team_rewards(rewards: list[Tensor]) -> list[Tensor]:
    """Give every agent of every group the mean reward of all, with 0 for the absent. Each is `[..., agents, 1]`."""
    mean = torch.cat(rewards, -2).mean(-2, keepdim=True)
    return [mean.expand_as(own) for own in rewards]
