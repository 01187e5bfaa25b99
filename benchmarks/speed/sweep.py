"""The time that four seeds take side by side, as a share of their time one after another.

    python -m benchmarks.speed.sweep

Each side is the whole `lightning-rl sweep` command, from its start to its table, with `--jobs 1` or `--jobs 2`. One job
imports the library only once, so it is a harder baseline than four `fit` commands. Threads are left at their default.
The machine needs two idle cores, and a busy one is refused.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RESULT = Path(__file__).parent / "results" / "sweep.json"
RECIPE, SEEDS = "ppo/pendulum", ["1", "2", "3", "4"]
MOST_BUSY_PERCENT = 10


def measure(jobs: int, frames: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lightning_rl", "sweep", "--config", RECIPE, "--seeds", *SEEDS, "--json"]
        command += ["--jobs", str(jobs), "--data.total_frames", str(frames), "--trainer.default_root_dir", folder]
        variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        started = time.perf_counter()
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=variables)
        seconds = time.perf_counter() - started
    runs = json.loads(output.stdout)["groups"][0]["runs"]
    return {"seconds": round(seconds, 1)} | {name: [run[name] for run in runs] for name in ("cpu_seconds", "score")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=80_000, help="the length of each run")
    parser.add_argument("--trial", action="store_true", help="run on a busy machine too, and keep no result")
    args = parser.parse_args()
    frames = args.frames
    if not args.trial and (busy := psutil.cpu_percent(interval=2)) > MOST_BUSY_PERCENT:
        sys.exit(f"The cores are {busy:.0f}% busy, so the times would mean nothing.")
    together, in_turn = measure(2, frames), measure(1, frames)  # A cold disk cache counts against the two jobs.
    if together["score"] != in_turn["score"]:
        sys.exit(f"The number of jobs changed the scores: {together['score']} and {in_turn['score']}.")
    share = round(together["seconds"] / in_turn["seconds"], 3)
    result = {"recipe": RECIPE, "frames": frames, "one_job": in_turn, "two_jobs": together, "share": share}
    if not args.trial:
        RESULT.write_text(json.dumps(result, indent=1) + "\n")
    print(f"One job: {in_turn['seconds']} s. Two jobs: {together['seconds']} s, or {share:.2f} of the time.")


if __name__ == "__main__":
    main()
