"""CPU seconds for a Decision Transformer update here and in d3rlpy, at the paper's size, taking turns on one thread.

    python benchmarks/offline_speed.py --peer PYTHON

PYTHON is the interpreter of an environment with benchmarks/peers/run_d3rlpy.txt installed. Our time includes sampling
and Lightning's whole training step. d3rlpy's includes sampling and `update`, without the logging of its `fit`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch

import lightning_rl as lrl

HERE = Path(__file__).parent
SIZE = {"batch_size": 64, "context_length": 20, "hidden_size": 128, "num_layers": 3, "num_heads": 1}
WARMUP_UPDATES = 5


class Clock(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any) -> None:
        self.times.append(time.process_time())


def ours(file: Path, updates: int) -> dict[str, float]:
    model, clock, total = lrl.DecisionTransformer(**SIZE), Clock(), WARMUP_UPDATES + updates
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    data = lrl.TrajectoryDataModule(file, validation_fraction=0, updates_per_epoch=total, seed=0)
    L.Trainer(accelerator="cpu", max_steps=total, callbacks=[clock], **quiet).fit(model, data)
    weights = sum(each.numel() for each in model.parameters())
    return {"cpu_seconds": clock.times[-1] - clock.times[WARMUP_UPDATES - 1], "parameters": weights}


def theirs(python: str, file: Path, updates: int) -> dict[str, float]:
    settings = SIZE | {"file": str(file), "updates": updates, "warmup_updates": WARMUP_UPDATES}
    output = subprocess.check_output([python, HERE / "peers" / "run_d3rlpy.py", json.dumps(settings)], text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    generator, steps = np.random.default_rng(0), 100_000
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            file := Path(folder, "hopper_shaped.npz"),
            observations=generator.random((steps, 11), np.float32),
            actions=generator.random((steps, 3), np.float32),
            rewards=generator.random(steps, np.float32),
            terminals=np.arange(1, steps + 1) % 500 == 0,
            timeouts=np.zeros(steps, bool),
        )
        rounds = [
            (ours(file, arguments.updates), theirs(arguments.peer, file, arguments.updates))
            for _ in range(arguments.rounds)
        ]
    result: dict[str, Any] = {"size": SIZE, "updates": arguments.updates}
    for name, runs in zip(("lightning_rl", "d3rlpy"), zip(*rounds, strict=True), strict=True):
        times = [round(1000 * run["cpu_seconds"] / arguments.updates, 1) for run in runs]
        result[name] = {"cpu_ms_per_update": times, "parameters": runs[0]["parameters"]}
    result["speedup"] = round(statistics.median(peer["cpu_seconds"] / own["cpu_seconds"] for own, peer in rounds), 2)
    print(json.dumps(result))
    (HERE / "results" / "offline_speed.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
