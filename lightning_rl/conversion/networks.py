"""Fully connected layers on their way from a state dict into a tower, and the inputs of the first of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.conversion.files import Moments, Normalizer, SavedModel, class_name
from lightning_rl.conversion.spaces import last_observation
from lightning_rl.errors import UsageError
from lightning_rl.networks import MLP
from lightning_rl.networks.feedforward import ACTIVATIONS
from lightning_rl.networks.normalization import CLIP, RunningMoments
from lightning_rl.spaces import Group, Space

# An input that is stretched by this much is clipped at ten million.
UNCLIPPED = 2.0**20
# Statistics of this many observations no longer move.
FIXED_COUNT = 2**50


@dataclass(frozen=True)
class Layer:
    """A linear map in double precision.

    Attributes:
        slope: The weight of the PReLU that follows it, if one does.
    """

    weight: Tensor
    bias: Tensor
    slope: Tensor | None = None

    @classmethod
    def diagonal(cls, scales: Tensor, bias: Tensor) -> "Layer":
        """Return a layer that scales and shifts each input on its own."""
        return cls(torch.diag(scales.double()), bias.double())

    def times(self, scale: Tensor | float, shift: Tensor | float = 0.0) -> "Layer":
        """Return the layer whose outputs are this one's times `scale`, plus `shift`."""
        return replace(self, weight=(self.weight.T * scale).T, bias=self.bias * scale + shift)

    def beside(self, other: "Layer") -> "Layer":
        """Return the layer that gives this one's outputs and then the other's."""
        return Layer(torch.cat([self.weight, other.weight]), torch.cat([self.bias, other.bias]))


@dataclass(frozen=True)
class Stack:
    """A whole network, whose last layer is its head."""

    layers: Sequence[Layer]
    activation: str
    last_activation: str | None = None

    @property
    def recipe(self) -> MLP:
        """The network that has these layers."""
        sizes = [len(layer.bias) for layer in self.layers[:-1]]
        return MLP(sizes, self.activation, last_activation=self.last_activation)

    def load_into(self, tower: nn.Module, inputs: "Inputs") -> None:
        """Give a tower of `recipe` these weights."""
        layers = [inputs.adapt(self.layers[0]), *self.layers[1:]]
        linears = [module for module in tower.modules() if isinstance(module, nn.Linear)]
        for module, layer in zip(linears, layers, strict=True):
            module.load_state_dict({"weight": layer.weight, "bias": layer.bias})
        prelus = [module for module in tower.modules() if isinstance(module, nn.PReLU)]
        for prelu, slope in zip(prelus, [x.slope for x in layers if x.slope is not None], strict=True):
            prelu.load_state_dict({"weight": slope})


class Weights:
    """Hands out a policy's weights, each once, so that none is left out unnoticed."""

    def __init__(self, saved: SavedModel) -> None:
        # A target network trails its source, and here starts from it.
        self._left = {name: x.double() for name, x in saved.weights.items() if "_target." not in name}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str) -> Tensor:
        """Return one tensor."""
        return self._left.pop(name)

    def layer(self, name: str) -> Layer:
        """Return an `nn.Linear`."""
        return Layer(self.take(f"{name}.weight"), self.take(f"{name}.bias"))

    def layers(self, name: str) -> list[Layer]:
        """Return the layers of an `nn.Sequential` in which an activation follows each."""
        layers: list[Layer] = []
        while f"{name}.{(place := 2 * len(layers))}.bias" in self:
            slope = self._left.pop(f"{name}.{place + 1}.weight", None)
            layers.append(replace(self.layer(f"{name}.{place}"), slope=slope))
        return layers

    def check_all_taken(self) -> None:
        """Refuse a policy with layers that a plain one does not have."""
        for name in self._left:
            raise UsageError(
                f"Its policy has the weights {name[:80]!r}. Only a plain MlpPolicy, which has none such, can be "
                "converted."
            )


def activation_of(saved: SavedModel) -> str:
    """Return our name for the policy's `activation_fn`."""
    given = saved.policy_kwargs.get("activation_fn")
    if given is None:
        return "tanh" if saved.algorithm in ("PPO", "A2C") else "relu"
    found = re.fullmatch(r"torch\.nn\.modules\.\w+\.(\w+)", class_name(given))
    for name, cls in ACTIVATIONS.items():
        if found and found[1] == cls.__name__:
            return name
    raise UsageError(
        f"Its activation_fn is {class_name(given)}. Only torch's own elementwise activations, with their default "
        "arguments, can be converted."
    )


class Inputs:
    """The difference between what the first layer gets there and here.

    There the parts of an observation come in the saved order, and a MultiBinary as it is. Here the real numbers come
    first, and each flag is a one-hot code. Running statistics here always clip at `CLIP` deviations, so an input with
    another limit gets a deviation that is stretched to match, and the first layer undoes the stretch.

    Attributes:
        moments: Our encoder's statistics, if any observation is standardised.
        stretched: Whether they are not the true ones, and so must stay as they are.
    """

    def __init__(self, saved: Group, group: Group, normalizer: Normalizer | None) -> None:
        self._saved = {part.name: part for part in saved.observation}
        self._order = [part.name for part in sorted(group.observation, key=lambda part: not part.continuous)]
        self._stretch: dict[str, np.ndarray] = {}
        self._rounding: dict[str, np.ndarray] = {}
        self.moments: Moments | None = None
        self.stretched = False
        if normalizer is not None and normalizer.observations:
            self._take_statistics(normalizer, [part for part in group.observation if part.continuous])

    def _take_statistics(self, normalizer: Normalizer, reals: list[Space]) -> None:
        means = []
        variances = []
        for own in reals:
            part = self._saved[own.name]
            moments = normalizer.observations.get(part.name)
            if moments is None:
                moments = Moments(np.zeros(part.size), np.ones(part.size), 0)
                stretch = np.where(part.finite, np.abs(part.bounds).max(0).clip(1, UNCLIPPED), UNCLIPPED)
                self.stretched = True
            else:
                stretch = np.full(part.size, min(normalizer.clip / CLIP, UNCLIPPED))
                self.stretched |= normalizer.clip != CLIP
            self._stretch[part.name] = stretch
            if own.dtype != "float64":  # Rounding the mean then shifts exact observations by a constant.
                self._rounding[part.name] = (moments.mean - moments.mean.astype("float32")) / np.sqrt(moments.variance)
            means.append(moments.mean)
            variances.append(moments.variance * stretch**2)
        count = FIXED_COUNT if self.stretched else min(x.count for x in normalizer.observations.values())
        self.moments = Moments(np.concatenate(means), np.concatenate(variances), count)

    def adapt(self, layer: Layer) -> Layer:
        """Return the first layer for our inputs. Any that follow the observation, such as an action, stay last."""
        widths = [_saved_width(part) for part in self._saved.values()]
        *each, after = layer.weight.split([*widths, layer.weight.shape[1] - sum(widths)], 1)
        columns = dict(zip(self._saved, each, strict=True))
        bias = layer.bias
        for name, rounding in self._rounding.items():
            bias = bias - columns[name] @ torch.tensor(rounding)
        for name, stretch in self._stretch.items():
            columns[name] = columns[name] * torch.tensor(stretch)
        for name, part in self._saved.items():
            if part.kind == "multi_binary":
                columns[name] = after_zeros(columns[name].T).T
        return replace(layer, weight=torch.cat([*(columns[name] for name in self._order), after], 1), bias=bias)


def _saved_width(part: Space) -> int:
    return part.size if part.kind == "multi_binary" else part.width


def after_zeros(rows: Tensor) -> Tensor:
    """Put a row of zeros before each row: from a flag's weights to those of its two values, off and on."""
    return torch.stack([torch.zeros_like(rows), rows], 1).flatten(0, 1)


def load_moments(running: RunningMoments, moments: Moments) -> None:
    """Give running statistics these values."""
    variance = torch.tensor(moments.variance)
    values = {"count": torch.tensor(moments.count), "mean": torch.tensor(moments.mean), "variance": variance}
    running.load_state_dict(running.state_dict() | values | {"deviation": variance.sqrt()})


def noise_deviation(saved: SavedModel, group: Group, hidden: Sequence[Layer], log_std: Tensor) -> Tensor:
    """Return the deviation of each action's gSDE noise at the model's last observations.

    That noise is the last hidden layer's outputs times a random matrix, whose deviations `log_std` holds.
    """
    observation = last_observation(saved, group) or {x.name: np.zeros((1, x.size)) for x in group.observation}
    features = torch.cat([_saved_features(part, observation[part.name]) for part in group.observation], 1)
    activation = ACTIVATIONS[activation_of(saved)]().double().eval()
    for layer in hidden:
        activation.load_state_dict({} if layer.slope is None else {"weight": layer.slope})
        features = activation(features @ layer.weight.T + layer.bias).detach()
    deviations = log_std.exp()
    if saved.policy_kwargs.get("use_expln"):
        deviations = torch.where(log_std > 0, 1 + log_std.clamp_min(0).log1p(), deviations)
    variance = (features.square() @ deviations.square()).mean(0).clamp_min(1e-6)
    return variance.sqrt().expand(group.action.size)


def _saved_features(part: Space, values: np.ndarray) -> Tensor:
    if part.kind in ("discrete", "multi_discrete"):
        values = np.concatenate([values[:, [at]] == np.arange(count) for at, count in enumerate(part.choices)], 1)
    return torch.tensor(values.astype(float))
