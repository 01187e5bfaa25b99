"""Converted models of Stable-Baselines3: how far their actions are from its own, and their return as they train on.

    python -m benchmarks.scores.converted --zoo FOLDER

The folder holds these files of DLR-RM/rl-trained-agents at commit cd35bde: ppo_hopper.zip with
ppo_hopper_vecnormalize.pkl, ppo_pendulum_gsde.zip, sac_pendulum.zip and dqn_cartpole.zip. Stable-Baselines3 is
installed from PyPI into its own environment under --peers, unless it is there. A run that is stored is not made again.
"""

import argparse
import functools
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np

import lightning_rl as lrl
from benchmarks.peers import SCRIPTS, peer_arguments
from benchmarks.peers.sb3_models import PARTS, ZOO, make_env
from benchmarks.speed.tables import table
from benchmarks.stored_runs import StoredRuns, quiet_trainer

RESULTS = Path(__file__).parent / "results" / "converted.json"
# The frames of each run, its evaluations after the first, and the episodes of each.
RUNS = {
    "ppo_hopper": (4096, 2, 5),
    "ppo_pendulum_gsde": (8192, 2, 10),
    "sac_pendulum": (2400, 4, 10),
    "dqn_cartpole": (9000, 6, 10),
}


def differences(zoo: Path, peers: Path) -> dict[str, Any]:
    """Return the largest difference between the peer's actions and ours, for each of its files."""
    python = peer_arguments("run_sb3", {}, peers)[0]
    largest = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps({"folder": folder, "zoo": str(zoo)})
        output = subprocess.check_output([python, SCRIPTS / "sb3_models.py", settings], text=True)
        for name, files in json.loads(output.splitlines()[-1]).items():
            env = functools.partial(make_env, files["env"])
            checkpoint = lrl.convert(files["zip"], env, f"{folder}/{name}.ckpt", files["normalizer"])["checkpoint"]
            recorded = np.load(f"{folder}/{name}.npz")
            seen = recorded["observations"] if "observations" in recorded else {key: recorded[key] for key in PARTS}
            largest[name] = {
                "difference": float(np.abs(lrl.load_policy(checkpoint)(seen) - recorded["actions"]).max()),
                "distinct_actions": len(np.unique(recorded["actions"], axis=0)),
            }
    return {"models": largest}


class Curve(L.Callback):
    """Keeps the return of the same episodes by frames, from before the first update on."""

    def __init__(self) -> None:
        self.returns = dict[int, float]()

    def on_train_start(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        self.on_train_epoch_end(trainer, model)

    def on_train_epoch_end(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        self.returns[model.frames] = model.score(trainer.datamodule)["return"]


def train_on(name: str, zoo: Path, seed: int, **changes: Any) -> dict[str, Any]:
    """Convert one of the Zoo's files, and train it with the settings that it then has."""
    _, env, statistics = ZOO[name]
    frames, points, episodes = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        report = lrl.convert(zoo / f"{name}.zip", env, f"{folder}/model.ckpt", statistics and zoo / statistics)
        model = lrl.load_model(report["checkpoint"], compile=False, **changes)
    data = lrl.RolloutDataModule(
        env, report["num_envs"], frames, seed, frames_per_epoch=frames // points, eval_episodes=episodes
    )
    curve = Curve()
    quiet_trainer(callbacks=[curve], limit_val_batches=0).fit(model, data)
    return {"updates": model.updates, "episodes": episodes, "curve": curve.returns}


def sections() -> dict[str, str]:
    """Return the manual's figures."""
    rows = json.loads(RESULTS.read_text())
    (models,) = (row["models"] for row in rows if row["run"] == "actions")
    largest = max(each["difference"] for each in models.values())
    lines = []
    for name, (frames, *_) in RUNS.items():
        curves = [list(row["curve"].values()) for row in rows if row["run"] == name]
        points = [[curve[0] for curve in curves], [min(curve[1:]) for curve in curves], [x[-1] for x in curves]]
        lines.append([f"`{name}`", f"{frames:,}", *(", ".join(f"{x:.0f}" for x in each) for each in points)])
    sentence = f"Over {len(models)} models, the largest difference from Stable-Baselines3's actions is {largest:.1e}."
    header = ["Model", "Further frames", "Return at first", "The lowest afterwards", "At the end"]
    return {"converted": f"{sentence}\n\n{table(header, lines)}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", nargs="+", choices=("actions", *RUNS), default=("actions", *RUNS))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", r"\w+\.zip: ")
    stored = StoredRuns(RESULTS)
    for name in given.runs:
        if name == "actions":
            stored.ensure({"run": name}, functools.partial(differences, given.zoo, given.peers))
            continue
        for seed in given.seeds:
            stored.ensure({"run": name, "seed": seed}, functools.partial(train_on, name, given.zoo, seed))


if __name__ == "__main__":
    main()
