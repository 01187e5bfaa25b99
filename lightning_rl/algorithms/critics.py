"""Value functions."""

from typing import Any

from torch import Tensor, nn

from lightning_rl.distributed import World
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import Inputs, InputShape
from lightning_rl.networks.normalization import RunningMoments
from lightning_rl.networks.tower import build_tower
from lightning_rl.replay.reader import BatchReader
from lightning_rl.spaces import Group

WIDEST_HEAD = 128


class ValueCritic(nn.Module):
    """V(s) for one group. With `normalize`, its own units are standardised returns."""

    def __init__(self, group: Group, network: Network, shape: InputShape, normalize: bool, shared: bool = True) -> None:
        super().__init__()
        self.carry_key = f"critic_state/{group.name}"
        self.tower = build_tower(network, shape, 1, separate=0 if shared else len(group.agents))
        self.moments = RunningMoments(1) if normalize else None

    def forward(self, inputs: Inputs, data: Any) -> Tensor:
        """Return the values of a batch, in the critic's own units."""
        return self.tower.run(inputs, data, "critic_state")

    def values(self, now: Inputs, following: Inputs, data: Any, carry: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the value of each step of a rollout and of its next observation, in units of return.

        A critic with memory goes on from its state in `carry`, and stores each step's state in `data`.
        """
        value, next_value, states = self.tower.now_and_next(now, following, carry.get(self.carry_key), data["is_init"])
        if states is not None:
            data["critic_state"], carry[self.carry_key] = states[:, :-1], states[:, -1]
        if self.moments is None:
            return value, next_value
        return self.moments.restore(value), self.moments.restore(next_value)

    def to_own_units(self, value: Tensor, target: Tensor, mask: Tensor | None, world: World) -> tuple[Tensor, Tensor]:
        """Add a rollout's targets to the running statistics, and return values and targets as `forward` gives them."""
        if self.moments is None:
            return value, target
        value = self.moments(value)
        self.moments.update(target, mask, world)
        return value, self.moments(target)


class QCritic(nn.Module):
    """Q(s, a) for one group.

    With memory, the recurrent layers see each observation with the action that was taken before it. The action to be
    valued joins after them, so trying another action never disturbs the memory.
    """

    def __init__(
        self, group: Group, network: Network, shape: InputShape, action_size: int, shared: bool, number: int
    ) -> None:
        super().__init__()
        self.state_key = f"critic_{number}_state"
        separate = 0 if shared else len(group.agents)
        self.tower, self.memory = build_tower(network, shape.widen(action_size), 1, separate=separate), None
        if self.tower.state_size:
            width = min(self.tower.state_size, WIDEST_HEAD)
            self.memory = build_tower(network, shape.widen(action_size), width, separate=separate)
            self.tower = build_tower(
                MLP((width, width)), InputShape(shape.vector + width + action_size), 1, separate=separate
            )

    def context(self, seen: BatchReader, history: BatchReader, index: int, part: str = "") -> Inputs:
        """Return all that the value depends on but the action, at a batch's steps or at their "next" observations.

        Args:
            seen: Reads what the critic observes.
            history: Reads the same, joined by the previous action.
        """
        inputs = seen.inputs(index, part)
        if self.memory is None:
            return inputs
        return Inputs(inputs.vector).join(history.outputs(self.memory, index, self.state_key, part))

    def forward(self, context: Inputs, action: Tensor) -> Tensor:
        """Return the value of `action`."""
        return self.tower.forward(context.join(action))[0]
