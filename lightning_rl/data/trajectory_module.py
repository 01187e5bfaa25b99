"""Experience from a log."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from tensordict import TensorDict

from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import Learner, Limits, Run
from lightning_rl.data.log import Log, report
from lightning_rl.data.streams import LogStream, Stream
from lightning_rl.datasets import ReadOptions, Rules, Trajectories
from lightning_rl.datasets.fitting import bounded, check_columns, infer_spaces, whole_number_notes, with_names
from lightning_rl.datasets.masks import check_masks
from lightning_rl.datasets.options import MAX_GIGABYTES
from lightning_rl.datasets.reading import listed_paths, named_paths
from lightning_rl.datasets.selection import split_episodes
from lightning_rl.datasets.sources import fetch
from lightning_rl.envs.making import EnvMaker, as_part_names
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


class _Refusal(NamedTuple):
    """A log that today's rules refuse, and why."""

    log: Log
    error: UsageError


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
            out. 0.1 gives 10% BC. If it leaves out every episode of a group, a warning names the group.
        validation_fraction: The share of all episodes that is held out, or of all groups if `columns` names a "group".
            It is by default 0.1, or none with an env. They are held out before `top_fraction` applies. A log of one
            episode holds none out, and `loss/total` then picks best.ckpt.
        delayed_rewards: Whether to move all of each episode's reward to its last step. The policy then ignores the
            rewards that it is given.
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
        discrete_actions: Whether whole-numbered actions are choices, or may be any number, where there is no env to
            say. By default they are choices if they span at most 32 values together with 0, or up to 256 if the log has
            ten steps for each and the algorithm can learn choices, or up to 4,096 in an array of integers that is not
            part of a table. Beyond that, and beside real numbers, the policy rounds.
        columns: For each role that cannot be guessed ("observations", "actions", "rewards", "episode", "step",
            "terminals", "timeouts", "dones", "episode_starts", "next_observations", "action_mask", "next_action_mask",
            "group"), its columns or keys. `*` matches any text.
        decimal: A CSV file's decimal mark, where its first 2,000 rows do not show it.
        episode_steps: The time limit of a log that does not flag it. Longer episodes are cut there. That holds for any
            source, so one site's rows can be cut into days.
        max_gigabytes: A source that declares larger arrays is refused before they are allocated.
        missing: What to do about a missing value. "drop" leaves its row out, and cuts the episode there. "previous"
            repeats the last value above it in the episode, or drops the row if there is none. A number is put in. A
            mapping gives a rule for each of "observations", "actions" and "rewards". With no rule it is refused.
        missing_values: Numbers or texts that stand for a missing value, such as -9999.
        max_gap: A longer wait between two rows ends an episode: seconds, step numbers, or a text such as "20min". By
            default it is one and a half times the median interval.
        time_format: How timestamps are written, such as "%d/%m/%Y %H:%M", where they do not show it.
        categories: For a column of categories, its words in the order of their codes, or an empty list for up to 1,000
            that the log has. It makes categories of any column, and keeps the listed spellings apart.
        encoding: A text file's encoding, such as "cp1251", if it is not UTF-8, UTF-16, UTF-32 or Windows-1252. Without
            it another alphabet is refused, but another Latin code page may pass with only a note.
        cache_dir: Where the source is converted to memory-mapped arrays. By default that is done only above 1 GB.
        validation_groups: The groups that are held out, in place of a share of them.
        validation_source: A second source, read in the same way, that is validated on in place of held-out episodes.
        best_metric: With an `eval_env`, the evaluation's metric that picks best.ckpt. By default the return.
        best_mode: Whether its "max" or its "min" is best.
        drop_observations: The parts of the `eval_env`'s observation to leave out.
        episodes_end: True says that the task is over at the end of every episode, whatever the flags say. False lets
            values be learned without the last steps of episodes that are cut off, even if their rewards stand out.
        clip_actions: Whether actions that lie mostly outside the env's bounds are clipped, and not refused. That is
            over half of the values, or nine tenths of one element's.
        scoring_half: Validate, and estimate the return, on one half of the episodes that would serve. A search chooses
            its winner on the "first" and reports it on the "second".
        privileged: The parts of a Dict or Tuple observation that only critics see.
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
        privileged: Sequence[str] = (),
    ) -> None:
        limit = optional(check_count, "eval_max_episode_steps", eval_max_episode_steps)
        self.privileged = as_part_names(privileged)
        maker = None
        if eval_env is not None:
            parts: dict[str, Any] = {"drop_observations": drop_observations, "privileged": privileged}
            maker = EnvMaker(eval_env, eval_env_kwargs or {}, wrappers, limit, **parts)
        super().__init__(seed, maker, eval_episodes, info_keys, best_metric, best_mode)
        self.source = _rereadable(source)
        self.validation_source = _rereadable(validation_source)
        for name, given in (("source", self.source), ("validation_source", self.validation_source)):
            # Checkpoints describe the data, and must not hold it.
            self.arguments[name] = given if given is None or named_paths(given) else type(given)
        options = ReadOptions(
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
        if isinstance(validation_groups, str | int):
            validation_groups = [validation_groups]
        if sum(map(bool, (validation_fraction, validation_groups, validation_source is not None))) > 1:
            raise UsageError("Give only one of validation_fraction, validation_groups and validation_source.")
        if validation_fraction is None:
            validation_fraction = 0.0 if maker or validation_source is not None else 0.1
        self.log = Log(
            self.source,
            self.validation_source,
            options,
            delayed_rewards,
            top_fraction=check_positive("top_fraction", top_fraction, 1),
            validation_fraction=check_number("validation_fraction", validation_fraction, 0, 0.99),
            validation_groups=list(validation_groups or ()),
            split_seed=check_count("split_seed", split_seed, low=0),
        )
        self.discrete_actions = discrete_actions
        self.updates_per_epoch = optional(check_count, "updates_per_epoch", updates_per_epoch)
        if reference_returns is None and maker is not None:
            reference_returns = D4RL_RETURNS.get(re.sub(r"-v\d+$", "", maker.name))
        if reference_returns is not None and not (len(reference_returns) == 2 and np.diff(reference_returns) > 0):
            raise UsageError(f"reference_returns must be a low and a higher return, not {reference_returns!r}.")
        self._reference_returns = reference_returns
        self.scoring_half = check_choice("scoring_half", scoring_half, (None, "first", "second"))
        self._trained_on = False
        self._many_choices = True
        self._spaces: Spaces | None = None
        self._validation: tuple[Trajectories, np.ndarray] | None = None
        self._held_back: _Refusal | None = None

    @property
    def trajectories(self) -> Trajectories:
        """Every episode of the source, read when it is first needed."""
        return self.log.trajectories

    @property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the training episodes and of the validation episodes."""
        return self.log.split

    @property
    def spaces(self) -> Spaces:
        if self._spaces is None:
            self._spaces = self._find_spaces()
        return self._spaces

    def _find_spaces(self) -> Spaces:
        data = self.trajectories
        maker = self.evaluator.maker
        if maker is not None:
            envs = maker.open(1, seed=0)
            envs.close()
            self.log.check_fits(data, envs.spaces, maker.name)
            return with_names(bounded(envs.spaces, data), data, of_env=True)
        spaces = with_names(infer_spaces(data, self.discrete_actions, self._many_choices), data)
        check_masks(data, spaces.groups[0], "the logged actions")
        if self.discrete_actions is None:
            report(data, whole_number_notes(data, spaces.groups[0].action))
        return spaces.with_privileged(self.privileged, str(data.source))

    @property
    def validation(self) -> tuple[Trajectories, np.ndarray]:
        """The log that holds the validation episodes, and their indices in it."""
        if self.validation_source is None:
            return self.trajectories, self.scored(self.split[1])
        if self._validation is None:
            data = self.log.validation_trajectories
            self.log.check_fits(data, self.spaces, "the training data")
            check_columns(data, self.spaces)
            self._validation = (data, self.scored(np.arange(data.episodes)))
        return self._validation

    def scored(self, episodes: np.ndarray) -> np.ndarray:
        """Return those of `episodes` that are in the `scoring_half`, or all."""
        if self.scoring_half is None or not len(episodes):
            return episodes
        first, second = split_episodes(episodes, 0.5, self.log.split_seed)
        return first if self.scoring_half == "first" else second

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.log.fingerprint

    def adopt(self, spaces: Spaces, identity: Mapping[str, Any] | None = None) -> None:
        if identity is not None:
            self.read_by_rules(Rules.of(identity))
        self._raise_refusal()
        has_env = self.evaluator.maker is not None
        self._use(self.log.for_model(spaces, has_env))
        self._trained_on = self.log.fingerprint.items() <= (identity or {}).items()
        if not has_env:
            if spaces != self._spaces:
                self.log.check_fits(self.trajectories, spaces, "the model")
            check_columns(self.trajectories, spaces)
            self._spaces = spaces

    def read_by_rules(self, rules: Rules) -> None:
        """Read the log as did a run that began under those rules, so that it resumes on the same episodes."""
        if rules < Rules.CURRENT:
            self._held_back = None
            self._use(self.log.with_options(rules=min(rules, self.log.options.rules)))

    def _use(self, log: Log) -> None:
        if log is not self.log:
            self.log = log
            self._spaces = None
            self._validation = None

    def prepare_for(self, learner: Learner) -> None:
        many_choices = "discrete" in learner.action_kinds
        if many_choices != self._many_choices:
            self._many_choices = many_choices
            self._spaces = None
        self._read_for_any_run()

    def setup(self, stage: str) -> None:
        self._read_for_any_run()
        super().setup(stage)

    def _read_for_any_run(self) -> None:
        """Hold back a refusal that a stored run is spared. Its checkpoint is loaded only after the model is built."""
        try:
            _ = self.spaces, self.split
        except UsageError as error:
            if self.log.options.rules < Rules.CURRENT:
                raise
            self._held_back = _Refusal(self.log, error)
            self._use(self.log.with_options(rules=Rules.FORMAT_2))
            try:
                _ = self.spaces, self.split
            except UsageError:
                self._raise_refusal()

    def _raise_refusal(self) -> None:
        refusal = self._held_back
        if refusal is not None:
            self._held_back = None
            self._use(refusal.log)
            raise refusal.error from None

    @property
    def reference_returns(self) -> Sequence[float] | None:
        """The returns that count as a normalised score of 0 and of 100, if any are known."""
        return self._reference_returns or self.trajectories.reference_returns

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
        self._raise_refusal()
        run = self.planned_run(learner, limits)
        learner.begin(run)
        learner.learn_from_log(self._part(self.trajectories, self.split[0]))
        return LogStream(learner, run)

    def _part(self, data: Trajectories, episodes: np.ndarray) -> TrainingSplit:
        return TrainingSplit(data, episodes, self.spaces.groups[0], self.log.delayed_rewards)

    def validation_batches(self, learner: Learner) -> Iterator[TensorDict]:
        """Yield a few batches of the held-out episodes.

        `Trainer.test` gets every window, and every episode of a log that the model was not trained on.
        """
        self._raise_refusal()
        testing = self._episodes_for == "test"
        data, unseen = self.validation
        if testing and not self._trained_on:
            data = self.trajectories
            unseen = np.arange(data.episodes)
        return learner.held_out_batches(self._part(data, unseen), None if testing else MOST_VALIDATION_BATCHES)
