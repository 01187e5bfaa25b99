"""Running networks over a replay's batch, with or without memory."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.networks.encoder import Inputs
from lightning_rl.networks.tower import Tower
from lightning_rl.spaces import Group


class BatchReader:
    """Gives a network's outputs at a batch's steps or at their next observations, encoding each part once.

    A network with memory starts from the stored state, runs through the burn-in without gradients, and then through
    the rest of the window. So a loss is written once for both kinds.

    Args:
        encode: From the batch, its "next" or its "window" to each group's inputs.
    """

    def __init__(
        self, batch: TensorDict, groups: Sequence[Group], encode: Callable[[TensorDict], list[Inputs]], burn_in: int
    ) -> None:
        self.batch, self.groups, self.encode, self.burn_in = batch, groups, encode, burn_in
        self._learning = torch.is_grad_enabled()
        self._inputs: dict[str, list[Inputs]] = {}
        self._sequences: dict[Tower, Tensor] = {}

    def inputs(self, index: int, part: str = "") -> Inputs:
        """Return a group's inputs at the batch's steps, or those of its part "next" or "window"."""
        if part not in self._inputs:
            # A window may first be read for a target, and an encoder must still learn from it afterwards.
            with torch.enable_grad() if self._learning and part != "next" else nullcontext():
                self._inputs[part] = self.encode(self.batch[part] if part else self.batch)
        return self._inputs[part][index]

    def outputs(self, tower: Tower, index: int, state_key: str, part: str = "") -> Tensor:
        """Return what `tower` gives for a group at the batch's steps, or with `part="next"` after them."""
        if not tower.state_size:
            return tower(self.inputs(index, part))[0]
        sequence = self._sequences.get(tower)
        if sequence is None:
            sequence = self._unroll(tower, index, state_key)
            if torch.is_grad_enabled():
                self._sequences[tower] = sequence
        ahead = self.batch["steps_ahead"]
        if not part:
            return sequence[:, : ahead.shape[1]]
        times = ahead + torch.arange(ahead.shape[1], device=ahead.device)
        return sequence.take_along_dim(times.view(*times.shape, *[1] * (sequence.ndim - 2)), 1)

    def _unroll(self, tower: Tower, index: int, state_key: str) -> Tensor:
        window, inputs = self.groups[index].of(self.batch["window"]), self.inputs(index, "window")
        state, is_init = window[state_key], window["is_init"]
        early, late = (slice(None), slice(self.burn_in)), (slice(None), slice(self.burn_in, None))
        if self.burn_in:
            with torch.no_grad():
                _, state = tower(inputs.at(*early), state, is_init[early])
        return tower(inputs.at(*late), state, is_init[late])[0]
