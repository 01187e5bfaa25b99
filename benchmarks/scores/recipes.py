"""The experiments that are a recipe, with or without flags on top, and how each is scored."""

import argparse
import json
import sys
from pathlib import Path

import lightning_rl as lrl
from lightning_rl.cli import evaluate
from lightning_rl.settings.config_files import read_config
from lightning_rl.settings.lightning_cli import flags_as_layers
from lightning_rl.sweeps.plan import checksum

RESULTS = Path(__file__).parent / "results" / "recipes"
BETA = ["--model.distribution", "beta"]
FEED_FORWARD = ["--model.actor", "MLP", "--model.critic", "MLP"]
NORMALIZED_MLP = json.dumps({"class_path": "MLP", "init_args": {"hidden_sizes": [128, 128], "layer_norm": True}})
MLP_CRITIC = ["--model.critic", NORMALIZED_MLP, "--model.critic_head", "null", "--model.critic_memory_lr", "null"]
SHARED = ["--model.share_parameters", "true"]
# Experiments that are a recipe with flags on top.
VARIANTS = {
    "ppo/pendulum_beta": ("ppo/pendulum", BETA),
    "ppo/hopper_beta": ("ppo/hopper", BETA),
    "ppo/walker2d_beta": ("ppo/walker2d", BETA),
    "ddpg/pendulum_no_velocity_mlp": ("ddpg/pendulum_no_velocity", FEED_FORWARD),
    "ddpg/pendulum_no_velocity_slow_memory": ("ddpg/pendulum_no_velocity", ["--model.critic_memory_lr", "4e-5"]),
    "ddpg/walker_run_r2d2_mlp_critic": ("ddpg/walker_run_r2d2", MLP_CRITIC),
    "ddpg/walker_run_r2d2_mlp": (
        "ddpg/walker_run_r2d2",
        ["--model.actor", NORMALIZED_MLP, *MLP_CRITIC, "--model.batch_size", "128"],
    ),
    "mappo/simple_spread_continuous_gru_shared": ("mappo/simple_spread_continuous_gru", SHARED),
    "mappo/simple_spread_discrete_gru_shared": ("mappo/simple_spread_discrete_gru", SHARED),
    "sac/point_maze_no_hindsight": ("sac/point_maze", ["--model.hindsight_goals", "0"]),
    "sac/point_maze_medium_no_hindsight": ("sac/point_maze_medium", ["--model.hindsight_goals", "0"]),
}
# These train in a faster env with the same rules, and are then scored in their recipe's own.
STAND_INS = dict.fromkeys(
    (f"mappo/simple_spread_{kind}{memory}" for kind in ("continuous", "discrete") for memory in ("", "_gru")),
    "benchmarks.scores.batched_spread:BatchedSpread",
)
# These have short or noisy episodes, so 200 are played, and not 20.
SHORT = ("spread", "speaker", "pendulum", "obstacle", "minatar", "reacher", "foraging", "maze", "doorkey", "tag")
# Its score is a rate of a few in a hundred.
MANY_EPISODES = {"mappo/tictactoe": 2000}
# These are kept beside the return where a run has them.
OTHER_METRICS = ("team_return", "is_success", "success", "win_rate", "loss_rate/player_1", "loss_rate/player_2")


def played(run: dict, episodes: int, *flags: str) -> dict:
    """Return what `lightning-rl evaluate` reports of a run's last checkpoint."""
    parser = argparse.ArgumentParser()
    evaluate.add_arguments(parser)
    words = [f"{run['folder']}/checkpoints/last.ckpt", "--config", f"{run['folder']}/config.yaml"]
    return evaluate.run(parser.parse_args([*words, "--episodes", str(episodes), *flags]))


def measure(name: str, seeds: list[int], jobs: int, runs: Path, results: Path) -> None:
    """Add seeds of one experiment to its result file."""
    recipe, flags = VARIANTS.get(name, (name, []))
    config, episodes = read_config(recipe), 200 if any(task in recipe for task in SHORT) else 20
    episodes = MANY_EPISODES.get(recipe, episodes)
    own_env: list[str] = []
    if recipe in STAND_INS:
        flags, own = [*flags, "--data.env", STAND_INS[recipe]], config["data"]["init_args"]
        own_env = ["--env", own["env"], "--env_kwargs", json.dumps(own["env_kwargs"])]
    settings = {"recipe": recipe, "flags": flags, "model": config["model"], "data": config["data"]}
    path = results / f"{name.replace('/', '_').removesuffix('.yaml')}.json"

    def so_far() -> dict:
        saved = json.loads(path.read_text()) if path.exists() else {}
        return saved if saved.get("settings") == settings else {"settings": settings, "seeds": {}}

    if not (seeds := [seed for seed in seeds if str(seed) not in so_far()["seeds"]]):
        return
    folder, layers = runs / f"{path.stem}-{checksum(settings)}", flags_as_layers([recipe], flags)
    (group,) = lrl.sweep(recipe, *layers, seeds=seeds, jobs=jobs, episodes=episodes, folder=folder)["groups"]
    if failed := [run["folder"] for run in group["runs"] if "score" not in run]:
        sys.exit(f"{', '.join(failed)} failed, and a score that left it out would be too kind.")
    measured = {}
    for run in group["runs"]:
        result = {"frames": run["frames"], "cpu_seconds": run["cpu_seconds"], "episodes": episodes}
        swept = {key.removeprefix("eval/"): value for key, value in run["metrics"].items()}
        metrics = played(run, episodes, *own_env) if own_env else swept
        result |= {key: metrics[key] for key in ("return", "return_std", "length", *OTHER_METRICS) if key in metrics}
        measured[str(run["seed"])] = result | {"curve": {x: round(y, 2) for x, y in run["curve"].items()}}
    random = so_far().get("random") or played(group["runs"][0], episodes, "--random", *own_env)["return"]
    saved = so_far() | {"random": random}  # Read last, since another command may have added a seed meanwhile.
    saved["seeds"] = dict(sorted((saved["seeds"] | measured).items(), key=lambda seed: int(seed[0])))
    results.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=1) + "\n")
