"""Putting each kind of env behind the `Envs` that suits it."""

import os
from contextlib import closing
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from lightning_rl.envs import sizes
from lightning_rl.envs import wrappers as gym_wrappers
from lightning_rl.envs.base import Envs
from lightning_rl.envs.dropping import DroppedParts
from lightning_rl.envs.gym_envs import GymEnvs
from lightning_rl.envs.gym_vector_envs import DECLARE_MODE, AsVectorEnv, EnvPoolEnvs, GymVectorEnvs, is_envpool
from lightning_rl.envs.infos import totalled_keys
from lightning_rl.envs.matches import MatchEnvs
from lightning_rl.envs.members import Findings, prepare, unreachable_wrappers
from lightning_rl.envs.old_api import refuse_old_env
from lightning_rl.envs.pettingzoo_envs import PettingZooEnvs
from lightning_rl.envs.reward_wrappers import report_raw_reward
from lightning_rl.envs.step_limits import step_limit
from lightning_rl.envs.subprocesses import EnvProcesses
from lightning_rl.envs.tuple_agents import TupleAgents, has_tuple_of_agents
from lightning_rl.envs.turns import Turns
from lightning_rl.errors import UsageError, import_extra

if TYPE_CHECKING:
    from torchrl.envs import EnvBase

    from lightning_rl.envs.recipe import EnvRecipe


class BatchMaker:
    """Makes one batch of a recipe's envs. Their episodes are not started."""

    def __init__(self, recipe: "EnvRecipe", num_envs: int, seed: int) -> None:
        self.recipe, self.name, self.seed, self.is_instance = recipe, recipe.name, seed, recipe.is_instance
        self.num_envs = 1 if self.is_instance else num_envs
        self.dropped = DroppedParts(recipe.drop_observations)

    def make(self) -> Envs:
        """Return the batch."""
        if self.is_instance:
            self._refuse("a ready env", "stepping")
        if self.recipe.stepping == "envpool":
            return self._envpool()
        first = self.recipe.make(self.num_envs)
        batched = isinstance(first, VectorEnv) or ("EnvBase" in kinds_of(first) and bool(first.batch_size))
        envs = self._batch_of(first)
        envs.keeps_its_size = self.is_instance or (batched and not self.recipe.needs("num_envs"))
        if self.is_instance:
            envs.borrowed, envs.replayable = True, False
        return envs

    def _batch_of(self, first: Any) -> Envs:
        refuse_old_env(first, self.name)
        kinds = kinds_of(first)
        if "AECEnv" in kinds:
            self._refuse("a turn-based env", "stepping", "action_repeat")
            return self._pettingzoo([Turns(env) for env in self._copies(first)])
        if isinstance(first, VectorEnv):
            return self._vector(first)
        if isinstance(first, gym.Env) and _is_a_batch(first):
            if "autoreset_mode" in first.metadata:
                return self._vector(AsVectorEnv(first))
            raise UsageError(
                f"{self.name} steps {first.unwrapped.num_envs} envs at once, so it is taken as a VectorEnv, but does "  # type: ignore[attr-defined]
                f"not say when it resets. {DECLARE_MODE}"
            )
        if isinstance(first, gym.Env) and has_tuple_of_agents(first, may_try=not self.is_instance):
            self._refuse("an env with a Tuple of agents", "stepping")
            return self._pettingzoo([TupleAgents(x, self.name, report_raw_reward(x)) for x in self._copies(first)])
        if isinstance(first, gym.Env):
            return self._gymnasium(first)
        if "EnvBase" in kinds:  # Before PettingZoo: TorchRL has a ParallelEnv too.
            return self._torchrl(first)
        if "ParallelEnv" in kinds or hasattr(first, "possible_agents"):
            self._refuse("a PettingZoo env", "stepping")
            return self._pettingzoo(self._copies(first))
        raise UsageError(
            f"{self.name} gave a {type(first).__name__}, which is not a Gymnasium env or vector env, a PettingZoo "
            "env or a TorchRL env. Subclass gymnasium.Env."
        )

    def _copies(self, first: Any) -> list[Any]:
        return sizes.make_copies(first, self.recipe.make, self.num_envs)

    def _refuse(self, kind: str, *fields: str) -> None:
        for name in fields:
            if getattr(self.recipe, name) != getattr(type(self.recipe), name):
                raise UsageError(
                    f"{name} cannot be applied to {kind}, which {self.name} is. Leave it out, and set it up in the env."
                )

    def _vector(self, env: VectorEnv) -> Envs:
        self._refuse("a vector env", "stepping", "action_repeat", "max_episode_steps")
        recipe, limit = self.recipe, getattr(env.spec, "max_episode_steps", None)
        if is_envpool(env.unwrapped):
            again = None if self.is_instance else lambda _: recipe.make(self.num_envs)
            return EnvPoolEnvs(self.name, env, again, limit, recipe.frame_stack, self.dropped)
        untouched = self.is_instance and isinstance(env.unwrapped, AsyncVectorEnv)  # Preparing makes its envs again.
        envs = GymVectorEnvs(
            self.name, env, limit, recipe.frame_stack, 1, self.dropped, Findings() if untouched else None
        )
        if untouched and (names := unreachable_wrappers(env)):
            envs.faults.append(
                f"The processes of the ready {self.name} hold {' and '.join(names)}, which cannot be reached there, so "
                "logged returns or a saved policy would be wrong. Pass a function that makes the vector env."
            )
        return envs

    def _pettingzoo(self, envs: list[Any]) -> Envs:
        kind = MatchEnvs if isinstance(envs[0], Turns) or self.recipe.lineup.has_other_players else PettingZooEnvs
        return kind(self.recipe, envs, self.dropped)

    def _adapt(self, env: gym.Env) -> gym.Env:
        recipe = self.recipe
        if recipe.frame_stack == 1:
            env = gym_wrappers.unstack(env)[0]
        if env.has_wrapper_attr("action_masks"):
            env = gym_wrappers.MaskInInfo(env)
        if recipe.action_repeat > 1:
            env = gym_wrappers.ActionRepeat(env, recipe.action_repeat, self.name, totalled_keys(recipe.info_keys))
        return env

    def _gymnasium(self, first: gym.Env) -> Envs:
        recipe = self.recipe
        frame_stack = recipe.frame_stack if recipe.frame_stack > 1 else gym_wrappers.unstack(first)[1]
        shared = (step_limit(first), frame_stack, recipe.action_repeat, self.dropped)
        if recipe.stepping != "subprocess":
            threads = usable_cores(self.num_envs) if recipe.stepping == "threads" else 1
            return GymEnvs(self.name, [self._adapt(env) for env in self._copies(first)], *shared, threads=threads)
        with closing(self._adapt(first)) as sample:
            self.dropped.kept(sample.observation_space, self.name)  # Gymnasium's own refusal names no way out.
            findings = prepare(sample)
        vector = EnvProcesses(
            self.name, lambda: self._adapt(recipe.make()), sample, self.num_envs, self.seed, not self.dropped.names
        )
        return GymVectorEnvs(self.name, vector, *shared, findings)

    def _envpool(self) -> Envs:
        envpool, recipe = import_extra("envpool", "envpool"), self.recipe
        if recipe.wrappers or recipe.action_repeat > 1 or recipe.env not in envpool.list_all_envs():
            raise UsageError(
                f"stepping='envpool' needs one of envpool's own ids, with no wrappers or action_repeat, not "
                f"{self.name}. Use stepping='subprocess'."
            )
        limit = {"max_episode_steps": recipe.max_episode_steps} if recipe.max_episode_steps else {}
        settings = {"num_threads": usable_cores(self.num_envs), **limit, **recipe.kwargs}

        def make(seed: int) -> VectorEnv:
            # envpool seeds env i with seed + i, which must stay a 32-bit number.
            return envpool.make_gymnasium(recipe.env, num_envs=self.num_envs, seed=seed % 2**30, **settings)

        pool: Any = make(self.seed)
        return EnvPoolEnvs(self.name, pool, make, pool.config["max_episode_steps"], recipe.frame_stack, self.dropped)

    def _torchrl(self, first: "EnvBase") -> Envs:
        from lightning_rl.envs.torchrl_envs import TorchRLEnvs, in_series

        self._refuse("a TorchRL env", "stepping", "action_repeat")
        recipe = self.recipe
        if recipe.lineup.has_other_players:
            raise UsageError(
                f"fixed_agents, eval_fixed_agents and opponent_pool need a PettingZoo env or a Tuple of agents, and "
                f"{self.name} is a TorchRL env. Script those agents in the env, or freeze their group's actor."
            )
        first_look = self.num_envs == 1 and not self.is_instance
        members = [] if first.batch_size else self._copies(first)
        batch = in_series(members) if members else first
        return TorchRLEnvs(recipe, batch, self.dropped, members, recipe.make if first_look else None)


def usable_cores(at_most: int) -> int:
    """Return how many cores this process may use, up to `at_most`."""
    return min(at_most, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _is_a_batch(env: gym.Env) -> bool:
    """Whether an env has a vector env's attributes, as those of GPU simulators do."""
    return getattr(env.unwrapped, "num_envs", 1) != 1 and hasattr(env.unwrapped, "single_observation_space")


def kinds_of(env: object) -> set[str]:
    """Return the names of an env's classes, which tell its family without importing any."""
    return {cls.__name__ for cls in type(env).__mro__}
