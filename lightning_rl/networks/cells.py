"""One step of a GRU or an LSTM, given its two matrix products. Each hidden unit is worked out apart from the others.

A cell takes the last part of the state, and returns all parts of the new one. The first part is the output.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Cell = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]


def gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    """Return the new state."""
    input_reset, input_keep, input_new = from_input.chunk(3, -1)
    state_reset, state_keep, state_new = from_state.chunk(3, -1)
    new = torch.tanh(input_new + torch.sigmoid(input_reset + state_reset) * state_new)
    return (new + torch.sigmoid(input_keep + state_keep) * (state - new),)


def lstm_cell(from_input: Tensor, from_state: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    """Return the output and the new cell state."""
    write, keep, new, read = (from_input + from_state).chunk(4, -1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell


# By the number of parts in the state.
CELLS: dict[int, Cell] = {1: gru_cell, 2: lstm_cell}
