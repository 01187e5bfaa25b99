"""`lightning-rl export`."""

import argparse
from pathlib import Path

from lightning_rl.cli import Report
from lightning_rl.cli.trained import add_model_arguments, open_model
from lightning_rl.errors import check_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="best.ckpt or last.ckpt of a run")
    parser.add_argument(
        "-o", "--output", type=Path, help="an .onnx or a .pt2 file; by default .onnx beside the checkpoint"
    )
    parser.add_argument("--batch_size", type=int, default=1, help="the envs that one call acts in (default: 1)")
    parser.add_argument("--agent", help="with many agents, the one to export alone")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    from lightning_rl.results.export import export_policy

    output = args.output or Path(args.checkpoint).with_suffix(".onnx")
    return export_policy(open_model(args), output, check_count("--batch_size", args.batch_size), args.agent)


def describe(report: Report) -> str:
    lines = [f"Wrote {report['path']}"]
    for side in ("inputs", "outputs"):
        lines += [f"{side}:", *(f"  {name}: {x['dtype']} {x['shape']}" for name, x in report[side].items())]
    lines += [f"{role} columns: {', '.join(names)}" for role, names in report.get("columns", {}).items()]
    lines += [f"{name} words, from 0: {', '.join(words)}" for name, words in report.get("categories", {}).items()]
    if report["action_repeat"] > 1:
        lines.append(f"Hold each action for {report['action_repeat']} steps of the env.")
    return "\n".join(lines)
