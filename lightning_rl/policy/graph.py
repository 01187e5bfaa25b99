"""One group's policy as a function of tensors, with actions in the env's units, for exports and for TorchRL."""

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.policy.actors import EXPLORING_MEMORY, TRAINING_MEMORY, Actor
from lightning_rl.spaces import Composite, Space
from lightning_rl.tensors import Key, Tensors, nest


class EnvUnits(nn.Module):
    """Does `Space.to_env` with no visit to the host. It gives float32, or int64 if all are whole numbers."""

    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor
    whole: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        for name, values in zip(("low", "high", "centre", "half_width"), (*space.bounds, *space.scaling), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.register_buffer("whole", torch.tensor([element in space.whole for element in range(space.size)]))
        self.leaves = nn.ModuleList(map(EnvUnits, space.leaves)) if isinstance(space, Composite) else None

    def by_leaf(self, action: Tensor) -> list[Tensor]:
        """Turn `[..., size]` in policy units into `[..., *shape]` for each of the space's leaves."""
        if not isinstance(self.space, Composite) or self.leaves is None:
            return [self(action)]
        pairs = zip(self.leaves, self.space.leaves, strict=True)
        return [units(action[..., self.space.policy_places[leaf.path]]) for units, leaf in pairs]

    def forward(self, action: Tensor) -> Tensor:
        """Turn `[..., size]` in policy units into `[..., *shape]`."""
        if self.leaves is not None:
            return torch.cat([x.reshape(*action.shape[:-1], -1).float() for x in self.by_leaf(action)], -1)
        if self.space.continuous:
            action = (self.centre + self.half_width * action).maximum(self.low).minimum(self.high)
            if self.space.whole:
                action = torch.where(self.whole, action.round(), action)
            action = action if self.space.dtype.startswith("float") else action.round().long()
        else:
            action = action.long() + self.low.long()
        return action.reshape((*action.shape[:-1], *self.space.shape))


class GroupGraph(nn.Module):
    """One group's policy, from raw observations to actions in the env's units.

    All that it remembers (recurrent state, context, earlier frames) is one flat "state", which is zero at first.
    """

    def __init__(self, actor: Actor, explore: bool = False) -> None:
        super().__init__()
        self.actor = actor
        self.group = actor.group
        self.explore = explore
        group = actor.group
        self.stacked = group.observation if group.frame_stack > 1 else ()
        forgotten = TRAINING_MEMORY if explore else EXPLORING_MEMORY
        self.memory = {name: size for name, size in actor.memory.items() if name not in forgotten}
        self.sizes = [*self.memory.values(), *((group.frame_stack - 1) * part.size for part in self.stacked)]
        self.in_env_units = EnvUnits(group.action)

    def examples(self, batch_size: int) -> Tensors:
        """Return a valid first input."""
        leading = (batch_size, *self.group.agent_shape)
        inputs = {part_key(part): _lowest(part, leading) for part in self.group.observation}
        if self.group.masked:
            inputs["action_mask",] = torch.ones(*leading, self.group.action.mask_size, dtype=torch.bool)
        if self.actor.settings:
            inputs["previous_reward",] = torch.zeros(*leading, 1)
        inputs |= {(name,): torch.full((*leading, 1), float(value)) for name, value in self.actor.settings.items()}
        if self.sizes:
            inputs["is_init",] = torch.ones(*leading, 1, dtype=torch.bool)
            inputs["state",] = torch.zeros(*leading, sum(self.sizes))
        return inputs

    def forward(self, inputs: Tensors) -> Tensors:
        """Return the action, with an output for each of its arrays, and the "next_state" if there is a state."""
        action, state = self.decide(inputs)
        keys = [part_key(leaf, "action") for leaf in self.group.action.leaves]
        outputs = dict(zip(keys, self.in_env_units.by_leaf(action), strict=True))
        return outputs if state is None else outputs | {("next_state",): state}

    def decide(self, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        """Return the action in policy units, and the next state."""
        first = self.group.observation[0]
        leading = inputs[part_key(first)].shape[: 1 + len(self.group.agent_shape)]
        step = {key: value for key, value in inputs.items() if key[0] != "observation"}
        step.setdefault(("is_init",), torch.zeros(*leading, 1, dtype=torch.bool))
        forgotten = {name: size for name, size in self.actor.memory.items() if name not in self.memory}
        step |= {(name,): torch.zeros(*leading, size) for name, size in forgotten.items()}
        held = list(inputs["state",].split(self.sizes, -1)) if self.sizes else []
        step |= {(name,): held.pop(0) for name in self.memory}
        frames = []
        for part in self.group.observation:
            values = inputs[part_key(part)]
            if self.stacked:
                newest = values.reshape(*leading, part.size).float()
                older = torch.where(
                    step["is_init",], torch.cat([newest] * (self.group.frame_stack - 1), -1), held.pop(0)
                )
                stack = torch.cat([older, newest], -1)
                frames.append(stack[..., part.size :])
                values = stack.reshape(*leading, self.group.frame_stack, *part.shape).to(values.dtype)
            step[part.key("observation")] = values
        chosen = self.actor(nest(step), self.explore)
        remembered = [*(chosen[name] for name in self.memory), *frames]
        return chosen["action"], torch.cat(remembered, -1) if self.sizes else None


def _lowest(part: Space, leading: tuple[int, ...]) -> Tensor:
    values = np.zeros(part.size) if part.continuous else part.bounds[0]
    return torch.from_numpy(values.reshape(part.shape).astype(part.stored_dtype)).expand(*leading, *part.shape).clone()


def part_key(part: Space, root: str = "observation") -> Key:
    """Return the key of the input that takes a part of the observation, or of the output with a part of the action."""
    return (root, *map(str, part.path))
