"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.ddpg import DDPG
from lightning_rl.errors import check_count, check_number
from lightning_rl.networks import Network
from lightning_rl.replay.reader import BatchReader


class TD3(DDPG):
    """DDPG with three guards against overestimated values: two critics, a smoothed target, and a slower actor.

    It takes all of `DDPG`'s arguments.

    Args:
        actor: The policy's network.
        critic: The network of each of the two critics.
        actor_interval: The actor, and the targets with it, move once in this many updates.
        target_noise_std: The deviation of the noise on the next action, in half-widths of the bounds.
        target_noise_clip: That noise's largest size.
    """

    num_critics = 2

    def __init__(
        self,
        actor: Network | None = None,
        critic: Network | None = None,
        actor_interval: int = 2,
        target_noise_std: float = 0.2,
        target_noise_clip: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(actor, critic, **kwargs)
        self.actor_interval = check_count("actor_interval", actor_interval)
        self.target_noise_std = check_number("target_noise_std", target_noise_std, 0)
        self.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0)

    @property
    def resting(self) -> tuple[str, ...]:
        return ("actor",) if self.updates % self.actor_interval else ()

    def next_action(self, index: int, observed: BatchReader) -> tuple[Tensor, Tensor | None]:
        action, _ = super().next_action(index, observed)
        if not self.spaces.groups[index].action.continuous:
            return action, None
        noise = (self.target_noise_std * torch.randn_like(action)).clamp(
            -self.target_noise_clip, self.target_noise_clip
        )
        return (action + noise).clamp(-1, 1), None

    def after_update(self) -> None:
        if self.target_interval is not None or (self.updates - 1) % self.actor_interval == 0:
            super().after_update()
