"""Train recipes, evaluate their last checkpoints on fresh episodes, and keep every seed's result and curve.

    python -m benchmarks.scores ppo/hopper mappo/speaker_listener --seeds 1 2 3

A seed that has a result is skipped, and a run that was stopped is resumed. A result file belongs to one set of
settings, so changing a recipe starts its file anew. Seed 0 is for tuning and is never reported.
"""

import argparse
import hashlib
import json
import time
from pathlib import Path

from lightning_rl.cli import evaluate
from lightning_rl.cli.config_files import read_config
from lightning_rl.cli.lightning_cli import fit
from lightning_rl.results.logs import EVENT_FILES, read_scalars

RESULTS = Path(__file__).parent / "results" / "scores"
FEED_FORWARD = ["--model.actor", "MLP", "--model.critic", "MLP"]
# Experiments that are a recipe with flags on top.
VARIANTS = {
    "ppo/pendulum_beta": ("ppo/pendulum", ["--model.distribution", "beta"]),
    "ddpg/pendulum_no_velocity_mlp": ("ddpg/pendulum_no_velocity", FEED_FORWARD),
}


def play(recipe: str, *words: str) -> dict:
    """Run `lightning-rl evaluate`, over 200 episodes for the noisy particle tasks and 20 elsewhere."""
    short = any(task in recipe for task in ("spread", "speaker", "pendulum", "obstacle", "minatar", "reacher"))
    parser = argparse.ArgumentParser()
    evaluate.add_arguments(parser)
    report = evaluate.run(parser.parse_args([*words, "--episodes", "200" if short else "20"]))
    return {name: report[name] for name in ("episodes", "return", "return_std", "length")}


def measure(name: str, seed: int, runs: Path, results: Path) -> None:
    """Add one seed of one experiment to its result file."""
    recipe, flags = VARIANTS.get(name, (name, []))
    config = read_config(recipe)
    settings = {"recipe": recipe, "flags": flags, "model": config["model"], "data": config["data"]}
    path = results / f"{name.replace('/', '_')}.json"

    def so_far() -> dict:
        saved = json.loads(path.read_text()) if path.exists() else {}
        return saved if saved.get("settings") == settings else {"settings": settings, "seeds": {}}

    if str(seed) in so_far()["seeds"]:
        return
    folder = runs / f"{path.stem}-{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]}" / f"seed_{seed}"
    last = folder / "checkpoints" / "last.ckpt"
    words = [*flags, "--data.seed", str(seed), "--trainer.default_root_dir", str(folder)]
    started, resumed = time.process_time(), last.exists()
    report = fit([recipe], str(last) if resumed else None, words, print_config=False)
    result = {"frames": report["frames"], "cpu_seconds": None if resumed else round(time.process_time() - started)}
    result |= play(recipe, report["last"], "--seed", str(seed))
    curve = read_scalars(list(folder.glob(EVENT_FILES)))["eval/return"]
    result["curve"] = {str(step): round(value, 2) for step, value in curve.items()}
    saved = so_far()
    saved["seeds"][str(seed)] = result
    if "random" not in saved:
        saved["random"] = play(recipe, report["last"], "--random")["return"]
    results.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"{name} seed {seed}: {result['return']:.1f} at {result['frames']} frames", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="+", help=f"recipes, or {', '.join(VARIANTS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    for name in args.experiments:
        for seed in args.seeds:
            measure(name, seed, args.runs, args.results)


if __name__ == "__main__":
    main()
