"""`lightning-rl inspect`."""

import argparse
from typing import Any

from lightning_rl.cli.config_files import parse_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="PATH_OR_ENV", help="logged episodes, or an env id or import path")
    parser.add_argument("--env_kwargs", type=parse_value, default={}, help="keyword arguments for the env, as '{N: 5}'")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from lightning_rl.cli.inspect_env import inspect_env

    return inspect_env(args.target, args.env_kwargs)


def describe(report: dict[str, Any]) -> str:
    from lightning_rl.cli.inspect_env import describe_env

    return describe_env(report)
