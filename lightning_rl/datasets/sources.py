"""Which files a folder or a pattern stands for."""

import glob
import re
from pathlib import Path

from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.minari_sets import cached_folder, data_folder, download, is_minari_id
from lightning_rl.errors import suggestion

_LOG_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".pkl", ".pickle", ".npz", ".h5", ".hdf5")
# Beside other logs, these are more likely to be notes, settings and weights.
_DOUBTFUL_SUFFIXES = ((".pt", ".pth"), (".json",), (".txt", ".log", ".dat"))
SUFFIXES = (*_LOG_SUFFIXES, *(suffix for kind in _DOUBTFUL_SUFFIXES for suffix in kind))


def fetch(name: str) -> None:
    """Download the Minari dataset that `name` means, unless it is here already or `name` looks like a local path."""
    if is_minari_id(name) and not Path(name).parent.exists() and not cached_folder(name).is_dir():
        download(name)


def is_pattern(name: str) -> bool:
    """Whether `name` is a glob, and not the name of something that is there."""
    return bool(re.search(r"[*?[]", name)) and not Path(name).expanduser().exists()


def holds_many(name: str) -> bool:
    """Whether `name` stands for any number of files."""
    path = Path(name).expanduser()
    return is_pattern(name) or (path.is_dir() and not data_folder(path))


def find_files(name: str, notes: list[str]) -> list[Path]:
    """Return the files and Minari folders that `name` stands for, in the order of their names, with 2 before 10."""
    path = Path(name).expanduser()
    if is_pattern(name):
        matches = _in_order([Path(match) for match in glob.glob(str(path), recursive=True)])  # noqa: PTH207
        if not (matches := [match for match in matches if not _is_hidden(match.name)]):
            raise Unreadable("no file matches this pattern")
        return list(dict.fromkeys(file for match in matches for file in find_files(str(match), notes)))
    if not path.exists():
        fetch(name)
        if is_minari_id(name) and cached_folder(name).is_dir():
            return [cached_folder(name)]
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise Unreadable(f"there is no such file or folder.{suggestion(path.name, neighbours)}")
    return _in_folder(path, notes) if holds_many(name) else [path]


def _in_folder(folder: Path, notes: list[str]) -> list[Path]:
    if (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir():
        folder = folder / "data"  # LeRobot's.
    files = [x for x in folder.rglob("*") if x.is_file() and not any(map(_is_hidden, x.relative_to(folder).parts))]
    for suffixes in (_LOG_SUFFIXES, *_DOUBTFUL_SUFFIXES):
        if logs := {file for file in files if file.suffix.lower() in suffixes}:
            if others := _in_order([file.relative_to(folder) for file in files if file not in logs]):
                notes.append(f"These files are not read: {listed(others)}.")
            return _in_order(list(logs))
    raise Unreadable(f"it is a folder, but not a Minari dataset, and none of its files ends in {', '.join(SUFFIXES)}")


def _is_hidden(name: str) -> bool:
    """Whether an operating system, Spark or an open spreadsheet left this behind."""
    return name.startswith((".", "~$", "__MACOSX", "_SUCCESS", "_temporary", "_metadata", "_common_metadata"))


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(path)), path))


def partition_columns(path: Path) -> dict[str, str]:
    """Return the columns that a partitioned table keeps in the names of its folders, as in "site=north"."""
    return dict(part.split("=", 1) for part in path.parent.parts if re.fullmatch(r"\w+=.+", part))
