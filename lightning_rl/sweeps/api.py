"""`lightning_rl.sweep`: from its arguments to the runs, and from their scores to a report and a picture."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import hide_secrets, secrets_in
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError, check_choice, check_count, import_extra
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.reports import Report, usual_mode
from lightning_rl.results.statistics import differences, ranks, summarize_scores
from lightning_rl.settings.classes import Settings
from lightning_rl.sweeps.display import Display
from lightning_rl.sweeps.folders import Run, is_of_earlier_release, lock
from lightning_rl.sweeps.inputs import script_definitions
from lightning_rl.sweeps.plan import (
    Config,
    Plan,
    Variant,
    as_earlier_sweeps_wrote,
    check_seeds,
    checksum,
    group_labels,
)
from lightning_rl.sweeps.processes import Processes
from lightning_rl.sweeps.ranges import Ranges, extremes, read_ranges, warn_of_repeats, with_types
from lightning_rl.sweeps.runner import Runner, failure
from lightning_rl.sweeps.training import Checked, Scoring, check
from lightning_rl.training.diagnosis import LOGGER

SUMMARY = "summary.json"
PICTURE = "curves.png"
TRIALS = 20
FINAL_SEEDS = 3


@dataclass(frozen=True)
class Group:
    """The runs of one variant, and the `values` that set it apart."""

    label: str
    values: Settings
    runs: list[Run]


@dataclass(frozen=True)
class Layout:
    """What a sweep trains, and where.

    Attributes:
        ranges: Those of a search.
        variants: Those of the grid, or a few that between them have the extremes of the ranges.
    """

    plan: Plan
    ranges: Ranges
    variants: list[Variant]
    root: Path


def sweep(
    *configs: Config | Algorithm | ExperienceDataModule,
    seeds: Sequence[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Config | None = None,
    trials: int | None = None,
    final_seeds: Sequence[int] | None = None,
    storage: str | None = None,
    prune: bool = True,
    jobs: int = 1,
    episodes: int = 20,
    metric: str | None = None,
    mode: Literal["max", "min"] | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Report:
    """Train many runs, each in a process and a folder of its own. The same call goes on where it stopped.

    Args:
        configs: Recipes, config files, mappings such as `{"model.lr": 1e-3}`, an algorithm or a DataModule. Each wins
            over those before it. An algorithm counts only with the arguments that you set.
        seeds: The seeds of each setting. By default the data's own, or else 1, 2 and 3, or 0 for a search's trials.
        grid: The values to compare for each dotted key. The key "config" takes recipes or files.
        search: The ranges to search for each dotted key, a file of them, or "default".
        trials: How many trials the search has in all, over all workers. By default 20.
        final_seeds: The seeds that the search's winner is trained and reported on. By default the next three.
        storage: The URL of an Optuna storage for the search. By default it is a file in the folder.
        prune: Whether a search stops trials that fall behind.
        jobs: How many runs train at once. Each gets an equal share of torch's threads, and a model that trains on one
            thread gives the same result with any number.
        episodes: The fresh episodes that score each run's last weights.
        metric: What to score. By default "eval/return", or the held-out loss where there is no env. One under "eval/"
            is measured on the fresh episodes, and any other is read at the run's last evaluation. A federation's score
            is the mean over its clients' envs.
        mode: Whether the highest or the lowest score is best. By default the lowest only for a "loss/" metric.
        folder: The sweep's folder, in place of `trainer.default_root_dir`. By default it is `lightning_logs/sweep_` and
            a checksum of the settings.

    Returns:
        What `--json` prints and summary.json holds: "groups", each with its "mean", "interquartile_mean", "rank",
        "difference" from the best group, "failed" and "runs", and after a search "search", with its "trials", the
        "best" one and the winner's "config".
    """
    plan = Plan(configs)
    jobs = check_count("jobs", jobs)
    episodes = check_count("episodes", episodes)
    if seeds is None:
        seeds = _usual_seeds(plan, searching=search is not None)
    seeds = check_seeds("seeds", seeds)
    if search is None:
        if trials is not None or final_seeds is not None or storage is not None or not prune:
            raise UsageError("trials, final_seeds, storage and pruning are for a search. Give --search default too.")
    else:
        if grid:
            raise UsageError("A sweep takes a grid or a search, not both. In the search, list the grid's values.")
        import_extra("optuna", "search")
        trials = check_count("trials", TRIALS if trials is None else trials)
        final_seeds = _unused_seeds(seeds, final_seeds)
    layout = _lay_out(plan, grid, search, seeds[0], folder)
    layout = _earlier_layout(configs, grid, search, seeds[0], folder) or layout
    if trials is not None:
        warn_of_repeats(layout.ranges, trials)

    root = layout.root
    candidates = [variant.seeded(seeds[0]) for variant in layout.variants]
    processes = Processes(jobs, script_definitions(candidates), secrets_in(candidates))
    with Display(plan.given("trainer", "enable_progress_bar") is not False) as display:
        checked = processes.call(partial(check, candidates), {"warning": display.warn}, log=None)
        scoring = _scoring(checked, metric, mode, episodes)
        runner = Runner(root, processes, display, checked[-1].modules)
        report: Report = {"folder": str(root), **asdict(scoring)}
        groups = []
        if search is None:
            for variant, label in zip(layout.variants, group_labels(layout.variants), strict=True):
                groups.append(Group(label, variant.values, _runs(variant, root / variant.folder_name, seeds, scoring)))
        else:
            from lightning_rl.sweeps.search import Search

            assert trials is not None and final_seeds is not None
            ranges = with_types(layout.ranges, checked)
            halved = _is_halved(checked, scoring)
            searching = Search(layout.plan, ranges, seeds, trials, scoring, runner, halved)
            winner, report["search"] = searching.run(storage, prune)
            number = report["search"]["best"]["number"]
            final_runs = _runs(winner, root / f"winner_{number}", final_seeds, scoring)
            groups.append(Group(f"{winner.algorithm}, trial {number}", winner.values, final_runs))
        # Every group's first seed comes before any second one.
        runs = [run for same_seed in zip(*(group.runs for group in groups), strict=True) for run in same_seed]
        runner.finish_all(runs, len(groups))
        runner.check_inputs((run.folder for run in runs), going_on=False)
    if not any("score" in run.result for run in runs):
        raise failure("Every run failed.", runs[0])
    report["groups"] = _summarize(groups, scoring.mode)
    _say_what_has_not_learned(report["groups"])
    with lock(root):
        report["picture"] = _draw(report["groups"], scoring.metric, root)
        write_atomically(json.dumps(report, indent=1, default=str), root / SUMMARY)
    return json.loads(json.dumps(report, default=str))


def _lay_out(
    plan: Plan, grid: Mapping[str, Sequence[Any]] | None, search: Config | None, seed: int, folder: object
) -> Layout:
    if search is None:
        ranges: Ranges = {}
        variants = plan.grid(grid or {})
    else:
        ranges = read_ranges(search, plan)
        variants = [plan.variant(values) for values in extremes(ranges)]
    name = folder or plan.given("trainer", "default_root_dir")
    root = _local_folder(name or _default_folder([variant.seeded(seed) for variant in variants]))
    return Layout(plan, ranges, variants, root)


def _earlier_layout(
    configs: Sequence[object], grid: object, search: object, seed: int, folder: object
) -> Layout | None:
    """Return the layout of a sweep that an earlier release began, which wrote an algorithm with its defaults."""
    found: list[Algorithm] = []
    layers = [{"model": config} if isinstance(config, Algorithm) else config for config in configs]
    then = as_earlier_sweeps_wrote({"layers": layers, "grid": grid, "search": search}, found)
    if not found:
        return None
    with suppress(UsageError):
        layout = _lay_out(Plan(then["layers"]), then["grid"], then["search"], seed, folder)
        if is_of_earlier_release(layout.root):
            return layout
    return None


def _usual_seeds(plan: Plan, searching: bool) -> list[int]:
    own = plan.given("data", "seed")
    if own is not None:
        return [own]
    return [0] if searching else [1, 2, 3]


def _unused_seeds(used: list[int], given: Sequence[int] | None) -> list[int]:
    if given is None:
        first = max(used) + 1
        given = range(first, first + FINAL_SEEDS)
    seeds = check_seeds("final_seeds", given)
    shared = sorted(set(seeds) & set(used))
    if shared:
        raise UsageError(f"The search uses seed {shared[0]}, which would flatter its winner. Give other --final_seeds.")
    return seeds


def _local_folder(name: object) -> Path:
    if "://" in str(name):
        raise UsageError(
            "A sweep's default_root_dir must be a local or mounted folder, as its workers take locks there."
        )
    return Path(os.path.expanduser(str(name))).resolve()  # noqa: PTH111  (`Path` raises for a name such as "~x")


def _default_folder(candidates: Sequence[Settings]) -> str:
    """Name a folder after the settings without their secrets, unless a stored sweep has one named with them."""
    stored = f"lightning_logs/sweep_{checksum(candidates)}"
    return stored if Path(stored).is_dir() else f"lightning_logs/sweep_{checksum(hide_secrets(candidates))}"


def _is_halved(checked: Sequence[Checked], scoring: Scoring) -> bool:
    """Whether a search is scored on logged episodes, of which other seeds would see the same again."""
    held_out = [each.held_out for each in checked if each.held_out is not None]
    if scoring.metric == "loss/validation" and 1 in held_out:
        raise UsageError(
            "A search needs two held-out episodes or more, to choose its winner on some and report it on others. "
            "Raise --data.validation_fraction, or cut long recordings with --data.episode_steps."
        )
    return bool(held_out) and scoring.metric.startswith(("loss/validation", "estimate/"))


def _scoring(checked: Sequence[Checked], metric: str | None, mode: str | None, episodes: int) -> Scoring:
    if metric is None and not all(each.monitor or each.has_env for each in checked):
        raise UsageError(
            "Nothing measures these runs' policies. Give --data.eval_env, or estimate the return from the log with "
            "--trainer.callbacks+=lightning_rl.EstimateReturn."
        )
    usual = dict(each.monitor for each in checked if each.monitor) or {"eval/return": "max"}
    if metric is None and len(usual) > 1:
        raise UsageError(f"These settings are scored by {' and by '.join(usual)}. Choose one with --metric.")
    metric = metric or next(iter(usual))
    mode = mode or usual.get(metric) or usual_mode(metric)
    return Scoring(metric, check_choice("mode", mode, ("max", "min")), episodes)


def _runs(variant: Variant, folder: Path, seeds: Sequence[int], scoring: Scoring) -> list[Run]:
    return [Run(folder / f"seed_{seed}", variant.seeded(seed), scoring) for seed in seeds]


def _summarize(groups: Sequence[Group], mode: str) -> list[Report]:
    """Return each group's results, its statistics, and its place among the groups."""
    results = [list(map(_result, group.runs)) for group in groups]
    scores = [[result.get("score") for result in own] for own in results]
    places = ranks(scores, mode)
    from_best = differences(scores, places.index(1))
    return [
        {
            "label": group.label,
            "values": group.values,
            **summarize_scores(scores[index], mode),
            "difference": from_best[index],
            "failed": scores[index].count(None),
            "rank": places[index],
            "runs": results[index],
        }
        for index, group in enumerate(groups)
    ]


def _say_what_has_not_learned(groups: Sequence[Report]) -> None:
    """Pass on one run's verdict for each group that has any. A run's own output goes to its folder."""
    for group in groups:
        if runs := [run for run in group["runs"] if run.get("not_learned")]:
            count = f"{len(runs)} of {len(group['runs'])} runs did not learn"
            LOGGER.warning(f"{group['label']}: {count}. Seed {runs[0]['seed']}: {runs[0]['not_learned']}")


def _result(run: Run) -> Report:
    return {"seed": run.settings["seed_everything"], "folder": str(run.folder)} | run.result


def _draw(groups: Sequence[Report], metric: str, folder: Path) -> str | None:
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
