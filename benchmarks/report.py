"""Write the tables of docs/results.md, the README's headline and the picture of curves from the stored results.

python -m benchmarks.report
"""

import json
import re
import statistics
from pathlib import Path

from benchmarks.scores import converted, deploying, federated, suite
from benchmarks.speed import rounds, tables
from benchmarks.speed.settings import STEPPING
from benchmarks.speed.tables import table
from lightning_rl.results.curves import Panel, draw_curves

ROOT = Path(__file__).parents[1]
SCORES = ROOT / "benchmarks" / "scores" / "results" / "recipes"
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


def speed_sections() -> dict[str, str]:
    speed, features, interfaces, ddp = map(read_speed, ("speed", "features", "interfaces", "ddp"))
    stepping = {name: row for name, row in speed.items() if name in STEPPING}
    by_section = {
        "Beside the peers and the release, a whole run and the first build": {
            name: row for name, row in speed.items() if name not in stepping
        },
        "Features, interfaces, stepping and two ranks": features | interfaces | stepping | ddp,
    }
    return {
        "processor": tables.processor_table(by_section),
        "peers": tables.peer_table(speed),
        "release": tables.release_table(speed),
        "whole_run": tables.whole_run_table(speed),
        "build": tables.build_table(speed),
        "stepping": tables.stepping_table(speed),
        "features": tables.feature_table(features),
        "joined": tables.joined_table(read_speed("joined")),
        "interfaces": tables.interface_table(interfaces),
        "ddp": tables.ddp_sentence(ddp),
    }


def read_speed(name: str) -> dict:
    return rounds.read(rounds.RESULTS / f"{name}.json")


def main() -> None:
    scores = read_scores()
    on_mujoco = [name for panel in MUJOCO.values() for name in panel.values() if name in scores]
    fill(
        ROOT / "docs" / "results.md",
        mujoco=score_table({name: scores[name] for name in on_mujoco}),
        scores=score_table({name: saved for name, saved in scores.items() if name not in (*on_mujoco, *MEASURES)}),
        measures=measure_table(scores),
        defaults=suite.score_table(suite.Results().read()),
        federated=federated.score_table(),
        race=race_table(read_speed("time_to_return")),
        replay=replay_table(read_speed("replay_sampling")),
        jobs=jobs_share(read_speed("sweep")),
        **speed_sections(),
        **deploying.sections(),
        **converted.sections(),
    )
    fill(ROOT / "README.md", headline=score_table({name: scores[name] for name in HEADLINE if name in scores}))
    draw(scores)
    federated.draw_traffic(ROOT / "docs" / "images" / "federated.png")


if __name__ == "__main__":
    main()
