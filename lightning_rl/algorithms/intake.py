"""How a replay algorithm takes in its experience: the rollouts of an env, a log, or both."""

import math
import warnings
from typing import TYPE_CHECKING

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from tensordict import TensorDict

from lightning_rl.algorithms.critics import add_critic_states
from lightning_rl.algorithms.pacing import Pace, default_prefill
from lightning_rl.algorithms.samplers import load_samplers, open_log, open_replay
from lightning_rl.data.learner import Run
from lightning_rl.datasets.selection import require_order
from lightning_rl.errors import UsageError
from lightning_rl.replay.hindsight import with_achieved_goals
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm

ONLINE_ARGUMENTS = (
    *("updates_per_frame", "rollout_steps", "prefill_frames", "replay_size", "replay_storage", "noise", "noise_std"),
    *("epsilon_start", "epsilon_end", "epsilon_frames", "epsilon_decay"),
)


def begin_online(model: "OffPolicyAlgorithm", run: Run) -> None:
    """Settle the defaults that follow from the run's length, and open an empty replay."""
    total = run.total or math.inf
    if (model.prefill_frames or 0) >= total:
        raise UsageError(f"prefill_frames ({model.prefill_frames}) takes up the whole run of {total} frames. Lower it.")
    model.settled.setdefault("prefill_frames", default_prefill(run.total))
    model.settled.setdefault("epsilon_frames", max(1, (run.total or 50_000) // 5))
    if not any(hasattr(actor, "epsilon") for actor in model.actors):
        model.warn_unused(("epsilon_start", "epsilon_end"), "for an actor that explores by itself")
    model.settled["stored_frames"] = 0
    model.replay = open_replay(model, run)


def pace_of(model: "OffPolicyAlgorithm") -> Pace:
    """Return the pace of the run that `begin_online` began."""
    prefill = model.settled["prefill_frames"] if model.prefill_frames is None else model.prefill_frames
    return Pace(model.updates_per_frame, prefill, model.run.world.size, model.run.total)


def begin_offline(model: "OffPolicyAlgorithm") -> None:
    """Drop an earlier run's replay, and warn of what does not suit a log alone."""
    vars(model).pop("replay", None)
    model.warn_unused(ONLINE_ARGUMENTS, "while it learns from a log alone")
    if model.diverges_offline:
        safe = "IQL or TD3BC" if model.spaces.groups[0].action.continuous else "IQL"
        rank_zero_warn(
            f"{type(model).__name__} is known to diverge on a log alone: it values actions that the log never "
            f"tried, and nothing corrects it. Watch whether train/q outgrows every possible return, or use {safe}."
        )


def take_log(model: "OffPolicyAlgorithm", split: TrainingSplit) -> None:
    """Open logged episodes for sampling, and take their statistics unless some came with saved weights."""
    data = split.data
    if model.hindsight_goals:
        require_order(data, "hindsight_goals")
    if model.diverges_offline and split.group.masked and data.checked and data.masks is None:
        raise UsageError(
            f"{data.source}: it has no masks, but the env does, so {type(model).__name__} would bootstrap from illegal "
            "actions. Log them as action_mask, as collect does, or use IQL, which values only the logged actions."
        )
    model.log_sampler = open_log(model, split)
    for note in model.log_sampler.data.ending_notes:
        rank_zero_info(f"{split.data.source}: {note}")
    if model.normalize_rewards and model.reward_unit == 0:
        model.reward_unit.fill_(split.reward_size() or 1.0)
    if model.value_head is not None:
        model.value_head.cover_log(split, model.gamma)
    encoder = model.actors[0].encoder
    if encoder.moments is not None and encoder.moments.count == 0:
        for observation in model.log_sampler.every_observation(model.device):
            encoder.update(observation)
            if model.hindsight_goals:
                encoder.update(with_achieved_goals(observation))


def observe(model: "OffPolicyAlgorithm", rollout: TensorDict, critics_remember: bool) -> None:
    """Add a rollout to the observation statistics, and add the states of critics with memory to the rollout."""
    if model.scaling == "running":
        model.actors.update_statistics(rollout, model.run.world)
        if model.hindsight_goals:
            relabelled = {**rollout, "observation": with_achieved_goals(rollout["observation"])}
            model.actors.update_statistics(relabelled, model.run.world)
    if critics_remember:
        add_critic_states(model, rollout)


def store(model: "OffPolicyAlgorithm", rollout: TensorDict) -> tuple[int, int]:
    """Add a rollout to the replay, and return the frames that all ranks had stored before it and after."""
    if model.value_head is not None:
        model.value_head.cover_rollout(model, rollout)
    model.replay.extend(rollout)
    before = model.settled["stored_frames"]
    if model.normalize_rewards and not before:  # With no log it is 1, and stays so when one comes later.
        model.reward_unit.masked_fill_(model.reward_unit == 0, 1.0)
    after = model.settled["stored_frames"] = before + rollout.numel() * model.run.world.size
    return before, after


def restore(model: "OffPolicyAlgorithm", state: State | None) -> None:
    """Load a checkpoint's replay, or else say that it will be filled again."""
    if not load_samplers(model, state):
        model.settled["stored_frames"] = 0
        if model.run.world.rank == 0:
            warnings.warn(
                "The replay that belongs to this checkpoint is missing or damaged. It is refilled with "
                f"{pace_of(model).prefill} frames from the present policy before training goes on.",
                stacklevel=1,
            )
