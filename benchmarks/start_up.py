"""How long a compiled run and a saved policy take to start, each time in a new process. Run it on a quiet machine.

    python -m benchmarks.start_up

A workload's warm-up is timed with no saved graph, and then again with the one that the first run left. The workloads
share the rest of Inductor's cache, so only the first pays for its check of the machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed_settings import PEERS, WORKLOADS

RESULTS = Path(__file__).parent / "results" / "start_up.json"
ROUNDS = 3
# The warm-up is the time to the end of the first updates, less the time that as many later ones take.
WARM_UP = """
import json, sys
from benchmarks import speed
settings = speed.WORKLOADS[sys.argv[1]] | {"file": speed.write_hopper_shaped_data(speed.Path(sys.argv[2], "log.npz"))}
result = speed.ours(settings | {"frames": settings["warmup_frames"]}, compile=True)
print(result["warmup_seconds"] - result["seconds"])
"""
SAVE = """
import sys, lightning as L, lightning_rl as lrl
L.Trainer(default_root_dir=sys.argv[1], accelerator="cpu").fit(lrl.PPO(), lrl.RolloutDataModule("Pendulum-v1", None, 1))
"""
ACT = "import sys, lightning_rl; lightning_rl.load_policy(sys.argv[1] + '/checkpoints/last.ckpt')([1.0, 0.0, 0.0])"


def python(code: str, *arguments: str, **variables: str) -> tuple[str, float]:
    started, variables = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run([sys.executable, "-c", code, *arguments], env=variables, capture_output=True, text=True)
    if result.returncode or "compile=True is ignored" in result.stderr:
        sys.exit(result.stderr)
    return result.stdout, time.perf_counter() - started


def warm_ups(name: str, cache: Path) -> list[float]:
    for own in ("lightning_rl", "fxgraph", "aotautograd"):
        shutil.rmtree(cache / own, ignore_errors=True)
    outputs = [python(WARM_UP, name, str(cache.parent), TORCHINDUCTOR_CACHE_DIR=str(cache))[0] for _ in range(2)]
    return [round(float(output.split()[-1]), 1) for output in outputs]


def policy_start(folder: str) -> dict[str, float]:
    python(SAVE, folder)
    rounds = [(python("import torch")[1], python(ACT, folder)[1]) for _ in range(ROUNDS)]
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
            results[name] = warm_ups(name, Path(folder, "cache"))
            args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
