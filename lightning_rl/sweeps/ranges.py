"""The ranges of a search: read from a file, checked, and drawn from."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.arguments import argument_defaults
from lightning_rl.errors import UsageError, check_number, check_positive, suggestion
from lightning_rl.settings.classes import Settings, find
from lightning_rl.settings.config_files import read_config
from lightning_rl.sweeps.plan import Config, Plan, as_text, check_varies, plain, without_secrets
from lightning_rl.sweeps.training import Checked

if TYPE_CHECKING:
    from optuna import Trial

SHIPPED = Path(__file__).with_name("ranges.yaml")
MOST_STEPS = 2**53  # Beyond this a float cannot tell one step from the next.
FORMS = "Write a list of choices, or {low: 1e-5, high: 1e-2, log: true}, under a dotted key such as model.lr."


@dataclass(frozen=True)
class Choices:
    """Any values. Optuna stores only numbers and text, so it is given the others as text."""

    values: list[Any]

    def draw(self, trial: "Trial", key: str) -> Any:
        names = [x if isinstance(x, int | float | None) else as_text(x) for x in without_secrets(key, self.values)]
        drawn = trial.suggest_categorical(key, names)
        return self.values[list(map(repr, names)).index(repr(drawn))]  # NaN does not equal itself.

    def shown(self, key: str, value: object) -> Any:
        return without_secrets(key, self.values)[list(map(repr, self.values)).index(repr(value))]


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included."""

    low: Any
    high: Any
    log: bool = False
    step: Any = None
    whole: bool = False

    @property
    def values(self) -> list[float]:
        return [self.low, self.high]

    def draw(self, trial: "Trial", key: str) -> float:
        if self.whole:
            return trial.suggest_int(key, int(self.low), int(self.high), step=int(self.step or 1), log=self.log)
        return trial.suggest_float(key, self.low, self.high, step=self.step, log=self.log)

    def shown(self, key: str, value: float) -> float:
        return value


Ranges = dict[str, Choices | Interval]


def read_ranges(search: Config, plan: Plan) -> Ranges:
    """Return the ranges in a mapping or a file, or with "default" those that ship for the plan's algorithm."""
    if search == "default":
        search = _shipped(plan.variant({}).settings["model"], "model")
    elif not isinstance(search, Mapping):
        if not Path(search).is_file():
            raise UsageError(f"There is no file of ranges {os.fspath(search)!r}. Give a YAML file, or 'default'.")
        try:
            search = read_config(os.fspath(search))
        except UsageError as error:
            raise UsageError(str(error).replace("A config has the keys model, data and trainer.", FORMS)) from None
    if not search:
        raise UsageError(f"The search has no ranges. {FORMS}")
    return {str(key): _read_range(str(key), written) for key, written in search.items()}


def _shipped(model: Settings, where: str) -> Settings:
    cls = find(model["class_path"])
    table = read_config(str(SHIPPED))
    ranges = {name: x for base in reversed(cls.__mro__) for name, x in table.get(base.__name__, {}).items()}
    own = {f"{where}.{name}": x for name, x in ranges.items() if x and name in argument_defaults(cls)}
    inner = model["init_args"].get("algorithm")
    return own | _shipped(inner, f"{where}.algorithm") if inner else own


def _read_range(key: str, written: object) -> Choices | Interval:
    check_varies(key)
    if isinstance(written, list | tuple | range) and written:
        return Choices([plain({key: value})[key] for value in written])
    if not isinstance(written, Mapping) or not {"low", "high"} <= written.keys():
        raise UsageError(f"The range of {key} cannot be {str(written)[:80]}. {FORMS}")
    known = ["low", "high", "log", "step"]
    for name in written.keys() - known:
        raise UsageError(f"The range of {key} has no {name!r}.{suggestion(str(name), known)} {FORMS}")
    span = Interval(**plain(written))
    for name, value in (("low", span.low), ("high", span.high)):
        check_number(f"The {name} end of {key}", value)
    if span.low >= span.high:
        raise UsageError(f"The range of {key} must have low below high, not {span.low} and {span.high}.")
    if not math.isfinite(float(span.high) - float(span.low)):
        raise UsageError(f"The range of {key} is too wide to draw from. Bring its ends closer together.")
    if not isinstance(span.log, bool) or (span.log and (span.low <= 0 or span.step is not None)):
        raise UsageError(f"In the range of {key}, log is true or false, and true needs a low above 0 and no step.")
    if span.step is not None:
        steps = (span.high - span.low) / check_positive(f"The step of {key}", span.step)
        if steps > MOST_STEPS:
            raise UsageError(f"The step of {key}, {span.step}, is too small for its range. Leave the step out.")
        if not math.isclose(steps, round(steps)):
            raise UsageError(f"The step of {key} must lead from {span.low} to {span.high}, which {span.step} does not.")
    return span


def warn_of_repeats(ranges: Ranges, trials: int) -> None:
    """Warn if there are more trials than combinations, as when `[low, high]` was meant as an interval."""
    count = math.prod(len(span.values) if isinstance(span, Choices) else math.inf for span in ranges.values())
    if count < trials:
        warnings.warn(
            f"The ranges hold only {count} combinations, so trials will repeat. A list holds choices, and an interval "
            "is written {low: 1e-5, high: 1e-2}. To train each combination once, use --grid.",
            stacklevel=1,
        )


def extremes(ranges: Ranges) -> list[Settings]:
    """Return a few sets of values that between them have every choice and both ends of every interval."""
    count = max(len(span.values) for span in ranges.values())
    return [{key: x.values[min(index, len(x.values) - 1)] for key, x in ranges.items()} for index in range(count)]


def with_types(ranges: Ranges, checked: Sequence[Checked]) -> Ranges:
    """Draw whole numbers where the parser read both `extremes` as such: it reads a `gamma` of 0 as 0.0."""
    typed = dict(ranges)
    for key, span in ranges.items():
        if isinstance(span, Interval):
            name = key.replace(".init_args", "")
            ends = [each.values.get(name, end) for each, end in zip(checked, span.values, strict=False)]
            typed[key] = replace(span, whole=all(isinstance(x, int) for x in (*ends, span.step or 1)))
    return typed
