"""Frames per second beside each peer and the last release, with equal settings and one thread, taking turns in one run.

    python -m benchmarks.speed ppo_hopper dqn_cartpole
    python -m benchmarks.speed dqn_cartpole --sides run_sb3 release_eager eager

Run it on a quiet machine. Each peer is installed from PyPI into its own environment under --peers, and the release is
taken from git into that folder, unless they are there. Each side trains in a new process. Rounds are saved as they
finish, so a stopped benchmark goes on where it was; delete a workload's entry to repeat it.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from benchmarks.peers import run_peer
from benchmarks.report import multiple, rate
from benchmarks.speed.hopper_log import write_hopper_shaped_data
from benchmarks.speed.own_runs import run_own, run_release
from benchmarks.speed.settings import PEERS, WORKLOADS
from lightning_rl.envs.making import EnvMaker

RESULTS = Path(__file__).parent / "results" / "speed.json"
STEPPING = ("sync", "threads", "envpool")
OURS = ("release_eager", "eager", "release_compiled", "compiled")
SIDES = (*sorted({peer for peers in PEERS.values() for peer in peers}), *OURS, "simulator", *STEPPING)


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
        return {how: partial(stepping, how=how) for how in STEPPING}
    sides = {peer: partial(run_peer, peer, folder=peers) for peer in PEERS[name]}
    for mode in ("eager", "compiled"):
        sides[f"release_{mode}"] = partial(run_release, compile=mode == "compiled", folder=peers)
        sides[mode] = partial(run_own, compile=mode == "compiled")
    if name == "ppo_hopper":
        sides["simulator"] = simulator
    return sides


def summary(rounds: list[dict]) -> str:
    """Give each side's speed as a multiple of the first side's, with its range over the rounds."""
    first, *others = rounds[0]
    ratios = (f"{side} {multiple(rounds, side, first)}" for side in others)
    return f"as a multiple of {first}: {', '.join(ratios)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="by default all that a workload has")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {min(unknown)}.")
    torch.set_num_threads(1)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads or WORKLOADS:
            sides = {side: run for side, run in sides_of(name, args.peers).items() if side in args.sides}
            if not sides:
                continue
            settings = WORKLOADS[name]
            if settings.get("algorithm") == "DecisionTransformer":
                settings = settings | {"file": write_hopper_shaped_data(Path(folder, "data.npz"))}
            rounds = results.setdefault(name, [])
            while len(rounds) < args.rounds:
                rounds.append({side: {k: round(x, 3) for k, x in run(settings).items()} for side, run in sides.items()})
                args.results.write_text(json.dumps(results, indent=1) + "\n")
                rates = (f"{side} {rate(run):.4g}" for side, run in rounds[-1].items())
                print(f"{name}, per second: {', '.join(rates)}", flush=True)
            print(f"{name}, {summary(rounds)}", flush=True)


if __name__ == "__main__":
    main()
