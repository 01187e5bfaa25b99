"""The time and memory that small but awkward tables take to read, for docs/offline-results.md. It needs Linux.

    python -m benchmarks.speed.table_costs [--only TEXT] [--other FOLDER]

Each input is written once, and `inspect`'s work is done on it in a process that may map 3 GB and compute for 30 s.
`--other` names a checkout of another version, which is measured beside this one. Seconds are CPU seconds after the
imports, and memory is the peak of the whole process.
"""

import argparse
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

MOST_BYTES, MOST_SECONDS = 3 * 10**9, 30
WORDS = [f"item {number}" for number in range(1000)]


def step(row: int, **more: object) -> dict[str, object]:
    return {"obs": row / 7, "action": row % 3, "reward": 1.0, "done": row % 50 == 49} | more


def steps(rows: int, observations: int = 1) -> pd.DataFrame:
    values = np.random.default_rng(0).normal(size=(rows, observations)).round(4)
    rest = pd.DataFrame({"action": np.arange(rows) % 3, "reward": 1.0, "done": np.arange(rows) % 50 == 49})
    return pd.concat([pd.DataFrame(values).add_prefix("obs_"), rest], axis="columns")


def lines(path: Path, records: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def repeated_text(path: Path, name: str, place: int, text: str = "x" * 1400) -> None:
    table = pa.Table.from_pandas(steps(10**6).assign(obs_0=0.5))
    column = pa.DictionaryArray.from_arrays(np.zeros(10**6, np.int32), [text])
    pq.write_table(table.add_column(place, name, column), path, compression="zstd", store_schema=False)


def categories(path: Path) -> None:
    steps(10**6).assign(obs_0=pd.Categorical.from_codes(np.arange(10**6) % 1000, WORDS)).to_parquet(path)


def wide(path: Path, columns: int, kind: str = "csv", prefix: str = "obs_") -> None:
    table = steps(20, columns).rename(columns=lambda name: name if name == "obs_0" else name.replace("obs_", prefix))
    save(table, path, kind)


def save(table: pd.DataFrame, path: Path, kind: str) -> None:
    if kind == "jsonl":
        table.to_json(path, orient="records", lines=True)
    elif kind == "frame":
        table.to_pickle(path)
    else:
        getattr(table, f"to_{kind}")(path, index=False)


def long_time(path: Path, kind: str) -> None:
    save(steps(3).drop(columns="done").assign(time="a" * 200_000, episode=0), path, kind)


def nested(path: Path, name: str, opening: str, closing: str) -> None:
    path.write_text((json.dumps(step(0, **{name: "@"})).replace('"@"', opening * 900 + "1" + closing * 900) + "\n") * 3)


def small_files(path: Path, kind: str, count: int = 5000) -> None:
    path.mkdir()
    save(steps(20, 4), path / f"0.{kind}", kind)
    for number in range(1, count):
        (path / f"{number}.{kind}").write_bytes((path / f"0.{kind}").read_bytes())


def new_keys(within: Callable[[dict[str, int]], dict[str, Any]]) -> list[dict[str, object]]:
    return [step(row, **within({f"key_{row}": 1})) for row in range(30_000)]


def in_info(keys: dict[str, int]) -> dict[str, Any]:
    return {"info": keys}


def batches(path: Path) -> None:
    batch = {"type": "SampleBatch", "obs": [[0.5]], "actions": [1], "rewards": [1.0]}
    lines(path, (batch | {"eps_id": [row], f"key_{row}": [1]} for row in range(30_000)))


def episodes(path: Path) -> None:
    episode = {"observations": [[0.5], [1.5]], "actions": [1, 0], "rewards": [1.0, 1.0]}
    lines(path, (episode | {f"key_{row}": 1} for row in range(30_000)))


INPUTS: dict[str, Callable[[Path], object]] = {
    "JSON lines, a new key in `info` on each of 30,000": lambda path: lines(path, new_keys(in_info)),
    "JSON lines, a new key on each of 30,000": lambda path: lines(path, new_keys(dict)),
    "A JSON list of those": lambda path: path.write_text(json.dumps(new_keys(dict))),
    "A pickled list of those": lambda path: path.write_bytes(pickle.dumps(new_keys(dict))),
    "A DataFrame with those in `info`": lambda path: save(pd.DataFrame(new_keys(in_info)), path, "frame"),
    "RLlib batches, a new key in each of 30,000": batches,
    "JSON lines of episodes, a new key in each of 30,000": episodes,
    "Parquet, 1,000 categories in 1M rows": categories,
    "Parquet, an unused long text in 1M rows": partial(repeated_text, name="remark", place=4),
    "Parquet, that text in the first column": partial(repeated_text, name="remark", place=0),
    "Parquet, 200 kB under `time` in 1M rows": partial(repeated_text, name="time", place=4, text="a" * 200_000),
    "Parquet, 200 kB as the id of 1M rows": partial(repeated_text, name="episode", place=4, text="a" * 200_000),
    "CSV, 500 columns": partial(wide, columns=500),
    "CSV, 5,000 columns": partial(wide, columns=5000),
    "CSV, 100,000 columns": partial(wide, columns=100_000),
    "CSV, 100,000 unused columns": partial(wide, columns=100_000, prefix="other_"),
    "Parquet, 5,000 columns": partial(wide, columns=5000, kind="parquet"),
    "JSON lines, 5,000 columns": partial(wide, columns=5000, kind="jsonl"),
    "A DataFrame, 5,000 columns": partial(wide, columns=5000, kind="frame"),
    "A DataFrame, 100,000 columns": partial(wide, columns=100_000, kind="frame"),
    "CSV, 200 kB under `time`": partial(long_time, kind="csv"),
    "JSON lines, 200 kB under `time`": partial(long_time, kind="jsonl"),
    "JSON lines, an action of lists 900 deep": partial(nested, name="action", opening="[", closing="]"),
    "JSON lines, an observation of dicts 900 deep": partial(nested, name="obs", opening='{"a":', closing="}"),
    "JSON lines, `info` 900 deep": partial(nested, name="info", opening='{"a":', closing="}"),
    "5,000 CSV files of 20 rows": partial(small_files, kind="csv"),
    "2,000 Parquet files of 20 rows": partial(small_files, kind="parquet", count=2000),
    "2,000 files of 20 JSON lines": partial(small_files, kind="jsonl", count=2000),
}
PANDAS = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".jsonl": partial(pd.read_json, lines=True)}


def measure(name: str, path: Path, reader: str) -> None:
    """Read one input under the limits, and print how that went."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    from lightning_rl.datasets import ReadOptions, read_trajectories
    from lightning_rl.datasets.summary import summarize_data
    from lightning_rl.errors import UsageError

    source = pd.read_pickle(path) if "DataFrame" in name else path
    options = ReadOptions(categories={"obs_0": []} if "categories" in name else None)
    start = time.process_time()
    try:
        if reader == "pandas":
            pd.concat([PANDAS[file.suffix](file) for file in path.iterdir()])
        else:
            summarize_data(read_trajectories(source, options))
        outcome = "read"
    except UsageError as error:
        outcome = "refused"
        print(error, file=sys.stderr)
    except (MemoryError, RecursionError) as error:
        outcome = "out of memory" if isinstance(error, MemoryError) else "`RecursionError`"
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"{outcome}, {time.process_time() - start:.1f} s, {int(peak) / 1000:.0f} MB")


def in_subprocess(name: str, path: Path, checkout: Path, reader: str = "ours") -> str:
    environment = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(path.parent), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--measure", name, str(path), reader]
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    return run.stdout.strip() or "killed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a text that the inputs' names must hold")
    parser.add_argument("--other", type=Path)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        name, path, reader = args.measure
        measure(name, Path(path), reader)
        return
    checkouts = [Path(__file__).resolve().parents[2], *filter(None, [args.other])]
    for name in (name for name in INPUTS if args.only in name):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "log")
            INPUTS[name](path)
            cells = [in_subprocess(name, path, checkout) for checkout in checkouts]
            if path.is_dir():
                cells.append("pandas: " + in_subprocess(name, path, checkouts[0], "pandas"))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
