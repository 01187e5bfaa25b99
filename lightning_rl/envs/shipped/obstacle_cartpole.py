"""A cart-pole that has to cross a track among square obstacles."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.shipped import obstacle_world as world
from lightning_rl.envs.shipped.obstacle_view import View
from lightning_rl.envs.wrappers import Info
from lightning_rl.errors import UsageError, check_choice, check_count

START = -20.0
GOAL = 20.0
REWARD_PER_METRE = 0.1  # at 1, PPO settles for full throttle into the first obstacle
GOAL_REWARD = 20.0
COLLISION_REWARD = -10.0
MAX_FORCE = 300.0
STEP_SECONDS = 0.05
SUBSTEPS = 5
START_NOISE = 0.05
OBSTACLES_SEEN = 2
SIGHT = (20.0, 5.0)  # offsets to an obstacle, along and across the track, are observed as shares of these
OBSTACLE_SPAN = (-12.0, 18.0)
CLEARANCE = (1.5, 2.2)  # from the pivot's height to a drawn obstacle's nearest edge


def draw_obstacles(generator: np.random.Generator, count: int) -> world.Centres:
    """Put one obstacle in each of `count` equal stretches of the track, above or below it and within the pole's reach.

    A pole within 36 degrees of horizontal clears them all.
    """
    left, right = OBSTACLE_SPAN
    stretch = (right - left) / max(count, 1)
    play = max(stretch - world.OBSTACLE_SIDE, 0.0) / 2
    xs = left + stretch * (np.arange(count) + 0.5) + generator.uniform(-play, play, count)
    distances = generator.uniform(*CLEARANCE, count) + world.OBSTACLE_SIDE / 2
    ys = world.PIVOT_HEIGHT + generator.choice([-1.0, 1.0], count) * distances
    return list(zip(xs.tolist(), ys.tolist(), strict=True))


class ObstacleCartPole(gym.Env[np.ndarray, np.ndarray]):
    """Drive from x = -20 to x = 20 without leaving the track or touching an obstacle with the pole.

    The action is the force on the cart, as a share of 300 N, and is clipped to [-1, 1]. The reward is 0.1 for each
    metre gained, plus 20 at the goal or minus 10 for a collision, so a success returns about 24. Both end the episode,
    and `info` reports them as "is_success" and "collision". The registered id truncates after 200 steps. There is a
    collision when the cart passes x = ±30, or when any point of the pole, its pivot included, touches a square. The
    cart starts at rest with the pole upright, and each of the four state variables gets uniform noise of ±0.05.

    | Index | Observation, clipped to [-1, 1] |
    |---|---|
    | 0, 1 | The cart's position / 30, and its speed / 40 |
    | 2, 3, 4 | The cosine and the sine of the pole's angle θ, and its angular speed / 2 |
    | 5, 6 | The offset from the pivot to the next obstacle's centre, as Δx / 20 and Δy / 5 |
    | 7, 8 | The same for the obstacle after that one |

    An obstacle stays the next one until its centre is 4.5 m behind the cart. Where there is no further one, its two
    numbers are (1, 0). A random layout divides x from -12 to 18 into equal stretches with one square each, above or
    below the track, whose nearest edge is 1.5 to 2.2 m from the pivot's height. A pole within 36° of horizontal clears
    them all. The present layout is the attribute `obstacles`.

    The cart's mass M is 10 kg. The pole's length L is 2.5 m, from a pivot at height 0.5 m. Its mass m of 5 kg is
    centred on the tip, with an inertia I of 10 kg m² about that point. Gravity g is 9.8 m/s², there is no friction, and
    squares have a side of 4 m.

    ```text
    (M + m) x'' + m L cos θ θ''      = F + m L sin θ θ'²
    m L cos θ x'' + (I + m L²) θ''   = m g L sin θ
    ```

    A step lasts 0.05 s, in five midpoint substeps with a collision test after each. The speed is limited to ±40 m/s and
    the angular speed to ±2 rad/s. The pole can turn all the way round, passing through the track.

    Args:
        obstacles: The squares' centres, as `[x, y]` pairs. Without them, centres are drawn.
        obstacle_seed: Draws one layout for all episodes. Without it, each reset draws a new one.
        num_obstacles: How many to draw.
        render_mode: "rgb_array", which needs no screen, or "human". Both need the `video` extra.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": round(1 / STEP_SECONDS)}  # noqa: RUF012

    def __init__(
        self,
        obstacles: Sequence[Sequence[float]] | None = None,
        obstacle_seed: int | None = None,
        num_obstacles: int = 3,
        render_mode: str | None = None,
    ) -> None:
        if obstacles is not None and obstacle_seed is not None:
            raise UsageError("obstacles and obstacle_seed both set the layout. Give one of them.")
        self.render_mode = check_choice("render_mode", render_mode, [None, "human", "rgb_array"])
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (5 + 2 * OBSTACLES_SEEN,), np.float32)
        self.state = world.State(START, 0.0, 0.0, 0.0)
        self.obstacles: world.Centres = []
        self._num_obstacles = check_count("num_obstacles", num_obstacles, low=0)
        self._redraw = obstacles is None and obstacle_seed is None
        self._view: View | None = None
        if obstacles is not None:
            self.obstacles = world.check_obstacles(obstacles)
        elif obstacle_seed is not None:
            generator = np.random.default_rng(check_count("obstacle_seed", obstacle_seed, low=0))
            self.obstacles = draw_obstacles(generator, self._num_obstacles)
        if world.collides(START, 0.0, self.obstacles):
            raise UsageError(f"An obstacle touches the upright pole at the start, x = {START:g}. Move its centre.")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        if self._redraw:
            self.obstacles = draw_obstacles(self.np_random, self._num_obstacles)
        offset, *rest = self.np_random.uniform(-START_NOISE, START_NOISE, 4).tolist()
        self.state = world.State(START + offset, *rest)
        if self.render_mode == "human":
            self.render()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        values = np.asarray(action, dtype=float)
        if values.size != 1 or math.isnan(share := values.item()):
            raise UsageError(f"The action must be one number from -1 to 1, not {values.tolist()}.")
        force = MAX_FORCE * min(max(share, -1.0), 1.0)
        state = self.state
        for _ in range(SUBSTEPS):
            state = world.advance(state, force, STEP_SECONDS / SUBSTEPS)
            collision = world.collides(state.position, state.angle, self.obstacles)
            success = state.position >= GOAL and not collision
            if collision or success:
                break
        gained = state.position - self.state.position
        reward = REWARD_PER_METRE * gained + GOAL_REWARD * success + COLLISION_REWARD * collision
        self.state = state
        if self.render_mode == "human":
            self.render()
        return self._observe(), reward, collision or success, False, {"collision": collision, "is_success": success}

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn('There is nothing to render. Make the env with render_mode="rgb_array" or "human".')
            return None
        if self._view is None:
            self._view = View(GOAL)
        self._view.draw(self.state, self.obstacles)
        if self.render_mode == "rgb_array":
            return self._view.pixels()
        self._view.show(self.metadata["render_fps"])
        return None

    def close(self) -> None:
        if self._view is not None:
            self._view.close()
            self._view = None

    def _observe(self) -> np.ndarray:
        position, speed, angle, angular_speed = self.state
        values = [
            position / world.MAX_POSITION,
            speed / world.MAX_SPEED,
            math.cos(angle),
            math.sin(angle),
            angular_speed / world.MAX_ANGULAR_SPEED,
        ]
        passed = position - world.POLE_LENGTH - world.OBSTACLE_SIDE / 2
        ahead = [centre for centre in self.obstacles if centre[0] >= passed][:OBSTACLES_SEEN]
        for x, y in ahead:
            values += (x - position) / SIGHT[0], (y - world.PIVOT_HEIGHT) / SIGHT[1]
        values += [1.0, 0.0] * (OBSTACLES_SEEN - len(ahead))
        return np.array([1.0 if v > 1.0 else -1.0 if v < -1.0 else v for v in values], dtype=np.float32)
