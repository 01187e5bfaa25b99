"""Frames per second beside each peer, with equal settings and one thread, taking turns in one run.

    python -m benchmarks.speed ppo_hopper dqn_cartpole --rounds 3

Run it on a quiet machine. Each peer is installed from PyPI into its own environment under --peers, unless it is there.
Rounds are saved as they finish, so a stopped benchmark goes on where it was; delete a workload's entry to repeat it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

import gymnasium as gym
import lightning as L
import torch

import lightning_rl as lrl
from benchmarks.speed_settings import PEERS, WORKLOADS

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "speed.json"


class Stopwatch(L.Callback):
    """Notes the clocks after the last update of each rollout."""

    def __init__(self) -> None:
        self.marks: dict[int, tuple[float, float]] = {}

    def on_train_start(self, trainer, model) -> None:
        self.on_train_batch_end(trainer, model)

    def on_train_batch_end(self, trainer, model, *args) -> None:
        self.marks[model.frames] = (time.perf_counter(), time.process_time())


def build(settings: dict, compile: bool) -> L.LightningModule:
    network = lrl.MLP(settings["hidden_sizes"], settings["activation"])
    if "recurrent" in settings:  # The peers put their dense layer after the memory; the weights are as many.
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
    if settings["algorithm"] == "DQN":
        arguments |= {"epsilon_start": settings["epsilon"], "epsilon_end": settings["epsilon"], "double": False}
        arguments["target_interval"] = round(settings["target_interval_frames"] * rate)
    if settings["algorithm"] == "MAPPO":
        arguments["sequence_length"] = settings["rollout_steps"]
    return getattr(lrl, settings["algorithm"])(**arguments)


def ours(settings: dict, compile: bool) -> dict:
    start, end, watch = settings["warmup_frames"], settings["warmup_frames"] + settings["frames"], Stopwatch()
    env = settings["env"].replace("mpe2.", "mpe2/")
    data = lrl.RolloutDataModule(
        env, settings["num_envs"], end, settings["seed"], settings.get("env_kwargs"), frames_per_epoch=end
    )
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(accelerator="cpu", limit_val_batches=0, callbacks=[watch], **off).fit(build(settings, compile), data)
    seconds, cpu_seconds = (late - early for early, late in zip(watch.marks[start], watch.marks[end], strict=True))
    warmup = watch.marks[start][0] - watch.marks[0][0]
    return {"frames": settings["frames"], "seconds": seconds, "cpu_seconds": cpu_seconds, "warmup_seconds": warmup}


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


def theirs(peer: str, settings: dict, folder: Path) -> dict:
    python = folder / peer / "bin" / "python"
    if not python.exists():
        venv.create(folder / peer, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / "peers" / f"{peer}.txt"], check=True)
    command = [python, HERE / "peers" / f"{peer}.py", json.dumps(settings)]
    output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(output.splitlines()[-1])


def ratios(rounds: list[dict], own: str, peer: str) -> list[float]:
    """Return our frames per second over the peer's, round by round."""
    return [
        (x[own]["frames"] / x[own]["seconds"]) / (x[peer]["frames"] / x[peer]["seconds"])
        for x in rounds
        if own in x and peer in x
    ]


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
    for name in args.workloads or WORKLOADS:
        settings, rounds = WORKLOADS[name], results.setdefault(name, [])
        sides = {peer: lambda s, peer=peer: theirs(peer, s, args.peers) for peer in PEERS[name]}
        sides |= {"eager": lambda s: ours(s, compile=False), "compiled": lambda s: ours(s, compile=True)}
        if name == "ppo_hopper":
            sides["simulator"] = simulator
        while len(rounds) < args.rounds:
            measured = {side: run(settings) for side, run in sides.items() if side not in args.skip}
            rounds.append({side: {key: round(value, 3) for key, value in x.items()} for side, x in measured.items()})
            args.results.write_text(json.dumps(results, indent=1) + "\n")
        for own in ("eager", "compiled"):
            for peer in PEERS[name]:
                if found := ratios(rounds, own, peer):
                    print(
                        f"{name}, {own} / {peer}: {statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"
                    )
        sys.stdout.flush()


if __name__ == "__main__":
    main()
