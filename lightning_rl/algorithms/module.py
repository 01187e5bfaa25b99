"""The Lightning side of an algorithm: hooks that no algorithm needs to know about."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import lightning as L
import torch

from lightning_rl import internals
from lightning_rl.arguments import Configurable, find_class, rebuild
from lightning_rl.callbacks.driver import driver_of
from lightning_rl.checkpoints.format import COUNTERS, FORMAT, SECTION, PathLike, activations, read_checkpoint
from lightning_rl.checkpoints.resume import check_same_model, check_whole_run
from lightning_rl.checkpoints.run_folder import RunCheckpoint
from lightning_rl.errors import NotBuiltError, RunError, UsageError
from lightning_rl.networks import Network
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.spaces import Spaces

TRAINER_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "max_steps", "max_epochs", "num_nodes")


class RLModule(Configurable, L.LightningModule):
    """A LightningModule that is built from `Spaces`, and whose checkpoints hold only tensors and primitives.

    Attributes:
        frames: Env steps trained on so far, over all envs and devices.
        updates: Gradient steps so far.
        fixed_arguments: Arguments that the saved weights depend on, and which a resumed run cannot change.
        config: The command line's resolved config, if the run was started there.
    """

    spaces: Spaces
    fixed_arguments: tuple[str, ...] = ()
    # The DataModule that the algorithm learns from, which the command line picks when none is named.
    data_module = "RolloutDataModule"

    def __init__(self) -> None:
        super().__init__()
        self.frames = self.updates = 0
        self.config: dict[str, Any] | None = None

    def build(self, spaces: Spaces) -> Self:
        """Make the networks."""
        raise NotImplementedError

    @property
    def built(self) -> bool:
        """Whether the networks exist."""
        return "spaces" in self.__dict__

    @property
    def trainer(self) -> L.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        # No hook runs between `fit` attaching the Trainer and its choosing a default epoch limit.
        vars(L.LightningModule)["trainer"].fset(self, trainer)
        if trainer is not None:
            internals.lift_default_epoch_limit(trainer)

    def setup(self, stage: str) -> None:
        internals.replace_loading(self.trainer, read_checkpoint)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not self.built:
            with isolated(derive_seed(data.run_seed, "weights")):
                self.build(data.spaces)
        elif stage != "fit":
            self.spaces.check_fits(data.spaces, "the model", "the data")
        elif data.spaces != self.spaces:
            raise UsageError(
                f"The model was built for {self.spaces}, but the data has {data.spaces}. "
                "Make a new model, and give it initial_weights to start from this one's checkpoint."
            )
        self._set_hparams(self.describe()["init_args"])
        self._hparams_initial, self._log_hyperparams = dict(self.hparams), True

    def score(self, data: Any) -> dict[str, float]:
        """Play the evaluation episodes, and return the figures that are logged under "eval/"."""
        raise NotImplementedError

    def validation_figures(self, data: Any) -> dict[str, float]:
        """Return all that a validation logs."""
        return {f"eval/{name}": value for name, value in self.score(data).items()} if data.eval_recipe else {}

    def validation_step(self, batch: Any) -> None:
        if self.trainer.sanity_checking:
            return
        figures = self.validation_figures(self.trainer.datamodule)  # type: ignore[attr-defined]
        if self.trainer.state.fn == "fit":
            driver_of(self.trainer).publish(figures)
        else:
            self.log_dict(figures, batch_size=1)

    def test_step(self, batch: Any) -> None:
        self.validation_step(batch)

    def run_config(self, trainer: Any) -> dict[str, Any]:
        """Return the run's settings in the form of a config file."""
        if self.config is not None:
            return self.config
        settings = {name: getattr(trainer, name) for name in TRAINER_SETTINGS} | {"devices": trainer.num_devices}
        if trainer.gradient_clip_algorithm is not None:
            settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm.value
        data = trainer.datamodule.describe()
        data["init_args"]["seed"] = trainer.datamodule.run_seed
        return {"trainer": settings, "model": self.describe(), "data": data}

    def description(self) -> dict[str, Any]:
        """Return what a checkpoint needs, beside the weights, for `from_checkpoint` to rebuild the model."""
        return {"format": FORMAT, "model": self.describe(), "spaces": self.spaces.to_dict()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        section = checkpoint.setdefault(SECTION, {})
        section |= self.description() | {"activations": activations(self)}
        if isinstance(getattr(self.trainer, "datamodule", None), Configurable):
            section["config"] = self.run_config(self.trainer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if SECTION not in checkpoint:
            raise UsageError("This is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
        if self.trainer.state.fn == "fit":
            check_same_model(self, checkpoint[SECTION], checkpoint["state_dict"])
            check_whole_run(checkpoint, self.trainer.ckpt_path)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: PathLike, map_location: torch.device | str | None = None, **arguments: Any
    ) -> Self:
        """Rebuild a model with no env. Nothing that the file names is imported or called.

        Args:
            map_location: The device to put the model on; by default the CPU.
            arguments: Constructor arguments to replace, or to give again where the file cannot hold them.
        """
        strict = arguments.pop("strict", None) is not False
        arguments.pop("weights_only", None)  # Lightning's switch. Here it is always on.
        return cls.from_checkpoint(read_checkpoint(checkpoint_path), arguments, strict).to(map_location or "cpu")

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], arguments: dict[str, Any], strict: bool = True) -> Self:
        """Rebuild a model from the contents of a checkpoint."""
        section = checkpoint[SECTION]
        path = section["model"]["class_path"]
        named = find_class(path, RLModule)
        if named is None and path.rpartition(".")[2] != cls.__name__:
            raise UsageError(
                f"The checkpoint is of {path}, and opening one imports nothing. Import that class first "
                "(on the command line: pass the run's --config)."
            )
        if named is not None and not (issubclass(named, cls) or issubclass(cls, named)):
            raise UsageError(f"The checkpoint is of {path}, not {cls.__name__}. Open it with lightning_rl.load_model.")
        _refuse_other_classes(
            {key: value for key, value in section["model"]["init_args"].items() if key not in arguments}
        )
        model: Any = rebuild(
            named if named and issubclass(named, cls) else cls, section["model"]["init_args"], arguments
        )
        with isolated():
            model.build(Spaces.from_dict(section["spaces"]))
        try:
            model.load_state_dict(checkpoint["state_dict"], strict=strict)
        except RuntimeError as error:
            raise UsageError(
                f"The saved weights do not fit these arguments: {str(error).splitlines()[1].strip()}"
            ) from None
        return model

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not self.built:  # Under ddp_spawn the weights come home to a model that never ran `setup`.
            if (spaces := getattr(state_dict, "_metadata", {}).get("", {}).get("spaces")) is None:
                raise NotBuiltError
            with isolated():
                self.build(Spaces.from_dict(spaces))
        return super().load_state_dict(state_dict, strict, assign)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.tensor(getattr(self, name)) for name in COUNTERS})
        if self.built and self._trainer is not None and self._trainer.state.finished and not prefix:
            getattr(destination, "_metadata", {}).get("", {})["spaces"] = self.spaces.to_dict()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in COUNTERS:
            setattr(self, name, int(state_dict.pop(prefix + name, getattr(self, name))))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def precision(self) -> AbstractContextManager[Any]:
        """Return the Trainer's autocast. Acting needs it too, or the policy that acts is not the one that trains."""
        trainer = self._trainer
        if trainer is None or (plugin := trainer.precision_plugin).precision == "32-true" or not trainer.training:
            return nullcontext()
        return plugin.forward_context()

    def check_finite(self, value: float) -> None:
        """Stop the run if a loss or a gradient norm is NaN or infinite."""
        if not math.isfinite(value):
            callbacks = self.trainer.checkpoint_callbacks if self._trainer else []
            kept = any(isinstance(each, RunCheckpoint) and self.current_epoch for each in callbacks)
            raise RunError(
                f"The loss or its gradient became {value} by update {self.updates + 1}, at frame {self.frames}. "
                f"{'The last good checkpoint is kept. ' * kept}Try a lower lr, or rewards of a smaller scale."
            )


def _refuse_other_classes(plain: Any) -> None:
    """Let a model's saved arguments name only networks and algorithms. A DataModule imports what it is given."""
    if isinstance(plain, dict) and "class_path" in plain:
        named = find_class(plain["class_path"], Configurable)
        if named is not None and not issubclass(named, Network | RLModule):
            raise UsageError(f"The checkpoint gives a {plain['class_path']} as part of its model, and was not opened.")
    if isinstance(plain, dict | list):
        for part in plain.values() if isinstance(plain, dict) else plain:
            _refuse_other_classes(part)
