"""What to tell a user whose log is compressed. Unpacking is left to pandas."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path
from typing import Any

from lightning_rl.datasets.container import Unreadable

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_KINDS: dict[bytes, tuple[str, Any]] = {b"\x1f\x8b": ("gzip", gzip), b"BZh9": ("bz2", bz2), b"\xfd7zXZ": ("xz", lzma)}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_UNPACK = "it is compressed. Unpack it first"


def refuse_compressed(path: Path, head: bytes) -> None:
    """Refuse a file that starts as a compressed one does, with the call that reads it if it holds a table."""
    if head.startswith(_ZSTANDARD):
        raise Unreadable(_UNPACK)
    for signature, (compression, module) in _KINDS.items():
        if not head.startswith(signature):
            continue
        try:
            with module.open(path, "rt", encoding="utf-8-sig") as file:
                start = file.read(200).lstrip()
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error):
            raise Unreadable(_UNPACK) from None
        arguments = f"{str(path)!r}, compression={compression!r}"
        if start.startswith(("{", "[")):
            call = f"read_json({arguments}, lines={start.startswith('{')}, precise_float=True)"
        else:
            call = f"read_csv({arguments}, sep=None, engine='python')"
        raise Unreadable(f"{_UNPACK}, or if it has a row for each step, pass this as the source: pandas.{call}")
