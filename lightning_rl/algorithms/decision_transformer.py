"""Decision Transformer (Chen et al., 2021).

Where all rewards come at the end, each episode's return is first spread over its steps. A step's reward is estimated as
a linear function of its observation and action, which is fitted to the returns alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.algorithms.imitation import imitation_loss
from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.datasets import Trajectories
from lightning_rl.datasets.selection import rows_of
from lightning_rl.datasets.windows import Windows
from lightning_rl.errors import (
    NotBuiltError,
    UsageError,
    check_choice,
    check_count,
    check_number,
    check_positive,
    optional,
)
from lightning_rl.functional.regression import ridge
from lightning_rl.memory import require_weights
from lightning_rl.networks.encoder import SCALINGS, Scaling
from lightning_rl.networks.feedforward import ACTIVATIONS
from lightning_rl.networks.transformer import CausalTransformer
from lightning_rl.policy import Actors, Policy
from lightning_rl.policy.decision import DecisionActor
from lightning_rl.policy.reachable import Reachable, as_vectors, nearby_returns
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import as_tensors

# A target that is out of reach from more than this share of the log's starts is warned of before training.
MOST_OUT_OF_REACH = 0.25
MOST_COMPARED_STARTS = 500


class DecisionTransformer(OfflineAlgorithm):
    """Predicts logged actions from the return that followed them, and is then asked for a return.

    Where the start decides much of the return, the log's best return cannot be reached from most starts, and asking for
    it can make the policy worse than the log. So a target is compared with the fifth of the episodes whose first
    observations are nearest, and is far beyond them if it passes their best return by their standard deviation plus 5%.
    Training warns if that holds for more than a quarter of the log's starts. A checkpoint holds no rows of the log,
    only a linear function of the start that lies above those limits, and a `Policy` warns at the first episode whose
    target passes it.

    Args:
        context_length: The steps that the transformer sees.
        target_returns: The returns to ask for in evaluation, each logged apart. The first is the policy's default and
            picks the best checkpoint. By default the best training return, then the one halfway to the worst.
        return_scale: Returns-to-go are divided by this. By default their root mean square in the training episodes.
        hidden_size: The width of the tokens.
        num_layers: The number of transformer blocks.
        num_heads: Attention heads per block.
        activation: "relu", "tanh", "elu", "gelu", "silu" or "leaky_relu".
        dropout: The share dropped of the embeddings, the attention weights and each block's outputs.
        max_timestep: Steps past this, or past the longest training episode, share one timestep embedding.
        observation_scaling: By the training episodes' statistics ("running"), by the space's "bounds", or "none".
        batch_size: Windows per update and device.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        warmup: The share of the run over which the rate rises from 0.
        max_grad_norm: The gradient is scaled down to this norm.
        spread_rewards: For rewards that come only at an episode's end. A ridge regression on the observation, less its
            images, and the action spreads each return over its steps, so that the return-to-go falls as it does with
            dense rewards. Its penalty is chosen by leaving episodes out. The env's rewards are then ignored.
        center_rewards: Whether returns-to-go count from those of a usual episode, if none of the log's terminated and
            `return_scale` is not set. A constant that is added to each reward then changes nothing.
    """

    uses_returns = True
    mixed_actions = True
    fixed_arguments = (
        *("return_scale", "num_heads", "activation", "observation_scaling", "spread_rewards", "center_rewards"),
    )
    synced_buffers = ("logged_returns", "adapted")
    logged_returns: Tensor
    adapted: Tensor
    reachable: Reachable | None = None

    def __init__(
        self,
        context_length: int = 20,
        target_returns: Sequence[float] | None = None,
        return_scale: float | None = None,
        hidden_size: int = 128,
        num_layers: int = 3,
        num_heads: int = 1,
        activation: str = "relu",
        dropout: float = 0.1,
        max_timestep: int = 1000,
        observation_scaling: Scaling = "running",
        batch_size: int = 64,
        lr: float = 1e-4,
        weight_decay: float = 1e-4,
        warmup: float = 0.1,
        max_grad_norm: float | None = 0.25,
        spread_rewards: bool = False,
        center_rewards: bool = True,
        **kwargs: Any,
    ) -> None:
        optimiser = {"lr": lr, "weight_decay": weight_decay, "warmup": warmup, "max_grad_norm": max_grad_norm}
        super().__init__(batch_size, **optimiser, **kwargs)
        self.context_length = check_count("context_length", context_length)
        asked = [] if target_returns is None else np.ravel(target_returns).tolist()
        self._asked = [check_number("Each of target_returns", target) for target in asked]
        self.return_scale = optional(check_positive, "return_scale", return_scale)
        self.hidden_size = check_count("hidden_size", hidden_size)
        self.num_layers = check_count("num_layers", num_layers)
        self.num_heads = check_count("num_heads", num_heads)
        if self.hidden_size % self.num_heads:
            raise UsageError(f"hidden_size ({hidden_size}) must be a multiple of num_heads ({num_heads}).")
        self.activation = check_choice("activation", activation, ACTIVATIONS)
        self.dropout = check_number("dropout", dropout, 0, 0.99)
        self.max_timestep = check_count("max_timestep", max_timestep)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self.spread_rewards = spread_rewards
        self.center_rewards = center_rewards

    def build_networks(self, spaces: Spaces) -> None:
        sizes = ", ".join(f"{name}={getattr(self, name):,}" for name in ("hidden_size", "num_layers", "max_timestep"))
        weights = self.hidden_size * (12 * self.hidden_size * self.num_layers + self.max_timestep)
        require_weights(weights, self.num_layers, sizes)
        transformer = CausalTransformer(
            self.hidden_size, self.num_layers, self.num_heads, self.activation, self.dropout
        )
        options = (self.context_length, self.max_timestep, self.scaling, self.spread_rewards, self.center_rewards)
        self.actors = Actors([DecisionActor(spaces.groups[0], transformer, *options)])
        self.register_buffer("logged_returns", torch.zeros(2))  # The worst and the best.
        self.register_buffer("adapted", torch.tensor(False))
        self._aim()
        self.register_load_state_dict_post_hook(DecisionTransformer._aim)

    @property
    def actor(self) -> DecisionActor:
        """The one `DecisionActor`."""
        return self.actors[0]

    @property
    def target_returns(self) -> list[float]:
        """The returns that evaluation asks for."""
        worst, best = self.logged_returns.tolist()
        return list(dict.fromkeys(self._asked or [best, (best + worst) / 2]))

    def _aim(self, *_: object) -> None:
        if not self.logged_returns.is_meta:
            self.actor.settings["target_return"] = self.target_returns[0]

    def adapt(self, split: TrainingSplit) -> None:
        actor = self.actor
        data = split.data
        returns = data.returns[split.episodes]
        self.logged_returns.copy_(torch.tensor([returns.min(), returns.max()], dtype=torch.float32))
        self._aim()
        actor.delayed.fill_(split.delayed or self.spread_rewards)
        last = min(int(data.lengths[split.episodes].max()), self.max_timestep) - 1
        actor.last_timestep.fill_(max(last, int(actor.last_timestep * self.adapted)))
        if actor.encoder.moments is not None and not self.adapted:
            for windows in split.every_window(1, self.device):
                actor.encoder.update(windows["observation"])
        if self.spread_rewards and not actor.reward_weights.any():
            fit_rewards(actor, split)
        if not self.adapted:
            self.adapted.fill_(True)
            self._take_return_units(split)
        self._judge_targets(split)

    def _take_return_units(self, split: TrainingSplit) -> None:
        data = self.relabel(split)
        episodes = split.episodes
        centres = self.center_rewards and not self.return_scale and not data.terminated[episodes].any()
        if centres:  # The return of an episode that was cut short says more of its length than of its actions.
            episodes = episodes[data.lengths[episodes] >= np.median(data.lengths[episodes])]
        rows = np.flatnonzero(rows_of(data, episodes))
        returns_to_go = data.returns_to_go[rows].astype(np.float64)
        if centres:
            start = data.returns[episodes].mean()
            fall = 0.0 if split.delayed and not self.spread_rewards else start / data.lengths[episodes].mean()
            self.actor.usual_return.copy_(torch.tensor([start, fall]))
            returns_to_go -= start - fall * (rows - data.starts[data.episode_of(rows)])
        self.actor.return_scale.fill_(self.return_scale or float(np.sqrt(np.square(returns_to_go).mean())) or 1.0)

    def _judge_targets(self, split: TrainingSplit) -> None:
        starts, returns = _starts_and_returns(split)
        self.reachable = Reachable.fit(starts, returns)
        _, limits = nearby_returns(starts, returns)
        for target in self.target_returns[: None if self._asked else 1]:
            if (share := (target > limits).float().mean().item()) > MOST_OUT_OF_REACH:
                rank_zero_warn(
                    f"From {share:.0%} of the log's starts, the target return {target:.4g} is far beyond what episodes "
                    "with a similar start achieved. The policy may then do worse than the log, however low its loss. "
                    "Give lower target_returns, or one for each episode with policy.reset(target_return=...)."
                )

    def relabel(self, split: TrainingSplit) -> Trajectories:
        return with_estimated_rewards(self.actor, split) if self.spread_rewards else split.data

    def policy(self, deterministic: bool = True) -> Policy:
        if not self.built:
            raise NotBuiltError
        return Policy(self.actors, self.spaces, deterministic, self.device, self.reachable)

    def description(self) -> State:
        return super().description() | ({"reachable_returns": vars(self.reachable)} if self.reachable else {})

    def read_description(self, description: State) -> None:
        """Take back what `description` added."""
        self.reachable = Reachable.saved_in(description)

    def loss(self, batch: TensorDict) -> Tensor:
        return imitation_loss(self.actor.distribution(batch), batch["action"], batch["mask"], self.record)

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        targets = self.target_returns
        played = data.evaluate(self, [{"target_return": target} for target in targets])
        metrics = self.episode_metrics(played[0], data)
        for target, episodes in zip(targets, played, strict=True):
            metrics |= {
                f"target_{target:g}/{name}": value for name, value in self.episode_metrics(episodes, data).items()
            }
        return metrics


def _starts_and_returns(split: TrainingSplit) -> tuple[Tensor, Tensor]:
    """Take episodes that are spread evenly over the order of their returns, with the best among them."""
    data = split.data
    ranked = split.episodes[np.argsort(-data.returns[split.episodes], kind="stable")]
    episodes = ranked[np.linspace(0, len(ranked) - 1, min(len(ranked), MOST_COMPARED_STARTS)).round().astype(int)]
    lengths = data.lengths[episodes]
    first = Windows(data, episodes, split.group, 1, returns=False)[np.cumsum(lengths) - lengths]
    return as_vectors(as_tensors(first), split.group), torch.tensor(data.returns[episodes]).float()


def fit_rewards(actor: DecisionActor, split: TrainingSplit) -> None:
    """Set the actor's `reward_weights`, so that each episode's estimated rewards add up to about its return."""
    sums = torch.zeros(split.data.episodes, len(actor.reward_weights), dtype=torch.float64)
    for rows, features in _features(actor, split):
        sums.index_add_(0, torch.from_numpy(split.data.episode_of(rows)), features.cpu().double())
    actor.reward_weights.copy_(ridge(sums[split.episodes], torch.from_numpy(split.data.returns[split.episodes])))


def with_estimated_rewards(actor: DecisionActor, split: TrainingSplit) -> Trajectories:
    """Return the log with the actor's estimates as rewards. Each last step makes up the rest of its return."""
    data = split.data
    rewards = np.zeros(split.data.steps, np.float32)
    for rows, features in _features(actor, split):
        rewards[rows] = (features * actor.reward_weights).sum(-1).cpu().numpy()
    rewards[data.last_rows] += data.returns - np.add.reduceat(rewards, data.starts, dtype=np.float64)
    return replace(data, rewards=rewards)


def _features(actor: DecisionActor, split: TrainingSplit) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the rows of the split's steps and their features, in large batches."""
    starts = split.data.starts[split.episodes]
    lengths = split.data.lengths[split.episodes]
    rows = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    for steps in split.every_window(1, actor.reward_weights.device):
        yield rows[: len(steps)], actor.reward_features(steps["observation"], steps["action"])[:, 0]
        rows = rows[len(steps) :]
