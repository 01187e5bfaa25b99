"""The speed benchmarks' results as Markdown. A row or a side that was not measured is left out or empty."""

import statistics
from collections.abc import Callable, Iterable
from operator import itemgetter

from benchmarks.speed.rounds import median, rate, ratios
from benchmarks.speed.settings import (
    BUILDS,
    DEFAULT_COSTS,
    FEATURES,
    INTERFACES,
    JOINED,
    STEPPING,
    STEPPINGS,
    WORKLOADS,
)

PEER_NAMES = {
    "run_rltools": "RLtools",
    "run_sb3": "Stable-Baselines3",
    "run_sbx": "SBX",
    "run_sb3_contrib": "sb3-contrib",
    "run_benchmarl": "BenchMARL",
    "run_d3rlpy": "d3rlpy",
    "simulator": "The bare env",
}
SECONDS = itemgetter("seconds")
CPU_SECONDS = itemgetter("cpu_seconds")
PEAK = itemgetter("peak_mb")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def figure(rounds: list[dict], side: str, of: Callable[[dict], float] = rate) -> str:
    value = median(rounds, side, of)
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def multiple(rounds: list[dict], side: str, other: str, of: Callable[[dict], float] = rate) -> str:
    """Give the median of one side's figure as a multiple of another's, and its range if there are several rounds."""
    values = ratios(rounds, side, other, of)
    if not values:
        return ""
    middle = f"{statistics.median(values):.2f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.2f} to {max(values):.2f})"


def measured(results: dict[str, dict], names: Iterable[str]) -> dict[str, list[dict]]:
    return {name: results[name]["rounds"] for name in names if name in results}


def processor_table(results: dict[str, dict[str, dict]]) -> str:
    """Name the processors of each section's rows."""
    rows = [[name, " or ".join(sorted({row["processor"] for row in own.values()}))] for name, own in results.items()]
    return table(["Figures", "Processor"], rows)


def default_cost_table(results: dict[str, dict]) -> str:
    rows = [
        [name, *(multiple(rounds, f"earlier_{how}", f"present_{how}") for how in ("compiled", "eager"))]
        for name, rounds in measured(results, DEFAULT_COSTS).items()
    ]
    return table(["Algorithm", "Compiled", "Eager"], rows)


def joined_table(results: dict[str, dict]) -> str:
    rows = []
    for name, rounds in measured(results, JOINED).items():
        times = [duration(median(rounds, side, SECONDS)) for side in ("apart", "joined")]
        rows.append([JOINED[name][0], *times, multiple(rounds, "joined", "apart")])
    return table(["Work", "A call for each graph", "One call", "Speed of the one call"], rows)


def peer_table(results: dict[str, dict]) -> str:
    rows = []
    for name, rounds in measured(results, WORKLOADS).items():
        for peer in (peer for peer in PEER_NAMES if peer in rounds[0]):
            multiples = [multiple(rounds, side, peer) for side in ("compiled", "release_compiled", "eager")]
            rows.append([WORKLOADS[name]["label"], PEER_NAMES[peer], figure(rounds, peer), *multiples])
    return table(["Work", "Peer", "Peer's frames/s", "Compiled", "The release, compiled", "Eager"], rows)


def release_table(results: dict[str, dict]) -> str:
    rows = []
    for name, rounds in measured(results, WORKLOADS).items():
        speed = [figure(rounds, "compiled"), multiple(rounds, "compiled", "release_compiled")]
        memory = [figure(rounds[-1:], "compiled", PEAK), multiple(rounds[-1:], "compiled", "release_compiled", PEAK)]
        rows.append([WORKLOADS[name]["label"], *speed, *memory])
    return table(["Work, compiled", "Frames/s", "Times the release's", "Peak memory, MiB", "Times the release's"], rows)


def whole_run_table(results: dict[str, dict]) -> str:
    rounds = measured(results, ["whole_run"]).get("whole_run", [])
    rows = []
    for side, label in {"default": "Ours", "release": "The release", "run_sb3": PEER_NAMES["run_sb3"]}.items():
        if any(side in each for each in rounds):
            times = [figure(rounds, side, of) for of in (SECONDS, CPU_SECONDS)]
            rows.append([label, *times, "1" if side == "run_sb3" else multiple(rounds, side, "run_sb3")])
    return table(["Run", "Seconds", "CPU seconds", "Speed, times the peer's"], rows)


def build_table(results: dict[str, dict]) -> str:
    rows = []
    for name, rounds in measured(results, BUILDS).items():
        row = [WORKLOADS[BUILDS[name]]["label"].removesuffix(" (updates)"), str(len(rounds))]
        for of in (SECONDS, CPU_SECONDS, PEAK):
            row += [figure(rounds, "compiled", of), multiple(rounds, "compiled", "release_compiled", of)]
        rows.append(row)
    columns = [each for name in ("Seconds", "CPU seconds", "Peak memory, MiB") for each in (name, "Of the release's")]
    return table(["Work", "Rounds", *columns], rows)


def feature_table(results: dict[str, dict]) -> str:
    features = measured(results, FEATURES)
    gains = {name: ratios(rounds, "compiled", "eager") for name, rounds in features.items()}
    rows = []
    for name, rounds in features.items():
        label, plain = FEATURES[name]
        kept = ""
        if name != plain and gains[name] and gains.get(plain):
            kept = f"{statistics.median(gains[name]) / statistics.median(gains[plain]):.0%} of {FEATURES[plain][0]}'s"
        speeds = [figure(rounds, side) for side in ("eager", "compiled")]
        rows.append([label, *speeds, multiple(rounds, "compiled", "eager"), kept])
    return table(["Work", "Eager, frames/s", "Compiled, frames/s", "Gain", "Share of the plain gain"], rows)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 0.1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def interface_table(results: dict[str, dict]) -> str:
    rows = []
    for name, rounds in measured(results, INTERFACES).items():
        times = [duration(median(rounds, side, SECONDS)) for side in ("ours", "release")]
        rows.append([INTERFACES[name], *times, multiple(rounds, "ours", "release")])
    return table(["Interface", "Time", "The release's", "Speed, times the release's"], rows)


def stepping_table(results: dict[str, dict]) -> str:
    first, *others = STEPPINGS
    rows = [
        [STEPPING[name]["label"], figure(rounds, first), *(multiple(rounds, how, first) for how in others)]
        for name, rounds in measured(results, STEPPING).items()
    ]
    return table(["16 envs", f'`"{first}"`, frames/s', *(f'`"{how}"`' for how in others)], rows)


def ddp_sentence(results: dict[str, dict]) -> str:
    return " ".join(
        f"Together they make {figure(rounds, 'compiled')} frames a second compiled, which is "
        f"{multiple(rounds, 'compiled', 'eager')} times as many as eagerly."
        for rounds in measured(results, WORKLOADS).values()
    )
