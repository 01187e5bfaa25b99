"""Parquet files, of which the chosen columns are read a few row groups at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.formats.json import PACKED_COLUMNS, unpacked
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.tables.cells import GLANCED, MOST_DEPTH, first_cell
from lightning_rl.datasets.tables.rows import Choose, Table, from_frame, is_action, is_nested, split

if TYPE_CHECKING:
    import pyarrow as pa
    from pandas import DataFrame
    from pyarrow.parquet import ParquetFile

BATCH_VALUES = 2**22
_BATCH_CHARACTERS = 2**25
_FEW_ROWS = 4096
_SAMPLED_ROWS = 16
_INDEX = "__index_level_0__"  # What pandas calls an index that has no name.


def parquet_table(path: Path, options: ReadOptions) -> Table:
    """Describe a file."""
    return Table("Parquet", partial(_frames, path, options))


def _frames(location: Path, options: ReadOptions, choose: Choose) -> Iterator["DataFrame"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(location) as file:
            metadata = file.metadata
            sources = _sources(file, options)
            chosen = choose([name for name, _ in sources])
            kinds = {path: field.type for path, field in _leaves(file.schema_arrow)}
        for name, path in sources:
            if name in chosen.used and pa.types.is_struct(kinds[path]) and not is_action(path):
                raise Unreadable(f"{name!r} is nested beyond the limit of {MOST_DEPTH} lists and dicts")
        # A glance is for the labels of totals and for timestamps.
        glanced = {path for name, path in sources if name in chosen.glanced and not pa.types.is_nested(kinds[path])}
        paths = list(dict.fromkeys(path for name, path in sources if name in chosen.used or path in glanced))
        read, others = _column_chunks(metadata, set(paths))
        options.check_size(max((chunk.num_values for chunk in read), default=0))
        never_empty = any(chunk.is_stats_set and chunk.statistics.null_count == 0 for chunk in others)
        renamed = {path: name for name, path in sources if path == _INDEX}
        start = 0
        for batch in _batches(location, metadata, paths, read, options):
            for frame in _as_frames(batch, paths, glanced, options):
                frame.index += start
                start += len(frame)
                if not never_empty:
                    frame = frame.dropna(how="all")
                yield from from_frame(frame.rename(columns=renamed), lambda names: chosen)
    except MemoryError:
        raise Unreadable("the cells of its columns are too large for this machine's memory") from None
    except (pa.ArrowException, OSError) as error:
        raise Unreadable(f"the Parquet file is cut off or damaged ({error})") from None


def _batches(
    file: Path, metadata: Any, paths: list[str], chunks: list[Any], options: ReadOptions
) -> Iterator["pa.RecordBatch"]:
    """Yield those columns. A text may be stored once for many rows, and then either stays so or comes in few rows."""
    import pyarrow.parquet as pq

    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    deltas = {chunk.path_in_schema for chunk in chunks if any("DELTA" in name for name in chunk.encodings)}
    shared = (texts - deltas) & set(paths)
    values = sum(max(chunk.num_values, chunk.total_uncompressed_size // 8) for chunk in chunks)
    rows = max(1, BATCH_VALUES * metadata.num_rows // max(values, 1))
    with pq.ParquetFile(
        file, metadata=metadata, read_dictionary=list(shared), buffer_size=2**20, pre_buffer=False
    ) as opened:
        if texts - shared:
            sample = next(opened.iter_batches(_SAMPLED_ROWS, columns=sorted(texts - shared)), None)
            row_size = sample.nbytes // len(sample) if sample else 0
            if texts - set(paths):  # Those within lists and actions.
                options.check_size(row_size * metadata.num_rows)
            rows = min(rows, _FEW_ROWS, _BATCH_CHARACTERS // (row_size + 1) + 1)
        yield from opened.iter_batches(rows, columns=paths)


def _leaves(fields: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, "pa.Field"]]:
    """Yield the path of each column, and in place of a struct that is no action, those of its fields.

    A struct beyond the limit on nesting stays one column, which is refused if it is read.
    """
    import pyarrow as pa

    for field in fields:
        path = prefix + field.name
        if not pa.types.is_struct(field.type) or depth == MOST_DEPTH or (depth == 0 and is_action(path)):
            yield path, field
            continue
        parts = list(field.type)
        if depth == 0:  # As in a cell that is a dict.
            parts.sort(key=lambda part: pa.types.is_struct(part.type))
        yield from _leaves(parts, f"{path}.", depth + 1)


def _sources(file: "ParquetFile", options: ReadOptions) -> list[tuple[str, str]]:
    """Return each column's name, and the path that it is read from. Only cells show what an action or a pack holds."""
    import pyarrow as pa

    leaves = list(_leaves(file.schema_arrow))
    sampled = [
        path
        for path, field in leaves
        if (is_action(path) and pa.types.is_nested(field.type)) or (path in PACKED_COLUMNS and _is_text(field.type))
    ]
    first_rows = next(file.iter_batches(_SAMPLED_ROWS, columns=sampled), None) if sampled else None
    sample = {} if first_rows is None else _unpacked(first_rows.to_pandas(ignore_metadata=True), options)
    sources = []
    for path, field in leaves:
        if path in sample and is_nested(path, first_cell(sample[path])):
            sources += [(name, path) for name in split(path, enumerate(sample[path]))]
        elif path != _INDEX:
            sources.append((path.strip(), path))
        elif pa.types.is_timestamp(field.type) and "timestamp" not in dict(leaves):
            sources.append(("timestamp", path))
    return sources


def _is_text(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    return kind in (pa.string(), pa.large_string())


def _column_chunks(metadata: Any, paths: set[str]) -> tuple[list[Any], list[Any]]:
    """Return the descriptions of the stored pieces of those columns, and of all the others."""
    read: list[Any] = []
    others: list[Any] = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            parts = chunk.path_in_schema.split(".")
            is_read = any(".".join(parts[: count + 1]) in paths for count in range(len(parts)))
            (read if is_read else others).append(chunk)
    return read, others


def _as_frames(
    batch: "pa.RecordBatch", paths: list[str], glanced: set[str], options: ReadOptions
) -> Iterator["DataFrame"]:
    """Yield a batch with a column for each path, and in pieces if its texts are long."""
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = dict(_arrays(batch.schema.names, batch.columns, set(paths)))
    characters = 1
    for path, column in columns.items():
        if pa.types.is_dictionary(column.type):  # Parquet gives only texts and bytes in this way.
            texts = column.dictionary
            if path in glanced:
                cut = pc.utf8_slice_codeunits if _is_text(texts.type) else pc.binary_slice
                texts = cut(texts, 0, GLANCED)
            columns[path] = pa.DictionaryArray.from_arrays(column.indices, texts)
            lengths = pc.binary_length(texts)
            options.check_size(pc.sum(lengths.take(column.indices)).as_py() or 0)
            characters += pc.max(lengths).as_py() or 0
    size = max(1, _BATCH_CHARACTERS // characters)
    for start in range(0, len(batch), size):
        pieces = [columns[path].slice(start, size) for path in paths]
        pieces = [x.dictionary_decode() if pa.types.is_dictionary(x.type) else x for x in pieces]
        yield _unpacked(pa.table(pieces, paths).to_pandas(), options)


def _arrays(names: list[str], arrays: list["pa.Array"], paths: set[str]) -> Iterator[tuple[str, "pa.Array"]]:
    """Yield the arrays at those paths, some of which lie in structs."""
    for name, array in zip(names, arrays, strict=True):
        if name in paths:
            yield name, array
        elif hasattr(array.type, "fields"):
            yield from _arrays([f"{name}.{field.name}" for field in array.type], array.flatten(), paths)


def _unpacked(frame: "DataFrame", options: ReadOptions) -> "DataFrame":
    packed = [name for name in PACKED_COLUMNS if name in frame and isinstance(first_cell(frame[name]), str)]
    return frame.assign(**{name: [unpacked(cell, options) for cell in frame[name]] for name in packed})
