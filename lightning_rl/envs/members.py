"""Preparing each single env of a batch, so that each of its episodes follows from its seed alone."""

import functools
import inspect
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lightning_rl.envs.reward_wrappers import (
    Statistics,
    load_statistics,
    report_raw_reward,
    statistics_of,
    task_wrappers,
)
from lightning_rl.envs.wrappers import copy_repeated_actions, drifting_observations, layers, normalizes_observations

if TYPE_CHECKING:
    from ale_py.env import AtariEnv
    from minatar.gym import BaseEnv as MinAtarEnv


# The methods that each prepared env gets, for a vector env's `call`.
GET_STATISTICS = "lightning_rl_reward_statistics"
LOAD_STATISTICS = "lightning_rl_load_reward_statistics"
# An env in another process with none of these attributes has nothing to prepare.
SIGNS = ("reward", "return_rms", "obs_rms", "num_repeats", "ale", "game")
# ALE writes a state as six numbers, then the emulator's part. Each number, and each part's length, takes four bytes.
LENGTH = struct.Struct("<i")
EMULATOR_LENGTH_AT = 24


@dataclass(frozen=True)
class Findings:
    """What preparing some envs found in any of them."""

    changed: bool = False
    wraps_rewards: bool = False
    normalizes_rewards: bool = False
    normalizes_observations: bool = False
    task_wrappers: tuple[str, ...] = ()
    holds_actions: bool = False

    def faults(self, name: str, masked: bool) -> list[str]:
        """Return why a new run must not train in these envs."""
        faults = []
        if self.normalizes_observations:
            faults.append(drifting_observations("NormalizeObservation", name))
        if self.holds_actions and masked:
            faults.append(
                f"RepeatAction would hold an action after the mask of {name} has forbidden it. Remove it, and give a "
                "single env with action_repeat."
            )
        return faults

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(
            *(ours or theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def prepare(env: gym.Env, index: int = 0) -> Findings:
    """Mend an env's resets, guard its repeated actions and have it report raw rewards, all in place."""
    mended = mend_resets(env)
    repeats = copy_repeated_actions(env)
    wraps_rewards = report_raw_reward(env)
    if isinstance(env, gym.Wrapper):
        setattr(env, GET_STATISTICS, functools.partial(statistics_of, env))
        setattr(env, LOAD_STATISTICS, functools.partial(_load_own, env, index))
    return Findings(
        changed=mended or repeats or wraps_rewards,
        wraps_rewards=wraps_rewards,
        normalizes_rewards=bool(statistics_of(env)),
        normalizes_observations=normalizes_observations(env),
        task_wrappers=task_wrappers(env),
        holds_actions=any(type(layer).__name__ == "RepeatAction" for layer in layers(env)),
    )


def _load_own(env: gym.Env, index: int, statistics: Sequence[Statistics]) -> None:
    load_statistics(env, statistics[index] if index < len(statistics) else [])


def prepare_all(envs: Sequence[gym.Env]) -> Findings:
    """Prepare the envs of a batch."""
    return functools.reduce(Findings.__or__, (prepare(env, index) for index, env in enumerate(envs)))


def make_prepared(make: Callable[[], gym.Env], index: int) -> gym.Env:
    """Make and prepare the env at `index` of a batch."""
    env = make()
    prepare(env, index)
    return env


def prepare_members(env: VectorEnv) -> Findings:
    """Prepare the envs inside a user's vector env, if it is one of Gymnasium's two."""
    vector = env.unwrapped
    if isinstance(vector, SyncVectorEnv):
        return prepare_all(vector.envs)
    if not isinstance(vector, AsyncVectorEnv):
        return Findings()
    signs = zip(*(vector.call("has_wrapper_attr", name) for name in SIGNS), strict=True)
    findings = Findings()
    for shown, make in dict(zip(signs, vector.env_fns, strict=True)).items():  # One env of each sort is looked at.
        if any(shown):
            with closing(make()) as sample:
                findings |= prepare(sample)
    if findings.changed:
        _start_again(vector)
    return findings


def unreachable_wrappers(env: VectorEnv) -> list[str]:
    """Return the wrappers in a running `AsyncVectorEnv` that would need preparing or looking into."""
    described = "".join(env.unwrapped.call("__str__"))  # type: ignore[attr-defined]
    return [name for name in ("ClipReward", "NormalizeReward", "NormalizeObservation") if f"<{name}<" in described]


def _start_again(vector: AsyncVectorEnv) -> None:
    """Replace the workers by ones with prepared envs. Gymnasium cannot hand a running worker's env to a function."""
    names = inspect.signature(AsyncVectorEnv).parameters
    arguments = {name: getattr(vector, name) for name in names if hasattr(vector, name)}
    arguments["env_fns"] = [functools.partial(make_prepared, make, index) for index, make in enumerate(vector.env_fns)]
    vector.close()
    vector.closed = False
    AsyncVectorEnv.__init__(vector, **arguments)


def mend_resets(env: gym.Env) -> bool:
    """Mend the resets of such an env in place, and return whether it is one."""
    inner: Any = env.unwrapped
    if _is_a(env, "ale_py.env", "AtariEnv"):
        # A subclass may do more when it loads a game, and sound is not part of a state.
        stock = getattr(inner.load_game, "__qualname__", None) == "AtariEnv.load_game"
        if stock and not getattr(inner, "sound_obs", False):
            inner.load_game = _RestoreGame(inner)
        return True
    if _is_a(env, "minatar.gym", "BaseEnv"):
        inner.game.reset = _ForgetLastAction(inner)
        return True
    if _is_a(env, "lbforaging.foraging.environment", "ForagingEnv"):
        inner.spawn_players = _ForgetPlaces(inner)
        return True
    return False


class _RestoreGame:
    """Stands in for `load_game`, which ALE calls at every seeded reset only to seed its sticky actions.

    It restores the state of the freshly loaded game, with the generator's part rewritten for the new seed, which gives
    the same episode. If loading draws random numbers, or the state is laid out in another way, the ROM is loaded.
    """

    def __init__(self, env: "AtariEnv") -> None:
        self.ale = env.ale
        self.load_game = env.load_game
        self.loaded: tuple[bytes, bytes] | None = None  # The state, and the generator's part of it.

    def __call__(self) -> None:
        from ale_py import ALEState

        # numpy's legacy generator is the same Mersenne Twister, and is seeded in the same way.
        twister: Any = np.random.RandomState(self.ale.getInt("random_seed") % 2**32).get_state()
        generator = " ".join(map(str, twister[1].tolist())).encode()
        if self.loaded is not None:
            self.ale.restoreState(ALEState(_with_generator(*self.loaded, generator)))
            return
        self.load_game()
        state = self.ale.cloneState(include_rng=True).serialize()
        if isinstance(state, bytes) and generator in state and _can_be_rewritten(state, generator):
            self.loaded = (state, generator)


def _can_be_rewritten(state: bytes, generator: bytes) -> bool:
    """Whether both lengths are where they are expected, and no number has been drawn since seeding."""
    start = state.rindex(generator)
    length, emulator_length = (LENGTH.unpack_from(state, at)[0] for at in (start - LENGTH.size, EMULATOR_LENGTH_AT))
    return length - len(generator) in (0, len(b" 624")) and start + length == EMULATOR_LENGTH_AT + 4 + emulator_length


def _with_generator(state: bytes, old: bytes, new: bytes) -> bytes:
    start = state.rindex(old)
    changed = bytearray(state[:start] + new + state[start + len(old) :])
    for at in (EMULATOR_LENGTH_AT, start - LENGTH.size):
        LENGTH.pack_into(changed, at, LENGTH.unpack_from(changed, at)[0] + len(new) - len(old))
    return bytes(changed)


class _ForgetLastAction:
    """Stands in for MinAtar's `reset`, which lets an episode's last action stick in the next one."""

    def __init__(self, env: "MinAtarEnv") -> None:
        self.game = env.game
        self.reset = env.game.reset

    def __call__(self) -> None:
        self.game.last_action = 0
        self.reset()


class _ForgetPlaces:
    """Stands in for level-based foraging's `spawn_players`, which avoids the places where the last episode ended."""

    def __init__(self, env: Any) -> None:
        self.players = env.players
        self.spawn_players = env.spawn_players

    def __call__(self, *levels: object) -> None:
        for player in self.players:
            player.position = None
        self.spawn_players(*levels)


def _is_a(env: gym.Env, module: str, name: str) -> bool:
    return isinstance(env.unwrapped, getattr(sys.modules.get(module), name, ()))
