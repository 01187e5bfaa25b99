"""The suite for default arguments: its rows, the file that keeps their runs, and their table."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from benchmarks.speed.tables import table

RESULTS = Path(__file__).parent / "results" / "defaults.json"
RECIPES = Path(__file__).parent / "results" / "recipes"
# Our defaults on the task as it is and in random units, and the defaults of Stable-Baselines3.
SIDES = ("plain", "units", "peer")


@dataclass(frozen=True)
class Task:
    """An env with the budgets of PPO and of a replay algorithm, and the return that scores 1."""

    env: str
    ppo_frames: int | None
    replay_frames: int
    reference: float
    discrete: bool = False
    terminates: bool = True
    episodes: int = 20


# The references are the tuned runs in benchmark.md of the RL Baselines3 Zoo, which often had more frames. Taxi's is
# about its optimum. Hopper's and the swing-up's are from the result files of XQC and SimbaV2.
TASKS = {
    "cartpole": Task("CartPole-v1", 100_000, 50_000, 500, discrete=True),
    "acrobot": Task("Acrobot-v1", 200_000, 100_000, -74, discrete=True, episodes=50),
    "mountain_car": Task("MountainCar-v0", 300_000, 120_000, -110, discrete=True, episodes=50),
    "taxi": Task("Taxi-v4", 300_000, 100_000, 8, discrete=True, episodes=100),
    "lunar_lander": Task("LunarLander-v3", 500_000, 200_000, 242, discrete=True, episodes=50),
    "pendulum": Task("Pendulum-v1", 100_000, 10_000, -151, terminates=False, episodes=100),
    "mountain_car_continuous": Task("MountainCarContinuous-v0", 200_000, 50_000, 88),
    "lunar_lander_continuous": Task("LunarLanderContinuous-v3", 500_000, 100_000, 271, episodes=50),
    "bipedal_walker": Task("BipedalWalker-v3", 1_000_000, 200_000, 288),
    "swimmer": Task("Swimmer-v5", 500_000, 100_000, 282, terminates=False),
    "hopper": Task("Hopper-v5", 500_000, 100_000, 2828),
    "swingup_sparse": Task("dm_control/cartpole-swingup_sparse-v0", None, 200_000, 780, terminates=False),
}
# With many agents, a row has the env and the frames of a recipe, whose stored return scores 1. Where the algorithm has
# no recipe for the task, that of another stands in.
TEAM_RECIPES = {
    ("MAPPO", "simple_spread"): "mappo_simple_spread_continuous",
    ("MAPPO", "speaker_listener"): "mappo_speaker_listener",
    ("MADDPG", "simple_spread"): "maddpg_simple_spread",
    ("MADDPG", "speaker_listener"): "mappo_speaker_listener",
    ("QMIX", "simple_spread"): "vdn_simple_spread",
    ("QMIX", "speaker_listener"): "mappo_speaker_listener",
}


@dataclass(frozen=True)
class Row:
    """One algorithm on one task.

    Attributes:
        random: The return of random actions, if a recipe's results hold it.
        sides: Those that can run it.
    """

    algorithm: str
    task: str
    env: str
    frames: int
    reference: float
    episodes: int
    terminates: bool = True
    env_kwargs: dict = field(default_factory=dict)
    random: float | None = None
    sides: tuple[str, ...] = SIDES

    def score(self, mean_return: float, random: float) -> float:
        """Return the share of the reference's gain over random actions, which is at most 1."""
        return min(1.0, (mean_return - random) / (self.reference - random))


def rows() -> list[Row]:
    """Return every algorithm with each task that it fits."""
    found = []
    for algorithm in ("PPO", "DQN", "SAC", "TD3"):
        for name, task in TASKS.items():
            frames = task.ppo_frames if algorithm == "PPO" else task.replay_frames
            if frames and (algorithm == "PPO" or task.discrete == (algorithm == "DQN")):
                sides = ("plain", "units") if task.env.startswith("dm_control") else SIDES
                facts = (task.env, frames, task.reference, task.episodes, task.terminates)
                found.append(Row(algorithm, name, *facts, sides=sides))
    return found + [_team_row(algorithm, task, recipe) for (algorithm, task), recipe in TEAM_RECIPES.items()]


def _team_row(algorithm: str, task: str, recipe: str) -> Row:
    saved = json.loads((RECIPES / f"{recipe}.json").read_text())
    data = saved["settings"]["data"]["init_args"]
    runs = list(saved["seeds"].values())
    return Row(
        algorithm,
        task,
        data["env"],
        data["total_frames"],
        reference=statistics.mean(run["return"] for run in runs),
        episodes=runs[0]["episodes"],
        env_kwargs=data.get("env_kwargs", {}),
        random=saved["random"],
        sides=("plain",),
    )


@dataclass(frozen=True)
class Results:
    """A JSON file that several commands may add to at once.

    It has the "runs", each set of "defaults" that one of them had, and each task's "random" return.
    """

    path: Path = RESULTS

    def read(self) -> dict:
        return json.loads(self.path.read_text()) if self.path.exists() else {"random": {}, "defaults": {}, "runs": []}

    @contextmanager
    def changing(self) -> Iterator[dict]:
        """Give the file's contents, and write them back whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            saved = self.read()
            yield saved
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps(saved, indent=1) + "\n")
            partial.replace(self.path)


def runs_of(saved: dict, row: Row, side: str) -> dict[int, dict]:
    """Return a row's runs by seed."""
    own = [
        run for run in saved["runs"] if (run["algorithm"], run["task"], run["side"]) == (row.algorithm, row.task, side)
    ]
    return {run["seed"]: run for run in sorted(own, key=lambda run: run["seed"])}


def score_table(saved: dict) -> str:
    """Return each row's mean score over its seeds, and each algorithm's mean over its rows. With no runs, return ""."""
    lines = []
    every_row = rows()
    for algorithm in dict.fromkeys(row.algorithm for row in every_row):
        own = [row for row in every_row if row.algorithm == algorithm]
        scores = [{side: _mean_score(saved, row, side) for side in SIDES} for row in own]
        for row, by_side in zip(own, scores, strict=True):
            if any(score is not None for score in by_side.values()):
                lines.append([algorithm, row.task, f"{row.frames / 1000:,.0f}k", *_cells(saved, row, by_side)])
        plain = [by_side["plain"] for by_side in scores if by_side["plain"] is not None]
        if len(plain) > 1:
            counted = f"Mean of {len(plain)} of {len(own)} tasks" if len(plain) < len(own) else "Mean"
            lines.append([f"**{algorithm}**", counted, "", f"**{statistics.mean(plain):.2f}**", "", "", "", ""])
    header = [
        "Algorithm",
        "Task",
        "Frames",
        "Score",
        "Return by seed",
        "Reference",
        "Random units",
        "Stable-Baselines3",
    ]
    return f"{table(header, lines)}\n\n{_footnote(saved)}" if lines else ""


def _mean_score(saved: dict, row: Row, side: str) -> float | None:
    runs = runs_of(saved, row, side).values()
    random = saved["random"].get(row.task) if row.random is None else row.random
    return statistics.mean(row.score(run["return"], random) for run in runs) if runs else None


def _cells(saved: dict, row: Row, scores: dict[str, float | None]) -> list[str]:
    def score(side: str) -> str:
        return "" if scores[side] is None else f"{scores[side]:.2f}"

    def returns(side: str) -> str:
        runs = runs_of(saved, row, side).items()
        return ", ".join(f"{seed}: {run['return']:.4g}{'†' * bool(run.get('not_learned'))}" for seed, run in runs)

    others = [f"{score(side)} ({returns(side)})" if score(side) else "" for side in ("units", "peer")]
    return [score("plain"), returns("plain"), f"{row.reference:.4g}", *others]


def _footnote(saved: dict) -> str:
    commits = dict.fromkeys(run["commit"] for run in saved["runs"] if "commit" in run)
    notes = [f"Our runs are of commit{'s' * (len(commits) > 1)} {', '.join(commits)}."] if commits else []
    if any(run.get("not_learned") for run in saved["runs"]):
        notes.append("A run with a † said that it had not learned.")
    return " ".join(notes)
