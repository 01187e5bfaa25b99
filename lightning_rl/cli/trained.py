"""A trained model and its env, for the commands that take a checkpoint."""

import argparse
import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_rl.cli.config_files import parse_mapping, parse_value
from lightning_rl.errors import UsageError

if TYPE_CHECKING:
    from lightning_rl.envs.recipe import EnvRecipe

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
    parser.add_argument("--max_episode_steps", type=parse_value, help="a step limit, in place of the run's own")


def actor_settings(args: argparse.Namespace) -> dict[str, float]:
    """Return the settings that the arguments give the actors."""
    return {} if args.target_return is None else {"target_return": args.target_return}


def open_model(args: argparse.Namespace) -> Any:
    """Return the model in `args.checkpoint`, having imported the classes that `--config` names."""
    from lightning_rl.cli.settings import gather, resolve_classes
    from lightning_rl.loading import load_model

    if model := gather({}, args.config, ()).get("model"):
        resolve_classes(model, "model")
    return load_model(args.checkpoint)


def open_env(args: argparse.Namespace) -> "EnvRecipe":
    """Return the run's evaluation env, as changed by the arguments. `args.checkpoint` may be None."""
    from lightning_rl.arguments import argument_defaults
    from lightning_rl.checkpoints.format import read_checkpoint
    from lightning_rl.cli.saved_settings import SavedSettings
    from lightning_rl.cli.settings import find, gather, resolve_classes

    saved = SavedSettings(read_checkpoint(args.checkpoint)) if args.checkpoint else None
    settings = gather(saved.safe if saved else {}, args.config, ())
    data: dict[str, Any] = {"class_path": "RolloutDataModule", "init_args": {}, **(settings.get("data") or {})}
    settings["data"] = data
    known = argument_defaults(find(data["class_path"]))
    env_key = "env" if "env" in known else "eval_env"
    if args.env:
        data["init_args"][env_key] = args.env
    # Only training needs these, so a checkpoint is not asked for them.
    data["init_args"] |= {name: None for name in ("reward_fn",) if name in known}
    if saved:
        saved.withheld = {
            path: value for path, value in saved.withheld.items() if "env" in path[-1] or "wrap" in path[-1]
        }
        try:
            saved.require_given(settings, "data")
        except UsageError as error:
            raise UsageError(f"{error}{' Or name the env with --env.' * (not args.env)}") from None
    if not data["init_args"].get(env_key):
        raise UsageError("There is no env to play in. Name one with --env.")
    required = {name: "" for name, default in known.items() if default is inspect.Parameter.empty}
    data["init_args"] = required | data["init_args"]
    resolve_classes(data, "data")
    recipe = find(data["class_path"])(**data["init_args"]).eval_recipe
    limit = recipe.max_episode_steps if args.max_episode_steps is None else args.max_episode_steps
    kwargs = {**recipe.kwargs, **(args.env_kwargs or {})}
    return replace(recipe, kwargs=kwargs, max_episode_steps=limit, already_trained=True)
