"""Federations against independent learners at the same frames per client, and against one learner on all their envs.

    python -m benchmarks.scores.federated gravities few_frames --modes federated independent pooled --seeds 1 2 3 4 5
    python -m benchmarks.scores.federated few_frames halfcheetah ppo dqn

The last checkpoints play fresh episodes, the same in every mode. A seed that has a result is skipped, and a run that
was stopped is resumed. Changing a mode's settings starts its results anew. Seeds from 100 are for tuning.
"""

import argparse
import itertools
import json
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
from matplotlib.figure import Figure

import lightning_rl as lrl
from benchmarks.speed.tables import table
from lightning_rl.data.playing import play
from lightning_rl.files import file_lock
from lightning_rl.policy.actors import Actors, RandomActor
from lightning_rl.results.curves import finish_axes, line_style, save_picture
from lightning_rl.results.runs import EVENT_FILES, read_scalars
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.settings.classes import build_value, resolve_classes
from lightning_rl.settings.config_files import read_config
from lightning_rl.sweeps.plan import checksum

RESULTS = Path(__file__).parent / "results" / "federated.json"
# A mode is its recipe with other arguments for the federation, its "algorithm" and its "data".
BASELINES = {"federated": {}, "independent": {"merge_interval": None, "merge_rule": None}, "pooled": {"pooled": True}}
# The vectors of the parameters' size that a process sends in a merge.
VECTORS = {"FedAvg": 1, "FisherAvg": 2, "SharedAdam": 3}
INTERVALS = (5, 10, 20, 50)
RULES = {
    f"{rule} {interval}": {"merge_rule": {"class_path": rule}, "merge_interval": interval}
    for rule in VECTORS
    for interval in INTERVALS
    if (rule, interval) != ("SharedAdam", 10)  # That is the recipes'.
}
# Of 4, 8 and 16 updates a frame, 8 served independent learners best.
FEW_FRAMES = {
    "algorithm": {"gamma": 0.95, "prefill_frames": 40, "updates_per_frame": 8, "rollout_steps": 10, "batch_size": 64},
    "data": {"num_envs": 2, "total_frames": 240, "frames_per_epoch": 240},
}
LANDERS = {
    "env": "LunarLander-v3",
    "client_env_kwargs": [{"gravity": gravity} for gravity in (-8.0, -9.0, -10.0, -11.0, -11.9)],
    "held_out_env_kwargs": None,
    "num_envs": None,
    "eval_episodes": 3,
}


def landers(algorithm: str, frames: int) -> dict[str, dict]:
    """Return the modes of an algorithm with no arguments, on a task that chose no setting of the rule."""
    own = {"class_path": algorithm, "data": LANDERS | {"total_frames": frames, "frames_per_epoch": frames}}
    return {name: BASELINES[name] | own for name in ("federated", "independent")}


SETTINGS = {
    "gravities": ("federated/pendulum", BASELINES),
    "few_frames": ("federated/pendulum", {name: FEW_FRAMES | mode for name, mode in (BASELINES | RULES).items()}),
    "halfcheetah": ("federated/halfcheetah", BASELINES),
    "ppo": ("federated/pendulum", landers("PPO", 60_000)),
    "dqn": ("federated/pendulum", landers("DQN", 25_000)),
}
# The rows of the manual's table: a label, the setting, and what is read from a run.
EARLY_FRAMES = 20_000
ROWS = (
    ("Five gravities, 240 frames", "few_frames", "clients"),
    ("The same, held out", "few_frames", "held_out"),
    ("Five gravities, 10,000 frames", "gravities", "clients"),
    ("The same, held out", "gravities", "held_out"),
    ("Five cheetahs, 20,000 frames", "halfcheetah", "early"),
    ("Five cheetahs, 100,000 frames", "halfcheetah", "clients"),
    ("The same, held out", "halfcheetah", "held_out"),
    ("PPO, five landers, 60,000 frames", "ppo", "clients"),
    ("DQN, five landers, 25,000 frames", "dqn", "clients"),
)
EPISODES = {"Pendulum-v1": 50, "lightning_rl/HalfCheetahMass-v0": 10, "LunarLander-v3": 10}


def arguments_of(recipe: str, mode: dict) -> dict:
    """Return the model and the data's arguments of one mode, as plain values."""
    config = read_config(recipe)
    mode = dict(mode)
    model = config["model"]
    data = config["data"]["init_args"] | mode.pop("data", {})
    if "class_path" in mode:
        model["init_args"]["algorithm"] = {"class_path": mode.pop("class_path"), "init_args": {}}
    algorithm = model["init_args"]["algorithm"]
    algorithm["init_args"] |= {"compile": True} | mode.pop("algorithm", {})
    if mode.pop("pooled", False):
        return {"model": algorithm, "data": data}
    model["init_args"] |= mode
    return {"model": model, "data": data}


def next_variant(env: str, variants: itertools.cycle) -> gym.Env:
    return gym.make(env, **next(variants))


def pool(algorithm: dict, clients: lrl.FederatedDataModule) -> tuple[dict, lrl.RolloutDataModule]:
    """Return one learner with all clients' envs, frames and batches, which makes as many updates as one client does."""
    count, given, own = len(clients.clients), clients.arguments, algorithm["init_args"]
    own = own | {"prefill_frames": count * own["prefill_frames"], "batch_size": count * own.get("batch_size", 128)}
    own["updates_per_frame"] = own.get("updates_per_frame", 1) / count
    env = partial(next_variant, given["env"], itertools.cycle(given["client_env_kwargs"]))
    sizes = {"num_envs": clients.num_envs or 1, "total_frames": clients.total_frames}
    sizes |= {"frames_per_epoch": clients.frames_per_epoch, "eval_episodes": clients.eval_episodes}
    data = lrl.RolloutDataModule(env, seed=clients.seed, **{name: x and count * x for name, x in sizes.items()})
    return algorithm | {"init_args": own}, data


def score(actors: Actors, data: lrl.RolloutDataModule, seed: int) -> float:
    """Return a policy's mean return on one variant."""
    seed = derive_seed(seed, "after training")
    episodes = EPISODES[data.arguments["env"]]
    with closing(data.evaluator.maker.open(episodes, seed)) as envs, isolated(seed):
        return float(np.mean([episode.returns[0] for episode in play(envs, actors, episodes, seed)]))


def measure(arguments: dict, seed: int, folder: Path) -> dict:
    """Train once. Independent learners have no server, so their held-out return is the mean over their policies."""
    started = time.process_time()
    described = json.loads(json.dumps(arguments["model"]))
    pooled = described["class_path"] != "Federated"
    variants = lrl.FederatedDataModule(**arguments["data"], seed=seed)
    # The held-out variants are played only at the end.
    data = lrl.FederatedDataModule(**arguments["data"] | {"held_out_env_kwargs": None}, seed=seed)
    if pooled:
        described, data = pool(described, variants)
    resolve_classes(described, "model")
    model = build_value(described)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = L.Trainer(accelerator="cpu", devices=1, default_root_dir=folder, **quiet)
    last = folder / "checkpoints" / "last.ckpt"
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    result = {"cpu_seconds": round(time.process_time() - started)}

    count = len(variants.clients)
    players = [model] * count if pooled else [client.model for client in model.clients.values()]
    visitors = players if not pooled and model.merge_interval is None else [model]
    own = [score(player.actors, each, seed) for player, each in zip(players, variants.clients, strict=True)]
    others = [np.mean([score(visitor.actors, each, seed) for visitor in visitors]) for each in variants.held_out]
    result |= {"clients": np.round(own, 1).tolist(), "held_out": np.round(others, 1).tolist()}
    if pooled:
        random = Actors(map(RandomActor, model.spaces.groups))
        envs = {"clients": variants.clients, "held_out": variants.held_out}
        result["random"] = {name: [round(score(random, x, seed), 1) for x in each] for name, each in envs.items()}
    elif model.merge_interval is not None:
        size = sum(weights.nbytes for weights in model.parameters() if weights.requires_grad)
        result["bytes"] = size * model.roster.merges * VECTORS.get(type(model.merge_rule).__name__, 0)
    logs = Path(trainer.checkpoint_callback.last_model_path).parents[1].glob(EVENT_FILES)
    curve = read_scalars(list(logs))["eval/return"]
    return result | {"curve": {str(step // count if pooled else step): round(x, 1) for step, x in curve.items()}}


def stored(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def seeds_of(path: Path, setting: str, mode: str) -> dict:
    """Return the results so far that were measured with a mode's present arguments."""
    recipe, modes = SETTINGS[setting]
    saved = stored(path).get(setting, {}).get(mode, {})
    return saved["seeds"] if mode in modes and saved.get("arguments") == arguments_of(recipe, modes[mode]) else {}


def figure_of(run: dict, name: str) -> float:
    """Return a run's mean over the "clients" or the "held_out" envs, or its "early" evaluation."""
    if name == "early":
        return next(value for frames, value in run["curve"].items() if int(frames) >= EARLY_FRAMES)
    return statistics.mean(run[name])


def score_table(path: Path = RESULTS) -> str:
    """Return each mode's returns, and the federation's share of the pooled learner's gain over random actions."""
    rows = []
    for label, setting, name in ROWS:
        runs = {mode: list(seeds_of(path, setting, mode).values()) for mode in BASELINES}
        returns = {mode: [figure_of(run, name) for run in own] for mode, own in runs.items() if own}
        means = {mode: statistics.mean(own) for mode, own in returns.items()}
        cells = {mode: f"{means[mode]:.0f} ({', '.join(f'{x:.0f}' for x in own)})" for mode, own in returns.items()}
        share = ""
        if {"federated", "pooled"} <= means.keys():
            envs = "clients" if name == "early" else name
            random = statistics.mean(figure_of(run["random"], envs) for run in runs["pooled"])
            share = f"{(means['federated'] - random) / (means['pooled'] - random):.2f}"
        if cells:
            rows.append([label, *(cells.get(mode, "") for mode in BASELINES), share])
    return table(["Task, and each client's frames", "Federated", "Independent", "Pooled", "Share of its gain"], rows)


def draw_traffic(picture: Path, path: Path = RESULTS) -> None:
    """Draw the return after few frames against the bytes sent, with a line for each rule and a dot for each seed."""

    def returns(mode: str) -> list[float]:
        return [figure_of(run, "clients") for run in seeds_of(path, "few_frames", mode).values()]

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="megabytes that a process sends", ylabel="return, mean of clients")
    for number, rule in enumerate(VECTORS):
        colour, _ = line_style(number)
        points = []
        for interval in INTERVALS:
            mode = f"{rule} {interval}" if f"{rule} {interval}" in RULES else "federated"
            if own := returns(mode):
                megabytes = next(iter(seeds_of(path, "few_frames", mode).values()))["bytes"] / 1e6
                points.append((megabytes, statistics.mean(own)))
                axes.scatter([megabytes] * len(own), own, s=8, color=colour, alpha=0.35)
                axes.annotate(str(interval), points[-1], (5, -11), textcoords="offset points", color=colour)
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=rule)
    for mode, dashes in (("pooled", "--"), ("independent", ":")):
        if own := returns(mode):
            axes.axhline(statistics.mean(own), color="0.3", linestyle=dashes, label=mode)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    finish_axes(axes)
    save_picture(figure, picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(SETTINGS)}; with none, the results are shown")
    parser.add_argument("--modes", nargs="+", help="by default all that a setting has")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--runs", type=Path, default=Path("runs/federated_scores"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if unknown := set(args.settings) - set(SETTINGS):
        parser.error(f"There is no setting {min(unknown)}.")
    if unknown := set(args.modes or ()) - {mode for setting in args.settings for mode in SETTINGS[setting][1]}:
        parser.error(f"These settings have no mode {min(unknown)}.")
    path = args.results
    for setting, seed in itertools.product(args.settings, args.seeds):
        recipe, modes = SETTINGS[setting]
        for mode in [mode for mode in modes if mode in (args.modes or modes)]:
            if str(seed) in seeds_of(path, setting, mode):
                continue
            arguments = arguments_of(recipe, modes[mode])
            result = measure(arguments, seed, args.runs / f"{setting}-{checksum(arguments)}" / f"seed_{seed}")
            with file_lock(args.runs / "results.lock"):
                saved = stored(path)
                seeds = seeds_of(path, setting, mode) | {str(seed): result}
                in_order = dict(sorted(seeds.items(), key=lambda pair: int(pair[0])))
                saved.setdefault(setting, {})[mode] = {"arguments": arguments, "seeds": in_order}
                path.write_text(json.dumps(saved, indent=1) + "\n")
            print(f"{setting} {mode} seed {seed}: {result}", flush=True)
    print(score_table(path))


if __name__ == "__main__":
    main()
