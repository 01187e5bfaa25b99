"""Write the tables of docs/results.md, the README's headline and the picture of curves from the stored results.

python -m benchmarks.report
"""

import json
import re
import statistics
from pathlib import Path

from lightning_rl.results.curves import Panel, draw_curves

ROOT = Path(__file__).parents[1]
SCORES = ROOT / "benchmarks" / "scores" / "results" / "recipes"
SPEED = ROOT / "benchmarks" / "speed" / "results"
PEER_NAMES = {
    "run_sb3": "Stable-Baselines3",
    "run_sbx": "SBX",
    "run_sb3_contrib": "sb3-contrib",
    "run_benchmarl": "BenchMARL",
    "run_d3rlpy": "d3rlpy",
    "run_rltools": "RLtools",
}
WORKLOAD_NAMES = {
    "ppo_hopper": "PPO, Hopper, 16 envs",
    "ppo_pendulum": "PPO, Pendulum, 4 envs",
    "ddpg_pendulum": "DDPG, Pendulum",
    "sac_pendulum": "SAC, Pendulum, 64x64",
    "sac_halfcheetah": "SAC, HalfCheetah, 256x256",
    "dqn_cartpole": "DQN, CartPole",
    "recurrent_ppo_cartpole": "LSTM PPO, CartPole",
    "gru_mappo_spread": "GRU MAPPO, simple_spread",
    "decision_transformer": "Decision Transformer (updates)",
}
MUJOCO = {
    "Hopper-v5": {"PPO": "ppo/hopper", "PPO, Beta policy": "ppo/hopper_beta", "XQC": "xqc/hopper"},
    "Walker2d-v5": {"PPO": "ppo/walker2d", "PPO, Beta policy": "ppo/walker2d_beta", "XQC": "xqc/walker2d"},
    "HalfCheetah-v5": {name: f"{name.lower()}/halfcheetah" for name in ("PPO", "DDPG", "TD3", "SAC", "XQC")},
    "Ant-v5": {"PPO": "ppo/ant"},
    "Swimmer-v5": {"PPO": "ppo/swimmer"},
    "Reacher-v5": {"PPO": "ppo/reacher"},
    "InvertedPendulum-v5": {"PPO": "ppo/inverted_pendulum"},
    "Humanoid-v5": {"PPO": "ppo/humanoid"},
    "HumanoidStandup-v5": {"PPO": "ppo/humanoid_standup"},
}
PICTURES = {
    "mujoco.png": MUJOCO,
    "curves.png": {
        "Hopper-v5": {"PPO": "ppo/hopper"},
        "CartPole, velocities hidden": {"PPO with a GRU": "ppo/cartpole_no_velocity"},
        "simple_spread": {
            "GRU MAPPO": "mappo/simple_spread_continuous_gru",
            "MADDPG": "maddpg/simple_spread",
            "VDN": "vdn/simple_spread",
        },
    },
    "more-curves.png": {
        "speaker-listener": {"MAPPO": "mappo/speaker_listener"},
        "Pendulum, velocity hidden": {
            "DDPG with an LSTM": "ddpg/pendulum_no_velocity",
            "DDPG without": "ddpg/pendulum_no_velocity_mlp",
        },
        "walker-run": {
            "DDPG with two LSTMs": "ddpg/walker_run_r2d2",
            "An LSTM in the actor only": "ddpg/walker_run_r2d2_mlp_critic",
            "No memory": "ddpg/walker_run_r2d2_mlp",
        },
    },
}
# These are judged by other measures than the mean return.
MEASURES = {
    "sac/point_maze": ["success"],
    "sac/point_maze_no_hindsight": ["success"],
    "sac/point_maze_medium": ["success"],
    "sac/point_maze_medium_no_hindsight": ["success"],
    "mappo/tictactoe": ["loss_rate/player_1", "loss_rate/player_2"],
    "qmix/foraging": ["team_return"],
}
HEADLINE = ("ppo/hopper", "ppo/walker2d", "ppo/halfcheetah", "ppo/humanoid", "mappo/simple_spread_continuous_gru")
RACERS = {"run_sb3": "Stable-Baselines3", "threads": "Ours", "envpool": "Ours on envpool"}


def read_scores() -> dict[str, dict]:
    scores = {}
    for path in sorted(SCORES.glob("*.json")):
        saved = json.loads(path.read_text())
        folder = Path(saved["settings"]["recipe"]).parent.name
        scores[path.stem.replace(f"{folder}_", f"{folder}/", 1)] = saved
    return scores


def number(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2}f}"


def thousands(frames: int) -> str:
    return f"{frames / 1000:,.0f}k" if frames else "offline"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def score_table(scores: dict[str, dict]) -> str:
    rows = []
    for name, saved in scores.items():
        runs = list(saved["seeds"].values())
        each = ", ".join(f"{seed}: {number(run['return'])}" for seed, run in saved["seeds"].items())
        frames, mean = thousands(runs[0]["frames"]), number(statistics.mean(run["return"] for run in runs))
        rows.append([f"`{name}`", frames, mean, each, str(runs[0]["episodes"]), number(saved["random"])])
    return table(["Experiment", "Frames", "Return", "By seed", "Episodes", "Random policy"], rows)


def measure_table(scores: dict[str, dict]) -> str:
    rows = []
    for name, measure in [(name, measure) for name, own in MEASURES.items() if name in scores for measure in own]:
        runs = scores[name]["seeds"]
        first, each = next(iter(runs.values())), ", ".join(f"{seed}: {run[measure]:.3f}" for seed, run in runs.items())
        rows.append([f"`{name}`", thousands(first["frames"]), f"`{measure}`", each, str(first["episodes"])])
    return table(["Experiment", "Frames", "Measure", "By seed", "Episodes"], rows)


def rate(run: dict) -> float:
    return run["frames"] / run["seconds"]


def spread(values: list[float]) -> str:
    """Give the median, and the range if there are several values."""
    median = f"{statistics.median(values):.2f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):.2f} to {max(values):.2f})"


def multiple(rounds: list[dict], side: str, other: str) -> str:
    """Give one side's speed as a multiple of another's, over the rounds that have both."""
    ratios = [rate(each[side]) / rate(each[other]) for each in rounds if side in each and other in each]
    return spread(ratios) if ratios else ""


def start_up_section(results: dict) -> str:
    rows = []
    for name, label in WORKLOAD_NAMES.items():
        first, saved, eager = results[name].values()
        memory = [f"{run['peak_mb'] / eager['peak_mb']:.2f}" for run in (first, saved)]
        later = number(saved["warm_up"]) if saved["warm_up"] >= 1 else "under 1"  # The method is no finer.
        rows.append([label, number(first["warm_up"]), later, str(eager["peak_mb"]), *memory])
    header = ["Work", "First warm-up, s", "Later ones, s", "Eager peak, MB", "First run's, times", "Later runs', times"]
    seconds, ratio = results["policy"].values()
    policy = f"`load_policy` and a first action take {seconds} s, which is {ratio} times as long as `import torch`."
    return f"{table(header, rows)}\n\n{policy}"


def ddp_table(results: dict[str, list[dict]]) -> str:
    rows = [
        [
            WORKLOAD_NAMES[name],
            number(statistics.median(x["eager"] for x in rounds)),
            spread([x["compiled"] / x["eager"] for x in rounds]),
        ]
        for name, rounds in results.items()
    ]
    return table(["Work on each rank", "Eager, frames/s", "Compiled, as a multiple"], rows)


def speed_table(speed: dict[str, list[dict]]) -> str:
    rows = []
    for name in WORKLOAD_NAMES:
        rounds = speed[name]
        for peer in (peer for peer in PEER_NAMES if any(peer in each for each in rounds)):
            paired = [each for each in rounds if peer in each]
            ratios = [multiple(paired, own, peer) for own in ("eager", "compiled")]
            their_rate = number(statistics.median(rate(x[peer]) for x in paired))
            rows.append([WORKLOAD_NAMES[name], PEER_NAMES[peer], str(len(paired)), their_rate, *ratios])
    return table(["Work", "Peer", "Rounds", "Peer's frames/s", "Eager", "Compiled"], rows)


def release_table(eager: dict[str, list[dict]]) -> str:
    pairs = [("release_eager", "run_sb3"), ("eager", "run_sb3"), ("eager", "release_eager")]
    rows = [
        [WORKLOAD_NAMES[name], str(len(rounds)), *(multiple(rounds, *pair) for pair in pairs)]
        for name, rounds in eager.items()
    ]
    return table(["Work", "Rounds", "The release / the peer", "Today / the peer", "Today / the release"], rows)


def simulator_share(rounds: list[dict]) -> str:
    shares = [
        f"{statistics.median(rate(x[own]) / rate(x['simulator']) for x in rounds):.0%} {own}"
        for own in ("eager", "compiled")
    ]
    return f"On Hopper, training runs at this share of the bare simulator's frames per second: {', '.join(shares)}."


def stepping_table(speed: dict[str, list[dict]]) -> str:
    rows = []
    for name, rounds in speed.items():
        if name.startswith("stepping_"):
            gains = [multiple(rounds, how, "sync") for how in ("threads", "envpool")]
            alone = number(statistics.median(rate(x["sync"]) for x in rounds))
            rows.append([name.removeprefix("stepping_").capitalize(), alone, *gains])
    return table(["16 envs", '`"sync"`, frames/s', '`"threads"`', '`"envpool"`'], rows)


def race_table(results: dict[str, dict]) -> str:
    def cell(run: dict) -> str:
        return f"{run['seconds']:.0f} s, {thousands(run['frames'])} frames" + ", not reached" * (not run["reached"])

    rows = [[seed, *(cell(sides[side]) for side in RACERS)] for seed, sides in results.items()]
    totals = {side: sum(sides[side]["seconds"] for sides in results.values()) for side in RACERS}
    rows.append(["Share of the peer's total time", *(f"{total / totals['run_sb3']:.2f}" for total in totals.values())])
    return table(["Seed", *RACERS.values()], rows)


def replay_table(results: dict[str, dict]) -> str:
    rows = [[name.capitalize(), *map(str, figures.values())] for name, figures in results.items()]
    return table(["Sampling", "µs from 100k steps", "µs from 1M", "Ratio"], rows)


def jobs_share(result: dict) -> str:
    return (
        f"With {result['frames']:,} frames a seed, two jobs take {result['two_jobs']['seconds']:.0f} s and one job "
        f"{result['one_job']['seconds']:.0f} s, which is {result['share']:.2f} of the time."
    )


def draw(scores: dict[str, dict]) -> None:
    def curves(name: str) -> list[tuple[list[int], list[float]]]:
        return [(list(map(int, run["curve"])), list(run["curve"].values())) for run in scores[name]["seeds"].values()]

    for file, panels in PICTURES.items():
        lines = {
            title: {label: curves(name) for label, name in each.items() if name in scores}
            for title, each in panels.items()
        }
        drawn = [
            Panel(each, title=title, x_label="frames", y_label="evaluation return")
            for title, each in lines.items()
            if each
        ]
        draw_curves(*drawn, path=ROOT / "docs" / "images" / file)


def fill(page: Path, **sections: str) -> None:
    text = page.read_text()
    for name, content in sections.items():
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", rf"\g<1>{content}\n\g<2>", text, flags=re.S)
    page.write_text(text)


def read_speed(name: str) -> dict:
    return json.loads((SPEED / f"{name}.json").read_text())


def main() -> None:
    scores = read_scores()
    speed = read_speed("speed")
    on_mujoco = [name for panel in MUJOCO.values() for name in panel.values() if name in scores]
    fill(
        ROOT / "docs" / "results.md",
        mujoco=score_table({name: scores[name] for name in on_mujoco}),
        scores=score_table({name: saved for name, saved in scores.items() if name not in (*on_mujoco, *MEASURES)}),
        measures=measure_table(scores),
        speed=speed_table(speed),
        release=release_table(read_speed("eager")),
        simulator=simulator_share(speed["ppo_hopper"]),
        stepping=stepping_table(speed),
        start_up=start_up_section(read_speed("start_up")),
        ddp=ddp_table(read_speed("ddp")),
        race=race_table(read_speed("time_to_return")),
        replay=replay_table(read_speed("replay_sampling")),
        jobs=jobs_share(read_speed("sweep")),
    )
    fill(ROOT / "README.md", headline=score_table({name: scores[name] for name in HEADLINE if name in scores}))
    draw(scores)


if __name__ == "__main__":
    main()
