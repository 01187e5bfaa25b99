"""Compiled graphs on disk, so that a later run neither traces nor compiles. They live in Inductor's own cache."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from lightning_rl.compile.inductor import Graph, load
from lightning_rl.files import file_lock


def folder() -> Path:
    """Return where the graphs are kept."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "lightning_rl")


def saved(checksum: str) -> Graph | None:
    """Return the graph that was saved for this work, if it is whole."""
    for file in _entry(checksum).glob("*.graph"):
        with suppress(OSError, RuntimeError):
            if _digest(file.read_bytes()) == file.stem:
                return load(file)
    return None


def saved_or_built(checksum: str, build: Callable[[Path], Graph]) -> Graph:
    """Do as `saved` does, or let `build` write the graph to a file. Runs that start together build it once."""
    entry = _entry(checksum)
    entry.mkdir(parents=True, exist_ok=True)
    with file_lock(entry / "lock"):
        if (graph := saved(checksum)) is not None:
            return graph
        draft = entry / "draft.pt2"
        for file in (draft, *entry.glob("*.graph")):
            file.unlink(missing_ok=True)
        graph = build(draft)
        if draft.exists():
            draft.rename(entry / f"{_digest(draft.read_bytes())}.graph")
        return graph


def _entry(checksum: str) -> Path:
    return folder() / _digest(f"{checksum} {_compiler()}".encode())


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _processor() -> list[object]:
    """Return what the processor can do. A graph is built with all of it, and would crash on one that has less."""
    return [(name, has) for name, has in sorted(torch.cpu.get_capabilities().items()) if not name.startswith("num_")]


def _compiler() -> list[object]:
    """Return all that decides what is made of a traced graph."""
    variables = [name for name in sorted(os.environ) if name.startswith(("TORCHINDUCTOR_", "AOT_INDUCTOR_"))]
    return [
        (torch.__version__, torch.backends.cpu.get_cpu_capability(), _processor()),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
        [(name, os.environ[name]) for name in variables if "DIR" not in name],
        [_digest(Path(__file__).with_name(name).read_bytes()) for name in ("inductor.py", "lowering.py")],
    ]
