"""What a run's score depends on. When any of it changes, the best score so far stops counting."""

import zlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch

from lightning_rl.arguments import argument_defaults, to_plain, unsaved
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.data import checksums
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.federated_module import FederatedDataModule, client_name
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.envs.lookup import EnvLike, find_env, find_function, is_ready
from lightning_rl.envs.roles import RANDOM, is_checkpoint
from lightning_rl.policy import Policy

# Arguments that change what a score means, but not the experience.
SCORING_ARGUMENTS = (
    *("eval_env", "eval_env_kwargs", "eval_max_episode_steps", "eval_fixed_agents"),
    *("wrappers", "held_out_env", "held_out_env_kwargs"),
)


def scoring_of(data: ExperienceDataModule) -> dict[str, Any]:
    """Return what a score depends on beyond `data.identity()`: the envs' code, evaluation, and the fixed agents.

    Every rank calls this.
    """
    arguments = argument_defaults(type(data)) | data.arguments
    chosen = {name: arguments[name] for name in SCORING_ARGUMENTS if name in arguments}
    found = to_plain(chosen) | {"the experience": "a log" if "source" in arguments else "an env"}
    for name, value in chosen.items():
        if unsaved(found[name]) and not is_ready(value):
            found[f"the checksum of {name} {checksums.VERSION}"] = checksums.contents(value)
    if isinstance(data, FederatedDataModule):
        return found | _client_checksums(data)
    maker = data.maker if isinstance(data, RolloutDataModule) else data.evaluator.maker
    if maker is None:
        return found
    found[f"the checksum of the env's code {checksums.VERSION}"] = _env_checksum(maker.env)
    for agent, player in maker.roles.fixed_agents.items():
        found |= _player_checksum(f"fixed_agents[{agent!r}]", player)
    for agent, player in maker.roles.eval_fixed_agents.items():
        found |= _player_checksum(f"eval_fixed_agents[{agent!r}]", player)
    return found


def _client_checksums(data: FederatedDataModule) -> dict[str, int]:
    """A client's env may be known only on its own host, and that of one that is left out on none."""
    own = {
        f"the checksum of the env's code of {client_name(number)} {checksums.VERSION}": _env_checksum(client.maker.env)
        for number, client in data.own.items()
    }
    return {name: checksum for rank in data.world.gather(own) for name, checksum in rank.items()}


def _env_checksum(env: EnvLike) -> int:
    maker: Any = find_env(env)
    if is_ready(maker):
        return checksums.own_code(type(getattr(maker, "unwrapped", maker)))
    if not isinstance(maker, str):
        return checksums.own_code(maker)
    spec = gym.registry.get(maker)
    if spec is None:
        return 0
    creator: Any = spec.entry_point
    if isinstance(creator, str):
        creator = gym.envs.registration.load_env_creator(creator)
    return checksums.own_code([creator, spec.kwargs, spec.max_episode_steps])


def _player_checksum(name: str, player: Any) -> dict[str, int]:
    if isinstance(player, Policy):
        return {f"the checksum of the weights of {name}": _sum_up(player.actors.state_dict())}
    if is_checkpoint(player):
        weights = read_checkpoint(player)["state_dict"]
        return {f"the checksum of the file of {name}": _sum_up(weights)}
    if player == RANDOM:
        return {}
    function = find_function(player, "fixed agent")
    return {f"the checksum of the code of {name} {checksums.VERSION}": checksums.code(function)}


def _sum_up(weights: Mapping[str, torch.Tensor]) -> int:
    checksum = 0
    for values in weights.values():
        checksum = zlib.crc32(values.cpu().double().numpy().tobytes(), checksum)
    return checksum
