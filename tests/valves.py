"""A small table of a heating valve's log, and its DataModule."""

import numpy as np
import pandas as pd

import lightning_rl as lrl


def table(episodes=10, seed=0, low=18, high=24):
    rng, rows = np.random.default_rng(seed), 6 * episodes
    columns = {
        "inside": rng.normal(20, 2, rows),
        "outside": rng.normal(5, 9, rows),
        "valve": rng.uniform(low, high, rows),
    }
    return pd.DataFrame(columns | {"reward": rng.normal(size=rows), "episode": np.arange(rows) // 6})


def log(source, **arguments):
    columns = {"observations": ["inside", "outside"], "actions": "valve"}
    return lrl.TrajectoryDataModule(source, **{"columns": columns, "seed": 0, "updates_per_epoch": 3} | arguments)
