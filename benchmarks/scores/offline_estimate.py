"""How well `estimate` ranks ten controllers on each of d3rlpy's logs, against their true returns in the simulator.

    python -m benchmarks.scores.offline_estimate --logs FOLDER      (it holds pendulum_v1.1.0.h5 and cartpole_v1.1.0.h5)

A seed draws the controllers' gains and decides the fits. A result that is stored is not measured again.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import lightning_rl as lrl
from benchmarks.peers.true_return import true_return
from benchmarks.scores.offline_rl import EPISODES, LOGS
from benchmarks.stored_runs import StoredRuns

RESULTS = Path(__file__).parent / "results" / "offline_estimate.json"
POLICIES = 10
Controller = Callable[[np.ndarray], np.ndarray]


def pendulum(rng: np.random.Generator) -> Controller:
    """Pump energy in, and balance near the top, with a limited torque."""
    stiffness, damping, pumping, torque = rng.uniform([3, 0.2, 0.05, 0.3], [15, 3, 1, 2])

    def act(seen: np.ndarray) -> np.ndarray:
        cos, sin, speed = seen.T
        energy = speed**2 / 2 + 15 * (cos - 1)
        wanted = np.where(
            cos > 0.85, -stiffness * np.arctan2(sin, cos) - damping * speed, -pumping * energy * np.sign(speed)
        )
        return wanted.clip(-torque, torque)[:, None].astype(np.float32)

    return act


def cartpole(rng: np.random.Generator) -> Controller:
    """Push to the side that a weighted sum of the observation points to."""
    gains = rng.uniform([-0.1, -0.3, 0, -0.05], [0.1, 0.3, 1, 0.2])
    return lambda seen: (seen @ gains > 0).astype(int)


def measure(logs: Path, env: str, seed: int) -> dict[str, Any]:
    rng, draw = np.random.default_rng(seed), {"Pendulum-v1": pendulum, "CartPole-v1": cartpole}[env]
    policies = {str(number): draw(rng) for number in range(POLICIES)}
    results = lrl.estimate(policies, logs / LOGS[env], seed=seed)
    rows = [x.to_dict() | {"true_return": true_return(policies[x.name], env, EPISODES)} for x in results]
    value, low, high, truth = (np.array([row[key] for row in rows]) for key in ("return", "low", "high", "true_return"))
    return {
        "rank_correlation": float(spearmanr(value, truth).statistic),
        "mean_absolute_error": float(np.abs(value - truth).mean()),
        "intervals_holding": int(((low <= truth) & (truth <= high)).sum()),
        "policies": [
            {key: row[key] for key in ("return", "low", "high", "uncovered", "trusted", "true_return")} for row in rows
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    stored = StoredRuns(RESULTS)
    for seed in given.seeds:
        for env in LOGS:
            stored.ensure({"env": env, "seed": seed}, functools.partial(measure, given.logs, env, seed))


if __name__ == "__main__":
    main()
