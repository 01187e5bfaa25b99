"""Bringing what an earlier release stored into the present format, so that no other code needs to know of it.

Format 1 is commit 94a387b's, and format 2 is a147960's. Entries were also added within a format, so most steps go by
what a file holds and not by its number. Each leaves a file of the present format as it is.
"""

from collections.abc import Mapping
from typing import Any

from lightning_rl.arguments import (
    DEFAULTS,
    FOR_NONE,
    Configurable,
    argument_defaults,
    declared_arguments,
    find_class,
    is_ours,
    map_dicts,
    to_plain,
)
from lightning_rl.state import State


def _mlp(*sizes: int, activation: str = "relu", batch_norm: bool = False) -> State:
    arguments = {"hidden_sizes": list(sizes), "activation": activation, "layer_norm": False, "batch_norm": batch_norm}
    return {"class_path": "lightning_rl.MLP", "init_args": arguments}


# What a stored run was trained with where it does not say, by the class that an entry holds for, with all below it.
# Add an entry when a default changes, and for a new argument whose default changes what is learned. An entry never
# changes, and one for an argument that the class does not have is ignored. "actor=None" is what that None stood for.
EARLIER_DEFAULTS: dict[str, State] = {
    "OffPolicyAlgorithm": {
        "observation_scaling": "bounds",
        "normalize_rewards": False,
        "center_rewards": False,
        "schedule": "constant",
        "gamma": 0.99,
        "n_steps": 1,
        "epsilon_hold": 1,
        "prefill_share": 0.0,
        "tau": 0.01,
        "batch_size": None,
        "batch_size=None": 128,  # Without memory.
    },
    "ActorCritic": {"actor=None": _mlp(128, 128), "critic=None": _mlp(128, 128)},
    "XQC": {"tau": 0.03, "actor=None": _mlp(128, 128, batch_norm=True), "critic=None": _mlp(256, 256, batch_norm=True)},
    "TD3": {"noise": "gaussian", "noise_std": 0.2, "output_penalty": None},
    "IQL": {"observation_scaling": "running", "normalize_rewards": True},
    "TD3BC": {"observation_scaling": "running", "normalize_rewards": True},
    "DQN": {"n_steps": 3, "critic=None": _mlp(128, 128)},
    "QMIX": {"hypernetwork=None": _mlp(64)},
    "PPO": {
        "correlated_share": 0.0,
        "observation_scaling": "running",
        "center_rewards": False,
        "schedule": "linear",
        "gamma": 0.99,
        "batch_size": 64,
        "actor=None": _mlp(64, 64, activation="tanh"),
        "critic=None": _mlp(64, 64, activation="tanh"),
    },
    "REINFORCE": {
        "observation_scaling": "running",
        "center_rewards": False,
        "schedule": "constant",
        "gamma": 0.99,
        "actor=None": _mlp(64, 64, activation="tanh"),
        "critic=None": _mlp(64, 64, activation="tanh"),
    },
    "BC": {"actor=None": _mlp(256, 256)},
    "DecisionTransformer": {"center_rewards": False, "schedule": "constant"},
}

# The arguments that each class's own constructor named. A sweep wrote an object with the defaults of these.
_NOISE = "noise noise_std ou_theta"
_TD3 = f"actor_interval target_noise_std target_noise_clip lr critic_lr {_NOISE}"
WRITTEN_IN_SWEEPS = {
    "PPO": "actor critic distribution lr critic_lr gamma gae_lambda rollout_steps batch_size update_epochs "
    "sequence_length clip_range value_clip_range entropy_weight critic_weight target_kl initial_std "
    "observation_scaling normalize_rewards normalize_values normalize_advantages schedule max_grad_norm encoder",
    "MAPPO": "actor critic critic_view share_parameters agent_ids rewards normalize_rewards normalize_values",
    "REINFORCE": "actor critic distribution lr critic_lr gamma episodes_per_update baseline normalize_returns "
    "entropy_weight initial_std observation_scaling",
    "DQN": "critic lr double dueling updates_per_frame n_steps epsilon_start epsilon_end max_grad_norm atoms "
    "value_range",
    "VDN": "critic share_parameters agent_ids",
    "QMIX": "critic hypernetwork mixer_size",
    "DDPG": f"actor critic lr critic_lr {_NOISE} output_penalty atoms value_range",
    "MADDPG": "actor critic share_parameters agent_ids rewards updates_per_frame output_penalty",
    "TD3": f"actor critic {_TD3} output_penalty",
    "TD3BC": f"actor critic alpha critic_penalty {_TD3} observation_scaling normalize_rewards",
    "SAC": "actor critic temperature learn_temperature target_entropy lr critic_lr",
    "XQC": "actor critic atoms value_range temperature target_entropy actor_interval lr critic_lr tau",
    "IQL": "actor critic expectile beta max_weight normalize_advantages lr critic_lr observation_scaling "
    "normalize_rewards",
    "BC": "actor context_length observation_scaling batch_size lr schedule",
    "DecisionTransformer": "context_length target_returns return_scale hidden_size num_layers num_heads activation "
    "dropout max_timestep observation_scaling batch_size lr weight_decay warmup max_grad_norm spread_rewards",
    "Federated": "merge_interval average_targets client_weights participation save_interval timeout private "
    "merge_rule fine_tune_frames drop_failed_clients log_clients keep_interval",
}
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
    _migrate_reward_unit(checkpoint["state_dict"])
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
    _migrate_reward_unit(state["weights"])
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


# The defaults. They go by a class's bases, which are known only once it is imported, so `migrate` cannot apply them.


def earlier_defaults(cls: type) -> State:
    """Return the `EARLIER_DEFAULTS` that hold for a class."""
    tables = [EARLIER_DEFAULTS.get(base.__name__, {}) for base in reversed(cls.__mro__) if is_ours(base)]
    return {name: value for table in tables for name, value in table.items()}


def with_earlier_defaults(described: Mapping[str, Any], cls: type) -> State:
    """Return a description of `cls` in which it, and each algorithm among its arguments, has its `earlier_defaults`."""
    arguments = dict(described["init_args"])
    for name, value in arguments.items():
        if (part := _class_in(value)) is not None:
            arguments[name] = with_earlier_defaults(value, part)
    defaults = earlier_defaults(cls) | described.get(DEFAULTS, {})
    return {**described, "init_args": arguments} | ({DEFAULTS: defaults} if defaults else {})


def spelled_out(plain: object) -> Any:
    """Give each description within `plain` all its arguments, with the values that it was made with."""
    return map_dicts(plain, _with_all_arguments)


def _with_all_arguments(described: State) -> State:
    if (cls := _class_in(described)) is None:
        return described
    defaults = to_plain(argument_defaults(cls)) | spelled_out(earlier_defaults(cls)) | described.get(DEFAULTS, {})
    values = defaults | described["init_args"]
    for name in [name.removesuffix(FOR_NONE) for name in values if name.endswith(FOR_NONE)]:
        meaning = values.pop(name + FOR_NONE)
        if values.get(name) is None:
            values[name] = meaning
    return {"class_path": described["class_path"], "init_args": values}


def _class_in(described: object) -> type | None:
    if not (isinstance(described, dict) and isinstance(described.get("init_args"), dict)):
        return None
    return find_class(str(described.get("class_path")), Configurable)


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


def arguments_in_earlier_sweeps(model: Configurable) -> State:
    """Return the arguments that a sweep wrote for an object: those that were set, and its own class's defaults."""
    cls = type(model)
    declared = declared_arguments(cls)
    own = next(base for base in cls.__mro__ if "__init__" in vars(base))
    defaults = {name: default for name, (owner, default) in declared.items() if owner is own}
    if is_ours(own):
        then = argument_defaults(cls) | earlier_defaults(cls)
        defaults = {name: then[name] for name in WRITTEN_IN_SWEEPS.get(own.__name__, " ".join(defaults)).split()}
    return defaults | model.given_arguments()


def as_named_in_sweeps(plain: object) -> Any:
    """Return settings as they enter a sweep's folder names, where a `SAC` object has its dropped arguments too."""
    return map_dicts(plain, _with_dropped_arguments)


def _with_dropped_arguments(named: dict[str, Any]) -> dict[str, Any]:
    if named.get("class_path") in SAC_PATHS and named.get("init_args", {}).keys() >= SAC_OWN:
        own = {name: value for name, value in named["init_args"].items() if name in SAC_OWN}
        named["init_args"] = own | SAC_NOISE | named["init_args"]  # Their order counts too.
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


def _migrate_reward_unit(weights: State) -> None:
    """Critics had one fixed unit of reward, which was 0 until training began, in the place of statistics."""
    for name in [name for name in weights if name.rpartition(".")[2] == "reward_unit"]:
        from lightning_rl.networks.normalization import RewardUnits  # Not above, since configs are read without torch.

        units = RewardUnits(centres=False)
        if unit := float(weights.pop(name)):
            units.fix(unit)
        weights.update(units.state_dict(prefix=f"{name}s."))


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
