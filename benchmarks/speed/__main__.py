"""Training speed, a whole run and the first build, beside the peers and the last release, with equal settings.

    python -m benchmarks.speed
    python -m benchmarks.speed dqn_cartpole --sides run_sb3 compiled --trial

Each side has a process of its own, and one runs at a time. Each peer is installed from PyPI into its own environment
under --peers, and the release is taken from git into that folder, unless they are there.
"""

import tempfile
from collections.abc import Generator
from functools import partial
from pathlib import Path

from benchmarks.peers import peer_arguments
from benchmarks.speed import rounds
from benchmarks.speed.hopper_log import write_hopper_shaped_data
from benchmarks.speed.processes import CHECKOUT, Command, call, laps, python, release_in, run
from benchmarks.speed.rounds import Sides, repeat
from benchmarks.speed.settings import BUILDS, LAP_SECONDS, STEPPING, STEPPINGS, WHOLE_RUN, WORKLOADS

ROWS = (*WORKLOADS, *STEPPING, "whole_run", *BUILDS)
SHORT_OFFLINE_RUN = 40  # Its epochs have 2 updates, so it soon logs.
DEFAULT_RUN = """
import json, lightning as L, lightning_rl as lrl
trainer = L.Trainer()
trainer.fit(lrl.{algorithm}(), lrl.RolloutDataModule({env!r}, total_frames={total_frames}, seed={seed}))
print("\\n" + json.dumps(dict([("return", trainer.callback_metrics["eval/return"].item())])))
"""


def sides_of(name: str, peers: Path, seconds: float, log: str) -> Sides:
    if name in STEPPING:
        settings = STEPPING[name] | {"lap_seconds": seconds / 2}
        return {how: laps(call(CHECKOUT, "stepping.batch", settings | {"stepping": how})) for how in STEPPINGS}
    if name == "whole_run":
        return whole_run_sides(peers)
    settings = WORKLOADS[BUILDS.get(name, name)] | {"lap_seconds": seconds}
    if "env" not in settings:
        settings["file"] = log
    if name in BUILDS:
        settings |= {"compile": True, "lap_seconds": 0}
        if "file" in settings:
            settings["total_frames"] = SHORT_OFFLINE_RUN
        packages = {"release_compiled": release_in(peers), "compiled": CHECKOUT}
        return {side: repeat(build, call(path, "training.in_turns", settings)) for side, path in packages.items()}
    return training_sides(settings, peers)


def training_sides(settings: dict, peers: Path) -> Sides:
    def peer_laps(peer: str) -> Generator[dict, None, None]:  # A peer is installed only when its turn comes.
        yield from laps(Command(peer_arguments(peer, settings, peers)))

    sides = {peer: peer_laps(peer) for peer in settings["peers"]}
    released = settings | settings.get("in_release", {}) | {"compile": True}
    sides["release_compiled"] = laps(call(release_in(peers), "training.in_turns", released))
    sides["compiled"] = laps(call(CHECKOUT, "training.in_turns", settings | {"compile": True}))
    if "stepping" not in settings:
        sides["eager"] = laps(call(CHECKOUT, "training.in_turns", settings | {"compile": False}))
    if settings.get("simulator"):
        sides["simulator"] = laps(call(CHECKOUT, "stepping.simulator", settings))
    return sides


def whole_run_sides(peers: Path) -> Sides:
    def theirs() -> dict:
        return whole_run(Command(peer_arguments("run_sb3", WHOLE_RUN, peers)))

    def ours(package: Path) -> dict:
        return whole_run(python(package, "-c", DEFAULT_RUN.format(**WHOLE_RUN)).setting(OMP_NUM_THREADS=None))

    return {"run_sb3": repeat(theirs), "release": repeat(ours, release_in(peers)), "default": repeat(ours, CHECKOUT)}


def whole_run(command: Command) -> dict:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        result = run(command.caching_in(cache), folder)
    return result.pop("printed") | result


def build(command: Command) -> dict:
    """Return how much longer a short run takes with an empty cache than with the one that it leaves."""
    with tempfile.TemporaryDirectory() as cache:
        first = run(command.caching_in(cache))
        later = run(command.caching_in(cache))
    times = {name: first[name] - later[name] for name in ("seconds", "cpu_seconds")}
    return times | {"later_seconds": later["seconds"], "peak_mb": first["printed"]["peak_mb"]}


def main() -> None:
    parser = rounds.make_parser(description=__doc__, rows=ROWS, results="speed")
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--seconds", type=float, default=LAP_SECONDS, help="the least that a side trains in a round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = write_hopper_shaped_data(Path(folder, "log.npz"))
        rounds.measure(args, ROWS, partial(sides_of, peers=args.peers, seconds=args.seconds, log=log))


if __name__ == "__main__":
    main()
