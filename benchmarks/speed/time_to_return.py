"""Wall time until PPO scores 2400 on Hopper: the shipped recipe, and Stable-Baselines3 with its defaults.

    python -m benchmarks.speed.time_to_return --seeds 1 2 3

Run it on a quiet machine: each side has all of it in turn, in a new process. Both evaluate equally often, and imports
are not timed. Ours starts with an empty compiler cache, and logs and saves as usual. It runs once on Gymnasium's
env, stepped on threads, and once on envpool's build of it. Seeds with a result are skipped.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lightning as L

import lightning_rl as lrl
from benchmarks.peers import run_peer
from benchmarks.speed.settings import TIME_TO_RETURN
from lightning_rl.settings.config_files import read_config

RESULTS = Path(__file__).parent / "results" / "time_to_return.json"


class FinishLine(L.Callback):
    """Notes frames, seconds and return at each evaluation, and stops the run at the target."""

    def __init__(self, target: float) -> None:
        self.target, self.started, self.curve = target, time.perf_counter(), []

    def on_validation_end(self, trainer, model) -> None:
        if not trainer.sanity_checking:
            score = trainer.callback_metrics["eval/return"].item()
            self.curve.append([model.frames, time.perf_counter() - self.started, score])
            trainer.should_stop |= score >= self.target


def ours(settings: dict) -> dict:
    recipe, line = read_config(settings["recipe"]), FinishLine(settings["target_return"])
    changes = {name: settings[name] for name in ("seed", "eval_episodes", "stepping")}
    changes["frames_per_epoch"] = settings["eval_interval_frames"]
    data = lrl.RolloutDataModule(**recipe["data"]["init_args"] | changes)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=[line], enable_progress_bar=False)
        trainer.fit(lrl.PPO(**recipe["model"]["init_args"]), data)
    frames, seconds, score = line.curve[-1]
    return {"reached": score >= line.target, "frames": frames, "seconds": seconds, "curve": line.curve}


def ours_from_cold(settings: dict, stepping: str) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(ours, settings | {"stepping": stepping}).result()
        del os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TMPDIR"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    sides = {how: partial(ours_from_cold, stepping=how) for how in ("threads", "envpool")}
    sides["run_sb3"] = partial(run_peer, "run_sb3", folder=args.peers)
    for seed in args.seeds:
        for side, run in sides.items():
            if side not in (found := results.setdefault(str(seed), {})):
                result = run(TIME_TO_RETURN | {"seed": seed})
                result["curve"] = {str(frames): [round(at, 1), round(score)] for frames, at, score in result["curve"]}
                found[side] = {name: round(x, 1) if isinstance(x, float) else x for name, x in result.items()}
                args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(f"seed {seed}, {side}: {found[side]['seconds']:.0f} s, {found[side]['frames']} frames", flush=True)


if __name__ == "__main__":
    main()
