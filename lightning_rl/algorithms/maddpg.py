"""Multi-agent DDPG (Lowe et al., 2017): DDPG whose critic sees the whole scene and everyone's action."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.ddpg import DDPG
from lightning_rl.algorithms.teams import REWARDS, Rewards, check_rewards, team_rewards
from lightning_rl.errors import check_choice
from lightning_rl.networks import Network
from lightning_rl.networks.encoder import CentralView, InputShape, agent_codes, for_each_agent
from lightning_rl.spaces import Spaces


class MADDPG(DDPG):
    """DDPG for many agents. Each improves its own action, given what the others did in the replay.

    It takes all of `DDPG`'s arguments. A frame is one step of the env, however many agents act in it.

    Args:
        actor: The policies' network. A `GRU` or an `LSTM` gives each agent a memory of its own.
        critic: The action-value networks, which see the env's `state()`, or all observations where it has none.
        share_parameters: Whether the agents of a group use the same weights.
        agent_ids: Whether each agent is told which of its group it is. Then the weights fit only this team size.
        rewards: "individual" to learn from each agent's own reward, or "team" from the mean over the learning agents of
            its team, or of the env if there are no teams. An absent agent counts as 0.
        updates_per_frame: Updates for each frame that a device collects.
        output_penalty: The weight of the actor's squared outputs in its loss.
    """

    compile_safe = True
    multi_agent = True
    for_other_agents = "DDPG"

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        share_parameters: bool = True,
        agent_ids: bool = False,
        rewards: Rewards = "individual",
        updates_per_frame: float = 0.25,
        output_penalty: float | None = 1e-3,
        gamma: float | None = None,
        **kwargs: Any,
    ) -> None:
        own: dict[str, Any] = {"updates_per_frame": updates_per_frame, "output_penalty": output_penalty}
        super().__init__(actor, critic, gamma=gamma, **own, **kwargs)
        self.share_parameters = share_parameters
        self.agent_ids = agent_ids
        self.reward_kind = check_choice("rewards", rewards, REWARDS)

    def build_networks(self, spaces: Spaces) -> None:
        check_rewards(self.reward_kind, spaces)
        self.central = CentralView(spaces, self.scaling)
        super().build_networks(spaces)

    def critic_shapes(self, spaces: Spaces) -> list[tuple[InputShape, int]]:
        joint = sum(len(group.agents) * group.action.width for group in spaces.groups)
        return [(shape, own + joint) for shape, own in super().critic_shapes(spaces)]

    def critic_action(self, index: int, own: Tensor, everyone: list[Tensor], data: TensorDict) -> Tensor:
        """Return each agent's own action, then everyone's, with zeros in its own place and for the absent."""
        parts = [own]
        for number, (group, actions) in enumerate(zip(self.spaces.groups, everyone, strict=True)):
            others = for_each_agent(actions * group.of(data)["mask"], own.shape[-2], trailing=2)
            parts.append((others * (1 - agent_codes(own)[..., None]) if number == index else others).flatten(-2))
        return torch.cat(parts, -1)

    def rewards(self, outcome: TensorDict) -> list[Tensor]:
        own = super().rewards(outcome)
        return team_rewards(own, self.spaces) if self.reward_kind == "team" else own
