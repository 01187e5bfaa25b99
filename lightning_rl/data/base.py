"""What the online and offline DataModules share."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, cast

import lightning as L
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_rl.arguments import Configurable, argument_defaults, hide_secrets, to_plain, unsaved
from lightning_rl.data.checksums import VERSION, contents
from lightning_rl.data.env_control import EnvControl, open_goals, set_all
from lightning_rl.data.learner import Learner, blaming_divergence
from lightning_rl.data.playing import (
    as_arrays_by_role,
    metric_names,
    play,
    record_agents,
    shares,
    warn_of_missing_infos,
)
from lightning_rl.distributed import World
from lightning_rl.envs.access import Access, JoinedAccess
from lightning_rl.envs.batch import Envs, Episode
from lightning_rl.envs.episodes import as_info_keys
from lightning_rl.envs.goals import Goals
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import NotBuiltError, RefusedWrapperError, UsageError, check_choice, check_count, suggestion
from lightning_rl.internals import own_limit
from lightning_rl.memory import require_episodes
from lightning_rl.policy import Actors
from lightning_rl.seeding import derive_seed, draw_seed, isolated, seed_globals
from lightning_rl.spaces import Spaces
from lightning_rl.training.loop import LENGTH_BOUND, Limits, Plan, Stream

MOST_EVAL_ENVS = 50


def world_of(trainer: L.Trainer) -> World:
    """Return this process's place among the Trainer's ranks."""
    return World(trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device))


def limits_of(trainer: L.Trainer) -> Limits:
    """Return the limits that were set on the Trainer."""
    return Limits(own_limit(trainer, "max_steps"), own_limit(trainer, "max_epochs"), trainer.accumulate_grad_batches)


class TrainingBatches(IterableDataset):
    """What Lightning iterates over: the DataModule's stream, whichever that is by the time of the first batch.

    A bare `IterableDataset` serves, because a `DataLoader` would draw from the global random generator.
    """

    def __init__(self, data: "ExperienceDataModule", trainer: L.Trainer) -> None:
        self.data, self.trainer = data, trainer

    def __iter__(self) -> Iterator[TensorDict]:
        stream = self.data.stream
        if stream is None:  # The Tuner trains with none of the run's callbacks.
            learner = cast(Learner, self.trainer.lightning_module)
            learner.start_afresh()
            stream = self.data.start(learner, limits_of(self.trainer))
        stream.accumulate = self.trainer.accumulate_grad_batches
        yield from stream
        self.trainer.should_stop = True

    def __len__(self) -> int:
        """Return a bound. From a stream with no length Lightning would fetch ahead, and so collect with old weights."""
        return LENGTH_BOUND


class ExperienceDataModule(Configurable, L.LightningDataModule, ABC):
    """Describes the spaces, streams batches, and owns the envs that evaluate.

    Attributes:
        eval_spaces: The evaluation env's spaces, once it has been made. Its team may be of another size.
        evaluation_envs: Has `call`, `get_attr` and `set_attr` for the envs that evaluate.
        stream: The stream of the run in progress, or of the last one.
        fixed_arguments: Arguments that a run's saved state depends on, and which a resumed run cannot change.
        noted_arguments: Arguments whose change a resumed run warns of.
    """

    eval_spaces: Spaces
    fixed_arguments: tuple[str, ...] = ()
    noted_arguments: tuple[str, ...] = ()

    def __init__(
        self,
        seed: int | None,
        eval_maker: EnvMaker | None,
        eval_episodes: int,
        info_keys: Sequence[str] = (),
        best_metric: str | None = None,
        best_mode: str = "max",
    ) -> None:
        super().__init__()
        self.seed = None if seed is None else check_count("seed", seed, low=0)
        self.info_keys = list(as_info_keys(info_keys))
        self.eval_maker = eval_maker and replace(eval_maker, info_keys=self.info_keys)
        self.eval_episodes = check_count("eval_episodes", eval_episodes)
        require_episodes(self.eval_episodes, "eval_episodes")
        self.best_metric = best_metric and f"eval/{str(best_metric).removeprefix('eval/')}"
        self.best_mode = check_choice("best_mode", best_mode, ("max", "min"))
        if best_metric and eval_maker is None:
            raise UsageError("best_metric is measured in the evaluation env, and there is none. Leave it out.")
        self.evaluation_envs = EnvControl(self._reach_evaluation)
        self.run_seed = self.seed or 0
        self.world = World()
        self.stream: Stream | None = None
        self._episodes_for = "evaluation"
        self._refusal: RefusedWrapperError | None = None
        self._eval_envs: dict[int, Envs] = {}
        self._reward_wrappers: tuple[str, ...] = ()
        self._cleanup = ExitStack()

    @property
    @abstractmethod
    def spaces(self) -> Spaces:
        """The observations, actions and agents, as `model.build` takes them."""

    @property
    def monitor(self) -> tuple[str, str]:
        """The metric that picks the best checkpoint, and whether its "max" or "min" is best."""
        return self.best_metric or "eval/return", self.best_mode

    @abstractmethod
    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        """Make a `Run` from `run_seed` and `world`, call `learner.begin` with it, and return its stream."""

    def plan(self, learner: Learner, limits: Limits) -> Plan | None:
        """Return how long the run will be, if that can be known before it starts."""
        return None

    def identity(self) -> dict[str, Any]:
        """Return the `fixed_arguments`, and whatever else tells this data from other data, as plain values."""
        arguments = argument_defaults(type(self)) | self.arguments
        chosen = {x: arguments[x] for x in (*self.fixed_arguments, *self.noted_arguments) if x in arguments}
        plain = to_plain(chosen)
        opaque = {name: value for name, value in chosen.items() if unsaved(plain[name])}
        if self._reward_wrappers:  # What a return counts depends on them.
            plain["reward_wrappers"] = list(self._reward_wrappers)
        return plain | {f"the checksum of {name} {VERSION}": contents(value) for name, value in opaque.items()}

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers get, without any secrets that a subclass has saved among them."""
        return hide_secrets(super().hparams_initial)

    def check_serves(self, learner: Learner) -> None:
        """Refuse an algorithm that learns from another kind of DataModule. A replay algorithm learns from any."""
        if not learner.off_policy and learner.data_module not in [cls.__name__ for cls in type(self).__mro__]:
            raise UsageError(
                f"{type(learner).__name__} learns from a {learner.data_module}, not a {type(self).__name__}. "
                "Pass one as the data."
            )

    def adopt(self, spaces: Spaces, identity: Mapping[str, object] | None = None) -> None:
        """Serve a model that was built for `spaces`, where the data allows it.

        Args:
            identity: That of the data which the model's checkpoint was trained on. It is empty in format 1.
        """

    def validation_batches(self, learner: Learner) -> Iterator[TensorDict]:
        """Yield held-out batches, the same at each call. Their mean loss is logged as "loss/validation"."""
        return iter(())

    def join(self, world: World) -> None:
        """Take a place among the ranks, and agree with them on the run's seed."""
        self.world = world
        self.eval_maker = self.eval_maker and replace(self.eval_maker, device=world.device)
        self.run_seed = world.gather(draw_seed())[0] if self.seed is None else self.seed

    def start(self, learner: Learner, limits: Limits) -> Stream:
        """Seed this rank's random streams and open the stream of batches."""
        if self._refusal is not None and learner.updates == 0:
            raise self._refusal
        seed_globals(derive_seed(self.run_seed, "globals", self.world.rank, learner.updates))
        self.stream = self.open_stream(learner, limits)
        if getattr(learner, "hindsight_goals", 0):
            cast(Any, learner).use_goals(self.goals())
        return self.stream

    def goals(self) -> Goals:
        """Return what the env would pay for other goals, for `hindsight_goals`."""
        if self.eval_maker is None:
            raise UsageError("hindsight_goals needs an env's compute_reward. Give the DataModule an eval_env.")
        access = self.eval_envs(self._eval_count).attributes
        return open_goals(self.eval_maker, self.spaces, access, self.evaluation_envs.values, self._cleanup)

    def batches(self, model: Learner, max_steps: int | None = None) -> Iterator[TensorDict]:
        """Yield a whole run's batches to a plain PyTorch loop, which makes one update with each.

        The model must be built. Rollouts, normalisers, targets and priorities are kept up between batches.
        """
        self.check_serves(model)
        if not hasattr(model, "actors"):
            raise NotBuiltError
        self.join(World())
        try:
            for batch in self.start(model, Limits(max_steps)):
                yield batch
                model.finish_batch(batch)
                if max_steps is not None and model.updates >= max_steps:
                    break
        finally:
            self.close()

    def eval_envs(self, count: int) -> Envs:
        """Return `count` envs for evaluation. They are made once, and checked against the spaces."""
        if self.eval_maker is None:
            raise UsageError("There is no env to evaluate in. Give the DataModule an eval_env.")
        if count not in self._eval_envs:
            with isolated():  # A resumed run makes them at another moment.
                envs = self._eval_envs[count] = self.eval_maker.open(count, self._eval_seed, self._set_up_evaluation)
            self.check_eval_spaces(envs.spaces)
            self.eval_spaces = envs.spaces
        return self._eval_envs[count]

    def _set_up_evaluation(self, envs: Envs) -> None:
        envs.first_number = self.world.rank * envs.num_envs
        set_all(envs.attributes, self.evaluation_envs.values)

    @property
    def _eval_count(self) -> int:
        return min(math.ceil(self.eval_episodes / self.world.size), MOST_EVAL_ENVS)

    def _reach_evaluation(self, needed: bool) -> Access | None:
        if needed and not self._eval_envs:
            self.eval_envs(self._eval_count)
        return JoinedAccess([envs.attributes for envs in self._eval_envs.values()]) if self._eval_envs else None

    def env_controls(self) -> dict[str, EnvControl]:
        """Return all that keep values from `set_attr`, under the names that a checkpoint has them by."""
        return {"evaluation": self.evaluation_envs}

    def check_eval_spaces(self, spaces: Spaces) -> None:
        """Refuse an evaluation env that the policy cannot act in."""
        self.spaces.check_fits(spaces, "the training data", "the evaluation env")

    @property
    def _eval_seed(self) -> int:
        return derive_seed(self.run_seed, self._episodes_for, self.world.rank)

    def _actors_for(self, learner: Learner, envs: Envs) -> Actors:
        return learner.actors if envs.spaces == self.spaces else learner.actors.for_team(envs.spaces)

    def evaluate(self, learner: Learner, settings: Sequence[Mapping[str, float]] = ({},)) -> list[list[Episode]]:
        """Play `eval_episodes` deterministic episodes for each choice of settings, shared among the ranks.

        Every call starts from the same states, which training never sees. `Trainer.test` has others again.
        """
        share = int(shares(self.eval_episodes, self.world.size)[self.world.rank])
        envs = self.eval_envs(self._eval_count * len(settings))
        self.evaluation_envs.check_count(envs.attributes.count)
        actors = self._actors_for(learner, envs)
        with blaming_divergence(learner):
            if len(settings) > 1 and envs.num_envs == share * len(settings):
                each = {name: [chosen[name] for chosen in settings for _ in range(share)] for name in settings[0]}
                played = play(envs, actors, envs.num_envs, self._eval_seed, learner.device, settings=each)
                own = [played[start : start + share] for start in range(0, len(played), share)]
            else:
                own = [play(envs, actors, share, self._eval_seed, learner.device, settings=x) for x in settings]
        results = [
            [episode for rank in ranks for episode in rank] for ranks in zip(*self.world.gather(own), strict=True)
        ]
        if self.world.rank == 0:
            warn_of_missing_infos(envs, results[0])
        return results

    def play_episode(self, learner: Learner, number: int) -> dict[str, Any]:
        """Play one deterministic episode, and return its steps: as one dict of arrays, or one for each named agent."""
        envs, seed = self.eval_envs(1), derive_seed(self.run_seed, "prediction", number)
        first, envs.first_number = envs.first_number, number  # So that the seats of a game are taken in turn.
        try:
            (agents,) = record_agents(envs, self._actors_for(learner, envs), 1, seed, device=learner.device)
        finally:
            envs.first_number = first
        episodes = {name: as_arrays_by_role(episode) for name, episode in agents.items()}
        return episodes if self.spaces.multi_agent else episodes[""]

    def close(self) -> None:
        """Release every env and process."""
        if self.stream is not None:
            self.stream.close()
        self._cleanup.close()
        while self._eval_envs:
            self._eval_envs.popitem()[1].close()

    def setup(self, stage: str) -> None:
        self.stream, self._episodes_for = None, "test" if stage == "test" else "evaluation"
        self.join(world_of(self.trainer) if self.trainer else World())
        if self.eval_maker is not None:  # A faulty evaluation env is found now, not after the first epoch.
            self._check_envs()

    def _check_envs(self) -> None:
        """Make the envs once. Whether a refused wrapper is fatal depends on a checkpoint that is not yet known."""
        try:
            self.eval_envs(1)
        except RefusedWrapperError as refusal:
            self._refusal = refusal
            self.keep_refused_wrappers()
            with warnings.catch_warnings(action="ignore"):
                self.eval_envs(1)
        with closing(self._eval_envs.pop(1)) as envs:
            known = [f"eval/{name}" for name in (*metric_names(envs), "normalized_score")]
            self._reward_wrappers = envs.reward_wrappers
        if self.best_metric and self.best_metric not in known:
            raise UsageError(
                f"best_metric is {self.best_metric!r}, which an evaluation does not log."
                f"{suggestion(self.best_metric, known)} An entry of info must be in info_keys too."
            )

    def keep_refused_wrappers(self) -> None:
        """Make envs as for a policy that was trained in them."""
        self.eval_maker = self.eval_maker and replace(self.eval_maker, already_trained=True)

    def train_dataloader(self) -> TrainingBatches:
        if self.trainer is None:
            raise UsageError("Without a Trainer, iterate over data.batches(model).")
        return TrainingBatches(self, self.trainer)

    def val_dataloader(self) -> Tensor:
        return torch.zeros(1, 1)  # One validation step plays all the episodes. `self.log` asks its batch for a size.

    def test_dataloader(self) -> Tensor:
        return self.val_dataloader()

    def predict_dataloader(self) -> range:
        return range(self.world.rank, self.eval_episodes, self.world.size)  # The numbers of this rank's episodes.

    def transfer_batch_to_device(self, batch: object, device: object, dataloader_idx: int) -> Any:
        """Leave batches where they are: every stream makes them on the learner's device."""
        return batch

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        self.close()
