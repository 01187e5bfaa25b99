"""Files and folders, on this machine or at a URL that fsspec can open, and keeping other processes out of one."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import BaseFileLock, FileLock, SoftFileLock

from lightning_rl.errors import UsageError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


class Location:
    """A path or a URL, taken as typed. `pathlib` would make a local folder `s3:` of `s3://bucket`.

    As in Lightning, a leading `~` is the home folder. Nothing else in a name has a meaning, so there are no patterns.

    Attributes:
        local: The path on this machine, or None for a file that lies elsewhere.
    """

    def __init__(self, path: "PathLike") -> None:
        text = str(path) if isinstance(path, Location) else os.fspath(path)
        text = re.sub("^(file://|file:(?=/)|local://)", "", text)  # Lightning shortens "file:///x" to "file:/x".
        self.local = None if "://" in text else Path(os.path.expanduser(text))  # noqa: PTH111
        if self.local is not None:
            self._text = str(self.local)
        else:
            protocol, rest = text.split("://", 1)
            self._text = f"{protocol}://{rest.rstrip('/')}"

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Location({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __truediv__(self, name: str) -> "Location":
        if self.local is not None:
            return Location(self.local.absolute() / name if name.startswith("~") else self.local / name)
        return Location(f"{self._text}{'' if self._text.endswith('://') else '/'}{name}")

    @property
    def name(self) -> str:
        """The last part."""
        return self._text.rpartition("/")[2] if self.local is None else self.local.name

    @property
    def parent(self) -> "Location":
        """The folder that holds it."""
        if self.local is not None:
            return Location(self.local.parent)
        protocol, rest = self._text.split("://", 1)
        return Location(f"{protocol}://{rest.rpartition('/')[0]}")

    def resolve(self) -> "Location":
        """Return it in a form that does not depend on the working directory or on links."""
        return self if self.local is None else Location(self.local.resolve())

    def is_within(self, folder: "Location") -> bool:
        """Whether it is `folder`, or lies beneath it."""
        return f"{self._identity()}/".startswith(f"{folder._identity().rstrip('/')}/")

    def _identity(self) -> str:
        if self.local is not None:
            return self.local.resolve().as_posix()
        system, path = self._system()
        return system.unstrip_protocol(path)

    def _system(self) -> tuple["AbstractFileSystem", str]:
        """Return the file system, and the path within it."""
        import fsspec

        if self.local is not None:  # fsspec would read a "::" in the name as a chain of file systems.
            return fsspec.filesystem("file"), str(self.local.absolute())
        try:
            return fsspec.url_to_fs(self._text)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot open {self}: {str(error).rstrip('.')}.") from None

    def is_file(self) -> bool:
        """Whether a file is there."""
        system, path = self._system()
        return system.isfile(path)

    def children(self) -> list["Location"]:
        """Return what the folder holds, by name. Anything but a folder holds nothing."""
        system, path = self._system()
        system.invalidate_cache(path)  # Other ranks write there too.
        if not system.isdir(path):
            return []
        names = {entry.rstrip("/").rpartition("/")[2] for entry in system.ls(path, detail=False)}
        return [self / name for name in sorted(names)]

    def read_bytes(self) -> bytes:
        """Return a small file's contents."""
        system, path = self._system()
        return system.cat_file(path)

    def create(self) -> bool:
        """Make an empty file and its folder, and return False if it was there. Of two who try, only one succeeds."""
        system, path = self._system()
        system.makedirs(self.parent._system()[1], exist_ok=True)
        try:
            if self.local is None:
                system.pipe_file(path, b"", mode="create")
            else:
                self.local.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def remove(self) -> None:
        """Remove the file, if it is there."""
        if self.local is not None:
            self.local.unlink(missing_ok=True)
            return
        system, path = self._system()
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path)

    def move_to(self, target: "Location") -> None:
        """Give the file another name."""
        if self.local is not None and target.local is not None:
            self.local.replace(target.local)
        else:
            self.copy_to(target)
            self.remove()

    def copy_to(self, target: "Location") -> None:
        """Copy the file, so that `target` is whole or unchanged."""
        with self.reading() as source, target.replacing() as draft:
            shutil.copyfile(source, draft)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        """Give a path on this machine from which the file can be read."""
        if self.local is not None:
            yield self.local
            return
        system, path = self._system()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            copy = Path(folder, "download")
            with system.open(path, "rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            yield copy

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        """Give a path on this machine to write to. It takes the file's place in one step, unless an error comes first.

        A local draft lies beside the file. Lightning's lies in the temporary folder, which may be on another disk.
        """
        system, path = self._system()
        system.makedirs(self.parent._system()[1], exist_ok=True)
        if self.local is None:
            with tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, "upload")
                yield draft
                with draft.open("rb") as source, system.transaction, system.open(path, "wb") as target:
                    shutil.copyfileobj(source, target)
            return
        draft = self.local.with_name(f".{self.name}.partial")
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(self.local)
        finally:
            if draft.exists():
                draft.unlink()
        _sync_folder(self.local.parent)


PathLike = str | os.PathLike[str] | Location


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, before anything that it replaces is removed. Not every system can."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def file_lock(path: Path) -> BaseFileLock:
    """Return a lock that is not yet held. Its folder must exist.

    The system frees it when its holder dies. Where there is no `flock`, as on some Lustre and NFS mounts, the lock is
    a file that names its holder, and a process on the same host takes over that of a dead one.
    """
    if _has_flock(path.parent):
        return FileLock(path, thread_local=False)
    return SoftFileLock(path.with_name(f"{path.name}.holder"), thread_local=False)


def _has_flock(folder: Path) -> bool:
    try:
        import fcntl
    except ImportError:  # Windows has locks of its own, which `FileLock` uses.
        return True
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
