"""Hindsight experience replay (Andrychowicz et al., 2017): steps are replayed as if a later result had been the aim."""

from collections.abc import Iterator, Mapping

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.envs.goals import ACHIEVED, DESIRED, Goals, GoalSteps
from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Sampler
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, flatten, send

# So many items of each batch have their stored reward compared with the env's function.
CHECKED_ITEMS = 8
# Stored steps are read in blocks of this many.
BLOCK = 4096
_REWARD = ("reward",)
_CONTINUES = ("continues",)


class Hindsight(Sampler):
    """Gives some of another sampler's items a goal that their episode achieved later, which is the "future" strategy.

    An item has one goal for all its steps: those of an n-step sum, a window and its burn-in. Its rewards and endings
    are worked out again. The stored steps stay as they are, and each has one priority for all its goals.

    Args:
        ratio: The relabelled items for each one that keeps its own goal.
    """

    def __init__(self, source: RowSampler, goals: Goals, ratio: float) -> None:
        self.source = source
        self.goals = goals
        self.share = ratio / (ratio + 1)
        self.window = source.window
        self.device = source.device

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        self.source.set_priorities(index, priorities)

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        starts = self.source.draw_starts(count, rng)
        batch = self.source.items_at(starts, beta)
        items = np.flatnonzero(rng.random(count) < self.share)
        if not len(items):
            return batch
        starts = starts[items]
        left = self.source.steps_left(starts)[:, None]
        steps = np.arange(max(self.window.length, 1) + self.window.n_steps - 1)
        taken = np.minimum(steps, left - 1)
        future = (rng.random(left.shape) * left).astype(np.int64)
        results = self.source.led_to(ACHIEVED, starts, np.concatenate([taken, future], 1))
        keys = [DESIRED, _REWARD, _CONTINUES, *_info_keys(self.source, self.goals)]
        stored = as_arrays(self.source.entries(keys, starts, taken) | {ACHIEVED: results})
        achieved, own_goal = (_newest(stored[key], self.goals) for key in (ACHIEVED, DESIRED))
        goal = achieved[:, -1:]
        achieved = achieved[:, :-1]
        infos = self.goals.infos.unpack(stored, taken.shape)
        checked = np.s_[:CHECKED_ITEMS, 0]
        self.goals.check_rewards(achieved[checked], own_goal[checked], infos[checked], stored[_REWARD][checked][:, 0])

        real = steps < left
        wanted = np.broadcast_to(goal, achieved.shape)
        rewards = np.zeros(real.shape, np.float32)
        ended = real & ~stored[_CONTINUES][..., 0]
        rewards[real] = self.goals.rewards(achieved[real], wanted[real], infos[real])
        if self.goals.can_terminate:  # An ending that the episode's own goal does not explain, such as a crash, stays.
            ended[ended] = ~self.goals.terminated(achieved[ended], own_goal[ended], infos[ended])
            ended[real] |= self.goals.terminated(achieved[real], wanted[real], infos[real])

        for key, values in self._outcomes(rewards, ended, real).items():
            self._put(batch, key, items, values if self.window.length else values[:, 0])
        for key in batch.keys() & {DESIRED, ("next", *DESIRED), ("window", *DESIRED)}:
            between = [1] * (batch[key].ndim - goal.ndim + 1)  # Time, and stacked frames.
            self._put(batch, key, items, goal.reshape((len(goal), *between, *goal.shape[2:])))
        return batch

    def _outcomes(self, rewards: np.ndarray, ended: np.ndarray, real: np.ndarray) -> Arrays:
        """Return the n-step sums and discounts, and a window's mask, each `[items, length, 1]`.

        A sum that a new ending cuts short keeps the next observation of the whole one, which its discount of 0 hides.
        """
        length = max(self.window.length, 1)
        gamma = self.window.gamma
        total, discount = np.zeros((2, len(real), length), np.float32)
        going = np.ones(total.shape, bool)
        for ahead in range(self.window.n_steps):
            steps = np.s_[:, ahead : ahead + length]
            going &= real[steps]
            total += going * gamma**ahead * rewards[steps]
            discount[going] = gamma ** (ahead + 1) * ~ended[steps][going]
            going &= ~ended[steps]
        outcomes: Arrays = {("next", "reward"): total, ("next", "discount"): discount}
        if self.window.length:
            outcomes["mask",] = (real & (ended.cumsum(1) == ended))[:, :length]
        return {key: values[..., None] for key, values in outcomes.items()}

    def _put(self, batch: Tensors, key: Key, items: np.ndarray, values: np.ndarray) -> None:
        if batch[key].is_cpu:  # Numpy's indexing has less overhead than torch's.
            batch[key].numpy()[items] = values
        else:
            batch[key][send(items, self.device)] = send(np.ascontiguousarray(values), self.device)


def _newest(values: np.ndarray, goals: Goals) -> np.ndarray:
    """Return `[items, steps, *goal]`, also from whole frame stacks."""
    return values[:, :, -1] if values.ndim > 2 + len(goals.achieved.shape) else values


def _info_keys(source: RowSampler, goals: Goals) -> list[Key]:
    return goals.infos.keys if isinstance(source, Replay) else []


def steps_of(rollout: TensorDict, goals: Goals) -> GoalSteps:
    """Return the real steps of a rollout."""
    flat = flatten(rollout)
    results = [ACHIEVED, DESIRED, _REWARD, ("terminated",), *goals.infos.keys]
    keys = [DESIRED, ("mask",), *(("next", *key) for key in results)]
    steps = as_arrays({key: flat[key] for key in keys if key in flat})
    real = steps["mask",][..., 0] if ("mask",) in steps else np.ones(rollout.shape, bool)
    outcome = {key: steps["next", *key] for key in results}
    return GoalSteps(
        achieved=_newest(outcome[ACHIEVED], goals)[real],
        desired=_newest(steps[DESIRED], goals)[real],
        next_desired=_newest(outcome[DESIRED], goals)[real],
        infos=goals.infos.unpack(outcome, real.shape)[real],
        rewards=outcome[_REWARD][real, 0],
        terminated=outcome["terminated",][real, 0],
    )


def stored_steps(source: RowSampler, goals: Goals) -> Iterator[GoalSteps]:
    """Yield all steps of a replay or a log."""
    for first in range(0, source.filled, BLOCK):
        rows = np.arange(first, min(first + BLOCK, source.filled))
        rows = rows[source.steps_left(rows) > 0]
        if not len(rows):
            continue
        here = np.zeros((len(rows), 1), np.int64)
        stored = as_arrays(source.entries([DESIRED, _REWARD, _CONTINUES, *_info_keys(source, goals)], rows, here))
        outcome = as_arrays({key: source.led_to(key, rows, here) for key in (ACHIEVED, DESIRED)})
        yield GoalSteps(
            achieved=_newest(outcome[ACHIEVED], goals)[:, 0],
            desired=_newest(stored[DESIRED], goals)[:, 0],
            next_desired=_newest(outcome[DESIRED], goals)[:, 0],
            infos=goals.infos.unpack(stored, here.shape)[:, 0],
            rewards=stored[_REWARD][:, 0, 0],
            terminated=~stored[_CONTINUES][:, 0, 0],
        )


def with_achieved_goals(observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return observations as if they had aimed at what they achieved. Running statistics must cover those goals too."""
    return {**observation, DESIRED[-1]: observation[ACHIEVED[-1]]}
