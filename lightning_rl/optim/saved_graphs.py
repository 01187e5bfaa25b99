"""Compiled graphs on disk, so that a later run neither traces nor compiles. They live in Inductor's own cache."""

import hashlib
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

Graph = Callable[..., Sequence[Tensor]]


def folder() -> Path:
    """Return where the graphs are kept."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "lightning_rl")


def saved_or_built(fingerprint: Callable[[], str | None], build: Callable[[], Graph]) -> Graph:
    """Return the graph that was saved for this work, or build and save it. Runs that start together build it once."""
    if (work := fingerprint()) is None:
        return build()
    entry = folder() / _digest(f"{work} {_compiler()}".encode())
    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):
        for file in entry.glob("*.graph"):
            if _digest(file.read_bytes()) == file.stem:
                with suppress(Exception):  # Inductor has no one error for an entry that it cannot use.
                    return torch._inductor.CompiledArtifact.load(path=str(file))
            file.unlink()
        graph = build()
        # Work that differs from its own first run, as by keeping a tensor from it, is not what the name stands for.
        if isinstance(graph, torch._inductor.CompiledArtifact) and fingerprint() == work:
            with suppress(OSError, RuntimeError):  # A full disk, or a graph that cannot be saved, only costs time.
                graph.save(path=str(draft := entry / "draft"))
                draft.rename(entry / f"{_digest(draft.read_bytes())}.graph")
        return graph


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _compiler() -> list[object]:
    """Return all that decides what is made of a traced graph."""
    return [
        (torch.__version__, platform.python_version(), platform.machine(), torch.backends.cpu.get_cpu_capability()),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
        sorted((name, x) for name, x in os.environ.items() if name.startswith("TORCHINDUCTOR_") and "DIR" not in name),
        [_digest(file.read_bytes()) for file in sorted(Path(__file__).parent.glob("*.py"))],
    ]
