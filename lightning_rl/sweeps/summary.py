"""What a sweep ends with: each group's scores and statistics, and one picture of the curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.reports import Report
from lightning_rl.results.statistics import ranks, summarize_scores
from lightning_rl.settings.classes import Settings
from lightning_rl.sweeps.folders import Run

PICTURE = "curves.png"


def summarize_groups(groups: Mapping[str, Sequence[Run]], values: Sequence[Settings], mode: str) -> list[Report]:
    """Return each group's results, its statistics, and its place among the groups.

    Args:
        values: What sets each group apart.
    """
    results = [list(map(_result, runs)) for runs in groups.values()]
    scores = [[result.get("score") for result in own] for own in results]
    places = ranks(scores, mode)
    return [
        {
            "label": label,
            "values": values[index],
            **summarize_scores(scores[index], mode),
            "failed": scores[index].count(None),
            "rank": places[index],
            "runs": results[index],
        }
        for index, label in enumerate(groups)
    ]


def _result(run: Run) -> Report:
    return {"seed": run.settings["seed_everything"], "folder": str(run.folder)} | run.result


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
    failed = {group["label"]: group["failed"] for group in groups}
    drawn = [Panel(lines, env, unit, metric, failed) for (env, unit), lines in panels.items()]
    draw_curves(*drawn, path=folder / PICTURE)
    return str(folder / PICTURE)
