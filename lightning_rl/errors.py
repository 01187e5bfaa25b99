"""Errors that a user can mend, and the checks that raise them."""

import difflib
import importlib
import math
import numbers
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, and the command prints it without a traceback."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


class RefusedWrapperError(UsageError):
    """An env has a wrapper, or another fault, that only a policy which was already trained with it may keep."""


class NotCompilableError(Exception):
    """The work cannot be one graph. The message says why."""


class NotBuiltError(UsageError):
    """A model was used before it had networks."""

    def __init__(
        self, message: str = "The model has no networks yet. Fit it, or call model.build(data.spaces)."
    ) -> None:
        super().__init__(message)


class RunError(RuntimeError):
    """A run cannot go on: a non-finite number, a failed save or a dead process."""


class ActorDiedError(RunError):
    """An actor process failed. The learner is sound, so the run is saved before it ends."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error.name or module} is not installed. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Return the shell command that adds an extra to this environment. It never asks an index for this package."""
    from importlib import metadata

    checkout = Path(__file__).resolve().parents[1]
    if (checkout / "pyproject.toml").is_file():
        wanted = ["-e", f"{checkout}[{extra}]"]
    else:  # The wheel or folder that it came from may be gone, so the extra's own packages are named.
        requirements = [line.partition(";") for line in metadata.requires("lightning-rl") or ()]
        wanted = [name for name, _, marker in requirements if f"extra == '{extra}'" in marker.replace('"', "'")]
    if any(metadata.distributions(name="pip")):  # Looking for the module would switch off setuptools' distutils.
        words = [sys.executable, "-m", "pip", "install", *wanted]
    else:  # uv makes its environments without pip.
        words = ["uv", "pip", "install", "--python", sys.executable, *wanted]
    # Double quotes are the kind that Windows' shells understand too.
    return " ".join(word if re.fullmatch(r"[\w./:-]+", word) else f'"{word}"' for word in words)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest to `word`, or "" if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""


def check_number(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`, both included."""
    if not (_is_finite(value) and low <= value <= high):
        limits = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" * (low > -math.inf)
        raise UsageError(f"{name} must be a finite number{limits}, not {value!r}.")
    return float(value)


def check_positive(name: str, value: float, high: float = math.inf) -> float:
    """Return `value` if it is a finite number above 0 and at most `high`."""
    if not (_is_finite(value) and 0 < value <= high):
        limit = f" and at most {high:g}" if high < math.inf else ""
        raise UsageError(f"{name} must be a number above 0{limit}, not {value!r}.")
    return float(value)


def check_count(name: str, value: float, low: int = 1) -> int:
    """Return `value` as an int if it is a whole number of at least `low`. `1e6` is one."""
    if not (_is_finite(value) and value == int(value) and value >= low):
        raise UsageError(f"{name} must be a whole number of at least {low}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: T, choices: Iterable[object]) -> T:
    """Return `value` if it is one of `choices`."""
    known = list(choices)
    if value not in known:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, known))}, not {value!r}.")
    return value


def optional(check: Callable[[str, T], T], name: str, value: T | None) -> T | None:
    """Apply `check` unless `value` is None."""
    return None if value is None else check(name, value)


def _is_finite(value: object) -> bool:
    if isinstance(value, int):  # One that is too large for a float is finite too.
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real) and math.isfinite(value)
