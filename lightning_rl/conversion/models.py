"""Building our algorithm from a saved model, with networks that give the same actions and the same values."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms import DDPG, DQN, PPO, SAC, TD3
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.conversion.files import Normalizer, SavedModel
from lightning_rl.conversion.networks import (
    Inputs,
    Layer,
    Stack,
    Weights,
    activation_of,
    after_zeros,
    load_moments,
    noise_deviation,
)
from lightning_rl.conversion.settings import Arguments, Settings
from lightning_rl.spaces import Group, Spaces

# Beyond this, `tanh` is within 3e-7 of 1, and so clipping its argument changes no action.
SATURATED = 8.0
# Up to this half-width of the action bounds, PPO's actor keeps its learning rate.
WIDEST_AT_FULL_RATE = 4.0


@dataclass(frozen=True)
class Source:
    """All that a conversion starts from.

    Attributes:
        saved_group: The spaces in the file.
        spaces: Those of the model that is to be built.
    """

    saved: SavedModel
    normalizer: Normalizer | None
    saved_group: Group
    spaces: Spaces


class Conversion:
    """Builds one model.

    Attributes:
        notes: How it differs from the saved one, in sentences for the user.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.saved = source.saved
        self.action = source.spaces.groups[0].action
        self.returns = source.normalizer.returns if source.normalizer else None
        self.weights = Weights(self.saved)
        self.activation = activation_of(self.saved)
        self.inputs = Inputs(source.saved_group, source.spaces.groups[0], source.normalizer)
        self.settings = Settings(self.saved)
        self.notes: list[str] = []

    def model(self) -> Algorithm:
        """Return the model, with its weights, statistics and counts."""
        own = {"PPO": self._ppo, "A2C": self._ppo, "DQN": self._dqn}
        model = own.get(self.saved.algorithm, self._actor_critic)(self.settings.arguments())
        if self.inputs.moments is not None:
            load_moments(model.actors[0].encoder.moments, self.inputs.moments)
        if self.inputs.stretched:
            self.notes.append(
                "Its VecNormalize has a clip_obs other than 10, or leaves some parts out. To act alike, the statistics "
                "of the observations stay fixed in further training."
            )
        self.notes += self.settings.notes
        model.set_counts(*self.settings.counts())
        return model

    def _build(self, algorithm: type[Algorithm], arguments: Arguments) -> Any:
        """Name every argument that the weights depend on, so that no change of a default can reach them."""
        self.weights.check_all_taken()
        scales: Arguments = {
            "observation_scaling": "none" if self.inputs.moments is None else "running",
            "normalize_rewards": self.returns is not None,
            "center_rewards": False,
        }
        return algorithm(**arguments | scales).build(self.source.spaces)

    def _noise_in_place_of_gsde(self, hidden: list[Layer], log_std: Tensor, unit: Tensor | float = 1.0) -> Tensor:
        """Return the logarithm of a deviation as large as gSDE's, in this `unit`, but at most 1."""
        self.notes.append(
            "It explored by gSDE. Its deterministic actions are kept, and it now explores by Gaussian noise of about "
            "the same size."
        )
        return (noise_deviation(self.saved, self.source.saved_group, hidden, log_std) / unit).clamp_max(1).log()

    # PPO and A2C.

    def _ppo(self, arguments: Arguments) -> PPO:
        shared = self.weights.layers("mlp_extractor.shared_net")
        if shared:
            self.notes.append("Its actor and its critic shared layers. Each now has a copy of its own.")
        hidden = shared + self.weights.layers("mlp_extractor.policy_net")
        head = self.weights.layer("action_net")
        value_layers = [*shared, *self.weights.layers("mlp_extractor.value_net"), self.weights.layer("value_net")]
        critic = Stack(value_layers, self.activation)
        log_std = None
        if self.action.continuous:
            actor, log_std = self._normal_actor(hidden, head)
            arguments |= self._rates_for_bounds(arguments["lr"], is_squashed=actor.last_activation is not None)
        elif self.action.kind == "multi_binary":  # A flag's logit there is the difference between its two here.
            actor = Stack([*hidden, Layer(after_zeros(head.weight), after_zeros(head.bias))], self.activation)
        else:
            actor = Stack([*hidden, head], self.activation)
        model = self._build(
            PPO, arguments | {"actor": actor.recipe, "critic": critic.recipe, "normalize_values": False}
        )
        actor.load_into(model.actors[0].tower, self.inputs)
        critic.load_into(model.critics[0].tower, self.inputs)
        if log_std is not None:
            model.actors[0].load_state_dict({"log_std": log_std}, strict=False)
        if self.returns is not None:
            load_moments(model.return_moments[0], self.returns)
        return model

    def _normal_actor(self, hidden: list[Layer], head: Layer) -> tuple[Stack, Tensor]:
        """Return the mean and the log-deviation in half-widths of the bounds. There they are in the env's units."""
        centre, half_width = map(torch.tensor, self.action.scaling)
        log_std = self.weights.take("log_std")
        if self.saved.policy_kwargs.get("squash_output"):
            unchanged = Layer.diagonal(torch.ones_like(centre), torch.zeros_like(centre))
            actor = Stack([*hidden, head, unchanged], self.activation, "tanh")
            return actor, self._noise_in_place_of_gsde(hidden, log_std)
        actor = Stack([*hidden, head.times(1 / half_width, -centre / half_width)], self.activation)
        if log_std.ndim == 2:
            return actor, self._noise_in_place_of_gsde(hidden, log_std, half_width)
        return actor, log_std - half_width.log()

    def _rates_for_bounds(self, rate: float, is_squashed: bool) -> Arguments:
        """A step of Adam on the head moves an action by the half-width times as much as it did there."""
        widest = float(self.action.scaling[1].max())
        if is_squashed or widest <= WIDEST_AT_FULL_RATE:
            return {}
        lowered = rate * WIDEST_AT_FULL_RATE / widest
        self.notes.append(f"Its actor now acts in half-widths of wide bounds, so lr is {lowered:.3g}, not {rate:g}.")
        return {"lr": lowered, "critic_lr": rate}

    # The replay algorithms.

    def _actor_critic(self, arguments: Arguments) -> Algorithm:
        name = self.saved.algorithm
        actor = self._squashed_actor() if name == "SAC" else Stack(self.weights.layers("actor.mu"), self.activation)
        critics: list[Stack] = []
        while layers := self.weights.layers(f"critic.qf{len(critics)}"):
            critics.append(Stack(layers, self.activation))
        self.weights.check_all_taken()
        if len(critics) > 2:
            self.notes.append(f"It has {len(critics)} critics, of which the first two are kept.")
        algorithms: dict[str, type[Algorithm]] = {"SAC": SAC, "TD3": TD3, "DDPG": DDPG}
        model = self._build(algorithms[name], arguments | {"actor": actor.recipe, "critic": critics[0].recipe})
        actor.load_into(model.actors[0].tower, self.inputs)
        for number, critic in enumerate(model.q_critics[0]):  # Twins of a single critic learn as that one does.
            critics[number % len(critics)].load_into(critic.tower, self.inputs)
        return self._with_targets(model)

    def _squashed_actor(self) -> Stack:
        """Return SAC's actor, whose head gives the means and then the log-deviations."""
        hidden = self.weights.layers("actor.latent_pi")
        is_clipped = "actor.mu.0.weight" in self.weights
        mean = self.weights.layer("actor.mu.0" if is_clipped else "actor.mu")
        if "actor.log_std" not in self.weights:
            return Stack([*hidden, mean.beside(self.weights.layer("actor.log_std"))], self.activation)
        log_std = self._noise_in_place_of_gsde(hidden, self.weights.take("actor.log_std"))
        limit = float(self.saved.policy_kwargs.get("clip_mean", 2.0)) if is_clipped else math.inf
        if limit > SATURATED:
            return Stack([*hidden, mean.beside(mean.times(0.0, log_std))], self.activation)
        # Under gSDE the mean is clipped. A further layer does that, and has idle units for the deviations to learn by.
        clipped = mean.times(1 / limit).beside(mean.times(0.0))
        zeros = torch.zeros_like(log_std)
        head = Layer.diagonal(torch.cat([zeros + limit, zeros + 1]), torch.cat([zeros, log_std]))
        return Stack([*hidden, clipped, head], self.activation, "hardtanh")

    def _dqn(self, arguments: Arguments) -> Algorithm:
        critic = Stack(self.weights.layers("q_net.q_net"), self.activation)
        model = self._build(DQN, arguments | {"critic": critic.recipe, "dueling": False})
        critic.load_into(model.actors[0].tower, self.inputs)
        model.actors[0].epsilon.fill_(model.epsilon.end)
        return self._with_targets(model)

    def _with_targets(self, model: Any) -> Algorithm:
        """Complete a replay algorithm: its target networks, and the unit in which its critics count rewards."""
        model.move_targets(1.0)
        if self.returns is not None:
            model.reward_units.fix(math.sqrt(self.returns.variance.item()))
        return model
