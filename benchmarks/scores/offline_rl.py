"""IQL and TD3BC beside d3rlpy, on d3rlpy's own logs, with the true return from the simulator.

    python -m benchmarks.scores.offline_rl --logs FOLDER     (it holds pendulum_v1.1.0.h5 and cartpole_v1.1.0.h5)

Each run's result is stored as it ends, and a run that is stored is not made again. A score is that of the last weights.
"""

import argparse
import functools
import itertools
from pathlib import Path

import lightning_rl as lrl
from benchmarks.peers import run_peer
from benchmarks.peers.true_return import true_return
from benchmarks.stored_runs import StoredRuns, quiet_trainer

RESULTS = Path(__file__).parent / "results" / "offline_rl.json"
LOGS = {"Pendulum-v1": "pendulum_v1.1.0.h5", "CartPole-v1": "cartpole_v1.1.0.h5"}
OURS = {"Pendulum-v1": ("IQL", "TD3BC", "BC"), "CartPole-v1": ("IQL", "BC")}
THEIRS = {"Pendulum-v1": ("IQL", "TD3PlusBC"), "CartPole-v1": ("DiscreteCQL",)}
EPISODES = 100


def ours(logs: Path, env: str, algorithm: str, updates: int, seed: int) -> dict[str, float]:
    model = getattr(lrl, algorithm)()
    data = lrl.TrajectoryDataModule(logs / LOGS[env], validation_fraction=0, seed=seed, updates_per_epoch=updates)
    quiet_trainer(max_steps=updates).fit(model, data)
    return {"return": true_return(model.policy(), env, EPISODES)}


def theirs(logs: Path, peers: Path, **settings: object) -> dict[str, float]:
    fixed = {"file": str(logs / LOGS[settings["env"]]), "episodes": EPISODES}
    return run_peer("run_d3rlpy_offline", settings | fixed, peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where d3rlpy is installed")
    parser.add_argument("--libraries", nargs="+", default=["lightning_rl", "d3rlpy"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=3000)
    given = parser.parse_args()
    libraries = {
        "lightning_rl": (OURS, functools.partial(ours, given.logs)),
        "d3rlpy": (THEIRS, functools.partial(theirs, given.logs, given.peers)),
    }
    stored = StoredRuns(RESULTS)
    for seed, library, env in itertools.product(given.seeds, given.libraries, LOGS):
        algorithms, measure = libraries[library]
        for algorithm in algorithms[env]:
            run = {"env": env, "algorithm": algorithm, "updates": given.updates, "seed": seed}
            stored.ensure({"library": library, **run}, functools.partial(measure, **run))


if __name__ == "__main__":
    main()
