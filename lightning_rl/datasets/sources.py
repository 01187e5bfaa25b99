"""The files of a source: finding them, and telling how one is encoded or compressed."""

import bz2
import glob
import gzip
import lzma
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

from lightning_rl.datasets.columns import given_names, listed, plain
from lightning_rl.datasets.container import Rules, Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.errors import UsageError, import_extra, suggestion
from lightning_rl.text import find_encoding

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_KINDS: dict[bytes, tuple[str, Any]] = {b"\x1f\x8b": ("gzip", gzip), b"BZh9": ("bz2", bz2), b"\xfd7zXZ": ("xz", lzma)}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_UNPACK = "it is compressed. Unpack it first"


_LOG_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".pkl", ".pickle", ".npz", ".h5", ".hdf5")
# Beside other logs, these are more likely to be notes, settings and weights.
_DOUBTFUL_SUFFIXES = ((".pt", ".pth"), (".json",), (".txt", ".log", ".dat"))
SUFFIXES = (*_LOG_SUFFIXES, *(suffix for kind in _DOUBTFUL_SUFFIXES for suffix in kind))
_WILDCARD = re.compile(r"[*?[]")
NOT_A_LOG = "it is not a pickle, npz, HDF5, Parquet, JSON or torch file, nor a CSV table with a header row"
_SET_ENCODING = "set encoding to its code page, such as 'cp1250' or 'cp932'"


def local_path(name: str | os.PathLike) -> Path:
    """Return a path with "~" as the home folder. A name such as "~plant.csv", for which pathlib raises, stays."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_minari_id(name: str) -> bool:
    """Whether `name` has the form of an id, such as "mujoco/hopper/medium-v0"."""
    return re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name) is not None


def cached_folder(dataset_id: str) -> Path:
    """Return where Minari keeps a dataset on this machine."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"), dataset_id)


def data_folder(path: Path) -> Path | None:
    """Return the folder of Minari's metadata, if `path` is a dataset, its `data` folder or one of the files there."""
    folders = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def fetch(name: str) -> None:
    """Download the Minari dataset that `name` means, unless it is here already or `name` looks like a local path."""
    if not is_minari_id(name) or Path(name).parent.exists() or cached_folder(name).is_dir():
        return
    minari = import_extra("minari", "offline")
    try:
        minari.download_dataset(name)
    except Exception as error:  # Each of Minari's hosts has a client with errors of its own.
        cause = " ".join(str(error).split())
        raise UsageError(f"{name}: there is no such file, and Minari could not download it ({cause}).") from None


def is_pattern(name: str) -> bool:
    """Whether `name` is a glob, and not the name of something that is there."""
    return bool(_WILDCARD.search(name)) and not local_path(name).exists()


def holds_many(name: str) -> bool:
    """Whether `name` stands for any number of files."""
    path = local_path(name)
    return is_pattern(name) or (path.is_dir() and not data_folder(path))


def find_files(name: str, notes: list[str], rules: Rules = Rules.CURRENT) -> list[Path]:
    """Return the files and Minari folders that `name` stands for, in the order of their names, with 2 before 10."""
    if rules < Rules.CURRENT:
        return _find(name, notes, thorough=False)
    if is_pattern(name):
        # A pattern finds nothing behind a link that leads nowhere, so the links are looked for by themselves.
        for folder in filter(is_pattern, map(str, local_path(name).parents)):
            for match in _matches(folder):
                _check_link(match)
    return _each_once(_find(name, notes, thorough=True))


def _find(name: str, notes: list[str], thorough: bool) -> list[Path]:
    """A `thorough` search of a folder follows links, and counts compressed logs."""
    path = local_path(name)
    if is_pattern(name):
        matches = _matches(str(path))
        if not matches:
            raise Unreadable("no file matches this pattern")
        return list(dict.fromkeys(file for match in matches for file in _find(str(match), notes, thorough)))
    if not path.exists():
        _check_link(path)
        fetch(name)
        if is_minari_id(name) and cached_folder(name).is_dir():
            return [cached_folder(name)]
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise Unreadable(f"there is no such file or folder.{suggestion(path.name, neighbours)}")
    return _in_folder(path, notes, thorough) if holds_many(name) else [path]


def _matches(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return _in_order([match for match in matches if not _is_hidden(match.name)])


def _in_folder(folder: Path, notes: list[str], thorough: bool) -> list[Path]:
    if (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir():
        folder = folder / "data"  # LeRobot's.
    files = _walk(folder, follow_links=thorough)
    suffixes = {file: file.suffix.lower() for file in files}
    for file, suffix in suffixes.items():
        # A compressed log counts as one, and so is refused, unless it also lies there unpacked.
        if thorough and suffix in COMPRESSED_SUFFIXES and file.with_suffix("") not in suffixes:
            suffixes[file] = file.with_suffix("").suffix.lower()
    for kind in (_LOG_SUFFIXES, *_DOUBTFUL_SUFFIXES):
        logs = [file for file in files if suffixes[file] in kind]
        if logs:
            others = _in_order([file.relative_to(folder) for file in files if suffixes[file] not in kind])
            if others:
                notes.append(f"These files are not read: {listed(others)}.")
            return _in_order(logs)
    raise Unreadable(f"it is a folder, but not a Minari dataset, and none of its files ends in {', '.join(SUFFIXES)}")


def _walk(top: Path, follow_links: bool) -> list[Path]:
    """Return the files at every depth that are not hidden. A folder is entered once, and by a link only if need be."""
    files = []
    entered = set()
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        if folder.resolve() in entered:
            continue
        entered.add(folder.resolve())
        for path in sorted(path for path in folder.iterdir() if not _is_hidden(path.name)):
            if path.is_file():
                files.append(path)
            elif path.is_dir() and not path.is_symlink():
                waiting.appendleft(path)
            elif follow_links and path.is_symlink():
                _check_link(path)
                waiting.append(path)
    return files


def _check_link(path: Path) -> None:
    # In a loop of links the system gives up on a long path, so the link is looked up from its real folder.
    if path.is_symlink() and not (path.parent.resolve() / path.name).exists():
        raise Unreadable(f"{path} is a link to {path.readlink()}, which is not there. Mend the link, or remove it")


def _each_once(files: list[Path]) -> list[Path]:
    """Leave out the links to files that are there anyway, such as "latest.csv", and second ways into a folder."""
    folders = {folder: folder.resolve() for folder in {file.parent for file in files}}
    by_place: dict[Path, Path] = {}
    for file in sorted(files, key=lambda file: len(file.parts)):
        by_place.setdefault(folders[file.parent] / file.name, file)
    kept = {file for file in by_place.values() if not (file.is_symlink() and file.resolve() in by_place)}
    return [file for file in files if file in kept]


def _is_hidden(name: str) -> bool:
    """Whether an operating system, Spark or an open spreadsheet left this behind."""
    return name.startswith((".", "~$", "__MACOSX", "_SUCCESS", "_temporary", "_metadata", "_common_metadata"))


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(path)), path))


def partition_columns(file: Path, source: str, options: ReadOptions) -> dict[str, str]:
    """Return the columns that a partitioned table keeps in the names of its folders, as in "site=north".

    Args:
        source: The folder or the pattern that led to the file. A folder above that counts only if `columns` names it.
    """
    above = local_path(source).parts
    if is_pattern(source):
        above = tuple(takewhile(lambda part: not _WILDCARD.search(part), above))
    named = set(map(plain, given_names(options.columns)))
    columns = {}
    for depth, folder in enumerate(file.parent.parts):
        found = re.fullmatch(r"(\w+)=(.+)", folder)
        if found and (depth >= len(above) or plain(found[1]) in named or options.rules < Rules.CURRENT):
            columns[found[1]] = found[2]
    return columns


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
    return TextFile(path, encoding, "replace" if options.rules < Rules.CURRENT else "strict", doubt)


def refuse_compressed(path: Path, head: bytes) -> None:
    """Refuse a file that starts as a compressed one does, with the call that reads it if it holds a table."""
    if head.startswith(_ZSTANDARD):
        raise Unreadable(_UNPACK)
    for signature, (compression, module) in _KINDS.items():
        if not head.startswith(signature):
            continue
        try:
            with module.open(path, "rt", encoding="utf-8-sig") as file:
                start = file.read(200)
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error):
            raise Unreadable(_UNPACK) from None
        raise compressed_table(path, compression, start)


def compressed_table(path: Path, compression: str, start: str) -> Unreadable:
    """Return the refusal of a compressed text with this start."""
    start = start.lstrip()
    arguments = f"{str(path)!r}, compression={compression!r}"
    if start.startswith(("{", "[")):
        call = f"read_json({arguments}, lines={start.startswith('{')}, precise_float=True)"
    else:
        call = f"read_csv({arguments}, sep=None, engine='python')"
    return Unreadable(f"{_UNPACK}, or if it has a row for each step, pass this as the source: pandas.{call}")
