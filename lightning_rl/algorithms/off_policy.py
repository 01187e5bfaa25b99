"""The base of the algorithms that learn from a replay."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean, window_priority
from lightning_rl.networks.encoder import SCALINGS, Inputs, Scaling
from lightning_rl.networks.target import Target
from lightning_rl.policy.exploration import Decay, Epsilon
from lightning_rl.replay.buffer import Replay, Window, replay_layout
from lightning_rl.replay.reader import BatchReader
from lightning_rl.replay.storage import PLACES, Place, allocate, row_bytes
from lightning_rl.tensors import Key, to_tensordict

DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES = 1_000_000, 2**31
DEFAULT_SEQUENCE_BATCH = 32


class OffPolicyAlgorithm(Algorithm):
    """Stores each rollout, then trains on samples. A subclass makes its networks and `targets`, and has a `loss`.

    Args:
        gamma: The discount.
        batch_size: Transitions per update and device, or windows with memory. By default 128, or 32 windows.
        updates_per_frame: Updates for each frame that a device collects; 0.25 is one every four frames.
        rollout_steps: Steps per env between two rounds of updates. By default the fewest that earn an update.
        prefill_frames: Frames of random actions before the first update. By default 1000, or a quarter of a short run.
        n_steps: The rewards that are summed before bootstrapping.
        tau: The share by which target networks move after each update.
        target_interval: If set, targets are copied whole after this many updates, and `tau` is not used.
        epsilon_start: The probability of a random action after the prefill.
        epsilon_end: The floor that it falls to.
        epsilon_frames: The frames that it takes to fall. By default a fifth of the run.
        epsilon_decay: "linear" or "exponential".
        replay_size: Steps kept per device. By default a million, or as many as 2 GiB hold.
        replay_storage: In "memory", on the training "device", or in "memmap" files.
        replay_folder: Where "memmap" files go; by default the temporary folder.
        sequence_length: With memory, the steps of a window that are learned from.
        burn_in: With memory, the steps before those, which refresh the stored state.
        prioritized: Whether to sample in proportion to `error ** priority_alpha`.
        priority_alpha: See `prioritized`.
        priority_beta: The first exponent of the importance weights. It rises to 1 over the run.
        priority_mix: A window's error is this share of its largest error, and the rest its mean error.
        observation_scaling: By the space's finite "bounds", by "running" statistics, or "none".
    """

    off_policy = True
    for_other_agents = "MADDPG, VDN or MAPPO"
    fixed_arguments = (*Algorithm.fixed_arguments, "replay_size", "prioritized", "sequence_length", "burn_in")
    share_parameters, agent_ids = True, False
    targets: Any
    replay: Replay

    def __init__(
        self,
        gamma: float = 0.99,
        batch_size: int | None = None,
        updates_per_frame: float = 1.0,
        rollout_steps: int | None = None,
        prefill_frames: int | None = None,
        n_steps: int = 1,
        tau: float = 0.01,
        target_interval: int | None = None,
        epsilon_start: float = 0.0,
        epsilon_end: float = 0.0,
        epsilon_frames: int | None = None,
        epsilon_decay: Decay = "linear",
        replay_size: int | None = None,
        replay_storage: Place = "memory",
        replay_folder: str | None = None,
        sequence_length: int = 8,
        burn_in: int = 4,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        priority_mix: float = 0.9,
        observation_scaling: Scaling = "bounds",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.batch_size = optional(check_count, "batch_size", batch_size)
        self.updates_per_frame = check_positive("updates_per_frame", updates_per_frame)
        self.rollout_steps = optional(check_count, "rollout_steps", rollout_steps)
        self.prefill_frames = None if prefill_frames is None else check_count("prefill_frames", prefill_frames, low=0)
        self.n_steps = check_count("n_steps", n_steps)
        self.tau = check_positive("tau", tau, high=1)
        self.target_interval = optional(check_count, "target_interval", target_interval)
        self.epsilon = Epsilon(epsilon_start, epsilon_end, epsilon_decay)
        self.epsilon_frames = optional(check_count, "epsilon_frames", epsilon_frames)
        self.replay_size = optional(check_count, "replay_size", replay_size)
        self.replay_storage, self.replay_folder = check_choice("replay_storage", replay_storage, PLACES), replay_folder
        self.sequence_length = check_count("sequence_length", sequence_length)
        self.burn_in = check_count("burn_in", burn_in, low=0)
        self.prioritized = prioritized
        self.priority_alpha = check_number("priority_alpha", priority_alpha, 0, 1)
        self.priority_beta = check_number("priority_beta", priority_beta, 0, 1)
        self.priority_mix = check_number("priority_mix", priority_mix, 0, 1)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)

    @property
    def actor_options(self) -> dict[str, Any]:
        """The arguments that every `NetworkActor` of this model takes."""
        return {"scaling": self.scaling, "shared": self.share_parameters, "agent_ids": self.agent_ids}

    def memories(self) -> dict[Key, tuple[int, ...]]:
        """Return the key and shape of each recurrent state that the replay stores."""
        sizes = {actor.group: actor.tower.state_size for actor in self.actors}
        return {group.key("actor_state"): (*group.agent_shape, size) for group, size in sizes.items() if size}

    def begin(self, run: Run) -> None:
        super().begin(run)
        total = run.total or math.inf
        if (self.prefill_frames or 0) >= total:
            raise UsageError(
                f"prefill_frames ({self.prefill_frames}) takes up the whole run of {total} frames. Lower it."
            )
        self.settled.setdefault("prefill_frames", int(min(1000, total / 4)))
        self.settled.setdefault("epsilon_frames", max(1, (run.total or 50_000) // 5))
        self.settled["stored_frames"] = 0
        layout = replay_layout(self.spaces, memories := self.memories())
        window = Window(self.gamma, self.n_steps, *((self.sequence_length, self.burn_in) if memories else ()))
        size = self.replay_size or min(DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES // row_bytes(layout))
        reach = window.burn_in + window.length + window.n_steps + self.spaces.groups[0].frame_stack
        if size < (least := 2 * (self.rollout_size().steps + reach) * run.num_envs):
            raise UsageError(
                f"A replay of {size} steps is too small for these rollouts. Set replay_size to at least {least}."
            )
        storage = allocate(layout, size - size % run.num_envs, self.replay_storage, self.device, self.replay_folder)
        self.replay = Replay(self.spaces, storage, run.num_envs, window, self.prioritized)

    def rollout_size(self) -> RolloutSize:
        return RolloutSize(
            steps=self.rollout_steps or math.ceil(1 / (self.updates_per_frame * self.run.num_envs) - 1e-9)
        )

    @property
    def _prefill(self) -> int:
        return self.settled["prefill_frames"] if self.prefill_frames is None else self.prefill_frames

    def before_rollout(self) -> None:
        decayed = (self.frames - self._prefill) / (self.epsilon_frames or self.settled["epsilon_frames"])
        epsilon = 1.0 if decayed < 0 else self.epsilon(decayed)
        for actor in self.actors:
            actor.epsilon.fill_(epsilon)

    def observe(self, rollout: TensorDict) -> None:
        """Take in a rollout before it is stored: update statistics, and add the states of critics with memory."""
        if self.scaling == "running":
            self.actors.update_statistics(rollout, self.run.world)

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Store the rollout, and work out the updates that it earns, which are the same on every rank."""
        self.observe(rollout)
        self.replay.extend(rollout)
        before = self.settled["stored_frames"]
        after = self.settled["stored_frames"] = before + rollout.numel() * self.run.world.size
        rate = self.updates_per_frame / self.run.world.size
        due = [math.floor(rate * max(0, frames - self._prefill) + 1e-6) for frames in (before, after)]
        last = self.run.total is not None and self.frames >= self.run.total  # The run must end on a batch.
        if (updates := max(due[1] - due[0], last)) and self.epsilon.start + self.epsilon.end:
            self.tally.add({"train/epsilon": self.actors[0].epsilon.clone()})
        return to_tensordict({("updates",): torch.tensor(int(updates))}, ())

    def batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        size = self.batch_size or (DEFAULT_SEQUENCE_BATCH if self.replay.window.length else 128)
        beta = self.priority_beta + (1 - self.priority_beta) * self.run.progress
        for _ in range(int(experience["updates"])):
            yield self.replay.sample(size, self.run.rng, self.device, beta)

    def reader(self, batch: TensorDict, encode: Callable[[Any], list[Inputs]]) -> BatchReader:
        """Return a `BatchReader` for this model's batches."""
        return BatchReader(batch, self.spaces.groups, encode, self.burn_in)

    def weighted_mean(self, losses: Tensor, mask: Tensor | None, batch: TensorDict) -> Tensor:
        """Average each step's loss, with the importance weights of a prioritised batch."""
        if self.prioritized:
            losses = losses * batch["weight"].view(-1, *[1] * (losses.ndim - 1))
        return masked_mean(losses, mask)

    def record_errors(self, errors: list[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Note each group's values, targets and mask, for the batch's new priorities."""
        if self.prioritized:
            each = [window_priority(value.detach() - target, mask, self.priority_mix) for value, target, mask in errors]
            self.record({"priority": (torch.stack(each).mean(0) + 1e-6) ** self.priority_alpha})

    def after_batch(self, batch: TensorDict) -> None:
        if "priority" in self.recorded:
            self.replay.set_priorities(batch["index"], self.recorded["priority"])

    def after_update(self) -> None:
        if self.target_interval is None or self.updates % self.target_interval == 0:
            self.move_targets(self.tau if self.target_interval is None else 1.0)

    def move_targets(self, share: float) -> None:
        """Move every target network by `share` of the way to the network that it trails."""
        target: Target
        for target in self.targets.values():
            target.follow(share)

    def load_weights(self, checkpoint: Any) -> None:
        super().load_weights(checkpoint)
        self.move_targets(1.0)

    def bulk_state(self) -> dict[str, Any]:
        return self.replay.state_dict()

    def load_bulk_state(self, state: dict[str, Any] | None) -> None:
        found = state is not None and self.replay.fits(state)
        if state is not None and found:
            self.replay.load_state_dict(state)
        if self.run.world.total(not found):
            self.settled["stored_frames"] = 0
            if self.run.world.rank == 0:
                warnings.warn(
                    "The replay that belongs to this checkpoint is missing, or is for other devices or envs. It is "
                    f"refilled with {self._prefill} frames from the present policy before training goes on.",
                    stacklevel=1,
                )
