"""A run's state beyond weights and optimiser: saving it from every rank, and going on from it."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import torch
from torch.optim import Optimizer

from lightning_rl.arguments import argument_defaults, hide_secrets, to_plain, unsaved, with_defaults
from lightning_rl.checkpoints.format import SECTION, PathLike, read_checkpoint
from lightning_rl.checkpoints.initial_weights import can_start_from
from lightning_rl.checkpoints.models import check_secrets_given
from lightning_rl.data import checksums
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.envs.lookup import EnvLike, find_env, find_function, is_ready
from lightning_rl.envs.opponents.players import RANDOM, is_checkpoint
from lightning_rl.errors import UsageError
from lightning_rl.policy import Policy
from lightning_rl.seeding import global_state, isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.training.optimizers import OTHER

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


# What an optimiser saves but the arguments of the resumed run decide. The rates are the scheduler's.
OPTIMIZER_SETTINGS = ("weight_decay", "fused", "foreach", "capturable")
FROZEN = "Which weights are frozen"


def gather_state(
    stream: Any,
    carry: Mapping[str, Any],
    random_state: State | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> State:
    """Return the state of all ranks. Every rank calls this."""
    own = {
        "stream": stream.state_dict(),
        "carry": {name: value.cpu() for name, value in carry.items()},
        "recorded": {name: value.item() for name, value in (recorded or {}).items() if "/" in name},
        "random": random_state or global_state(),
    }
    return {"seed": stream.run.seed, "num_envs": stream.run.num_envs, "ranks": stream.run.world.gather(own)}


def own_state(saved: State, stream: Any) -> State | None:
    """Return this rank's part of `gather_state`, or None with a warning if the run is now laid out differently."""
    run = stream.run
    then, now = (len(saved["ranks"]), saved["num_envs"], saved["seed"]), (run.world.size, run.num_envs, run.seed)
    if then == now:
        return saved["ranks"][run.world.rank]
    if run.world.rank == 0:
        warnings.warn(
            f"The run had (devices, num_envs, seed) = {then} and now has {now}. Weights, optimiser, normalisers and "
            "schedules go on exactly. Episodes and random streams start afresh, and a rollout in progress is dropped.",
            stacklevel=1,
        )
    return None


def restore_own(own: State, model: "Algorithm", stream: Any, replay_lost: bool = False) -> State:
    """Go on from `own_state`, and return the state that the global generators must have when training starts.

    Without its replay, the rest of a round in progress has nothing to sample from, and is dropped.
    """
    model.carry = {name: value.to(model.device) for name, value in own["carry"].items()}
    model.recorded = {}  # The round is drawn again up to its saved place, and no metric may cut that short.
    stream.load_state_dict({key: value for key, value in own["stream"].items() if key != "round" or not replay_lost})
    model.recorded = {name: torch.tensor(value, device=model.device) for name, value in own["recorded"].items()}
    return own["random"]


def changed_arguments(model: "Algorithm", section: State) -> list[str]:
    """Return the names of the arguments that differ from the checkpoint's."""
    defaults = to_plain(argument_defaults(type(model)))
    before, after = (with_defaults(defaults | each["init_args"]) for each in (section["model"], model.describe()))
    return [name for name in after if before.get(name) != after[name] and not unsaved([before.get(name), after[name]])]


def cannot_change(names: Sequence[str]) -> str:
    """Say why a resume is refused."""
    return f"{', '.join(names) or 'The networks'} cannot change when a run is resumed, as its saved state depends on it"


def _refusal(cause: str, model: "Algorithm", checkpoint: State) -> UsageError:
    """Name `initial_weights` as a way out only where it is one."""
    if can_start_from(model, checkpoint):
        return UsageError(f"{cause}. Undo the change, or start a new run from its weights with initial_weights.")
    return UsageError(f"{cause}. Undo the change, or start a new run without ckpt_path.")


def kinds_of(optimizers: Sequence[Optimizer]) -> list[str]:
    """Name the optimisers' classes."""
    return [type(optimizer).__name__ for optimizer in optimizers]


def trained_weights(model: "Algorithm", optimizers: Sequence[Optimizer]) -> list[str]:
    """Name the weights in the order by which the optimisers number their saved state."""
    names = {weights: name for name, weights in model.named_parameters()}
    return [names.get(x, "") for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]


def keep_new_settings(model: "Algorithm", optimizers: Sequence[Optimizer], checkpoint: State) -> None:
    """Put the present run's optimiser settings into the checkpoint, which Lightning is about to load over them."""
    if (kinds := checkpoint[SECTION].get("optimizers", kinds_of(optimizers))) != kinds_of(optimizers):
        raise _refusal(cannot_change([f"The optimiser ({', '.join(kinds)})"]), model, checkpoint)
    pairs = zip(checkpoint[SECTION].get("trained", ()), trained_weights(model, optimizers), strict=False)
    moved = any(before != after for before, after in pairs)
    settings = {*OPTIMIZER_SETTINGS, *_changed_choice("optimizer", model, checkpoint)}
    for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
        now, then = optimizer.param_groups, saved["param_groups"]
        if len(now) == len(then) + 1 and now[-1].get("name") == OTHER:  # Format 1 did not train these weights.
            first = sum(len(group["params"]) for group in then)
            then.append(now[-1] | {"params": list(range(first, first + len(now[-1]["params"])))})
        for group in then[len(now) :]:
            if "thawed" in group:
                weights = [model.get_parameter(name).requires_grad_() for name in group["thawed"]]
                optimizer.add_param_group({"params": weights, "lr": model.lr})
        # A fine-tuning callback adds its own further groups.
        compared = then[: len(now)] + [group for group in then[len(now) :] if "name" in group]
        if [len(group["params"]) for group in now] != [len(group["params"]) for group in compared]:
            changed = changed_arguments(model, checkpoint[SECTION]) or [FROZEN]
            raise _refusal(cannot_change(changed), model, checkpoint)
        if moved:
            raise _refusal(cannot_change([FROZEN]), model, checkpoint)
        for group, saved_group in zip(now, then, strict=False):
            saved_group.update({name: group[name] for name in settings if name in group})
    for config, state in zip(model.trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", ()), strict=False):
        names = _changed_choice("lr_scheduler", model, checkpoint)
        if fixed := [f"lr_scheduler.{name}" for name in names if name not in state]:
            raise _refusal(cannot_change(fixed), model, checkpoint)
        state.update({name: getattr(config.scheduler, name) for name in names})


def _changed_choice(key: str, model: "Algorithm", checkpoint: State) -> list[str]:
    """Return the arguments of the chosen "optimizer" or "lr_scheduler" that differ from the checkpoint's."""
    sides = (checkpoint[SECTION].get("chosen", {}), model.optimizer_choice.describe())
    then, now = (side.get(key, {}).get("init_args", {}) for side in sides)
    return [name for name in then | now if then.get(name) != now.get(name)]


def take_over_state(optimizers: Sequence[Optimizer], earlier: Sequence[Optimizer]) -> None:
    """Give new optimisers what earlier ones of the same kind had learned about the same weights."""
    for optimizer, old in zip(optimizers, earlier, strict=False):
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        if type(optimizer) is type(old):
            state = {number: old.state[each] for number, each in enumerate(weights) if each in old.state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def changed_data(data: ExperienceDataModule, saved: State) -> list[str]:
    """Return the names of the entries of `data.identity()` that differ from the saved ones."""
    now = data.identity()
    saved = hide_secrets(saved)
    return [name for name in now if name in saved and saved[name] != now[name]]


def check_same_run(model: "Algorithm", data: ExperienceDataModule, checkpoint: State) -> None:
    """Refuse to resume with an argument that the saved state depends on. Name other changes to the data."""
    section = checkpoint[SECTION]
    check_secrets_given(section, data)
    saved = section["data"]
    changed = changed_data(data, saved)
    if fixed := [f"data.{name}" for name in data.fixed_arguments if name in [x.split()[0] for x in changed]]:
        raise _refusal(cannot_change(fixed), model, checkpoint)
    check_same_model(model, section, checkpoint["state_dict"])
    check_whole_run(checkpoint, model.trainer.ckpt_path)
    if differences := describe_changes(data, saved, section.get("scoring", {})):
        forget_best_scores(checkpoint)
        if data.world.rank == 0:
            warnings.warn(
                f"The data is not what this run was trained on so far: {'; '.join(differences)}. Training goes on "
                "with the new data, and the best score starts again.",
                stacklevel=1,
            )


def forget_foreign_paths(checkpoint: State) -> None:
    """Drop a callback's state if it lists other files than checkpoints: `ModelCheckpoint` removes the ones it lists."""
    for name, state in list(checkpoint.get("callbacks", {}).items()):
        if isinstance(state, dict):
            listed = [
                *state.get("best_k_models", ()),
                *(state[key] for key in state if str(key).endswith("model_path")),
            ]
            if not all(str(path).endswith(".ckpt") for path in listed if path):
                del checkpoint["callbacks"][name]


def check_checkpoint(model: "Algorithm", checkpoint: State) -> None:
    """Refuse a checkpoint that the model's Trainer is about to load, unless it fits."""
    trainer = model.trainer
    if SECTION not in checkpoint:
        raise UsageError("This is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    data, section = trainer.datamodule, checkpoint[SECTION]
    spaces = Spaces.from_dict(section["spaces"])
    data.adopt(spaces, section["data"])
    if data.spaces == spaces and data.spaces.to_dict() != model.spaces.to_dict():  # A new run reads the log otherwise.
        with isolated():
            model.build(data.spaces)
    if trainer.state.fn == "fit":
        check_same_run(model, data, checkpoint)
    model.read_description(section)


def check_whole_run(checkpoint: State, path: PathLike | None) -> None:
    """Refuse to resume from a checkpoint that has no more than the model."""
    if "run" not in checkpoint[SECTION] or not {"optimizer_states", "callbacks"} <= checkpoint.keys():
        raise UsageError(f"{path} holds weights only. Resume from last.ckpt, or use initial_weights.")


def check_same_model(model: "Algorithm", section: State, weights: Mapping[str, Any]) -> None:
    """Refuse to resume with another algorithm, other spaces, or arguments that change the networks."""
    saved, now = section["model"], model.describe()
    checkpoint = {SECTION: section, "state_dict": weights}
    if saved["class_path"] != now["class_path"]:
        raise _refusal(f"The checkpoint is of {saved['class_path']}, not {now['class_path']}", model, checkpoint)
    if (then := Spaces.from_dict(section["spaces"])) != model.spaces:
        raise _refusal(f"The checkpoint has {then}, but the data has {model.spaces}", model, checkpoint)
    changed = changed_arguments(model, section)
    states = (weights, model.state_dict())
    shapes = ({name: x.shape for name, x in state.items() if not name.endswith(".cloned")} for state in states)
    fixed = [name for name in changed if name in model.fixed_arguments]
    if fixed or next(shapes) != next(shapes):
        raise _refusal(cannot_change(fixed or changed), model, checkpoint)
    for name in model.group_arguments:
        if (saved["init_args"].get(name) is None) != (now["init_args"].get(name) is None):
            cause = f"{name} cannot be turned on or off when a run is resumed, as it regroups the optimiser's state"
            raise _refusal(cause, model, checkpoint)


# Arguments that change what a score means, but not the experience.
SCORING_ARGUMENTS = (
    *("eval_env", "eval_env_kwargs", "eval_max_episode_steps", "eval_fixed_agents"),
    *("wrappers", "held_out_env", "held_out_env_kwargs"),
)
# Entries of `identity` that are absent where the data has no such thing.
OPTIONAL = ("demonstrations", "reward_wrappers")
# Marks a loaded checkpoint whose best scores have been taken out.
NEW_SCORE = "new_score"


def scoring_of(data: ExperienceDataModule) -> dict[str, Any]:
    """Return what a score depends on beyond `data.identity()`: the envs' code, evaluation, and the fixed agents."""
    arguments = argument_defaults(type(data)) | data.arguments
    chosen = {name: arguments[name] for name in SCORING_ARGUMENTS if name in arguments}
    found = to_plain(chosen) | {"the experience": "a log" if "source" in arguments else "an env"}
    for name, value in chosen.items():
        if unsaved(found[name]) and not is_ready(value):
            found[f"the checksum of {name} {checksums.VERSION}"] = checksums.contents(value)
    maker = getattr(data, "maker", data.eval_maker)
    if maker is None:
        return found
    found[f"the checksum of the env's code {checksums.VERSION}"] = _env_checksum(maker.env)
    for argument in ("fixed_agents", "eval_fixed_agents"):
        for agent, player in getattr(maker.roles, argument).items():
            found |= _player_checksum(f"{argument}[{agent!r}]", player)
    return found


def _env_checksum(env: EnvLike) -> int:
    maker: Any = find_env(env)
    if isinstance(maker, str):
        spec = gym.registry.get(maker)
        maker = spec and spec.entry_point
    if isinstance(maker, str):
        maker = gym.envs.registration.load_env_creator(maker)
    return checksums.own_code(type(getattr(maker, "unwrapped", maker)) if is_ready(maker) else maker)


def _player_checksum(name: str, player: Any) -> dict[str, int]:
    if isinstance(player, Policy):
        return {f"the checksum of the weights of {name}": _sum_up(player.actors.state_dict())}
    if is_checkpoint(player):
        weights = read_checkpoint(player)["state_dict"]
        return {f"the checksum of the file of {name}": _sum_up(weights)}
    if player == RANDOM:
        return {}
    function = find_function(player, "fixed agent")
    return {f"the checksum of the code of {name} {checksums.VERSION}": checksums.code(function)}


def _sum_up(weights: Mapping[str, torch.Tensor]) -> int:
    checksum = 0
    for values in weights.values():
        checksum = zlib.crc32(values.cpu().double().numpy().tobytes(), checksum)
    return checksum


def describe_changes(data: ExperienceDataModule, identity: State, scoring: State) -> list[str]:
    """Say how the data differs from a saved `identity` and `scoring_of`. What only one side records is not compared."""
    absent = dict.fromkeys(OPTIONAL)
    before = hide_secrets(absent | scoring | identity)
    now = absent | scoring_of(data) | data.identity()
    changed = [name for name in now if name in before and before[name] != now[name]]
    return [f"{name} was {str(before[name])[:80]} and is now {str(now[name])[:80]}" for name in changed]


def forget_best_scores(checkpoint: State) -> None:
    """Take the scores to beat out of the saved states of `ModelCheckpoint` and `EarlyStopping`."""
    checkpoint[SECTION][NEW_SCORE] = True
    states = checkpoint["callbacks"]
    for name, state in list(states.items()):
        if not isinstance(state, dict):
            continue
        if state.get("best_model_score") is not None:
            state |= {"best_model_score": None, "best_model_path": "", "best_k_models": {}, "kth_best_model_path": ""}
        elif {"best_score", "wait_count"} <= state.keys():
            del states[name]
