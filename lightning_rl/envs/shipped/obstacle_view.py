"""Frames of the cart-pole among obstacles, drawn with pygame."""

import numpy as np

from lightning_rl.envs.shipped import obstacle_world as world
from lightning_rl.errors import import_extra

WIDTH, HEIGHT = 1024, 224  # multiples of 16, as video encoders want
PIXELS_PER_METRE = 16
BACKGROUND, INK, OBSTACLE, GOAL = (255, 255, 255), (40, 40, 40), (150, 156, 165), (0, 158, 115)
POLE, POLE_IN_COLLISION = (0, 114, 178), (213, 60, 0)


class View:
    """Draws in memory. Only `show` opens a window."""

    def __init__(self, goal: float) -> None:
        self._pygame = import_extra("pygame", "video")
        self._goal = goal
        self._canvas = self._pygame.Surface((WIDTH, HEIGHT))
        self._clock = self._pygame.time.Clock()
        self._shown = False

    def draw(self, state: world.State, obstacles: world.Centres) -> None:
        draw, canvas, height = self._pygame.draw, self._canvas, world.PIVOT_HEIGHT
        canvas.fill(BACKGROUND)
        draw.line(canvas, INK, _pixel(-world.MAX_POSITION, 0), _pixel(world.MAX_POSITION, 0))
        draw.line(canvas, GOAL, _pixel(self._goal, -4), _pixel(self._goal, 5), 3)
        for x, y in obstacles:
            draw.rect(canvas, OBSTACLE, _box(x, y, world.OBSTACLE_SIDE, world.OBSTACLE_SIDE))
        draw.rect(canvas, INK, _box(state.position, height / 2, 1.6, height))
        colour = POLE_IN_COLLISION if world.collides(state.position, state.angle, obstacles) else POLE
        tip = _pixel(*world.tip(state.position, state.angle))
        draw.line(canvas, colour, _pixel(state.position, height), tip, 3)
        draw.circle(canvas, colour, tip, 3)

    def pixels(self) -> np.ndarray:
        """The last drawing, as `[height, width, 3]` bytes."""
        return np.ascontiguousarray(self._pygame.surfarray.array3d(self._canvas).swapaxes(0, 1))

    def show(self, frames_per_second: int) -> None:
        """Put the last drawing in the window, and wait until the next is due."""
        display = self._pygame.display
        window = display.get_surface() if self._shown else None
        if window is None:
            display.init()
            window = display.set_mode((WIDTH, HEIGHT))
            display.set_caption("Cart-pole among obstacles")
            self._shown = True
        window.blit(self._canvas, (0, 0))
        self._pygame.event.pump()
        display.flip()
        self._clock.tick(frames_per_second)

    def close(self) -> None:
        if self._shown:
            self._pygame.display.quit()


def _pixel(x: float, y: float) -> tuple[int, int]:
    return round(WIDTH / 2 + x * PIXELS_PER_METRE), round(HEIGHT / 2 - (y - world.PIVOT_HEIGHT) * PIXELS_PER_METRE)


def _box(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    return *_pixel(x - width / 2, y + height / 2), width * PIXELS_PER_METRE, height * PIXELS_PER_METRE
