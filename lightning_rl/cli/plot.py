"""Draw the learning curves of the runs beneath some folders, and list their final scores."""

import argparse
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.files import Location
from lightning_rl.results.reports import Report, aligned, describe_estimate, usual_mode

if TYPE_CHECKING:
    from lightning_rl.results.runs import LoggedRun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="a run's folder, or one with runs beneath it")
    parser.add_argument("-o", "--output", help="a .png, .svg or .pdf file (default: curves.png in the first folder)")
    parser.add_argument("--metric", help="the logged value to draw (default: eval/return, or else train/return)")
    parser.add_argument(
        "--x",
        choices=["frames", "time"],
        default="frames",
        help="the horizontal axis; offline runs count updates for frames (default: frames)",
    )


def run(args: argparse.Namespace) -> Report:
    from lightning_rl.results.curves import Panel, draw_curves
    from lightning_rl.results.runs import SECONDS, find_runs, group_runs, without_repeats

    found = find_runs(args.folders)
    metric = _choose_metric(args.metric, found)
    against_time = args.x == "time"
    needed = [metric, SECONDS] if against_time else [metric]
    by_panel: dict[tuple[str, str], list[LoggedRun]] = defaultdict(list)
    skipped = []
    for one in found:
        missing = [tag for tag in needed if tag not in one.scalars]
        if missing and not one.has_failed(metric):
            skipped.append({"folder": one.location, "missing": missing[0]})
        else:
            by_panel[one.env, "seconds" if against_time else one.step_unit].append(one)
    if not by_panel:
        raise UsageError(f"No run with {metric} logged {SECONDS}. Plot with --x frames.")

    panels = []
    rows = []
    repeats = []
    for (env, unit), runs in sorted(by_panel.items()):
        groups = {}
        for label, group in group_runs(runs).items():
            groups[label] = without_repeats(group, metric)
            repeats += [one.location for one in group if one not in groups[label]]
        curves = {
            label: [one.curve(metric, against_time) for one in group if set(needed) <= one.scalars.keys()]
            for label, group in groups.items()
        }
        failed = {label: sum(one.has_failed(metric) for one in group) for label, group in groups.items()}
        panels.append(Panel(curves, title=env, x_label=unit, y_label=metric, failed=failed))
        for label in sorted(groups, key=lambda label: failed[label] / len(groups[label])):
            settings = groups[label][0].shared_settings
            rows.append({"env": env, "label": label, "settings": settings, **_final_scores(groups[label], metric)})
    output = Location(args.output) if args.output else Location(args.folders[0]) / "curves.png"
    draw_curves(*panels, path=output)
    return {"picture": str(output), "metric": metric, "groups": rows, "skipped": skipped, "repeats": repeats}


def describe(report: Report) -> str:
    table = [["env", "group", "runs", "after", "mean", "interquartile mean"]]
    notes = [f"Left out {run['folder']}: it logged no {run['missing']}." for run in report["skipped"]]
    notes += [
        f"Left out {folder}: it repeats another run, with the same seed and curve." for folder in report["repeats"]
    ]
    for group in report["groups"]:
        steps = [run["step"] for run in group["runs"]]
        after = " to ".join(f"{step:,}" for step in sorted({min(steps), max(steps)})) + f" {group['step_unit']}"
        scores = [describe_estimate(group[name]) for name in ("mean", "interquartile_mean")]
        table.append([group["env"] or "-", group["label"], str(len(steps)), after, *scores])
        notes += [f"{run['folder']} failed." for run in group["runs"] if run["score"] is None]
        seeds = [run["seed"] for run in group["runs"] if run["seed"] is not None]
        if len(set(seeds)) < len(seeds):
            notes.append(
                f"Runs of {group['label']} share a seed but differ. If their code or data did, plot them apart."
            )
    heading = f"Final {report['metric']}, with 95% t intervals over runs:"
    return "\n".join([heading, *aligned(table), *notes, f"Wrote {report['picture']}"])


def _choose_metric(asked: str | None, runs: list["LoggedRun"]) -> str:
    logged = sorted({tag for run in runs for tag in run.scalars})
    if not logged:
        raise UsageError("These runs have logged nothing yet. Plot them after their first epoch.")
    wanted = [asked] if asked else ["eval/return", "train/return"]
    for tag in wanted:
        if tag in logged:
            return tag
    hint = suggestion(asked, logged) if asked else ""
    raise UsageError(f"No run logged {' or '.join(wanted)}.{hint} Give --metric one of: {', '.join(logged)}.")


def _final_scores(runs: list["LoggedRun"], metric: str) -> Report:
    from lightning_rl.results.statistics import summarize_scores

    finals = []
    for run in runs:
        step, score = max(run.scalars.get(metric, {}).items(), default=(0, None))
        score = None if run.has_failed(metric) else score
        finals.append({"folder": run.location, "seed": run.seed, "step": step, "score": score})
    scores: list[Any] = [final["score"] for final in finals]
    summary = summarize_scores(scores, usual_mode(metric))
    return {"step_unit": runs[0].step_unit, **summary, "failed": scores.count(None), "runs": finals}
