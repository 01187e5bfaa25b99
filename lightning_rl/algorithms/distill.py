"""Learning from a teacher at the states that the student visits, as in DAgger (Ross et al., 2011)."""

import os
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.imitation import deviation_fit, imitation_loss
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.teachers import FunctionTeacher, open_teacher
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.arguments import unsaved
from lightning_rl.data.learner import Run
from lightning_rl.envs.roles import pinned
from lightning_rl.errors import UsageError
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.modes import full_precision
from lightning_rl.policy import Actors, StochasticActor
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import moved, send
from lightning_rl.training.optimizers import ScheduleName

FIRST_STD = 0.5
FOR_CRITICS = (
    *("gamma", "n_steps", "tau", "target_interval", "prioritized", "handover_updates", "hindsight_goals"),
    *("normalize_rewards", "center_rewards"),
)


class Distill(OffPolicyAlgorithm):
    """A student acts, and learns what a teacher would have done at each of its steps. PPO and SAC can start from it.

    It takes the arguments of `OffPolicyAlgorithm` that concern the replay and the actor. A batch's "action" is the
    teacher's.

    Args:
        teacher: A checkpoint, a model, a `Policy`, or a function from one observation to an action or its import path.
            It sees the privileged parts too. Only training needs it.
        actor: The student's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        lr: The learning rate.
        schedule: How the learning rate falls over the run.
        updates_per_frame: Updates for each frame that a device collects.
        rollout_steps: Steps per env between two rounds of updates.
        max_grad_norm: The gradient is scaled down to this norm.
        weight_decay: AdamW's weight decay.
    """

    compile_safe = True
    mixed_actions = True
    default_num_envs = 8
    for_other_agents = "MAPPO"

    def __init__(
        self,
        teacher: str | Callable[..., Any] | None = None,
        actor: Network | nn.Module | None = None,
        lr: float = 1e-3,
        schedule: ScheduleName = "cosine",
        updates_per_frame: float = 0.25,
        rollout_steps: int | None = 8,
        max_grad_norm: float | None = 1.0,
        weight_decay: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            lr=lr,
            schedule=schedule,
            updates_per_frame=updates_per_frame,
            rollout_steps=rollout_steps,
            max_grad_norm=max_grad_norm,
            weight_decay=weight_decay,
            **kwargs,
        )
        if not (teacher is None or callable(teacher) or isinstance(teacher, str | os.PathLike)):
            raise UsageError(f"teacher must be a checkpoint, a policy or a function, not {teacher!r}.")
        self.arguments["teacher"] = pinned(teacher)
        self.actor_network = self.choose_network("actor", actor, MLP((128, 128)))
        self.normalize_rewards = False
        self.warn_unused(FOR_CRITICS, "for a student, which learns from no reward")

    def describe(self) -> dict[str, Any]:
        """Leave out a teacher that a checkpoint cannot name, so that the student loads without it."""
        description = super().describe()
        teacher = description["init_args"].get("teacher")
        if isinstance(teacher, dict) or unsaved(teacher):
            description["init_args"]["teacher"] = None
        return description

    def description(self) -> State:
        return super().description() | {"imitates": True}

    def build_networks(self, spaces: Spaces) -> None:
        actor = StochasticActor(spaces.groups[0], self.actor_network, initial_std=FIRST_STD, **self.actor_options)
        self.actors = Actors([actor])

    def begin(self, run: Run) -> None:
        if not run.num_envs:
            raise UsageError("Distill's student acts in an env. Pass a RolloutDataModule, or use BC for a log.")
        if self.arguments["teacher"] is None:
            raise UsageError("Distill needs a teacher: a checkpoint, a policy or a function. Give it as teacher.")
        self._teacher = open_teacher(self.arguments["teacher"], self.spaces, run.num_envs, self.device)
        super().begin(run)

    def store(self, rollout: TensorDict) -> TensorDict:
        """Put the teacher's actions in the place of the student's. A function reads the rollout where it was made."""
        if not isinstance(self._teacher, FunctionTeacher):
            rollout = moved(rollout, self.device)
        with torch.no_grad(), full_precision(self.device):
            actions, state = self._teacher.label(rollout, self.carry.get("teacher"))
        rollout["action"] = send(actions, rollout["is_init"].device)
        if state is not None:
            self.carry["teacher"] = state
        return super().store(rollout)

    def group_loss(self, actor: StochasticActor, critics: None, step: Transitions) -> Tensor:
        policy = actor.distribution_of(step.outputs(actor.tower), step.data)
        loss = imitation_loss(policy, step.data["action"], step.mask, self.record)
        self.record({"loss/imitation": loss})
        return loss + deviation_fit(policy, step.data["action"], step.mask)
