"""`lightning-rl evaluate`."""

import argparse
import os
import re
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
from lightning_rl.files import Location
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report
from lightning_rl.settings.config_files import parse_mapping_of_names, parse_value

if TYPE_CHECKING:
    from lightning_rl.envs.making import EnvMaker

PICTURE = "evaluation.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "policies",
        nargs="*",
        default=None,
        metavar="POLICY",
        help="a run's folder, a checkpoint, your own module:function, or random; several are compared",
    )
    parser.add_argument("--episodes", type=int, help="how many to play (default: 20, 100 to compare, 1 to watch)")
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes; none of them was seen in training")
    parser.add_argument(
        "--random", action="store_true", help="play random legal actions; --env can replace the checkpoint"
    )
    parser.add_argument("--info_keys", nargs="+", default=[], help="further entries of info: KEY, KEY:sum or KEY:mean")
    parser.add_argument("--cost", help="the entry of info that is each step's cost (default: the run's own)")
    parser.add_argument(
        "--fixed_agents", type=parse_mapping_of_names, help="who plays in the policy's place, as '{player_2: random}'"
    )
    parser.add_argument("--num_envs", type=int, default=MOST_ENVS, help="how many envs play side by side (default: 20)")
    watching = parser.add_mutually_exclusive_group()
    watching.add_argument("--video", metavar="FILE", help="film the episodes to an .mp4 or a .gif; needs no screen")
    watching.add_argument("--render", action="store_true", help="show the episodes in a window")
    add_model_arguments(parser)
    add_play_arguments(parser)
    add = parser.add_argument_group("comparing").add_argument
    add("--grid", action="append", default=[], metavar="KEY=VALUES", help="values of an env's argument, as g=8,10,12")
    add("--wrappers", type=parse_value, help="wrappers in place of the runs': a list for all, or lists by policy")
    add("-o", "--output", help=f"draw the returns to a .png, .svg or .pdf file (default with --grid: {PICTURE})")


def run(args: argparse.Namespace) -> Report:
    policies = args.policies or []
    args.seed = check_count("--seed", args.seed, low=0)
    args.num_envs = 1 if args.video or args.render else check_count("--num_envs", args.num_envs)
    if args.episodes is not None:
        check_episodes(args.episodes)
    if not policies and not args.random:
        raise UsageError("evaluate needs a checkpoint, or --random with --env.")
    if len(policies) > 1 and args.random:
        raise UsageError("--random plays in place of one checkpoint. To compare with it, name random as a policy.")
    if (args.video or args.render) and (len(policies) > 1 or args.grid):
        raise UsageError("--video and --render show one policy in one env. Give one policy, and no --grid.")
    grid = _read_grid(args.grid)

    with importing():
        from lightning_rl.judging.candidates import names_a_checkpoint

    is_plain = not (grid or args.output or args.wrappers is not None)
    if is_plain and len(policies) <= 1 and all(map(names_a_checkpoint, policies)):
        return _play_one(_with_checkpoint(args, policies[0] if policies else None))
    return _compare(args, grid)


def _with_checkpoint(args: argparse.Namespace, checkpoint: str | None) -> argparse.Namespace:
    return argparse.Namespace(**vars(args), checkpoint=checkpoint)


def _episodes(args: argparse.Namespace, usual: int) -> int:
    return args.episodes or (1 if args.video or args.render else usual)


def _watched(maker: "EnvMaker", args: argparse.Namespace, stack: ExitStack) -> "EnvMaker":
    """Return the env, set up to be filmed or shown if that is asked for."""
    if args.video:
        from lightning_rl.results.video import VideoFile  # It loads Lightning.

        return stack.enter_context(closing(VideoFile(maker, args.video))).maker
    from lightning_rl.envs.rendering import in_a_window

    return in_a_window(maker) if args.render else maker


def _play_one(args: argparse.Namespace) -> Report:
    """Play one checkpoint, or random actions, just as its run's evaluations did."""
    with importing():
        import numpy as np

        from lightning_rl.data.evaluation import Evaluator
        from lightning_rl.data.playing import summarize
        from lightning_rl.envs.episodes import mean_cost
        from lightning_rl.policy.actors import Actors, RandomActor
        from lightning_rl.seeding import derive_seed

    policy = None if args.random else open_policy(args)
    seed = derive_seed(args.seed, "after training")
    maker = open_env(args, args.fixed_agents)
    maker = replace(maker, info_keys=[*maker.info_keys, *args.info_keys])
    maker = maker if args.cost is None else maker.with_cost(args.cost)
    with ExitStack() as stack:
        evaluator = Evaluator(_watched(maker, args, stack), _episodes(args, 20), most_envs=args.num_envs, env_seed=seed)
        stack.callback(evaluator.close)
        envs = evaluator.envs()
        if policy is None:
            actors = Actors(map(RandomActor, envs.spaces.groups))
        else:
            policy.spaces.check_fits(envs.spaces, "the checkpoint", envs.name)
            actors = policy.actors
        (played,) = evaluator.play(actors, seed, settings=[actor_settings(args)], explore=args.stochastic)
    returns = [float(np.nanmean(episode.returns)) for episode in played]
    metrics = summarize(played, envs.spaces) | mean_cost(played, envs.spaces)
    return {"env": envs.name, "episodes": len(played), **metrics, "returns": returns}


def _compare(args: argparse.Namespace, grid: dict[str, list[Any]]) -> Report:
    with importing():
        from lightning_rl.judging.api import Contest
        from lightning_rl.judging.candidates import Candidate, by_name, names_a_checkpoint, open_candidate
        from lightning_rl.judging.grid import grid_points
        from lightning_rl.judging.task import Task
        from lightning_rl.results.grids import horizontal_key
        from lightning_rl.settings.classes import build_value

    points = grid_points({key: list(map(build_value, values)) for key, values in grid.items()})
    picture = args.output or (PICTURE if grid else None)
    if picture:
        horizontal_key([point.shown for point in points])
        _check_picture(picture)
    if args.random:
        if not all(map(names_a_checkpoint, args.policies or [])):
            raise UsageError("--random plays in place of a checkpoint. To compare with it, name random as a policy.")
        candidates = [Candidate("random", None, checkpoint=args.policies[0] if args.policies else None)]
    else:
        candidates = [
            open_candidate(name, given, load=lambda path: open_policy(_with_checkpoint(args, path)))
            for name, given in by_name(args.policies).items()
        ]
    task = Task(
        args.env,
        (args.env_kwargs or {}) | points[0].kwargs,
        build_value(args.wrappers),
        args.max_episode_steps,
        args.drop_observations,
        args.info_keys,
        args.fixed_agents,
        args.cost,
        args.config,
        from_command=True,
    )
    contest = Contest(_episodes(args, 100), args.seed, args.num_envs, args.stochastic, args.target_return)
    with ExitStack() as stack:
        results = contest.compare(candidates, [_watched(x, args, stack) for x in task.makers(candidates)], points)
    if picture:
        try:
            results.plot(picture)
        except UsageError as error:  # The results are worth more than their picture.
            warnings.warn(str(error), stacklevel=1)
            picture = None
    return results.to_dict() | {"picture": picture}


def _read_grid(texts: list[str]) -> dict[str, list[Any]]:
    """Read each `KEY=VALUES`, whose values are a list in YAML without its brackets."""
    grid: dict[str, list[Any]] = {}
    for text in texts:
        found = re.fullmatch(r"(\w+)=(.+)", text, re.DOTALL)
        values = found and parse_value(f"[{found[2]}]")
        if not (found and values and isinstance(values, list)):
            raise UsageError("--grid takes an argument of the env and its values, as --grid g=8,10,12.")
        if found[1] in grid:
            raise UsageError(f"--grid names {found[1]} twice. Give all of its values after one --grid.")
        grid[found[1]] = values
    return grid


def _check_picture(path: str) -> None:
    from lightning_rl.results.curves import picture_format

    picture_format(path)
    if local := Location(path).local:
        folder = next(each for each in local.absolute().parents if each.exists())
        if local.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"Cannot write {path}. Choose another place with --output.")


def describe(report: Report) -> str:
    if isinstance(report.get("ranking"), list):
        from lightning_rl.results.evaluations import describe_ranking

        table = describe_ranking(report["ranking"])
        return f"{table}\nWrote {report['picture']}" if report["picture"] else table
    lines = [
        f"{report['env']}, {report['episodes']} episodes",
        f"return: {report['return']:.2f} ± {report['return_std']:.2f}"
        f" (from {min(report['returns']):.2f} to {max(report['returns']):.2f})",
        f"length: {report['length']:.1f} ± {report['length_std']:.1f}",
    ]
    shown = ("env", "episodes", "return", "return_std", "returns", "length", "length_std")
    rest = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in report.items()}
    return "\n".join(lines + [f"{name}: {value}" for name, value in rest.items() if name not in shown])
