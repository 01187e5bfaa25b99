"""What a frame costs with today's defaults, as a multiple of its cost with those that a stored run of the release has.

    python -m benchmarks.speed.default_cost

Both sides run today's code, in this process and on one thread, in a cheap env.
"""

import logging
import warnings
from functools import partial

import torch

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch
from benchmarks.speed import rounds
from benchmarks.speed.features import LAP_SECONDS, PREFILL_FRAMES, TOTAL_FRAMES
from benchmarks.speed.rounds import Sides, repeat
from benchmarks.speed.settings import DEFAULT_COSTS
from benchmarks.speed.tables import default_cost_table
from benchmarks.speed.training import fit
from lightning_rl.arguments import rebuild
from lightning_rl.checkpoints.migrations import with_earlier_defaults


def lap(name: str, earlier: bool, compile: bool) -> dict[str, float]:
    algorithm = getattr(lrl, name)
    given = {"compile": compile} | ({"prefill_frames": PREFILL_FRAMES} if algorithm.off_policy else {})
    stored = with_earlier_defaults({"init_args": {}}, algorithm)
    model = rebuild(algorithm, stored, given) if earlier else algorithm(**given)
    watch = Stopwatch(1, LAP_SECONDS)
    fit(model, lrl.RolloutDataModule(DEFAULT_COSTS[name], total_frames=TOTAL_FRAMES, seed=0), watch)
    return watch.lap()


def sides_of(name: str) -> Sides:
    return {
        f"{defaults}_{how}": repeat(partial(lap, name, defaults == "earlier", how == "compiled"))
        for how in ("eager", "compiled")
        for defaults in ("earlier", "present")
    }


def main() -> None:
    args = rounds.make_parser(description=__doc__, rows=DEFAULT_COSTS, results="default_cost").parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(default_cost_table(rounds.measure(args, DEFAULT_COSTS, sides_of)))


if __name__ == "__main__":
    main()
