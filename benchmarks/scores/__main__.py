"""Sweep recipes over seeds, and keep every seed's score on fresh episodes and its curve.

    python -m benchmarks.scores ppo/hopper mappo/speaker_listener --seeds 1 2 3 --jobs 2

A seed that has a result is skipped, and a run that was stopped is resumed. A result file belongs to one set of
settings, so changing a recipe starts its file anew. Seed 0 is for tuning and is never reported.
"""

import argparse
from pathlib import Path

from benchmarks.scores.recipes import RESULTS, VARIANTS, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="+", help=f"recipes, or {', '.join(VARIANTS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds train at once")
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    for name in args.experiments:
        measure(name, args.seeds, args.jobs, args.runs, args.results)


if __name__ == "__main__":
    main()
