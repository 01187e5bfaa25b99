import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.errors import UsageError


class Log:
    """Three episodes of 3, 1 and 4 steps. The second ends at a time limit."""

    def __init__(self):
        generator = np.random.default_rng(0)
        self.lengths = [3, 1, 4]
        self.paths = [generator.normal(size=(length + 1, 2)).astype(np.float32) for length in self.lengths]
        self.flat = {
            "observations": np.concatenate([path[:-1] for path in self.paths]),
            "next_observations": np.concatenate([path[1:] for path in self.paths]),
            "actions": generator.normal(size=(8, 2)).astype(np.float32),
            "rewards": np.arange(1.0, 9.0),
            "terminals": np.isin(np.arange(8), [2, 7]),
            "timeouts": np.arange(8) == 3,
        }
        self.episodes = [
            {key: value[start:end].copy() for key, value in self.flat.items() if key != "timeouts"}
            for start, end in [(0, 3), (3, 4), (4, 8)]
        ]

    def check(self, source, **options):
        data = read_trajectories(source, ReadOptions(**options))
        assert data.lengths.tolist() == self.lengths
        assert data.returns.tolist() == [6, 4, 26]
        np.testing.assert_array_equal(data.observations[()], self.flat["observations"])
        np.testing.assert_array_equal(data.actions, self.flat["actions"])
        return data

    def check_transitions(self, source, **options):
        data, rows = self.check(source, **options), np.arange(8)
        assert data.terminated.tolist() == [True, False, True]
        assert data.transition_rows().tolist() == rows.tolist()
        np.testing.assert_array_equal(data.is_terminal(rows), self.flat["terminals"])
        np.testing.assert_array_equal(data.next_observations(rows)[()], self.flat["next_observations"])
        assert data.ending_notes == []
        return data

    def table(self):
        table = {name: self.flat[name] for name in ("rewards", "terminals", "timeouts")}
        for name, key, element in [
            ("obs_x", "observations", 0),
            ("obs_v", "observations", 1),
            ("next_obs_v", "next_observations", 1),
            ("next_obs_x", "next_observations", 0),
            ("action_0", "actions", 0),
            ("action_1", "actions", 1),
        ]:
            table[name] = self.flat[key][:, element]
        return pd.DataFrame(table)


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def refusal():
    """Return the message that reading gives, having checked that it is one line and names the file."""

    def read(source, **options):
        with pytest.raises(UsageError) as caught:
            read_trajectories(source, ReadOptions(**options))
        message = str(caught.value)
        assert "\n" not in message
        assert message.startswith("the arrays: " if isinstance(source, dict | list | pd.DataFrame) else f"{source}: ")
        return message

    return read
