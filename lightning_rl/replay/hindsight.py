"""Hindsight experience replay (Andrychowicz et al., 2017): steps are replayed as if a later result had been the aim."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from lightning_rl.envs.goals import ACHIEVED, DESIRED, Goals
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Sampler
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, send

# So many items of each batch have their stored reward compared with the env's function.
CHECKED_ITEMS = 8
_REWARD, _CONTINUES = ("reward",), ("continues",)


class Hindsight(Sampler):
    """Gives some of another sampler's items a goal that their episode achieved later, which is the "future" strategy.

    An item has one goal for all its steps: those of an n-step sum, a window and its burn-in. Its rewards and endings
    are worked out again. The stored steps stay as they are, and each has one priority for all its goals.

    Args:
        ratio: The relabelled items for each one that keeps its own goal.
    """

    def __init__(self, source: RowSampler, goals: Goals, ratio: float) -> None:
        self.source, self.goals, self.share = source, goals, ratio / (ratio + 1)
        self.window, self.device = source.window, source.device

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        self.source.set_priorities(index, priorities)

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        starts = self.source.draw_starts(count, rng)
        batch = self.source.items_at(starts, beta)
        if not len(items := np.flatnonzero(rng.random(count) < self.share)):
            return batch
        starts = starts[items]
        left = self.source.steps_left(starts)[:, None]
        steps = np.arange(max(self.window.length, 1) + self.window.n_steps - 1)
        taken, future = np.minimum(steps, left - 1), (rng.random(left.shape) * left).astype(np.int64)
        results = self.source.led_to(ACHIEVED, starts, np.concatenate([taken, future], 1))
        stored = as_arrays(self.source.entries([DESIRED, _REWARD, _CONTINUES], starts, taken) | {ACHIEVED: results})
        achieved, own_goal = (self._newest(stored[key]) for key in (ACHIEVED, DESIRED))
        achieved, goal = achieved[:, :-1], achieved[:, -1:]
        checked = slice(CHECKED_ITEMS), 0
        self.goals.check_rewards(achieved[checked], own_goal[checked], stored[_REWARD][checked][:, 0])

        real, wanted = steps < left, np.broadcast_to(goal, achieved.shape)
        rewards, ended = np.zeros(real.shape, np.float32), real & ~stored[_CONTINUES][..., 0]
        rewards[real] = self.goals.rewards(achieved[real], wanted[real])
        if self.goals.can_terminate:  # An ending that the episode's own goal does not explain, such as a crash, stays.
            ended[ended] = ~self.goals.terminated(achieved[ended], own_goal[ended])
            ended[real] |= self.goals.terminated(achieved[real], wanted[real])

        for key, values in self._outcomes(rewards, ended, real).items():
            self._put(batch, key, items, values if self.window.length else values[:, 0])
        for key in batch.keys() & {DESIRED, ("next", *DESIRED), ("window", *DESIRED)}:
            between = [1] * (batch[key].ndim - goal.ndim + 1)  # Time, and stacked frames.
            self._put(batch, key, items, goal.reshape((len(goal), *between, *goal.shape[2:])))
        return batch

    def _newest(self, goals: np.ndarray) -> np.ndarray:
        """Return `[items, steps, *goal]`, also from a log that has whole frame stacks."""
        return goals[:, :, -1] if goals.ndim > 2 + len(self.goals.achieved.shape) else goals

    def _outcomes(self, rewards: np.ndarray, ended: np.ndarray, real: np.ndarray) -> Arrays:
        """Return the n-step sums and discounts, and a window's mask, each `[items, length, 1]`.

        A sum that a new ending cuts short keeps the next observation of the whole one, which its discount of 0 hides.
        """
        length, gamma = max(self.window.length, 1), self.window.gamma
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


def with_achieved_goals(observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return observations as if they had aimed at what they achieved. Running statistics must cover those goals too."""
    return {**observation, DESIRED[-1]: observation[ACHIEVED[-1]]}
