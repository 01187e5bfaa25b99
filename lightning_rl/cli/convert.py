"""`lightning-rl convert`."""

import argparse

from lightning_rl.importing import importing
from lightning_rl.results.reports import Report
from lightning_rl.settings.config_files import parse_mapping, parse_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the zip of a PPO, A2C, SAC, TD3, DDPG or DQN with fully connected layers")
    parser.add_argument("-o", "--output", help="the checkpoint to write; by default .ckpt beside the zip")
    parser.add_argument("--env", help="the id or import path of the env that it was trained in")
    parser.add_argument("--env_kwargs", type=parse_mapping, help="keyword arguments for the env, as '{g: 9.0}'")
    parser.add_argument(
        "--wrappers", nargs="+", type=parse_value, default=[], help="the env's wrappers: NAME or '{NAME: {KEY: 1}}'"
    )
    parser.add_argument("--max_episode_steps", type=parse_value, help="a step limit, in place of the env's own")
    normalizing = parser.add_mutually_exclusive_group()
    normalizing.add_argument("--normalizer", metavar="FILE", help="what VecNormalize.save wrote")
    normalizing.add_argument("--no_normalizer", action="store_true", help="its observations were not normalised")


def run(args: argparse.Namespace) -> Report:
    with importing():
        from lightning_rl.arguments import map_env_values
        from lightning_rl.conversion.api import convert
        from lightning_rl.settings.classes import build_value

    return convert(
        args.model,
        args.env,
        args.output,
        False if args.no_normalizer else args.normalizer,
        map_env_values(build_value, args.env_kwargs or {}),
        map_env_values(build_value, args.wrappers),
        args.max_episode_steps,
    )


def describe(report: Report) -> str:
    algorithm = report["model"]["class_path"].rpartition(".")[2]
    lines = [
        f"Wrote {report['checkpoint']}: {algorithm}, from Stable-Baselines3's {report['converted_from']}",
        f"spaces: {report['spaces']}",
        f"trained for {report['frames']:,} frames, with num_envs={report['num_envs']}",
    ]
    if report["training_return"] is not None:
        lines.append(f"Its last training episodes returned {report['training_return']:.2f}, while it explored.")
    return "\n".join(lines)
