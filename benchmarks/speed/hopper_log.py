"""Random steps of Hopper's shape, for the benchmarks that need a log but not its meaning."""

from pathlib import Path

import numpy as np

EPISODE_STEPS = 500


def random_steps(generator: np.random.Generator, steps: int) -> dict[str, np.ndarray]:
    return {
        "observations": generator.random((steps, 11), np.float32),
        "actions": generator.random((steps, 3), np.float32),
        "rewards": generator.random(steps, np.float32),
        "terminals": np.arange(1, steps + 1) % EPISODE_STEPS == 0,
        "timeouts": np.zeros(steps, bool),
    }


def write_hopper_shaped_data(file: Path) -> str:
    np.savez(file, **random_steps(np.random.default_rng(0), 100_000))
    return str(file)
