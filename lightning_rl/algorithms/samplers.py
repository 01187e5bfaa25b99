"""What a replay algorithm samples from: making it out of the arguments, and saving it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from tensordict import TensorDict

from lightning_rl.data.learner import Run
from lightning_rl.datasets.container import Ending
from lightning_rl.envs.goals import Endings, Goals, InfoEntry
from lightning_rl.errors import UsageError
from lightning_rl.memory import require_memory
from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.hindsight import Hindsight, steps_of, stored_steps
from lightning_rl.replay.log import LogSampler, TrainingSplit
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Mixture, Sampler, Window
from lightning_rl.replay.storage import allocate, replay_layout, row_bytes
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm

DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES = 1_000_000, 2**31


def _window(model: "OffPolicyAlgorithm") -> Window:
    sequence = (model.sequence_length, model.burn_in) if model.memories() else (0, 0)
    return Window(model.gamma, model.n_steps, *sequence, model.uses_next_action)


def _reach(model: "OffPolicyAlgorithm") -> int:
    """Return the number of rows that one sample may touch."""
    window = _window(model)
    return window.burn_in + window.length + window.n_steps + model.spaces.groups[0].frame_stack


def check_sizes(model: "OffPolicyAlgorithm", run: Run) -> None:
    """Refuse a rollout, a sample or a batch that memory cannot hold."""
    window, size = _window(model), row_bytes(replay_layout(model.spaces, model.memories()))
    spans = (("n_steps", window.n_steps), ("sequence_length", window.length), ("burn_in", window.burn_in))
    sizes = [(*max(spans, key=itemgetter(1)), 1), ("batch_size", model.batch_size or 1, _reach(model))]
    if run.num_envs:
        sizes.insert(0, ("rollout_steps", model.rollout_size().steps, run.num_envs))
    for name, count, rows in sizes:
        require_memory(count * rows * size, f"{name}={count:,}", f"Lower {name}.")


def open_replay(model: "OffPolicyAlgorithm", run: Run, infos: Sequence[InfoEntry] = ()) -> Replay:
    """Return an empty replay for this rank's envs, with room for some entries of `info`."""
    layout = replay_layout(model.spaces, model.memories(), infos)
    step_bytes = row_bytes(replay_layout(model.spaces, model.memories()))  # A saved replay may hold other `infos`.
    size = model.replay_size or min(DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES // step_bytes)
    if size < (least := 2 * (model.rollout_size().steps + _reach(model)) * run.num_envs):
        raise UsageError(
            f"A replay of {size} steps is too small for these rollouts. Set replay_size to at least {least}."
        )
    storage = allocate(layout, size - size % run.num_envs, model.replay_storage, model.device, model.replay_folder)
    return Replay(model.spaces, storage, run.num_envs, _window(model), model.prioritized)


def open_log(model: "OffPolicyAlgorithm", split: TrainingSplit) -> LogSampler:
    """Return a sampler of some logged episodes, whose batches are laid out as the model's replay would give them."""
    data = split.data
    if model.hindsight_goals and (split.delayed or (data.terminated & ~data.has_final_observation).any()):
        raise UsageError(
            f"{data.source}: hindsight_goals needs each step's own reward, and the observation that followed it. "
            + ("Leave delayed_rewards off." if split.delayed else "Add the next observations to the log.")
        )
    if split.delayed:  # The last reward is the whole return, so no value follows it.
        data = replace(data, endings=np.full(data.episodes, Ending.TERMINAL))
    return LogSampler(model.spaces, data, split.episodes, _window(model), model.memories(), model.prioritized)


def note_log(model: "OffPolicyAlgorithm", log: LogSampler, goals: Goals) -> None:
    """Learn from a log which goals end an episode. Before any update, refuse one that cannot be relabelled."""
    is_new = model.updates == 0
    if is_new and goals.infos.read:
        raise UsageError(
            f"{log.data.source}: the goal reward of {goals.name} reads {', '.join(goals.infos.read)} from info, which "
            "a log does not hold. Let it use the two goals alone, or set hindsight_goals to 0."
        )
    for steps in stored_steps(log, goals) if is_new or goals.learns_endings else ():
        if is_new:
            goals.require_rewards(steps, str(log.data.source))
        goals.note_endings(steps)


def note_rollout(model: "OffPolicyAlgorithm", rollout: TensorDict, goals: Goals) -> None:
    """Do as `note_log` does, for a rollout."""
    is_new = model.updates == 0
    if is_new or goals.learns_endings:
        steps = steps_of(rollout, goals)
        if is_new:
            goals.require_rewards(steps, goals.name)
        goals.note_endings(steps)


def with_hindsight(model: "OffPolicyAlgorithm", sampler: RowSampler) -> Sampler:
    """Return a sampler that relabels the goals of this one, if the model asks for that."""
    if not model.hindsight_goals:
        return sampler
    assert model.run.goals is not None
    return Hindsight(sampler, model.run.goals, model.hindsight_goals)


def sampler_of(model: "OffPolicyAlgorithm", log_share: float) -> Sampler:
    """Return the model's replay, its log, or a mixture of the two."""
    if model.log_sampler is None:
        return with_hindsight(model, model.replay)
    log = with_hindsight(model, model.log_sampler)
    return Mixture(with_hindsight(model, model.replay), log, log_share) if model.run.num_envs else log


def save_samplers(model: "OffPolicyAlgorithm") -> State | None:
    """Return the replay, and the log's priorities."""
    state = model.replay.state_dict() if model.run.num_envs else {}
    if state and model.run.goals is not None:
        state["endings"] = asdict(model.run.goals.endings)
    priorities = model.log_sampler and model.log_sampler.state_dict()
    return (state | {"log": priorities} if priorities else state) or None


def load_samplers(model: "OffPolicyAlgorithm", state: State | None) -> bool:
    """Undo `save_samplers`. Return False if any rank's replay is lost."""
    if model.log_sampler is not None and not model.log_sampler.load_state_dict((state or {}).get("log")):
        rank_zero_warn("The log's priorities are missing, or are for other episodes. They start afresh.")
    if not model.run.num_envs:
        return True
    found = state is not None and model.replay.fits(state)
    if state is not None and found:
        model.replay.load_state_dict(state)
        if model.run.goals is not None:
            _load_endings(model.run.goals, model.replay, state)
    return not model.run.world.total(not found)


def _load_endings(goals: Goals, replay: Replay, state: State) -> None:
    """Take back what was known of the endings, or learn it from a replay that was saved or dealt out without it."""
    if "endings" in state:
        goals.endings = Endings(**state["endings"])
    elif goals.learns_endings:
        for steps in stored_steps(replay, goals):
            goals.note_endings(steps)
