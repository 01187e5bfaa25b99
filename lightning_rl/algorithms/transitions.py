"""A replay batch as a loss sees it: one group of agents at a time, with or without memory."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.functional.losses import masked_mean, td_error
from lightning_rl.networks.encoder import Inputs, action_codes
from lightning_rl.networks.tower import Tower
from lightning_rl.spaces import Group

if TYPE_CHECKING:
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm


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


View = Literal["actor", "critic", "history"]


class SharedBatch:
    """What the groups of a batch share: the encoded observations, so that each is encoded once.

    Attributes:
        errors: Each group's values, targets and mask, for the batch's new priorities.
    """

    def __init__(self, model: "OffPolicyAlgorithm", batch: TensorDict) -> None:
        self.model, self.batch = model, batch
        self.errors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._readers = {False: self._make_readers(target=False)}
        self._readers[True] = self._make_readers(target=True) if "encoders" in model.targets else self._readers[False]

    def _make_readers(self, target: bool) -> dict[View, BatchReader]:
        model, encoded = self.model, dict[int, list[Inputs]]()

        def own(data: TensorDict) -> list[Inputs]:
            if id(data) not in encoded:
                encoded[id(data)] = model.encode_as_target(data) if target else model.actors.encode(data)
            return encoded[id(data)]

        def seen(data: TensorDict) -> list[Inputs]:
            return model.critic_observations(data, own(data))

        views: dict[View, Callable[[TensorDict], list[Inputs]]] = {
            "actor": own,
            "critic": seen,
            "history": lambda data: model.critic_history(data, seen(data)),
        }
        if "encoders" in model.targets and model.q_critics:  # Only the critics' loss trains a shared encoder.
            views["actor"] = lambda data: [inputs.detach() for inputs in own(data)]
        return {view: model.reader(self.batch, encode) for view, encode in views.items()}

    def reader(self, view: View, target: bool) -> BatchReader:
        """Return the reader of what an actor sees, a critic sees, or a critic's memory takes in."""
        return self._readers[target][view]

    @cached_property
    def actions(self) -> list[Tensor]:
        """Every group's actions in the replay, as critics take them."""
        return [action_codes(group.of(self.batch)["action"], group.action) for group in self.model.spaces.groups]

    @cached_property
    def rewards(self) -> list[Tensor]:
        """The rewards that each group learns from."""
        return [self.model.in_critic_units(reward) for reward in self.model.rewards(self.batch["next"])]


class Transitions:
    """One group's part of a replay batch. Tensors are `[batch, (time), (agents), size]`.

    Attributes:
        data: The group's entries of the batch, or in `next` those under its "next".
    """

    def __init__(self, shared: SharedBatch, index: int, part: str = "") -> None:
        self.shared, self.model, self.index, self.part = shared, shared.model, index, part
        self.group = shared.model.spaces.groups[index]
        self._everyone = shared.batch[part] if part else shared.batch
        self.data: TensorDict = self.group.of(self._everyone)

    @cached_property
    def next(self) -> "Transitions":
        """The observations that the steps led to, for networks to run on."""
        return Transitions(self.shared, self.index, "next")

    @property
    def action(self) -> Tensor:
        """The actions that were taken, as a critic takes them: in [-1, 1], or as one-hot codes."""
        return self.shared.actions[self.index]

    @property
    def reward(self) -> Tensor:
        """The discounted reward up to `next`."""
        return self.shared.rewards[self.index]

    @property
    def discount(self) -> Tensor:
        """The factor on the value at `next`: `gamma ** n_steps`, or 0 after a termination."""
        return self.next.data["discount"]

    @cached_property
    def mask(self) -> Tensor | None:
        """False where a step is padding or an agent is absent. It is None where neither can happen."""
        return self.data.get("mask", None)

    def outputs(self, tower: Tower, target: bool = False) -> Tensor:
        """Return what an actor's tower gives at these observations, or with `target` what its target network does."""
        tower = self.model.target_of(tower) if target else tower
        return self.shared.reader("actor", target).outputs(tower, self.index, "actor_state", self.part)

    def recalled(self, memory: Tower, state_key: str, target: bool = False) -> Tensor:
        """Return what a critic's memory gives at these observations."""
        return self.shared.reader("history", target).outputs(memory, self.index, state_key, self.part)

    def critic_inputs(self, target: bool = False) -> Inputs:
        """Return what the group's critics see."""
        return self.shared.reader("critic", target).inputs(self.index, self.part)

    def critic_action(self, own: Tensor) -> Tensor:
        """Return the action input of the group's critics, if its agents act as in `own`.

        The other agents act as in the replay, and at `next` as their target networks would.
        """
        everyone = self.shared.actions
        if self.part:
            everyone = [
                own if index == self.index else actor.target_action(Transitions(self.shared, index, self.part))
                for index, actor in enumerate(self.model.actors)
            ]
        return self.model.critic_action(self.index, own, everyone, self._everyone)

    def mean(self, values: Tensor) -> Tensor:
        """Average over the real steps."""
        return masked_mean(values, self.mask)

    def td_loss(self, values: Tensor, target: Tensor) -> Tensor:
        """Return the critics' summed squared error, weighted for priorities, and record it as "loss/critic".

        Args:
            values: `[critics, ...]`. The first critic's error sets the batch's new priorities.
        """
        return self.critic_loss(td_error(values, target), values.detach()[0], target)

    def critic_loss(self, losses: Tensor, value: Tensor, target: Tensor) -> Tensor:
        """Do as `td_loss` does, for any loss at each step. `value - target` sets the batch's new priorities."""
        loss = self.model.weighted_mean(losses, self.mask, self.shared.batch)
        self.shared.errors.append((value, target, self.mask))
        self.model.record({"loss/critic": loss, "train/q": self.model.in_rewards(self.mean(value))}, self.group)
        return loss
