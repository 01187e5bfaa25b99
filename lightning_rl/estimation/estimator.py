"""From a log and some policies to an estimate of each one's return, with its doubts."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.trajectory_module import TrajectoryDataModule
from lightning_rl.datasets.fitting import check_columns, check_fits, infer_spaces, with_names
from lightning_rl.errors import UsageError, check_count
from lightning_rl.estimation.fqe import Coverage, FittedQ
from lightning_rl.estimation.steps import Steps
from lightning_rl.loading import load_policy
from lightning_rl.policy import Policy
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.spaces import Spaces

Judged = str | os.PathLike | Algorithm | Policy | Callable[[Any], Any]
FITS = 6
CONFIDENCE = 0.95
LONGEST_HORIZON = 100_000
# Beyond these the estimate comes with a warning.
MOST_UNCOVERED = 0.2
FEWEST_EPISODES = 10
MOST_DIMENSIONS = 12


@dataclass(frozen=True)
class Estimate:
    """What a log says about one policy. `estimate["return"]` reads it by the names that the command prints.

    Attributes:
        value: The undiscounted return of an episode of at most `horizon` steps, from the log's first observations.
        low: The lower end of the 95% interval.
        high: Its upper end.
        log_return: The mean return of the logged episodes over their first `horizon` steps.
        length: The expected number of steps.
        uncovered: The share of those at which the policy's action is unlike any that the log tried there.
        warnings: The reasons not to trust the estimate.
    """

    name: str
    value: float
    low: float
    high: float
    log_return: float
    horizon: int
    length: float
    uncovered: float
    warnings: tuple[str, ...]

    @property
    def trusted(self) -> bool:
        """Whether there is no reason to doubt it."""
        return not self.warnings

    def to_dict(self) -> dict[str, Any]:
        """Return the estimate as JSON can hold it."""
        fields = {{"value": "return"}.get(name, name): value for name, value in vars(self).items()}
        return fields | {"warnings": list(self.warnings), "trusted": self.trusted}

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]


def check_judgeable(policy: Policy, name: str) -> None:
    """Refuse a policy whose action is not decided by one row of a log."""
    spaces = policy.spaces
    actor = policy.actors[0]
    remembers = "its action depends on the steps before, which in the log were another policy's"
    for refused, reason in (
        (spaces.multi_agent, "it acts for several agents, and a log holds one"),
        (actor.settings, f"it is asked for a return and counts that down, so {remembers}"),
        (actor.remembers, f"it has memory, so {remembers}"),
        (spaces.groups[0].frame_stack > 1, f"it sees a stack of frames, so {remembers}"),
        (spaces.action_repeat > 1, f"it repeats its actions, so {remembers}"),
    ):
        if refused:
            raise UsageError(
                f"{name} cannot be judged from a log: {reason}. Evaluate it in an env, or train a policy that acts on "
                "one observation, such as IQL's."
            )


class Estimator:
    """Holds the fits to one log, which serve any number of policies.

    Args:
        policies: Some that it will judge, by name. They are checked before any work is done.
        episodes: The indices of the episodes to estimate from, if not all.
    """

    def __init__(
        self,
        data: TrajectoryDataModule,
        policies: Mapping[str, object],
        horizon: int | None = None,
        seed: int = 0,
        episodes: np.ndarray | None = None,
    ) -> None:
        if data.log.delayed_rewards:
            raise UsageError("The estimate needs each reward at its own step. Give it the log without delayed_rewards.")
        self.log = log = data.trajectories
        self._episodes = np.arange(log.episodes) if episodes is None else episodes
        self._clip_actions = data.log.options.clip_actions
        self._lengths = np.bincount(log.origins, log.lengths).astype(np.int64)  # With all the pieces of each.
        self.horizon = int(self._lengths.max()) if horizon is None else check_count("horizon", horizon)
        if self.horizon > LONGEST_HORIZON:
            raise UsageError(
                f"The horizon may be up to {LONGEST_HORIZON:,} steps, not {self.horizon:,}. Give a lower one."
            )
        spaces = self._common_spaces({name: x for name, x in policies.items() if isinstance(x, Policy)})
        if spaces is None:  # A function may give any number, also between the many whole ones of a log.
            guessed = data.evaluator.maker is None and data.discrete_actions is None
            spaces = with_names(infer_spaces(log, many_choices=False), log) if guessed else data.spaces
        seed = derive_seed(check_count("seed", seed, low=0), "estimate")
        rng = np.random.default_rng(seed)
        self.steps = Steps(log, spaces.groups[0], rng)
        if not all(np.isin(self._episodes, sampled).any() for sampled in (self.steps.episodes, self.steps.started)):
            raise UsageError(f"{log.source}: it has too few episodes to estimate from half of them. Log more.")
        self._coverage = Coverage(self.steps, rng)
        with isolated(seed), torch.inference_mode(False), torch.enable_grad():
            self._fits = [FittedQ(self.steps, self._resample(rng)) for _ in range(FITS)]
        assert log.rewards is not None
        totals = np.concatenate([[0.0], np.cumsum(log.rewards, dtype=np.float64)])
        started = np.intersect1d(self._episodes, log.origins)
        starts = log.starts[started]
        self._returns = totals[starts + np.minimum(self._lengths[started], self.horizon)] - totals[starts]

    def _common_spaces(self, policies: Mapping[str, Policy]) -> Spaces | None:
        first: Spaces | None = None
        for name, policy in policies.items():
            check_judgeable(policy, name)
            categories = policy.spaces.categories
            if categories and categories != self.log.categories:
                lists = {column: list(each) for column, each in categories.items()}
                raise UsageError(
                    f"{name} knows other words than the log was read with, or in another order. Estimate it alone, or "
                    f"give the log categories: {lists}."
                )
            if policy.spaces.groups[0].masked and self.log.masks is None:
                raise UsageError(
                    f"{name} chooses among the legal actions, and {self.log.source} does not say which those were. "
                    "Log the masks as action_mask, as collect does."
                )
            check_fits(self.log, policy.spaces, name, self._clip_actions)
            check_columns(self.log, policy.spaces)
            first = first or policy.spaces
            if first.groups[0].action.choices != policy.spaces.groups[0].action.choices:
                raise UsageError(f"{name} has other actions than {next(iter(policies))}. Estimate them one by one.")
        return first

    def _resample(self, rng: np.random.Generator) -> np.ndarray:
        """Return how often each episode counts in one fit: a bootstrap that has transitions and starts."""
        while True:
            weights = np.bincount(rng.choice(self._episodes, len(self._episodes)), minlength=self.log.episodes)
            if weights[self.steps.episodes].any() and weights[self.steps.started].any():
                return weights

    def __call__(self, policy: Policy | Callable[[Any], Any], name: str) -> Estimate:
        """Estimate one policy."""
        actions = self.steps.actions_of(policy)
        flags = self._coverage.uncovered(actions)
        first, length, strays = self._fits[0].evaluate(actions, self.horizon, np.ones(len(flags)), flags)
        returns = np.concatenate([[first], *(fit.evaluate(actions, self.horizon) for fit in self._fits[1:])])
        value = float(returns.mean())
        uncovered = float(strays / length)
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, FITS - 1) * returns.std(ddof=1))
        return Estimate(
            name,
            value,
            low=value - margin,
            high=value + margin,
            log_return=float(self._returns.mean()),
            horizon=self.horizon,
            length=float(length),
            uncovered=uncovered,
            warnings=self._doubts(uncovered, margin),
        )

    def _doubts(self, uncovered: float, margin: float) -> tuple[str, ...]:
        log = self.log
        longest = self._lengths.max()
        dimensions = sum(part.size for part in self.steps.group.observation)
        idle = np.count_nonzero((log.lengths == 1) & (log.returns == 0))
        doubts = []
        if uncovered > MOST_UNCOVERED:
            doubts.append(
                f"At {uncovered:.0%} of its steps the policy does what the log never tried in a like situation, so the "
                "estimate is a guess. Log some of its actions, or keep it closer to the log."
            )
        if margin > np.ptp(self._returns) / 2 + 1e-3 * np.abs(self._returns).max():
            doubts.append(
                "The interval is wider than the spread of the logged returns, so it tells little. More episodes would "
                "narrow it."
            )
        if len(self._returns) < FEWEST_EPISODES:
            doubts.append(
                f"The log has only {len(self._returns)} episodes, too few for an interval. If they are long "
                "recordings, cut them with episode_steps."
            )
        if longest > 1 and idle > log.episodes / 2:
            doubts.append(
                f"{idle} of {log.episodes} episodes have one step that pays nothing. If those rows are padding, leave "
                "them out."
            )
        if self.horizon > longest and not log.terminated.all():
            doubts.append(
                f"No logged episode is longer than {longest} steps, so the rest of the horizon is extrapolated."
            )
        if dimensions > MOST_DIMENSIONS:
            doubts.append(
                f"The observation has {dimensions} numbers. In so many dimensions even the nearest logged steps are "
                "far apart, which draws the estimate towards the log's own return."
            )
        return tuple(doubts)


def as_log(data: Any) -> TrajectoryDataModule:
    """Return the DataModule that is given, or one for a source."""
    module = data if isinstance(data, TrajectoryDataModule) else TrajectoryDataModule(data)
    module.prepare_data()
    return module


def estimate(
    policies: Judged | Sequence[Judged] | Mapping[str, Judged], data: Any, horizon: int | None = None, seed: int = 0
) -> Any:
    """Estimate from a log what a policy would return, by fitted Q evaluation. It warns if that cannot be trusted.

    Fitted Q evaluation starts from Q = 0, and fits Q(s, a) to r + Q(s', policy(s')) on the logged steps, once for each
    step of the horizon. The fit is a weighted mean over the 8 most similar steps, which cannot diverge. Two steps are
    similar if a small network, trained on the log, expects them to lead to the same place. A last step with no final
    observation counts with its reward. What follows it is taken from the similar steps, and is nothing if the log stops
    at nearly all of those. All this is done on 6 bootstrap samples of the episodes, whose spread gives the interval. Of
    a larger log, 100,000 random steps are used.

    A step is uncovered if the policy's action is unlike all those at the 48 nearest logged observations. There is a
    warning if over 20% of the steps are, if the interval is wider than the range of the logged returns, if there are
    fewer than 10 episodes, if the horizon goes past the log's episodes, or if an observation has more than 12 numbers.

    Args:
        policies: A checkpoint, a model, a `Policy`, or a function from a batch of observations to their actions.
            Several go in a list, or in a dict by name. A function sees words as one-hot codes and may give a word or
            its index. If it has an argument `action_mask`, it gets the log's masks.
        data: A `TrajectoryDataModule`, or any source of one. All of its episodes are used.
        horizon: The most steps of an episode; by default those of the log's longest.
        seed: Decides the fits and the samples.

    Returns:
        An `Estimate`, or for several policies a list of them with the best first.
    """
    given: Any = policies
    several = isinstance(given, list | tuple | Mapping)
    named = dict(given) if isinstance(given, Mapping) else _by_name(given if several else [given])
    if not named:
        raise UsageError("There is no policy to estimate. Give at least one.")
    opened = {name: _open(each, name) for name, each in named.items()}
    log = as_log(data)
    labelled = [x.spaces for x in opened.values() if isinstance(x, Policy) and _is_labelled(x.spaces)]
    # The log takes the columns and codes that the policies learned, unless another policy counts on those that it has.
    if len(labelled) == len(opened):
        log = copy.copy(log)
        log.adopt(labelled[0])
    estimator = Estimator(log, opened, horizon, seed)
    results = sorted((estimator(policy, name) for name, policy in opened.items()), key=lambda each: -each.value)
    for result in results:
        for doubt in result.warnings:
            warnings.warn(f"Do not trust the estimate for {result.name}. {doubt}", stacklevel=2)
    return results if several else results[0]


def _is_labelled(spaces: Spaces) -> bool:
    group = spaces.groups[0]
    return bool(group.observation[0].columns or group.action.columns or spaces.categories)


def _by_name(policies: Sequence[Judged]) -> dict[str, Judged]:
    named: dict[str, Judged] = {}
    for number, each in enumerate(policies):
        if isinstance(each, str | os.PathLike):
            name = os.fspath(each)
        else:
            name = getattr(each, "__name__", type(each).__name__)
        if name in named:
            name = f"{name} ({number})"
        named[name] = each
    return named


def _open(given: Judged, name: str) -> Policy | Callable[[Any], Any]:
    if isinstance(given, str | os.PathLike):
        return load_policy(given)
    if not callable(given):
        raise UsageError(f"{name} is no policy. Give a checkpoint, a model, a Policy or a function, and then the log.")
    return given.policy() if isinstance(given, Algorithm) else given
