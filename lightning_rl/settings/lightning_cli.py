"""The `LightningCLI` behind `fit`."""

import contextlib
import functools
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import lightning as L
import yaml
from jsonargparse import Namespace
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import LightningEnum
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_rl.federated.module  # noqa: F401  (so that the parser knows the classes by their bare names)
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import (
    SECRET,
    hide_secrets,
    is_for_env,
    map_env_values,
    secrets_in,
    to_plain,
    to_yaml,
    unsaved,
)
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.models import check_shapes
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError
from lightning_rl.run_layout import find_checkpoint
from lightning_rl.settings.checks import check_keys, check_optimizer_values, check_trainer_keys
from lightning_rl.settings.classes import OPTIMIZER_KINDS, Settings, build_value, find
from lightning_rl.settings.command_line import hidden_arguments, split_flags
from lightning_rl.settings.config_files import parse_names
from lightning_rl.settings.help import asks_for_help, class_help
from lightning_rl.settings.merging import gather, read_flags, type_at
from lightning_rl.settings.names import disguise, holds_names, read_flag, reveal
from lightning_rl.settings.saved import find_missing, saved_settings, with_defaults_of_its_time
from lightning_rl.training.diagnosis import verdict_of
from lightning_rl.training.files import RunCheckpoint
from lightning_rl.training.logging import RunProgressBar

T = TypeVar("T")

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


class RunCLI(LightningCLI):
    """Checks the merged settings against the classes' types, and makes the model, the data and the Trainer.

    The parser reads text as YAML once more, so that "0420" becomes 420. It is therefore shown paths and names in
    disguise, and only the outline of the env's arguments, whose values go straight to the DataModule.
    """

    def __init__(self, settings: Settings, flags: Sequence[tuple[str, str]] = (), print_config: bool = False) -> None:
        self.settings = settings
        self.print_config = print_config
        arguments = settings.get("data", {}).get("init_args", {})
        self.for_env = {key: x for key, x in arguments.items() if is_for_env(key) and isinstance(x, dict | list)}
        outlines = {key: _outline(value) for key, value in self.for_env.items()}
        shown = {key: value for key, value in settings.items() if value is not None}
        if outlines:
            shown["data"] = settings["data"] | {"init_args": arguments | outlines}
        super().__init__(
            Algorithm,
            ExperienceDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            seed_everything_default=0,
            save_config_callback=None,  # The run folder gets its config from the model, for scripts too.
            auto_configure_optimizers=False,  # Lightning would make the optimiser before there are networks.
            load_from_checkpoint_support=False,
            trainer_defaults={"enable_model_summary": False},
            parser_kwargs={"exit_on_error": False, "prog": "lightning-rl fit"},
            args=[f"--config={to_yaml(_disguised(shown, shown))}", *_for_parser(settings, flags)],
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, kind in OPTIMIZER_KINDS.items():
            parser.add_subclass_arguments(
                kind.base, key, instantiate=False, fail_untyped=False, skip={kind.first_argument}
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning's own warns whenever sys.argv has arguments too.
        for callback in _as_list(self.config.trainer.callbacks):
            if not isinstance(callback, Namespace):
                continue
            for key, value in list(callback.items()):
                if isinstance(value, LightningEnum):  # Timer's default is one, which the parser cannot write as YAML.
                    callback[key] = value.value
        if self.print_config:
            print(to_yaml(hide_secrets(self.parsed())), end="")
            sys.exit(0)

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate(self.config, instantiators=[(self._make, object, True)])
        self.config_init.trainer = Namespace(**reveal(dict(vars(self.config_init.trainer))))
        self.model = self.config_init.model
        self.datamodule = self.config_init.data
        factories = {
            key: functools.partial(find(self.settings[key]["class_path"]), **self._written(key, self.config_init[key]))
            for key in OPTIMIZER_KINDS
            if self.settings.get(key)
        }
        if factories:
            check_optimizer_values(**factories)
            self.model.use_optimizer(**factories)
        self.trainer = self.instantiate_trainer(callbacks=self._callbacks())

    def _make(self, cls: type[T], /, *positional: Any, **arguments: Any) -> T:
        arguments = reveal(arguments)
        if issubclass(cls, ExperienceDataModule):
            arguments |= {key: map_env_values(build_value, value) for key, value in self.for_env.items()}
        return cls(*positional, **arguments)

    def _written(self, key: str, parsed: Settings) -> Settings:
        """Return the parsed values of just those arguments that the user wrote, so that the model decides the rest."""
        return {name: reveal(parsed["init_args"][name]) for name in self.settings[key]["init_args"]}

    def _callbacks(self) -> list[L.Callback]:
        """Return the user's callbacks, and the run's progress bar unless they chose another or none."""
        trainer = self.config_init.trainer
        callbacks = _as_list(trainer.callbacks)
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if has_bar or trainer.enable_progress_bar is False or trainer.barebones:
            return callbacks
        return [*callbacks, RunProgressBar()]

    def parsed(self) -> Settings:
        """Return every setting, with the defaults filled in."""
        config = reveal(yaml.safe_load(self.parser.dump(self.config, skip_unset=False)))
        config["data"]["init_args"] |= to_plain(self.for_env)
        for key in OPTIMIZER_KINDS:
            if node := config.pop(key, None):
                config[key] = self.settings[key] | {"init_args": self._written(key, node)}
        return config

    def resolved(self) -> Settings:
        """Return every setting, with the library's classes under their public names, and no secret."""
        described = {"model": self.model.describe(), "data": self.datamodule.describe()}
        described["data"]["init_args"] |= to_plain(self.for_env)  # What a class_path made is saved as that path.
        whole = {key: value for key, value in described.items() if set(unsaved(value)) <= {SECRET}}
        return hide_secrets(self.parsed()) | whole


def fit(files: Sequence[str], ckpt_path: str | None, words: Sequence[str], print_config: bool) -> Settings | None:
    """Train, and return the report on rank 0."""
    cli, resumed = prepare(files, ckpt_path, words, print_config)
    with secrets_off_the_command_line(files, ckpt_path, words):
        return train(cli, resumed)


def prepare(
    files: Sequence[str], ckpt_path: str | None, words: Sequence[str], print_config: bool = False
) -> tuple[RunCLI, str | None]:
    """Check the settings and make the model, the data and the Trainer. Return them and the checkpoint to resume."""
    own, passed = _sort_flags(words)
    settings = gather({}, files, own)
    written = settings.get("model")
    ckpt_path = ckpt_path or settings.get("ckpt_path")
    if ckpt_path:
        ckpt_path = find_checkpoint(str(ckpt_path), resuming=True)
        checkpoint = read_checkpoint(ckpt_path)
        saved = with_defaults_of_its_time(saved_settings(checkpoint))
        settings = gather(saved, files, own)
        if settings.get("seed_everything") != saved.get("seed_everything", settings.get("seed_everything")):
            raise UsageError("seed_everything cannot change when a run is resumed. For new streams, give --data.seed.")
    settings.pop("ckpt_path", None)
    for missing in find_missing(settings):
        raise UsageError(f"{missing.cause} {missing.advice}")
    check_keys(settings)
    if ckpt_path:
        check_shapes(checkpoint, checkpoint[SECTION].get("config", {}).get("model"))
    cli = _instantiate(settings, passed, print_config)
    cli.model.unset_all_but(written)
    return cli, ckpt_path


def train(cli: RunCLI, ckpt_path: str | None) -> Settings | None:
    """Train what `prepare` made, and return the report on rank 0."""
    model = cli.model
    trainer = cli.trainer
    model.use_config(cli.resolved())
    _check_launched(trainer)
    try:
        trainer.fit(model, cli.datamodule, ckpt_path=ckpt_path)
    except SystemExit as stop:  # Lightning answers a Ctrl-C that reaches it with status 1.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise stop from None
    except MisconfigurationException as error:
        raise UsageError(" ".join(str(error).split())) from None
    report: Settings = {"frames": model.frames, "updates": model.updates}
    report |= {name: float(value) for name, value in trainer.callback_metrics.items()}
    report |= {"not_learned": verdict} if (verdict := verdict_of(trainer)) else {}
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, RunCheckpoint):
            report |= {"best": callback.best_model_path, "last": callback.last_model_path}
    return report if trainer.is_global_zero else None


def flags_as_layers(files: Sequence[str], words: Sequence[str]) -> list[Settings]:
    """Return what the flags lay over the config files, with the parser's own syntax spelled out."""
    own, passed = _sort_flags(words)
    layers = read_flags(gather({}, files, ()), own)
    if passed:  # The parser wants a whole run, though only its Trainer is read.
        stand_in = [("model", "PPO"), ("data.env", "CartPole-v1")]
        settings = gather({"trainer": gather({}, files, own).get("trainer")}, (), stand_in)
        check_keys(settings)
        trainer = _instantiate(settings, passed, print_config=False).parsed()["trainer"]
        names = dict.fromkeys(key.split(".")[1].rstrip("+") for key, _ in passed)
        layers.append({"trainer": {name: trainer[name] for name in names}})
    return layers


def secrets_off_the_command_line(
    files: Sequence[str], ckpt_path: str | None, words: Sequence[str]
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `sys.argv`, which trackers record, holds no secret of this `fit`."""
    if not secrets_in([{key: parse_names(text)} for key, text in split_flags(words)]):
        return contextlib.nullcontext()
    resuming = [f"--ckpt_path={ckpt_path}"] if ckpt_path else []
    return hidden_arguments(["fit", *(f"--config={file}" for file in files), *resuming, *words])


def _sort_flags(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the flags that we read, and those that the parser does. A request for help is answered here."""
    _quieten()
    flags = split_flags(words)
    for key, name in flags:
        if asks_for_help(key):
            print(class_help(key.removesuffix(".help"), name))
            sys.exit(0)
    passed = [(key, value) for key, value in flags if key.startswith(PARSER_FLAGS)]
    check_trainer_keys(key.split(".")[1].rstrip("+") for key, _ in passed)
    return [flag for flag in flags if flag not in passed], passed


def _check_launched(trainer: L.Trainer) -> None:
    """Refuse to wait half an hour for hosts that nobody has started, as when a run of two is resumed on one."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.num_nodes > 1 and isinstance(cluster, LightningEnvironment) and "MASTER_ADDR" not in os.environ:
        raise UsageError(
            f"trainer.num_nodes is {trainer.num_nodes}, but no other host is known. Launch with torchrun or srun, or "
            "give --trainer.num_nodes 1."
        )


def _instantiate(settings: Settings, flags: Sequence[tuple[str, str]], print_config: bool) -> RunCLI:
    try:
        return RunCLI(settings, flags, print_config)
    except (ArgumentError, ValueError, TypeError, ImportError, RecursionError, MisconfigurationException) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UsageError):
            cause = cause.__cause__
        raise cause or UsageError(_shorten(reveal(str(error)))) from None


def _as_list(callbacks: T | list[T] | None) -> list[T]:
    if isinstance(callbacks, list):
        return callbacks
    return [] if callbacks is None else [callbacks]


def _outline(value: object) -> object:
    """Return `value` with its mappings emptied."""
    if isinstance(value, list):
        return [_outline(item) for item in value]
    return {} if isinstance(value, dict) else value


def _disguised(value: Any, settings: Settings, path: tuple[object, ...] = ()) -> Any:
    """Return the part of the settings at `path`, with all text in disguise that is not meant as a number."""
    if isinstance(value, dict):
        return {key: _disguised(item, settings, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_disguised(item, settings, (*path, index)) for index, item in enumerate(value)]
    if not isinstance(value, str) or disguise(value) == value or path[-1] == "class_path":
        return value
    annotation = type_at(settings, path)
    return disguise(value) if annotation is Any or holds_names(annotation) else value


def _for_parser(settings: Settings, flags: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Write the flags in the parser's own syntax so that it reads them as we do, with `1e6` as an integer."""
    trainer = dict(settings.get("trainer") or {})
    for key, text in flags:
        path = key.removesuffix(".class_path").rstrip("+").split(".")
        annotation = type_at({"trainer": trainer}, path)
        value = read_flag(path[-1], text, annotation)
        if len(path) == 2:  # It chooses the class that the following flags are for.
            if isinstance(value, str):
                trainer[path[1]] = {"class_path": value}
            else:
                trainer[path[1]] = value
                value = _disguised(value, {"trainer": trainer}, tuple(path))
        elif isinstance(value, str) and (annotation is Any or holds_names(annotation)):
            value = disguise(value)
        written = value if isinstance(value, str) else to_yaml(value).removesuffix("...\n").strip()
        yield f"--{key}={written}"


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
            hint = " In a config file, put it in quotes." if "text" in words else ""
            return f"{key} must be {kinds}, not {got[1]!r}.{hint}"
    return " ".join(message.split())[:300]


def _quieten() -> None:
    """Drop Lightning's advertisements, and a warning about its own use of torch."""
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        logging.getLogger(name).addFilter(lambda record: not re.search("Tip:|[GT]PU available", record.getMessage()))
    logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)  # `data.seed` may overrule it.
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
