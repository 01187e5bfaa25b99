"""Making each episode of ALE, MinAtar and foraging follow from its seed alone, at the cost of an ordinary reset."""

import struct
import sys
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

if TYPE_CHECKING:
    from ale_py.env import AtariEnv
    from minatar.gym import BaseEnv as MinAtarEnv

# ALE writes a state as six numbers, then the emulator's part. Each number, and each part's length, takes four bytes.
LENGTH, EMULATOR_LENGTH_AT = struct.Struct("<i"), 24


class _RestoreGame:
    """Stands in for `load_game`, which ALE calls at every seeded reset only to seed its sticky actions.

    It restores the state of the freshly loaded game, with the generator's part rewritten for the new seed, which gives
    the same episode. If loading draws random numbers, or the state is laid out in another way, the ROM is loaded.
    """

    def __init__(self, env: "AtariEnv") -> None:
        self.ale, self.load_game = env.ale, env.load_game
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
        self.game, self.reset = env.game, env.game.reset

    def __call__(self) -> None:
        self.game.last_action = 0
        self.reset()


class _ForgetPlaces:
    """Stands in for level-based foraging's `spawn_players`, which avoids the places where the last episode ended."""

    def __init__(self, env: Any) -> None:
        self.players, self.spawn_players = env.players, env.spawn_players

    def __call__(self, *levels: object) -> None:
        for player in self.players:
            player.position = None
        self.spawn_players(*levels)


def _is_a(env: gym.Env, module: str, name: str) -> bool:
    return isinstance(env.unwrapped, getattr(sys.modules.get(module), name, ()))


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
