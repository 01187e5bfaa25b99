"""Time and memory to load a Hopper-shaped log in each format, ready to sample from.

    python -m benchmarks.speed.offline_loading [--steps 1e6 1e7] [--formats hdf5 npz pickle csv]

Each load runs in a new process. Memory is the growth of its peak resident size, over the size of the arrays that
training needs (observations, actions, rewards and two flags: 62 bytes a step).
"""

import argparse
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.speed.hopper_log import EPISODE_STEPS, random_steps
from lightning_rl.datasets import read_trajectories
from lightning_rl.datasets.fitting import infer_spaces
from lightning_rl.datasets.windows import Windows

RESULTS = Path(__file__).parent / "results" / "offline_loading.json"


def write(path: Path, kind: str, steps: int) -> int:
    arrays = random_steps(np.random.default_rng(0), steps)
    with path.open("w+b") as file:
        if kind == "hdf5":
            with h5py.File(file, "w") as content:
                content.update(arrays)
        elif kind == "npz":
            np.savez(file, **arrays)
        elif kind == "pickle":
            starts = range(0, steps, EPISODE_STEPS)
            pickle.dump([{key: value[at : at + EPISODE_STEPS] for key, value in arrays.items()} for at in starts], file)
        else:
            names = [*(f"obs_{i}" for i in range(11)), *(f"action_{i}" for i in range(3)), *list(arrays)[2:]]
            file.write(",".join(names).encode() + b"\n")
            np.savetxt(
                block := path.with_suffix(".block"), np.column_stack([a[:10_000] for a in arrays.values()]), "%.6g", ","
            )
            file.writelines([block.read_bytes()] * (steps // 10_000))
    return sum(array.nbytes for array in arrays.values())


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load(path: str) -> None:
    before, start = resident_bytes("VmRSS"), time.process_time()
    data = read_trajectories(path)
    windows = Windows(data, np.arange(data.episodes), infer_spaces(data).groups[0], 20, returns=True)
    windows.sample(64, np.random.default_rng(0))
    print(json.dumps([time.process_time() - start, resident_bytes("VmHWM") - before]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument("--formats", nargs="+", default=["hdf5", "npz", "pickle", "csv"])
    parser.add_argument("--most_csv_steps", type=float, default=1e6, help="text takes the longest by far")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(arguments.load)
        return
    rows = []
    for kind in arguments.formats:
        for steps in (int(steps) for steps in arguments.steps if kind != "csv" or steps <= arguments.most_csv_steps):
            with tempfile.TemporaryDirectory() as folder:
                size = write(Path(folder, "log"), kind, steps)
                output = subprocess.check_output([sys.executable, "-m", __spec__.name, "--load", f"{folder}/log"])
            seconds, peak = json.loads(output)
            rows.append({"format": kind, "steps": steps, "cpu_seconds": round(seconds, 2)})
            rows[-1] |= {"arrays_mb": round(size / 1e6), "peak_over_arrays": round(peak / size, 2)}
            print(rows[-1], flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
