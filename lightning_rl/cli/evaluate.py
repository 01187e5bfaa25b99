"""`lightning-rl evaluate`."""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace

from lightning_rl.cli.trained import (
    MOST_ENVS,
    actor_settings,
    add_model_arguments,
    add_play_arguments,
    check_episodes,
    open_env,
    open_policy,
)
from lightning_rl.errors import UsageError, check_count
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report
from lightning_rl.settings.config_files import parse_mapping_of_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a run's folder, or one of its checkpoints")
    parser.add_argument("--episodes", type=int, help="how many to play (default: 20, or 1 when watching)")
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes; none of them was seen in training")
    parser.add_argument(
        "--random", action="store_true", help="play random legal actions; --env can replace the checkpoint"
    )
    parser.add_argument("--info_keys", nargs="+", default=[], help="further entries of info: KEY, KEY:sum or KEY:mean")
    parser.add_argument(
        "--fixed_agents", type=parse_mapping_of_names, help="who plays in the policy's place, as '{player_2: random}'"
    )
    watching = parser.add_mutually_exclusive_group()
    watching.add_argument("--video", metavar="FILE", help="film the episodes to an .mp4 or a .gif; needs no screen")
    watching.add_argument("--render", action="store_true", help="show the episodes in a window")
    add_model_arguments(parser)
    add_play_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    watching = bool(args.video or args.render)
    usual_episodes = 1 if watching else 20
    episodes = check_episodes(usual_episodes if args.episodes is None else args.episodes)
    seed = check_count("--seed", args.seed, low=0)
    if args.checkpoint is None and not args.random:
        raise UsageError("evaluate needs a checkpoint, or --random with --env.")

    with importing():
        import numpy as np

        from lightning_rl.data.evaluation import Evaluator
        from lightning_rl.data.playing import summarize
        from lightning_rl.envs.rendering import in_a_window
        from lightning_rl.policy.actors import Actors, RandomActor
        from lightning_rl.seeding import derive_seed

    policy = None if args.random else open_policy(args)
    seed = derive_seed(seed, "after training")
    maker = open_env(args, args.fixed_agents)
    maker = replace(maker, info_keys=[*maker.info_keys, *args.info_keys])
    with ExitStack() as stack:
        if args.video:
            from lightning_rl.results.video import VideoFile  # It loads Lightning.

            maker = stack.enter_context(closing(VideoFile(maker, args.video))).maker
        elif args.render:
            maker = in_a_window(maker)
        evaluator = Evaluator(maker, episodes, most_envs=1 if watching else MOST_ENVS, env_seed=seed)
        stack.callback(evaluator.close)
        envs = evaluator.envs()
        if policy is None:
            actors = Actors(map(RandomActor, envs.spaces.groups))
        else:
            policy.spaces.check_fits(envs.spaces, "the checkpoint", envs.name)
            actors = policy.actors
        (played,) = evaluator.play(actors, seed, settings=[actor_settings(args)], explore=args.stochastic)
    returns = [float(np.nanmean(episode.returns)) for episode in played]
    return {"env": envs.name, "episodes": len(played), **summarize(played, envs.spaces), "returns": returns}


def describe(report: Report) -> str:
    lines = [
        f"{report['env']}, {report['episodes']} episodes",
        f"return: {report['return']:.2f} ± {report['return_std']:.2f}"
        f" (from {min(report['returns']):.2f} to {max(report['returns']):.2f})",
        f"length: {report['length']:.1f} ± {report['length_std']:.1f}",
    ]
    shown = ("env", "episodes", "return", "return_std", "returns", "length", "length_std")
    rest = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in report.items()}
    return "\n".join(lines + [f"{name}: {value}" for name, value in rest.items() if name not in shown])
