"""The `lightning-rl` command. Nothing heavy is imported until a subcommand runs.

A subcommand is a module with `add_arguments(parser)`, `run(args)`, which returns a report that JSON can hold, and
`describe(report)`, which words it for people.
"""

import argparse
import errno
import importlib
import json
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from lightning_rl import __version__
from lightning_rl.errors import RunError, UsageError, suggestion
from lightning_rl.settings.command_line import real_arguments

COMMANDS = {
    "fit": "Train from a config file or flags, or resume from a checkpoint.",
    "sweep": "Train many seeds, compare a grid of settings, or search for the best settings.",
    "evaluate": "Play fresh episodes with a policy, or compare checkpoints and your own rules on the same ones.",
    "estimate": "Estimate from logged episodes what checkpoints would return, and rank them.",
    "inspect": "Describe an env, logged episodes or a checkpoint.",
    "collect": "Record episodes of a checkpoint's policy as a Minari dataset or a pickle.",
    "export": "Write a checkpoint's policy as an ONNX or torch.export graph.",
    "convert": "Turn a model of Stable-Baselines3 into a checkpoint.",
    "plot": "Draw the learning curves of the runs beneath some folders.",
}
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Exit statuses.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status: 2 for bad input, 1 for a run that failed."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # So that a config can name the user's own modules.
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings(), _threads_quiet_on_full_disk():
            warnings.showwarning = _show_warning
            _run(real_arguments(words))
    except UsageError as error:
        return _fail(error, BAD_INPUT)
    except RunError as error:
        return _fail(error, FAILED)
    except OSError as error:
        if error.errno in DISK_FULL:
            return _fail(f"Could not write {error.filename or 'a file'}: {error.strerror}.", FAILED)
        variable = _variable_behind(error.filename)
        if variable is None:
            raise
        return _fail(f"Cannot use {error.filename}: {error.strerror}. Set {variable} to another folder.", BAD_INPUT)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _run(words: list[str]) -> None:
    if words == ["--version"]:
        print(__version__)
        return
    if not words or words[0] in ("-h", "--help", "--version"):
        listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: lightning-rl COMMAND ...\n\n{listing}\n\nEach command has its own --help.")
        return
    name, *rest = words
    if name not in COMMANDS:
        raise UsageError(f"There is no command {name!r}.{suggestion(name, COMMANDS)} See lightning-rl --help.")
    command = importlib.import_module(f"lightning_rl.cli.{name}")
    args = _parse(name, command, rest)
    with _output_to_stderr() if args.json else nullcontext():
        report = command.run(args)
    if report is not None:
        print(json.dumps(report) if args.json else command.describe(report))


def _parse(name: str, command: ModuleType, words: list[str]) -> argparse.Namespace:
    """Return a subcommand's arguments. One that has `settings` gets there the words that are not its own."""
    parser = _Parser(prog=f"lightning-rl {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )
    # argparse takes -1e-3 for a flag, unless a space leads it.
    spaced = {word: f" {word}" for word in words if re.fullmatch(r"-[\d.]+[eE][-+]?\d+", word)}
    args, extra = parser.parse_known_args([spaced.get(word, word) for word in words])
    extra = [word[1:] if word in spaced.values() else word for word in extra]
    if extra and "settings" not in args:
        flags = re.findall(r"--\w+", parser.format_help())
        raise UsageError(f"{name} does not take {extra[0]!r}.{suggestion(extra[0], flags)}")
    args.settings = extra
    return args


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        handled = sys.exception()
        if handled is not None and isinstance(handled.__context__, UsageError):
            raise handled.__context__  # argparse words a refused value as "invalid", and repeats all of it.
        raise UsageError(f"{message}. See {self.prog} --help.")


def _show_warning(message: Warning | str, *details: object, **named: object) -> None:
    print("warning:", *str(message).split(), file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def _variable_behind(filename: object) -> str | None:
    """Return the environment variable that names the cache folder in which, or on the way to which, a file lies."""
    if not isinstance(filename, str | os.PathLike):
        return None
    path = Path(filename).absolute()
    for name, value in os.environ.items():
        folder = Path(value).absolute()
        if "CACHE" in name and value and (path.is_relative_to(folder) or folder.is_relative_to(path)):
            return name
    return None


@contextmanager
def _threads_quiet_on_full_disk() -> Iterator[None]:
    """Drop the traceback of TensorBoard's writing thread. The same error is raised again in the main one."""
    usual = threading.excepthook

    def hook(args: threading.ExceptHookArgs) -> None:
        disk_is_full = isinstance(args.exc_value, OSError) and args.exc_value.errno in DISK_FULL
        if not disk_is_full:
            usual(args)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = usual


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output clear of whatever an env or a simulator prints, from Python or from C."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
