"""Saying so when a run ends no better than it began."""

import functools
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lightning_rl.checkpoints import resume
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.data.base import limits_of
from lightning_rl.data.playing import summarize
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.envs.episodes import Episode
from lightning_rl.policy.actors import Actor, Actors, RandomActor, Step
from lightning_rl.state import State
from lightning_rl.training import causes
from lightning_rl.training.callback import Model, RunCallback, find_callback
from lightning_rl.training.causes import as_advice, number
from lightning_rl.training.trends import (
    FEWEST_EPISODES,
    Mean,
    Record,
    Shortfall,
    Trend,
    gains,
    shortfall_in_curves,
    shortfall_in_play,
)

# Python prints this logger's warnings unless it is told otherwise. Unlike `warnings.warn`, they can never raise.
LOGGER = logging.getLogger("lightning_rl")
# A run of fewer updates is a trial, for which no further episodes are played.
FEWEST_UPDATES = 100
BASELINES = {"random": "random actions earn", "idle": "actions that stay in the middle of their bounds earn"}


class IdleActor(Actor):
    """Keeps continuous actions in the middle of their bounds, about as an untrained network does."""

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        is_init = step["is_init"]
        return {"action": torch.zeros(*is_init.shape[:-1], self.group.action.size, device=is_init.device)}


class Diagnosis(RunCallback):
    """Keeps a small record of what `Logging` sees, and judges the run by it once that has ended. All ranks keep one.

    Attributes:
        verdict: What it said, if the run has not learned.
    """

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self.history = Record()
        self.verdict: str | None = None
        self._earlier = find_callback(trainer, Diagnosis)
        self._played: dict[str, list[Episode] | None] = {}

    @property
    def algorithm(self) -> Any:
        """The model whose arguments the advice names."""
        return self.model

    @property
    def learners(self) -> list[Any]:
        """This process's models that learn from experience."""
        return [self.model]

    @functools.cached_property
    def sign(self) -> int:
        """What a return is multiplied by, so that higher is better."""
        negated = self.data.arguments.get("reward_scale", 1) < 0
        return -1 if negated or (self.data.best_mode == "min" and not self._has_best_metric) else 1

    @property
    def _has_best_metric(self) -> bool:
        return self.data.best_metric not in (None, "eval/return")

    @property
    def _online(self) -> bool:
        return isinstance(self.data, RolloutDataModule)

    @property
    def _imitates(self) -> bool:
        """Whether its loss tells how well it does."""
        return not (self._online or self.algorithm.off_policy)

    # The record.

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        earlier = self._earlier
        self._earlier = None
        if not self.fitting:
            return
        goes_on = earlier is not None and earlier.model is self.model and trainer.global_step > 0
        if earlier is not None and goes_on and not resume.changed_data(self.data, earlier.data.identity()):
            self.history = earlier.history
        elif self.model.updates or self.algorithm.updates or self.algorithm.initial_weights is not None:
            self.history = Record("trained")

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        section = checkpoint[SECTION]
        if not self.fitting or section["run"] is None:
            return
        if "diagnosis" not in section:
            self.history = Record("unknown")
        elif section.get(resume.NEW_SCORE):  # Its earlier returns are of another task.
            self.history = Record("trained")
        else:
            self.history = Record.from_state(section["diagnosis"])

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        checkpoint[SECTION]["diagnosis"] = self.history.state_dict()

    def note_episodes(self, episodes: Sequence[Episode]) -> None:
        """Take in the training episodes that have ended, on all ranks."""
        if not episodes:
            return
        history = self.history
        returns = self._returns(episodes)
        if self._has_few_episodes:
            reward, steps = history.ended
            history.ended = (reward + float(returns.sum()), steps + sum(each.length for each in episodes))
        history.episodes.add(returns)

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        """Take in what is being logged."""
        history = self.history
        for name, value in metrics.items():
            if "/".join(name.split("/")[:2]) in (causes.VALUES, causes.ENTROPY, causes.LENGTH):
                history.latest[name] = float(value)
        if self._imitates and "loss/total" in metrics:
            history.means.add(-metrics["loss/total"])
        if math.isfinite(metrics.get("eval/return", math.nan)):
            error = metrics.get("eval/return_std", 0.0) / math.sqrt(max(1, self.data.eval_episodes - 1))
            history.evaluations.append(Mean(self.sign * float(metrics["eval/return"]), float(error)))
        if (name := self.data.best_metric or "") in metrics:
            history.best_metric = [*history.best_metric[:1], float(metrics[name])]

    def _returns(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Return each episode's mean over the agents that took part."""
        returns = np.array([episode.returns for episode in episodes], np.float64)
        return self.sign * np.nansum(returns, 1) / np.maximum(1, np.isfinite(returns).sum(1))

    @property
    def _has_few_episodes(self) -> bool:
        return self.history.episodes.count < 2 * FEWEST_EPISODES

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self.stream.run.num_envs:
            return
        if self._has_few_episodes:
            self._note_reward_per_step()
        if self.model.spaces.multi_agent:
            rivalry = self.stream.rivalry  # Rank 0 alone has one, and it is not saved.
            opposed = self.data.world.gather(None if rivalry is None else rivalry.opposed())[0]
            self.history.opposed = self.history.opposed if opposed is None else opposed

    def _note_reward_per_step(self) -> None:
        history = self.history
        running = [episode for rank in self.data.world.gather(self.stream.running_episodes()) for episode in rank]
        if not running:
            return
        reward = history.ended[0] + float(self._returns(running).sum())
        steps = history.ended[1] + sum(each.length for each in running)
        frames = self.stream.position
        earlier_reward, earlier_steps, earlier_frames = history.totals
        history.totals = (reward, steps, frames)
        if steps - earlier_steps == frames - earlier_frames > 0:  # Otherwise episodes were given up, as on a resume.
            history.means.add((reward - earlier_reward) / (steps - earlier_steps))

    # The verdict.

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.trainer.fast_dev_run or not self.model.updates:
            return
        self.verdict = self._judge()
        self._played = {}
        if self.verdict and trainer.is_global_zero:
            LOGGER.warning(self.verdict)

    @property
    def _short(self) -> bool:
        return self.model.updates < FEWEST_UPDATES

    def _judge(self) -> str | None:
        """Every rank calls this, and takes the same way through it."""
        history = self.history
        training_counts, evaluations_count = self._what_counts()
        name, trend = self.training_trend() if training_counts else ("", None)
        evaluations = history.evaluations if evaluations_count else []
        evaluations_rose = bool(evaluations) and evaluations[-1].beats(evaluations[0])
        if evaluations and self.can_play:
            shortfall = shortfall_in_play(history, None if self._imitates else trend, self._returns_of)
        elif trend is not None and not evaluations_rose and name != "train/return":  # The two are in other units.
            shortfall = shortfall_in_curves(history.origin, trend, [], self._short)
        elif trend is not None and name == "train/return":
            shortfall = shortfall_in_curves(history.origin, trend, evaluations, self._short)
        elif self._short and history.origin == "untrained" and not evaluations_rose:
            return f"The run was too short to show that it has learned: {self._length}. Try {self._longer}."
        elif not evaluations_rose and (values := causes.outgrown_values(self.learners, history.latest)):
            return f"The run has probably not learned, since {values}.\nTry {_either(self._against_values)}."
        else:
            return None
        if shortfall is None or self._best_metric_rose(shortfall):
            return None
        cause, advice = self._cause(shortfall)
        return (
            f"The run ended no better than it began: {self._finding(shortfall, name)}.\n"
            f"The likeliest cause is that {cause}. Try {_either(advice)}."
        )

    def _what_counts(self) -> tuple[bool, bool]:
        """Return whether the returns in training, and those in evaluations, would rise if the policy got better."""
        if getattr(self.algorithm, "cost_limit", None) is not None:
            return False, False
        if not (isinstance(self.data, RolloutDataModule) and self.model.spaces.multi_agent):
            return True, True
        roles = self.data.maker.roles
        teams = {group.team for group in self.model.spaces.groups}
        if roles.eval_fixed_agents:
            return False, not self.data.monitor[0].startswith("eval/return/")
        plays_itself = len(teams) > 1 or roles.opponent_pool > 0 or self.history.opposed
        return not plays_itself, not plays_itself

    def training_trend(self) -> tuple[str, Trend | None]:
        """Return what training is measured by, and how that went."""
        history = self.history
        if self._imitates:
            return "loss/total", history.means.trend(1)
        if not self._has_few_episodes:
            return "train/return", history.episodes.trend(FEWEST_EPISODES)
        only_lengths_differ = history.means.constant and (self._short or not history.episodes.constant)
        return "the reward per step", None if only_lengths_differ else history.means.trend(1)

    @property
    def can_play(self) -> bool:
        """Whether baselines may play in the evaluation envs. A user's only env may be a real machine."""
        maker = self.data.evaluator.maker
        return maker is not None and not maker.is_instance and not self._short

    def _returns_of(self, policy: str) -> np.ndarray | None:
        episodes = self._episodes_of(policy)
        return self._returns(episodes) if episodes else None

    def _episodes_of(self, policy: str) -> list[Episode] | None:
        if policy not in self._played:
            self._played[policy] = None if policy == "idle" and not self._may_idle() else self._play(policy)
        return self._played[policy]

    def _may_idle(self) -> bool:
        """Whether actions have a middle, and episodes would end though nothing is done."""
        if not all(group.action.continuous for group in self.model.spaces.groups):
            return False
        if self.data.evaluator.envs().traits.step_limit is not None:
            return True
        return len({episode.length for episode in self._episodes_of("own") or ()}) == 1

    def _play(self, policy: str) -> list[Episode] | None:
        player: Any = self.model
        if policy != "own":
            actors = Actors(map(RandomActor if policy == "random" else IdleActor, self.model.spaces.groups))
            player = SimpleNamespace(actors=actors, device=player.device, check_finite=player.check_finite)
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.data.evaluate(player)[0]
        except Exception:  # An env that cannot take a baseline's actions must not fail a run that has ended.
            if self.data.world.size > 1:  # The other ranks would wait for this one.
                raise
            self.data.evaluator.close()
            return None

    def _best_metric_rose(self, shortfall: Shortfall) -> bool:
        """Whether the run has gained by the user's own measure, whatever its return did."""
        if not (self._has_best_metric and self.history.best_metric):
            return False
        sign = 1 if self.data.best_mode == "max" else -1
        if shortfall.baseline is None:
            values = self.history.best_metric
            return sign * values[-1] > sign * values[0]
        name = str(self.data.best_metric).removeprefix("eval/")

        def measured(policy: str) -> np.ndarray:
            summaries = [summarize([each], self.data.evaluator.spaces) for each in self._played[policy] or ()]
            return sign * np.array([each.get(name, math.nan) for each in summaries])

        return gains(measured("own"), measured(shortfall.baseline))

    # Its words.

    def _finding(self, shortfall: Shortfall, training_name: str) -> str:
        name = training_name if shortfall.in_training else "eval/return"
        sign = -1 if name == "loss/total" else self.sign
        start = number(sign * shortfall.start)
        end = number(sign * shortfall.end)
        if shortfall.baseline is not None:
            finding = f"{name} is {end}, and {BASELINES[shortfall.baseline]} {start}"
        else:
            finding = f"{name} went from {start} to {end}"
        return finding + (", which is within the noise" if shortfall.end > shortfall.start and start != end else "")

    def _cause(self, shortfall: Shortfall) -> tuple[str, list[str]]:
        """Return the first cause that the run shows signs of, and what to try."""
        history = self.history
        learner = self.learners[0] if self.learners else self.algorithm
        exploring = as_advice(causes.to_explore(learner)) if self._online else []
        steadier = as_advice(causes.to_steady(learner))
        if unrewarded := self._unrewarded():
            return f"no reward was ever seen: {unrewarded}", [*exploring, "a reward for getting closer"]
        if values := causes.outgrown_values(self.learners, history.latest):
            return values, self._against_values
        if self._online and (stopped := causes.stopped_exploring(learner, history.latest)):
            return stopped, [*exploring, *steadier]
        if shortfall.peak is not None:
            sign = -1 if self._imitates and shortfall.in_training else self.sign
            return f"its updates were too large, as it reached {number(sign * shortfall.peak)} and lost it", steadier
        if history.origin == "trained" and shortfall.baseline is None:
            return "its updates were too large for the weights that it began with", steadier
        if shortfall.baseline == "idle" and exploring and self._training_rose():
            return "the policy stopped exploring, and settled for doing nothing", [*exploring, self._longer]
        better_log = [] if self._online else ["a log with better episodes"]
        return f"the run was too short: {self._length}", [self._longer, *better_log]

    def _training_rose(self) -> bool:
        trend = self.training_trend()[1]
        return trend is not None and trend.rose

    def _unrewarded(self) -> str | None:
        """Say so if nothing that the policy did has made a difference. A constant reward is as good as none."""
        history = self.history
        if not self._online:
            rewards = causes.stored_rewards(self.algorithm)
            return f"every step of the log pays {number(rewards[0])}" if len(set(rewards)) == 1 else None
        by_episode = history.episodes.count > 1
        series = history.episodes if by_episode else history.means
        if not series.constant or series.count < (2 * FEWEST_EPISODES if self._short else 2):
            return None
        unit = "episode" if by_episode or self.data.has_clients else "step"
        return f"every {unit} in training paid {number(self.sign * series.low)}"

    @property
    def _against_values(self) -> list[str]:
        learner = self.learners[0]
        if not self._online and learner.diverges_offline:
            return ["IQL, which values only the logged actions"]
        return as_advice(causes.to_bound_values(learner))

    @property
    def _length(self) -> str:
        updates = self.model.updates
        frames = f" on {self.stream.position:,} frames" if self._online else ""
        return f"it made {updates:,} update{'s' * (updates != 1)}{frames}"

    @property
    def _longer(self) -> str:
        """Name the limit that ended the run, with ten times its value."""
        limits = limits_of(self.trainer)
        total_frames = getattr(self.data, "total_frames", None)
        if total_frames and self.stream.finished:
            return f"total_frames={10 * max(total_frames, self.stream.position)}"
        if limits.max_steps and self.trainer.global_step >= limits.max_steps:
            return f"max_steps={10 * limits.max_steps}"
        if limits.max_epochs and (self.stream.finished or self.trainer.current_epoch >= limits.max_epochs):
            return f"max_epochs={10 * limits.max_epochs}"
        return "a longer max_time" if find_callback(self.trainer, Timer) else "stopping it later"


def _either(options: Sequence[str]) -> str:
    *others, last = options or ["a lower learning rate"]
    return f"{', '.join(others)} or {last}" if others else last


def verdict_of(trainer: L.Trainer) -> str | None:
    """Return what the Trainer's last `fit` said of a run that has not learned, or None."""
    diagnosis = find_callback(trainer, Diagnosis)
    return None if diagnosis is None else diagnosis.verdict
