"""Noticing that a resumed run is scored on something else than before, and starting its best score again."""

import zlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch

from lightning_rl.arguments import argument_defaults, hide_secrets, to_plain, unsaved
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.data import checksums
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.envs.lookup import EnvLike, find_env, find_function, is_ready
from lightning_rl.envs.players import RANDOM, is_checkpoint
from lightning_rl.policy import Policy
from lightning_rl.state import State

# Arguments that change what a score means, but not the experience.
SCORING_ARGUMENTS = (
    *("eval_env", "eval_env_kwargs", "eval_max_episode_steps", "eval_fixed_agents"),
    *("wrappers", "held_out_env", "held_out_env_kwargs"),
)
# Entries of `identity` that are absent where the data has no such thing.
OPTIONAL = ("demonstrations", "reward_wrappers")
# Marks a loaded checkpoint whose best scores have been taken out.
NEW_SCORE = "new_score"


def scoring_of(data: ExperienceDataModule) -> dict[str, Any]:
    """Return what a score depends on beyond `data.identity()`: the envs' code, evaluation, and the fixed agents."""
    arguments = argument_defaults(type(data)) | data.arguments
    chosen = {name: arguments[name] for name in SCORING_ARGUMENTS if name in arguments}
    found = to_plain(chosen) | {"the experience": "a log" if "source" in arguments else "an env"}
    for name, value in chosen.items():
        if unsaved(found[name]) and not is_ready(value):
            found[f"the checksum of {name} {checksums.VERSION}"] = checksums.contents(value)
    recipe = getattr(data, "recipe", data.eval_recipe)
    if recipe is None:
        return found
    found[f"the checksum of the env's code {checksums.VERSION}"] = _env_checksum(recipe.env)
    for argument in ("fixed_agents", "eval_fixed_agents"):
        for agent, player in getattr(recipe.lineup, argument).items():
            found |= _player_checksum(f"{argument}[{agent!r}]", player)
    return found


def _env_checksum(env: EnvLike) -> int:
    maker: Any = find_env(env)
    if isinstance(maker, str):
        spec = gym.registry.get(maker)
        maker = spec and spec.entry_point
    if isinstance(maker, str):
        maker = gym.envs.registration.load_env_creator(maker)
    return checksums.own_code(type(getattr(maker, "unwrapped", maker)) if is_ready(maker) else maker)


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


def describe_changes(data: ExperienceDataModule, identity: State, scoring: State) -> list[str]:
    """Say how the data differs from a saved `identity` and `scoring_of`. What only one side records is not compared."""
    absent = dict.fromkeys(OPTIONAL)
    before = hide_secrets(absent | scoring | identity)
    now = absent | scoring_of(data) | data.identity()
    changed = [name for name in now if name in before and before[name] != now[name]]
    return [f"{name} was {str(before[name])[:80]} and is now {str(now[name])[:80]}" for name in changed]


def forget_best_scores(checkpoint: State) -> None:
    """Take the scores to beat out of the saved states of `ModelCheckpoint` and `EarlyStopping`."""
    checkpoint[SECTION][NEW_SCORE] = True
    states = checkpoint["callbacks"]
    for name, state in list(states.items()):
        if not isinstance(state, dict):
            continue
        if state.get("best_model_score") is not None:
            state |= {"best_model_score": None, "best_model_path": "", "best_k_models": {}, "kth_best_model_path": ""}
        elif {"best_score", "wait_count"} <= state.keys():
            del states[name]
