"""Federated against independent training at equal frames, on the recipe federated/pendulum.

    python -m benchmarks.federated_scores --seeds 1 2 3

The last checkpoints play fresh episodes, the same for both: the server's policy, or each independent client's own.
A seed that has a result is skipped. Seed 0 is for tuning and is never reported.
"""

import argparse
import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np

import lightning_rl as lrl
from lightning_rl.cli.config_files import read_config
from lightning_rl.cli.lightning_cli import fit
from lightning_rl.data.evaluation import play
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.logs import EVENT_FILES, read_scalars
from lightning_rl.seeding import derive_seed

RECIPE = "federated/pendulum"
MODES = {"federated": [], "independent": ["--model.merge_interval", "null"]}
EPISODES, HELD_OUT_EPISODES = 50, 20


def score(model, data: lrl.RolloutDataModule, episodes: int, seed: int) -> float:
    """Return a model's mean return on one variant."""
    seed = derive_seed(seed, "after training")
    with closing(data.eval_recipe.open(episodes, seed)) as envs:
        return float(np.mean([episode.returns[0] for episode in play(envs, model.actors, episodes, seed)]))


def measure(mode: str, seed: int, runs: Path) -> dict:
    """Train once. An independent run's held-out return is the mean over its clients' policies."""
    started = time.process_time()
    words = [*MODES[mode], "--data.seed", str(seed), "--trainer.default_root_dir", str(runs / mode / f"seed_{seed}")]
    last = Path(fit([RECIPE], None, [*words, "--trainer.enable_progress_bar", "false"], print_config=False)["last"])
    cpu_seconds = round(time.process_time() - started)
    data = lrl.FederatedDataModule(**read_config(RECIPE)["data"]["init_args"])
    files = [last] if mode == "federated" else sorted(last.with_name("clients").glob("*.ckpt"))
    models = [lrl.load_model(file) for file in files]
    own = [score(models[n % len(models)], each, EPISODES, seed) for n, each in enumerate(data.clients)]
    others = [np.mean([score(model, each, HELD_OUT_EPISODES, seed) for model in models]) for each in data.held_out]
    curve = read_scalars(list(last.parents[1].glob(EVENT_FILES)))["eval/return"]
    return {
        "return": round(float(np.mean(own)), 1),
        "clients": np.round(own, 1).tolist(),
        "held_out": np.round(others, 1).tolist(),
        "cpu_seconds": cpu_seconds,
        "curve": {str(step): round(value, 1) for step, value in curve.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", type=Path, default=Path("runs/federated_scores"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", help="for table and plot")
    args = parser.parse_args()
    path, config = args.results / "federated_scores.json", read_config(RECIPE)
    settings = {"model": config["model"], "data": config["data"]}

    def so_far() -> dict:
        saved = json.loads(path.read_text()) if path.exists() else {}
        return saved if saved.get("settings") == settings else {"settings": settings} | {mode: {} for mode in MODES}

    args.results.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        for mode in MODES:
            if str(seed) not in so_far()[mode]:
                result = measure(mode, seed, args.runs)
                saved = so_far()  # Other seeds may have been run meanwhile.
                saved[mode] = dict(sorted((saved[mode] | {str(seed): result}).items()))
                path.write_text(json.dumps(saved, indent=1) + "\n")
                print(f"{mode} seed {seed}: {result['return']}", flush=True)
    saved = so_far()
    groups = {
        mode: [(list(map(int, run["curve"])), list(run["curve"].values())) for run in saved[mode].values()]
        for mode in MODES
    }
    panel = Panel(groups, "Five pendulums, gravity 7 to 13", "frames per client", "evaluation return, mean of clients")
    draw_curves(panel, path=path.with_suffix(".png"))


if __name__ == "__main__":
    main()
