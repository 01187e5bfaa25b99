"""`lightning-rl inspect`."""

import argparse
from typing import Any

from lightning_rl.cli.config_files import parse_mapping
from lightning_rl.cli.inspect_data import add_reading_arguments, inspect_data
from lightning_rl.datasets import names_dataset
from lightning_rl.datasets.summary import format_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="PATH_OR_ENV", help="logged episodes, or an env id or import path")
    parser.add_argument(
        "--env_kwargs", type=parse_mapping, default={}, help="keyword arguments for the env, as '{N: 5}'"
    )
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    if names_dataset(args.target):
        return inspect_data(args)

    from lightning_rl.cli.inspect_env import inspect_env

    return inspect_env(args.target, args.env_kwargs)


def describe(report: dict[str, Any]) -> str:
    if "source" in report:
        return format_summary(report)

    from lightning_rl.cli.inspect_env import describe_env

    return describe_env(report)
