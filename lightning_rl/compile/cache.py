"""Compiled graphs on disk, so that a later run neither traces nor compiles. They live in Inductor's own cache.

A graph is native code, and that cache is in the temporary folder that all users share. So only the user's own files
are opened. A cache that cannot be used costs a run a build, and nothing more.
"""

import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import torch

from lightning_rl.compile import products
from lightning_rl.compile.inductor import Graph, load
from lightning_rl.files import file_lock


def folder() -> Path:
    """Return where the graphs are kept."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "lightning_rl")


def saved(checksum: str) -> Graph | None:
    """Return the graph that this user saved for this work, if it is whole."""
    with suppress(OSError):
        for file in _entry(checksum).glob("*.graph"):
            with suppress(OSError, RuntimeError, BadZipFile), file.open("rb") as opened:
                _check_own(os.fstat(opened.fileno()))
                contents = opened.read()
                if _name(file.parent, contents) == file.name:
                    return load(contents)
    return None


def saved_or_built(checksum: str, build: Callable[[Path], Graph]) -> Graph:
    """Do as `saved` does, or let `build` write the graph to a file. Runs that start together build it once."""
    with ExitStack() as stack:
        entry = None
        with _warning_if_unusable():
            entry = stack.enter_context(_locked_entry(checksum))
        if (graph := saved(checksum)) is not None:
            return graph
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory()), "draft")
        graph = build(draft)
        if entry is not None and draft.exists():
            with _warning_if_unusable():
                _save(entry, draft.read_bytes())
        return graph


@contextmanager
def _warning_if_unusable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Set TORCHINDUCTOR_CACHE_DIR to a folder of your own with free space"
        reason = error.strerror or error
        warnings.warn(f"Graphs cannot be saved ({reason}), so each run builds them. {advice}.", stacklevel=1)


@contextmanager
def _locked_entry(checksum: str) -> Iterator[Path]:
    entry = _entry(checksum)
    for each in (entry.parent, entry):
        each.mkdir(0o700, parents=True, exist_ok=True)
        _check_own(each.lstat())
        each.chmod(0o700)
    with file_lock(entry / "lock"):
        yield entry


def _check_own(status: os.stat_result) -> None:
    if sys.platform != "win32" and status.st_uid != os.geteuid():  # On Windows each user has a temporary folder.
        raise PermissionError("the cache belongs to another user")


def _save(entry: Path, contents: bytes) -> None:
    """A file that is read while it is written, or is cut short, does not match its name."""
    for file in entry.glob("*.graph"):
        file.unlink()
    with open(entry / _name(entry, contents), "xb", opener=partial(os.open, mode=0o600)) as opened:
        opened.write(contents)


def _entry(checksum: str) -> Path:
    return folder() / _digest(f"{checksum} {_compiler()}".encode())


def _name(entry: Path, contents: bytes) -> str:
    """A graph that is moved to another work's entry does not match its name either."""
    return f"{_digest(entry.name.encode() + contents)}.graph"


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _processor() -> list[object]:
    """Return what the processor can do. A graph is built with all of it, and would crash on one that has less."""
    return [(name, has) for name, has in sorted(torch.cpu.get_capabilities().items()) if not name.startswith("num_")]


def _compiler() -> list[object]:
    """Return all that decides what is made of a traced graph."""
    variables = [name for name in sorted(os.environ) if name.startswith(("TORCHINDUCTOR_", "AOT_INDUCTOR_"))]
    sources = [file for file in sorted(Path(__file__).parent.iterdir()) if file.suffix in (".py", ".cpp")]
    return [
        (torch.__version__, torch.backends.cpu.get_cpu_capability(), _processor()),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
        [(name, os.environ[name]) for name in variables if "DIR" not in name],
        (products.available(), [_digest(file.read_bytes()) for file in sources]),
    ]
