"""Actors for algorithms with a replay, which add their exploration from outside the policy."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_rl.errors import UsageError, check_choice, check_number, check_positive
from lightning_rl.functional.categorical import expectation
from lightning_rl.networks.distributions import Categorical, Distribution, Normal, SquashedNormal, by_choice
from lightning_rl.networks.given import Body
from lightning_rl.policy.actors import NetworkActor, Observations, Step, random_action
from lightning_rl.spaces import Group

Decay = Literal["linear", "exponential"]
Noise = Literal["gaussian", "ou"]
LOG_STD_RANGE = (-10.0, 2.0)
LARGEST_CLONED = 0.999
# Without it a Gumbel-softmax saturates within a few hundred updates, and stops learning.
DISCRETE_OUTPUT_PENALTY = 1e-3


@dataclass(frozen=True)
class Epsilon:
    """The probability of a random action, falling from `start` to the floor `end`."""

    start: float
    end: float
    decay: Decay

    def __post_init__(self) -> None:
        check_number("epsilon_end", self.end, 0, 1)
        check_number("epsilon_start", self.start, 0, 1)
        check_choice("epsilon_decay", self.decay, ("linear", "exponential"))
        if self.decay == "exponential" and self.end == 0:
            raise UsageError("An exponential epsilon_decay never reaches 0. Give epsilon_end a small positive value.")

    def __call__(self, progress: float) -> float:
        """Return the probability when `progress` of the decay has passed."""
        if progress >= 1 or self.start <= self.end:
            return self.end
        if self.decay == "exponential":
            return self.start * (self.end / self.start) ** progress
        return self.start + progress * (self.end - self.start)


def check_noise(noise: Noise, noise_std: float, ou_theta: float) -> tuple[Noise, float, float]:
    """Return the arguments of a `DeterministicActor`'s exploration if they are valid."""
    return (
        check_choice("noise", noise, ("gaussian", "ou")),
        check_number("noise_std", noise_std, 0),
        check_positive("ou_theta", ou_theta, high=1),
    )


class EpsilonActor(NetworkActor):
    """While exploring, each agent's action is a random legal one with probability `epsilon`.

    Args:
        hold: The most steps for which the draws behind that are held. They last n steps or more with probability 1/n,
            as in Dabney et al. (2021). Holding the draws, and not the action, keeps each step's probability and mask.
    """

    synced_buffers = ("epsilon",)
    epsilon: Tensor
    _randomizing: bool | None = None

    def __init__(self, group: Group, network: Body, outputs: int, hold: int = 1, **kwargs: Any) -> None:
        super().__init__(group, network, outputs, **kwargs)
        self.register_buffer("epsilon", torch.zeros(()))
        self.hold = hold
        if hold > 1:  # The steps that are left, the draw against `epsilon`, and those that make the action.
            self.memory["held"] = 2 + group.action.width

    @abstractmethod
    def prefer(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        """Choose as `choose` does, before any action is replaced."""

    def choose(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        chosen = self.prefer(outputs, step, explore)
        if self.hold > 1:
            chosen["held"] = step["held"]
        if not (explore and self._may_randomize()):
            return chosen
        if self.hold == 1:
            return chosen | {"action": self.randomize(chosen["action"], step)}
        held = self._next_draws(step)
        random = random_action(self.group, step, held[..., 2:])
        return chosen | {"action": torch.where(held[..., 1:2] < self.epsilon, random, chosen["action"]), "held": held}

    def _next_draws(self, step: Step) -> Tensor:
        """Count the held draws down, and replace those that have run out or are of an earlier episode."""
        held = step["held"]
        drawn = torch.rand_like(held)
        steps = (1 / (1 - drawn[..., :1])).floor().clamp(max=self.hold)
        goes_on = (held[..., :1] > 1) & ~step["is_init"]
        return torch.where(
            goes_on, torch.cat([held[..., :1] - 1, held[..., 1:]], -1), torch.cat([steps, drawn[..., 1:]], -1)
        )

    def _may_randomize(self) -> bool:
        """On a device the choice is always made, since asking whether it is needed would make the host wait."""
        if self._randomizing is not None:
            return self._randomizing
        return not self.epsilon.is_cpu or self.epsilon.item() > 0

    @contextmanager
    def traced(self, randomizing: bool) -> Iterator[None]:
        """In this block the caller says whether `epsilon` is above 0. A graph cannot branch on it."""
        self._randomizing = randomizing
        try:
            yield
        finally:
            del self._randomizing

    def randomize(self, action: Tensor, step: Step) -> Tensor:
        """Replace each agent's action with probability `epsilon`."""
        random = torch.rand(*action.shape[:-1], 1, device=action.device) < self.epsilon
        return torch.where(random, random_action(self.group, step), action)


class GreedyActor(EpsilonActor):
    """Takes the legal action of the highest value. The values of a multi-discrete action's choices add up.

    Args:
        atoms: If set, the network gives each option's `logits` over this many evenly spaced returns. Its values are
            then their means on a scale from -1 to 1.
    """

    compile_safe = True

    def __init__(
        self, group: Group, network: Body, dueling: bool = False, atoms: int | None = None, **kwargs: Any
    ) -> None:
        values = group.action.width + 1 if dueling else group.action.width
        super().__init__(group, network, values * (atoms or 1), gain=0.1, **kwargs)
        self.dueling = dueling
        self.atoms = atoms

    def logits(self, outputs: Tensor) -> Tensor:
        """Return `[..., options of all choices, atoms]`."""
        logits = outputs.unflatten(-1, (-1, self.atoms))
        return self._combined(logits.mT).mT

    def _combined(self, outputs: Tensor) -> Tensor:
        """With `dueling`, add the state's part, which comes first, to each option's centred advantage."""
        if not self.dueling:
            return outputs
        advantages = outputs[..., 1:]
        return advantages + (outputs[..., :1] - advantages.mean(-1, keepdim=True))

    def values(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the values as `[..., choices, options]`, with those that `mask` forbids lowest."""
        if self.atoms is None:
            return by_choice(self._combined(outputs), self.group.action.choices, mask)
        atoms = torch.linspace(-1, 1, self.atoms, device=outputs.device)
        return by_choice(expectation(self.logits(outputs).softmax(-1), atoms)[..., 0], self.group.action.choices, mask)

    def prefer(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        return {"action": self.values(outputs, step.get("action_mask")).argmax(-1)}


class TanhActor(EpsilonActor):
    """Squashes its actions with `tanh`.

    Attributes:
        cloned: Whether its network was trained to give the actions themselves, as `BC`'s is. Its outputs then first go
            through the inverse of `tanh`, so that it goes on acting as it did. The flag is saved with the weights.
        slope_beyond: That inverse's slope beyond the bounds, by default the same as just within them.
    """

    slope_beyond = 1 / (1 - LARGEST_CLONED**2)

    def __init__(self, group: Group, network: Body, outputs: int, **kwargs: Any) -> None:
        super().__init__(group, network, outputs, **kwargs)
        self.cloned = False
        self.register_state_dict_post_hook(_save_cloned)
        self.register_load_state_dict_pre_hook(_load_cloned)

    def before_tanh(self, outputs: Tensor) -> Tensor:
        """Return what `tanh` is applied to. For a clone it goes on as a line near the bounds, to keep a gradient."""
        if not self.cloned:
            return outputs
        inside = outputs.clamp(-LARGEST_CLONED, LARGEST_CLONED)
        return inside.atanh() + (outputs - inside) * self.slope_beyond


def _save_cloned(actor: TanhActor, state_dict: dict[str, Tensor], prefix: str, _: object) -> None:
    if actor.cloned:
        state_dict[f"{prefix}cloned"] = torch.tensor(True)


def _load_cloned(actor: TanhActor, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    actor.cloned = bool(state_dict.pop(f"{prefix}cloned", False))


class DeterministicActor(TanhActor):
    """`tanh` of the outputs, with noise while exploring. Discrete actions go through a Gumbel-softmax.

    Args:
        noise_std: The noise's deviation in half-widths of the bounds; for "ou", the one that it settles at.
        ou_theta: The share by which Ornstein-Uhlenbeck noise falls back to 0 at each step.
    """

    compile_safe = True

    def __init__(
        self,
        group: Group,
        network: Body,
        noise: Noise = "gaussian",
        noise_std: float = 0.2,
        ou_theta: float = 0.15,
        **kwargs: Any,
    ) -> None:
        super().__init__(group, network, group.action.width, **kwargs)
        self.noise_std = noise_std
        self.kept = 1 - ou_theta
        if noise == "ou" and group.action.continuous:
            self.memory["noise"] = group.action.size

    def propose(self, outputs: Tensor, data: Step) -> Tensor:
        """Return the action as a critic takes it, with gradients."""
        if self.group.action.continuous:
            return self.before_tanh(outputs).tanh()
        return Categorical(outputs, self.group.action.choices, data.get("action_mask", None)).gumbel_softmax()

    def target_action(self, step: Observations) -> Tensor:
        """Return the target network's action, as a critic takes it."""
        return self.propose(step.outputs(self.tower, target=True), step.data)

    def saturation(self, outputs: Tensor, weight: float | None) -> Tensor | float:
        """Return `weight` times the mean squared output. By default that is 0 for continuous actions."""
        if weight is None:
            weight = 0.0 if self.group.action.continuous else DISCRETE_OUTPUT_PENALTY
        return weight * outputs.square().mean(-1, keepdim=True) if weight else 0.0

    def distribution_of(self, outputs: Tensor, step: Step) -> Distribution:
        if self.group.action.continuous:
            return super().distribution_of(outputs, step)
        return Categorical(outputs, self.group.action.choices, step.get("action_mask", None))

    def prefer(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        if not self.group.action.continuous:
            choice = self.distribution_of(outputs, step)
            return {"action": choice.sample() if explore else choice.mode()}
        action = self.propose(outputs, step)
        memory = {"noise": step["noise"]} if "noise" in self.memory else {}
        if explore:
            noise = self.noise_std * torch.randn_like(action)
            if memory:
                moved = self.kept * memory["noise"] + math.sqrt(1 - self.kept**2) * noise
                noise = torch.where(step["is_init"], noise, moved)
                memory["noise"] = noise
            action = (action + noise).clamp(-1, 1)
        return {"action": action, **memory}


class SquashedActor(TanhActor):
    """`tanh` of a Gaussian whose deviation depends on the observation."""

    compile_safe = True
    # A log-probability grows with the mean. With a steep slope, a clone's few outputs beyond the bounds would rule the
    # critics' targets and the temperature.
    slope_beyond = 1.0

    def __init__(self, group: Group, network: Body, **kwargs: Any) -> None:
        super().__init__(group, network, 2 * group.action.size, **kwargs)

    def gaussian(self, outputs: Tensor) -> Normal:
        """Return the distribution before squashing."""
        mean, log_std = outputs.chunk(2, -1)
        if self.cloned:
            mean = self.before_tanh(mean)
        return Normal(mean, log_std.clamp(*LOG_STD_RANGE))

    def sample(self, step: Observations) -> tuple[Tensor, Tensor]:
        """Draw an action, with gradients, and return it with its log-probability."""
        return self.gaussian(step.outputs(self.tower)).squashed_sample()

    def distribution_of(self, outputs: Tensor, step: Step) -> Distribution:
        return SquashedNormal(self.gaussian(outputs))

    def prefer(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        policy = self.distribution_of(outputs, step)
        return {"action": policy.sample() if explore else policy.mode()}
