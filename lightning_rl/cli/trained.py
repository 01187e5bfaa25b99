"""A trained model and its env, for the commands that take a checkpoint."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_rl.errors import UsageError, check_count
from lightning_rl.importing import importing
from lightning_rl.memory import require_episodes
from lightning_rl.settings.config_files import parse_mapping, parse_value

if TYPE_CHECKING:
    from lightning_rl.envs.making import EnvMaker

MOST_ENVS = 20


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what `open_model` reads, other than the checkpoint."""
    parser.add_argument("--config", action="append", default=[], help="the run's config, if it names your own code")


def add_play_arguments(parser: argparse.ArgumentParser) -> None:
    """Add how the policy acts, and what `open_env` reads."""
    parser.add_argument("--stochastic", action="store_true", help="sample actions as in training")
    parser.add_argument("--target_return", type=float, help="the return to ask a Decision Transformer for")
    parser.add_argument("--env", help="an env id or import path, in place of the run's own")
    parser.add_argument("--env_kwargs", type=parse_mapping, help="keyword arguments for the env, as '{g: 9.0}'")
    parser.add_argument("--drop_observations", nargs="+", help="parts of the observation to leave out")
    parser.add_argument("--max_episode_steps", type=parse_value, help="a step limit, in place of the run's own")


def check_episodes(count: int) -> int:
    """Return the value of `--episodes`, if that many can be kept."""
    require_episodes(check_count("--episodes", count), "--episodes")
    return count


def actor_settings(args: argparse.Namespace) -> dict[str, float]:
    """Return the settings that the arguments give the actors."""
    return {} if args.target_return is None else {"target_return": args.target_return}


def open_model(args: argparse.Namespace) -> Any:
    """Return the model in `args.checkpoint`. `--config` supplies the classes and objects that the file cannot."""
    with importing():
        from lightning_rl.algorithms.base import Algorithm
        from lightning_rl.arguments import unsaved
        from lightning_rl.checkpoints.format import SECTION, read_checkpoint
        from lightning_rl.federated.module import Federated
        from lightning_rl.settings.classes import build_value, resolve_classes
        from lightning_rl.settings.merging import gather
        from lightning_rl.settings.saved import find_missing

    given = {}
    if model := gather({}, args.config, ()).get("model"):
        for missing in find_missing(model, ("model",)):
            form = "" if missing.is_secret else " by its class_path"
            raise UsageError(f"{missing.cause} In the --config file, give {missing.key}{form}.")
        resolve_classes(model, "model")
        saved = read_checkpoint(args.checkpoint)[SECTION]["model"]["init_args"]
        given = {name: build_value(value) for name, value in model["init_args"].items() if unsaved(saved.get(name))}
    loaded = Algorithm.load_from_checkpoint(args.checkpoint, **given)
    if isinstance(loaded, Federated):
        loaded.require_policy()
    return loaded


def open_policy(args: argparse.Namespace) -> Any:
    """Return the `actors` and `spaces` in `args.checkpoint`. The model, and so Lightning, is loaded only if needed."""
    from lightning_rl.checkpoints.format import read_checkpoint
    from lightning_rl.checkpoints.policies import rebuild_policy

    policy = None if args.config else rebuild_policy(read_checkpoint(args.checkpoint))
    return policy or open_model(args)


def open_env(args: argparse.Namespace, fixed_agents: dict[str, Any] | None = None) -> "EnvMaker":
    """Return the run's evaluation env, as changed by the arguments. `args.checkpoint` may be None."""
    from lightning_rl.settings.played_env import played_env

    maker = played_env(args.checkpoint, args.config, args.env, args.env_kwargs or {}, fixed_agents)
    limit = maker.max_episode_steps if args.max_episode_steps is None else args.max_episode_steps
    dropped = args.drop_observations or maker.drop_observations
    return replace(maker, max_episode_steps=limit, drop_observations=dropped, already_trained=True)
