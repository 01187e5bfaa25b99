"""`compile="auto"`: whether a run is compiled. This depends only on its settings, never on a clock or a cache."""

import math
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Timer

from lightning_rl import internals
from lightning_rl.data.learner import Limits
from lightning_rl.training import hooks
from lightning_rl.training.callback import find_callback
from lightning_rl.training.loop import plan_run

# Rough seconds on one core. The benchmarks of builds and of features measure such figures.
BUILD = 15.0
BUILD_OF_TENSOR = 0.4  # Each trained tensor brings its own products and its own part of the optimiser's step.
SAVED_BY_UPDATE = 1e-3
SAVED_BY_STEP = 1e-4  # Of all envs at once.
SAVED_BY_PRODUCT = 3e-11  # For each weight of a matrix and each step of a batch.
# Beyond this, a build's time and memory grow faster than the graph. With 600 it took over 5 minutes and 5 GB.
MOST_TENSORS = 150


def decide(model: Any, limits: Limits, copies: int = 1) -> tuple[bool, str]:
    """Return whether an algorithm that has begun its run is to compile it, and why.

    Args:
        copies: The number of such runs that one build serves.
    """
    if obstacle := _obstacle(model):
        return False, obstacle
    trained = [each for each in model.parameters() if each.requires_grad]
    if len(trained) > MOST_TENSORS:
        return False, f"its {len(trained):,} tensors of weights would take too long to build"
    updates, steps = _length(model, limits)
    most_batches = model.trainer.limit_train_batches
    if isinstance(most_batches, int) and limits.max_epochs and model.trainer.lightning_module is model:
        updates = min(updates, most_batches * limits.max_epochs)
        steps = 0
    weights = sum(each.numel() for each in trained if each.ndim == 2)
    saved_by_update = SAVED_BY_UPDATE + SAVED_BY_PRODUCT * weights * model.steps_per_batch
    saved = copies * (updates * limits.accumulate * saved_by_update + steps * SAVED_BY_STEP)
    if saved < BUILD + BUILD_OF_TENSOR * len(trained):
        return False, f"its {copies * updates:,} updates are too few to repay a build"
    return True, f"its {copies * updates:,} updates repay the build"


def _obstacle(model: Any) -> str:
    if model.device.type != "cpu":
        return "compiling has not been tested on a real GPU. Try it with compile=True"
    if unsafe := hooks.unsafe_at_every_update(model):
        return hooks.advice(unsafe[0])
    if model.run.num_envs and model.rollout_size().episodes:
        return "batches of whole episodes change their shape"
    if internals.detects_anomalies(model.trainer):
        return "detect_anomaly must see each operation"
    if _most_seconds(model.trainer) < 2 * BUILD:
        return "max_time is too short to repay a build"
    return ""


def _most_seconds(trainer: L.Trainer) -> float:
    timer = find_callback(trainer, Timer)
    remaining = None if timer is None else timer.time_remaining()
    return math.inf if timer is None or remaining is None else remaining + timer.time_elapsed()


def _length(model: Any, limits: Limits) -> tuple[float, float]:
    """Return the run's updates, and the steps of its envs. Where batches cannot be counted, a rollout gives one."""
    run = model.run
    if run.total is None:
        assert limits.max_steps is not None
        return limits.max_steps, 0
    if not run.num_envs:
        return plan_run(run, 1, lambda updates: updates * limits.accumulate, limits).updates, 0
    steps = model.rollout_size().steps
    frames = steps * run.num_envs * run.world.size
    rollouts = math.ceil(run.total / frames)
    batches_of = model.planned_batches(run) or (lambda rollouts: rollouts)
    updates = min(plan_run(run, frames, batches_of, limits).updates, limits.max_steps or math.inf)
    share = updates * limits.accumulate / max(1, batches_of(rollouts))
    return updates, share * rollouts * steps
