"""How the time to sample a batch of 256 grows from 100k stored steps to 1M, with and without priorities.

python -m benchmarks.speed.replay_sampling
"""

import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.sampler import Window
from lightning_rl.replay.storage import allocate, replay_layout
from lightning_rl.spaces import Space, Spaces

SPACES = Spaces.single(Space.box((17,)), Space.box((6,), -1, 1))  # HalfCheetah's
SIZES, EPISODE = (100_000, 1_000_000), 1000


def filled(size: int, prioritized: bool) -> Replay:
    storage = allocate(replay_layout(SPACES, {}), size, "memory", torch.device("cpu"))
    replay, time_axis = Replay(SPACES, storage, 1, Window(0.99), prioritized), torch.arange(EPISODE).view(1, -1, 1)
    seen, last = torch.randn(1, EPISODE + 1, 17), time_axis == EPISODE - 1
    outcome = {"observation": seen[:, 1:], "reward": torch.randn(1, EPISODE, 1), "terminated": last, "done": last}
    episode = {"observation": seen[:, :-1], "action": torch.rand(1, EPISODE, 6), "is_init": time_axis == 0}
    for _ in range(size // EPISODE):
        replay.extend(TensorDict({**episode, "next": outcome}, [1, EPISODE]))
    if prioritized:
        replay.set_priorities(torch.arange(size), torch.rand(size))
    return replay


def microseconds(replay: Replay, rng: np.random.Generator, samples: int = 300) -> float:
    started = time.process_time()
    for _ in range(samples):
        replay.sample(256, rng)
    return (time.process_time() - started) / samples * 1e6


def main() -> None:
    torch.set_num_threads(1)
    results, rng = {}, np.random.default_rng(0)
    for name, prioritized in (("uniform", False), ("prioritised", True)):
        replays = [filled(size, prioritized) for size in SIZES]
        rounds = [[microseconds(replay, rng) for replay in replays] for _ in range(5)]
        small, large = (round(statistics.median(times)) for times in zip(*rounds, strict=True))
        ratio = round(statistics.median(large / small for small, large in rounds), 2)
        results[name] = {"microseconds_at_100k": small, "microseconds_at_1M": large, "ratio": ratio}
    print(json.dumps(results))
    (Path(__file__).parent / "results" / "replay_sampling.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
