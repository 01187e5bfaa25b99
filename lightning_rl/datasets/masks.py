"""Masks of the legal actions. A log holds them as the part `MASK` of its observations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.actions import LoggedActions
from lightning_rl.datasets.arrays import as_vectors, has_rows_of
from lightning_rl.datasets.columns import given_names, listed
from lightning_rl.datasets.container import MASK, Parts, Trajectories, Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import blocks, by_blocks, row_hashes
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Group
from lightning_rl.spaces.composite import is_legal

_IGNORE = "ignore the masks with columns: {action_mask: []}"


def with_found_masks(source: Mapping[str, Any], options: ReadOptions) -> Mapping[str, Any]:
    """Return named arrays with a key for masks that no name shows: those in the infos, or a "mask" of several flags."""
    if (options.columns or {}).get("action_mask") == []:
        return source
    for name in ("mask", "masks"):
        value: Any = source.get(name)
        is_flags = has_rows_of(value, "biu") and len(value.shape) == 2 and value.shape[1] > 1
        if is_flags and name not in given_names(options.columns):
            return {"action_mask": value, **source}
    for name in ("info", "infos"):
        infos = source.get(name)
        if isinstance(infos, list) and infos and all(isinstance(x, Mapping) and "action_mask" in x for x in infos):
            infos = {"action_mask": [info["action_mask"] for info in infos]}
        if isinstance(infos, Mapping) and "action_mask" in infos:
            return {**source, f"{name}.action_mask": infos["action_mask"]}
    return source


def as_masks(source: Mapping[str, object], names: Sequence[str]) -> Parts:
    """Return the named masks as a part of the observation, or no part if there are no names."""
    if not names:
        return {}
    try:
        masks = as_vectors(source, names)
    except Unreadable as error:
        raise Unreadable(f"{error}. If those are no masks of legal actions, {_IGNORE}") from None
    if masks.ndim < 2 or any(((block != 0) & (block != 1)).any() for _, block in blocks(masks)):
        raise Unreadable(f"{listed(names)} must have a 0 or 1 for each action at each step. Correct it, or {_IGNORE}")
    return {MASK: by_blocks(lambda block: block.reshape(len(block), masks[:1].size) != 0, masks)}


def without_masks(data: Trajectories) -> Trajectories:
    """Return the log with no masks, wherever it had them."""
    return replace(data, observations=_unmasked(data.observations), jump_observations=_unmasked(data.jump_observations))


def _unmasked(parts: Parts) -> Parts:
    return {path: part for path, part in parts.items() if path != MASK}


def with_masks_delayed(data: Trajectories) -> Trajectories:
    """Move masks that were logged after each step to the next. At an episode's start every action counts as legal."""
    if data.masks is None:
        return data
    masks = np.roll(data.masks, 1, axis=0)
    masks[data.starts] = True
    following = data.jump_observations | {MASK: data.masks[data.jump_rows]} if data.jump_observations else {}
    return replace(data, observations=data.observations | {MASK: masks}, jump_observations=following)


def with_next_masks(data: Trajectories) -> Trajectories:
    """Give each next observation that allows no action the mask that the log has for that observation elsewhere.

    Where the log has none, nothing is known of what may follow, and the next observation is left out.
    """
    if data.masks is None or not len(data.jump_rows):
        return data
    masks = np.array(data.jump_observations[MASK])
    lacking = ~masks.reshape(len(masks), -1).any(axis=1)
    inside = lacking & ~data.is_last(data.jump_rows)
    masks[inside] = data.masks[data.jump_rows[inside] + 1]
    terminal = lacking & data.is_terminal(data.jump_rows)
    masks[terminal] = 1
    lacking &= ~(inside | terminal)
    if lacking.any():
        logged, rows = np.unique(row_hashes(*_unmasked(data.observations).values()), return_index=True)
        wanted = row_hashes(*(data.jump_observations[path] for path in _unmasked(data.observations)))
        places = np.searchsorted(logged, wanted).clip(max=len(logged) - 1)
        found = lacking & (logged[places] == wanted)
        masks[found] = data.masks[rows[places[found]]]
        lacking &= ~found
    return replace(data, jump_observations=data.jump_observations | {MASK: masks}).with_jumps(np.flatnonzero(~lacking))


def check_masks(data: Trajectories, group: Group, owner: str) -> None:
    """Refuse masks that do not fit the actions, or that forbid an action which was taken."""
    action = group.action
    if data.masks is None or not (data.checked and action.choices):
        return
    if data.masks[0].size != action.mask_size:
        raise UsageError(
            f"{data.source}: its masks have {data.masks[0].size} flags, but {action} of {owner} needs "
            f"{action.mask_size}. Give the env that they are of as the eval_env, or {_IGNORE}."
        )
    if not group.masked:
        return
    actions = LoggedActions(data, action)
    for start, masks in blocks(data.masks):
        legal = is_legal(action, actions[start + np.arange(len(masks))], masks != 0)
        if not legal.all():
            raise UsageError(
                f"{data.source}: {data.locate(start + int(legal.argmin()))}: its mask forbids the action that was "
                "taken. If it was logged after the step, give columns: {action_mask: [], next_action_mask: NAME}. "
                f"Otherwise put its flags in the order of the actions, or {_IGNORE}."
            )
