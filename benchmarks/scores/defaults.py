"""Train each algorithm with no arguments on a suite of tasks, and score its last weights against tuned references.

    python -m benchmarks.scores.defaults --jobs 2
    python -m benchmarks.scores.defaults SAC TD3 pendulum hopper --units
    python -m benchmarks.scores.defaults PPO DQN --peer --seeds 1
    python -m benchmarks.scores.defaults DQN cartpole --seeds 0 --model lr=3e-4 schedule=linear

A score is (return - random) / (reference - random), and at most 1. Each run is stored as it ends, with its commit and
the algorithm's defaults. The same command goes on where it stopped, and repeats the runs whose defaults have changed.
A trial, with --model, --data, --budget or --trial, stores nothing. Seed 0 is for tuning, so it is always a trial.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

import lightning_rl as lrl
from benchmarks.peers import peer_arguments, run_peer
from benchmarks.scores import suite
from benchmarks.scores.suite import Results, Row
from benchmarks.scores.units import TASK_REWARD
from lightning_rl.arguments import argument_defaults, to_plain
from lightning_rl.data.playing import summarize
from lightning_rl.policy.actors import Actors, RandomActor
from lightning_rl.settings.lightning_cli import flags_as_layers
from lightning_rl.sweeps.plan import checksum

PACKAGE = Path(lrl.__file__).parent
RANDOM_EPISODES = 100
TRAINER = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@dataclass(frozen=True)
class Job:
    """One run: a seed of a row, for one of `suite.SIDES`."""

    row: Row
    side: str
    seed: int

    @property
    def key(self) -> dict:
        return {"algorithm": self.row.algorithm, "task": self.row.task, "side": self.side, "seed": self.seed}

    @property
    def name(self) -> str:
        return f"{self.row.algorithm} {self.row.task} {self.side} seed {self.seed}"


def choose_rows(names: list[str], side: str) -> list[Row]:
    """Return the named algorithms' rows on the named tasks. With no name of a kind, all of that kind are meant."""
    rows = suite.rows()
    algorithms = dict.fromkeys(row.algorithm for row in rows)
    tasks = dict.fromkeys(row.task for row in rows)
    if unknown := [name for name in names if name not in algorithms | tasks]:
        sys.exit(f"There is no algorithm or task {unknown[0]!r}. Choose from {', '.join(algorithms | tasks)}.")
    algorithms = [name for name in names if name in algorithms] or algorithms
    tasks = [name for name in names if name in tasks] or tasks
    chosen = [row for row in rows if row.algorithm in algorithms and row.task in tasks and side in row.sides]
    return chosen or sys.exit(f"No row of the {side} side has those algorithms and tasks.")


def defaults_of(algorithm: str) -> dict:
    return to_plain(argument_defaults(getattr(lrl, algorithm)))


def is_stored(saved: dict, job: Job) -> bool:
    """Whether the run has been made with today's defaults. An argument that has come or gone changes nothing."""
    run = suite.runs_of(saved, job.row, job.side).get(job.seed)
    if run is None or job.side == "peer":
        return run is not None
    then = saved["defaults"][run["defaults"]]
    return all(then.get(name, value) == value for name, value in defaults_of(job.row.algorithm).items())


def present_commit() -> str:
    """Return the commit of the package, with "-dirty" if that has been edited since."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=PACKAGE, capture_output=True, text=True).stdout.strip()

    return (git("rev-parse", "--short", "HEAD") or "unknown") + "-dirty" * bool(git("status", "--porcelain", "."))


def code_checksum() -> str:
    """Name the package's code, so that no run is resumed by other code than began it."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py")))).hexdigest()[:8]


def random_return(row: Row) -> float:
    """Return the mean return of random legal actions."""
    with closing(lrl.RolloutDataModule(row.env, env_kwargs=row.env_kwargs, eval_episodes=RANDOM_EPISODES)) as data:
        (episodes,) = data.evaluator.play(Actors(map(RandomActor, data.spaces.groups)), seed=0)
        return summarize(episodes, data.spaces)["return"]


class Benchmark:
    """Makes the runs of one command, and adds each to `results` as it ends."""

    def __init__(self, args: argparse.Namespace, results: Results, folder: Path) -> None:
        self.args = args
        self.results = results
        self.folder = folder / code_checksum()
        self.commit = present_commit()
        self.failed: list[str] = []
        self._preparing = threading.Lock()  # Random actions are drawn from the process's one generator.

    def run(self, job: Job) -> None:
        """Make and store one run. One that fails does not hold up the others."""
        try:
            with self._preparing:
                random = self._random(job.row)
            run = self._train_peer(job) if job.side == "peer" else self._train(job)
        except (lrl.UsageError, lrl.RunError, subprocess.CalledProcessError) as error:
            print(f"{job.name} failed. {error}", flush=True)
            self.failed.append(job.name)
            return
        with self.results.changing() as saved:
            saved["runs"] = [each for each in saved["runs"] if not job.key.items() <= each.items()] + [job.key | run]
            if "defaults" in run:
                saved["defaults"][run["defaults"]] = defaults_of(job.row.algorithm)
        curve = " ".join(f"{value:.4g}" for value in run.get("curve", {}).values())
        outcome = f"score {job.row.score(run['return'], random):.2f}, return {run['return']:.4g}"
        print(f"{job.name}: {outcome}, {run['cpu_seconds']} s of CPU. {curve}".strip(), flush=True)

    def _random(self, row: Row) -> float:
        if row.random is not None:
            return row.random
        random = self.results.read()["random"].get(row.task)
        if random is None:
            random = Results(self.args.results).read()["random"].get(row.task) or random_return(row)
            with self.results.changing() as saved:
                saved["random"][row.task] = random
        return random

    def _frames(self, row: Row) -> int:
        return max(1, round(row.frames * self.args.budget))

    def _train_peer(self, job: Job) -> dict:
        row = job.row
        settings = {"algorithm": row.algorithm, "env": row.env, "seed": job.seed, "total_frames": self._frames(row)}
        return run_peer("run_sb3", settings | {"episodes": row.episodes, "defaults": True}, self.args.peers)

    def _train(self, job: Job) -> dict:
        row = job.row
        data = {"env": row.env, "env_kwargs": row.env_kwargs, "total_frames": self._frames(row)}
        metric = "eval/return"
        if job.side == "units":
            units = {"seed": int(checksum([row.task, job.seed]), 16), "shift_reward": not row.terminates}
            data["wrappers"] = [{"benchmarks.scores.units:RandomUnits": units}]
            data["info_keys"] = [f"{TASK_REWARD}:sum"]
            metric = f"eval/{TASK_REWARD}_sum"
        changes = [f"--{part}.{change}" for part in ("model", "data") for change in getattr(self.args, part)]
        model, *changed = flags_as_layers([], [f"--model={row.algorithm}", *changes])
        layers = (model, {"data": data, "trainer": TRAINER}, *changed)
        folder = self.folder / job.name.replace(" ", "_")
        report = lrl.sweep(*layers, seeds=[job.seed], episodes=row.episodes, metric=metric, folder=folder)
        (run,) = report["groups"][0]["runs"]
        return {
            "return": run["score"],
            **{name: run[name] for name in ("frames", "cpu_seconds", "not_learned")},
            "commit": self.commit,
            "defaults": checksum(defaults_of(row.algorithm)),
            "curve": {frames: round(value, 2) for frames, value in run["curve"].items()},
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    rows = suite.rows()
    add("names", nargs="*", help=", ".join(dict.fromkeys([row.algorithm for row in rows] + [row.task for row in rows])))
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--jobs", type=int, default=1, help="how many runs train at once")
    add("--again", action="store_true", help="repeat the stored runs too, unless the code is the same")
    add("--table", action="store_true", help="print the table of the stored runs, and train nothing")
    add("--model", nargs="+", default=[], metavar="NAME=VALUE", help="arguments of the algorithm")
    add("--data", nargs="+", default=[], metavar="NAME=VALUE", help="arguments of the DataModule")
    add("--budget", type=float, default=1.0, help="the share of each row's frames to train on")
    add("--trial", action="store_true", help="store nothing")
    add("--runs", type=Path, default=Path("runs/defaults"), help="where the run folders go")
    add("--results", type=Path, default=suite.RESULTS)
    add("--peers", type=Path, default=Path(".peers"), help="where Stable-Baselines3 is, or is to be, installed")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--units", dest="side", action="store_const", const="units", default="plain", help="train in random units")
    add("--peer", dest="side", action="store_const", const="peer", help="train Stable-Baselines3 with its defaults")
    args = parser.parse_args()
    if args.jobs < 1 or not args.budget > 0:
        parser.error("--jobs and --budget must be above 0")
    if bare := [change for change in (*args.model, *args.data) if "=" not in change]:
        parser.error(f"give {bare[0]!r} as NAME=VALUE, and name the algorithms and tasks first")
    if args.side == "peer" and (args.model or args.data):
        parser.error("--peer takes no --model or --data")
    args.trial = args.trial or bool(args.model or args.data) or args.budget != 1 or 0 in args.seeds
    return args


def main() -> None:
    args = parse_arguments()
    rows = [] if args.table else choose_rows(args.names, args.side)
    torch.set_num_threads(1)  # Each run takes this process's number.
    with ExitStack() as stack:
        folder = args.runs
        results = Results(args.results)
        if args.trial and not args.table:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            results = Results(folder / "trial.json")
        saved = results.read()
        # Every row's first seed comes before any second one.
        jobs = [Job(row, args.side, seed) for seed in dict.fromkeys(args.seeds) for row in rows]
        jobs = [job for job in jobs if args.again or not is_stored(saved, job)]
        if jobs and args.side == "peer":
            peer_arguments("run_sb3", {}, args.peers)  # It is installed once, before the jobs begin.
        benchmark = Benchmark(args, results, folder)
        pool = ThreadPoolExecutor(args.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        list(pool.map(benchmark.run, jobs))
        print(suite.score_table(results.read()) or "No run has been stored.")
    if benchmark.failed:
        sys.exit(f"These runs failed, and are not in the table: {', '.join(benchmark.failed)}")


if __name__ == "__main__":
    main()
