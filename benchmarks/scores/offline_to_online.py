"""From d3rlpy's Pendulum log into the env: SAC with and without demonstrations, and IQL going on online.

    python -m benchmarks.scores.offline_to_online --logs FOLDER      (it holds pendulum_v1.1.0.h5)

Every curve is the true return over the same episodes. A run that is stored is not made again.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import lightning as L

import lightning_rl as lrl
from benchmarks.peers.true_return import true_return
from benchmarks.scores.offline_rl import LOGS
from benchmarks.stored_runs import StoredRuns, quiet_trainer

RESULTS = Path(__file__).parent / "results" / "offline_to_online.json"
ENV, EPISODES, GOAL = "Pendulum-v1", 50, -250
OFFLINE_UPDATES, FRAMES_PER_POINT, IQL_FRAMES, MOST_SAC_FRAMES = 3000, 250, 3000, 20_000


class Curve(L.Callback):
    """Keeps the return at each epoch's end by frames, and stops the run once it reaches `goal`."""

    def __init__(self, goal: float = float("inf")) -> None:
        self.goal, self.returns = goal, dict[int, float]()

    def on_train_epoch_end(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        self.returns[model.frames] = true_return(model.policy(), ENV, EPISODES)
        trainer.should_stop = self.returns[model.frames] >= self.goal


def online(model: lrl.Algorithm, curve: Curve, frames: int, seed: int, log: Path | None) -> dict[int, float]:
    data = lrl.RolloutDataModule(ENV, None, frames, seed, frames_per_epoch=FRAMES_PER_POINT, demonstrations=log)
    quiet_trainer(callbacks=[curve], limit_val_batches=0).fit(model, data)
    return curve.returns


def sac(log: Path | None, seed: int) -> dict[str, Any]:
    curve = online(lrl.SAC(), Curve(GOAL), MOST_SAC_FRAMES, seed, log)
    return {"frames_to_goal": next((frames for frames, value in curve.items() if value >= GOAL), None), "curve": curve}


def iql(log: Path, seed: int) -> dict[str, Any]:
    data = lrl.TrajectoryDataModule(log, ENV, seed=seed, updates_per_epoch=OFFLINE_UPDATES)
    quiet_trainer(max_steps=OFFLINE_UPDATES, limit_val_batches=0).fit(model := lrl.IQL(), data)
    before = true_return(model.policy(), ENV, EPISODES)
    curve = online(model, Curve(), IQL_FRAMES, seed, log)
    return {"offline_return": before, "lowest_return": min(curve.values()), "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", choices=("sac_demonstrations", "sac", "iql"), help="by default all")
    given = parser.parse_args()
    stored = StoredRuns(RESULTS)
    log = given.logs / LOGS[ENV]
    runs = {"sac_demonstrations": (sac, log), "sac": (sac, None), "iql": (iql, log)}
    for seed in given.seeds:
        for name in given.runs or runs:
            stored.ensure({"run": name, "seed": seed}, functools.partial(*runs[name], seed))


if __name__ == "__main__":
    main()
