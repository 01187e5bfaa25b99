"""Experience from a log."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from tensordict import TensorDict

from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import Learner, Limits, Run
from lightning_rl.data.streams import LogStream, Stream
from lightning_rl.datasets import ReadOptions, Trajectories, read_trajectories
from lightning_rl.datasets.columns import as_list, listed
from lightning_rl.datasets.fitting import (
    bounded,
    check_columns,
    check_fits,
    check_same_words,
    infer_spaces,
    whole_number_notes,
    with_names,
    words_of,
)
from lightning_rl.datasets.masks import check_masks
from lightning_rl.datasets.options import MAX_GIGABYTES
from lightning_rl.datasets.reading import listed_paths, named_paths
from lightning_rl.datasets.selection import best_episodes, groups_of, require_episodes, split_episodes, split_groups
from lightning_rl.datasets.sources import fetch
from lightning_rl.datasets.summary import column_ranges, reading_notes, sentinel_notes
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.spaces import Spaces

# The command line tries these in order, and would take a list of files for one text.
Source = list[str] | str | os.PathLike | Mapping[str, Any] | Sequence[Any]

DEFAULT_UPDATES_PER_EPOCH = 1000
MOST_VALIDATION_BATCHES = 16
# The returns of a random and of an expert policy, from D4RL's infos.py.
D4RL_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
}


def _rereadable(source: object) -> object:
    """A stored run or a policy may need a source to be read again in its own way, which an iterator does not allow."""
    source = listed_paths(source)
    return list(source) if isinstance(source, Iterator) else source


class TrajectoryDataModule(ExperienceDataModule):
    """Streams windows of logged episodes. An env is optional, and serves evaluation only.

    Args:
        source: A file, a folder, a glob, a Minari id, a DataFrame, or a list of those. It may also be a dict of flat
            arrays, or a list of episodes or of transitions.
        eval_env: A Gymnasium id, an import path, a class or a factory. It also gives the spaces.
        top_fraction: Train on the episodes of highest return that make up this share of the steps that are not held
            out. 0.1 gives 10% BC.
        validation_fraction: The share of all episodes that is held out, or of all groups if `columns` names a
            "group". It is by default 0.1, or none with an env.
        delayed_rewards: Whether to move all of each episode's reward to its last step.
        seed: Decides the weights, batches and evaluation. By default it is drawn from torch's global generator.
        split_seed: Decides which episodes are held out, so that runs with different seeds are compared on the same.
        updates_per_epoch: Updates between evaluations and checkpoints. By default a twentieth of the run.
        eval_episodes: Episodes per evaluation, for each target return.
        eval_env_kwargs: Keyword arguments for the env.
        eval_max_episode_steps: Replaces the env's step limit.
        wrappers: Applied to the env in order, as in `RolloutDataModule`.
        info_keys: Entries of `info` to log, as for `RolloutDataModule`.
        reference_returns: The returns that count as a normalised score of 0 and 100. By default D4RL's for Hopper,
            Walker2d and HalfCheetah, or those in a Minari dataset.
        discrete_actions: Whether the actions are choices, where there is no env to say and the guess is wrong.
        columns: For each role that cannot be guessed ("observations", "actions", "rewards", "episode", "step",
            "terminals", "timeouts", "dones", "episode_starts", "next_observations", "action_mask",
            "next_action_mask", "group"), its columns or keys. `*` matches any text.
        decimal: A CSV file's decimal mark, where its numbers do not show it.
        episode_steps: The time limit of a log that does not flag it. Longer episodes are cut there.
        max_gigabytes: A source that declares larger arrays is refused before they are allocated.
        missing: What to do about a missing value: "drop" its row, repeat the "previous" value, or put in a number.
            A mapping gives a rule for each of "observations", "actions" and "rewards". With no rule it is refused.
        missing_values: Numbers or texts that stand for a missing value, such as -9999.
        max_gap: A longer wait between two rows ends an episode: seconds, step numbers, or a text such as "20min".
        time_format: How timestamps are written, such as "%d/%m/%Y %H:%M", where they do not show it.
        categories: For a column of categories, its words in the order of their codes, or an empty list for those that
            the log has.
        encoding: A text file's encoding, where it is not recognised.
        cache_dir: Where the source is converted to memory-mapped arrays. By default that is done only above 1 GB.
        validation_groups: The groups that are held out, in place of a share of them.
        validation_source: A second source, read in the same way, that is validated on in place of held-out episodes.
        best_metric: With an `eval_env`, the evaluation's metric that picks best.ckpt. By default the return.
        best_mode: Whether its "max" or its "min" is best.
        drop_observations: The parts of the `eval_env`'s observation to leave out.
        episodes_end: True says that the task is over at the end of every episode, whatever the flags say. False lets
            values be learned without the last steps of episodes that are cut off, even if their rewards stand out.
        clip_actions: Whether actions that lie mostly outside the env's bounds are clipped, and not refused.
        scoring_half: Validate, and estimate the return, on one half of the episodes that would serve. A search chooses
            its winner on the "first" and reports it on the "second".
    """

    has_log = True
    noted_arguments = (
        *("top_fraction", "validation_fraction", "validation_groups", "split_seed", "delayed_rewards"),
        *("episodes_end", "scoring_half"),
    )

    def __init__(
        self,
        source: Source,
        eval_env: str | Callable[..., Any] | None = None,
        top_fraction: float = 1.0,
        validation_fraction: float | None = None,
        delayed_rewards: bool = False,
        seed: int | None = None,
        split_seed: int = 0,
        updates_per_epoch: int | None = None,
        eval_episodes: int = 10,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_max_episode_steps: int | None = None,
        wrappers: Sequence[str | dict[str, Any] | Callable[..., Any]] = (),
        info_keys: Sequence[str] = (),
        reference_returns: Sequence[float] | None = None,
        discrete_actions: bool | None = None,
        columns: dict[str, str | list[str]] | None = None,
        decimal: str | None = None,
        episode_steps: int | None = None,
        max_gigabytes: float = MAX_GIGABYTES,
        missing: float | str | dict[str, float | str] | None = None,
        missing_values: Sequence[float | str] = (),
        max_gap: float | str | None = None,
        time_format: str | None = None,
        categories: dict[str, list[str | int]] | None = None,
        encoding: str | None = None,
        cache_dir: str | os.PathLike | None = None,
        validation_groups: Sequence[str | int] = (),
        validation_source: Source | None = None,
        best_metric: str | None = None,
        best_mode: Literal["max", "min"] = "max",
        drop_observations: Sequence[str] = (),
        episodes_end: bool | None = None,
        clip_actions: bool = False,
        scoring_half: Literal["first", "second"] | None = None,
    ) -> None:
        limit = optional(check_count, "eval_max_episode_steps", eval_max_episode_steps)
        maker = (
            None
            if eval_env is None
            else EnvMaker(eval_env, eval_env_kwargs or {}, wrappers, limit, drop_observations=drop_observations)
        )
        super().__init__(seed, maker, eval_episodes, info_keys, best_metric, best_mode)
        self.source, self.validation_source = map(_rereadable, (source, validation_source))
        for name, given in (("source", self.source), ("validation_source", self.validation_source)):
            # Checkpoints describe the data, and must not hold it.
            self.arguments[name] = given if given is None or named_paths(given) else type(given)
        self.options = ReadOptions(
            columns,
            decimal,
            episode_steps,
            max_gigabytes,
            missing=missing,
            missing_values=missing_values,
            max_gap=max_gap,
            time_format=time_format,
            encoding=encoding,
            cache_dir=cache_dir,
            categories=categories,
            episodes_end=episodes_end,
            clip_actions=clip_actions,
        )
        self.validation_groups = [validation_groups] if isinstance(validation_groups, str | int) else validation_groups
        if sum(map(bool, (validation_fraction, self.validation_groups, validation_source is not None))) > 1:
            raise UsageError("Give only one of validation_fraction, validation_groups and validation_source.")
        self.top_fraction = check_positive("top_fraction", top_fraction, 1)
        if validation_fraction is None:
            validation_fraction = 0.0 if maker or validation_source is not None else 0.1
        self.validation_fraction = check_number("validation_fraction", validation_fraction, 0, 0.99)
        self.delayed_rewards, self.discrete_actions = delayed_rewards, discrete_actions
        self.split_seed = check_count("split_seed", split_seed, low=0)
        self.updates_per_epoch = optional(check_count, "updates_per_epoch", updates_per_epoch)
        if reference_returns is None and maker is not None:
            reference_returns = D4RL_RETURNS.get(re.sub(r"-v\d+$", "", maker.name))
        if reference_returns is not None and not (len(reference_returns) == 2 and np.diff(reference_returns) > 0):
            raise UsageError(f"reference_returns must be a low and a higher return, not {reference_returns!r}.")
        self._reference_returns = reference_returns
        self.scoring_half = check_choice("scoring_half", scoring_half, (None, "first", "second"))
        self._trained_on = False
        self._many_choices = True
        self._objection: UsageError | None = None

    @functools.cached_property
    def trajectories(self) -> Trajectories:
        """Every episode of the source, read when it is first needed."""
        return self._read(self.source, self.options)

    @functools.cached_property
    def validation(self) -> tuple[Trajectories, np.ndarray]:
        """The log that holds the validation episodes, and their indices in it."""
        if self.validation_source is None:
            return self.trajectories, self.scored(self.split[1])
        options = dataclasses.replace(self.options, categories=self.trajectories.categories)
        data = self._read(self.validation_source, options)
        self._check_fits(data, self.spaces, "the training data")
        check_columns(data, self.spaces)
        return data, self.scored(np.arange(data.episodes))

    def scored(self, episodes: np.ndarray) -> np.ndarray:
        """Return those of `episodes` that are in the `scoring_half`, or all."""
        if self.scoring_half is None or not len(episodes):
            return episodes
        first, second = split_episodes(episodes, 0.5, self.split_seed)
        return first if self.scoring_half == "first" else second

    def _check_fits(self, data: Trajectories, spaces: Spaces, owner: str) -> None:
        self._report(data, check_fits(data, spaces, owner, self.options.clip_actions))

    def _read(self, source: object, options: ReadOptions) -> Trajectories:
        data = read_trajectories(source, options)
        self._report(data, [*reading_notes(data), *sentinel_notes(column_ranges(data))])
        if not self.delayed_rewards:
            return data
        require_episodes(data, "delayed_rewards")
        return data.delayed()

    @functools.cached_property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the training episodes and of the validation episodes."""
        data = self.trajectories
        if self.options.as_released:
            return split_episodes(best_episodes(data, self.top_fraction), self.validation_fraction, self.split_seed)
        if self.validation_groups or len(set(data.groups or ())) > 1:
            training, held_out = split_groups(data, self.validation_fraction, self.split_seed, self.validation_groups)
            if groups := sorted(groups_of(data, held_out)):
                self._report(data, [f"These groups are held out for validation: {listed(groups)}."])
        else:
            training, held_out = split_episodes(np.arange(data.episodes), self.validation_fraction, self.split_seed)
        best = best_episodes(data, self.top_fraction, among=training)
        if lost := sorted(groups_of(data, training) - groups_of(data, best)):
            rank_zero_warn(
                f"{data.source}: top_fraction={self.top_fraction:g} leaves out every episode of {listed(lost)}. "
                "Their returns may be lower for reasons that no action can change."
            )
        return best, held_out

    def read_as_released(self) -> None:
        """Form and split the episodes as version 0.1 did, so that a run which it began resumes on the same ones."""
        if not self.options.as_released:
            self._read_again(as_released=True)

    def read_as_earlier(self) -> None:
        """Read the log unchecked, so that a run which began that way resumes on the same episodes."""
        self._objection = None
        if not self.options.earlier:
            self._read_again(earlier=True)

    def _read_again(self, **options: Any) -> None:
        self.options = dataclasses.replace(self.options, **options)
        for cached in ("trajectories", "split", "validation", "_fingerprint", "spaces"):
            vars(self).pop(cached, None)

    @functools.cached_property
    def spaces(self) -> Spaces:
        data = self.trajectories
        if self.evaluator.maker is None:
            spaces = with_names(infer_spaces(data, self.discrete_actions, self._many_choices), data)
            check_masks(data, spaces.groups[0], "the logged actions")
            if self.discrete_actions is None:
                self._report(data, whole_number_notes(data, spaces.groups[0].action))
            return spaces
        envs = self.evaluator.maker.open(1, seed=0)
        envs.close()
        self._check_fits(data, envs.spaces, self.evaluator.maker.name)
        return with_names(bounded(envs.spaces, data), data, words=False)

    @functools.cached_property
    def _fingerprint(self) -> dict[str, int | str]:
        return self.trajectories.fingerprint()

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._fingerprint | {"as_released": self.options.as_released}

    def adopt(self, spaces: Spaces, identity: Mapping[str, object] | None = None) -> None:
        if identity is not None and identity.get("as_released", not identity):
            self.read_as_released()
        if identity is not None and (self.options.as_released or ("steps" in identity and "checked" not in identity)):
            self.read_as_earlier()
        self._raise_objection()
        self._take_columns(spaces)
        read, words = vars(self).get("trajectories"), words_of(spaces)
        if words and self.evaluator.maker is not None and self.options.categories:  # They are in the env's order.
            check_same_words(self.trajectories, words, "the model, which would act wrongly in the eval_env")
        if words and (read is None or read.categories != words):
            self._read_again(categories=words)
        self._trained_on = self._fingerprint.items() <= (identity or {}).items()
        if self.evaluator.maker is None:
            if spaces != vars(self).get("spaces"):
                self._check_fits(self.trajectories, spaces, "the model")
            check_columns(self.trajectories, spaces)
            self.spaces = spaces

    def _take_columns(self, spaces: Spaces) -> None:
        """Read the columns that a model learned from, in its order, unless the user has listed others."""
        group = spaces.groups[0]
        for role, known in (("observations", group.observation[0].columns), ("actions", group.action.columns)):
            read = getattr(self.trajectories, f"{role[:-1]}_names") or ()
            given = (self.options.columns or {}).get(role, "*")
            guessed = any("*" in name for name in as_list(given))
            if guessed and read != known and not set(known).isdisjoint(read):
                self._read_again(columns={**(self.options.columns or {}), role: list(known)})

    def prepare_for(self, learner: Learner) -> None:
        if self._many_choices != ("discrete" in learner.action_kinds):
            self._many_choices = not self._many_choices
            vars(self).pop("spaces", None)
        self._read_for_any_run()

    def setup(self, stage: str) -> None:
        self._read_for_any_run()
        super().setup(stage)

    def _read_for_any_run(self) -> None:
        """Hold back a refusal that a stored run is spared. Its checkpoint is loaded only after the model is built."""
        try:
            _ = self.spaces, self.split
        except UsageError as objection:
            if self.options.earlier:
                raise
            self._objection = objection
            self._read_again(earlier=True)
            try:
                _ = self.spaces, self.split
            except UsageError:
                self._raise_objection()

    def _raise_objection(self) -> None:
        objection, self._objection = self._objection, None
        if objection is not None:
            self._read_again(earlier=False)
            raise objection from None

    @property
    def reference_returns(self) -> Sequence[float] | None:
        """The returns that count as a normalised score of 0 and of 100, if any are known."""
        return self._reference_returns or self.trajectories.reference_returns

    @staticmethod
    def _report(data: Trajectories, notes: list[str]) -> None:
        for note in notes:
            rank_zero_info(f"{data.source}: {note}")

    def prepare_data(self) -> None:
        for name in (*named_paths(self.source), *named_paths(self.validation_source)):
            fetch(name)

    @property
    def monitor(self) -> tuple[str, str]:
        if self.evaluator.maker is not None:
            return super().monitor
        return "loss/validation" if len(self.validation[1]) else "loss/total", "min"

    def planned_run(self, learner: Learner, limits: Limits) -> Run:
        total = limits.max_steps
        epoch_length = self.updates_per_epoch
        if total is None:
            if limits.max_epochs is None:
                raise UsageError("The run has no end. Set max_steps, the number of updates, on the Trainer.")
            epoch_length = epoch_length or DEFAULT_UPDATES_PER_EPOCH
            total = limits.max_epochs * epoch_length
        return Run(self.run_seed, self.world, total=total, epoch_length=epoch_length)

    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        self._raise_objection()
        run = self.planned_run(learner, limits)
        learner.begin(run)
        learner.learn_from_log(self._part(self.trajectories, self.split[0]))
        return LogStream(learner, run)

    def _part(self, data: Trajectories, episodes: np.ndarray) -> TrainingSplit:
        return TrainingSplit(data, episodes, self.spaces.groups[0], self.delayed_rewards)

    def validation_batches(self, learner: Learner) -> Iterator[TensorDict]:
        """Yield a few batches of the held-out episodes.

        `Trainer.test` gets every window, and every episode of a log that the model was not trained on.
        """
        self._raise_objection()
        testing = self._episodes_for == "test"
        data, unseen = self.validation
        if testing and not self._trained_on:
            data = self.trajectories
            unseen = np.arange(data.episodes)
        return learner.held_out_batches(self._part(data, unseen), None if testing else MOST_VALIDATION_BATCHES)
