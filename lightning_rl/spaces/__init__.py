"""Observations, actions and agents as plain data, so that a checkpoint can rebuild its networks with no env."""

from lightning_rl.spaces.array import UNBOUNDED, Kind, Path, Space
from lightning_rl.spaces.composite import Composite, from_leaves, mask_row
from lightning_rl.spaces.groups import Group, Spaces, describe_parts, group_name

__all__ = [
    "UNBOUNDED",
    "Composite",
    "Group",
    "Kind",
    "Path",
    "Space",
    "Spaces",
    "describe_parts",
    "from_leaves",
    "group_name",
    "mask_row",
]
