"""Opening a log that is text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.text import find_encoding

NOT_A_LOG = "it is not a pickle, npz, HDF5, Parquet, JSON or torch file, nor a CSV table with a header row"
_SET_ENCODING = "set encoding to its code page, such as 'cp1250' or 'cp932'"


@dataclass(frozen=True)
class TextFile:
    """A file and how it is decoded.

    Attributes:
        doubt: What to tell a user who may see wrong letters. No bytes tell Windows-1252 from other code pages.
    """

    path: Path
    encoding: str
    errors: str
    doubt: str

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open it for reading."""
        try:
            with self.path.open(encoding=self.encoding, errors=self.errors) as file:
                yield file
        except UnicodeError:
            raise Unreadable(
                f"not all of it is text in {self.encoding}. It may be cut off or damaged. If not, {_SET_ENCODING}"
            ) from None


def text_file(path: Path, options: ReadOptions) -> TextFile:
    """Describe a file that is in none of the binary formats."""
    try:
        encoding = options.encoding or find_encoding(path)
    except UnicodeError:
        raise Unreadable(f"{NOT_A_LOG} in UTF-8, UTF-16 or Windows-1252. If it is text, {_SET_ENCODING}") from None
    doubt = ""
    if encoding == "cp1252" and not options.encoding:
        doubt = f"The text is read as Windows-1252. If its letters come out wrong, {_SET_ENCODING}"
    return TextFile(path, encoding, "replace" if options.earlier else "strict", doubt)
