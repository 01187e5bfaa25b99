"""PPO's frames per second on two CPU ranks, compiled and eager, taking turns. Run it on a quiet machine.

torchrun --master_addr 127.0.0.1 --nproc_per_node 2 -m benchmarks.speed.ddp
"""

import json
import os
import statistics
from pathlib import Path

import torch

from benchmarks.speed.settings import WORKLOADS
from benchmarks.speed.training import ours

RESULTS = Path(__file__).parent / "results" / "ddp.json"
ROUNDS = 3


def main() -> None:
    torch.set_num_threads(1)
    ranks, results = int(os.environ["WORLD_SIZE"]), {}
    for name in ("ppo_pendulum", "ppo_hopper"):
        sides = {"eager": False, "compiled": True}
        rounds = [{side: ours(WORKLOADS[name], on, ranks) for side, on in sides.items()} for _ in range(ROUNDS)]
        results[name] = [{side: round(x["frames"] / x["seconds"]) for side, x in each.items()} for each in rounds]
    if os.environ["RANK"] == "0":
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        for name, rates in results.items():
            ratios = [each["compiled"] / each["eager"] for each in rates]
            print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times eager")


if __name__ == "__main__":
    main()
