"""What a sweep ends with: each group's scores and statistics, and one picture of the curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_rl.cli import Report
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.statistics import summarize_scores
from lightning_rl.sweeps.folders import Run

PICTURE = "curves.png"


def summarize_group(label: str, values: Mapping[str, object], runs: Sequence[Run]) -> Report:
    """Return each run's result, and the statistics of those that have a score."""
    results = [{"seed": run.settings["seed_everything"], "folder": str(run.folder)} | run.result for run in runs]
    scores = [result["score"] for result in results if "score" in result]
    statistics = summarize_scores(scores) if scores else {"mean": None, "interquartile_mean": None}
    return {"label": label, "values": values, **statistics, "runs": results}


def draw_groups(groups: Sequence[Report], metric: str, folder: Path) -> str | None:
    """Draw one panel for each env, and return the picture's path. Runs that were never evaluated leave none."""
    panels: dict[tuple[str, str], dict[str, list[tuple[list[int], list[float]]]]] = defaultdict(dict)
    for group in groups:
        for run in group["runs"]:
            if curve := run.get("curve"):
                lines = panels[run["env"], run["step_unit"]].setdefault(group["label"], [])
                lines.append((list(map(int, curve)), list(curve.values())))
    if not panels:
        return None
    draw_curves(*(Panel(lines, env, unit, metric) for (env, unit), lines in panels.items()), path=folder / PICTURE)
    return str(folder / PICTURE)
