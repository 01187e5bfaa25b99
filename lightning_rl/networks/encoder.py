"""From stored observations to what a network takes in, or a central critic sees."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.networks.normalization import CLIP, RunningMoments
from lightning_rl.spaces import UNBOUNDED, Space, Spaces
from lightning_rl.tensors import send

if TYPE_CHECKING:  # A policy starts sooner without it.
    from tensordict import TensorDict

Scaling = Literal["running", "bounds", "none"]
SCALINGS = ("running", "bounds", "none")


class InputShape(NamedTuple):
    """The sizes of `Inputs`."""

    vector: int
    images: tuple[tuple[int, int, int], ...] = ()

    def widen(self, extra: int) -> "InputShape":
        """Return the shape after `Inputs.join` adds `extra` elements."""
        return InputShape(self.vector + extra, self.images)


class Inputs(NamedTuple):
    """A vector `[..., size]` and any number of images `[..., channels, height, width]`, all floats."""

    vector: Tensor
    images: tuple[Tensor, ...] = ()

    def join(self, *vectors: Tensor) -> "Inputs":
        """Append `vectors`, such as an action, to the vector."""
        return Inputs(torch.cat([self.vector, *vectors], -1), self.images)

    def at(self, *index: Any) -> "Inputs":
        """Index the leading axes."""
        return Inputs(self.vector[index], tuple(image[index] for image in self.images))

    def detach(self) -> "Inputs":
        """Let no gradient flow back into what made the vector."""
        return Inputs(self.vector.detach(), self.images) if self.vector.requires_grad else self


def one_hot(indices: Tensor, choices: tuple[int, ...]) -> Tensor:
    """Turn `[..., len(choices)]` indices into their joined one-hot codes, `[..., sum(choices)]`."""
    codes = [indices[..., i, None] == torch.arange(n, device=indices.device) for i, n in enumerate(choices)]
    return torch.cat(codes, -1).float()


def action_codes(action: Tensor, space: Space) -> Tensor:
    """Return actions as a network takes them: continuous ones as they are, and discrete ones as one-hot codes."""
    if space.mixed:
        reals, indices = action[..., : -len(space.choices)], action[..., -len(space.choices) :]
        return torch.cat([reals, one_hot(indices, space.choices)], -1)
    return action if space.continuous else one_hot(action, space.choices)


class Encoder(nn.Module):
    """Scales and joins an observation's parts, for an actor and its critics alike.

    Real numbers are standardised by running statistics, mapped from their finite bounds to [-1, 1], or left alone.
    Discrete parts become one-hot codes. Images go to [0, 1], channels first.

    Args:
        agent_ids: If not 0, the length of the agent axis; each agent's one-hot id is appended.

    Attributes:
        shape: The sizes of what it gives.
        trunk: A network without a head that the scaled observation then goes through, if `add_trunk` gave it one.
    """

    synced_buffers = ("centre", "half_width")
    centre: Tensor
    half_width: Tensor

    def __init__(self, parts: tuple[Space, ...], scaling: Scaling, frame_stack: int = 1, agent_ids: int = 0) -> None:
        super().__init__()
        self.scaling = scaling
        self.frame_stack = frame_stack
        self.agent_ids = agent_ids
        self.images = [part for part in parts if part.is_image]
        self.reals = [part for part in parts if part.continuous and not part.is_image]
        self.discretes = [part for part in parts if not part.continuous]
        size = frame_stack * sum(part.size for part in self.reals)
        self.moments = RunningMoments(size) if scaling == "running" and size else None
        if scaling == "bounds" and size:
            bounds = np.concatenate([np.tile(part.scaling, frame_stack) for part in self.reals], 1)
            self.register_buffer("centre", torch.tensor(bounds[0], dtype=torch.float32), persistent=False)
            self.register_buffer("half_width", torch.tensor(bounds[1], dtype=torch.float32), persistent=False)
        alone = len(parts) == 1 and frame_stack == 1 and not parts[0].path
        self._one_vector = alone and bool(self.reals) and len(parts[0].shape) == 1
        scaled = scaling == "running" or (scaling == "bounds" and any(part.finite.any() for part in self.reals))
        self._untouched = self._one_vector and not (agent_ids or scaled)
        self.shape = InputShape(
            size + frame_stack * sum(part.width for part in self.discretes) + agent_ids,
            tuple(_image_shape(part, frame_stack) for part in self.images),
        )
        self.trunk: nn.Module | None = None

    def add_trunk(self, trunk: nn.Module, features: int) -> None:
        """Give the outputs of `trunk`, a tower, in place of the scaled observation."""
        self.trunk = trunk
        self.shape = InputShape(features)

    @property
    def is_fresh(self) -> bool:
        """Whether it has running statistics that have yet to see an observation."""
        return self.moments is not None and bool(self.moments.count == 0)

    def update(self, observation: Any, mask: Tensor | None = None, world: World | None = None) -> None:
        """Add observations to the running statistics, if there are any."""
        if self.moments is not None:
            self.moments.update(self._reals(observation), mask, world)

    def forward(self, observation: Any) -> Inputs:
        """Encode a tensor, or a mapping from each part's name to its tensor, with any leading axes."""
        inputs = self.scale(observation)
        return inputs if self.trunk is None else Inputs(self.trunk(inputs)[0])

    def scale(self, observation: Any) -> Inputs:
        """Do the part of `forward` that has no weights."""
        if self._untouched and observation.dtype == torch.float32:
            return Inputs(observation)
        vectors = []
        if self.reals:
            reals = self._reals(observation)
            if self.moments is not None:
                reals = self.moments(reals).clamp(-CLIP, CLIP)
            elif self.scaling == "bounds":
                reals = (reals - self.centre) / self.half_width
            vectors.append(reals)
        for part in self.discretes:
            values = self._flat(observation, part)
            start: float | Tensor = part.low[0]
            if len(part.low) > 1:
                start = send(np.array(part.low * self.frame_stack, np.int64), values.device)
            vectors.append(one_hot(values - start, part.choices * self.frame_stack))
        images = tuple(self._image(observation, part) for part in self.images)
        if not vectors:
            vectors.append(images[0].new_zeros(*images[0].shape[:-3], 0))
        if self.agent_ids:
            vectors.append(agent_codes(vectors[0]))
        return Inputs(vectors[0] if len(vectors) == 1 else torch.cat(vectors, -1), images)

    def _split_shape(self, observation: Any, part: Space) -> tuple[Tensor, torch.Size]:
        values = observation[part.name] if part.path else observation
        return values, values.shape[: values.ndim - len(part.shape) - (self.frame_stack > 1)]

    def _flat(self, observation: Any, part: Space) -> Tensor:
        values, leading = self._split_shape(observation, part)
        return values if values.ndim == len(leading) + 1 else values.reshape(*leading, self.frame_stack * part.size)

    def _reals(self, observation: Any) -> Tensor:
        if self._one_vector:
            return observation.float()
        reals = [self._flat(observation, part).float() for part in self.reals]
        return reals[0] if len(reals) == 1 else torch.cat(reals, -1)

    def _image(self, observation: Any, part: Space) -> Tensor:
        values, leading = self._split_shape(observation, part)
        if _channels_last(part):
            values = values.movedim(-1, -3)
        values = values.reshape(*leading, *_image_shape(part, self.frame_stack)).float()
        brightest = max(part.high)
        return values / brightest if 1 < brightest < UNBOUNDED else values


def agent_codes(like: Tensor) -> Tensor:
    """Return each agent's one-hot id, `[..., agents, agents]`, for a tensor of `[..., agents, size]`."""
    agents = like.shape[-2]
    return torch.eye(agents, device=like.device).expand(*like.shape[:-1], agents)


def _channels_last(part: Space) -> bool:
    if len(part.shape) == 2:
        return False
    first, middle, last = part.shape[-3:]
    return first == middle or (middle != last and last < first)


def _image_shape(part: Space, frame_stack: int) -> tuple[int, int, int]:
    height, width = part.shape[-3:-1] if _channels_last(part) else part.shape[-2:]
    return frame_stack * math.prod(part.shape) // (height * width), height, width


class CentralView(nn.Module):
    """Gives a critic its agent's own observation and the whole scene, and with many agents also the agent's id.

    The scene is the env's `state()` and the privileged parts. For many agents whose env has no state, all their
    observations stand in for one, with zeros for those that are absent.
    """

    def __init__(self, spaces: Spaces, scaling: Scaling) -> None:
        super().__init__()
        self.groups = spaces.groups
        self.joins_observations = spaces.multi_agent and not spaces.state
        self.state_encoder = Encoder(tuple(spaces.scene.values()), scaling) if spaces.scene else None

    def update(self, steps: Any, world: World | None = None) -> None:
        """Add the "state" of some steps, such as a rollout's, to the running statistics."""
        if self.state_encoder is not None:
            self.state_encoder.update(steps["state"], steps.get("mask", None), world)

    def scene_shape(self, own: Sequence[InputShape]) -> InputShape:
        """Return the shape of the scene, given the shape of each group's own observation."""
        shapes = [] if self.state_encoder is None else [self.state_encoder.shape]
        for group, shape in zip(self.groups, own, strict=True) if self.joins_observations else ():
            count = len(group.agents)
            shapes.append(InputShape(count * shape.vector, tuple((count * c, h, w) for c, h, w in shape.images)))
        return InputShape(sum(x.vector for x in shapes), tuple(image for x in shapes for image in x.images))

    def scene(self, data: "TensorDict", own: Sequence[Inputs]) -> Inputs:
        """Return the scene, which has no agent axis, given each group's own encoded observations."""
        parts = []
        if self.state_encoder is not None:
            if "state" not in data:
                raise UsageError("This model's critic sees the env's state. Pass state=env.state() too.")
            parts.append(self.state_encoder(data["state"]))
        for group, inputs in zip(self.groups, own, strict=True) if self.joins_observations else ():
            mask = group.of(data)["mask"]
            images = tuple((image * mask[..., None, None]).flatten(-4, -3) for image in inputs.images)
            parts.append(Inputs((inputs.vector * mask).flatten(-2), images))
        return joined(parts)

    def shapes(self, own: Sequence[InputShape]) -> list[InputShape]:
        """Return the shape of each group's view, given the shape of its own observation."""
        scene = self.scene_shape(own)
        return [
            InputShape(shape.vector + len(group.agents) + scene.vector, shape.images + scene.images)
            for group, shape in zip(self.groups, own, strict=True)
        ]

    def forward(self, data: "TensorDict", own: Sequence[Inputs]) -> list[Inputs]:
        """Return each group's view, `[..., (agents), size]`, given its own encoded observations."""
        scene = self.scene(data, own)
        if not self.groups[0].agents:
            return [joined([*own, scene])]
        views = []
        for inputs in own:
            agents = inputs.vector.shape[-2]
            images = tuple(for_each_agent(image, agents, 3) for image in scene.images)
            shared = Inputs(for_each_agent(scene.vector, agents, 1), images)
            views.append(joined([inputs, Inputs(agent_codes(inputs.vector)), shared]))
        return views


def joined(parts: Sequence[Inputs]) -> Inputs:
    """Return inputs that have the vectors of all parts end to end, and all their images."""
    if len(parts) == 1:
        return parts[0]
    return Inputs(torch.cat([x.vector for x in parts], -1), tuple(image for x in parts for image in x.images))


def for_each_agent(values: Tensor, agents: int, trailing: int) -> Tensor:
    """Repeat `values` along a new agent axis, which goes before the last `trailing` axes."""
    return values.unsqueeze(-trailing - 1).expand(*values.shape[:-trailing], agents, *values.shape[-trailing:])
