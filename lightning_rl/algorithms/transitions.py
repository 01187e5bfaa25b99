"""A replay batch as a loss sees it: one group of agents at a time, with or without memory."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.functional.losses import masked_mean, td_error
from lightning_rl.networks.encoder import Inputs, action_codes
from lightning_rl.networks.tower import Tower
from lightning_rl.policy import Actors
from lightning_rl.spaces import Group, Spaces

M = TypeVar("M", bound=nn.Module)
# What an actor sees, what a critic sees, what a critic's memory takes in, and what all three are made from.
View = Literal["actor", "critic", "history", "encoded"]
# A batch's own steps, the observations that they led to, or with memory every step from the burn-in on.
Part = Literal["", "next", "window"]


class ReplayModel(Protocol):
    """What reading a batch needs of an algorithm. `OffPolicyAlgorithm` documents the members."""

    actors: Actors
    spaces: Spaces
    burn_in: int
    targets: Any
    q_critics: Any
    value_head: Any

    def target_of(self, network: M) -> M: ...

    def encode_as_target(self, data: TensorDict) -> list[Inputs]: ...

    def critic_observations(self, data: TensorDict, observed: list[Inputs]) -> list[Inputs]: ...

    def critic_history(self, data: TensorDict, seen: list[Inputs]) -> list[Inputs]: ...

    def critic_action(self, index: int, own: Tensor, everyone: list[Tensor], data: TensorDict) -> Tensor: ...

    def rewards(self, outcome: TensorDict) -> list[Tensor]: ...

    def in_critic_units(self, reward: Tensor, discount: Tensor, present: Tensor | None) -> Tensor: ...

    def in_rewards(self, value: Tensor) -> Tensor: ...

    def weighted_mean(self, losses: Tensor, mask: Tensor | None, batch: TensorDict) -> Tensor: ...

    def record(self, values: Mapping[str, Tensor | float], group: Group | None = None) -> None: ...


class BatchReader:
    """Runs networks on a batch for all its groups, and encodes each part of it only once.

    A network with memory starts from the stored state, runs through the burn-in without gradients, and then through
    the rest of the window. So a loss is written once for both kinds.

    Attributes:
        errors: Each group's values, targets and mask, for the batch's new priorities.
    """

    def __init__(self, model: ReplayModel, batch: TensorDict) -> None:
        self.model = model
        self.batch = batch
        self.errors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._learning = torch.is_grad_enabled()
        self._has_encoder = "encoders" in model.targets
        self._inputs: dict[tuple[View, Part, bool], list[Inputs]] = {}
        self._sequences: dict[tuple[Tower, bool], Tensor] = {}

    @cached_property
    def actions(self) -> list[Tensor]:
        """Every group's actions in the replay, as critics take them."""
        return [action_codes(group.of(self.batch)["action"], group.action) for group in self.model.spaces.groups]

    @cached_property
    def rewards(self) -> list[Tensor]:
        """The rewards that each group learns from."""
        outcome = self.batch["next"]
        return [
            self.model.in_critic_units(reward, group.of(outcome)["discount"], group.of(self.batch).get("mask", None))
            for group, reward in zip(self.model.spaces.groups, self.model.rewards(outcome), strict=True)
        ]

    def inputs(self, view: View, part: Part, target: bool) -> list[Inputs]:
        """Return each group's inputs. With `target` they come through the target network of a shared encoder."""
        key = (view, part, target and self._has_encoder)
        if key not in self._inputs:
            # A part may first be read for a target, and an encoder must still learn from it afterwards.
            if self._learning and part != "next" and not torch.is_grad_enabled():
                with torch.enable_grad():
                    self._inputs[key] = self._read(*key)
            else:
                self._inputs[key] = self._read(*key)
        return self._inputs[key]

    def _read(self, view: View, part: Part, target: bool) -> list[Inputs]:
        model = self.model
        data = self.batch[part] if part else self.batch
        if view == "encoded":
            return model.encode_as_target(data) if target else model.actors.encode(data)
        encoded = self.inputs("encoded", part, target)
        if view == "actor":
            only_critics_train_it = self._has_encoder and model.q_critics
            return [inputs.detach() for inputs in encoded] if only_critics_train_it else encoded
        seen = model.critic_observations(data, encoded)
        return seen if view == "critic" else model.critic_history(data, seen)

    def recall(self, tower: Tower, state_key: str, index: int, view: View, part: Part, target: bool) -> Tensor:
        """Return what a tower with memory gives for a group at the batch's steps, or with `part="next"` after them."""
        sequence = self._sequences.get((tower, target))
        if sequence is None:
            sequence = self._unroll(tower, state_key, index, self.inputs(view, "window", target)[index])
            if torch.is_grad_enabled():
                self._sequences[tower, target] = sequence
        ahead = self.batch["steps_ahead"]
        if not part:
            return sequence[:, : ahead.shape[1]]
        times = ahead + torch.arange(ahead.shape[1], device=ahead.device)
        return sequence.take_along_dim(times.view(*times.shape, *[1] * (sequence.ndim - 2)), 1)

    def _unroll(self, tower: Tower, state_key: str, index: int, inputs: Inputs) -> Tensor:
        window = self.model.spaces.groups[index].of(self.batch["window"])
        state = window[state_key]
        is_init = window["is_init"]
        burn_in = self.model.burn_in
        early = (slice(None), slice(burn_in))
        late = (slice(None), slice(burn_in, None))
        if burn_in:
            with torch.no_grad():
                _, state = tower(inputs.at(*early), state, is_init[early])
        return tower(inputs.at(*late), state, is_init[late])[0]


class Transitions:
    """One group's part of a replay batch. Tensors are `[batch, (time), (agents), size]`.

    Attributes:
        data: The group's entries of the batch, or in `next` those under its "next".
    """

    def __init__(self, reader: BatchReader, index: int, part: Part = "") -> None:
        self.reader = reader
        self.model = reader.model
        self.index = index
        self.part = part
        self.group = reader.model.spaces.groups[index]
        self._everyone = reader.batch[part] if part else reader.batch
        self.data: TensorDict = self.group.of(self._everyone)

    @cached_property
    def next(self) -> "Transitions":
        """The observations that the steps led to, for networks to run on."""
        return Transitions(self.reader, self.index, "next")

    @property
    def action(self) -> Tensor:
        """The actions that were taken, as a critic takes them: in [-1, 1], or as one-hot codes."""
        return self.reader.actions[self.index]

    @property
    def reward(self) -> Tensor:
        """The discounted reward up to `next`, in the units that the critics learn in."""
        return self.reader.rewards[self.index]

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
        if target:
            tower = self.model.target_of(tower)
        if tower.state_size:
            return self.reader.recall(tower, "actor_state", self.index, "actor", self.part, target)
        return tower(self.reader.inputs("actor", self.part, target)[self.index])[0]

    def recalled(self, memory: Tower, state_key: str, target: bool = False) -> Tensor:
        """Return what a critic's memory gives at these observations."""
        return self.reader.recall(memory, state_key, self.index, "history", self.part, target)

    def critic_inputs(self, target: bool = False) -> Inputs:
        """Return what the group's critics see."""
        return self.reader.inputs("critic", self.part, target)[self.index]

    def critic_action(self, own: Tensor) -> Tensor:
        """Return the action input of the group's critics, if its agents act as in `own`.

        The other agents act as in the replay, and at `next` as their target networks would.
        """
        everyone = self.reader.actions
        if self.part and len(everyone) == 1:
            everyone = [own]
        elif self.part:
            everyone = [
                own if index == self.index else actor.target_action(Transitions(self.reader, index, self.part))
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
        loss = self.model.weighted_mean(losses, self.mask, self.reader.batch)
        self.reader.errors.append((value, target, self.mask))
        self.model.record({"loss/critic": loss, "train/q": self.model.in_rewards(self.mean(value))}, self.group)
        return loss
