"""`lightning-rl fit`."""

import argparse

from lightning_rl.importing import importing
from lightning_rl.results.reports import Report

EPILOG = """\
Any setting of a config file is also a flag, and flags win:
  --model PPO --model.lr 1e-3 --model.actor GRU --model.actor.hidden_size 32
  --data.env CartPole-v1 --data.total_frames 1e5 --data.seed 1
  --trainer.devices 4 --trainer.precision bf16-mixed --trainer.default_root_dir runs/first
  --optimizer SGD --optimizer.momentum 0.9 --lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.01

These list a class's settings, also of your own module.Class:
  --model.help PPO, --model.actor.help GRU, --data.help RolloutDataModule, --optimizer.help SGD
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EPILOG
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "-c", "--config", action="append", default=[], help="a YAML file, or a recipe such as ppo/hopper"
    )
    parser.add_argument("--ckpt_path", help="a run's folder or a checkpoint to resume; it brings the run's settings")
    parser.add_argument("--print_config", action="store_true", help="print all settings as YAML, and do not train")
    parser.set_defaults(settings=[])


def run(args: argparse.Namespace) -> Report | None:
    with importing():
        from lightning_rl.settings.lightning_cli import fit

    return fit(args.config, args.ckpt_path, args.settings, args.print_config)


def describe(report: Report) -> str:
    trained = f"{report['frames']:,} frames" if report["frames"] else f"{report['updates']:,} updates"
    lines = [f"Trained on {trained}."]
    shown = ("eval/return", "estimate/return", "loss/validation")
    lines += [f"{name}: {report[name]:.6g}" for name in shown if name in report]
    lines += [f"{name} checkpoint: {report[name]}" for name in ("best", "last") if report.get(name)]
    return "\n".join(lines)
