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
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

import lightning_rl as lrl
from benchmarks.speed.hopper_log import write_hopper_shaped_data
from benchmarks.speed.training import Stopwatch, fit

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).parent / "results" / "gpu.json"
# The frames, or offline the updates, that warm up, and those that are timed after them.
SIZES = {"ppo": (2 * 32 * 1024, 8 * 32 * 1024), "sac": (400, 800), "decision_transformer": (10, 40)}


def run_tests(folder: str) -> dict[str, int]:
    workers = min(12, psutil.cpu_count() or 1)
    parallel = ["--numprocesses", str(workers)] if importlib.util.find_spec("xdist") else []
    report = Path(folder, "report.xml")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-W", "ignore", f"--junitxml={report}", *parallel]
    subprocess.run([*command, "tests/test_gpu.py"], cwd=ROOT, check=False)
    counts = next(ElementTree.parse(report).iter("testsuite")).attrib
    return {name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")}


def speed(name: str, accelerator: str, compile: bool, folder: str) -> dict[str, float]:
    start = SIZES[name][0]
    end = sum(SIZES[name])
    limits = {}
    if name == "decision_transformer":
        model, limits = lrl.DecisionTransformer(compile=compile), {"max_steps": end}
        file = write_hopper_shaped_data(Path(folder, "data.npz"))
        data = lrl.TrajectoryDataModule(file, validation_fraction=0, updates_per_epoch=start, seed=0)
    elif name == "ppo":
        model = lrl.PPO(rollout_steps=32, batch_size=2048, update_epochs=5, compile=compile)
        data = lrl.RolloutDataModule("lightning_rl/BatchedPendulum-v0", 1024, end, seed=0, frames_per_epoch=start)
    else:
        wide = lrl.MLP([256, 256])
        model = lrl.SAC(actor=wide, critic=wide, batch_size=256, prefill_frames=200, compile=compile)
        data = lrl.RolloutDataModule("Pendulum-v1", total_frames=end, frames_per_epoch=start, seed=0)
    watch = Stopwatch()
    fit(model, data, accelerator=accelerator, devices=1, callbacks=[watch], **limits)
    times = watch.result(start, end)
    return {
        "per_second": round(times["frames"] / times["seconds"], 1),
        "warmup_seconds": round(times["warmup_seconds"], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "speed": {}}
    with tempfile.TemporaryDirectory() as folder:
        results["tests"] = run_tests(folder)
        for name in SIZES:
            sides = {"cpu": ("cpu", False), "eager": ("cuda", False), "compiled": ("cuda", True)}
            results["speed"][name] = {side: speed(name, *how, folder) for side, how in sides.items()}
            args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(name, results["speed"][name], flush=True)
    sys.exit(bool(results["tests"]["failures"] + results["tests"]["errors"]))


if __name__ == "__main__":
    main()
