"""One entry point for every source, told apart by content."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from lightning_rl.datasets.cache import read_or_map
from lightning_rl.datasets.checks import read_checked
from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.formats.archives import read_hdf5, read_npz
from lightning_rl.datasets.formats.csv import LayoutFinder, csv_table
from lightning_rl.datasets.formats.json import read_json
from lightning_rl.datasets.formats.minari import read_minari
from lightning_rl.datasets.formats.objects import from_object
from lightning_rl.datasets.formats.parquet import parquet_table
from lightning_rl.datasets.formats.pickles import is_torch_file, load_tensors, read_pickle
from lightning_rl.datasets.joining import concatenate
from lightning_rl.datasets.missing import with_blanks
from lightning_rl.datasets.one_hot import with_codes, with_one_hot
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.sources import (
    SUFFIXES,
    TextFile,
    cached_folder,
    data_folder,
    find_files,
    holds_many,
    is_minari_id,
    is_pattern,
    local_path,
    partition_columns,
    refuse_compressed,
    text_file,
)
from lightning_rl.datasets.tables.cells import MOST_DEPTH
from lightning_rl.datasets.tables.rows import EmptyTable, Table, about, in_memory
from lightning_rl.datasets.tables.steps import from_tables
from lightning_rl.errors import UsageError

_HDF5 = b"\x89HDF\r\n\x1a\n"
# Protocol 2 and later announce themselves. The older ones start by opening a list, a dict or a deque.
_PICKLE = (
    *(b"\x80%c" % protocol for protocol in range(2, 6)),
    b"(lp0",
    b"(lp1",
    b"(dp0",
    b"(dp1",
    b"]q",
    b"}q",
    b"ccollections\n",
)
_OTHER_FORMATS = {
    (b"\x93NUMPY",): "it holds one array. Save observations, actions, rewards and end flags with numpy.savez",
    (b"\xd0\xcf\x11\xe0",): "it is an Excel workbook. Save it as CSV",
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the data. Run: git lfs pull",
}


def read_trajectories(source: object, options: ReadOptions | None = None) -> Trajectories:
    """Read and check logged episodes.

    Args:
        source: A file, a folder, a glob, a Minari id, a DataFrame, or a list of those. It may also be a dict of flat
            arrays, or a list of episodes or of transitions.
    """
    options = options or ReadOptions()
    source = listed_paths(source)
    name = _name(source)
    try:
        # A number too large for float32 becomes infinite, and is refused with its place.
        with np.errstate(over="ignore"):
            return replace(with_one_hot(_read(source, options)), source=name)
    except RecursionError:
        raise UsageError(f"{name}: it is nested beyond the limit of {MOST_DEPTH} lists and dicts.") from None
    except (Unreadable, OSError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        if not cause.endswith((".", "?")):
            cause += "."
        raise UsageError(f"{name}: {cause}") from None


def names_dataset(name: str) -> bool:
    """Whether `name` means logged data rather than an env."""
    path = local_path(name)
    if path.is_file() or data_folder(path) or name.lower().endswith(SUFFIXES) or name.startswith(("/", ".", "~")):
        return True
    if path.is_dir():  # A folder of runs may be named after their env.
        return "/" in name or not (is_minari_id(name) or name.isidentifier())
    # A Gymnasium id has at most one namespace.
    return is_pattern(name) or (is_minari_id(name) and (name.count("/") > 1 or cached_folder(name).is_dir()))


def listed_paths(source: object) -> object:
    """Return an iterator of paths, as `Path.glob` gives, or of tables as a list. Episodes are still read one by one."""
    if not isinstance(source, Iterator):
        return source
    first = list(islice(source, 1))
    items = chain(first, source)
    if any(map(_is_path, first)):
        return sorted(items)
    return list(items) if any(map(_is_table, first)) else items


def named_paths(source: object) -> list[str]:
    """Return the paths, patterns and ids that a source consists of, or none if any of it is in memory."""
    items = _items(source)
    return [str(item) for item in items] if all(map(_is_path, items)) else []


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_table(source: object) -> bool:
    return hasattr(source, "columns") and not _is_path(source)


def _items(source: object) -> Sequence[object]:
    """Return the sources in a list of them, or else the one source."""
    first = source[0] if isinstance(source, list | tuple) and source else None
    several = _is_path(first) or _is_table(first) or isinstance(first, Trajectories)
    return source if several and isinstance(source, Sequence) else [source]


def _name(source: object) -> str:
    paths = named_paths(source)
    if len(paths) > 1:
        return f"{paths[0]} and {len(paths) - 1} more"
    if paths:
        return paths[0]
    return source.source if isinstance(source, Trajectories) else "the arrays"


@dataclass(frozen=True)
class _Piece:
    """A file or an object, and the columns that its folders give it if it is a table."""

    source: object
    constants: Mapping[str, str] = field(default_factory=dict)


def _read(source: object, options: ReadOptions) -> Trajectories:
    items = _items(source)
    notes = list[str]()
    many = items[0] is not source or (_is_path(source) and holds_many(str(source)))
    pieces: dict[str, _Piece] = {}
    for index, item in enumerate(items):
        if not _is_path(item):
            pieces[f"table {index}"] = _Piece(item)
            continue
        try:
            found = find_files(str(item), notes, options.rules)
        except Unreadable as error:
            raise Unreadable(f"{item}: {error}" if len(items) > 1 else error) from None
        for file in found:
            pieces[str(file)] = _Piece(file, partition_columns(file, str(item), options) if many else {})
    read = partial(read_checked, partial(_read_pieces, pieces, notes))
    options = replace(options, one_of_many=many)
    paths = named_paths(source)
    if not paths:
        return read(options)
    files = [file for name in pieces for file in _files_of(Path(name))]
    return read_or_map([str(local_path(path).absolute()) for path in paths], files, options, read)


def _files_of(path: Path) -> list[Path]:
    """Return a file, or all those of a Minari dataset."""
    path = data_folder(path) or path
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _read_pieces(pieces: dict[str, _Piece], notes: list[str], options: ReadOptions) -> Trajectories:
    """Read files and objects by their names. The tables among them are read as one, after the others."""

    empty: list[str] = []

    def logs() -> Iterator[Trajectories]:
        tables = []
        layouts = LayoutFinder(options)
        for name, piece in pieces.items():
            try:
                opened = _open(piece, options, layouts)
            except Unreadable as error:
                if not options.one_of_many:
                    raise
                if not isinstance(error, EmptyTable):
                    raise Unreadable(f"{name}: {error}") from None
                empty.append(name)
                continue
            if isinstance(opened, Table):
                tables.append(replace(opened, name=name if options.one_of_many else "", constants=piece.constants))
            else:
                yield replace(with_blanks(options.cut(opened), options), source=name)
        if tables:
            yield replace(from_tables(tables, options), source=tables[0].name)

    each = logs()
    first = list(islice(each, 2))
    if not first:
        raise Unreadable("its files are empty")
    data = first[0] if len(first) == 1 else concatenate(chain(first, each), options)
    if empty:
        notes = [*notes, f"These files are empty: {listed(empty)}."]
    return replace(data, notes=notes + data.notes)


def _open(piece: _Piece, options: ReadOptions, layouts: LayoutFinder) -> Trajectories | Table:
    source = piece.source
    if isinstance(source, Trajectories):
        return with_codes(source)
    if isinstance(source, Path):
        return _open_binary(source, options) or _open_text(source, list(piece.constants), options, layouts)
    return in_memory(source, options) if _is_table(source) else replace(from_object(source, options), format="arrays")


def _open_binary(path: Path, options: ReadOptions) -> Trajectories | Table | None:
    folder = data_folder(path)
    if folder:
        return read_minari(folder, options)
    with path.open("rb") as file:
        head = file.read(520)
    # MATLAB puts 512 bytes of its own before the HDF5 signature.
    if _HDF5 in (head[:8], head[512:]):
        return read_hdf5(path, options)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_loaded(load_tensors, "tensors", path, options) if is_torch_file(path) else read_npz(path, options)
    if head.startswith(_PICKLE):
        return _read_loaded(read_pickle, "pickle", path, options)
    if head.startswith(b"PAR1"):
        return parquet_table(path, options)
    for signatures, advice in _OTHER_FORMATS.items():
        if head.startswith(signatures):
            raise Unreadable(advice)
    refuse_compressed(path, head)
    return None


def _open_text(path: Path, constants: list[str], options: ReadOptions, layouts: LayoutFinder) -> Trajectories | Table:
    file = text_file(path, options)
    try:
        opened = read_json(file, options) if _is_json(file) else csv_table(layouts.find(file, constants))
    except Unreadable as error:
        raise about(error, "", file.doubt) from None
    return replace(opened, doubt=file.doubt) if isinstance(opened, Table) else opened


def _read_loaded(
    load: Callable[[Path, ReadOptions], object], kind: str, path: Path, options: ReadOptions
) -> Trajectories:
    data = from_object(load(path, options), options)
    return replace(data, format=f"{kind} of {data.format}")


def _is_json(file: TextFile) -> bool:
    """Whether a text file starts with an object, or with a list of objects or lists."""
    with file.open() as text:
        start = "".join(text.read(200).split()).lstrip("\ufeff")
    # A file that is named as JSON, and has a comment above it, gets JSON's error.
    return start.startswith(('{"', "[{", "[[")) or (file.path.suffix.lower().startswith(".json") and '{"' in start)
