"""How much memory is free, and refusing sizes that need more."""

from pathlib import Path

import psutil

from lightning_rl.errors import UsageError

# A container's limit, under the two versions of Linux's control groups.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
MOST_LAYERS = 1000
EPISODE_BYTES = 200  # What is kept of an episode that has been played, at the least.


def free_memory() -> float:
    """Return the bytes that this process can still take, as far as the system tells."""
    texts = [file.read_text().strip() for file in CONTAINER_LIMITS if file.exists()]
    return min([psutil.virtual_memory().available, *(int(text) for text in texts if text.isdigit())])


def require_memory(needed_bytes: float, what: str, advice: str) -> None:
    """Refuse to go on unless `needed_bytes` are free. Call it before allocating them.

    Args:
        what: The subject of the message, with the argument and its value, such as "batch_size=1,000,000".
        advice: A whole sentence, such as "Lower batch_size."
    """
    if needed_bytes > (free := free_memory()):
        raise UsageError(f"{what} needs {gigabytes(needed_bytes)} of memory, but {gigabytes(free)} is free. {advice}")


def require_weights(count: int, layers: int, what: str) -> None:
    """Refuse a network of `count` weights unless it can be trained: with gradients, and Adam's two averages."""
    if layers > MOST_LAYERS:
        raise UsageError(f"{what} has {layers:,} layers, and the limit is {MOST_LAYERS:,}. Use fewer.")
    require_memory(16 * count, what, "Use fewer or narrower layers.")


def require_episodes(count: int, name: str) -> None:
    """Refuse to play more episodes than can be kept. `name` is the argument that asks for them."""
    require_memory(count * EPISODE_BYTES, f"{name}={count:,}", "Lower it.")


def gigabytes(size: float) -> str:
    """Write a number of bytes for a message."""
    return f"{size / 1e9:,.1f} GB" if size < 1e21 else "over 1e12 GB"
