"""Privileged critics, cost limits and students, each beside what it is to match.

    python -m benchmarks.scores.deploying cheetah_ppo motor_ppo motor_sac
    python -m benchmarks.scores.deploying student student_pendulum --seeds 10 11 12
    python -m benchmarks.scores.deploying privileged --seeds 1 2 3 4 5 6

Each run is stored as it ends, and one that is stored is not made again. The privileged row's settings were chosen on
seed 0, the limits' on seeds 0 to 6, and the student's on seeds 0 to 9.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lightning as L
from filelock import FileLock

import lightning_rl as lrl
from benchmarks.scores.plants import Motor, Sensors, SpeedLimit
from benchmarks.speed.tables import table

RESULTS = Path(__file__).parent / "results" / "deploying.json"
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
NOISY = partial(Sensors, "Pendulum-v1", visible=[0, 1, 2], noise=[0.3, 0.3, 2.0])
NOISY_FRAMES = 100_000
BLIND = partial(Sensors, "InvertedDoublePendulum-v5", visible=[0, 1, 2, 3, 4], noise=0.0)
# The env, the teacher's frames, of which the student has a fifth, and the episodes that a policy is scored on.
STUDENTS = {
    "student": (BLIND, 150_000, 400),
    "student_pendulum": (partial(Sensors, "Pendulum-v1", visible=[0, 1], noise=0.0), 100_000, 100),
}
# The frames for which each goes on from the student's weights.
GOING_ON = {"PPO": 10_000, "SAC": 8000}
# The algorithm, the env, the frames, the limit, the fixed penalties, and the episodes that a policy is scored on.
LIMITS = {
    "cheetah_ppo": (lrl.PPO, SpeedLimit, 300_000, 0.025, (0.5, 1.0, 2.0), 10),
    "motor_ppo": (lrl.PPO, Motor, 100_000, 0.02, (3.0, 5.0, 10.0), 400),
    "motor_sac": (lrl.SAC, Motor, 15_000, 0.02, (3.0, 5.0, 10.0), 400),
}
ROWS = ("privileged", *STUDENTS, *LIMITS)
Run = Callable[[], dict[str, float]]


def train(
    model: lrl.Algorithm, env: Callable, frames: int, seed: int, episodes: int, folder: str = "", **data: object
) -> dict:
    """Score the last checkpoint on episodes that the run has not seen, or with a `cost_limit` the best one."""
    limited = model.cost_limit is not None
    evaluations = {} if limited else {"eval_episodes": 0, "frames_per_epoch": frames}
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or scratch
        trainer = L.Trainer(default_root_dir=folder, **QUIET)
        trainer.fit(model, lrl.RolloutDataModule(env, total_frames=frames, seed=seed, **evaluations, **data))
        scored = lrl.load_model(folder) if limited else model
    data.pop("env_kwargs", None)
    fresh = lrl.RolloutDataModule(env, seed=seed, eval_episodes=episodes, **data)
    (metrics,) = L.Trainer(enable_checkpointing=False, **QUIET).test(scored, fresh, verbose=False)
    return {name: round(metrics[f"eval/{name}"], 4) for name in ("return", "cost") if f"eval/{name}" in metrics}


def teach(env: Callable, teacher_frames: int, episodes: int, seed: int) -> dict[str, float]:
    teacher = lrl.PPO(compile=True)
    taught = train(teacher, env, teacher_frames, seed, episodes)
    student = lrl.Distill(teacher, lrl.GRU(64), compile=True)
    with tempfile.TemporaryDirectory() as folder:
        run = partial(train, env=env, seed=seed, episodes=episodes, privileged=["hidden"])
        figures = run(student, frames=teacher_frames // 5, folder=folder) | {"teacher": taught["return"]}
        for algorithm, frames in GOING_ON.items():
            figures[algorithm] = run(getattr(lrl, algorithm)(initial_weights=folder), frames=frames)["return"]
    return figures


def runs_of(row: str, seed: int) -> Iterator[tuple[str, Run]]:
    if row in STUDENTS:
        yield "student", partial(teach, *STUDENTS[row], seed)
    elif row == "privileged":
        plain = {"drop_observations": ["hidden"]}
        yield "plain", partial(train, lrl.PPO(compile=True), NOISY, NOISY_FRAMES, seed, 200, **plain)
        for side, data in (("plain, 0.6", plain), ("privileged, 0.6", {"privileged": ["hidden"]})):
            yield side, partial(train, lrl.PPO(compile=True), NOISY, NOISY_FRAMES * 6 // 10, seed, 200, **data)
    else:
        algorithm, env, frames, limit, penalties, episodes = LIMITS[row]
        run = partial(train, env=env, frames=frames, seed=seed, episodes=episodes, cost="too_much")
        yield "cost_limit", partial(run, algorithm(cost_limit=limit, compile=True))
        for penalty in penalties:
            yield f"penalty {penalty:g}", partial(run, algorithm(compile=True), env_kwargs={"penalty": penalty})


def read(path: Path = RESULTS) -> dict[str, dict[str, dict[str, dict[str, float]]]]:
    """Return each row's sides, and each side's figures by seed."""
    return json.loads(path.read_text()) if path.exists() else {}


def by_seed(runs: dict[str, dict[str, float]], figure: str, form: str = ".0f") -> str:
    return ", ".join(format(run[figure], form) for run in runs.values())


def mean_return(runs: dict[str, dict[str, float]]) -> str:
    return f"{statistics.mean(run['return'] for run in runs.values()):.0f}"


def sections() -> dict[str, str]:
    """Return the manual's tables."""
    results = read()
    critics = [[side, mean_return(x), by_seed(x, "return")] for side, x in results.get("privileged", {}).items()]
    taught = [
        [f"`{row}`", seed, *(f"{run[name]:.0f}" for name in ("teacher", "return", *GOING_ON))]
        for row in STUDENTS
        for seed, run in results.get(row, {}).get("student", {}).items()
    ]
    limits = [
        [f"`{row}`", side, mean_return(runs), by_seed(runs, "return"), by_seed(runs, "cost", ".3f")]
        for row in LIMITS
        for side, runs in results.get(row, {}).items()
    ]
    return {
        "privileged": table(["Critic, share of the frames", "Return", "By seed"], critics),
        "students": table(["Task", "Seed", "Teacher", "Student", *(f"Then {name}" for name in GOING_ON)], taught),
        "limits": table(["Task", "Kept by", "Return", "By seed", "Cost by seed"], limits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[7, 8, 9])
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"There is no row {min(unknown)}.")
    for row in args.rows or ROWS:
        for seed in args.seeds:
            for side, run in runs_of(row, seed):
                if str(seed) in read(args.results).get(row, {}).get(side, {}):
                    continue
                figures = run()
                print(f"{row}, {side}, seed {seed}: {figures}", flush=True)
                with FileLock(Path(tempfile.gettempdir(), "deploying.lock")):
                    results = read(args.results)
                    results.setdefault(row, {}).setdefault(side, {})[str(seed)] = figures
                    args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
