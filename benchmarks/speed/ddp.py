"""PPO's frames a second on two CPU ranks, eager and compiled, taking turns. Run it on a quiet machine.

torchrun --master_addr 127.0.0.1 --nproc_per_node 2 -m benchmarks.speed.ddp
"""

import json
import math
import os

import torch

from benchmarks.peers.timing import Stopwatch
from benchmarks.speed.rounds import RESULTS, processor, repeat, take_turns
from benchmarks.speed.settings import WORKLOADS
from benchmarks.speed.tables import ddp_sentence
from benchmarks.speed.training import train

SETTINGS = WORKLOADS["ppo_pendulum"]
ROUNDS = 3


def lap(compile: bool, rollouts: int) -> dict[str, float]:
    """Time a whole run but for its first rollout, since the ranks could not agree on a stop by the clock."""
    ranks = int(os.environ["WORLD_SIZE"])
    frames = rollouts * ranks * SETTINGS["num_envs"] * SETTINGS["rollout_steps"]
    watch = Stopwatch(1, math.inf)
    train(SETTINGS | {"compile": compile, "total_frames": frames, "frames_per_epoch": frames}, watch, devices=ranks)
    return watch.lap()


def main() -> None:
    torch.set_num_threads(1)
    sides = {"eager": repeat(lap, False, 3), "compiled": repeat(lap, True, 8)}
    results = {"ppo_pendulum": {"processor": processor(), "rounds": list(take_turns(sides, ROUNDS))}}
    if os.environ["RANK"] == "0":
        (RESULTS / "ddp.json").write_text(json.dumps(results, indent=1) + "\n")
        print(ddp_sentence(results))


if __name__ == "__main__":
    main()
