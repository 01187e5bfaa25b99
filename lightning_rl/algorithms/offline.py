"""The base class of algorithms that learn from logged episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensordict import TensorDict

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import Run
from lightning_rl.data.playing import normalized_score, summarize
from lightning_rl.datasets import Trajectories
from lightning_rl.envs.episodes import Episode
from lightning_rl.errors import check_count
from lightning_rl.memory import require_memory
from lightning_rl.replay.log import TrainingSplit, WindowSampler
from lightning_rl.replay.sampler import Draw, Sampler, draws_in_blocks
from lightning_rl.state import State


class OfflineAlgorithm(Algorithm):
    """Learns from windows of `[batch_size, context_length]` steps, padded on the left where "mask" is false.

    A batch has "observation", "action" in policy units, "timestep", "mask", and the raw "return_to_go" if
    `uses_returns`.

    Each window ends at a step that is drawn uniformly from the training episodes, so a longer episode is sampled more
    often. Each device draws its own batches. Metrics are logged against updates.

    | Metric | Meaning |
    |---|---|
    | `loss/validation` | The loss on up to 16 batches of windows, spread evenly over the held-out episodes |
    | `train/accuracy` | With discrete actions, the share of steps at which the likeliest action is the logged one |
    | `eval/normalized_score` | 100 (return - low) / (high - low), if the `reference_returns` are known |
    | `eval/target_<R>/...` | Each `eval/` figure for the target return R. The plain ones are the first target's |
    | `grad_norm/all_p50`, `_p90`, `_p99`, `lr/all` | Those of the one parameter group |
    | `time/updates_per_second` | The speed |

    Args:
        batch_size: Windows per update and device.

    Attributes:
        sampler: What the batches are drawn from, once `learn_from_log` has opened it.
    """

    data_module = "TrajectoryDataModule"
    compile_safe = True
    uses_returns = False
    context_length: int
    sampler: Sampler

    def __init__(self, batch_size: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch_size = check_count("batch_size", batch_size)

    def __getstate__(self) -> State:
        """Leave the log out of a copy of the model."""
        return {name: value for name, value in super().__getstate__().items() if name != "sampler"}

    def begin(self, run: Run) -> None:
        super().begin(run)
        group = self.spaces.groups[0]
        step_bytes = 4 * (group.action.size + sum(part.size for part in group.observation)) + 32
        sizes = f"batch_size={self.batch_size:,} with context_length={self.context_length:,}"
        require_memory(self.batch_size * self.context_length * step_bytes, sizes, "Lower one of them.")

    def learn_from_log(self, split: TrainingSplit) -> None:
        """Take statistics from these episodes, and draw the run's batches from them."""
        self.adapt(split)
        self.sampler = self._open_windows(split)

    @property
    def steps_per_batch(self) -> int:
        return self.batch_size * self.context_length

    def draws(self, experience: TensorDict) -> Iterator[Draw | TensorDict]:
        updates = int(experience["updates"])
        if self.device.type == "cpu" and type(self.sampler) is WindowSampler:
            return draws_in_blocks(self.sampler, (self.batch_size, self.context_length), updates, self.run.rng)
        return (self.sampler.sample(self.batch_size, self.run.rng, self.device) for _ in range(updates))

    def held_out_batches(self, split: TrainingSplit, count: int | None) -> Iterator[TensorDict]:
        """Yield at most `count` batches of other logged episodes, the same at each call. None gives every window."""
        return self._open_windows(split).spread_evenly(self.batch_size, count, self.device)

    def _open_windows(self, split: TrainingSplit) -> WindowSampler:
        data = self.relabel(split)
        return WindowSampler(data, split.episodes, self.spaces.groups[0], self.context_length, self.uses_returns)

    def adapt(self, split: TrainingSplit) -> None:
        """Take statistics from the training episodes. Those that came with saved weights must be left as they are."""

    def relabel(self, split: TrainingSplit) -> Trajectories:
        """Return the log that the windows of these episodes are taken from, which may have other rewards."""
        return split.data

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        return self.episode_metrics(data.evaluate(self)[0], data)

    def episode_metrics(self, episodes: Sequence[Episode], data: ExperienceDataModule) -> dict[str, float]:
        """Summarise episodes, with the normalised score if the data has reference returns."""
        return normalized_score(summarize(episodes, self.spaces), data.reference_returns)
