"""What SAC and XQC share: a squashed Gaussian actor, and a temperature that steers its entropy."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_number, check_positive, optional
from lightning_rl.policy import Actors, SquashedActor
from lightning_rl.spaces import Group, Spaces


def use_temperature(model: Any, temperature: float, learn_temperature: bool, target_entropy: float | None) -> None:
    """Check the temperature's arguments, and keep them as attributes of the model."""
    model.first_temperature, model.learn_temperature = check_positive("temperature", temperature), learn_temperature
    model.target_entropy = optional(check_number, "target_entropy", target_entropy)


def build_actor(model: Any, group: Group) -> SquashedActor:
    """Make one group's actor."""
    return SquashedActor(group, model.actor_network, **model.actor_options)


def build_networks(model: Any, spaces: Spaces) -> None:
    """Make the actors, `num_critics` critics for each with their targets, and the temperature."""
    model.actors = Actors(map(model.build_actor, spaces.groups))
    model.build_critics(spaces, model.critic_network, model.num_critics)
    model.log_temperature = nn.Parameter(torch.tensor(math.log(model.first_temperature)), model.learn_temperature)


def temperature_loss(model: Any, step: Transitions, log_prob: Tensor, usual_entropy: float) -> Tensor:
    """Return 0, with a gradient that lowers the temperature while the entropy is above the target, and record both."""
    entropy, held = -step.mean(log_prob.detach()), model.log_temperature.detach()
    model.record({"train/entropy": entropy, "train/temperature": held.exp()}, step.group)
    wanted = usual_entropy if model.target_entropy is None else model.target_entropy
    return (model.log_temperature - held) * (entropy - wanted)
