"""What is particular to RLlib's files: batches of steps, and columns that are packed into text."""

import base64
from collections.abc import Mapping
from typing import Any

from lightning_rl.datasets.columns import count_known, format_columns
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.pickles import loads_plain

PACKED_COLUMNS = ("obs", "new_obs", "actions")  # Those whose cells may be packed in a table of steps.
_PACKED = "BCJNG"  # How an LZ4 frame starts in base64.
_PIECE = 2**16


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
