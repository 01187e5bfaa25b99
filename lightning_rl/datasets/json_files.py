"""JSON lines, where each line is a step, an episode or a batch of RLlib's, and JSON files that hold one value."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning_rl.datasets.choice import Choose
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.objects import from_object, is_step
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.records import Cells, from_cells, from_records
from lightning_rl.datasets.rllib import PACKED_COLUMNS, batch_columns, is_batch, unpacked
from lightning_rl.datasets.rows import Table
from lightning_rl.datasets.text_files import TextFile

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_CHARACTERS = 2**22


def is_json(file: TextFile) -> bool:
    """Whether a text file starts with an object, or with a list of objects or lists."""
    with file.open() as text:
        start = "".join(text.read(200).split()).lstrip("\ufeff")
    # A file that is named as JSON, and has a comment above it, gets JSON's error.
    return start.startswith(('{"', "[{", "[[")) or (file.path.suffix.lower().startswith(".json") and '{"' in start)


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
    records, size = {}, 0
    with file.open() as lines:
        for line, text in enumerate(lines, 1):
            if text.strip(" \t\n\x1a"):
                records[line] = _parsed(text, line)
                if not isinstance(records[line], dict):
                    raise Unreadable(f"line {line}: it holds a {type(records[line]).__name__}, not a JSON object")
            if (size := size + len(text)) > CHUNK_CHARACTERS and records:
                yield records
                records, size = {}, 0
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
