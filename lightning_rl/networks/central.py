"""What a central critic sees."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.networks.encoder import Encoder, Inputs, InputShape, Scaling, agent_codes
from lightning_rl.spaces import Spaces


class CentralView(nn.Module):
    """Gives each agent's critic the agent's own observation, its id, and the whole scene.

    The scene is the env's `state()`. Where there is none, it is all agents' observations joined, with zeros for those
    that are absent.
    """

    def __init__(self, spaces: Spaces, scaling: Scaling) -> None:
        super().__init__()
        self.groups = spaces.groups
        self.state_encoder = Encoder(spaces.state, scaling) if spaces.state else None

    def update(self, rollout: TensorDict, world: World) -> None:
        """Add a rollout's states to the running statistics."""
        if self.state_encoder is not None:
            self.state_encoder.update(rollout["state"], None, world)

    def scene_shape(self, own: Sequence[InputShape]) -> InputShape:
        """Return the shape of the scene, given the shape of each group's own observation."""
        if self.state_encoder is not None:
            return self.state_encoder.shape
        teams = [(len(group.agents), shape) for group, shape in zip(self.groups, own, strict=True)]
        images = tuple((count * c, h, w) for count, shape in teams for c, h, w in shape.images)
        return InputShape(sum(count * shape.vector for count, shape in teams), images)

    def scene(self, data: TensorDict, own: Sequence[Inputs]) -> Inputs:
        """Return the scene, which has no agent axis, given each group's own encoded observations."""
        if self.state_encoder is not None:
            if "state" not in data:
                raise UsageError("This model's critic sees the env's state. Pass state=env.state() too.")
            return self.state_encoder(data["state"])
        teams = [(group.of(data)["mask"], inputs) for group, inputs in zip(self.groups, own, strict=True)]
        return Inputs(
            torch.cat([(inputs.vector * mask).flatten(-2) for mask, inputs in teams], -1),
            tuple((image * mask[..., None, None]).flatten(-4, -3) for mask, inputs in teams for image in inputs.images),
        )

    def shapes(self, own: Sequence[InputShape]) -> list[InputShape]:
        """Return the shape of each group's view, given the shape of its own observation."""
        scene = self.scene_shape(own)
        return [
            InputShape(shape.vector + len(group.agents) + scene.vector, shape.images + scene.images)
            for group, shape in zip(self.groups, own, strict=True)
        ]

    def forward(self, data: TensorDict, own: Sequence[Inputs]) -> list[Inputs]:
        """Return each group's view, `[..., agents, size]`, given its own encoded observations."""
        scene, views = self.scene(data, own), []
        for inputs in own:
            agents = inputs.vector.shape[-2]
            vector = torch.cat([inputs.vector, agent_codes(inputs.vector), for_each_agent(scene.vector, agents, 1)], -1)
            views.append(Inputs(vector, inputs.images + tuple(for_each_agent(x, agents, 3) for x in scene.images)))
        return views


def for_each_agent(values: Tensor, agents: int, trailing: int) -> Tensor:
    """Repeat `values` along a new agent axis, which goes before the last `trailing` axes."""
    return values.unsqueeze(-trailing - 1).expand(*values.shape[:-trailing], agents, *values.shape[-trailing:])
