"""A model's part of a checkpoint: its description and its counts, and rebuilding it from them."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import lightning as L
import torch
from torch import Tensor, nn

from lightning_rl.arguments import DEFAULTS, Configurable, find_class, hide_secrets, rebuild, secrets_in, to_plain
from lightning_rl.checkpoints.format import COUNTERS, FORMAT, SECTION, activations
from lightning_rl.checkpoints.guards import AllocationLimit, OverLimitError, refuse_other_classes
from lightning_rl.checkpoints.migrations import with_earlier_defaults
from lightning_rl.checkpoints.policies import describe_policy
from lightning_rl.checkpoints.protocols import Data, Model, TrainedModel
from lightning_rl.errors import UsageError
from lightning_rl.networks.given import copy_modules
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

M = TypeVar("M", bound=Configurable)
# A build that allocates more numbers than these, beyond a few times the saved ones, has its shapes checked first.
SPARE_NUMBERS = 2**12


# Saving.


def describe_model(model: Model) -> State:
    """Return what a checkpoint needs, beside the weights, to rebuild a model or its policy, or to start from it."""
    section = {
        "format": FORMAT,
        "model": model.describe(),
        "spaces": model.spaces.to_dict(),
        "activations": activations(model.named_modules()),
        "observation_scalings": [actor.observation_scaling for actor in model.actors],
    }
    return section | {"actors": describe_policy(model, section)}


def describe_in(checkpoint: State, model: TrainedModel) -> None:
    """Add to Lightning's checkpoint what it takes to rebuild the model and its run."""
    section = checkpoint.setdefault(SECTION, {})
    section |= model.description()
    data = model.trainer.datamodule
    if isinstance(data, Data):
        section["data"] = data.identity() if model.data_identity is None else model.data_identity
        section["config"] = model.run_config(model.trainer)
    checkpoint["state_dict"].update(counts_of(model))  # A callback may have put an averaged copy's weights there.
    for key in (L.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, L.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
        if secrets_in(checkpoint.get(key)):  # A subclass has called `save_hyperparameters`.
            checkpoint[key] = hide_secrets(checkpoint[key])


def counts_of(model: TrainedModel, prefix: str = "") -> dict[str, Tensor]:
    """Return the frame and update counts as entries of a state dict."""
    return {f"{prefix}frames": torch.tensor(model.frames), f"{prefix}updates": torch.tensor(model.updates)}


def add_hyperparameters(owner: L.LightningModule | L.LightningDataModule, described: Mapping[str, object]) -> None:
    """Put described arguments into `hparams`. A secret that a subclass has put there stays, for its own code to use."""
    kept = {name for name, value in owner.hparams.items() if secrets_in({name: value})}
    owner.save_hyperparameters({name: value for name, value in described.items() if name not in kept})


# Rebuilding.


def build_described(cls: type[M], checkpoint: State, arguments: Mapping[str, object], strict: bool) -> M:
    """Return the model of `cls` that a checkpoint describes, with its `hparams` and with networks of fresh weights.

    Args:
        arguments: They win over the saved ones, and modules among them are copied.
        strict: Whether to refuse a checkpoint that declares larger networks than it holds.
    """
    described = checkpoint[SECTION]["model"]
    chosen = _choose_class(cls, described["class_path"])
    modules = copy_modules({name: value for name, value in arguments.items() if isinstance(value, nn.Module)})
    build = partial(_build, chosen, described, {**arguments, **modules}, checkpoint)
    with isolated():
        model = _build_if_small(build, checkpoint) if strict and not arguments else None
        if model is None:
            model = build()
    _restore_hyperparameters(model, checkpoint, arguments)
    return model


def load_saved_weights(
    model: nn.Module, checkpoint: State, arguments: Mapping[str, object], strict: bool, part: str = ""
) -> None:
    """Load a checkpoint's weights into what `build_described` made of it.

    Args:
        part: The one network whose weights are loaded. By default all are.
    """
    prefix = f"{part}." if part else ""
    weights = {name.removeprefix(prefix): x for name, x in checkpoint["state_dict"].items() if name.startswith(prefix)}
    try:
        model.get_submodule(part).load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        if not arguments:
            _compare_shapes(model.state_dict(), checkpoint)
        cause = str(error).splitlines()[1].strip()
        raise UsageError(f"The saved weights do not fit these arguments: {cause}") from None


def check_shapes(checkpoint: State, described: Mapping[str, Any] | None = None) -> None:
    """Refuse a checkpoint that declares larger networks than it holds, before they are allocated.

    Args:
        described: The model's class and arguments, if they are not taken from the checkpoint's own description.
    """
    described = described or checkpoint[SECTION]["model"]
    cls = find_class(described.get("class_path", ""), Configurable)
    if cls is None or not issubclass(cls, L.LightningModule):
        return

    def build() -> Any:
        try:
            return _build(cls, described, {}, checkpoint)
        except OverLimitError:
            raise
        except Exception:  # It needs more than the file holds, or the real build fails as early and words the cause.
            return None

    with isolated(), warnings.catch_warnings(action="ignore"):
        _build_if_small(build, checkpoint)


def _choose_class(cls: type[M], path: str) -> type[M]:
    """Return the class that a checkpoint names, or `cls` if that is the more special one."""
    named: Any = find_class(path, Configurable)
    if named is None:
        if path.rpartition(".")[2] != cls.__name__:
            raise UsageError(
                f"The checkpoint is of {path}, and opening one imports nothing. Import that class first "
                "(on the command line: pass the run's --config)."
            )
        return cls
    if issubclass(named, cls):
        return named
    if issubclass(cls, named) and issubclass(named, L.LightningModule):
        return cls
    raise UsageError(f"The checkpoint is of {path}, not {cls.__name__}. Open it with lightning_rl.load_model.")


def _build(
    cls: type[Configurable], described: Mapping[str, Any], given: Mapping[str, object], checkpoint: State
) -> Any:
    saved = {name: value for name, value in described["init_args"].items() if name not in given}
    refuse_other_classes([saved, described.get(DEFAULTS)])
    model: Any = rebuild(cls, with_earlier_defaults(described, cls), given)
    model.build(Spaces.from_dict(checkpoint[SECTION]["spaces"]))
    return model


def _build_if_small(build: Callable[[], Any], checkpoint: State) -> Any:
    """Return the model if it is about as large as the saved weights. Otherwise check its shapes, and return None."""
    with suppress(OverLimitError), AllocationLimit(checkpoint["state_dict"], SPARE_NUMBERS):
        return build()
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            declared = build().state_dict()
    except Exception:  # Its code needs real tensors, or the real build fails alike.
        return None
    _compare_shapes(declared, checkpoint)
    return None


def _compare_shapes(declared: Mapping[str, Tensor], checkpoint: State) -> None:
    for name, wanted in declared.items():
        held = checkpoint["state_dict"].get(name)
        if name in COUNTERS or (held is not None and held.shape == wanted.shape):
            continue
        has = "missing" if held is None else tuple(held.shape)
        raise UsageError(
            f"The saved weights do not fit the checkpoint's own arguments: {name} is {has}, not "
            f"{tuple(wanted.shape)}. Use another checkpoint."
        ) from None


def _restore_hyperparameters(model: L.LightningModule, checkpoint: State, arguments: Mapping[str, object]) -> None:
    """Give the model the saved `hparams`, but for the arguments that were given anew."""
    saved = checkpoint.get(model.CHECKPOINT_HYPER_PARAMS_KEY, {})
    kept = {name: value for name, value in saved.items() if name not in arguments}
    anew = {name: value for name, value in arguments.items() if name not in model.hparams}
    add_hyperparameters(model, kept | to_plain(anew))
