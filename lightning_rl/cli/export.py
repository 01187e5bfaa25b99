"""`lightning-rl export`."""

import argparse
from pathlib import PurePath

from lightning_rl.cli.trained import add_model_arguments, open_policy
from lightning_rl.errors import check_count
from lightning_rl.files import Location
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report
from lightning_rl.run_layout import find_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a run's folder, or one of its checkpoints")
    parser.add_argument("-o", "--output", help="an .onnx or a .pt2 file; by default .onnx beside the checkpoint")
    parser.add_argument("--batch_size", type=int, default=1, help="the envs that one call acts in (default: 1)")
    parser.add_argument("--agent", help="with many agents, the one to export alone")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    with importing():
        import torch._dynamo  # noqa: F401 - `torch.export` would import it later, at a higher cost.

        from lightning_rl.results.export import export_policy

    checkpoint = Location(find_checkpoint(args.checkpoint))
    output = args.output or checkpoint.parent / f"{PurePath(checkpoint.name).stem}.onnx"
    return export_policy(open_policy(args), output, check_count("--batch_size", args.batch_size), args.agent)


def describe(report: Report) -> str:
    lines = [f"Wrote {report['path']}"]
    for side in ("inputs", "outputs"):
        lines += [f"{side}:", *(f"  {name}: {x['dtype']} {x['shape']}" for name, x in report[side].items())]
    lines += [f"{role} columns: {', '.join(names)}" for role, names in report.get("columns", {}).items()]
    lines += [f"{name} words, from 0: {', '.join(words)}" for name, words in report.get("categories", {}).items()]
    if report["action_repeat"] > 1:
        lines.append(f"Hold each action for {report['action_repeat']} steps of the env, or until it is illegal.")
    if "wrappers" in report:
        lines.append(
            f"The graph does not hold the env's wrappers. Apply them in order: {', '.join(report['wrappers'])}"
        )
    return "\n".join(lines)
