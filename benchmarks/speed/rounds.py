"""Rounds in which the sides of a comparison take turns, and the file that keeps them."""

import argparse
import json
import platform
import re
import statistics
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
RULES = """
Run it on a quiet machine. The rows that you name are measured anew. With no name, those are measured that lack a
round, so a stopped benchmark goes on. Each round is stored as it ends.
"""
# A side yields one measurement for each round. It has "seconds", and "frames" if it is a lap of training.
Sides = dict[str, Generator[dict, None, None]]


def make_parser(description: str, rows: Iterable[str], results: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description + RULES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=", ".join(rows))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", help="by default all that a row has")
    parser.add_argument("--results", type=Path, default=RESULTS / f"{results}.json")
    parser.add_argument("--trial", action="store_true", help="make one round, and neither read nor store results")
    return parser


def measure(args: argparse.Namespace, rows: Iterable[str], sides_of: Callable[[str], Sides]) -> dict[str, dict]:
    """Measure the rows that are asked for, and return all results. A row that fails does not hold up the others."""
    rows = list(rows)
    if unknown := set(args.rows) - set(rows):
        sys.exit(f"There is no row {min(unknown)}. The rows are {', '.join(rows)}.")
    results = {} if args.trial else read(args.results)
    missing = [name for name in rows if len(results.get(name, {}).get("rounds", ())) < args.rounds]
    failed = []
    for name in args.rows or missing:
        sides = {side: turns for side, turns in sides_of(name).items() if side in (args.sides or [side])}
        rounds = []
        try:
            for each in take_turns(sides, 1 if args.trial else args.rounds):
                rounds.append(each)
                results[name] = {"processor": processor(), "rounds": rounds}
                if not args.trial:
                    args.results.write_text(json.dumps(results, indent=1) + "\n")
                print(f"{name}: {', '.join(f'{side} {describe(run)}' for side, run in each.items())}", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"These rows failed: {' '.join(failed)}")
    return results


def take_turns(sides: Sides, rounds: int) -> Generator[dict[str, dict], None, None]:
    with ExitStack() as stack:
        for turns in sides.values():
            stack.enter_context(closing(turns))
        for _ in range(rounds if sides else 0):
            yield {side: _rounded(next(turns)) for side, turns in sides.items()}


def repeat(function: Callable[..., dict], *arguments: object) -> Generator[dict, None, None]:
    """Return a side that calls the function in each round."""
    while True:
        yield function(*arguments)


def _rounded(run: dict) -> dict:
    return {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in run.items()}


def read(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def processor() -> str:
    """Return the processor's name and its widest vectors. A virtual machine often hides the rest of the name."""
    file = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", file.read_text(), re.M)) if file.exists() else {}
    if "model name" not in facts or "cpu family" not in facts:
        return platform.processor() or platform.machine()
    flags = facts["flags"].split()
    vectors = next((name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in flags), "no AVX2")
    return f"{facts['model name']} (family {facts['cpu family']}, {vectors})"


def describe(run: dict) -> str:
    if "frames" in run:
        return f"{rate(run):.5g}/s ({run['frames'] / run['cpu_seconds']:.5g} by CPU)"
    return f"{run['seconds']:.3g} s ({run['cpu_seconds']:.3g} of CPU)"


def rate(run: dict) -> float:
    return run.get("frames", 1) / run["seconds"]


def median(rounds: list[dict], side: str, figure: Callable[[dict], float] = rate) -> float | None:
    values = [figure(each[side]) for each in rounds if side in each]
    return statistics.median(values) if values else None


def ratios(rounds: list[dict], side: str, other: str, figure: Callable[[dict], float] = rate) -> list[float]:
    """Return one side's figure as a multiple of another's, in each round that has both."""
    return [figure(each[side]) / figure(each[other]) for each in rounds if side in each and other in each]
