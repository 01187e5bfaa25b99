"""Random steps of Hopper's shape, for the benchmarks that need a log but not its meaning."""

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
