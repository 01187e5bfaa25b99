"""Parquet files, read a few row groups at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.rllib import unpack_cells
from lightning_rl.datasets.rows import Table

if TYPE_CHECKING:
    from pandas import DataFrame

BATCH_VALUES = 2**22
_INDEX = "__index_level_0__"  # What pandas calls an index that has no name.


def parquet_table(path: Path, options: ReadOptions) -> Table:
    """Describe a file."""
    return Table("Parquet", lambda: _frames(path, options))


def _frames(path: Path, options: ReadOptions) -> Iterator["DataFrame"]:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
            values = sum(max(chunk.num_values, chunk.total_uncompressed_size // 8) for chunk in chunks)
            start = 0
            for batch in file.iter_batches(max(1, BATCH_VALUES * file.metadata.num_rows // max(values, 1))):
                frame = batch.to_pandas(ignore_metadata=True).set_axis(pd.RangeIndex(start, start + len(batch)))
                if _INDEX in frame and frame[_INDEX].dtype.kind == "M" and "timestamp" not in frame:
                    frame = frame.rename(columns={_INDEX: "timestamp"})
                yield unpack_cells(frame.drop(columns=_INDEX, errors="ignore"), options)
                start += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise Unreadable(f"the Parquet file is cut off or damaged ({error})") from None
