"""CPU time and peak memory of a short federated run in one process, from 5 to 50 clients.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.federated_scaling

Each size runs in a fork of a process that has trained once, so imports and first calls are not counted.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import numpy as np

import lightning_rl as lrl

RESULT = Path(__file__).parent / "results" / "federated_scaling.json"
FRAMES = 400


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(clients: int) -> dict[str, float]:
    """Give each client 400 frames, 50 updates, 5 merges, an evaluation and a save."""
    started = time.process_time()
    networks = {"actor": lrl.MLP((64, 64)), "critic": lrl.MLP((64, 64))}
    algorithm = lrl.DDPG(**networks, updates_per_frame=0.25, prefill_frames=200, replay_size=20_000)
    gravities = [{"g": g} for g in np.linspace(7, 13, clients).tolist()]
    data = lrl.FederatedDataModule(
        "Pendulum-v1", gravities, num_envs=4, total_frames=FRAMES, frames_per_epoch=FRAMES, eval_episodes=1, seed=1
    )
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator="cpu", default_root_dir=folder, **quiet)
        trainer.fit(lrl.Federated(algorithm, merge_interval=10, merge_rule=lrl.SharedAdam(), save_interval=100), data)
    return {"cpu_seconds": round(time.process_time() - started, 2), "peak_megabytes": round(peak_megabytes(), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, nargs="+", default=[5, 10, 25, 50])
    sizes = parser.parse_args().clients
    measure(1)
    result: dict = {"clients": {}, "lines": {}}
    for clients in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            result["clients"][clients] = fork.submit(measure, clients).result()
    for name in ("cpu_seconds", "peak_megabytes"):
        values = [each[name] for each in result["clients"].values()]
        slope, start = np.polyfit(sizes, values, 1)
        fit = {"per_client": slope, "fixed": start, "r_squared": np.corrcoef(sizes, values)[0, 1] ** 2}
        result["lines"][name] = {key: round(float(value), 3) for key, value in fit.items()}
    RESULT.write_text(json.dumps(result, indent=1) + "\n")
    print(RESULT.read_text())


if __name__ == "__main__":
    main()
