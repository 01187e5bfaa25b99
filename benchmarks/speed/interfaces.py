"""The time of the smallest commands and of a policy's call, beside the last release's.

    python -m benchmarks.speed.interfaces
    python -m benchmarks.speed.interfaces fit call_named --trial

A command is timed from the start of its process to its exit. Each side trains its own checkpoints.
"""

import tempfile
from collections.abc import Generator
from functools import partial
from pathlib import Path

from benchmarks.speed import rounds
from benchmarks.speed.processes import CHECKOUT, call, laps, python, release_in, run
from benchmarks.speed.rounds import Sides
from benchmarks.speed.settings import INTERFACES
from benchmarks.speed.tables import interface_table

ENV = "CartPole-v1"
CHECKPOINT = "trained/checkpoints/last.ckpt"
FIT = ["-m", "lightning_rl", "fit", "--model", "PPO", "--data.env", ENV, "--data.total_frames", "1"]
FIT += [
    "--data.num_envs",
    "1",
    "--model.rollout_steps",
    "64",
    "--model.update_epochs",
    "1",
    "--data.eval_episodes",
    "1",
]
COMMANDS = {
    "fit": FIT,
    "evaluate": ["-m", "lightning_rl", "evaluate", CHECKPOINT, "--episodes", "1"],
    "inspect": ["-m", "lightning_rl", "inspect", ENV],
    "inspect_checkpoint": ["-m", "lightning_rl", "inspect", CHECKPOINT],
    "collect": ["-m", "lightning_rl", "collect", CHECKPOINT, "--episodes", "20", "--output", "output.pkl"],
    "export": ["-m", "lightning_rl", "export", CHECKPOINT, "--output", "output.pt2"],
    "load_policy": ["-c", f"import lightning_rl; lightning_rl.load_policy({CHECKPOINT!r})([0.0, 0.0, 0.0, 0.0])"],
    "import_torch": ["-c", "import torch"],
}
CALL_SECONDS = 0.5


def command_times(name: str, package: Path, folder: Path) -> Generator[dict, None, None]:
    if not folder.exists():  # This also brings the package's bytecode and the disk's cache up to date.
        folder.mkdir()
        run(python(package, *FIT, "--trainer.default_root_dir", "trained"), folder)
    while True:
        result = run(python(package, *COMMANDS[name]), folder)
        del result["printed"]
        for output in folder.glob("output.*"):
            output.unlink()
        yield result


def call_times(name: str, package: Path) -> Generator[dict, None, None]:
    for lap in laps(call(package, f"policy_calls.{name}", {"warmup_frames": 1, "lap_seconds": CALL_SECONDS})):
        yield {clock: lap[clock] / lap["frames"] for clock in ("seconds", "cpu_seconds")}


def sides_of(name: str, peers: Path, folder: Path) -> Sides:
    packages = {"release": release_in(peers), "ours": CHECKOUT}
    if name == "import_torch":
        del packages["release"]
    if name in COMMANDS:
        return {side: command_times(name, package, folder / side) for side, package in packages.items()}
    return {side: call_times(name, package) for side, package in packages.items()}


def main() -> None:
    parser = rounds.make_parser(description=__doc__, rows=INTERFACES, results="interfaces")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where the release is kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = rounds.measure(args, INTERFACES, partial(sides_of, peers=args.peers, folder=Path(folder)))
    print(interface_table(results))


if __name__ == "__main__":
    main()
