"""The recurrent core: the only code that knows how a hidden state is laid out."""

from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_rl.errors import UsageError, check_count, check_number
from lightning_rl.memory import require_weights
from lightning_rl.networks.base import Memory, Network, output_size
from lightning_rl.networks.cells import CELLS
from lightning_rl.networks.given import as_network
from lightning_rl.networks.modes import TRACING, full_precision


class RecurrentCore(Memory):
    """Feed-forward layers, then GRU or LSTM layers whose state is zeroed wherever an episode starts.

    TorchRL's recurrent modules take about twice as long over sequences with resets.
    """

    def __init__(self, before: nn.Module, rnn: nn.GRU | nn.LSTM, dropout: float) -> None:
        super().__init__()
        self.before = before
        self.rnn = rnn
        self.dropout = nn.Dropout(dropout)
        self.parts = 2 if isinstance(rnn, nn.LSTM) else 1
        self.state_size = self.parts * rnn.num_layers * rnn.hidden_size

    def forward(self, inputs: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.before(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        with full_precision(inputs.device):
            hidden = state.unflatten(1, (self.parts, self.rnn.num_layers, -1)).permute(1, 2, 0, 3)
            run = self._without_branches if TRACING.get() or torch.compiler.is_compiling() else self._between_resets
            outputs, hidden = run(inputs.float(), hidden, is_init)
        return self.dropout(outputs), hidden.permute(2, 0, 1, 3).flatten(1)

    def _between_resets(self, inputs: Tensor, hidden: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Call torch's kernel once for each stretch of time in which no episode starts.

        On a device each step is a stretch, since the host would have to wait to learn where episodes start.
        """
        steps = inputs.shape[1]
        starts = list(range(1, steps))
        if starts and is_init.is_cpu:
            starts = (is_init[:, 1:, 0].any(0).nonzero()[:, 0] + 1).tolist()
        outputs = []
        for start, end in pairwise([0, *starts, steps]):
            hidden = hidden.masked_fill(is_init[:, start], 0.0).contiguous()
            output, after = self.rnn(inputs[:, start:end], hidden.unbind() if self.parts == 2 else hidden[0])
            hidden = torch.stack(after) if self.parts == 2 else after.unsqueeze(0)
            outputs.append(output)
        return torch.cat(outputs, 1) if starts else outputs[0], hidden

    def _without_branches(self, inputs: Tensor, hidden: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Do the same with no branch on values, as a compiled or exported graph requires."""
        inputs = inputs.transpose(0, 1)
        is_init = is_init.transpose(0, 1)
        size = self.rnn.hidden_size
        final = []
        for layer in range(self.rnn.num_layers):
            input_weight, weight, input_bias, bias = (
                getattr(self.rnn, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            if layer > 0:
                inputs = F.dropout(inputs, self.rnn.dropout, self.training)
            from_input = F.linear(inputs, input_weight, input_bias)
            if len(inputs) == 1:
                parts = hidden[:, layer].masked_fill(is_init[0], 0.0).unbind()
                after = CELLS[self.parts](from_input[0], F.linear(parts[0], weight, bias), parts[-1])
                states = torch.cat(after, 1)[None]
            else:
                from lightning_rl.networks.scan import scan  # Defining its operators would slow a policy's start.

                states = scan(from_input, torch.cat(hidden[:, layer].unbind(), 1), weight, bias, is_init)
            inputs = states[..., :size]
            final.append(torch.stack(states[-1].split(size, 1)))
        return inputs.transpose(0, 1), torch.stack(final, 1)


class Recurrent(Network):
    """Recurrent layers. Choosing them as an actor or a critic is all it takes to give that network memory.

    Each env and each agent has its own state, which is zeroed when its episode starts, even in the middle of a training
    sequence. The layers always run in float32.

    Args:
        hidden_size: The width of each layer.
        num_layers: How many are stacked.
        dropout: The share of each layer's outputs that is dropped in training.
        before: A feed-forward network, such as `MLP([64])` or `CNN()`, between the inputs and the memory.
    """

    rnn: ClassVar[type[nn.GRU] | type[nn.LSTM]]

    def __init__(
        self,
        hidden_size: int = 64,
        num_layers: int = 1,
        dropout: float = 0.0,
        before: Network | nn.Module | None = None,
    ) -> None:
        self.hidden_size = check_count("hidden_size", hidden_size)
        self.num_layers = check_count("num_layers", num_layers)
        self.dropout = check_number("dropout", dropout, 0, 0.99)
        if not isinstance(before, Network | nn.Module | None) or isinstance(before, Recurrent | Memory):
            raise UsageError(f"before must be a feed-forward network such as MLP([64]), not {before!r}.")
        self.before = None if before is None else as_network("before", before)

    def build(self, input_size: int) -> nn.Module:
        before = self.before.build(input_size) if self.before else nn.Identity()
        between_layers = self.dropout if self.num_layers > 1 else 0.0
        size = output_size(before, input_size)
        weights = 4 * self.hidden_size * (size + (2 * self.num_layers - 1) * self.hidden_size)
        require_weights(weights, self.num_layers, f"hidden_size={self.hidden_size:,}, num_layers={self.num_layers:,}")
        rnn = self.rnn(size, self.hidden_size, self.num_layers, batch_first=True, dropout=between_layers)
        for name, parameter in rnn.named_parameters():
            for gate in parameter.detach().split(self.hidden_size):
                if name.startswith("weight"):
                    nn.init.orthogonal_(gate)
                else:
                    nn.init.zeros_(gate)
        return RecurrentCore(before, rnn, self.dropout)

    def build_image(self, shape: tuple[int, int, int]) -> nn.Module | None:
        return self.before.build_image(shape) if self.before else None


class GRU(Recurrent):
    """Gated recurrent units."""

    rnn = nn.GRU


class LSTM(Recurrent):
    """Long short-term memory."""

    rnn = nn.LSTM
