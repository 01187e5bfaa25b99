"""Independent random streams from one seed, and the global generators' state as plain data."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_rl.state import State

ACCELERATORS = ("cuda", "xpu", "mps")


def derive_seed(seed: int, *path: int | str) -> int:
    """Return the seed of the stream that `path` names, such as `("train", rank, env)`.

    Hashing, unlike `seed + rank`, keeps the streams of neighbouring seeds apart. The result fits a signed 32-bit
    integer, which every simulator accepts.
    """
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence([seed, len(words), *words]).generate_state(1)[0] >> 1)


def draw_seed() -> int:
    """Draw a seed from torch's global generator, so that `seed_everything` decides it."""
    return int(torch.randint(2**31 - 1, ()))


def seed_globals(seed: int) -> None:
    """Seed the global generators of torch, numpy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_state() -> State:
    """Return the state of the global generators as tensors and primitives."""
    legacy: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": (legacy[0], torch.from_numpy(legacy[1].astype(np.int64)), *legacy[2:]),
        "python": (version, torch.tensor(words), gauss),
    }
    for name in ACCELERATORS:
        module = getattr(torch, name)
        if getattr(module, "is_initialized", module.is_available)():  # Asking would start a device that is not in use.
            state[name] = module.get_rng_state()
    return state


def restore_globals(state: State) -> None:
    """Undo every draw since `state` was taken by `global_state`."""
    torch.set_rng_state(state["torch"])
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    for name in ACCELERATORS:
        if name in state and getattr(torch, name).is_available():
            getattr(torch, name).set_rng_state(state[name])


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """Run a block, seeded if asked, without moving the global generators."""
    state = global_state()
    try:
        if seed is not None:
            seed_globals(seed)
        yield
    finally:
        restore_globals(state)


@contextmanager
def one_thread() -> Iterator[None]:
    """Run a block whose rounding must not depend on the machine's number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
