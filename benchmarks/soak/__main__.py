"""Do runs survive? Linux only.

    python -m benchmarks.soak kills     kill -9 at random moments, resume, and compare with runs never stopped
    python -m benchmarks.soak leaks     memory, handles and processes over a run ten times the usual length
    python -m benchmarks.soak signals   SIGTERM and Ctrl-C to the real command on two devices

Each writes benchmarks/soak/results/<name>.json, and exits with 1 if it finds a fault.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch._dynamo  # An optimiser imports it when first made. Forked runs then start at once.

import lightning_rl as lrl
import lightning_rl.settings.lightning_cli
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.cli import main as command
from lightning_rl.results.runs import read_scalars

RESULTS = Path(__file__).parent / "results"
# Epochs are short, so that a good share of the kills falls within a save.
SHARED = "--trainer.accelerator cpu --trainer.enable_progress_bar false --data.eval_episodes 1 --data.num_envs 2 "
SHARED += "--data.max_episode_steps 25 --data.frames_per_epoch 32 --data.total_frames 960 --model.batch_size 32"
RUNS = (
    "--model PPO --model.actor GRU --model.rollout_steps 16 --model.update_epochs 2 --data.env CartPole-v1",
    "--model TD3 --model.prioritized true --model.updates_per_frame 0.125 --data.env Pendulum-v1",
    "--model DQN --model.replay_size 400 --data.env CartPole-v1 --data.stepping subprocess",
)
USUAL_FRAMES = 20_000  # Of the recipe ddpg/pendulum.
MOST_GROWTH_MB = 10


def living(group: int) -> list[int]:
    """Return the processes of a process group that have not exited."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, own_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(own_group) == group and state != "Z":
                found.append(int(stat.parent.name))
    return found


def count_survivors(group: int, patience: float = 20) -> int:
    """Wait for a dead run's other processes to end. Kill and count those that do not."""
    deadline = time.monotonic() + patience
    while (left := living(group)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if left:
        os.killpg(group, signal.SIGKILL)
    return len(left)


def _fit(words: list[str], log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = sys.argv[:1]
    sys.exit(command(["fit", *words]))


def fit_for(seconds: float | None, words: list[str], log: Path, root: Path | None = None) -> tuple[int | None, int]:
    """Run `fit` in a fork, and kill it after `seconds`. Return its status, and how many processes it left behind.

    With a `root`, the seconds count from its next save there.
    """
    child = multiprocessing.get_context("fork").Process(target=_fit, args=(words, log))
    before = root and saved_at(root)
    child.start()
    while root and child.is_alive() and saved_at(root) == before:
        child.join(0.02)
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode, count_survivors(child.pid or 0)


def last_of(root: Path) -> Path | None:
    """Return a run's last.ckpt. One that is killed before its first save starts again in a new folder."""
    return next(root.rglob("last.ckpt"), None)


def saved_at(root: Path) -> int | None:
    """Return when a run last saved."""
    return last.stat().st_mtime_ns if (last := last_of(root)) else None


def outcome(last: Path) -> tuple[dict[str, Any], dict[int, float]]:
    """Return a finished run's weights and its evaluation curve."""
    weights = {name: values.tolist() for name, values in read_checkpoint(last)["state_dict"].items()}
    return weights, read_scalars(list(last.parents[1].glob("events.*")))["eval/return"]


def kills(folder: Path, wanted: int = 30) -> dict[str, Any]:
    """Kill runs until `wanted` kills have landed. A run is lost unless it ends exactly as its unbroken twin does."""
    dice, rows = random.Random(0), []
    while (landed := sum(row["kills"] for row in rows)) < wanted:
        number = len(rows)
        words = f"{RUNS[number % len(RUNS)]} {SHARED} --data.seed {number} --trainer.default_root_dir".split()
        whole, root, log = (folder / f"{name}{number}" for name in ("whole", "killed", "log"))
        started = time.monotonic()
        fit_for(None, [*words, str(whole)], log)
        duration, share = time.monotonic() - started, min(wanted // len(RUNS), wanted - landed)
        row: dict[str, Any] = {"run": RUNS[number % len(RUNS)], "kills": 0, "within_a_save": 0, "processes_left": 0}
        status = -signal.SIGKILL
        frames = [0]
        litter: set[Path] = set()
        while status == -signal.SIGKILL:
            seconds = dice.uniform(0, duration / 12) if row["kills"] < share else None
            given = ["--ckpt_path", str(last)] if (last := last_of(root)) else [*words, str(root)]
            while_starting = dice.random() < 0.2  # Otherwise most kills would come before any training.
            status, left = fit_for(seconds, given, log, None if while_starting else root)
            row["processes_left"] += left
            if status == -signal.SIGKILL:
                row["kills"] += 1
                earlier, litter = litter, {*root.rglob("*.partial"), *sorted(root.rglob("last.replay-*"))[1:]}
                row["within_a_save"] += bool(litter - earlier)
                if last := last_of(root):
                    frames.append(int(read_checkpoint(last)["state_dict"]["frames"]))
        sound = status == 0 and frames == sorted(frames) and "warning:" not in log.read_text()
        row |= {"resumed_at": frames[1:], "exact": sound and outcome(last_of(root)) == outcome(last_of(whole))}
        rows.append(row)
        print(row if row["exact"] else log.read_text(), flush=True)
    totals = {name: sum(row[name] for row in rows) for name in ("kills", "within_a_save", "processes_left")}
    lost = sum(not row["exact"] for row in rows)
    return {"passed": not lost and not totals["processes_left"], "runs_lost": lost, **totals, "runs": rows}


def usage() -> dict[str, float]:
    """Return what this process holds."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "megabytes": round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        "handles": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "processes": len(multiprocessing.active_children()),
    }


class Meter(L.Callback):
    """Notes `usage` at the start of each epoch."""

    def __init__(self) -> None:
        self.readings: dict[int, dict[str, float]] = {}

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self.readings[pl_module.frames] = usage()


def leaks(folder: Path) -> dict[str, Any]:
    """Train for ten times the usual frames, with a replay that is full after the usual number."""
    meter, before = Meter(), usage()
    model = lrl.DDPG(replay_size=USUAL_FRAMES, prioritized=True, updates_per_frame=0.05)
    sizes = {"total_frames": 10 * USUAL_FRAMES, "frames_per_epoch": USUAL_FRAMES // 20, "eval_episodes": 1}
    data = lrl.RolloutDataModule("Pendulum-v1", num_envs=4, seed=0, stepping="subprocess", **sizes)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    L.Trainer(default_root_dir=folder, callbacks=[meter], **quiet).fit(model, data)
    full = [reading for frames, reading in meter.readings.items() if frames >= USUAL_FRAMES]
    growth = {name: round(max(reading[name] for reading in full) - full[0][name], 1) for name in before}
    after = usage()
    flat = growth["megabytes"] < MOST_GROWTH_MB and not any(growth[name] for name in before if name != "megabytes")
    return {
        "passed": flat and after["processes"] == 0,
        "frames": model.frames,
        "updates": model.updates,
        "epochs": len(meter.readings),
        "growth_once_the_replay_is_full": growth,
        "before_fit": before,
        "after_fit": after,
        "at_frames": {frames: x for frames, x in meter.readings.items() if frames % USUAL_FRAMES == 0},
    }


def signals(folder: Path) -> dict[str, Any]:
    """Stop a run of two ranks by SIGTERM to the first alone; resume it; stop it by Ctrl-C, which reaches both."""
    words = (
        f"{RUNS[1]} {SHARED} --data.total_frames 1e7 --trainer.devices 2 --trainer.default_root_dir {folder}".split()
    )
    last, rows = folder / "checkpoints/last.ckpt", []
    for send, number in ((os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)):
        saved = saved_at(folder)
        arguments = [sys.executable, "-m", "lightning_rl", "fit", *(["--ckpt_path", str(last)] if saved else words)]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                arguments,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
            )
        while process.poll() is None and saved_at(folder) == saved:
            time.sleep(0.2)
        send(process.pid, number)
        status, left, said = process.wait(), count_survivors(process.pid), (folder / "log").read_text()
        frames = lrl.load_model(last).frames
        clean = f"Stopped by {number.name} at {frames} frames" in said and "Traceback" not in said
        rows.append({"signal": number.name, "status": status, "frames": frames, "saved": clean, "processes_left": left})
        print(said, flush=True)
    passed = [(row["status"], row["saved"], row["processes_left"]) for row in rows] == [(143, True, 0), (130, True, 0)]
    return {"passed": passed, "stops": rows}


def main() -> int:
    checks = {check.__name__: check for check in (kills, leaks, signals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    torch.set_num_threads(1)
    passed = True
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as folder:
            result = checks[name](Path(folder)) | {"cores": os.cpu_count(), "torch": torch.__version__}
        (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        print(name, json.dumps(result), flush=True)
        passed &= result["passed"]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
