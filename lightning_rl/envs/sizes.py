"""Refusing batches of envs that cannot fit, before they are made."""

import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import psutil

from lightning_rl.errors import UsageError
from lightning_rl.memory import gigabytes, require_memory
from lightning_rl.spaces import Space, Spaces

# Far above real use. A large machine has the memory for more, but would take many minutes to get going.
MOST_ENVS = 500_000
MOST_PROCESSES = 4096
MOST_STACKED_FRAMES = 100_000
# The least that one env takes beside its observations, in this process and in one of its own.
ENV_BYTES = 4_000
PROCESS_BYTES = 5_000_000
# Smaller changes in a process's size are mostly the allocator's.
MEASURABLE_BYTES = 50_000_000


class Closable(Protocol):
    def close(self) -> object: ...


AnyEnv = TypeVar("AnyEnv", bound=Closable)


def _check(name: str, value: int, most: int, needed: int) -> None:
    require_memory(needed, f"{name}={value:,}", f"Lower {name}.")
    if value > most:
        raise UsageError(
            f"{name}={value:,} needs at least {gigabytes(needed)} of memory, and is over the limit of {most:,}. "
            f"Lower {name}."
        )


def _bytes(parts: tuple[Space, ...]) -> int:
    return sum(part.size * part.stored_dtype.itemsize for part in parts)


def observation_bytes(spaces: Spaces) -> int:
    """Return what one env's observations take in `Envs`: the newest frame, and the stack before and after a step."""
    return 3 * _bytes(spaces.state) + sum(
        math.prod(group.agent_shape) * _bytes(group.observation) * (1 + 2 * group.frame_stack)
        for group in spaces.groups
    )


def check_frame_stack(depth: int, needed: int, name: str = "frame_stack") -> None:
    """Refuse a stack of `depth` frames that takes `needed` bytes, if that is too much."""
    _check(name, depth, MOST_STACKED_FRAMES, needed)


def check_num_envs(num_envs: int, spaces: Spaces | None = None, processes: bool = False) -> None:
    """Refuse too many envs, counting their observations if `spaces` is known."""
    each = (PROCESS_BYTES if processes else ENV_BYTES) + (observation_bytes(spaces) if spaces else 0)
    _check("num_envs", num_envs, MOST_PROCESSES if processes else MOST_ENVS, num_envs * each)


def check_batch(num_envs: int, spaces: Spaces) -> None:
    """Refuse a batch whose observations do not fit, naming the argument that is more to blame."""
    depth = spaces.groups[0].frame_stack
    if depth > num_envs:
        check_frame_stack(depth, num_envs * observation_bytes(spaces))
    check_num_envs(num_envs, spaces)


def make_copies(first: AnyEnv, make: Callable[[], AnyEnv], num_envs: int) -> list[AnyEnv]:
    """Return `first` and enough others. Only making a few tells what a simulator takes, so stop when it is clear."""
    envs = [first]
    process = psutil.Process()
    before = process.memory_info().rss
    try:
        while len(envs) < num_envs:
            envs.append(make())
            if (grown := process.memory_info().rss - before) > MEASURABLE_BYTES and len(envs) > 4:
                needed = grown / (len(envs) - 1) * (num_envs - len(envs))
                require_memory(needed, f"num_envs={num_envs:,}", "Lower num_envs.")
    except BaseException:
        for env in envs:
            env.close()
        raise
    return envs
