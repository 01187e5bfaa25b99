"""Gymnasium-Robotics' goal interface: what an env would pay for another goal, and whether it would end."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Space, Spaces

ACHIEVED, DESIRED = ("observation", "achieved_goal"), ("observation", "desired_goal")
METHODS = ("compute_reward", "compute_terminated")
LONGEST_STAY = 1000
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
    achieved, desired = parts[ACHIEVED], parts[DESIRED]
    one, other = ((x.shape, x.stored_dtype, x.choices, x.continuous or x.low) for x in (achieved, desired))
    if one != other:
        raise UsageError(
            f"hindsight_goals puts an achieved_goal, {achieved}, in the place of a desired_goal, {desired}. Give the "
            "two the same space."
        )
    return achieved, desired


class Goals:
    """Asks an env about many pairs of an achieved and a desired goal. No `info` is stored, so each gets an empty one.

    A method gets all pairs in one call if it gives the same answers that way, and otherwise one pair at a time.

    Args:
        methods: Those of `METHODS` that the env has.
        shape_rewards: What training does to the env's rewards.

    Attributes:
        can_terminate: Whether the env says which goals end an episode.
    """

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        methods: Mapping[str, GoalMethod],
        shape_rewards: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.name, self.shape_rewards = name, shape_rewards
        self.achieved, self.desired = goal_parts(spaces)
        self._methods, self._in_batches, self._warned = dict(methods), dict.fromkeys(METHODS, False), False
        for method in methods:
            try:
                self._try_out(method)
            except NotImplementedError:  # Gymnasium-Robotics' base class has them all.
                del self._methods[method]
            except (KeyError, AttributeError, TypeError) as error:
                raise UsageError(
                    f"hindsight_goals calls {method}(achieved_goal, desired_goal, info) with numpy arrays and an "
                    f"empty info, and that of {name} raised {error!r}. Put what it needs into the goals."
                ) from error
        if "compute_reward" not in self._methods:
            raise UsageError(
                f"hindsight_goals needs compute_reward(achieved_goal, desired_goal, info), which {name} lacks. Add "
                "it, or set hindsight_goals to 0."
            )
        self.can_terminate = "compute_terminated" in self._methods

    def _some_goals(self) -> np.ndarray:
        """Return two batches of goals, whose length is that of no other axis."""
        space = self.achieved
        count = next(n for n in itertools.count(7) if n not in space.shape)
        policy_units = np.random.default_rng(0).uniform(-1, 1, (2, count, space.size))
        if not space.continuous:
            policy_units = ((policy_units + 1) / 2 * space.choices).astype(np.int64)
        return space.to_env(policy_units)

    def _try_out(self, method: str) -> None:
        """Learn whether a method takes batches, from goals that are met and goals that are missed."""
        achieved, desired = self._some_goals()
        count, desired[::2] = len(achieved), achieved[::2]
        one_by_one = self._ask(method, achieved, desired)
        with suppress(Exception):  # Code for one pair may fail on many in any way.
            together = np.ravel(self._methods[method](achieved, desired, np.full(count, {})))
            self._in_batches[method] = len(together) == count and np.allclose(together, one_by_one, equal_nan=True)

    def _ask(self, method: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        function, count = self._methods[method], len(achieved)
        if not count:
            return np.zeros(0)
        achieved, desired = achieved.astype(self.achieved.dtype), desired.astype(self.desired.dtype)
        if self._in_batches[method] and count > 1:
            return np.ravel(function(achieved, desired, np.full(count, {})))
        answers = np.ravel([function(*pair, {}) for pair in zip(achieved, desired, strict=True)])
        if len(answers) != count or answers.dtype.kind not in "fiub":
            raise UsageError(f"{method} of {self.name} must return one number for one achieved and one desired goal.")
        return answers

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return the reward that training would see for each pair."""
        rewards = self._ask("compute_reward", achieved, desired).astype(np.float32)
        return rewards if self.shape_rewards is None else self.shape_rewards(rewards)

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return whether each pair ends an episode."""
        return self._ask("compute_terminated", achieved, desired).astype(bool)

    def return_at_goal(self, gamma: float) -> float:
        """Return the discounted return of an agent that arrives at its goal, and stays as long as it may."""
        goal = self._some_goals()[0, :1]
        steps = 1 if self.can_terminate and self.terminated(goal, goal)[0] else 1 / max(1 - gamma, 1 / LONGEST_STAY)
        return float(self.rewards(goal, goal)[0]) * steps

    def check_rewards(self, achieved: np.ndarray, desired: np.ndarray, paid: np.ndarray) -> None:
        """Warn, once, if steps were paid other rewards than their own goals explain."""
        if self._warned:
            return
        expected = self.rewards(achieved, desired)
        if len(wrong := np.flatnonzero(~(np.abs(expected - paid) <= 1e-4 + 1e-3 * np.abs(paid)))):
            self._warned = True
            warnings.warn(
                f"A step of {self.name} was paid {paid[wrong[0]]:g}, but compute_reward gives {expected[wrong[0]]:g} "
                "for its goals. Unless the env has been changed since, hindsight_goals trains on other rewards than "
                "the task's. Have step() return what compute_reward does.",
                stacklevel=1,
            )
