"""Keeping other processes out of a folder, on any file system."""

import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock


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
