"""The tables of docs/offline-results.md, on the logs that `offline_logs` records. They are not D4RL's files.

    python -m benchmarks.scores.offline_tables offline_rl

A cell is one model on one log. Each of its seeds is trained through `sweep`, and its last weights play fresh episodes.
A seed that has a result is skipped, and a run that was stopped is resumed. `--only` picks cells by their log or model,
and `--seeds` with no seed prints the table as it stands. Further flags, each as `--name value`, are laid over
each cell's settings for tuning. Seed 0 is for tuning and is never reported.
"""

import argparse
import functools
import json
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning_rl as lrl
from benchmarks.report import table
from benchmarks.scores.offline_logs import LOGS, SUMMARIES
from benchmarks.scores.offline_scores import RESULTS, SMALL_TRANSFORMER, command
from benchmarks.stored_runs import StoredRuns
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.settings.lightning_cli import flags_as_layers
from lightning_rl.sweeps.plan import checksum

STORED = StoredRuns(RESULTS / "offline_tables.json")
HOPPER_LOGS = ("medium", "medium_replay", "medium_expert")
# Each log's env, and the episodes that score a run in it.
ENVS = dict.fromkeys(HOPPER_LOGS, ("--data.eval_env Hopper-v5", 30)) | {
    "key_to_door": ("--data.eval_env lightning_rl/KeyToDoor-v0", 500),
    "breakout": ("--data.eval_env MinAtar/Breakout-v1 --data.eval_max_episode_steps 2500", 200),
}
ASKED = (500, 1000, 1500, 2000, 2500, 3000, 3500)

SHORT = "--model.batch_size 256 --model.schedule cosine --model.compile true --trainer.max_steps 10000"
BC = f"--model BC {SHORT}"
# Long returns, fast targets and a high rate, so that the cost of a fall travels far back in so few updates.
REPLAY = f"{SHORT} --model.gamma 0.999 --model.n_steps 25 --model.tau 0.05 --model.lr 3e-3"
# BEST stands for the best return in the log.
SMALL = f"{SMALL_TRANSFORMER} --model.target_returns [BEST] --model.dropout 0 --model.lr 3e-3"
TRANSFORMER = f"{SMALL} --model.context_length 4 --model.compile true --trainer.max_steps 10000"
DELAYED = f"{TRANSFORMER} --data.delayed_rewards true"
EVERY_TARGET = f"{TRANSFORMER} --model.target_returns [{','.join(map(str, ASKED))}] --trainer.max_steps 5000"


@dataclass
class Cell:
    """A model on a log. Its results belong to these `flags` and to one recording, so changing either starts it anew.

    A recording is known by its steps. One that is made on another machine or version can differ.
    """

    log: str
    model: str
    flags: str
    log_steps: int | None = field(init=False)

    def __post_init__(self) -> None:
        self.log_steps = json.loads(SUMMARIES.read_text()).get(self.log, {}).get("steps")
        words = self.flags.split()  # A later flag wins, and their order makes no new cell.
        self.flags = " ".join(map(" ".join, sorted(dict(zip(words[::2], words[1::2], strict=True)).items())))

    def rows(self) -> list[dict[str, Any]]:
        """Return the results of the seeds that are reported, in their order."""
        rows = json.loads(STORED.path.read_text()) if STORED.path.exists() else []
        return sorted((x for x in rows if vars(self).items() <= x.items() and x["seed"]), key=lambda x: x["seed"])

    def measure(self, seed: int, logs: Path, runs: Path) -> dict[str, Any]:
        source, (env, episodes), flags = logs / self.log, ENVS[self.log], self.flags
        if not source.is_dir():
            sys.exit(f"There is no log in {source}. Record it with python -m benchmarks.scores.offline_logs.")
        if "BEST" in flags:
            flags = flags.replace("BEST", str(round(command("inspect", source)["return_max"])))
        words = f"{flags} {env} --data.eval_episodes 1 --data.updates_per_epoch 5000 --trainer.accelerator cpu".split()
        layers = flags_as_layers([], [*words, "--data.source", str(source)])
        report = lrl.sweep(*layers, seeds=[seed], episodes=episodes, folder=runs / f"{self.log}-{checksum(vars(self))}")
        (run,) = report["groups"][0]["runs"]
        metrics = {name.removeprefix("eval/"): round(value, 3) for name, value in run["metrics"].items()}
        kept = {name: x for name, x in metrics.items() if name.endswith(("return", "return_std", "normalized_score"))}
        return {"updates": run["updates"], "cpu_seconds": run["cpu_seconds"], "episodes": episodes} | kept


@dataclass(frozen=True)
class Table:
    """Each of `models`, by its name and its flags, on each of `logs`."""

    logs: tuple[str, ...]
    models: dict[str, str]
    metric: str = "return"
    digits: int = 0

    def show(self, cells: list[Cell]) -> str:
        """Return a row for each log and a column for each model, with the mean and then each seed."""
        texts: dict[str, dict[str, str]] = {}
        for cell in cells:
            values = [row[self.metric] for row in cell.rows()]
            mean, *each = (f"{x:.{self.digits}f}" for x in [statistics.mean(values or [0]), *values])
            texts.setdefault(cell.log, {})[cell.model] = f"{mean} ({', '.join(each)})" if values else "not run"
        return table(["Log", *texts[cells[0].log]], [[f"`{log}`", *own.values()] for log, own in texts.items()])


TABLES = {
    "offline_rl": Table(HOPPER_LOGS, {"BC": BC, "IQL": f"--model IQL {REPLAY}", "TD3BC": f"--model TD3BC {REPLAY}"}),
    "transformer": Table(
        HOPPER_LOGS,
        {
            "BC": BC,
            "10% BC": f"{BC} --data.top_fraction 0.1",
            "DT": TRANSFORMER,
            "DT delayed": DELAYED,
            "DT spread": f"{DELAYED} --model.spread_rewards true",
        },
        "normalized_score",
        digits=1,
    ),
    "asked": Table(
        ("medium_expert",),
        {f"context {steps}": f"{EVERY_TARGET} --model.context_length {steps}" for steps in (1, 20)},
        f"target_{ASKED[-1]}/return",
    ),
    "default_size": Table(
        ("medium_replay",),
        {"DT": "--model DecisionTransformer --model.target_returns [BEST] --trainer.max_steps 10000"},
        "normalized_score",
        digits=1,
    ),
    "key_to_door": Table(
        ("key_to_door",),
        {
            "BC": "--model BC --trainer.max_steps 2000",
            "DT": f"{SMALL} --model.context_length 20 --model.hidden_size 32 --trainer.max_steps 2000",
        },
        digits=2,
    ),
    "pixels": Table(
        ("breakout",),
        {
            "BC": "--model BC --model.actor CNN --trainer.max_steps 3000",
            "DT": f"{SMALL} --model.context_length 4 --trainer.max_steps 3000",
        },
        digits=1,
    ),
}


def draw_asked(cells: list[Cell]) -> None:
    """Plot the return that was achieved against the one that was asked for, beside the line where they are equal."""
    panels: dict[str, dict[str, list[Any]]] = {}
    for cell in cells:
        if runs := [(ASKED, [row[f"target_{asked}/return"] for asked in ASKED]) for row in cell.rows()]:
            panels.setdefault(cell.log, {"as asked": [(ASKED, ASKED)]})[cell.model] = runs
    if panels:
        drawn = [Panel(lines, log, "return asked for", "return achieved") for log, lines in panels.items()]
        draw_curves(*drawn, path=RESULTS / "offline_asked.png")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    parser.add_argument("--only", nargs="+", default=[], help="logs or models, such as medium_replay IQL")
    parser.add_argument("--logs", type=Path, default=LOGS)
    parser.add_argument("--runs", type=Path, default=Path("runs/offline_tables"), help="where the run folders go")
    given, further = parser.parse_known_args()
    chosen = TABLES[given.table]
    if unknown := set(given.only) - {*chosen.logs, *chosen.models}:
        parser.error(f"{min(unknown)!r} is none of {[*chosen.logs, *chosen.models]}")
    logs, models = ([x for x in names if x in given.only] or names for names in (chosen.logs, chosen.models))
    cells = [Cell(log, model, " ".join([chosen.models[model], *further])) for log in logs for model in models]
    for seed in given.seeds:
        for cell in cells:
            STORED.ensure(vars(cell) | {"seed": seed}, functools.partial(cell.measure, seed, given.logs, given.runs))
    print(chosen.show(cells))
    if given.table == "asked" and not further:
        draw_asked([Cell(log, *model) for log in chosen.logs for model in chosen.models.items()])


if __name__ == "__main__":
    main()
