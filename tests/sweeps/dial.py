"""An env whose return is known by hand, and which fails or hangs when it is told to."""

import os
import signal
import time
from pathlib import Path

from tests import toys

GATE, WAITING = Path("gate"), Path("waiting")
TINY = {
    "model": {"class_path": "PPO", "rollout_steps": 4, "batch_size": 8, "update_epochs": 1},
    "data": {"env": "tests.sweeps.dial:Dial", "num_envs": 2, "total_frames": 32, "frames_per_epoch": 8},
    "data.eval_episodes": 1,
    "trainer": {"accelerator": "cpu", "default_root_dir": "out"},
}
steps = 0


def worth(level):
    """The return of an episode, whatever the policy does."""
    return -2.0 * (level - 3) ** 2


class Dial(toys.Counting):
    """From this process's 25th step on, which is after two epochs, it waits while `GATE` names its folder's level."""

    def __init__(self, level=3.0, fault=None):
        super().__init__(length=2)
        self.level, self.fault = level, fault

    def step(self, action):
        global steps
        steps += 1
        if self.fault == "raise" and not Path("mended").exists():
            raise ZeroDivisionError("the dial broke")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while steps > 24 and GATE.exists() and GATE.read_text() in ("", str(self.level)):
            WAITING.with_suffix(f".{os.getpid()}").touch()
            time.sleep(0.05)
        observation, _, *rest = super().step(action)
        return observation, 1e38 if self.fault == "diverge" else worth(self.level) / 2, *rest


def waiting(count=1):
    """Return the ids of the processes at the gate, once there are so many."""
    wait_until(lambda: len(list(Path().glob("waiting.*"))) >= count)
    return [int(path.suffix[1:]) for path in Path().glob("waiting.*")]


def wait_until(condition):
    deadline = time.monotonic() + 600  # Only a hang takes this long.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
