"""Behaviour cloning."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.imitation import deviation_fit, imitation_loss
from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.envs.sizes import check_frame_stack, observation_bytes
from lightning_rl.errors import check_choice, check_count, optional
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import SCALINGS, Scaling
from lightning_rl.policy.actors import Actors, StochasticActor
from lightning_rl.policy.history import HistoryActor, WindowActor
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.training.optimizers import ScheduleName

RECURRENT_CONTEXT = 20


class BC(OfflineAlgorithm):
    """Predicts the logged action from the last observations. PPO can start from its actor.

    A recurrent actor reads its last `context_length` observations from an empty state, so they must span all that it
    has to remember. For continuous actions, the policy's standard deviation is fitted to the errors without affecting
    its mean.

    Args:
        actor: The policy's network; two ReLU layers of 256 by default. A `GRU` or an `LSTM` gives it memory.
        context_length: The observations that a feed-forward actor sees side by side, by default 1. With memory, the
            observations that it reads one after another, in training and in acting, by default 20.
        observation_scaling: By the training episodes' statistics ("running"), by the space's "bounds", or "none".
        batch_size: Windows per update and device.
        lr: Adam's learning rate.
        schedule: How the learning rate falls over the run.
    """

    mixed_actions = True
    fixed_arguments = ("actor", "observation_scaling")

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        context_length: int | None = None,
        observation_scaling: Scaling = "running",
        batch_size: int = 256,
        lr: float = 1e-3,
        schedule: ScheduleName = "cosine",
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size, lr=lr, schedule=schedule, **kwargs)
        self.network = self.choose_network("actor", actor, MLP((256, 256)))
        self._context = optional(check_count, "context_length", context_length)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)

    def build_networks(self, spaces: Spaces) -> None:
        group = spaces.groups[0]
        actor: StochasticActor = WindowActor(group, self.network, self._context or RECURRENT_CONTEXT, self.scaling)
        self.recurrent = actor.tower.state_size > 0
        self.context_length = self._context or (RECURRENT_CONTEXT if self.recurrent else 1)
        if self.context_length > 1 and not self.recurrent:
            needed = self.context_length * observation_bytes(spaces)
            check_frame_stack(self.context_length, needed, "context_length")
            actor = HistoryActor(group, self.network, self.context_length, self.scaling)
        self.actors = Actors([actor])

    @property
    def actor(self) -> Any:
        """The one `StochasticActor`."""
        return self.actors[0]

    def description(self) -> State:
        acts_on_whole_episodes = self.recurrent and self.actor.length is None
        return super().description() | {"acts_on_windows": not acts_on_whole_episodes}

    def read_description(self, description: State) -> None:
        """Let a stored actor with memory that acted on whole episodes go on doing so."""
        if self.recurrent:
            self.actor.set_length(self.context_length if description["acts_on_windows"] else None)

    def adapt(self, split: TrainingSplit) -> None:
        encoder = self.actor.encoder
        if encoder.is_fresh:
            for windows in split.every_window(1 if self.recurrent else self.context_length, self.device):
                encoder.update(self._steps(windows)["observation"])

    def _steps(self, windows: TensorDict) -> dict[str, Any]:
        """Return the steps to predict, as the actor takes them: all with memory, and otherwise each window's last."""
        steps = {key: windows[key] for key in ("observation", "action", "mask", "action_mask") if key in windows}
        if self.recurrent:
            state = windows["mask"].new_zeros(len(windows), 1, self.actor.tower.state_size).float()
            return steps | {"actor_state": state, "is_init": windows["timestep"] == 0}
        if self.context_length > 1:
            last = {key: values[:, -1] for key, values in steps.items() if key != "observation"}
            return last | {"observation": self.actor.stack(steps["observation"])}
        return steps

    def loss(self, batch: TensorDict) -> Tensor:
        steps = self._steps(batch)
        policy = self.actor.distribution(self.actor.encoder(steps["observation"]), steps)
        loss = imitation_loss(policy, steps["action"], steps["mask"], self.record)
        return loss + deviation_fit(policy, steps["action"], steps["mask"])
