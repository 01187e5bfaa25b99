"""`lightning-rl sweep`."""

import argparse
import shlex
from collections import Counter

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.foreign_names import FOREIGN
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report, aligned, describe_estimate, number

EPILOG = """\
Every other flag is a setting, as for fit. --trainer.default_root_dir is the sweep's folder.
  lightning-rl sweep --config ppo/hopper --seeds 1 2 3 4 5 --jobs 2
  lightning-rl sweep --config sac/pendulum --grid model SAC TD3 --grid model.lr 1e-3 3e-4
  lightning-rl sweep --config ppo/pendulum --search default --trials 30

The same command goes on where it stopped, and shares the work if it is started more than once.
"""
OPTIONS = ("seeds", "search", "trials", "final_seeds", "storage", "prune", "jobs", "episodes", "metric", "mode")
OWN_FLAGS = (*(name for name in OPTIONS if name != "prune"), "grid", "no_pruning")
SECTIONS = ("model", "data", "trainer", "seed_everything")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EPILOG
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("-c", "--config", action="append", default=[], help="a YAML file, or a recipe such as ppo/hopper")
    add("--seeds", type=int, nargs="+", help="the seeds of each setting (default: 1 2 3, or 0 for a search's trials)")
    add("--grid", action="append", nargs="+", default=[], metavar=("KEY", "VALUE"), help="values to compare")
    add("--jobs", type=int, default=1, help="how many runs train at once (default: 1)")
    add("--episodes", type=int, default=20, help="the fresh episodes that score each run (default: 20)")
    add("--metric", help="what to score (default: eval/return, or the held-out loss where there is no env)")
    add("--mode", choices=["max", "min"], help="which score is best (default: min for loss/..., or else max)")
    add("--print_config", action="store_true", help="print the settings that the runs share, and do not train")
    add = parser.add_argument_group("search").add_argument
    add("--search", metavar="FILE", help="a YAML file of ranges, or 'default' for the algorithm's own")
    add("--trials", type=int, help="how many trials the search has, over all workers (default: 20)")
    add("--final_seeds", type=int, nargs="+", help="the seeds that the winner is reported on (default: the next 3)")
    add("--storage", metavar="URL", help="an Optuna storage (default: a file in the sweep's folder)")
    add("--no_pruning", dest="prune", action="store_false", help="train every trial to its end")
    parser.set_defaults(settings=[])


def run(args: argparse.Namespace) -> Report | None:
    from lightning_rl.sweeps.processes import start_server

    if len({key for key, *_ in args.grid}) < len(args.grid):
        raise UsageError("--grid names a key twice. Give all of a key's values after one --grid.")
    _check_words(args.settings)
    if not args.print_config:
        start_server()  # It imports the library while this process does.

    with importing():
        from lightning_rl.settings.lightning_cli import fit, flags_as_layers
        from lightning_rl.settings.merging import gather, overlay
        from lightning_rl.sweeps.api import sweep

    if args.print_config:
        return fit(args.config, None, args.settings, print_config=True)
    layers = flags_as_layers(args.config, args.settings)
    settings = overlay(gather({}, args.config, ()), layers)
    grid = {key: [_grid_value(settings, key, text) for text in texts] for key, *texts in args.grid}
    return sweep(*args.config, *layers, grid=grid, **{name: getattr(args, name) for name in OPTIONS})


def _grid_value(settings: dict[str, object], key: str, text: str) -> object:
    from lightning_rl.settings.merging import read_flags

    return text if key == "config" else read_flags(settings, [(key, text)])[0][key]


def _check_words(words: list[str]) -> None:
    """Catch the two slips that the settings' own errors would mislead about."""
    for index, word in enumerate(words):
        if word.startswith("--"):
            name = word.removeprefix("--").partition("=")[0]
            values = words[index + 1 : index + 3]
            is_setting = "." in name or name in SECTIONS or name.replace("-", "_") in FOREIGN.keys() - {"seed"}
            near = suggestion(name, OWN_FLAGS)
            if near and not is_setting:
                raise UsageError(f"sweep does not take --{name}.{near}")
            if len(values) == 2 and not any(value.startswith("--") for value in values):
                raise UsageError(f"{word} takes one value. To compare several: --grid {name} {shlex.join(values)}")


def describe(report: Report) -> str:
    groups = report["groups"]
    lines = []
    if "search" in report:
        lines += _describe_search(report["search"])
    table = [["group", *(f"seed {run['seed']}" for run in groups[0]["runs"]), "mean", "interquartile mean"]]
    table[0].append("difference from the best" if any(group["difference"] for group in groups) else "")
    for group in sorted(groups, key=lambda group: group["rank"]):
        scores = [number(run["score"]) if "score" in run else "failed" for run in group["runs"]]
        estimates = [describe_estimate(group[x]) for x in ("mean", "interquartile_mean")]
        from_best = describe_estimate(group["difference"]) if group["difference"] else ""
        table.append([group["label"], *scores, *estimates, from_best])
    runs = [run for group in groups for run in group["runs"]]
    fresh = any(run.get("fresh_episodes") for run in runs)
    measure = f"{report['metric']} on {report['episodes']} fresh episodes" if fresh else f"Final {report['metric']}"
    lines += [f"{measure}, with 95% t intervals over seeds:", *aligned(table)]
    if failed := [run for run in runs if "score" not in run]:
        lines.append("A failed run counts as worse than any other. The same command tries it again.")
        lines += [f"{run['folder']}: {run.get('error', 'Another worker is trying it again.')}" for run in failed]
    return "\n".join([*lines, f"Wrote {report['picture'] or report['folder']}"])


def _describe_search(search: Report) -> list[str]:
    from lightning_rl.sweeps.plan import rounded_label

    trials = search["trials"]
    best = search["best"]
    label = rounded_label(best["values"])
    unused = "seeds, and logged episodes," if search["scoring_half"] else "seeds"
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial["state"] for trial in trials).items())
    return [
        f"{len(trials)} trials: {counts}.",
        *(f"Trial {trial['number']} failed: {trial['error']}" for trial in trials if "error" in trial),
        f"Trial {best['number']} won, with {number(best['score'])} in the search: {label}",
        f"Train it with: lightning-rl fit --config {shlex.quote(search['config'])}",
        f"Its score below is from {unused} that had no say in the search.",
    ]
