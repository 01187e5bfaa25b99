"""The base class of every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.algorithms.stepping import ParameterGroups, SteppingModule
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.checkpoints.initial_weights import copy_weights
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.evaluation import summarize
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.errors import NotBuiltError, UsageError, check_number, check_positive
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import Schedule, ScheduleName
from lightning_rl.policy import Actors, Policy
from lightning_rl.spaces import Group, Spaces


class Algorithm(SteppingModule, ABC):
    """An algorithm is its networks, its `loss`, and a way to turn a rollout into batches.

    For each rollout the stream calls `prepare` once and trains on all that `batches` yields, one update a batch.

    Args:
        lr: Adam's learning rate.
        schedule: How the rate falls over the run: "constant", "linear" or "cosine" to 0, or "step".
        warmup: The share of the run over which the rate first rises from 0.
        lr_milestones: The shares of the run at which a "step" schedule multiplies the rate by `lr_factor`.
        lr_factor: See `lr_milestones`.
        max_grad_norm: Each parameter group's gradient is scaled down to this norm. The logged `grad_norm/...`
            percentiles show what is usual.
        weight_decay: AdamW's weight decay.
        compile: Whether to run each whole update as one compiled graph.
        initial_weights: A checkpoint whose weights a new run starts from.

    Attributes:
        carry: Tensors that pass from one rollout to the next on this rank. They are saved with the run.
        settled: Numbers that are worked out when a run starts and must stay the same when it is resumed.
    """

    actors: Actors
    action_kinds: tuple[str, ...] = ("continuous", "discrete")
    multi_agent = False
    off_policy = False
    default_num_envs = 1
    # The algorithms to suggest when this one does not fit the env's agents or actions.
    for_other_agents = "MAPPO, MADDPG or VDN"
    for_other_actions = "PPO"
    fixed_arguments: tuple[str, ...] = ("actor", "critic", "distribution", "observation_scaling", "normalize_values")

    def __init__(
        self,
        lr: float = 3e-4,
        schedule: ScheduleName = "constant",
        warmup: float = 0.0,
        lr_milestones: Sequence[float] = (0.5, 0.75),
        lr_factor: float = 0.1,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        compile: bool = False,
        initial_weights: str | None = None,
    ) -> None:
        super().__init__(
            Schedule(schedule, warmup, lr_milestones, lr_factor),
            None if max_grad_norm is None else check_positive("max_grad_norm", max_grad_norm),
            check_number("weight_decay", weight_decay, 0),
            compile,
        )
        self.lr = check_positive("lr", lr)
        self.initial_weights = initial_weights
        self.carry: dict[str, Tensor] = {}
        self.settled: dict[str, int] = {}

    @abstractmethod
    def build_networks(self, spaces: Spaces) -> None:
        """Make `self.actors`, with one `Actor` for each group, and any other networks."""

    @abstractmethod
    def loss(self, batch: TensorDict) -> Tensor:
        """Return one number to minimise. It depends only on the batch and the model's tensors, and needs no Trainer."""

    def parameter_groups(self) -> ParameterGroups:
        return {"all": (self.parameters(), self.lr)}

    def begin(self, run: Run) -> None:
        """Start training: `run` says how many envs there are. Refuse here what cannot work."""
        self.run = run

    def rollout_size(self) -> RolloutSize:
        """Say how much each env contributes to a rollout."""
        return RolloutSize(steps=128)

    def before_rollout(self) -> None:
        """Set the actors up, such as their exploration, for the coming rollout."""

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Take in a rollout of `[envs, time]` and return what `batches` needs. All lasting changes are made here."""
        return rollout

    def batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        """Yield the batches to train on. Draw only from `self.run.rng` and change nothing: a resume repeats this."""
        yield experience

    def bulk_state(self) -> dict[str, Any] | None:
        """Return this rank's state that is too large for the checkpoint itself, such as a replay."""
        return None

    def load_bulk_state(self, state: dict[str, Any] | None) -> None:
        """Take back `bulk_state` on a resume. It is None if its file is missing."""

    def record(self, values: Mapping[str, Tensor], group: Group | None = None) -> None:
        """Note figures from `loss`. Those with a section, as "loss/actor" has, are averaged and logged."""
        suffix = f"/{group.name}" if group is not None and len(self.spaces.groups) > 1 else ""
        self.recorded.update({name + suffix: x.detach() if x.requires_grad else x for name, x in values.items()})

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        """Return why the algorithm cannot learn in these spaces, or None if it can."""
        if spaces.multi_agent != cls.multi_agent:
            has = f"{len(spaces.agents)} named agents" if spaces.multi_agent else "a single agent"
            return f"{cls.__name__} does not fit an env with {has}. Use {cls.for_other_agents}."
        for group in spaces.groups:
            if (kind := "continuous" if group.action.continuous else "discrete") not in cls.action_kinds:
                return (
                    f"{cls.__name__} cannot learn {kind} actions such as {group.action}. Use {cls.for_other_actions}."
                )
        return None

    def build(self, spaces: Spaces) -> Self:
        """Make the networks for `data.spaces`. Then `loss` and `policy` work, with or without a Trainer."""
        if not isinstance(spaces, Spaces):
            raise UsageError(f"build() takes a DataModule's spaces, not {type(spaces).__name__}: build(data.spaces).")
        if reason := self.misfit(spaces):
            raise UsageError(reason)
        self.build_networks(spaces)
        self.spaces = spaces
        self._modules_list = list(self.modules())
        return self.to(self.device)

    def without_training(self) -> Any:
        """Return a context with no gradients, dropout or BatchNorm updates."""
        return evaluating(self._modules_list)

    def policy(self, deterministic: bool = True) -> Policy:
        """Return a frozen copy of the actors that takes raw observations."""
        if not self.built:
            raise NotBuiltError
        return Policy(self.actors, self.spaces, deterministic, self.device)

    def load_weights(self, checkpoint: PathLike) -> None:
        """Take the actors' weights from another run, which may be of another algorithm or team, and others that fit."""
        if fresh := copy_weights(self, checkpoint):
            rank_zero_info(f"Took the weights in {checkpoint}, except for {', '.join(fresh)}, which start afresh.")

    def start_afresh(self) -> None:
        """Begin a new run with the present weights, or with `initial_weights`."""
        self.frames = self.updates = 0
        self.carry, self.settled = {}, {}
        if self.initial_weights is not None:
            self.load_weights(self.initial_weights)

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        kinds = [cls.__name__ for cls in type(data).__mro__]
        if not isinstance(data, ExperienceDataModule) or (stage == "fit" and self.data_module not in kinds):
            raise UsageError(f"{type(self).__name__} learns from a {self.data_module}. Pass one as the data.")
        super().setup(stage)

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        return summarize(data.evaluate(self)[0], data.eval_spaces)

    def validation_figures(self, data: ExperienceDataModule) -> dict[str, float]:
        figures = super().validation_figures(data)
        recorded = dict(self.recorded)
        if losses := [self.loss(held_out) for held_out in data.validation_batches(self)]:
            figures["loss/validation"] = data.world.mean(torch.stack(losses).mean()).item()
        self.recorded = recorded
        return figures
