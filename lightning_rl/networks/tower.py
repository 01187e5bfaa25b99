"""A network as algorithms use it: image layers, a body and a head, for one agent or many."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.errors import UsageError
from lightning_rl.networks.base import Memory, Network, output_size
from lightning_rl.networks.encoder import Inputs, InputShape
from lightning_rl.networks.feedforward import CNN, orthogonal
from lightning_rl.networks.given import Body, as_network
from lightning_rl.networks.modes import full_precision


class Tower(nn.Module, ABC):
    """Maps `Inputs` to `output_size` numbers in full precision.

    Without memory any leading axes will do, and the state is None. With memory the inputs and `is_init` are
    `[batch, time, (agents), ...]`, and the state is `[batch, (agents), state_size]`.
    """

    state_size: int
    output_size: int

    @abstractmethod
    def forward(self, inputs: Inputs, state: Any = None, is_init: Any = None) -> tuple[Tensor, Any]:
        """Return the outputs, and the state after the last step."""

    def step(self, inputs: Inputs, state: Any = None, is_init: Any = None) -> tuple[Tensor, Any]:
        """Take one step. Nothing has a time axis."""
        if not self.state_size:
            return self(inputs)
        outputs, state = self(inputs.at(slice(None), None), state, is_init.unsqueeze(1))
        return outputs.squeeze(1), state

    def run(self, inputs: Inputs, data: Mapping[str, Tensor], state_key: str) -> Tensor:
        """Return the outputs for a batch. Memory starts from the state stored at each sequence's first step."""
        if not self.state_size:
            return self(inputs)[0]
        return self(inputs, data[state_key][:, 0], data["is_init"])[0]

    def run_episode(self, inputs: Inputs, is_init: Tensor) -> Tensor:
        """Return the outputs for sequences that each begin with an episode."""
        return self.unroll(inputs, None, is_init)[0] if self.state_size else self(inputs)[0]

    def unroll(self, inputs: Inputs, state: Tensor | None, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Step through sequences, returning the outputs and all `time + 1` states, from the first to the last."""
        if state is None:
            state = inputs.vector.new_zeros(*is_init[:, 0].shape[:-1], self.state_size)
        outputs = []
        states = [state]
        for time in range(is_init.shape[1]):
            output, after = self.step(inputs.at(slice(None), time), states[-1], is_init[:, time])
            outputs.append(output)
            states.append(after)
        return torch.stack(outputs, 1), torch.stack(states, 1)

    def now_and_next(
        self, inputs: Inputs, next_inputs: Inputs, state: Tensor | None, is_init: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the outputs at each step of a rollout and at its next observation, and the states as `unroll` does.

        A next observation is read with the memory of the step before it, also where that step ended the episode.
        """
        if not self.state_size:
            return self(inputs)[0], self(next_inputs)[0], None
        outputs, states = self.unroll(inputs, state, is_init)
        flat = Inputs(next_inputs.vector.flatten(0, 1), tuple(image.flatten(0, 1) for image in next_inputs.images))
        next_outputs, _ = self.step(flat, states[:, 1:].flatten(0, 1), torch.zeros_like(is_init).flatten(0, 1))
        return outputs, next_outputs.unflatten(0, is_init.shape[:2]), states


class SharedTower(Tower):
    """One set of weights, whatever the number of agents. With `outputs=None` it has no head."""

    head: nn.Module

    def __init__(self, network: Network, shape: InputShape, outputs: int | None, gain: float) -> None:
        super().__init__()
        if isinstance(network, CNN) and not shape.images:
            raise UsageError(
                "CNN needs an image: a uint8 Box of [height, width] or with channels. Use MLP here, and also above an "
                "encoder, which has already turned images into features."
            )
        self.image_encoders = nn.ModuleList(_image_encoder(network, image) for image in shape.images)
        size = shape.vector + sum(
            output_size(x, *image) for x, image in zip(self.image_encoders, shape.images, strict=True)
        )
        self.body = network.build(size)
        self.state_size = self.body.state_size if isinstance(self.body, Memory) else 0
        self.feature_size = output_size(self.body, size)
        self.set_head(outputs, gain)

    def set_head(self, outputs: int | None, gain: float) -> None:
        """Put a new head on the body."""
        self.head = nn.Identity() if outputs is None else orthogonal(nn.Linear(self.feature_size, outputs), gain)
        self.output_size = outputs or self.feature_size

    def forward(self, inputs: Inputs, state: Any = None, is_init: Any = None) -> tuple[Tensor, Any]:
        features = inputs.vector
        leading = features.shape[:-1]
        if inputs.images:
            pairs = zip(self.image_encoders, inputs.images, strict=True)
            seen = [encoder(image.flatten(0, -4)).unflatten(0, leading) for encoder, image in pairs]
            features = torch.cat([features, *seen], -1)
        if not self.state_size:
            features = self.body(features if len(leading) == 1 else features.flatten(0, -2))
        elif len(leading) == 2:
            features, state = self.body(features, state, is_init)
        else:
            features, after = self.body(_agents_to_batch(features), state.flatten(0, 1), _agents_to_batch(is_init))
            features = features.unflatten(0, state.shape[:2]).transpose(1, 2)
            state = after.view(state.shape)
        with full_precision(features.device):
            outputs = self.head(features if features.dtype == torch.float32 else features.float())
        if outputs.ndim <= len(leading):
            outputs = outputs.unflatten(0, leading)
        return outputs, state


def _image_encoder(network: Network, shape: tuple[int, int, int]) -> nn.Module:
    own = network.build_image(shape)
    return CNN().build_image(shape) if own is None else own


def _agents_to_batch(values: Tensor) -> Tensor:
    return values.transpose(1, 2).flatten(0, 1)


class SeparateTowers(Tower):
    """One set of weights for each agent."""

    def __init__(self, members: list[SharedTower]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.state_size = members[0].state_size
        self.output_size = members[0].output_size
        self._running: Sequence[int] = range(len(members))

    @contextmanager
    def only(self, agents: Sequence[int]) -> Iterator[None]:
        """In this block only these agents' networks run. The others' outputs and states hold nothing of meaning."""
        before = self._running
        self._running = agents
        try:
            yield
        finally:
            self._running = before

    def forward(self, inputs: Inputs, state: Any = None, is_init: Any = None) -> tuple[Tensor, Any]:
        members = list(self.members)
        results = {}
        for agent in self._running:
            own = Inputs(inputs.vector.select(-2, agent), tuple(image.select(-4, agent) for image in inputs.images))
            memory = (state.select(-2, agent), is_init.select(-2, agent)) if self.state_size else ()
            results[agent] = members[agent](own, *memory)
        stand_in = results[self._running[0]]
        outputs, states = zip(*(results.get(agent, stand_in) for agent in range(len(members))), strict=True)
        return torch.stack(outputs, -2), torch.stack(states, -2) if self.state_size else None


def build_tower(network: Body, shape: InputShape, outputs: int | None, gain: float = 1.0, separate: int = 0) -> Tower:
    """Build `network` with a head of `outputs` numbers, or with none.

    Args:
        gain: The scale of the head's first weights. A small one starts a policy near the middle of its actions.
        separate: If not 0, that many agents get weights of their own.
    """
    network = as_network("network", network)
    if separate:
        return SeparateTowers([SharedTower(network, shape, outputs, gain) for _ in range(separate)])
    return SharedTower(network, shape, outputs, gain)
