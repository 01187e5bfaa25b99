"""JSON and JSON lines, where a line is a step, an episode or a batch of RLlib's."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning_rl.datasets.columns import count_known, format_columns
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.formats.arrays import from_episodes
from lightning_rl.datasets.formats.objects import from_object, is_step
from lightning_rl.datasets.formats.pickles import loads_plain
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.sources import TextFile
from lightning_rl.datasets.tables.rows import Cells, Choose, Table, from_cells, from_records

if TYPE_CHECKING:
    from pandas import DataFrame


PACKED_COLUMNS = ("obs", "new_obs", "actions")  # Those whose cells may be packed in a table of steps.
_PACKED = "BCJNG"  # How an LZ4 frame starts in base64.
_PIECE = 2**16


CHUNK_CHARACTERS = 2**22


def read_json(file: TextFile, options: ReadOptions) -> Trajectories | Table:
    """Read a file, or describe it if its lines are rows."""
    with file.open() as text:
        lines = list(islice(((line, each) for line, each in enumerate(text, 1) if each.strip()), 2))
    line, start = lines[0]
    if not (start.lstrip("\ufeff \t").startswith("{") and start.rstrip().endswith("}")):
        options.check_size(file.path.stat().st_size)
        with file.open() as text:
            return replace(from_object(_parsed(text.read(), 1), options), format="JSON")
    first = _parsed(start, line)
    if is_batch(first):
        return Table("RLlib JSON", partial(_batches, file, options))
    if is_step(first, options):
        return Table("JSON lines", partial(_steps, file, options))
    if len(lines) == 1:
        return replace(from_object(first, replace(options, one_of_many=True)), format="JSON")
    episodes = (record for records in _chunks(file) for record in records.values())
    return replace(from_episodes(episodes, options), format="JSON lines")


def _parsed(text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip().lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise Unreadable(f"line {line + error.lineno - 1}: the JSON is cut off or damaged ({error.msg})") from None
    except (RecursionError, ValueError):
        raise Unreadable(f"line {line}: the JSON is nested too deeply, or has too long a number") from None


def _chunks(file: TextFile) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield the objects of some lines at a time, by their numbers."""
    records = {}
    size = 0
    with file.open() as lines:
        for line, text in enumerate(lines, 1):
            if text.strip(" \t\n\x1a"):
                records[line] = _parsed(text, line)
                if not isinstance(records[line], dict):
                    raise Unreadable(f"line {line}: it holds a {type(records[line]).__name__}, not a JSON object")
            size = size + len(text)
            if size > CHUNK_CHARACTERS and records:
                yield records
                records = {}
                size = 0
    if records:
        yield records


def _steps(file: TextFile, options: ReadOptions, choose: Choose) -> Iterator["DataFrame"]:
    for records in _chunks(file):
        for record in records.values():
            for name in record.keys() & PACKED_COLUMNS:
                record[name] = unpacked(record[name], options)
        yield from from_records(records, "line", choose)


def _batches(file: TextFile, options: ReadOptions, choose: Choose) -> Iterator["DataFrame"]:
    import pandas as pd

    for records in _chunks(file):
        columns: dict[str, Cells] = defaultdict(dict)
        lines: list[int] = []
        for line, record in records.items():
            try:
                batch = batch_columns(record, options)
            except Unreadable as error:
                raise Unreadable(f"line {line}: {error}") from None
            for name, cells in batch.items():
                columns[name].update(enumerate(cells, len(lines)))
            lines += [line] * len(batch["actions"])
        if lines:
            yield from from_cells(columns, pd.Index(lines, name="line"), choose)


def is_batch(record: Mapping[str, Any]) -> bool:
    """Whether a JSON object is one of RLlib's batches."""
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def batch_columns(batch: Mapping[str, Any], options: ReadOptions) -> dict[str, Any]:
    """Return the entries of a batch that have a row for each step. One that can play no role is not unpacked."""
    if batch.get("type") == "MultiAgentBatch":
        policies = batch.get("policy_batches")
        if not isinstance(policies, dict) or len(policies) != 1:
            raise Unreadable("it is a batch of several policies, and a log holds one agent's episodes")
        [batch] = policies.values()
    columns = {name: value for name, value in batch.items() if name != "infos"}
    for name, value in columns.items():
        if _is_packed(value) and count_known([name], options.with_columns(format_columns(list(columns))).columns):
            columns[name] = unpacked(value, options)
    steps = {name: len(x) for name, x in columns.items() if isinstance(x, list) or getattr(x, "shape", ()) != ()}
    if "actions" not in steps:
        raise Unreadable("the batch has no list of actions")
    for name in columns.keys() & {"obs", "new_obs", "rewards", "eps_id"}:
        if steps.get(name) != steps["actions"]:
            raise Unreadable(f"{name!r} is not a list with a row for each of the {steps['actions']} actions")
    return {name: columns[name] for name, count in steps.items() if count == steps["actions"]}


def _is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PACKED)


def unpacked(value: Any, options: ReadOptions) -> Any:
    """Undo base64, LZ4 and pickle, if the value is packed. The pickle is opened as safely as a file is."""
    import pyarrow as pa

    if not _is_packed(value):
        return value
    content = bytearray()
    try:
        with pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4") as stream:
            while piece := stream.read(_PIECE):
                content += piece
                options.check_size(len(content))
    except (ValueError, OSError) as error:
        raise Unreadable(f"a packed column is cut off or damaged ({error})") from None
    return loads_plain(bytes(content))
