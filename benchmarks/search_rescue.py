"""Whether `--search default` rescues PPO on Pendulum from a bad rate and discount.

    python -m benchmarks.search_rescue

The search trains on seed 0. The bad settings and the winner are then both trained on seeds 1, 2 and 3.
"""

import argparse
import json
from pathlib import Path

import lightning_rl as lrl

RESULT = Path(__file__).parent / "results" / "search_rescue.json"
RECIPE, BAD = "ppo/pendulum", {"model.lr": 1e-5, "model.gamma": 0.5, "data.total_frames": 100_000}
TRIALS, SEEDS, EPISODES = 12, [1, 2, 3], 200


def scores(report: dict) -> dict:
    (group,) = report["groups"]
    return {"mean": group["mean"], "seeds": {run["seed"]: run.get("score") for run in group["runs"]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/search_rescue"), help="where the run folders go")
    parser.add_argument("--jobs", type=int, default=1, help="with more than one, the trials depend on timing")
    args = parser.parse_args()
    shared = {"episodes": EPISODES, "jobs": args.jobs, "folder": args.runs}
    after = lrl.sweep(RECIPE, BAD, search="default", trials=TRIALS, final_seeds=SEEDS, **shared)
    before = lrl.sweep(RECIPE, BAD, seeds=SEEDS, **shared)
    result = {"recipe": RECIPE, "bad": BAD, "episodes": EPISODES, "before": scores(before), "after": scores(after)}
    result |= {name: after["search"][name] for name in ("best", "trials")}
    RESULT.write_text(json.dumps(result, indent=1) + "\n")
    print(f"Before: {result['before']}\nAfter: {result['after']}")


if __name__ == "__main__":
    main()
