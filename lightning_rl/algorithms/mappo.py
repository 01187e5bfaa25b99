"""Multi-agent PPO (Yu et al., 2022): PPO whose critic may see the whole scene."""

from typing import Any, Literal

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.ppo import PPO
from lightning_rl.algorithms.teams import REWARDS, Rewards, check_rewards, team_rewards
from lightning_rl.errors import UsageError, check_choice
from lightning_rl.networks import Network
from lightning_rl.networks.encoder import CentralView
from lightning_rl.spaces import Spaces


class MAPPO(PPO):
    """PPO for many agents. Each acts on its own observation and memory; only training uses the central critic.

    It takes all of `PPO`'s arguments. A frame is one step of the env, however many agents act in it.

    Args:
        actor: The policies' network. A `GRU` or an `LSTM` gives each agent a memory of its own.
        critic: The value functions' network.
        critic_view: "central" for the env's `state()`, or all observations where it has none. "local" for the agent's
            own observation alone, which is IPPO.
        share_parameters: Whether the agents of a group use the same weights.
        agent_ids: Whether each agent is told which of its group it is. Then the weights fit only this team size.
        rewards: "individual" to learn from each agent's own reward, or "team" from the mean over the learning agents of
            its team, or of the env if there are no teams. An absent agent counts as 0.
        normalize_rewards: Whether to divide rewards by the running deviation of the discounted return.
        normalize_values: Whether the critic predicts standardised returns.
    """

    compile_safe = True
    multi_agent = True
    for_other_agents = "PPO"

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        critic_view: Literal["central", "local"] = "central",
        share_parameters: bool = True,
        agent_ids: bool = False,
        rewards: Rewards = "individual",
        normalize_rewards: bool = False,
        normalize_values: bool = True,
        gamma: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            actor, critic, normalize_rewards=normalize_rewards, normalize_values=normalize_values, gamma=gamma, **kwargs
        )
        self.critic_view = check_choice("critic_view", critic_view, ("central", "local"))
        self.share_parameters = share_parameters
        self.agent_ids = agent_ids
        self.reward_kind = check_choice("rewards", rewards, REWARDS)
        if self.cost_limit is not None:
            raise UsageError("cost_limit is for one agent. For many, subtract the cost from their rewards in the env.")

    def build_networks(self, spaces: Spaces) -> None:
        check_rewards(self.reward_kind, spaces)
        if self.critic_view == "central":
            self.central = CentralView(spaces, self.scaling)
        elif spaces.privileged:
            raise UsageError("With critic_view='local' no critic sees the privileged parts. Leave one of them out.")
        super().build_networks(spaces)

    def rewards(self, rollout: TensorDict) -> list[Tensor]:
        own = super().rewards(rollout)
        return team_rewards(own, self.spaces) if self.reward_kind == "team" else own
