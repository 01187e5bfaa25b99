"""`lightning-rl collect`."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from lightning_rl.cli.trained import (
    MOST_ENVS,
    actor_settings,
    add_model_arguments,
    add_play_arguments,
    check_episodes,
    open_env,
    open_policy,
)
from lightning_rl.errors import UsageError, check_count, check_number, import_extra
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="best.ckpt or last.ckpt of a run")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .pkl file, or a Minari dataset's folder")
    parser.add_argument("--format", choices=("pickle", "minari"), help="by default from the output's name")
    parser.add_argument("--episodes", type=int, default=100, help="how many to record (default: 100)")
    parser.add_argument(
        "--noise",
        type=float,
        default=0.0,
        help="Gaussian noise in half-widths of the action bounds, or the chance of a random discrete action",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes and the noise")
    add_model_arguments(parser)
    add_play_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    count = check_episodes(args.episodes)
    seed = check_count("--seed", args.seed, low=0)
    noise = check_number("--noise", args.noise, 0)
    output = Path(os.path.expanduser(args.output))  # noqa: PTH111 - pathlib's raises for a name such as ~log.pkl.
    as_pickle = args.format == "pickle" or (args.format is None and output.suffix.lower() in (".pkl", ".pickle"))
    if output.exists():
        raise UsageError(f"{output} exists already. Remove it, or choose another --output.")
    if not as_pickle:
        if args.format is None and output.suffix:
            raise UsageError(f"collect writes no {output.suffix} files. Name a .pkl file, or a folder for Minari.")
        import_extra("minari", "offline")

    with importing():
        from lightning_rl.checkpoints.format import SECTION, read_checkpoint
        from lightning_rl.data.playing import record_agents
        from lightning_rl.datasets import ReadOptions, read_trajectories
        from lightning_rl.datasets.formats.writing import write_minari, write_pickle
        from lightning_rl.datasets.summary import summarize_data
        from lightning_rl.envs.making import EnvMaker
        from lightning_rl.seeding import derive_seed

    policy = open_policy(args)
    maker = open_env(args)
    seed = derive_seed(seed, "collection")
    settings = actor_settings(args)
    with closing(maker.open(min(count, MOST_ENVS), seed)) as envs:
        policy.spaces.check_fits(envs.spaces, "the checkpoint", envs.name)
        if envs.spaces.multi_agent:
            raise UsageError(f"{envs.name} has several agents, and the dataset formats hold one agent's episodes.")
        episodes = [x[""] for x in record_agents(envs, policy.actors, count, seed, noise, args.stochastic, settings)]
    if as_pickle:
        write_pickle(output, episodes)
    else:
        unchanged = maker == EnvMaker(maker.env, frame_stack=maker.frame_stack, stepping=maker.stepping)
        algorithm = read_checkpoint(args.checkpoint)[SECTION]["model"]["class_path"].rpartition(".")[2]
        description = f"{algorithm} in {envs.name}, with noise {noise:g}."
        write_minari(output, episodes, envs.spaces.groups[0], maker.name if unchanged else None, description)
    del episodes
    return summarize_data(read_trajectories(output, ReadOptions(max_gigabytes=1e6)))


def describe(report: Report) -> str:
    from lightning_rl.datasets.summary import format_summary

    return format_summary(report)
