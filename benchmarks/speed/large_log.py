"""Private memory while a log that is too large to hold is converted and trained on.

    python -m benchmarks.speed.large_log [--gigabytes 4] [--formats hdf5 parquet] [--models BC IQL DecisionTransformer]

The log has Hopper's shape, and its size is that of its arrays. Each run is a new `lightning-rl fit` with default
settings. The first run on a file converts it, and the others map that conversion. Private memory is the peak of Linux's
RssAnon, read every 10 ms, and includes the imports. Mapped pages are not private: the kernel shares and evicts them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.hopper_log import EPISODE_STEPS, random_steps

RESULTS = Path(__file__).parent / "results" / "large_log.json"
STEP_BYTES, BLOCK_STEPS, UPDATES = 62, 500_000, 200


def blocks(steps: int) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    generator = np.random.default_rng(0)
    for start in range(0, steps, BLOCK_STEPS):
        yield start, random_steps(generator, BLOCK_STEPS)


def write_hdf5(path: Path, steps: int) -> None:
    with h5py.File(path, "w") as file:
        for start, arrays in blocks(steps):
            for name, array in arrays.items():
                file.require_dataset(name, (steps, *array.shape[1:]), array.dtype)[start : start + len(array)] = array


def write_parquet(path: Path, steps: int) -> None:
    """Write a folder of files with a column for each number, and with episode ids and step numbers."""
    path.mkdir()
    for start, arrays in blocks(steps):
        columns = [pd.DataFrame(arrays.pop(name)).add_prefix(f"{name}_") for name in ("observations", "actions")]
        episode, step = np.divmod(start + np.arange(BLOCK_STEPS), EPISODE_STEPS)
        table = pd.concat(columns, axis="columns").assign(**arrays, episode=episode, step=step)
        pq.write_table(pa.Table.from_pandas(table), path / f"{start}.parquet", use_dictionary=False)


def fit(model: str, log: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "lightning_rl", "fit", "--model", model, "--data.source", str(log)]
    command += [f"--trainer.max_steps={UPDATES}", f"--data.updates_per_epoch={UPDATES}", "--trainer.accelerator=cpu"]
    command += [f"--trainer.default_root_dir={log.parent / 'runs'}", "--trainer.enable_progress_bar=false"]
    before, peak = os.times(), 0
    environment = os.environ | {"XDG_CACHE_HOME": f"{log}-cache"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{model} failed.")
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return {"private_gb": round(peak / 1e9, 2), "cpu_seconds": round(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--formats", nargs="+", choices=["hdf5", "parquet"], default=["hdf5", "parquet"])
    parser.add_argument("--models", nargs="+", default=["BC", "IQL", "DecisionTransformer"])
    arguments = parser.parse_args()
    steps = BLOCK_STEPS * int(np.ceil(arguments.gigabytes * 1e9 / STEP_BYTES / BLOCK_STEPS))
    rows = []
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            {"hdf5": write_hdf5, "parquet": write_parquet}[kind](Path(folder, "log"), steps)
            for index, model in enumerate(arguments.models):
                rows.append({"format": kind, "steps": steps, "arrays_gb": round(steps * STEP_BYTES / 1e9, 2)})
                rows[-1] |= {"model": model, "converts": index == 0, **fit(model, Path(folder, "log"))}
                print(rows[-1], flush=True)
    RESULTS.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
