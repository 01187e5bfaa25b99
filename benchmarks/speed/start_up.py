"""How long a compiled run and a saved policy take to start, each time in a new process. Run it on a quiet machine.

    python -m benchmarks.speed.start_up

A workload's warm-up is timed with no saved graph, and then again with the one that the first run left. The workloads
share the rest of Inductor's cache, so only the first pays for its check of the machine and its C++ headers. An eager
run follows, for its peak memory.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.speed.hopper_log import write_hopper_shaped_data
from benchmarks.speed.own_runs import python, run_own
from benchmarks.speed.settings import PEERS, WORKLOADS

RESULTS = Path(__file__).parent / "results" / "start_up.json"
ROUNDS = 3
SAVE = """
import sys, lightning as L, lightning_rl as lrl
L.Trainer(default_root_dir=sys.argv[1], accelerator="cpu").fit(lrl.PPO(), lrl.RolloutDataModule("Pendulum-v1", None, 1))
"""
ACT = "import sys, lightning_rl; lightning_rl.load_policy(sys.argv[1] + '/checkpoints/last.ckpt')([1.0, 0.0, 0.0])"


def seconds_of(code: str, *arguments: str) -> float:
    started = time.perf_counter()
    python(code, *arguments)
    return time.perf_counter() - started


def starts(name: str, cache: Path) -> dict[str, dict[str, float]]:
    """The warm-up is the time to the end of the first updates, less the time that as many later ones take."""
    shutil.rmtree(cache / "lightning_rl", ignore_errors=True)
    settings = WORKLOADS[name] | {"file": write_hopper_shaped_data(cache.parent / "log.npz")}
    settings["frames"] = settings["warmup_frames"] - settings.get("random_frames", 0)
    runs = {
        side: run_own(settings, side != "eager", TORCHINDUCTOR_CACHE_DIR=str(cache))
        for side in ("first", "saved", "eager")
    }
    return {
        side: {"warm_up": round(run["warmup_seconds"] - run["seconds"], 1), "peak_mb": round(run["peak_mb"])}
        for side, run in runs.items()
    }


def policy_start(folder: str) -> dict[str, float]:
    python(SAVE, folder)
    rounds = [(seconds_of("import torch"), seconds_of(ACT, folder)) for _ in range(ROUNDS)]
    seconds, ratio = (statistics.median(each) for each in zip(*((b, b / a) for a, b in rounds), strict=True))
    return {"seconds": round(seconds, 2), "times_import_torch": round(ratio, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[name for name in WORKLOADS if name in PEERS])
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        results["policy"] = policy_start(f"{folder}/run")
        for name in args.workloads:
            results[name] = starts(name, Path(folder, "cache"))
            args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
