"""The `LightningCLI` behind `fit`."""

import json
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Sequence
from typing import Any

import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_rl.federated.module  # noqa: F401  (so that the parser knows the classes by their bare names)
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import unsaved
from lightning_rl.callbacks.files import RunCheckpoint
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.cli.config_files import parse_value
from lightning_rl.cli.saved_settings import SavedSettings
from lightning_rl.cli.settings import Settings, check_keys, check_trainer_keys, find, gather, split_flags
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError

# Lists and nested classes, for which the parser has its own syntax, such as --trainer.callbacks+=EarlyStopping.
PARSER_FLAGS = ("trainer.callbacks", "trainer.logger", "trainer.plugins", "trainer.strategy.", "trainer.profiler.")
KIND_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a mapping such as {key: 1}",
    "collections.abc.Sequence": "a list such as [1, 2]",
    "NoneType": "",
}


class _CLI(LightningCLI):
    def __init__(self, args: list[str]) -> None:
        super().__init__(
            Algorithm,
            ExperienceDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            seed_everything_default=0,
            save_config_callback=None,  # The run folder gets its config from the model, for scripts too.
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            trainer_defaults={"enable_model_summary": False},
            parser_kwargs={"exit_on_error": False, "prog": "lightning-rl fit"},
            args=args,
            run=False,
        )

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.config = parser.parse_args(args)

    def resolved(self) -> Settings:
        """Return every setting, with the library's classes under their public names."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        described = {"model": self.model.describe(), "data": self.datamodule.describe()}
        return config | {key: value for key, value in described.items() if not unsaved(value)}


def fit(files: Sequence[str], ckpt_path: str | None, words: Sequence[str], print_config: bool) -> Settings | None:
    """Train, and return the report on rank 0."""
    _quieten()
    flags = split_flags(words)
    for key, name in flags:
        if key in ("model.help", "data.help"):
            _CLI([f"--{key}={find(name).__module__}.{find(name).__name__}"])
    passed = [(key, value) for key, value in flags if key.startswith(PARSER_FLAGS)]
    check_trainer_keys(key.split(".")[1].rstrip("+") for key, _ in passed)
    own = [flag for flag in flags if flag not in passed]
    settings = gather({}, files, own)
    if ckpt_path := ckpt_path or settings.get("ckpt_path"):
        saved = SavedSettings(read_checkpoint(ckpt_path))
        settings = gather(saved.safe, files, own)
        saved.require_given(settings)
        if settings.get("seed_everything") != saved.safe.get("seed_everything", settings.get("seed_everything")):
            raise UsageError("seed_everything cannot change when a run is resumed. For new streams, give --data.seed.")
    settings.pop("ckpt_path", None)
    check_keys(settings)
    cli = _instantiate(settings, passed, print_config)
    model, trainer = cli.model, cli.trainer
    model.config = cli.resolved()
    _check_launched(trainer)
    try:
        trainer.fit(model, cli.datamodule, ckpt_path=ckpt_path)
    except SystemExit as stop:  # Lightning answers a Ctrl-C that reaches it with status 1.
        raise stop.__context__ if isinstance(stop.__context__, KeyboardInterrupt) else stop from None
    except MisconfigurationException as error:
        raise UsageError(" ".join(str(error).split())) from None
    report = {"frames": model.frames, "updates": model.updates}
    report |= {name: float(value) for name, value in trainer.callback_metrics.items()}
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, RunCheckpoint):
            report |= {"best": callback.best_model_path, "last": callback.last_model_path}
    return report if trainer.is_global_zero else None


def _check_launched(trainer: Any) -> None:
    """Refuse to wait half an hour for hosts that nobody has started, as when a run of two is resumed on one."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.num_nodes > 1 and isinstance(cluster, LightningEnvironment) and "MASTER_ADDR" not in os.environ:
        raise UsageError(
            f"trainer.num_nodes is {trainer.num_nodes}, but no other host is known. Launch with torchrun or srun, or "
            "give --trainer.num_nodes 1."
        )


def _instantiate(settings: Settings, passed: list[tuple[str, str]], print_config: bool) -> Any:
    given = json.dumps(
        {key: value for key, value in settings.items() if value is not None}, default=str, ensure_ascii=False
    )
    flags = [
        f"--{key}={value if isinstance(parse_value(value), str) else json.dumps(parse_value(value))}"
        for key, value in passed
    ]
    try:
        return _CLI([f"--config={given}", *flags, *["--print_config"] * print_config])
    except (ArgumentError, ValueError, TypeError, ImportError, MisconfigurationException) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UsageError):
            cause = cause.__cause__
        raise cause or UsageError(_shorten(str(error))) from None


def _shorten(message: str) -> str:
    """Reduce the parser's tree of complaints to the innermost: the key, what it expects and what it got."""
    key = ".".join(re.findall(r'Parser key "([\w.]+)"', message)).replace(".init_args", "")
    if problem := re.search(r"given class_path '([\w.]+)':\s+(?!\s|Parser key)(.*)", message):
        return f"{key}: {problem[1]}: {problem[2]}."
    if name := re.search(r"Expected a dot import path string: (.*)", message):
        return f"{key}: there is no class {name[1]!r}. Give your own as module.Class."
    if key and (got := re.search(r"(?:Got|Given) value: (.*)", message)):
        expected = re.findall(r"Expected an? (?:<class ')?([^>\n]+?)(?:'>|\. Got|$)", message[: got.end()], re.M)
        words = [KIND_NAMES.get(kind, kind.replace("typing.Literal", "one of ")) for kind in expected]
        if kinds := " or ".join(dict.fromkeys(filter(None, words))):
            return f"{key} must be {kinds}, not {got[1]!r}."
    return " ".join(message.split())[:300]


def _quieten() -> None:
    """Drop Lightning's advertisements, and a warning about its own use of torch."""
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        logging.getLogger(name).addFilter(lambda record: not re.search("Tip:|[GT]PU available", record.getMessage()))
    logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)  # `data.seed` may overrule it.
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
