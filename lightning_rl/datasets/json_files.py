"""JSON lines, where each line is a step, an episode or a batch of RLlib's, and JSON files that hold one value."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.layout import find_encoding
from lightning_rl.datasets.objects import from_object, is_step
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.rllib import batch_frame, is_batch, unpack_cells
from lightning_rl.datasets.rows import Table

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_CHARACTERS = 2**22


def is_json(path: Path, options: ReadOptions) -> bool:
    """Whether a text file starts with an object, or with a list of objects or lists."""
    with path.open(encoding=find_encoding(path, options), errors="replace") as file:
        start = "".join(file.read(200).split())
    # A file that is named as JSON, and has a comment above it, gets JSON's error.
    return start.startswith(('{"', "[{", "[[")) or (path.suffix.lower().startswith(".json") and '{"' in start)


def read_json(path: Path, options: ReadOptions) -> Trajectories | Table:
    """Read a file, or describe it if its lines are rows."""
    encoding = find_encoding(path, options)
    with path.open(encoding=encoding, errors="replace") as file:
        lines = list(islice(filter(str.strip, file), 2))
    if not (lines[0].lstrip().startswith("{") and lines[0].rstrip().endswith("}")):
        options.check_size(path.stat().st_size)
        return replace(from_object(_parsed(path.read_text(encoding, "replace"), 1), options), format="JSON")
    first = next(iter(next(_chunks(path, encoding)).values()))
    if is_batch(first):
        return Table("RLlib JSON", lambda: _batches(path, encoding, options))
    if is_step(first, options):
        return Table("JSON lines", lambda: _steps(path, encoding, options))
    if len(lines) == 1:
        return replace(from_object(first, replace(options, one_of_many=True)), format="JSON")
    episodes = (record for records in _chunks(path, encoding) for record in records.values())
    return replace(from_episodes(episodes, options), format="JSON lines")


def _parsed(text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip().lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise Unreadable(f"line {line + error.lineno - 1}: the JSON is cut off or damaged ({error.msg})") from None
    except (RecursionError, ValueError):
        raise Unreadable(f"line {line}: the JSON is nested too deeply, or has too long a number") from None


def _chunks(path: Path, encoding: str) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield the objects of some lines at a time, by their numbers."""
    records, size = {}, 0
    with path.open(encoding=encoding, errors="replace") as file:
        for line, text in enumerate(file, 1):
            if text.strip(" \t\n\x1a"):
                records[line] = _parsed(text, line)
                if not isinstance(records[line], dict):
                    raise Unreadable(f"line {line}: it holds a {type(records[line]).__name__}, not a JSON object")
            if (size := size + len(text)) > CHUNK_CHARACTERS and records:
                yield records
                records, size = {}, 0
    if records:
        yield records


def _steps(path: Path, encoding: str, options: ReadOptions) -> Iterator["DataFrame"]:
    import pandas as pd

    names: dict[str, None] = {}
    for records in _chunks(path, encoding):
        frame = pd.DataFrame(list(records.values()), pd.Index(list(records), name="line"))
        names |= dict.fromkeys(frame.columns)
        yield unpack_cells(frame.reindex(columns=list(names)), options)


def _batches(path: Path, encoding: str, options: ReadOptions) -> Iterator["DataFrame"]:
    import pandas as pd

    for records in _chunks(path, encoding):
        frames = {}
        for line, record in records.items():
            try:
                frames[line] = batch_frame(record, options)
            except Unreadable as error:
                raise Unreadable(f"line {line}: {error}") from None
        yield pd.concat(frames, names=["line"]).droplevel(1)
