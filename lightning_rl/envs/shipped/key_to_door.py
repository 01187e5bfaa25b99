"""A grid task whose one reward comes long after the action that earns it (Mesnard et al., 2021)."""

import gymnasium as gym
import numpy as np

from lightning_rl.envs.wrappers import Info
from lightning_rl.errors import check_choice, check_count

KEY_ROOM, EMPTY_ROOM, DOOR_ROOM = range(3)
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
FLOOR, AGENT, KEY, DOOR = (240, 240, 240), (40, 90, 200), (230, 180, 20), (130, 70, 30)
CELL_PIXELS = 32


class KeyToDoor(gym.Env[np.ndarray, np.int64]):
    """Three square rooms in turn: one with a key, an empty one, and one with a door.

    Walking into the door ends the episode. It pays 1 if the key was picked up, and nothing else pays. The first and
    the last room allow just enough steps to cross them. The actions are up, down, left and right.

    The observation is the room as a one-hot code, the share of its steps that are left, the agent's row and column, and
    the offset to the key or the door if one is there. After the first room it does not show whether the key was taken.

    `info["has_key"]` reports the key.

    Args:
        size: The cells along each side of a room.
        wait_steps: The steps in the empty room.
        render_mode: "rgb_array".
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    position: np.ndarray
    item: np.ndarray | None  # The key or the door.

    def __init__(self, size: int = 4, wait_steps: int = 8, render_mode: str | None = None) -> None:
        self.size = check_count("size", size, low=2)
        self.room_steps = (2 * self.size - 2, check_count("wait_steps", wait_steps), 2 * self.size - 2)
        self.render_mode = check_choice("render_mode", render_mode, (None, "rgb_array"))
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (8,), np.float32)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.has_key = False
        self._enter(KEY_ROOM)
        return self._observe(), {"has_key": False}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.position = np.clip(self.position + MOVES[action], 0, self.size - 1)
        self.steps_left -= 1
        reached = self.item is not None and bool((self.position == self.item).all())
        ended = self.room == DOOR_ROOM and (reached or not self.steps_left)
        if reached and self.room == KEY_ROOM:
            self.has_key, self.item = True, None
        if not (ended or self.steps_left):
            self._enter(self.room + 1)
        return self._observe(), float(ended and reached and self.has_key), ended, False, {"has_key": self.has_key}

    def render(self) -> np.ndarray:
        cells = np.full((self.size, self.size, 3), FLOOR, np.uint8)
        if self.item is not None:
            cells[tuple(self.item)] = KEY if self.room == KEY_ROOM else DOOR
        cells[tuple(self.position)] = AGENT
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)

    def _enter(self, room: int) -> None:
        self.room, self.steps_left = room, self.room_steps[room]
        self.position, item = np.stack(np.divmod(self.np_random.choice(self.size**2, 2, replace=False), self.size), 1)
        self.item = None if room == EMPTY_ROOM else item

    def _observe(self) -> np.ndarray:
        offset = np.zeros(2) if self.item is None else self.item - self.position
        places = np.concatenate([self.position, offset]) / (self.size - 1)
        return np.array([*np.eye(3)[self.room], self.steps_left / self.room_steps[self.room], *places], np.float32)
