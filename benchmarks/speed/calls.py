"""How many of the package's functions and files one steady frame of eager training enters, with its share of updates.

    python -m benchmarks.speed.calls [--release] [--list]

A whole epoch after the warm-up is watched. Every frame of SAC has an update. PPO's epoch is eight rollouts and their
updates. A function counts if every rollout enters it, so what happens once in an epoch or in an episode is
left out. Lambdas count as functions, and comprehensions do not. The counts do not depend on the machine or its load.
"""

import argparse
import math
import sys
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType

import lightning as L

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch
from benchmarks.speed.processes import CHECKOUT, RELEASE, call, release_in, run
from benchmarks.speed.settings import WORKLOADS
from benchmarks.speed.training import train

SETTINGS = {
    "SAC": WORKLOADS["sac_pendulum"] | {"random_frames": 128, "frames_per_epoch": 150},
    "PPO": WORKLOADS["ppo_pendulum"]
    | {"num_envs": 4, "rollout_steps": 32, "update_epochs": 2, "frames_per_epoch": 1024},
}
COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


class Calls(L.Callback):
    """Counts the calls of each function during the second epoch. A generator is entered each time that it goes on."""

    def __init__(self) -> None:
        self.counts: Counter[CodeType] = Counter()

    def on_train_epoch_start(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        if trainer.current_epoch == 1:
            sys.setprofile(self._note)

    def on_train_epoch_end(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self.counts[frame.f_code] += 1


def count(settings: dict) -> list[tuple[str, str, float]]:
    """Return the file, the name and the calls in a frame of each function on the steady path."""
    calls = Calls()
    frames = settings["frames_per_epoch"]
    train(settings | {"compile": False, "total_frames": 3 * frames}, Stopwatch(0, math.inf), callbacks=[calls])
    rollouts = frames // (settings["num_envs"] * settings["rollout_steps"])
    package = Path(lrl.__file__).parent
    functions = []
    for code, times in calls.counts.items():
        file = Path(code.co_filename)
        # The epoch's first rollout may be under way before the epoch starts.
        steady = times >= rollouts - 1
        if steady and file.is_relative_to(package) and code.co_name not in COMPREHENSIONS:
            functions.append((str(file.relative_to(package)), code.co_qualname, times / frames))
    return sorted(functions)


def count_all(workloads: dict[str, dict]) -> dict[str, list[tuple[str, str, float]]]:
    return {name: count(settings) for name, settings in workloads.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", action="store_true", help=f"count in commit {RELEASE}, and not in this checkout")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where the release is kept")
    parser.add_argument("--list", action="store_true", help="name each function, with its calls in a frame")
    args = parser.parse_args()
    package = release_in(args.peers) if args.release else CHECKOUT
    for algorithm, functions in run(call(package, "calls.count_all", SETTINGS))["printed"].items():
        files = {file for file, _, _ in functions}
        calls = sum(calls for _, _, calls in functions)
        print(f"{algorithm}: {len(functions)} functions in {len(files)} files, and {calls:.1f} calls in a frame")
        if args.list:
            for file, name, calls in functions:
                print(f"  {calls:7.3f}  {file}  {name}")


if __name__ == "__main__":
    main()
