"""What the online and offline DataModules share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import lightning as L
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_rl.arguments import Configurable, argument_defaults, hide_secrets, to_plain, unsaved
from lightning_rl.data.checksums import VERSION, contents
from lightning_rl.data.env_control import EnvControl, open_goals
from lightning_rl.data.evaluation import Evaluator
from lightning_rl.data.learner import Learner, Limits, Player, Run, blaming_divergence
from lightning_rl.data.streams import Stream
from lightning_rl.distributed import World
from lightning_rl.envs.episodes import Episode, as_info_keys
from lightning_rl.envs.goals import Goals
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import RefusedWrapperError, UsageError, check_choice, check_count, suggestion
from lightning_rl.internals import own_limit
from lightning_rl.memory import require_episodes
from lightning_rl.seeding import derive_seed, draw_seed, seed_globals
from lightning_rl.spaces import Spaces

# More batches than any epoch has.
LENGTH_BOUND = 2**31 - 1


def world_of(trainer: L.Trainer) -> World:
    """Return this process's place among the Trainer's ranks."""
    return World(trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device))


def limits_of(trainer: L.Trainer) -> Limits:
    """Return the limits that were set on the Trainer."""
    return Limits(own_limit(trainer, "max_steps"), own_limit(trainer, "max_epochs"), trainer.accumulate_grad_batches)


class TrainingBatches(IterableDataset):
    """What Lightning iterates over: the model's loop, whichever that is by the time of the first batch.

    A bare `IterableDataset` serves, because a `DataLoader` would draw from the global random generator.
    """

    def __init__(self, data: "ExperienceDataModule", trainer: L.Trainer) -> None:
        self.data = data
        self.trainer = trainer

    def __iter__(self) -> Iterator[TensorDict]:
        learner = cast(Learner, self.trainer.lightning_module)
        yield from learner.training_batches(self.data, limits_of(self.trainer))
        self.trainer.should_stop = True

    def __len__(self) -> int:
        """Return a bound. Without a length Lightning would fetch ahead, and so collect with old weights."""
        return LENGTH_BOUND


class ExperienceDataModule(Configurable, L.LightningDataModule, ABC):
    """Describes the spaces, and owns the envs and the logs that a run learns from and is scored in.

    Attributes:
        evaluator: Plays the evaluation episodes.
        stream: The stream of the run in progress, or of the last one.
        run_seed: The run's seed, which is `seed` if that is given.
        fixed_arguments: Arguments that a run's saved state depends on, and which a resumed run cannot change.
        noted_arguments: Arguments whose change a resumed run warns of.
        has_clients: Whether it is for a federation.
        has_log: Whether a run is given logged episodes.
    """

    fixed_arguments: tuple[str, ...] = ()
    noted_arguments: tuple[str, ...] = ()
    has_clients = False
    has_log = False
    compile_safe = True
    every_update = False

    def __init__(
        self,
        seed: int | None,
        eval_maker: EnvMaker | None,
        eval_episodes: int,
        info_keys: Sequence[str] = (),
        best_metric: str | None = None,
        best_mode: str = "max",
        only_env: bool = False,
    ) -> None:
        super().__init__()
        self.seed = None if seed is None else check_count("seed", seed, low=0)
        self.info_keys = list(as_info_keys(info_keys))
        self.eval_episodes = check_count("eval_episodes", eval_episodes)
        require_episodes(self.eval_episodes, "eval_episodes")
        self.best_metric = best_metric and f"eval/{str(best_metric).removeprefix('eval/')}"
        self.best_mode = check_choice("best_mode", best_mode, ("max", "min"))
        if best_metric and eval_maker is None:
            raise UsageError("best_metric is measured in the evaluation env, and there is none. Leave it out.")
        eval_maker = eval_maker and replace(eval_maker, info_keys=self.info_keys)
        self.evaluator = Evaluator(eval_maker, self.eval_episodes, self._check_eval_spaces, only_env)
        self.evaluation_envs = self.evaluator.control
        self.run_seed = self.seed or 0
        self.world = World()
        self.stream: Stream | None = None
        self._episodes_for = "evaluation"
        self._refusal: RefusedWrapperError | None = None
        self._cleanup = ExitStack()

    @property
    @abstractmethod
    def spaces(self) -> Spaces:
        """The observations, actions and agents, as `model.build` takes them."""

    @property
    def monitor(self) -> tuple[str, str]:
        """The metric that picks the best checkpoint, and whether its "max" or "min" is best."""
        return self.best_metric or "eval/return", self.best_mode

    @property
    def reference_returns(self) -> Sequence[float] | None:
        """The returns that count as a normalised score of 0 and of 100, if any are known."""
        return None

    @abstractmethod
    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        """Make a `Run` from `run_seed` and `world`, call `learner.begin` with it, and return its stream."""

    def planned_run(self, learner: Learner, limits: Limits) -> Run | None:
        """Return the run that `open_stream` will make, if its rounds can be counted before it starts."""
        return None

    def identity(self) -> dict[str, Any]:
        """Return the `fixed_arguments`, and whatever else tells this data from other data, as plain values."""
        arguments = argument_defaults(type(self)) | self.arguments
        chosen = {x: arguments[x] for x in (*self.fixed_arguments, *self.noted_arguments) if x in arguments}
        plain = to_plain(chosen)
        opaque = {name: value for name, value in chosen.items() if unsaved(plain[name])}
        if self.evaluator.reward_wrappers:  # What a return counts depends on them.
            plain["reward_wrappers"] = list(self.evaluator.reward_wrappers)
        return plain | {f"the checksum of {name} {VERSION}": contents(value) for name, value in opaque.items()}

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers get, without any secrets that a subclass has saved among them."""
        return hide_secrets(super().hparams_initial)

    def prepare_for(self, learner: Learner) -> None:
        """Get ready for an algorithm, before its networks are built."""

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
        self.evaluator.join(world)
        self.run_seed = world.gather(draw_seed())[0] if self.seed is None else self.seed

    def take_seed(self, seed: int) -> None:
        """Go on with the seed of an earlier run, unless one was given."""
        if self.seed is None:
            self.run_seed = seed

    def fix_seed(self, seed: int) -> None:
        """Use this seed, whichever was given."""
        self.seed = self.run_seed = seed

    def start(self, learner: Learner, limits: Limits) -> Stream:
        """Seed this rank's random streams, begin the learner's run, and return its stream."""
        if self._refusal is not None and learner.updates == 0:
            raise self._refusal
        seed_globals(derive_seed(self.run_seed, "globals", self.world.rank, learner.updates))
        self.stream = self.open_stream(learner, limits)
        if learner.needs_goals:
            learner.use_goals(self.goals())
        return self.stream

    def drop_stream(self) -> None:
        """Release the run's envs, and forget that it started."""
        try:
            self.close()
        finally:
            self.stream = None

    def goals(self) -> Goals:
        """Return what the env would pay for other goals, for `hindsight_goals`."""
        evaluator = self.evaluator
        if evaluator.maker is None:
            raise UsageError("hindsight_goals needs an env's compute_reward. Give the DataModule an eval_env.")
        access = evaluator.envs().attributes
        return open_goals(evaluator.maker, self.spaces, access, evaluator.control.values, self._cleanup)

    def batches(self, model: Learner, max_steps: int | None = None) -> Iterator[TensorDict]:
        """Yield a whole run's batches to a plain PyTorch loop, which makes one update with each.

        The model must be built. Rollouts, normalisers, targets and priorities are kept up between batches.
        """
        self.join(World())
        try:
            yield from model.batches_for_own_loop(self, max_steps)
        finally:
            self.close()

    # Evaluation.

    def env_controls(self) -> dict[str, EnvControl]:
        """Return all that keep values from `set_attr`, under the names that a checkpoint has them by."""
        return {"evaluation": self.evaluation_envs}

    def _check_eval_spaces(self, spaces: Spaces) -> None:
        self.spaces.check_fits(spaces, "the training data", "the evaluation env")

    def evaluate(
        self, learner: Player, settings: Sequence[Mapping[str, float]] = ({},), others: Sequence[int] = ()
    ) -> list[list[Episode]]:
        """Play `eval_episodes` deterministic episodes for each choice of settings.

        Every call starts from the same states, which training never sees. `Trainer.test` has others again.

        Args:
            others: Numbers that pick other states.
        """
        seed = derive_seed(self.run_seed, self._episodes_for, self.world.rank, *others)
        with blaming_divergence(learner):
            return self.evaluator.play(learner.actors, seed, learner.device, settings)

    def play_episode(self, learner: Player, number: int) -> dict[str, Any]:
        """Play an episode of `Trainer.predict`, and return its steps."""
        seed = derive_seed(self.run_seed, "prediction", number)
        return self.evaluator.record(learner.actors, seed, learner.device, number)

    def _check_envs(self) -> None:
        """Make the envs once. Whether a refused wrapper is fatal depends on a checkpoint that is not yet known."""
        try:
            names = self.evaluator.try_envs()
        except RefusedWrapperError as refusal:
            self._refusal = refusal
            self.keep_refused_wrappers()
            with warnings.catch_warnings(action="ignore"):
                names = self.evaluator.try_envs()
        known = [f"eval/{name}" for name in (*names, "normalized_score")]
        if self.best_metric and self.best_metric not in known:
            raise UsageError(
                f"best_metric is {self.best_metric!r}, which an evaluation does not log."
                f"{suggestion(self.best_metric, known)} An entry of info must be in info_keys too."
            )

    def keep_refused_wrappers(self) -> None:
        """Make envs as for a policy that was trained in them."""
        self.evaluator.keep_refused_wrappers()

    def close(self) -> None:
        """Release every env and process."""
        if self.stream is not None:
            self.stream.close()
        self._cleanup.close()
        self.evaluator.close()

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        self.stream = None
        self._episodes_for = "test" if stage == "test" else "evaluation"
        self.join(world_of(self.trainer) if self.trainer else World())
        if self.evaluator.maker is not None:  # A faulty evaluation env is found now, not after the first epoch.
            self._check_envs()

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
        """Leave batches where they are: the learner makes them on the learner's device."""
        return batch

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        self.close()
