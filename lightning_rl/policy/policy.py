"""A trained policy as a user calls it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import full_precision
from lightning_rl.policy.acting import expand_settings
from lightning_rl.policy.actors import Actor, Actors
from lightning_rl.spaces import Group, Spaces, group_name
from lightning_rl.tensors import Tensors, nest

_ONLY_AGENT = ""


@dataclass
class _Agent:
    """What one agent carries from call to call."""

    frames: dict[str, np.ndarray] = field(default_factory=dict)
    memory: dict[str, Tensor] = field(default_factory=dict)
    reward: float = 0.0
    calls: int = 0
    action: Any = None


class Policy:
    """Raw observations in, actions in the env's own units out.

    It works on a frozen copy of the actors, and owns their memory. It also stacks frames and repeats actions as in
    training, so it is called once for each step of the plain env.
    """

    def __init__(
        self, actors: Actors, spaces: Spaces, deterministic: bool = True, device: torch.device | str = "cpu"
    ) -> None:
        self.spaces, self.deterministic, self.device = spaces, deterministic, torch.device(device)
        self.actors = copy.deepcopy(actors).to(device).eval().requires_grad_(False)
        self.reset()

    def reset(self, **settings: float | None) -> None:
        """Start an episode. A Decision Transformer takes `target_return`."""
        self._settings = expand_settings(self.actors, settings, 1, self.device)
        self._agents: dict[Any, _Agent] = {}

    def __call__(
        self, observation: Any, reward: Any = None, action_mask: Any = None, deterministic: bool | None = None
    ) -> Any:
        """Return the next action.

        With many agents, each argument is a dict over the live agents, and so is the result. An agent that was
        missing from the last call starts afresh.

        Args:
            observation: As the env returned it.
            reward: The last step's reward.
            action_mask: Flags for the legal actions. By default, a Dict observation's "action_mask".
            deterministic: Overrides the policy's own setting for this call.
        """
        explore = not (self.deterministic if deterministic is None else deterministic)
        if not self.spaces.multi_agent:
            named = ({_ONLY_AGENT: value} for value in (observation, reward, action_mask))
            return self._act(*named, explore=explore)[_ONLY_AGENT]
        if not all(isinstance(value, Mapping) for value in (observation, reward or {}, action_mask or {})):
            raise UsageError(f"This policy takes dicts over the live agents, of {', '.join(self.spaces.agents)}.")
        return self._act(observation, reward or {}, action_mask or {}, explore=explore)

    def _act(self, observations: Mapping, rewards: Mapping, masks: Mapping, *, explore: bool) -> dict[Any, Any]:
        self._agents = {name: self._agents.get(name) or _Agent() for name in observations}
        deciding: dict[Actor, dict[Any, Tensors]] = {}
        for name, agent in self._agents.items():
            agent.reward += float(rewards.get(name) or 0.0)
            if agent.calls % self.spaces.action_repeat == 0:
                actor = self._actor_of(name)
                deciding.setdefault(actor, {})[name] = self._inputs(actor, name, observations[name], masks.get(name))
        for actor, inputs in deciding.items():
            self._decide(actor, inputs, explore)
        for agent in self._agents.values():
            agent.calls += 1
        return {name: copy.copy(agent.action) for name, agent in self._agents.items()}

    def _actor_of(self, name: Any) -> Actor:
        for actor in self.actors:
            if not actor.group.agents or str(name) in actor.group.agents:
                return actor
        alike = [actor for actor in self.actors if group_name(name) in map(group_name, actor.group.agents)]
        if len(alike) != 1 or not alike[0].interchangeable:
            raise UsageError(
                f"The policy was trained for {', '.join(self.spaces.agents)}, not {name!r}. A new agent needs a name "
                "like those of one group, and a model with shared parameters and no agent ids."
            )
        return alike[0]

    def _inputs(self, actor: Actor, name: Any, observation: Any, mask: Any) -> Tensors:
        group, agent = actor.group, self._agents[name]
        source = f"agent {name!r}" if group.agents else "the policy's caller"
        _push_frames(group, agent.frames, observation, source)
        arrays = {part.key("observation"): agent.frames[part.name] for part in group.observation}
        arrays["is_init",] = np.array([agent.calls == 0])
        arrays["previous_reward",] = np.array([agent.reward * (agent.calls > 0)], np.float32)
        if not group.action.continuous:
            if mask is None and isinstance(observation, Mapping):
                mask = observation.get("action_mask")
            arrays["action_mask",] = group.read_mask(mask, source)
        inputs = {key: torch.as_tensor(value, device=self.device) for key, value in arrays.items()}
        for key, size in actor.memory.items():
            inputs[key,] = agent.memory.get(key, torch.zeros(size, device=self.device))
        return inputs | {(key,): self._settings[group.key(key)].flatten()[:1] for key in actor.settings}

    def _decide(self, actor: Actor, inputs: dict[Any, Tensors], explore: bool) -> None:
        group, rows = actor.group, list(inputs.values())
        slots = list(range(len(rows)))
        if group.agents and not actor.interchangeable:
            # Each agent has its own place on the agent axis. Agents do not see each other, so any row fills a gap.
            slots = [group.agents.index(str(name)) for name in inputs]
            rows = [rows[slots.index(slot)] if slot in slots else rows[0] for slot in range(len(group.agents))]
        step = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        with torch.no_grad(), full_precision(self.device):
            outputs = actor(nest({key: value[None] for key, value in step.items()} if group.agents else step), explore)
        outputs = {key: value[0] if group.agents else value for key, value in outputs.items()}
        actions = group.action.to_env(outputs.pop("action").cpu().numpy())
        for name, slot in zip(inputs, slots, strict=True):
            agent = self._agents[name]
            agent.action = int(actions[slot]) if group.action.kind == "discrete" else actions[slot]
            agent.memory = {key: value[slot] for key, value in outputs.items()}
            agent.reward = 0.0


def _push_frames(group: Group, frames: dict[str, np.ndarray], observation: Any, source: str) -> None:
    depth = group.frame_stack
    for part in group.observation:
        # An env under Gymnasium's FrameStackObservation hands over the whole stack.
        stacked = depth > 1 and not part.path and np.shape(observation) == (depth, *part.shape)
        values = part.read(observation, source, (depth,) if stacked else ()).astype(part.stored_dtype)
        if not np.isfinite(values).all():
            raise UsageError(f"The observation of {source} holds NaN or infinity.")
        if depth > 1 and not stacked:
            older = frames[part.name][1:] if part.name in frames else np.stack([values] * (depth - 1))
            values = np.concatenate([older, values[None]])
        frames[part.name] = values
