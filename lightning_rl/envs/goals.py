"""Gymnasium-Robotics' goal interface: what an env would pay for another goal, and whether it would end there."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import SUCCESS
from lightning_rl.envs.stages import DONE
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Space, Spaces
from lightning_rl.tensors import Arrays, Key

KEY_PREFIX = "info["
ACHIEVED = ("observation", "achieved_goal")
DESIRED = ("observation", "desired_goal")
METHODS = ("compute_reward", "compute_terminated")
LONGEST_STAY = 1000
# The share by which rounding may change a reward, or the distance to a goal.
ROUNDING = 1e-3
GoalMethod = Callable[[np.ndarray, np.ndarray, object], ArrayLike]


def goal_parts(spaces: Spaces) -> tuple[Space, Space]:
    """Return the achieved and the desired goal's spaces, or refuse a task whose goals cannot be relabelled."""
    if spaces.multi_agent:
        raise UsageError("hindsight_goals works with a single agent only. Set it to 0.")
    if spaces.action_repeat > 1:
        raise UsageError(
            "hindsight_goals cannot work out the rewards of the steps that action_repeat skips. Set action_repeat to 1."
        )
    parts = {part.key("observation"): part for part in spaces.groups[0].observation}
    if not parts.keys() >= {ACHIEVED, DESIRED}:
        raise UsageError(
            "hindsight_goals needs a Dict observation with the arrays 'achieved_goal' and 'desired_goal', but the "
            f"task has {spaces}. Add them, or set hindsight_goals to 0."
        )
    achieved = parts[ACHIEVED]
    desired = parts[DESIRED]
    one, other = ((x.shape, x.stored_dtype, x.choices, x.continuous or x.low) for x in (achieved, desired))
    if one != other:
        raise UsageError(
            f"hindsight_goals puts an achieved_goal, {achieved}, in the place of a desired_goal, {desired}. Give the "
            "two the same space."
        )
    return achieved, desired


def some_goals(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Return achieved and desired goals, of which every other one is met. Their number is the length of no axis."""
    count = next(n for n in itertools.count(7) if n not in space.shape)
    policy_units = np.random.default_rng(0).uniform(-1, 1, (2, count, space.size))
    if not space.continuous:
        policy_units = ((policy_units + 1) / 2 * space.choices).astype(np.int64)
    achieved, desired = space.to_env(policy_units)
    desired[::2] = achieved[::2]
    return achieved, desired


def show_info(methods: Mapping[str, GoalMethod], space: Space, info: "WatchedInfo") -> None:
    """Call the methods with an `info`, only so that it sees what they read. `Goals` reports their failures."""
    for method in methods.values():
        for achieved, desired in zip(*some_goals(space), strict=True):
            try:
                method(achieved, desired, info)
            except UsageError:
                raise
            except Exception:  # Code that lacks an entry may fail in any way.
                continue


@dataclass(frozen=True)
class GoalSteps:
    """Some steps as they were taken, one in each row.

    Attributes:
        achieved: What each led to.
        desired: Its goal.
        next_desired: The goal that was shown after it. Some envs show a new goal one step late.
    """

    achieved: np.ndarray
    desired: np.ndarray
    next_desired: np.ndarray
    infos: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


@dataclass
class Endings:
    """Whether success ends an episode, as the misses of the steps so far show it.

    A step's miss is how far its reward is from what it would get had it aimed at what it achieved. A success is an
    ending with a smaller miss than any step that went on. Other endings, such as crashes, say nothing of the goal.
    """

    least_going_on: float = math.inf
    least_ending: float = math.inf
    largest_success: float = 0.0

    @property
    def on_success(self) -> bool:
        """Whether a success has been seen."""
        return self.least_ending < (1 - ROUNDING) * self.least_going_on

    @property
    def limit(self) -> float:
        """The miss below which a step ends its episode, midway between those that did and those that did not."""
        return (max(self.largest_success, self.least_ending) + self.least_going_on) / 2

    def note(self, misses: np.ndarray, terminated: np.ndarray) -> None:
        """Take in some steps."""
        self.least_going_on = float(misses[~terminated].min(initial=self.least_going_on))
        self.least_ending = float(misses[terminated].min(initial=self.least_ending))
        endings = np.append(misses[terminated], self.largest_success)
        self.largest_success = float(endings[endings < (1 - ROUNDING) * self.least_going_on].max(initial=0))


class Goals:
    """Asks an env about many pairs of an achieved and a desired goal, each with the `info` of its step.

    A method gets all pairs in one call if it gives the same answers that way, and otherwise one pair at a time.

    Args:
        methods: Those of `METHODS` that the env has.
        shape_rewards: What training does to the env's rewards.

    Attributes:
        endings: What the stored steps show, for an env without `compute_terminated`.
    """

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        methods: Mapping[str, GoalMethod],
        infos: "GoalInfos",
        shape_rewards: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.name = name
        self.infos = infos
        self.shape_rewards = shape_rewards
        self.achieved, self.desired = goal_parts(spaces)
        self.endings = Endings()
        self._methods = dict(methods)
        self._in_batches = dict.fromkeys(METHODS, False)
        self._warned = False
        for method in methods:
            try:
                self._try_out(method)
            except NotImplementedError:  # Gymnasium-Robotics' base class has them all.
                del self._methods[method]
        if "compute_reward" not in self._methods:
            raise UsageError(
                f"hindsight_goals needs compute_reward(achieved_goal, desired_goal, info), which {name} lacks. Add "
                "it, or set hindsight_goals to 0."
            )
        if infos.read:
            self._check_goals_matter()

    def _example_infos(self, count: int, number: int = 0) -> np.ndarray:
        return np.full(count, self.infos.watched(self.infos.examples[number]), object)

    def _try_out(self, method: str) -> None:
        """Learn whether a method takes batches. One that reads `info` gets none, as envs differ in their form."""
        achieved, desired = some_goals(self.achieved)
        infos = self._example_infos(len(achieved))
        one_by_one = self._ask(method, achieved, desired, infos)
        if self.infos.read:
            return
        with suppress(Exception):  # Code for one pair may fail on many in any way.
            together = np.ravel(self._methods[method](achieved, desired, infos))
            same_length = len(together) == len(achieved)
            self._in_batches[method] = same_length and np.allclose(together, one_by_one, equal_nan=True)

    def _check_goals_matter(self) -> None:
        """Refuse a reward that learns from `info` how the step did at its own goal."""
        achieved, desired = some_goals(self.achieved)
        examples = (self._example_infos(len(achieved), number) for number in range(len(self.infos.examples)))
        if SUCCESS in self.infos.read or not any(self._misses(achieved, desired, x).any() for x in examples):
            raise UsageError(
                f"The goal reward of {self.name} takes its result from info ({', '.join(self.infos.read)}), which "
                "holds for the step's own goal only. Work it out from achieved_goal and desired_goal."
            )

    def _ask(self, method: str, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        function = self._methods[method]
        count = len(achieved)
        if not count:
            return np.zeros(0)
        infos = self._example_infos(count) if infos is None else infos
        achieved = achieved.astype(self.achieved.dtype)
        desired = desired.astype(self.desired.dtype)
        if self._in_batches[method] and count > 1:
            return np.ravel(function(achieved, desired, infos))
        try:
            answers = np.ravel([function(*step) for step in zip(achieved, desired, infos, strict=True)])
        except (KeyError, AttributeError, TypeError) as error:
            raise UsageError(
                f"hindsight_goals calls {method}(achieved_goal, desired_goal, info) with numpy arrays and the info "
                f"that step() returned, and that of {self.name} raised {error!r}. Return in info all that it reads."
            ) from error
        if len(answers) != count or answers.dtype.kind not in "fiub":
            raise UsageError(f"{method} of {self.name} must return one number for one achieved and one desired goal.")
        return answers

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None = None) -> np.ndarray:
        """Return the reward that training would see for each pair."""
        rewards = self._ask("compute_reward", achieved, desired, infos).astype(np.float32)
        return rewards if self.shape_rewards is None else self.shape_rewards(rewards)

    def _misses(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        paid, if_met = (self._ask("compute_reward", achieved, goal, infos) for goal in (desired, achieved))
        return np.abs(paid.astype(np.float64) - if_met)

    @property
    def can_terminate(self) -> bool:
        """Whether it is known which goals end an episode."""
        return "compute_terminated" in self._methods or self.endings.on_success

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None = None) -> np.ndarray:
        """Return whether each pair ends an episode, given `can_terminate`."""
        if "compute_terminated" in self._methods:
            return self._ask("compute_terminated", achieved, desired, infos).astype(bool)
        return self._misses(achieved, desired, infos) < self.endings.limit

    @property
    def learns_endings(self) -> bool:
        """Whether further steps can tell anything about which goals end an episode."""
        return "compute_terminated" not in self._methods and self.endings.least_going_on > 0

    def note_endings(self, steps: GoalSteps) -> None:
        """Learn from some steps whether success ends an episode."""
        if self.learns_endings:
            self.endings.note(self._misses(steps.achieved, steps.desired, steps.infos), steps.terminated)

    def outcome_at_goal(self) -> tuple[float, bool]:
        """Return the reward of a step that arrives at its goal, and whether the episode then terminates."""
        goal = some_goals(self.achieved)[0][:1]
        return float(self.rewards(goal, goal)[0]), bool(self.can_terminate and self.terminated(goal, goal)[0])

    def _mismatch(self, steps: GoalSteps) -> str:
        """Describe the first step that was paid another reward than its goals explain, or return ""."""
        expected = self.rewards(steps.achieved, steps.desired, steps.infos)
        slack = 1e-4 + ROUNDING * np.abs(steps.rewards)
        for row in np.flatnonzero(~(np.abs(expected - steps.rewards) <= slack)):
            # Goals are stored as float32, so a step at the very edge of its goal may fall on either side.
            shifts = (-ROUNDING, ROUNDING) if self.achieved.dtype.startswith("float") else ()
            achieved = steps.achieved[row]
            desired = steps.desired[row]
            goals = [steps.next_desired[row], *(desired + shift * (desired - achieved) for shift in shifts)]
            rows = [row] * len(goals)
            nearby = self.rewards(steps.achieved[rows], np.stack(goals), steps.infos[rows])
            if not (np.abs(nearby - steps.rewards[row]) <= slack[row]).any():
                return f"was paid {steps.rewards[row]:g}, but compute_reward gives {expected[row]:g} for its goals"
        return ""

    def require_rewards(self, steps: GoalSteps, source: str) -> None:
        """Refuse steps from `source` whose rewards `compute_reward` does not explain."""
        if mismatch := self._mismatch(steps):
            raise UsageError(
                f"A step of {source} {mismatch}, so hindsight_goals would train on other rewards than the task's. "
                "Make the two agree. A term that no goal decides, such as a cost of acting, can go into the step's "
                "info for compute_reward to read."
            )

    def check_rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray, paid: np.ndarray) -> None:
        """Warn, once, of stored steps whose rewards `compute_reward` does not explain any more."""
        steps = GoalSteps(achieved, desired, desired, infos, paid, np.zeros(len(paid), bool))
        if not self._warned and (mismatch := self._mismatch(steps)):
            self._warned = True
            warnings.warn(
                f"A step of {self.name} {mismatch}. Unless the env has been changed since, hindsight_goals trains on "
                "other rewards than the task's. Have step() return what compute_reward does.",
                stacklevel=1,
            )


class WatchedInfo(dict[str, Any]):
    """An `info` that reports each look for an entry that it lacks. `on_missing` may add the entry, or raise."""

    def __init__(self, entries: Mapping[str, Any], on_missing: Callable[["WatchedInfo", str], None]) -> None:
        super().__init__(entries)
        self.on_missing = on_missing

    def __contains__(self, key: Any) -> bool:
        if not super().__contains__(key):
            self.on_missing(self, key)
        return super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        if key in self:
            return self[key]
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __bool__(self) -> bool:
        return True  # Or `info and info["cost"]` would never look.

    def __reduce__(self) -> tuple[Any, ...]:
        """Go to an env in another process as a plain dict."""
        return dict, (list(self.items()),)


@dataclass(frozen=True)
class InfoEntry:
    """A number or an array in `info`. It is stored as float32, and as NaN at a step that lacks it."""

    path: tuple[str, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "float64"

    @property
    def name(self) -> str:
        """Its name as `info_keys` has it."""
        return ".".join(self.path)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def key(self) -> Key:
        """Its key in a replay, and under a rollout's "next"."""
        return (f"{KEY_PREFIX}{self.name}]",)

    def restore(self, stored: np.ndarray) -> Any:
        """Return one step's value with its shape, and its type if that holds it. A cost of 0 may later be 0.5."""
        typed = stored.astype(self.dtype)
        return (typed if (typed == stored).all() else stored).reshape(self.shape)[()]


@dataclass(frozen=True)
class GoalInfos:
    """What is stored of each step's `info`.

    Attributes:
        read: The names that the env's goal methods were seen to look for.
        examples: What they found there at some steps.
    """

    entries: tuple[InfoEntry, ...] = ()
    read: tuple[str, ...] = ()
    examples: tuple[dict[str, Any], ...] = field(default=({},), compare=False)

    @property
    def keys(self) -> list[Key]:
        """The entries' keys."""
        return [entry.key for entry in self.entries]

    @property
    def shapes(self) -> dict[Key, tuple[int, ...]]:
        """The shape of each entry in a step's outcome."""
        return {entry.key: (entry.size,) for entry in self.entries}

    def note(self, envs: Envs) -> Arrays:
        """Return the entries for the step that some envs have just taken."""
        if envs.backend.hides_final_observation() and envs.outcome[DONE].any():
            raise UsageError(
                f"hindsight_goals needs what an episode's last step achieved, but {envs.name} resets itself and gives "
                "no final observation. Have it give one, or set hindsight_goals to 0."
            )
        stored = {}
        for entry in self.entries:
            rows = np.full((envs.num_envs, entry.size), np.nan, np.float32)
            for index in range(envs.num_envs):
                if (value := as_numpy(envs.backend.info(index, entry.name))) is None:
                    continue
                if np.size(value) != rows.shape[1] or np.asarray(value).dtype.kind not in "fiub":
                    raise UsageError(
                        f"hindsight_goals stores info[{entry.name!r}] of {envs.name} as {rows.shape[1]} number(s), but "
                        f"a step gave {value!r}. Give it numbers of one shape at every step."
                    )
                rows[index] = np.ravel(value)
            stored[entry.key] = rows
        return stored

    def unpack(self, stored: Arrays, shape: tuple[int, ...]) -> np.ndarray:
        """Return an `info` for each of some steps, from entries of `[*shape, size]`. Those of a log have none."""
        infos = np.full(shape, self.watched({}), object)
        entries = [entry for entry in self.entries if entry.key in stored]
        for place in np.ndindex(shape) if entries else ():
            info = infos[place] = self.watched({})
            for entry in entries:
                if not np.isnan(values := stored[entry.key][place]).all():
                    holder = functools.reduce(lambda outer, name: outer.setdefault(name, {}), entry.path[:-1], info)
                    holder[entry.path[-1]] = entry.restore(values)
        return infos

    def watched(self, info: Mapping[str, Any]) -> WatchedInfo:
        """Return an `info` in which a look for an entry that is never stored is an error."""
        return WatchedInfo(info, self._require_stored)

    def _require_stored(self, info: WatchedInfo, name: str) -> None:
        if name not in self.read and not any(entry.path[0] == name for entry in self.entries):
            raise UsageError(
                f"The env's goal reward reads info[{name!r}], which hindsight_goals has not stored. Add it to the "
                "DataModule's info_keys."
            )


class InfoTrial:
    """Learns which entries some methods read, by showing them the `info` of an env's steps.

    Attributes:
        read: The names that they have looked for.
    """

    def __init__(self, ask: Callable[[WatchedInfo], None]) -> None:
        self.ask = ask
        self.shapes: dict[Key, tuple[int, ...]] = {}
        self.read: set[str] = set()
        self._entries: dict[str, InfoEntry] = {}
        self._examples: list[dict[str, Any]] = []
        ask(WatchedInfo({}, lambda _, name: self.read.add(name)))

    def note(self, envs: Envs) -> Arrays:
        """Show the methods the first env's last step."""
        info = WatchedInfo({}, functools.partial(self._look_up, envs))
        self.ask(info)
        self._examples.append(dict(info.items()))
        return {}

    def _look_up(self, envs: Envs, info: WatchedInfo, name: str) -> None:
        self.read.add(name)
        if (value := self._numbers(envs, (name,))) is not None:
            info[name] = value

    def _numbers(self, envs: Envs, path: tuple[str, ...]) -> Any:
        """Return a copy of an entry that holds numbers, or a dict of those beneath it, and note their shapes."""
        value = as_numpy(envs.backend.info(0, ".".join(path)))
        if isinstance(value, Mapping):
            inner = {name: self._numbers(envs, (*path, name)) for name in map(str, value) if name[:1] != "_"}
            return {name: numbers for name, numbers in inner.items() if numbers is not None}
        values = np.array(value)
        if values.dtype.kind in "fiub":
            entry = InfoEntry(path, values.shape, values.dtype.name)
            self._entries[entry.name] = entry
            return values[()]
        if value is not None and len(path) == 1:
            raise UsageError(
                f"The goal reward of {envs.name} reads info[{path[0]!r}], which is {value!r}, but hindsight_goals "
                "stores only numbers. Make it a number or an array."
            )
        return None

    def result(self, named: list[str]) -> GoalInfos:
        """Return what is to be stored: what was read, and the entries that are `named`. An unseen one is a number."""
        entries = dict(self._entries)
        seen = {entry.path[0] for entry in entries.values()}
        for name in self.read - seen:
            entries[name] = InfoEntry((name,))
        for name in named:
            entries.setdefault(name, InfoEntry(tuple(name.split("."))))
        ordered = tuple(entries[name] for name in sorted(entries))
        return GoalInfos(ordered, tuple(sorted(self.read)), tuple(self._examples) or ({},))
