"""Reading the scalars that a run logged, from TensorBoard's event files or from `metrics.csv`."""

import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.errors import UsageError

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

Scalars = dict[str, dict[int, float]]  # tag -> step -> value

EVENT_FILES, CSV_FILES = "*.tfevents.*", "metrics.csv"
_PLACEHOLDER_TAG = "hp_metric"  # Lightning logs it at step 0 on every start, also of a resumed run


def read_scalars(files: Sequence[Path]) -> Scalars:
    """Join one run's log files. CSV files count only if the event files hold nothing.

    A resumed run goes back to its checkpoint, so each file replaces what earlier ones logged after its first step.
    """
    ordered = sorted(files, key=_natural_order)
    timed = [_read_events(file) for file in ordered if file.name != CSV_FILES]
    parts = [part for _, part in sorted(timed, key=lambda pair: pair[0]) if part]
    joined: Scalars = {}
    for part in parts or filter(None, (_read_csv(file) for file in ordered if file.name == CSV_FILES)):
        first = min(min(points) for points in part.values())
        for tag in joined.keys() | part.keys():
            kept = {step: value for step, value in joined.get(tag, {}).items() if step <= first}
            joined[tag] = kept | part.get(tag, {})
    return {tag: points for tag, points in joined.items() if points}


def _read_events(file: Path) -> tuple[float, Scalars]:
    """Return when the file was begun, and its scalars."""
    scalars: Scalars = defaultdict(dict)
    begun = math.inf
    for event in _events(file):
        begun = min(begun, event.wall_time)
        for value in event.summary.value:
            if value.HasField("simple_value") and value.tag != _PLACEHOLDER_TAG:
                scalars[value.tag][event.step] = value.simple_value
    return begun, scalars


def _events(file: Path) -> Iterator["Event"]:
    """Yield events up to the last whole one: a live or killed run may have written half of the next.

    A record is a length of 8 bytes, a checksum of 4, the event and another checksum. TensorBoard's own reader
    computes the checksums byte by byte in Python, which is slow for runs that log videos, and it takes a damaged
    record for the end of the file without a word.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(header := stream.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if length == 0 or stream.tell() + length + 4 > size:
                return
            try:
                yield Event.FromString(stream.read(length + 4)[:length])
            except DecodeError:
                raise UsageError(f"{file} is damaged. Move it out of the run's folder.") from None


def _read_csv(file: Path) -> Scalars:
    import pandas as pd

    whole_lines, _, _unfinished = file.read_bytes().rpartition(b"\n")
    if b"\n" not in whole_lines:
        return {}
    try:
        table = pd.read_csv(io.BytesIO(whole_lines), dtype=str, keep_default_na=False, na_values=[""])
        table.index = table.pop("step").astype(float).astype(int)
        logged = {str(tag): column.dropna().astype(float) for tag, column in table.items()}
    except (KeyError, ValueError):
        raise UsageError(
            f"{file} is not a CSVLogger's table of numbers with a step column. Name only folders of runs."
        ) from None
    return {tag: column.to_dict() for tag, column in logged.items() if len(column)}


def _natural_order(path: Path) -> list[str | int]:
    """A sort key that puts version_2 before version_10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(path)))]
