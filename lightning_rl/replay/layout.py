"""The entries of one stored step, with their shapes and types."""

from collections.abc import Sequence

import numpy as np

from lightning_rl.envs.goal_infos import InfoEntry
from lightning_rl.replay.storage import Layout
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Key

BOOL, FLOAT, INT = np.dtype(bool), np.dtype("float32"), np.dtype("int64")


def observed_layout(spaces: Spaces) -> Layout:
    """Return the entries that a final observation has too. With one agent, a stack is stored as its newest frame."""
    layout: Layout = {p.key("state"): (p.shape, p.stored_dtype) for p in spaces.state}
    for group in spaces.groups:
        agents = group.agent_shape
        stack = (group.frame_stack,) if agents and group.frame_stack > 1 else ()
        for part in group.observation:
            layout[group.key("observation", part.name)] = ((*agents, *stack, *part.shape), part.stored_dtype)
        if group.masked:
            layout[group.key("action_mask")] = ((*agents, group.action.mask_size), BOOL)
        if agents:
            layout[group.key("mask")] = ((*agents, 1), BOOL)
    return layout


def replay_layout(spaces: Spaces, memories: dict[Key, tuple[int, ...]], infos: Sequence[InfoEntry] = ()) -> Layout:
    """Return all entries of a row, given the keys and shapes of the recurrent states, and what is kept of `info`."""
    layout = observed_layout(spaces) | {key: (shape, FLOAT) for key, shape in memories.items()}
    layout |= {entry.key: ((entry.size,), FLOAT) for entry in infos}
    for group in spaces.groups:
        agents = group.agent_shape
        layout[group.key("action")] = ((*agents, group.action.size), group.action.policy_dtype)
        layout[group.key("reward")] = ((*agents, 1), FLOAT)
        layout[group.key("continues")] = ((*agents, 1), BOOL)
        if memories:
            layout[group.key("is_init")] = ((*agents, 1), BOOL)
    return layout
