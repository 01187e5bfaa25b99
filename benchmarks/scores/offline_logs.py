"""Record the logs that `offline_tables` learns from, with `lightning-rl collect`.

    python -m benchmarks.scores.offline_logs hopper         (or key_to_door, or breakout)

The three Hopper logs are made in D4RL's manner, but they are NOT D4RL's files: the policies are our own PPO's, in
Hopper-v5. Scores on them cannot be compared with published ones.

Each log is a folder of files. A file that exists is kept, so a command that was stopped goes on where it was.
"""

import argparse
import json
import math
import shutil
from pathlib import Path
from typing import Any

from benchmarks.scores.offline_scores import RESULTS, command

LOGS, SUMMARIES = Path("runs/offline_logs"), RESULTS / "offline_logs.json"
LEAST_STEPS = 300_000
# The medium policy is the first whose sampled episodes reach this return.
MEDIUM_RETURN = 1400
HOPPER_PPO = (
    "--model PPO --model.lr 3e-4 --model.critic_lr 1e-3 --model.rollout_steps 128 --model.batch_size 64 "
    "--model.compile true --data.env Hopper-v5 --data.num_envs 16 --data.total_frames 614400 "
    "--data.frames_per_epoch 6144 --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.save_top_k=-1 "
    "--trainer.callbacks.filename=epoch{epoch:03d} --trainer.callbacks.auto_insert_metric_name=false "
    "--trainer.callbacks.save_weights_only=true"
)


def train(settings: str, folder: Path) -> Path:
    """Train the policy that makes a log, or finish training it, and return its checkpoints' folder."""
    last, finished = folder / "checkpoints" / "last.ckpt", folder / "finished"
    if not finished.exists():
        quiet = "--data.seed 0 --data.eval_episodes 1 --trainer.accelerator cpu --trainer.enable_progress_bar false"
        resumed = ["--ckpt_path", last] if last.exists() else []
        command(f"fit {settings} {quiet}", "--trainer.default_root_dir", folder, *resumed)
        finished.touch()
    return last.parent


def collect(checkpoint: Path, file: Path, episodes: int, flags: str) -> dict[str, Any]:
    """Record a file unless it is there, and return its summary."""
    if file.exists():
        return command("inspect", file)
    return command(f"collect --episodes {episodes} {flags}", checkpoint, "--output", file)


def collect_steps(checkpoint: Path, prefix: Path, steps: float, flags: str, first_seed: int) -> None:
    """Record files until they hold `steps`. The first, of 20 episodes, shows how many more are needed."""
    episodes, seed = 20, first_seed
    while steps > 0:
        file = prefix.with_name(f"{prefix.name}_{seed}.pkl")
        summary = collect(checkpoint, file, episodes, f"{flags} --seed {seed}")
        steps, seed = steps - summary["steps"], seed + 1
        episodes = math.ceil(steps / summary["length_mean"])


def hopper(logs: Path) -> list[str]:
    """Record a medium policy, every policy that led to it, and the medium log together with an expert's."""
    checkpoints, early = sorted(train(HOPPER_PPO, logs / "behaviour").glob("epoch*.ckpt")), []
    for checkpoint in checkpoints:
        early.append(checkpoint)
        trial = collect(checkpoint, logs / "trials" / f"{checkpoint.stem}.pkl", 20, "--stochastic")
        if trial["return_mean"] >= MEDIUM_RETURN:
            break
    collect_steps(early[-1], logs / "medium" / "medium", LEAST_STEPS, "--stochastic", 1)
    for number, checkpoint in enumerate(early, 1):  # Each gives an equal share of the steps, as it did in training.
        prefix = logs / "medium_replay" / checkpoint.stem
        collect_steps(checkpoint, prefix, LEAST_STEPS / len(early), "--stochastic", 100 * number)
    expert = train("--config ppo/hopper", logs / "expert_behaviour") / "last.ckpt"
    collect_steps(expert, logs / "expert" / "expert", LEAST_STEPS, "--stochastic", 50)
    for half in ("medium", "expert"):
        shutil.copytree(logs / half, logs / "medium_expert", dirs_exist_ok=True)
    return ["medium", "medium_replay", "expert", "medium_expert"]


def key_to_door(logs: Path) -> list[str]:
    """Record random actions. `collect` needs a checkpoint, but with a noise of 1 its policy is never heeded."""
    untrained = "--model DQN --data.env lightning_rl/KeyToDoor-v0 --data.total_frames 20 --data.frames_per_epoch 20"
    checkpoint = train(untrained, logs / "key_to_door_behaviour") / "last.ckpt"
    collect(checkpoint, logs / "key_to_door" / "random.pkl", 10_000, "--noise 1")
    return ["key_to_door"]


def breakout(logs: Path) -> list[str]:
    """Record a DQN with little, some and much noise, so that the returns vary."""
    settings = "--config dqn/minatar_breakout --data.total_frames 2e5"
    checkpoint = train(settings, logs / "breakout_behaviour") / "last.ckpt"
    for number, noise in enumerate((0.02, 0.2, 0.6)):
        collect_steps(checkpoint, logs / "breakout" / f"noise_{number}", 30_000, f"--noise {noise}", 100 * number)
    return ["breakout"]


def main() -> None:
    tasks = {task.__name__: task for task in (hopper, key_to_door, breakout)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--logs", type=Path, default=LOGS, help="where the logs go")
    arguments = parser.parse_args()
    for name in tasks[arguments.task](arguments.logs):
        summary = command("inspect", arguments.logs / name)
        saved = json.loads(SUMMARIES.read_text()) if SUMMARIES.exists() else {}
        saved[name] = {key: round(summary[key], 3) for key in ("episodes", "steps", "return_mean", "return_max")}
        SUMMARIES.write_text(json.dumps(saved, indent=1) + "\n")
        print(name, saved[name])


if __name__ == "__main__":
    main()
