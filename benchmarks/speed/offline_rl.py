"""The updates that compiled IQL and TD3BC make in a CPU second, beside d3rlpy's. Run it on a quiet machine.

    python -m benchmarks.speed.offline_rl --logs FOLDER     (it holds pendulum_v1.1.0.h5)

Our networks and batches have the size of d3rlpy's. A run that is stored is not made again.
"""

import argparse
import functools
from pathlib import Path

import lightning_rl as lrl
from benchmarks.scores.offline_rl import LOGS, WARMUP_UPDATES, theirs
from benchmarks.speed.training import Stopwatch, fit
from benchmarks.stored_runs import StoredRuns

RESULTS = Path(__file__).parent / "results" / "offline_rl.json"
ENV = "Pendulum-v1"
UPDATES = 1000


def ours(logs: Path, env: str, algorithm: str, updates: int, seed: int) -> dict[str, float]:
    wide = lrl.MLP((256, 256))
    model = getattr(lrl, algorithm)(actor=wide, critic=wide, batch_size=256, compile=True)
    data = lrl.TrajectoryDataModule(
        logs / LOGS[env], validation_fraction=0, seed=seed, updates_per_epoch=WARMUP_UPDATES
    )
    watch = Stopwatch()
    fit(model, data, max_steps=updates, callbacks=[watch])
    times = watch.result(WARMUP_UPDATES, updates)
    return {"updates_per_cpu_second": times["frames"] / times["cpu_seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where d3rlpy is installed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    libraries = {
        "lightning_rl": (("IQL", "TD3BC"), functools.partial(ours, given.logs)),
        "d3rlpy": (("IQL", "TD3PlusBC"), functools.partial(theirs, given.logs, given.peers)),
    }
    stored = StoredRuns(RESULTS)
    for seed in given.seeds:
        for library, (algorithms, measure) in libraries.items():
            for algorithm in algorithms:
                run = {"env": ENV, "algorithm": algorithm, "updates": UPDATES, "seed": seed}
                stored.ensure({"library": library, **run}, functools.partial(measure, **run), "updates_per_cpu_second")


if __name__ == "__main__":
    main()
