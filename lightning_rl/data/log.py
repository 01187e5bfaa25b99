"""A log as a run uses it: read in one way, and split for training and validation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl.datasets import ReadOptions, Rules, Trajectories, read_trajectories
from lightning_rl.datasets.columns import as_list, listed
from lightning_rl.datasets.fitting import check_fits, check_same_categories
from lightning_rl.datasets.selection import best_episodes, groups_of, require_episodes, split_episodes, split_groups
from lightning_rl.datasets.summary import column_ranges, reading_notes, sentinel_notes
from lightning_rl.spaces import Spaces


@dataclass(frozen=True, eq=False)
class Log:
    """It is read when it is first needed, and never changes: another way of reading it is another `Log`.

    The attributes are the arguments of `TrajectoryDataModule`.
    """

    source: object
    validation_source: object
    options: ReadOptions
    delayed_rewards: bool
    top_fraction: float
    validation_fraction: float
    validation_groups: list[str | int]
    split_seed: int

    @cached_property
    def trajectories(self) -> Trajectories:
        """Every episode of the source."""
        return self._read(self.source, self.options)

    @cached_property
    def validation_trajectories(self) -> Trajectories:
        """Every episode of the validation source."""
        return self._read(self.validation_source, replace(self.options, categories=self.trajectories.categories))

    @cached_property
    def fingerprint(self) -> dict[str, int | str]:
        """What tells these episodes from others."""
        return self.trajectories.fingerprint()

    @cached_property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the training episodes and of the validation episodes."""
        data = self.trajectories
        if self.options.rules == Rules.FORMAT_1:
            return split_episodes(best_episodes(data, self.top_fraction), self.validation_fraction, self.split_seed)
        if self.validation_groups or len(set(data.groups or ())) > 1:
            training, held_out = split_groups(data, self.validation_fraction, self.split_seed, self.validation_groups)
            groups = sorted(groups_of(data, held_out))
            if groups:
                report(data, [f"These groups are held out for validation: {listed(groups)}."])
        else:
            training, held_out = split_episodes(np.arange(data.episodes), self.validation_fraction, self.split_seed)
        best = best_episodes(data, self.top_fraction, among=training)
        lost = sorted(groups_of(data, training) - groups_of(data, best))
        if lost:
            rank_zero_warn(
                f"{data.source}: top_fraction={self.top_fraction:g} leaves out every episode of {listed(lost)}. "
                "Their returns may be lower for reasons that no action can change."
            )
        return best, held_out

    def with_options(self, **changes: Any) -> "Log":
        """Return the log as it is read with other options, which is this one if they are the same."""
        options = replace(self.options, **changes)
        return self if options == self.options else replace(self, options=options)

    def for_model(self, spaces: Spaces, acts_in_env: bool) -> "Log":
        """Return the log with the columns and the categories that a model learned from, in its order."""
        log = self._with_columns_of(spaces)
        categories = spaces.categories
        if not categories:
            return log
        if acts_in_env and log.options.categories:  # They are in the env's order.
            check_same_categories(log.trajectories, categories, "the model, which would act wrongly in the eval_env")
        if log is self and self.trajectories.categories == categories:
            return self
        return log.with_options(categories=categories)

    def check_fits(self, data: Trajectories, spaces: Spaces, owner: str) -> None:
        """Refuse episodes that cannot be of those spaces, and report what only nearly fits."""
        report(data, check_fits(data, spaces.without_privileged(), owner, self.options.clip_actions))

    def _with_columns_of(self, spaces: Spaces) -> "Log":
        """A list of columns that the user gave stays. A guess or a pattern gives way."""
        group = spaces.groups[0]
        given = self.options.columns or {}
        changes = {}
        for role, known in (("observations", group.observation[0].columns), ("actions", group.action.columns)):
            read = self.trajectories.names_of(role)
            guessed = any("*" in name for name in as_list(given.get(role, "*")))
            if guessed and read != known and not set(known).isdisjoint(read):
                changes[role] = list(known)
        return self.with_options(columns={**given, **changes}) if changes else self

    def _read(self, source: object, options: ReadOptions) -> Trajectories:
        data = read_trajectories(source, options)
        report(data, [*reading_notes(data), *sentinel_notes(column_ranges(data))])
        if not self.delayed_rewards:
            return data
        require_episodes(data, "delayed_rewards")
        return data.delayed()


def report(data: Trajectories, notes: list[str]) -> None:
    """Tell the user what was assumed about a log."""
    for note in notes:
        rank_zero_info(f"{data.source}: {note}")
