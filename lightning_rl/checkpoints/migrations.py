"""Bringing what an earlier release stored into the present format, so that no other code needs to know of it.

Format 1 is commit 94a387b's, and format 2 is a147960's. Entries were also added within a format, so most steps go by
what a file holds and not by its number. Each leaves a file of the present format as it is.
"""

from collections.abc import Mapping
from typing import Any

from lightning_rl.arguments import map_dicts
from lightning_rl.state import State

# The arguments that SAC took and did not use, with their defaults. It refused other values, except for `ou_theta`.
SAC_NOISE = {"noise": "gaussian", "noise_std": 0.2, "ou_theta": 0.15, "output_penalty": None}
SAC_OWN = {"actor", "critic", "temperature", "learn_temperature", "target_entropy", "lr", "critic_lr"}
SAC_PATHS = ("SAC", "lightning_rl.SAC", "lightning_rl.algorithms.SAC", "lightning_rl.algorithms.sac.SAC")
# The arguments of an env's DataModule that a run of format 1 cannot change.
FIXED_IN_FORMAT_1 = ("action_repeat", "frame_stack", "reward_scale", "reward_shift", "reward_fn")


def migrate(checkpoint: State, section: State) -> None:
    """Change a checkpoint, and our `section` of it, in place."""
    section.setdefault("config", {})
    section.setdefault("activations", {})
    section.setdefault("scoring", {})
    if section["format"] == 1:
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = _with_image_encoders(weights, weights)
        section["activations"] = _with_image_encoders(section["activations"], weights)
    _migrate_arguments(checkpoint, section)
    _migrate_policy(section)
    if "observation_scalings" not in section:
        section["observation_scalings"] = _guess_scalings(checkpoint, section)
    _migrate_data_identity(section)
    if section.get("run"):
        _migrate_run(checkpoint, section)


def migrate_part(state: State) -> None:
    """Change, in place, what lies in a file beside a checkpoint: a rank's replay, or a federation's client."""
    is_client = "weights" in state
    if not is_client:
        _migrate_replay(state)
        return
    _rename_counters(state)
    if "optimizer_layout" not in state:  # Format 1.
        state["weights"] = _with_image_encoders(state["weights"], state["weights"])
    if state["replay"]:
        _migrate_replay(state["replay"])
    if state["run"]:
        _migrate_ranks(state["run"])


def migrate_settings(settings: object) -> None:
    """Take the arguments that were dropped out of a config, or out of any part of one, in place.

    A class is written as `{"class_path": ..., "init_args": ...}`. A value that never worked stays, and is refused.
    """
    if isinstance(settings, list):
        for item in settings:
            migrate_settings(item)
    elif isinstance(settings, dict):
        for name in _dropped_arguments(settings):
            del settings["init_args"][name]
        migrate_settings(list(settings.values()))


# The model.


def _dropped_arguments(described: Mapping[str, Any]) -> list[str]:
    given = described.get("init_args")
    if not isinstance(given, dict):
        return []
    at_default = [name for name, default in SAC_NOISE.items() if name in given and given[name] == default]
    if described.get("class_path") in SAC_PATHS:
        return [name for name in given if name in at_default or name == "ou_theta"]
    # A subclass may not be imported yet, so it is known by the arguments that it has from SAC.
    is_subclass = len(at_default) == len(SAC_NOISE) and ("learn_temperature" in given or "target_entropy" in given)
    return at_default if is_subclass else []


def as_named_in_sweeps(plain: object) -> Any:
    """Return settings as they enter a sweep's folder names, where a `SAC` object has its dropped arguments too."""
    return map_dicts(plain, _with_dropped_arguments)


def _with_dropped_arguments(named: dict[str, Any]) -> dict[str, Any]:
    if named.get("class_path") in SAC_PATHS and named.get("init_args", {}).keys() >= SAC_OWN:
        named["init_args"] = SAC_NOISE | named["init_args"]
    return named


def _migrate_arguments(checkpoint: State, section: State) -> None:
    hyperparameters = checkpoint.get("hyper_parameters", {})
    for name in _dropped_arguments(section["model"]):
        hyperparameters.pop(name, None)
    migrate_settings([section["model"], section["config"], hyperparameters])


def _with_image_encoders(named: Mapping[str, Any], weights: Mapping[str, Any]) -> State:
    """Rename the image encoders of a tower, which format 1 called "eyes". A tower is known by its head."""

    def renamed(name: str) -> str:
        tower, eyes, rest = name.partition(".eyes.")
        if eyes and f"{tower}.head.bias" in weights:
            return f"{tower}.image_encoders.{rest}"
        return name

    return {renamed(name): value for name, value in named.items()}


def _migrate_policy(section: State) -> None:
    section["spaces"].setdefault("turn_based", False)
    section["spaces"].setdefault("wrappers", _wrappers_in(section["config"]))
    # Where nothing says otherwise, a clone with memory kept one state through the whole episode.
    section.setdefault("acts_on_windows", False)
    # A Decision Transformer held the log's first observations themselves.
    if logged := section.pop("reachable", None):
        from lightning_rl.policy.reachable import Reachable  # Not above, since configs are read without torch.

        section["reachable_returns"] = vars(Reachable.fit(logged["starts"], logged["returns"]))
    # Actors that were described without their outline cannot be checked, and come from the rebuilt model.
    if "outline" not in (section.get("actors") or {}):
        section["actors"] = None


def _guess_scalings(checkpoint: State, section: State) -> list[str | None]:
    """Return how each actor scaled its observations, or None where only a user's own class knows."""
    model = section["model"]
    if model["class_path"] == "lightning_rl.Federated":
        model = model["init_args"].get("algorithm", {})
    default = "bounds" if model.get("class_path", "").startswith("lightning_rl.") else None
    chosen = model.get("init_args", {}).get("observation_scaling", default)
    places = range(len(section["spaces"].get("groups", ())))
    return ["running" if f"actors.{x}.encoder.moments.count" in checkpoint["state_dict"] else chosen for x in places]


# The data.


def _data_arguments(config: Any) -> Mapping[str, Any]:
    try:
        return dict(config["data"]["init_args"])
    except (KeyError, TypeError, ValueError):
        return {}


def _wrappers_in(config: State) -> tuple[Any, ...]:
    wrappers = _data_arguments(config).get("wrappers") or ()
    return tuple(wrappers) if isinstance(wrappers, list | tuple) else (wrappers,)


def _migrate_data_identity(section: State) -> None:
    if "data" not in section:
        section["data"] = _identity_in(section["config"])
    _name_client_envs(section["data"])
    _name_log_rules(section["data"])


def _identity_in(config: State) -> State:
    """Format 1 has only its config to tell its data by. For a log, the identity is empty."""
    given = _data_arguments(config)
    if "source" in given:
        return {}
    identity = {name: given[name] for name in FIXED_IN_FORMAT_1 if name in given}
    if "reward_fn" in identity:
        identity["reward_fn"] = identity["reward_fn"] is not None
    return identity


def _name_client_envs(identity: State) -> None:
    """A federation had the envs of all its clients in one entry."""
    if "client_env_kwargs" not in identity or "env" not in identity:
        return
    envs = identity["env"]
    kwargs: Any = identity["client_env_kwargs"]
    if not isinstance(envs, list):
        envs = [envs] * len(kwargs)
    kwargs = kwargs or [{} for _ in envs]
    for number, (env, own) in enumerate(zip(envs, kwargs, strict=True)):
        identity[f"the env of client_{number}"] = {"env": env, "env_kwargs": own}


def _name_log_rules(identity: State) -> None:
    """Say by which format's rules a run read its log, or its demonstrations."""
    for log in (identity, identity.get("demonstrations") or {}):
        if "steps" in log and "checked" not in log:
            log.setdefault("log_rules", 1 if log.get("as_released") else 2)


# The state to resume from.


def _migrate_run(checkpoint: State, section: State) -> None:
    _rename_counters(section)
    section.setdefault("attributes", [{}])
    section.setdefault("chosen", {})
    section.setdefault("episode_metrics", {})
    section.setdefault("optimizers", None)  # Their classes were not recorded.
    section.setdefault("seconds", 0.0)
    section.setdefault("trained", [])
    run = section["run"]
    if "ranks" in run:
        _migrate_ranks(run)
    else:
        _migrate_federation(run, rounds=checkpoint["global_step"])


def _rename_counters(state: State) -> None:
    if "settled" in state:
        state["counters"] = state.pop("settled")


def _migrate_ranks(run: State) -> None:
    run.setdefault("compiled", [])  # A run compiled only if it was given `compile=True`.
    for rank in run["ranks"]:
        stream = rank["stream"]
        for packed in stream.get("round") or ():
            if isinstance(packed, dict) and "tensors" in packed:
                _rename_entries(packed["tensors"], on_a_log="position" in stream)
        if envs := (stream.get("collector") or {}).get("envs"):
            envs.setdefault("attributes", [])
            envs.setdefault("own", {})


def _rename_entries(tensors: dict[tuple[str, ...], Any], on_a_log: bool) -> None:
    """A run that was saved within a round holds that round's experience and its next batch."""
    if on_a_log and ("batches",) in tensors:
        tensors["updates",] = tensors.pop(("batches",))
    if ("leash",) in tensors:
        tensors["bc_radius",] = tensors.pop(("leash",))


def _migrate_federation(run: State, rounds: int) -> None:
    """In format 1 every client took part from the start, and every round ended with a plain average."""
    run.setdefault("absent", [])
    run.setdefault("missed", [[0, 0] for _ in run["counts"]])
    run.setdefault("merges", rounds)
    run.setdefault("merge_rule", None)
    run.setdefault("merge_state", {})


def _migrate_replay(replay: State) -> None:
    if "top_priority" in replay:
        replay.setdefault("unfetched", [])
