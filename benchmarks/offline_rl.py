"""IQL and TD3BC beside d3rlpy, on d3rlpy's own logs, with the true return from the simulator.

    python benchmarks/offline_rl.py scores --logs FOLDER     (it holds pendulum_v1.1.0.h5 and cartpole_v1.1.0.h5)
    python benchmarks/offline_rl.py speed --logs FOLDER      (on an idle machine)

Each run's result is stored as it ends, and a run that is stored is not made again. A score is that of the last weights.
"""

import argparse
import functools
import time
from pathlib import Path

import lightning as L
from peer_runs import run_peer
from peers.true_return import true_return
from stored_runs import StoredRuns, quiet_trainer

import lightning_rl as lrl

LOGS = {"Pendulum-v1": "pendulum_v1.1.0.h5", "CartPole-v1": "cartpole_v1.1.0.h5"}
OURS = {"Pendulum-v1": ("IQL", "TD3BC", "BC"), "CartPole-v1": ("IQL", "BC")}
THEIRS = {"Pendulum-v1": ("IQL", "TD3PlusBC"), "CartPole-v1": ("DiscreteCQL",)}
EPISODES, WARMUP_UPDATES = 100, 200


class CPUClock(L.Callback):
    """Counts the updates in a second of CPU time, from the end of the warm-up to the last update."""

    def __init__(self) -> None:
        self.marks: list[tuple[int, float]] = []

    def on_train_batch_end(self, trainer: L.Trainer, model: lrl.Algorithm, *_: object) -> None:
        if model.updates >= WARMUP_UPDATES:
            self.marks[1:] = [(model.updates, time.process_time())]

    @property
    def rate(self) -> float:
        (first, started), (last, ended) = self.marks
        return (last - first) / (ended - started)


def ours(logs: Path, env: str, algorithm: str, updates: int, seed: int, **arguments: object) -> dict[str, float]:
    model, clock = getattr(lrl, algorithm)(**arguments), CPUClock()
    data = lrl.TrajectoryDataModule(logs / LOGS[env], validation_fraction=0, seed=seed, updates_per_epoch=updates)
    quiet_trainer(max_steps=updates, callbacks=[clock]).fit(model, data)
    return {"return": true_return(model.policy(), env, EPISODES), "updates_per_cpu_second": clock.rate}


def theirs(logs: Path, peers: Path, **settings: object) -> dict[str, float]:
    fixed = {"file": str(logs / LOGS[settings["env"]]), "episodes": EPISODES, "warmup_updates": WARMUP_UPDATES}
    return run_peer("run_d3rlpy_offline", settings | fixed, peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("scores", "speed"))
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--peers", type=Path, default=Path("runs/peers"), help="where d3rlpy is installed")
    parser.add_argument("--libraries", nargs="+", default=["lightning_rl", "d3rlpy"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, help="by default 3,000 for scores and 1,000 for speed")
    given = parser.parse_args()
    speed = given.task == "speed"
    # For speed, the networks and batches have the size of d3rlpy's, and the update is compiled.
    equal = {"actor": lrl.MLP((256, 256)), "critic": lrl.MLP((256, 256)), "batch_size": 256, "compile": True}
    libraries = {
        "lightning_rl": (OURS, functools.partial(ours, given.logs, **equal if speed else {})),
        "d3rlpy": (THEIRS, functools.partial(theirs, given.logs, given.peers)),
    }
    stored, updates = StoredRuns(f"offline_rl_{given.task}"), given.updates or (1000 if speed else 3000)
    for seed in given.seeds:
        for library in given.libraries:
            algorithms, measure = libraries[library]
            for env in ["Pendulum-v1"] if speed else LOGS:
                for algorithm in [name for name in algorithms[env] if not (speed and name == "BC")]:
                    run = {"env": env, "algorithm": algorithm, "updates": updates, "seed": seed}
                    kept = "updates_per_cpu_second" if speed else "return"
                    stored.ensure({"library": library, **run}, functools.partial(measure, **run), only=kept)


if __name__ == "__main__":
    main()
