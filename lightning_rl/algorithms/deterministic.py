"""What DDPG, TD3 and TD3+BC share: a deterministic actor that explores by noise, and its target network."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import check_count, check_number
from lightning_rl.policy import Actors, DeterministicActor
from lightning_rl.policy.exploration import Noise, check_noise
from lightning_rl.spaces import Group, Spaces


def use_noise(model: Any, noise: Noise, noise_std: float, ou_theta: float, output_penalty: float | None) -> None:
    """Check the arguments of the actor's exploration, and keep each as an attribute of the model."""
    model.noise, model.noise_std, model.ou_theta = check_noise(noise, noise_std, ou_theta)
    if noise != "ou":
        model.warn_unused(["ou_theta"], "unless noise is 'ou'")
    model.output_penalty = None if output_penalty is None else check_number("output_penalty", output_penalty, 0)


def use_delay_and_smoothing(model: Any, actor_interval: int, target_noise_std: float, target_noise_clip: float) -> None:
    """Do the same for TD3's arguments."""
    model.delays_actor, model.actor_interval = True, check_count("actor_interval", actor_interval)
    model.target_noise_std = check_number("target_noise_std", target_noise_std, 0)
    model.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0)


def build_actor(model: Any, group: Group) -> DeterministicActor:
    """Make one group's actor."""
    noise = (model.noise, model.noise_std, model.ou_theta)
    return DeterministicActor(group, model.actor_network, *noise, **model.actor_options)


def build_networks(model: Any, spaces: Spaces) -> None:
    """Make the actors, `num_critics` critics for each, and target networks for both."""
    model.actors = Actors(map(model.build_actor, spaces.groups))
    model.build_critics(spaces, model.critic_network, model.num_critics, target_actors=True)


def smooth(action: Tensor, noise_std: float, noise_clip: float) -> Tensor:
    """Return `clip(action + clip(noise, -noise_clip, noise_clip), -1, 1)`, TD3's smoothing of the next action."""
    return (action + (noise_std * torch.randn_like(action)).clamp(-noise_clip, noise_clip)).clamp(-1, 1)
