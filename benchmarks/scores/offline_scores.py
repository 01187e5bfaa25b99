"""Scores of the offline algorithms, through the `lightning-rl` command.

    python -m benchmarks.scores.offline_scores cartpole --source cartpole_v1.1.0.h5              (d3rlpy's replay)
    python -m benchmarks.scores.offline_scores halfcheetah --source expert_data_HalfCheetah-v4.pkl   (CS285's expert)
    python -m benchmarks.scores.offline_scores hopper         (collects its own set; it is not D4RL's)

Each score is that of a run's last weights, on episodes that no run has seen.
"""

import argparse
import contextlib
import io
import json
import sys
import time
from pathlib import Path
from typing import Any

from lightning_rl import cli

RESULTS = Path(__file__).parent / "results"
# About an eighth of the default's cost for an update, so that the runs take minutes on one core.
SMALL_TRANSFORMER = (
    "--model DecisionTransformer --model.context_length 10 --model.hidden_size 64 --model.num_layers 2 "
    "--model.lr 1e-3 --model.schedule cosine"
)
HALF_TRAINED_PPO = (
    "--model PPO --model.lr 3e-4 --model.critic_lr 1e-3 --model.rollout_steps 256 --model.batch_size 128 "
    "--model.initial_std 0.6 --data.env Hopper-v5 --data.total_frames 2.5e5 --data.frames_per_epoch 2.5e5"
)


def command(words: str, *paths: object) -> dict[str, Any]:
    with contextlib.redirect_stdout(output := io.StringIO()):
        status = cli.main([*words.split(), *map(str, paths), "--json"])
    return json.loads(output.getvalue()) if status == 0 else sys.exit(status)


class Bench:
    """Trains and scores each seed, and keeps one row for each model and target."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.seeds, self.folder, self.source = arguments.seeds, arguments.runs / arguments.task, arguments.source
        self.rows: list[dict[str, Any]] = []

    def fit(self, name: str, settings: str, seed: int, *paths: object) -> str:
        quiet = "--trainer.enable_progress_bar false --data.eval_episodes 1"
        folder = self.folder / f"{name}_{seed}"
        return command(f"fit {quiet} --data.seed {seed} {settings}", *paths, "--trainer.default_root_dir", folder)[
            "last"
        ]

    def score(self, name: str, settings: str, updates: int, episodes: int, targets: list[Any] | None = None) -> None:
        settings += f" --trainer.max_steps {updates} --data.updates_per_epoch {updates}"
        for seed in self.seeds:
            started = time.process_time()
            checkpoint = self.fit(name, settings, seed, "--data.source", self.source)
            seconds = round(time.process_time() - started)
            for target in targets or [None]:
                asked = "" if target is None else f"--target_return {target}"
                report = command(f"evaluate --episodes {episodes} --seed {seed} {asked}", checkpoint)
                row = {"model": name, "seed": seed, "target": target, "episodes": episodes, "cpu_seconds": seconds}
                row |= {key: round(report[key], 1) for key in ("return", "return_std", "length")}
                print(row, flush=True)
                self.rows.append(row | {"settings": settings})


def cartpole(bench: Bench) -> None:
    env = "--data.eval_env CartPole-v1 --data.eval_max_episode_steps 200"
    bench.score("transformer", f"{SMALL_TRANSFORMER} {env}", 1500, 50, [50, 100, 199])
    bench.score("bc", f"--model BC {env}", 1500, 50)
    bench.score("bc_top10", f"--model BC {env} --data.top_fraction 0.1", 1500, 50)


def halfcheetah(bench: Bench) -> None:
    bench.score("bc", "--model BC --data.eval_env HalfCheetah-v4", 3000, 20)


def hopper(bench: Bench) -> None:
    if bench.source is None:
        bench.source = bench.folder / "half_trained.pkl"
    if not bench.source.exists():
        checkpoint = bench.fit("ppo", HALF_TRAINED_PPO, 0)
        command("collect --episodes 200 --stochastic", checkpoint, "--output", bench.source)
    best = round(command("inspect", bench.source)["return_max"])
    settings = f"{SMALL_TRANSFORMER} --data.eval_env Hopper-v5 --model.target_returns [{best}]"
    delayed = "--data.delayed_rewards true"
    for name, rewards in {"dense": "", "delayed": delayed, "spread": f"{delayed} --model.spread_rewards true"}.items():
        bench.score(f"transformer_{name}", f"{settings} {rewards}", 2000, 40, [best])
    bench.score("bc", "--model BC --data.eval_env Hopper-v5", 2000, 40)


def main() -> None:
    tasks = {task.__name__: task for task in (cartpole, halfcheetah, hopper)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--source", type=Path, help="the file of episodes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/offline_scores"))
    arguments = parser.parse_args()
    if arguments.source is None and arguments.task != "hopper":
        parser.error(f"{arguments.task} needs --source")
    bench = Bench(arguments)
    tasks[arguments.task](bench)
    summary = command("inspect", bench.source)
    data = {"file": bench.source.name} | {
        key: round(summary[key], 1) for key in ("episodes", "steps", "return_mean", "return_max")
    }
    (RESULTS / f"offline_{arguments.task}.json").write_text(
        json.dumps({"data": data, "runs": bench.rows}, indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
