"""Asking a model for values and log-probabilities at raw observations.

The arguments are what the env gives and takes: one observation, or many along a leading axis. A model with memory or
frame stacks reads those as the steps of one episode, from its start.

With many agents, the observations, actions and masks are dicts over all the agents, and so is the answer. `state` is
the env's `state()`, which a central critic needs. A critic also needs the privileged parts of an observation.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.errors import NotBuiltError, UsageError
from lightning_rl.policy import Actors, NetworkActor
from lightning_rl.policy.history import HistoryActor
from lightning_rl.policy.policy import batch_size, read_frames, read_masks
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Arrays, to_tensordict

SOURCE = "the caller"


class Answering(Protocol):
    """What a question needs of an algorithm."""

    actors: Actors
    spaces: Spaces

    @property
    def built(self) -> bool: ...

    @property
    def device(self) -> torch.device: ...

    def without_training(self) -> AbstractContextManager[None]: ...


def ask(
    model: Answering,
    question: Callable[[TensorDict], list[Tensor]],
    observations: Any,
    actions: Any,
    masks: Any,
    state: Any = None,
    for_critics: bool = False,
) -> Any:
    """Put the arguments into an episode of `[1, time]`, and return `question`'s number for each step and agent."""
    if not model.built:
        raise NotBuiltError
    spaces = model.spaces
    given = (observations, actions, masks)
    if not spaces.multi_agent:
        observations, actions, masks = ({"": value} for value in given)
    elif not all(x is None or (isinstance(x, Mapping) and x.keys() >= set(spaces.agents)) for x in given):
        raise UsageError(f"This model takes dicts with an entry for each of {', '.join(spaces.agents)}.")
    size = batch_size(spaces.groups[0], observations[(*spaces.agents, "")[0]])
    arrays: Arrays = {}
    for group in spaces.groups:
        names = group.agents or ("",)
        each = [_read(group, observations[x], (actions or {}).get(x), (masks or {}).get(x), size) for x in names]
        for key in each[0]:
            arrays[group.key(*key)] = np.stack([own[key] for own in each], 1) if group.agents else each[0][key]
    if for_critics:
        arrays |= _read_scene(spaces, observations, state, size)
    tensors = {key: torch.as_tensor(values[None], device=model.device) for key, values in arrays.items()}
    with model.without_training():
        answers = question(to_tensordict(tensors, (1, size or 1)))
    by_agent = {}
    for group, answer in zip(spaces.groups, answers, strict=True):
        for name, values in zip(group.agents or ("",), answer.reshape(size or 1, -1).T.cpu().numpy(), strict=True):
            by_agent[name] = float(values[0]) if size is None else values
    return by_agent if spaces.multi_agent else by_agent[""]


def _read_scene(spaces: Spaces, observations: Mapping[str, object], state: object, size: int | None) -> Arrays:
    """Return the entries under "state": the env's own, and the privileged parts of each agent's observation."""
    if spaces.state and state is None:
        return {}
    leading = () if size is None else (size,)
    given = {part.key("state"): part.read(state, SOURCE, leading) for part in spaces.state}
    for group in spaces.groups:
        for part in group.privileged:
            each = [part.read(observations[agent], SOURCE, leading) for agent in group.agents or ("",)]
            given[group.key("observation", part.name)] = np.stack(each, len(leading))
    return {x.key("state"): given[key].reshape(-1, *x.shape).astype(x.stored_dtype) for key, x in spaces.scene.items()}


def _read(group: Group, observation: object, action: object, mask: object, size: int | None) -> Arrays:
    steps = size or 1
    space = group.action
    frames = read_frames(group, observation, size, SOURCE, {}, np.ones(steps, bool))
    arrays = {}
    earlier = np.maximum(np.arange(steps)[:, None] + np.arange(1 - group.frame_stack, 1), 0)
    for part in group.observation:
        values = frames[part.name]
        single_frames = np.prod(np.shape(part.pick(observation))) < values.size
        arrays[part.key("observation")] = values[earlier, -1] if single_frames else values
    arrays |= {("is_init",): np.arange(steps)[:, None] == 0, ("mask",): np.ones((steps, 1), bool)}
    if not space.continuous:
        arrays["action_mask",] = read_masks(group, observation, mask, size, SOURCE)
    if action is not None:
        values = np.asarray(space.pick(action))
        low, high = space.bounds
        if values.size != steps * space.size:
            raise UsageError(f"Give one action of {space} for each of the {steps} observations, not {values.shape}.")
        flat = values.reshape(steps, space.size)
        chosen = np.concatenate([np.full(leaf.size, not leaf.continuous) for leaf in space.leaves])
        if (chosen & ((flat < low) | (flat > high) | (flat % 1 != 0))).any():
            raise UsageError(f"Some of the actions are not in {space}.")
        arrays["action",] = space.from_env(values.reshape(steps, *space.shape))
    return arrays


def log_probs(model: Answering, episode: TensorDict) -> list[Tensor]:
    """Return each group's log-probabilities of an episode's actions. A density is per unit of the env's actions."""
    answers = []
    for actor in model.actors:
        if not isinstance(actor, NetworkActor) or isinstance(actor, HistoryActor):
            raise UsageError(f"{type(model).__name__} acts on a context of steps, and gives no log-probabilities.")
        space = actor.group.action
        data = actor.group.of(episode)
        if "action" not in data:
            raise UsageError("log_prob_of needs the actions.")
        outputs = actor.episode_outputs(actor.encoder(data["observation"]), data["is_init"])
        stretch = 0.0 if space.reals is None else float(np.log(space.reals.scaling[1]).sum())
        answers.append(actor.distribution_of(outputs, data).log_prob(data["action"]) - stretch)
    return answers
