"""The GPU tests, and then training speed on a CUDA device beside the same machine's CPU.

    make gpu-check

It needs the library's own dependencies, pytest, hypothesis and PettingZoo. With pytest-xdist it is quicker.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch
from benchmarks.speed.hopper_log import write_hopper_shaped_data
from benchmarks.speed.rounds import RESULTS, processor, rate
from benchmarks.speed.training import fit

ROOT = Path(__file__).parents[2]
WORKLOADS = ("ppo", "sac", "decision_transformer")
LAP_SECONDS = 5
# A long run on a CPU compiles by default, so that is what a GPU has to beat.
SIDES = {"cpu": ("cpu", True), "eager": ("cuda", False), "compiled": ("cuda", True)}


def run_tests(folder: str) -> dict[str, int]:
    workers = min(12, psutil.cpu_count() or 1)
    parallel = ["--numprocesses", str(workers)] if importlib.util.find_spec("xdist") else []
    report = Path(folder, "report.xml")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-W", "ignore", f"--junitxml={report}", *parallel]
    subprocess.run([*command, "tests/test_gpu.py"], cwd=ROOT, check=False)
    counts = next(ElementTree.parse(report).iter("testsuite")).attrib
    return {name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")}


def speed(name: str, accelerator: str, compile: bool, folder: str) -> dict[str, float]:
    """Time a lap that starts at the run's first log. The rest of the time is the warm-up, with any build."""
    arguments = {}
    if name == "decision_transformer":
        model = lrl.DecisionTransformer(compile=compile)
        file = write_hopper_shaped_data(Path(folder, "data.npz"))
        data = lrl.TrajectoryDataModule(file, validation_fraction=0, seed=0)
        arguments = {"max_steps": 25_000}
    elif name == "ppo":
        model = lrl.PPO(rollout_steps=32, batch_size=2048, update_epochs=5, compile=compile)
        data = lrl.RolloutDataModule("lightning_rl/BatchedPendulum-v0", 1024, 30_000_000, seed=0)
    else:
        wide = lrl.MLP([256, 256])
        model = lrl.SAC(actor=wide, critic=wide, batch_size=256, prefill_frames=200, compile=compile)
        data = lrl.RolloutDataModule("Pendulum-v1", total_frames=100_000, seed=0)
    watch = Stopwatch(1, LAP_SECONDS)
    started = time.perf_counter()
    fit(model, data, watch, accelerator=accelerator, devices=1, **arguments)
    lap = watch.lap()
    warmup_seconds = time.perf_counter() - started - lap["seconds"]
    return {"per_second": round(rate(lap), 1), "warmup_seconds": round(warmup_seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS / "gpu.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    results = {
        "device": torch.cuda.get_device_name(),
        "processor": processor(),
        "torch": torch.__version__,
        "speed": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        results["tests"] = run_tests(folder)
        for name in WORKLOADS:
            results["speed"][name] = {side: speed(name, *how, folder) for side, how in SIDES.items()}
            args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(name, results["speed"][name], flush=True)
    sys.exit(bool(results["tests"]["failures"] + results["tests"]["errors"]))


if __name__ == "__main__":
    main()
