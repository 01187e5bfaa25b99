"""What a user subclasses to bring a network of their own."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lightning_rl.arguments import Configurable
from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import evaluating


class Network(Configurable, ABC):
    """A recipe for the body of an actor or a critic. It holds no weights, so one can serve several.

    The library prepares the inputs, measures the output and adds the head. The constructor's arguments are saved in
    checkpoints, so keep them to numbers, strings, lists and other networks.
    """

    part_of_model = True

    @abstractmethod
    def build(self, input_size: int) -> nn.Module:
        """Return a new module from `[batch, input_size]` to `[batch, features]`, or a `Memory`."""

    def build_image(self, shape: tuple[int, int, int]) -> nn.Module | None:
        """Return a new module from `[batch, channels, height, width]` to `[batch, features]`.

        It is called once for each image in the observation, and the features join the input of `build`. With None
        the default `CNN` serves.
        """
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"


class Memory(nn.Module, ABC):
    """A body with a state: one flat vector per sequence, which is zero when an episode starts."""

    state_size: int

    @abstractmethod
    def forward(self, inputs: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs `[batch, time, features]` and the state after the last step.

        Args:
            inputs: `[batch, time, input_size]`.
            state: `[batch, state_size]`, from before the first step.
            is_init: `[batch, time, 1]`, true where the state must be zeroed before the step.
        """


def output_size(module: nn.Module, *input_shape: int) -> int:
    """Measure how many features a module gives, by running it on zeros."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"A Network's build() must return a torch.nn.Module, not {module!r}.")
    device = next((weights.device for weights in module.parameters()), None)
    inputs = torch.zeros(2, *input_shape, device=device)
    try:
        with evaluating(module.modules()):
            if isinstance(module, Memory):
                state = inputs.new_zeros(2, module.state_size)
                is_init = inputs.new_ones(2, 1, 1, dtype=torch.bool)
                outputs = module(inputs.unsqueeze(1), state, is_init)[0][:, 0]
            else:
                outputs = module(inputs)
    except RuntimeError as error:
        raise UsageError(
            f"{type(module).__name__} cannot take the inputs that it gets here, of shape [batch, "
            f"{', '.join(map(str, input_shape))}]: {str(error).splitlines()[0]}. Size its first layer for them, or use "
            "a lazy one such as nn.LazyLinear. An action-value critic gets the observation and the action side by side."
        ) from error
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        raise UsageError(
            f"{type(module).__name__} must return one tensor of [batch, features]. "
            "End it with nn.Flatten(), or subclass Memory if it has a state."
        )
    return outputs.shape[1]
