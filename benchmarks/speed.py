"""Frames per second beside each peer, with equal settings and one thread, taking turns in one run.

    python -m benchmarks.speed ppo_hopper dqn_cartpole

Run it on a quiet machine. Each peer is installed from PyPI into its own environment under --peers, unless it is there.
Rounds are saved as they finish, so a stopped benchmark goes on where it was; delete a workload's entry to repeat it.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import torch

import lightning_rl as lrl
from benchmarks.hopper_log import random_steps
from benchmarks.own_runs import run_release
from benchmarks.peer_runs import run_peer
from benchmarks.speed_settings import PEERS, TRANSFORMER_SIZE, WORKLOADS
from lightning_rl.envs.making import EnvMaker

RESULTS = Path(__file__).parent / "results" / "speed.json"


class Stopwatch(L.Callback):
    """Notes the clocks before each rollout and after each epoch, by the frames trained on (offline, the updates)."""

    def __init__(self) -> None:
        self.marks: dict[int, tuple[float, float]] = {}

    def mark(self, trainer: L.Trainer) -> None:
        self.marks[trainer.datamodule.stream.step] = (time.perf_counter(), time.process_time())

    def on_train_start(self, trainer, model) -> None:
        self.mark(trainer)
        before_rollout = model.before_rollout
        model.before_rollout = lambda: (self.mark(trainer), before_rollout())

    def on_train_epoch_end(self, trainer, model) -> None:
        self.mark(trainer)


def build(settings: dict, compile: bool) -> L.LightningModule:
    network = lrl.MLP(settings["hidden_sizes"], settings["activation"])
    if "recurrent" in settings:  # Our dense layer comes before the memory, and the peers' after it.
        network = {"gru": lrl.GRU, "lstm": lrl.LSTM}[settings["recurrent"]](settings["recurrent_size"], before=network)
    same = (
        "lr",
        "gamma",
        "batch_size",
        "rollout_steps",
        "gae_lambda",
        "clip_range",
        "update_epochs",
        "max_grad_norm",
        "tau",
    )
    arguments = {name: settings[name] for name in same if name in settings} | {"critic": network, "compile": compile}
    arguments |= {
        "observation_scaling": "running" if settings["normalize_observations"] else "none",
        "schedule": "constant",
    }
    if "replay_capacity" not in settings:
        arguments |= {"actor": network, "normalize_rewards": settings["normalize_rewards"]}
    else:
        rate = settings["updates_per_rollout"] / settings["rollout_steps"] / settings["num_envs"]
        arguments |= {"replay_size": settings["replay_capacity"], "prefill_frames": settings["random_frames"]}
        arguments |= {"updates_per_frame": rate, "n_steps": 1}
    if settings["algorithm"] == "DDPG":
        arguments |= {"actor": network, "noise_std": settings["exploration_noise"]}
    if settings["algorithm"] == "SAC":
        arguments["actor"] = network
    if settings["algorithm"] == "DQN":
        arguments |= {"epsilon_start": settings["epsilon"], "epsilon_end": settings["epsilon"], "double": False}
        arguments["target_interval"] = round(settings["target_interval_frames"] * rate)
    if "recurrent" in settings:
        arguments["sequence_length"] = settings["rollout_steps"]
    return getattr(lrl, settings["algorithm"])(**arguments)


def ours(settings: dict, compile: bool, ranks: int = 1) -> dict:
    start, end, watch = settings["warmup_frames"], settings["warmup_frames"] + settings["frames"], Stopwatch()
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = partial(L.Trainer, accelerator="cpu", devices=ranks, limit_val_batches=0, callbacks=[watch], **off)
    if settings["algorithm"] == "DecisionTransformer":
        model = lrl.DecisionTransformer(**{name: settings[name] for name in TRANSFORMER_SIZE}, compile=compile)
        data = lrl.TrajectoryDataModule(settings["file"], validation_fraction=0, updates_per_epoch=start, seed=0)
        trainer(max_steps=end).fit(model, data)
    else:
        env = settings["env"].replace("mpe2.", "mpe2/")
        data = lrl.RolloutDataModule(
            env, settings["num_envs"], end, settings["seed"], settings.get("env_kwargs"), frames_per_epoch=end
        )
        trainer().fit(build(settings, compile), data)
    seconds, cpu_seconds = (late - early for early, late in zip(watch.marks[start], watch.marks[end], strict=True))
    warmup = watch.marks[start][0] - watch.marks[0][0]
    return {"frames": settings["frames"], "seconds": seconds, "cpu_seconds": cpu_seconds, "warmup_seconds": warmup}


def write_hopper_shaped_data(file: Path) -> str:
    np.savez(file, **random_steps(np.random.default_rng(0), 100_000))
    return str(file)


def stepping(settings: dict, how: str) -> dict:
    """Step our batch of envs with ready-made random actions, on as many cores as `how` uses."""
    envs = EnvMaker(settings["env"], stepping=how).open(settings["num_envs"], seed=0)
    shape = (settings["frames"] // envs.num_envs, envs.num_envs, envs.spaces.groups[0].action.size)
    actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    started = time.perf_counter()
    for action in actions:
        envs.step({("action",): action})
    seconds = time.perf_counter() - started
    envs.close()
    return {"frames": settings["frames"], "seconds": seconds}


def simulator(settings: dict) -> dict:
    """Step the bare env with ready-made random actions."""
    env = gym.make(settings["env"], disable_env_checker=True)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(3000)]
    started, cpu_started = time.perf_counter(), time.process_time()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return {"frames": len(actions), "seconds": seconds, "cpu_seconds": cpu_seconds, "warmup_seconds": 0}


def sides_of(name: str, peers: Path) -> dict[str, Callable[[dict], dict]]:
    if name.startswith("stepping_"):
        return {how: partial(stepping, how=how) for how in ("sync", "threads", "envpool")}
    sides = {peer: partial(run_peer, peer, folder=peers) for peer in PEERS[name]}
    sides |= {"eager": partial(ours, compile=False), "compiled": partial(ours, compile=True)}
    if "run_rltools" in sides:
        sides["release"] = partial(run_release, folder=peers / "release")
    return sides | {"simulator": simulator} if name == "ppo_hopper" else sides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--skip", nargs="+", default=[], help="sides to leave out, such as compiled or run_sbx")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads or WORKLOADS:
            settings, rounds = WORKLOADS[name], results.setdefault(name, [])
            if settings.get("algorithm") == "DecisionTransformer":
                settings = settings | {"file": write_hopper_shaped_data(Path(folder, "data.npz"))}
            sides = {side: run for side, run in sides_of(name, args.peers).items() if side not in args.skip}
            while len(rounds) < args.rounds:
                rounds.append({side: {k: round(x, 3) for k, x in run(settings).items()} for side, run in sides.items()})
                args.results.write_text(json.dumps(results, indent=1) + "\n")
                rates = (f"{side} {x['frames'] / x['seconds']:.4g}" for side, x in rounds[-1].items())
                print(f"{name}, per second: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
