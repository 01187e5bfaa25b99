"""The env that `evaluate` and `collect` play in."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from lightning_rl.arguments import NOT_SAVED, SECRET, argument_defaults, is_for_env, map_env_values, unsaved
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.data.rollout_makers import rollout_makers
from lightning_rl.envs.lookup import find_env, is_plain_id
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError
from lightning_rl.settings.classes import Settings, build_value, find, resolve_classes, short_path
from lightning_rl.settings.merging import gather
from lightning_rl.settings.saved import CALLED_KEYS, PLAYER_KEYS, Missing, Withheld, find_missing, saved_settings

LOG_KEYS = ("source", "validation_source", "demonstrations")
NO_ENV = "There is no env to play in."


class UnknownEnvError(UsageError):
    """A run's files do not hold all that it takes to make its env. The advice after the `cause` is the command's."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}")
        self.cause = cause


def played_env(
    checkpoint: str | None,
    files: Sequence[str],
    env: str | None,
    env_kwargs: Settings,
    fixed_agents: Settings | None = None,
    wrappers: Sequence[object] | None = None,
) -> EnvMaker:
    """Return a run's evaluation env, with config files and then `env` and `env_kwargs` laid over it.

    Args:
        fixed_agents: Takes the place of the run's `eval_fixed_agents`.
        wrappers: Take the place of the run's.
    """
    saved = saved_settings(read_checkpoint(checkpoint)) if checkpoint else {}
    data: Settings = gather(saved, files, ()).get("data") or {}
    if isinstance(data.get("class_path"), Withheld):
        if not env:
            _refuse(list(find_missing(data, ("data",))))
        data = {}
    data = {"class_path": "RolloutDataModule", "init_args": {}} | data
    # Settings that a DataModule has already accepted need no second look from it, and it would load Lightning.
    is_plain = not files and short_path(data["class_path"]) == "RolloutDataModule"
    known: Mapping[str, object]
    known = inspect.signature(rollout_makers).parameters if is_plain else argument_defaults(find(data["class_path"]))
    env_key = "env" if "env" in known else "eval_env"
    arguments = {name: x for name, x in data["init_args"].items() if name == env_key or _bears_on_env(name, x)}
    if env:
        arguments[env_key] = env
    if wrappers is not None:
        arguments["wrappers"] = wrappers
    if fixed_agents is not None:
        if "eval_fixed_agents" not in known:
            raise UsageError("--fixed_agents is for runs with many agents, and this one learned from a log.")
        arguments["eval_fixed_agents"] = fixed_agents
    _settle_players(arguments)
    if not arguments.get(env_key):
        raise UnknownEnvError(NO_ENV, "Name one with --env.")
    missing = [each for each in find_missing(arguments, ("data",)) if not _is_given(each, env_kwargs)]
    if missing:
        env_is_function = env is not None and not is_plain_id(env) and inspect.isroutine(find_env(env))
        if not env_is_function:
            _refuse(missing)
        warnings.warn(f"{env} makes the whole env: the run's env_kwargs and wrappers are not applied.", stacklevel=1)
        arguments |= {name: _emptied(name, value) for name, value in arguments.items() if is_for_env(name)}
    arguments |= {name: map_env_values(build_value, value) for name, value in arguments.items() if is_for_env(name)}
    if is_plain:
        _, maker = rollout_makers(**{name: value for name, value in arguments.items() if name in known})
    else:
        required = {name: "" for name, default in known.items() if default is inspect.Parameter.empty}
        data["init_args"] = required | arguments
        resolve_classes(data, "data")
        maker = find(data["class_path"])(**data["init_args"]).evaluator.maker
    kwargs = _with_given(maker.kwargs, map_env_values(build_value, env_kwargs))
    missing = list(find_missing(kwargs, ("data", "env_kwargs")))
    if missing:
        _refuse(missing)
    return replace(maker, kwargs=kwargs)


def _bears_on_env(name: str, value: object) -> bool:
    """Whether to keep an argument. What only training needs, such as logs or held-out envs, is not asked for."""
    if name in (*CALLED_KEYS, "eval_episodes") or name.startswith("held_out"):
        return False
    return is_for_env(name) or name in PLAYER_KEYS or not _can_do_without(name, value)


def _can_do_without(name: str, value: object) -> bool:
    """Whether an argument is missing, and cannot be what the env needs. A DataModule's own secret may be."""
    missing = list(find_missing(value))
    return bool(missing) and (name in LOG_KEYS or not any(each.is_secret for each in missing))


def _with_given(saved: Mapping[str, object], given: Settings) -> Settings:
    """Lay `--env_kwargs` over the run's. A mapping that lacks only its secrets keeps its other entries."""
    merged = {**saved, **given}
    for name, value in given.items():
        own = saved.get(name)
        if isinstance(own, dict) and isinstance(value, dict) and NOT_SAVED not in own and SECRET in unsaved(own):
            merged[name] = _with_given(own, value)
    return merged


def _settle_players(arguments: Settings) -> None:
    """Refuse players that the checkpoint cannot name, unless evaluation has others under their names."""
    others = arguments.get("eval_fixed_agents") or {}
    fixed = arguments.get("fixed_agents")
    if isinstance(fixed, dict) and isinstance(others, dict):
        arguments["fixed_agents"] = {name: others.get(name, player) for name, player in fixed.items()}
    for missing in find_missing({key: arguments.get(key) for key in PLAYER_KEYS}, ("data",)):
        opening = "Pass the run's own config with --config, or" if missing.in_config else "Instead,"
        flag = f"--fixed_agents '{{{missing.path[-1]}: module:function}}'"
        raise UnknownEnvError(missing.cause, f"{opening} give {flag}.")


def _is_given(missing: Missing, env_kwargs: Settings) -> bool:
    """Whether `env_kwargs` replaces the keyword argument that is missing."""
    _, argument, *inside = (name for name in missing.path if not isinstance(name, int))
    return str(argument).endswith("env_kwargs") and bool(inside) and inside[0] in env_kwargs


def _emptied(name: str, value: object) -> object:
    if name.endswith("wrappers"):
        return []
    return [{} for _ in value] if isinstance(value, list) else None  # A federation still needs its clients.


def _refuse(missing: Sequence[Missing]) -> NoReturn:
    for secret in (each for each in missing if each.is_secret):
        _, argument, *inside = (name for name in secret.path if not isinstance(name, int))
        value = "..."
        for name in reversed(inside):
            value = f"{{{name}: {value}}}"
        flag = f" with --env_kwargs '{value}', or" if str(argument).endswith("env_kwargs") else ""
        raise UnknownEnvError(secret.cause, f"Give it again{flag} in a --config file.")
    if all(each.key.endswith("env") for each in missing):
        advice = "name the env with --env, as module:Class, module:function or module:Id-v0"
    else:
        advice = "name a function that makes the whole env, with its arguments and wrappers: --env module:function"
    opening = "Pass the run's own config with --config, or" if all(each.in_config for each in missing) else "Instead,"
    raise UnknownEnvError(missing[-1].cause, f"{opening} {advice}.")
