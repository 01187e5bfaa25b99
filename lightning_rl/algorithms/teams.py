"""Whose reward an agent learns from."""

from typing import Literal

import torch
from torch import Tensor

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces

Rewards = Literal["individual", "team"]
REWARDS = ("individual", "team")


def team_rewards(rewards: list[Tensor], spaces: Spaces | None = None) -> list[Tensor]:
    """Give every agent the mean reward of its team, with 0 for the absent. Each group's is `[..., agents, 1]`."""
    teams = [""] * len(rewards) if spaces is None else [group.team for group in spaces.groups]
    means = {
        team: torch.cat([own for own, x in zip(rewards, teams, strict=True) if x == team], -2).mean(-2, keepdim=True)
        for team in dict.fromkeys(teams)
    }
    return [means[team].expand_as(own) for own, team in zip(rewards, teams, strict=True)]


def check_rewards(kind: Rewards, spaces: Spaces) -> None:
    """Refuse team rewards where the agents do not step together."""
    if kind == "team" and spaces.turn_based:
        raise UsageError(
            "rewards='team' averages over agents that step together, and this env is turn-based. Use "
            "rewards='individual', and let the env pay each agent its team's reward."
        )
