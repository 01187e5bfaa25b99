"""A model's part of a checkpoint: its description and its counters, and rebuilding it from them."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import lightning as L
import torch
from torch import Tensor, nn

from lightning_rl import internals
from lightning_rl.arguments import (
    NOT_SAVED,
    SECRET,
    Configurable,
    find_class,
    hide_secrets,
    names_a_secret,
    rebuild,
    secrets_in,
    to_plain,
    unsaved,
)
from lightning_rl.checkpoints.format import COUNTERS, SECTION, activations
from lightning_rl.data.base import limits_of
from lightning_rl.errors import NotBuiltError, UsageError
from lightning_rl.networks.given import copy_modules
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

M = TypeVar("M", bound=Configurable)
TRAINER_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "num_nodes")


def run_config(model: "Algorithm", trainer: Any) -> dict[str, Any]:
    """Return a run's settings in the form of a config file."""
    described = model.describe()
    if model.config is not None:
        return model.config if unsaved(described) else model.config | {"model": described}
    settings = {name: getattr(trainer, name) for name in TRAINER_SETTINGS} | {"devices": trainer.num_devices}
    limits = limits_of(trainer)
    settings |= {"max_steps": limits.max_steps or -1, "max_epochs": limits.max_epochs or -1}
    if trainer.gradient_clip_algorithm is not None:
        settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm.value
    data = trainer.datamodule.describe()
    data["init_args"]["seed"] = trainer.datamodule.run_seed
    return {"trainer": settings, "model": described, "data": data} | model.optimizer_choice.describe()


def describe_in(checkpoint: State, model: "Algorithm") -> None:
    """Add to Lightning's checkpoint what it takes to rebuild the model and its run."""
    section = checkpoint.setdefault(SECTION, {})
    section |= model.description() | {"activations": activations(model)}
    if isinstance(getattr(model.trainer, "datamodule", None), Configurable):
        known = model.data_identity
        section["data"] = model.trainer.datamodule.identity() if known is None else known
        section["config"] = model.run_config(model.trainer)
    checkpoint["state_dict"].update(counters_of(model))  # A callback may have put an averaged copy's weights there.
    for key in (L.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, L.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
        if secrets_in(checkpoint.get(key)):  # A subclass has called `save_hyperparameters`.
            checkpoint[key] = hide_secrets(checkpoint[key])


def add_hyperparameters(owner: L.LightningModule | L.LightningDataModule, described: Mapping[str, object]) -> None:
    """Put described arguments into `hparams`. A secret that a subclass has put there stays, for its own code to use."""
    kept = {name for name, value in owner.hparams.items() if secrets_in({name: value})}
    owner.save_hyperparameters({name: value for name, value in described.items() if name not in kept})


def check_secrets_given(section: State, data: Configurable) -> None:
    """Refuse to resume in the same env without a secret that the run was given, as the env may have a default."""
    saved = section.get("config", {}).get("data", {}).get("init_args", {})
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


def counters_of(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the frame and update counts as entries of a state dict."""
    return {prefix + name: torch.tensor(getattr(model, name)) for name in COUNTERS}


def save_counters(model: "Algorithm", state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, object]) -> None:
    """Add the counters to a state dict. After a run the spaces go with it, for a model that has yet to be built."""
    state_dict.update(counters_of(model, prefix))
    trainer = internals.trainer_of(model)
    if model.built and trainer is not None and trainer.state.finished:
        metadata["spaces"] = model.spaces.to_dict()


def load_counters(
    model: "Algorithm", state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Undo `save_counters`. Under ddp_spawn the weights come home to a model that was built only in other processes."""
    if not model.built:
        if "spaces" not in metadata:
            raise NotBuiltError
        with isolated():
            model.build(Spaces.from_dict(metadata["spaces"]))
    for name in COUNTERS:
        setattr(model, name, int(state_dict.pop(prefix + name, getattr(model, name))))


def rebuild_model(cls: type[M], checkpoint: State, arguments: Mapping[str, object], strict: bool, part: str = "") -> M:
    """Rebuild a model of `cls` from a checkpoint's contents. `arguments` win, and modules among them are copied.

    Args:
        part: The one network whose weights are loaded. By default all are.
    """
    section = checkpoint[SECTION]
    path, saved = section["model"]["class_path"], section["model"]["init_args"]
    named: Any = find_class(path, Configurable)
    if named is None and path.rpartition(".")[2] != cls.__name__:
        raise UsageError(
            f"The checkpoint is of {path}, and opening one imports nothing. Import that class first "
            "(on the command line: pass the run's --config)."
        )
    if named is not None and not (issubclass(named, cls) or (issubclass(cls, named) and _is_algorithm(named))):
        raise UsageError(f"The checkpoint is of {path}, not {cls.__name__}. Open it with lightning_rl.load_model.")
    _refuse_other_classes({key: value for key, value in saved.items() if key not in arguments})
    if not arguments and strict:
        check_shapes(checkpoint)
    modules = copy_modules({name: value for name, value in arguments.items() if isinstance(value, nn.Module)})
    model: Any = rebuild(named if named and issubclass(named, cls) else cls, saved, {**arguments, **modules})
    with isolated():
        model.build(Spaces.from_dict(section["spaces"]))
    model.data_identity = section.get("data", {})
    model.read_description(section)
    _restore_hyperparameters(model, checkpoint, arguments)
    prefix = f"{part}." if part else ""
    weights = {name.removeprefix(prefix): x for name, x in checkpoint["state_dict"].items() if name.startswith(prefix)}
    try:
        model.get_submodule(part).load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise UsageError(f"The saved weights do not fit these arguments: {cause}") from None
    return model


def _restore_hyperparameters(model: "Algorithm", checkpoint: State, arguments: Mapping[str, object]) -> None:
    """Give the model the saved `hparams`, but for the arguments that were given anew."""
    saved = checkpoint.get(model.CHECKPOINT_HYPER_PARAMS_KEY, {})
    anew = {name: value for name, value in arguments.items() if name not in model.hparams}
    add_hyperparameters(model, {name: x for name, x in saved.items() if name not in arguments} | to_plain(anew))


def check_shapes(checkpoint: State, described: Mapping[str, Any] | None = None) -> None:
    """Refuse a checkpoint that declares larger networks than it holds, by building them on the meta device.

    Args:
        described: The model's class and arguments, if they are not taken from the checkpoint's own description.
    """
    section = checkpoint[SECTION]
    described = described or section["model"]
    cls = find_class(described.get("class_path", ""), Configurable)
    if cls is None or not _is_algorithm(cls) or not _only_the_librarys(described):
        return  # Code of the user's own may need real tensors.
    try:
        _refuse_other_classes(described["init_args"])
        with isolated(), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model: Any = rebuild(cls, described["init_args"], {})
            model.to("meta").build(Spaces.from_dict(section["spaces"]))
    except UsageError:
        return  # The real build is refused as early, and its caller words the cause.
    for name, declared in model.state_dict().items():
        held = checkpoint["state_dict"].get(name)
        if name not in COUNTERS and (held is None or held.shape != declared.shape):
            has = "missing" if held is None else tuple(held.shape)
            raise UsageError(
                f"The saved weights do not fit the checkpoint's own arguments: {name} is {has}, not "
                f"{tuple(declared.shape)}. Use another checkpoint."
            )


def _only_the_librarys(plain: object) -> bool:
    if isinstance(plain, dict):
        foreign = NOT_SAVED in plain or not str(plain.get("class_path", "lightning_rl.")).startswith("lightning_rl.")
        return not foreign and _only_the_librarys(list(plain.values()))
    return all(map(_only_the_librarys, plain)) if isinstance(plain, list) else True


def _is_algorithm(cls: type) -> bool:
    return issubclass(cls, L.LightningModule)


def _refuse_other_classes(plain: object) -> None:
    """Let a model's saved arguments name only its own kinds of parts. A DataModule imports what it is given."""
    if isinstance(plain, dict) and "class_path" in plain:
        named = find_class(plain["class_path"], Configurable)
        if named and not named.part_of_model:
            raise UsageError(f"The checkpoint gives a {plain['class_path']} as part of its model, and was not opened.")
    if isinstance(plain, dict | list):
        for part in plain.values() if isinstance(plain, dict) else plain:
            _refuse_other_classes(part)
