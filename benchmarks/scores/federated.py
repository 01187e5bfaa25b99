"""Federations against independent learners at the same frames per client, and against one learner on all their envs.

    python -m benchmarks.scores.federated gravities cause few_frames identical --seeds 1 2 3 4 5
    python -m benchmarks.scores.federated halfcheetah --seeds 1 2

The last checkpoints play fresh episodes, the same in every mode. A seed that has a result is skipped, and a run that
was stopped is resumed. Changing a mode's settings starts its results anew. Seeds 0 and 100 are for tuning.
"""

import argparse
import itertools
import json
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np

import lightning_rl as lrl
from lightning_rl.data.playing import play
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.runs import EVENT_FILES, read_scalars
from lightning_rl.seeding import derive_seed
from lightning_rl.settings.classes import build_value, resolve_classes
from lightning_rl.settings.config_files import read_config
from lightning_rl.sweeps.plan import checksum

ALONE = {"merge_interval": None, "merge_rule": None, "fine_tune_frames": 0, "private": []}
# A mode is its recipe with other arguments for the federation, its "algorithm" and its "data".
BASELINES = {"federated": {}, "independent": ALONE, "pooled": {"pooled": True}}
ONE_POLICY = {"fine_tune_frames": 0}
MERGES = {
    "private_critics": ONE_POLICY | {"private": ["critics"]},
    "FisherAvg": ONE_POLICY | {"private": ["critics"], "merge_rule": {"class_path": "FisherAvg"}},
}
# Settings under which averaging fails the heaviest pendulum. Merging after every update leaves no room for drift.
SLOW = ONE_POLICY | {
    "algorithm": {"lr": 2e-3, "critic_lr": None, "n_steps": 3, "tau": 0.02, "output_penalty": 0.0}
    | {"updates_per_frame": 0.25}
}
CAUSES = {"federated": SLOW, "every_update": SLOW | {"merge_interval": 1}, "pooled": SLOW | {"pooled": True}}
# Of 4, 8 and 16 updates a frame, 8 served independent learners best.
FEW_FRAMES = ONE_POLICY | {
    "merge_interval": 10,
    "merge_rule": {"class_path": "FisherAvg", "init_args": {"momentum": 0.7}},
    "algorithm": {"gamma": 0.95, "prefill_frames": 40, "updates_per_frame": 8, "rollout_steps": 10}
    | {"batch_size": 64, "compile": True},
    "data": {"num_envs": 2, "total_frames": 240, "frames_per_epoch": 80},
}
SAME_ENVS = {"client_env_kwargs": [{}] * 5, "held_out_env_kwargs": None, "frames_per_epoch": 40, "eval_episodes": 20}
IDENTICAL = {
    name: FEW_FRAMES | mode | {"data": FEW_FRAMES["data"] | SAME_ENVS | {"total_frames": 800 if mode is ALONE else 400}}
    for name, mode in (BASELINES | {"FedAvg": {"merge_rule": None}}).items()
}
# Of 0.5, 1 and 2 updates a frame, 1 served independent cheetahs best.
CHEETAHS = BASELINES | {"independent": ALONE | {"algorithm": {"updates_per_frame": 1}}}
SETTINGS = {
    "gravities": ("federated/pendulum", BASELINES | MERGES),
    "cause": ("federated/pendulum", CAUSES),
    "few_frames": ("federated/pendulum", {name: FEW_FRAMES | mode for name, mode in BASELINES.items()}),
    "identical": ("federated/pendulum", IDENTICAL),
    "halfcheetah": ("federated/halfcheetah", CHEETAHS),
}
GOOD_RETURN = -200
EPISODES = {"Pendulum-v1": 50, "lightning_rl/HalfCheetahMass-v0": 10}


def arguments_of(recipe: str, mode: dict) -> dict:
    """Return the model and the data's arguments of one mode, as plain values."""
    config, mode = read_config(recipe), dict(mode)
    model, data = config["model"], config["data"]["init_args"] | mode.pop("data", {})
    algorithm = model["init_args"]["algorithm"]
    algorithm["init_args"] |= mode.pop("algorithm", {})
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


def score(model: lrl.Algorithm, data: lrl.RolloutDataModule, seed: int) -> float:
    """Return a model's mean return on one variant."""
    seed, episodes = derive_seed(seed, "after training"), EPISODES[data.arguments["env"]]
    with closing(data.evaluator.maker.open(episodes, seed)) as envs:
        return float(np.mean([episode.returns[0] for episode in play(envs, model.actors, episodes, seed)]))


def measure(arguments: dict, seed: int, folder: Path) -> dict:
    """Train once. Independent learners have no server, so their held-out return is the mean over their policies."""
    started, last = time.process_time(), folder / "checkpoints" / "last.ckpt"
    described, pooled = json.loads(json.dumps(arguments["model"])), arguments["model"]["class_path"] != "Federated"
    variants = lrl.FederatedDataModule(**arguments["data"], seed=seed)
    # The held-out variants are played only at the end.
    data = lrl.FederatedDataModule(**arguments["data"] | {"held_out_env_kwargs": None}, seed=seed)
    described, data = pool(described, variants) if pooled else (described, data)
    resolve_classes(described, "model")
    model = build_value(described)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = L.Trainer(accelerator="cpu", devices=1, default_root_dir=folder, **quiet)
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    cpu_seconds, count = round(time.process_time() - started), len(variants.clients)
    last = Path(trainer.checkpoint_callback.last_model_path)
    players = [model] * count if pooled else [client.model for client in model.clients.values()]
    visitors = players if not pooled and model.merge_interval is None else [model]
    own = [score(player, each, seed) for player, each in zip(players, variants.clients, strict=True)]
    others = [np.mean([score(visitor, each, seed) for visitor in visitors]) for each in variants.held_out]
    curve = read_scalars(list(last.parents[1].glob(EVENT_FILES)))["eval/return"]
    result = {"return": round(float(np.mean(own)), 1), "clients": np.round(own, 1).tolist()}
    if not pooled and model.fine_tune_frames:
        result["server"] = [round(score(model, each, seed), 1) for each in variants.clients]
    curve = {str(step // count if pooled else step): round(value, 1) for step, value in curve.items()}
    return result | {"held_out": np.round(others, 1).tolist(), "cpu_seconds": cpu_seconds, "curve": curve}


def stored(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def seeds_of(path: Path, setting: str, mode: str) -> dict:
    """Return the results so far that were measured with a mode's present arguments."""
    recipe, modes = SETTINGS[setting]
    saved = stored(path).get(setting, {}).get(mode, {})
    return saved["seeds"] if saved.get("arguments") == arguments_of(recipe, modes[mode]) else {}


def report(path: Path) -> None:
    """Print each mode's means, and draw the curves."""
    panels = []
    for setting, (_, modes) in SETTINGS.items():
        groups = {}
        for mode in modes:
            if runs := list(seeds_of(path, setting, mode).values()):
                groups[mode] = [(list(map(int, run["curve"])), list(run["curve"].values())) for run in runs]
                keys = [key for key in ("clients", "server", "held_out") if runs[0].get(key)]
                means = {key: np.mean([run[key] for run in runs], 0).round().tolist() for key in keys}
                if setting == "identical":
                    good = ([int(x) for x, y in run["curve"].items() if y >= GOOD_RETURN] for run in runs)
                    means[f"frames to {GOOD_RETURN}"] = [min(frames, default=None) for frames in good]
                print(setting, mode, [run["return"] for run in runs], means)
        panels += [Panel(groups, setting, "frames per client", "evaluation return, mean of clients")] * bool(groups)
    if panels:
        draw_curves(*panels, path=path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(SETTINGS)}; with none, the results are shown")
    parser.add_argument("--modes", nargs="+", help="by default all that a setting has")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--runs", type=Path, default=Path("runs/federated_scores"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", help="for table and plot")
    args = parser.parse_args()
    if unknown := set(args.settings) - set(SETTINGS):
        parser.error(f"There is no setting {min(unknown)}.")
    if unknown := set(args.modes or ()) - {mode for setting in args.settings for mode in SETTINGS[setting][1]}:
        parser.error(f"These settings have no mode {min(unknown)}.")
    path = args.results / "federated.json"
    args.results.mkdir(parents=True, exist_ok=True)
    for setting, seed in itertools.product(args.settings, args.seeds):
        recipe, modes = SETTINGS[setting]
        for mode in [mode for mode in modes if mode in (args.modes or modes)]:
            if str(seed) not in seeds_of(path, setting, mode):
                arguments = arguments_of(recipe, modes[mode])
                result = measure(arguments, seed, args.runs / f"{setting}-{checksum(arguments)}" / f"seed_{seed}")
                saved, seeds = stored(path), seeds_of(path, setting, mode)  # Others may have been run meanwhile.
                seeds = dict(sorted((seeds | {str(seed): result}).items(), key=lambda pair: int(pair[0])))
                saved.setdefault(setting, {})[mode] = {"arguments": arguments, "seeds": seeds}
                path.write_text(json.dumps(saved, indent=1) + "\n")
                print(f"{setting} {mode} seed {seed}: {result}", flush=True)
    report(path)


if __name__ == "__main__":
    main()
