"""Value-decomposition networks (Sunehag et al., 2018): DQN on the sum of the agents' values."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.dqn import DQN
from lightning_rl.networks import Network
from lightning_rl.spaces import Spaces


class VDN(DQN):
    """DQN for a team. The team's value is the sum of its agents' values, and its reward the sum of their rewards.

    It takes all of `DQN`'s arguments. A frame is one step of the env, however many agents act in it.

    Args:
        critic: Each agent's action-value network. A `GRU` or an `LSTM` gives each agent a memory of its own.
        share_parameters: Whether the agents of a group use the same weights.
        agent_ids: Whether each agent is told which of its group it is. Then the weights fit only this team size.
    """

    multi_agent = True
    for_other_agents = "DQN"
    for_other_actions = "MAPPO or MADDPG"

    def __init__(
        self,
        critic: Network | nn.Module | None = None,
        share_parameters: bool = True,
        agent_ids: bool = False,
        gamma: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(critic, gamma=gamma, **kwargs)
        self.share_parameters = share_parameters
        self.agent_ids = agent_ids

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        teams = list(dict.fromkeys(group.team for group in spaces.groups))
        if len(teams) > 1 and not spaces.turn_based:
            return (
                f"{cls.__name__} adds all agents' rewards up, so it trains one team and not {' and '.join(teams)}. "
                "Give the others to fixed_agents, or use MAPPO or MADDPG."
            )
        return super().misfit(spaces)

    def mix(
        self, values: list[Tensor], targets: list[Tensor], batch: TensorDict
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        present = torch.cat([group.of(batch)["mask"] for group in self.spaces.groups], -2)
        # The targets need no mask: an absent agent has no reward and a discount of 0, and one that joins does count.
        return (torch.cat(values, -2) * present).sum(-2), torch.cat(targets, -2).sum(-2), present.any(-2)
