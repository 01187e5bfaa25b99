"""The envs that a `RolloutDataModule`'s arguments describe. Playing in one needs neither that class nor Lightning."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_rl.envs.episodes import as_info_keys
from lightning_rl.envs.lookup import EnvLike, WrapperLike
from lightning_rl.envs.making import EnvMaker, Stepping
from lightning_rl.envs.roles import AgentRoles
from lightning_rl.errors import UsageError, check_count, optional


def rollout_makers(
    env: EnvLike,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] = (),
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    frame_stack: int = 1,
    stepping: Stepping = "sync",
    eval_env_kwargs: dict[str, Any] | None = None,
    eval_max_episode_steps: int | None = None,
    info_keys: Sequence[str] = (),
    drop_observations: Sequence[str] = (),
    teams: dict[str, Any] | None = None,
    fixed_agents: dict[str, Any] | None = None,
    eval_fixed_agents: dict[str, Any] | None = None,
    opponent_pool: int = 0,
    opponent_share: float = 0.5,
    privileged: Sequence[str] = (),
    cost: str | None = None,
) -> tuple[EnvMaker, EnvMaker]:
    """Return the makers of the envs for training and for evaluation."""
    for name, kwargs in (("env_kwargs", env_kwargs), ("eval_env_kwargs", eval_env_kwargs)):
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"{name} must be a dict of keyword arguments, not {kwargs!r}.")
    if cost is not None and not (isinstance(cost, str) and cost):
        raise UsageError(f"cost must be a key of the env's info, such as 'overheated', not {cost!r}.")
    maker = EnvMaker(
        env,
        env_kwargs or {},
        wrappers,
        max_episode_steps,
        action_repeat,
        frame_stack,
        stepping,
        info_keys=as_info_keys(info_keys),
        drop_observations=drop_observations,
        roles=AgentRoles(teams or {}, fixed_agents or {}, eval_fixed_agents or {}, opponent_pool, opponent_share),
        privileged=privileged,
    ).with_cost(cost or "")
    eval_limit = optional(check_count, "eval_max_episode_steps", eval_max_episode_steps) or max_episode_steps
    eval_maker = replace(maker, kwargs={**maker.kwargs, **(eval_env_kwargs or {})}, max_episode_steps=eval_limit)
    return maker, eval_maker
