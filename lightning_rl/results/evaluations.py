"""What policies scored on the same episodes: as objects, plain data, a table and a DataFrame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.files import PathLike
from lightning_rl.results.grids import as_text, draw_ranking, grid_label
from lightning_rl.results.reports import Report, aligned, describe_estimate, printable
from lightning_rl.results.statistics import Estimate, are_outcomes, difference, estimate, rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# For each metric, its value in each episode. That is NaN in an episode that has none.
Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Metric:
    """A mean over episodes. One episode gives no intervals, and their ends are then None.

    Attributes:
        low: The lower end of the 95% interval.
        high: Its upper end.
        difference: The mean of this policy's value less the best policy's, episode by episode. It is 0 for the best
            itself, and None if the two have no such metric in common.
    """

    value: float
    low: float | None
    high: float | None
    difference: float | None
    difference_low: float | None
    difference_high: float | None


@dataclass(frozen=True)
class Evaluation(Metric):
    """One policy's return in one env. `evaluation["return"]` reads it by the names that the command prints.

    Attributes:
        env_kwargs: The values that the grid gave the env. A secret is shown as "secret_1", and an object by its type
            and its place.
        metrics: "return", "length" and those from `info`, by the names that training logs them under.
        returns: Each episode's, in the same order for all policies.
        notes: How the policy met the env, where that differs from the plain env.
    """

    name: str
    env: str
    env_kwargs: dict[str, Any]
    episodes: int
    metrics: dict[str, Metric] = field(repr=False)
    returns: tuple[float, ...] = field(repr=False)
    notes: tuple[str, ...] = field(repr=False)

    @property
    def length(self) -> float:
        """The mean length of an episode."""
        return self.metrics["length"].value

    @property
    def worse(self) -> bool:
        """Whether the episodes show that its return is below the best policy's."""
        return self.difference_high is not None and self.difference_high < 0

    def to_dict(self) -> Report:
        """Return the evaluation as JSON can hold it. Each metric's mean stands under its name, if that is free."""
        own = {"name": self.name, "env": self.env, "env_kwargs": self.env_kwargs, "episodes": self.episodes}
        own |= _flat("return", self.metrics["return"], prefix="") | {"worse": self.worse}
        means = {name: metric.value for name, metric in self.metrics.items() if name not in own}
        metrics = {name: dict(vars(metric)) for name, metric in self.metrics.items()}
        return own | means | {"metrics": metrics, "returns": list(self.returns), "notes": list(self.notes)}

    def to_frame(self) -> "DataFrame":
        """Return the row that it has in `Comparison.to_frame`."""
        return Comparison([self]).to_frame()

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def __str__(self) -> str:
        return str(Comparison([self]))


class Comparison(list[Evaluation]):
    """Evaluations with the best first. With a grid, they are so ordered for each of its combinations in turn."""

    def to_dict(self) -> Report:
        """Return what the command prints as JSON: all under "ranking", and without a grid the best one's entries."""
        ranking = [each.to_dict() for each in self]
        first = ranking[0]
        return ({key: first[key] for key in ("env", "episodes")} if first["env_kwargs"] else first) | {
            "ranking": ranking
        }

    def to_frame(self) -> "DataFrame":
        """Return a row for each evaluation, with columns for its name, the grid's values and every metric.

        The return has "return", "low", "high", "difference", "difference_low" and "difference_high". Another metric
        has "length", "length_low" and so on. A name that is taken gets "info." or "env_kwargs." before it.
        """
        import pandas as pd

        rows = [_numbers(each) for each in self]
        numbers = pd.DataFrame(rows, dtype=float)
        taken = {"name", *numbers.columns}
        labels = [
            {"name": each.name}
            | {f"env_kwargs.{key}" if key in taken else key: x for key, x in each.env_kwargs.items()}
            for each in self
        ]
        return pd.concat([pd.DataFrame(labels), numbers], axis=1)

    def plot(self, path: PathLike | None = None, metric: str = "return") -> "Figure":
        """Draw a metric's means and intervals, over the grid if there is one. Write the picture if `path` is given.

        The argument with the most values runs along the axis, with a panel for each combination of the others, up to
        30.
        """
        return draw_ranking([each.to_dict() for each in self], metric, path)

    def __repr__(self) -> str:
        return describe_ranking([each.to_dict() for each in self]) if self else "[]"


def _flat(name: str, metric: Metric, prefix: str) -> dict[str, Any]:
    return {name if key == "value" else prefix + key: value for key, value in vars(metric).items()}


def _numbers(evaluation: Evaluation) -> dict[str, float | None]:
    row = _flat("return", evaluation.metrics["return"], prefix="")
    for name, metric in evaluation.metrics.items():
        if name != "return":
            is_taken = name == "name" or row.keys() & _flat(name, metric, f"{name}_").keys()
            column = f"info.{name}" if is_taken else name
            row |= _flat(column, metric, f"{column}_")
    return row


@dataclass(frozen=True)
class Played:
    """One policy's episodes.

    Attributes:
        action_repeat: The env's steps that one step of its "length" stands for.
    """

    name: str
    columns: Columns
    action_repeat: int = 1
    notes: tuple[str, ...] = ()


def rank(played: Sequence[Played], env: str, env_kwargs: dict[str, Any]) -> list[Evaluation]:
    """Return the evaluations of policies that played the same episodes, by falling return. Equals keep their order."""
    ordered = sorted(played, key=lambda each: -each.columns["return"].mean())
    ranking = []
    for each in ordered:
        metrics = {name: _metric(name, each, ordered) for name in each.columns}
        returns = tuple(each.columns["return"].tolist())
        ranking.append(
            Evaluation(
                **vars(metrics["return"]),
                name=each.name,
                env=env,
                env_kwargs=dict(env_kwargs),
                episodes=len(returns),
                metrics=metrics,
                returns=returns,
                notes=each.notes,
            )
        )
    return ranking


def _metric(name: str, played: Played, ordered: Sequence[Played]) -> Metric:
    best = ordered[0]
    values = played.columns[name]
    known = ~np.isnan(values)
    everyones = np.concatenate([each.columns[name] for each in ordered if name in each.columns])
    is_rate = name != "length" and are_outcomes(everyones[~np.isnan(everyones)])
    own = rate(values[known]) if is_rate else estimate(values[known])
    if played is best:
        return Metric(*own, 0.0, 0.0, 0.0)
    theirs = best.columns.get(name, np.full_like(values, np.nan))
    both = known & ~np.isnan(theirs)
    in_other_units = name == "length" and played.action_repeat != best.action_repeat
    if in_other_units or not both.any():
        return Metric(*own, None, None, None)
    return Metric(*own, *difference(values[both], theirs[both], len(ordered), is_rate))


def describe_ranking(ranking: Sequence[Report]) -> str:
    """Write evaluations, given as plain data, as a table for each of the grid's combinations."""
    blocks = [_describe_one_env(list(rows)) for _, rows in groupby(ranking, lambda row: as_text(row["env_kwargs"]))]
    notes = dict.fromkeys(printable(note) for row in ranking for note in row["notes"])
    return "\n".join(["\n\n".join(blocks), *notes])


def _describe_one_env(rows: Sequence[Report]) -> str:
    best, *others = rows
    env = " with ".join(filter(None, [best["env"], grid_label(best["env_kwargs"])]))
    played = f"{best['episodes']} episodes, with 95% intervals" if best["episodes"] > 1 else "1 episode"
    table = [["metric", "policy", "mean", "difference from the best" if others else ""]]
    for name in dict.fromkeys(name for row in rows for name in row["metrics"]):
        for number, row in enumerate(row for row in rows if name in row["metrics"]):
            metric = row["metrics"][name]
            gap = Estimate(metric["difference"], metric["difference_low"], metric["difference_high"])
            from_best = "" if row is best or gap.value is None else describe_estimate(gap._asdict())
            table.append(["" if number else name, row["name"], describe_estimate(metric), from_best])
    lines = [printable(f"{env}, {played}:"), *aligned(table)]
    if close := [row["name"] for row in others if not row["worse"]]:
        lines.append(printable(f"These episodes do not show that {best['name']} is better than {' or '.join(close)}."))
    return "\n".join(lines)
