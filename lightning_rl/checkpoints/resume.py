"""Resuming a run: refusing the changes that its saved state cannot take, and fitting that state to the others."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_rl.arguments import NOT_SAVED, SECRET, hide_secrets, names_a_secret, unsaved
from lightning_rl.checkpoints.format import OTHER, SECTION
from lightning_rl.checkpoints.migrations import spelled_out
from lightning_rl.checkpoints.protocols import Data, Model, TrainedModel
from lightning_rl.errors import UsageError
from lightning_rl.files import PathLike
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

# What an optimiser saves but the arguments of the resumed run decide. The rates are the scheduler's.
OPTIMIZER_SETTINGS = ("weight_decay", "fused", "foreach", "capturable")
FROZEN = "Which weights are frozen"
# Entries of `identity` that are absent where the data has no such thing.
OPTIONAL = ("demonstrations", "reward_wrappers")
# Marks a loaded checkpoint whose best scores have been taken out.
NEW_SCORE = "new_score"


# What cannot change.


def check_same_run(model: TrainedModel, data: Data, checkpoint: State) -> None:
    """Refuse to resume with an argument that the saved state depends on."""
    section = checkpoint[SECTION]
    _check_secrets_given(section, data)
    changed = {entry.split()[0] for entry in changed_data(data, section["data"])}
    if fixed := [f"data.{name}" for name in data.fixed_arguments if name in changed]:
        raise _refusal(cannot_change(fixed), model, checkpoint)
    check_same_model(model, section, checkpoint["state_dict"])
    check_whole_run(checkpoint, model.trainer.ckpt_path)


def check_same_model(model: Model, section: State, weights: Mapping[str, Any]) -> None:
    """Refuse to resume with another algorithm, other spaces, or arguments that change the networks."""
    checkpoint = {SECTION: section, "state_dict": weights}
    saved = spelled_out(section["model"])
    now = spelled_out(model.describe())
    if saved["class_path"] != now["class_path"]:
        raise _refusal(f"The checkpoint is of {saved['class_path']}, not {now['class_path']}", model, checkpoint)
    spaces = Spaces.from_dict(section["spaces"])
    if spaces != model.spaces:
        raise _refusal(f"The checkpoint has {spaces}, but the data has {model.spaces}", model, checkpoint)
    changed = changed_arguments(model, section)
    fixed = [name for name in changed if name in model.fixed_arguments]
    if fixed or _shapes(weights) != _shapes(model.state_dict()):
        raise _refusal(cannot_change(fixed or changed), model, checkpoint)
    for name in model.group_arguments:
        if (saved["init_args"].get(name) is None) != (now["init_args"].get(name) is None):
            cause = f"{name} cannot be turned on or off when a run is resumed, as it regroups the optimiser's state"
            raise _refusal(cause, model, checkpoint)


def _shapes(weights: Mapping[str, Any]) -> dict[str, object]:
    return {name: values.shape for name, values in weights.items() if not name.endswith(".cloned")}


def check_whole_run(checkpoint: State, path: PathLike | None) -> None:
    """Refuse to resume from a checkpoint that has no more than the model."""
    if "run" not in checkpoint[SECTION] or not {"optimizer_states", "callbacks"} <= checkpoint.keys():
        raise UsageError(f"{path} holds weights only. Resume from last.ckpt, or use initial_weights.")


def _check_secrets_given(section: State, data: Data) -> None:
    """Refuse to resume in the same env without a secret that the run was given, as the env may have a default."""
    saved = section["config"].get("data", {}).get("init_args", {})
    now = data.describe()["init_args"]
    if any(saved.get(name) != now.get(name) for name in ("env", "eval_env")):
        return
    given = {key for key, _ in _entries(now)}
    for key, value in _entries(saved):
        was_secret = value == {NOT_SAVED: SECRET} or (names_a_secret(key) and SECRET in unsaved(value))
        if was_secret and key not in given:
            raise UsageError(
                f"The run had {key}, a secret that no checkpoint holds. Give it to the DataModule again, or give None "
                "in its place."
            )


def _entries(plain: object) -> Iterator[tuple[str, object]]:
    """Yield the keys and values of all mappings within a description."""
    if isinstance(plain, dict):
        yield from plain.items()
        yield from _entries(list(plain.values()))
    elif isinstance(plain, list):
        for item in plain:
            yield from _entries(item)


def changed_arguments(model: Model, section: State) -> list[str]:
    """Return the names of the arguments that differ from the checkpoint's."""
    before, after = (spelled_out(each)["init_args"] for each in (section["model"], model.describe()))
    compared = [name for name in after if name in before and not unsaved([before[name], after[name]])]
    return [name for name in compared if before[name] != after[name]]


def cannot_change(names: Sequence[str]) -> str:
    """Say why a resume is refused."""
    return f"{', '.join(names) or 'The networks'} cannot change when a run is resumed, as its saved state depends on it"


def _refusal(cause: str, model: Model, checkpoint: State) -> UsageError:
    """Name `initial_weights` as a way out only where it is one."""
    if model.could_start_from(checkpoint):
        return UsageError(f"{cause}. Undo the change, or start a new run from its weights with initial_weights.")
    return UsageError(f"{cause}. Undo the change, or start a new run without ckpt_path.")


# The data.


def changed_data(data: Data, saved: State) -> list[str]:
    """Return the names of the entries of `data.identity()` that differ from the saved ones."""
    now = data.identity()
    saved = hide_secrets(saved)
    return [name for name in now if name in saved and saved[name] != now[name]]


def notice_changed_data(data: Data, scoring: State, checkpoint: State) -> None:
    """Warn if the data differs from the checkpoint's, and then take its best scores out.

    Args:
        scoring: What a score depends on beyond `data.identity()`. What only one side records is not compared.
    """
    section = checkpoint[SECTION]
    absent = dict.fromkeys(OPTIONAL)
    before = hide_secrets(absent | section["scoring"] | section["data"])
    now = absent | scoring | data.identity()
    changed = [name for name in now if name in before and before[name] != now[name]]
    if not changed:
        return
    _forget_best_scores(checkpoint)
    if data.world.rank == 0:
        differences = [f"{name} was {str(before[name])[:80]} and is now {str(now[name])[:80]}" for name in changed]
        warnings.warn(
            f"The data is not what this run was trained on so far: {'; '.join(differences)}. Training goes on "
            "with the new data, and the best score starts again.",
            stacklevel=1,
        )


# The callbacks.


def _forget_best_scores(checkpoint: State) -> None:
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


# The optimisers.


def kinds_of(optimizers: Sequence[Optimizer]) -> list[str]:
    """Name the optimisers' classes."""
    return [type(optimizer).__name__ for optimizer in optimizers]


def trained_weights(model: Model, optimizers: Sequence[Optimizer]) -> list[str]:
    """Name the weights in the order by which the optimisers number their saved state."""
    names = {weights: name for name, weights in model.named_parameters()}
    return [names.get(x, "") for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]


def keep_new_settings(model: TrainedModel, optimizers: Sequence[Optimizer], checkpoint: State) -> None:
    """Put the present run's optimiser settings into the checkpoint, which Lightning is about to load over them."""
    section = checkpoint[SECTION]
    if section["optimizers"] not in (None, kinds_of(optimizers)):
        raise _refusal(cannot_change([f"The optimiser ({', '.join(section['optimizers'])})"]), model, checkpoint)
    pairs = zip(section["trained"], trained_weights(model, optimizers), strict=False)
    moved = any(before != after for before, after in pairs)
    settings = {*OPTIMIZER_SETTINGS, *_changed_choice("optimizer", model, checkpoint)}
    for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
        if not _match_groups(model, optimizer, saved["param_groups"]):
            raise _refusal(cannot_change(changed_arguments(model, section) or [FROZEN]), model, checkpoint)
        if moved:
            raise _refusal(cannot_change([FROZEN]), model, checkpoint)
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            saved_group.update({name: group[name] for name in settings if name in group})
    for config, state in zip(model.trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", ()), strict=False):
        names = _changed_choice("lr_scheduler", model, checkpoint)
        if fixed := [f"lr_scheduler.{name}" for name in names if name not in state]:
            raise _refusal(cannot_change(fixed), model, checkpoint)
        state.update({name: getattr(config.scheduler, name) for name in names})


def _match_groups(model: TrainedModel, optimizer: Optimizer, saved: list[State]) -> bool:
    """Give each side the groups that only the other has, and return whether the groups then have the same sizes."""
    groups = optimizer.param_groups
    if len(groups) == len(saved) + 1 and groups[-1].get("name") == OTHER:  # These weights have not been trained yet.
        first = sum(len(group["params"]) for group in saved)
        saved.append(groups[-1] | {"params": list(range(first, first + len(groups[-1]["params"])))})
    for group in saved[len(groups) :]:
        if "thawed" in group:
            weights = [model.get_parameter(name).requires_grad_() for name in group["thawed"]]
            optimizer.add_param_group({"params": weights, "lr": model.lr})
    # A fine-tuning callback adds its own further groups.
    compared = saved[: len(groups)] + [group for group in saved[len(groups) :] if "name" in group]
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in compared]


def _changed_choice(key: str, model: TrainedModel, checkpoint: State) -> list[str]:
    """Return the arguments of the chosen "optimizer" or "lr_scheduler" that differ from the checkpoint's."""
    sides = (checkpoint[SECTION]["chosen"], model.optimizer_choice.describe())
    then, now = (side.get(key, {}).get("init_args", {}) for side in sides)
    return [name for name in then | now if then.get(name) != now.get(name)]


def take_over_state(optimizers: Sequence[Optimizer], earlier: Sequence[Optimizer]) -> None:
    """Give new optimisers what earlier ones of the same kind had learned about the same weights."""
    for optimizer, old in zip(optimizers, earlier, strict=False):
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        if type(optimizer) is type(old):
            state = {number: old.state[each] for number, each in enumerate(weights) if each in old.state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
