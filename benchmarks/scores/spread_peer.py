"""Train BenchMARL's MAPPO with the settings of a GRU simple_spread recipe, as an independent check of its score.

    python -m benchmarks.scores.spread_peer mappo/simple_spread_discrete_gru --seeds 1 2

BenchMARL is installed from PyPI into its own environment under --peers, unless it is there.
"""

import argparse
import functools
from pathlib import Path

from benchmarks.peers import run_peer
from benchmarks.stored_runs import StoredRuns
from lightning_rl.settings.config_files import read_config

RESULTS = Path(__file__).parent / "results" / "spread_peer.json"
RECIPES = [f"mappo/simple_spread_{kind}_gru" for kind in ("discrete", "continuous")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    given = parser.parse_args()
    config = read_config(given.recipe)
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    for seed in given.seeds:
        settings = {"model": model, "data": data, "seed": seed}
        measure = functools.partial(run_peer, "run_benchmarl_spread", settings, given.peers)
        StoredRuns(RESULTS).ensure({"recipe": given.recipe} | settings, measure)


if __name__ == "__main__":
    main()
