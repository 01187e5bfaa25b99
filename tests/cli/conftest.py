import json
import sys
from pathlib import Path

import pytest

from lightning_rl.cli import main

TINY = """\
model:
  class_path: PPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [8]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [8]}}
    rollout_steps: 4
    batch_size: 4
    update_epochs: 1
    schedule: constant
data:
  init_args:
    env: CartPole-v1
    num_envs: 2
    total_frames: 48
    frames_per_epoch: 24
    eval_episodes: 2
trainer:
  accelerator: cpu
  default_root_dir: run
  enable_progress_bar: false
"""


class Command:
    """Runs `lightning-rl` in this process."""

    def __init__(self, capture):
        self.capture = capture

    def __call__(self, *words):
        self.capture.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        self.out, self.err = self.capture.readouterr()
        return status

    def report(self, *words):
        assert self(*words, "--json") == 0, self.err
        return json.loads(self.out)

    def refusal(self, *words):
        """Return the one line that bad input is answered with."""
        assert self(*words) == 2, self.err
        (line,) = [line for line in self.err.splitlines() if not line.startswith("warning: ")]
        assert line.startswith("error: ") and len(line) < 320 and not self.out
        return line


@pytest.fixture
def command(capfd, monkeypatch, _clean_slate):
    """The command, in a folder that holds tiny.yaml."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lightning-rl"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # So that what the command sets is undone.
        monkeypatch.setenv(name, "0")
        monkeypatch.delenv(name)
    Path("tiny.yaml").write_text(TINY)
    return Command(capfd)


@pytest.fixture
def last(command):
    """The last checkpoint of a finished run of tiny.yaml."""
    return Path(command.report("fit", "--config", "tiny.yaml")["last"])
