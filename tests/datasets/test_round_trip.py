"""What `collect` writes gives the same transitions in every format, in any order, and however it is split."""

import pickle
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl.datasets import read_trajectories
from lightning_rl.datasets.formats.writing import RecordedEpisode, write_minari, write_pickle
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Group, Space

GROUP = Group((Space.box((2,)),), Space.discrete(3))
ENDS = st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=6)


def record(ends, masked, seed):
    """Each observation is another, and the action is always legal."""
    generator, episodes = np.random.default_rng(seed), []
    for length, terminated in ends:
        seen = generator.normal(size=(length + 1, 2)).astype(np.float32)
        actions = generator.integers(3, size=length + 1)
        masks = (generator.random((length + 1, 3)) < 0.5) | np.eye(3, dtype=bool)[actions]
        rewards = generator.integers(-5, 5, length).astype(float)
        episodes.append(RecordedEpisode({(): seen}, actions[:-1], rewards, terminated, masks if masked else None))
    return episodes


def as_rows(episodes):
    """The arrays of `collect`'s pickle, laid end to end."""
    with tempfile.TemporaryDirectory() as folder:
        write_pickle(Path(folder, "log.pkl"), episodes)
        written = pickle.loads(Path(folder, "log.pkl").read_bytes())
    return {key: np.concatenate([episode[key] for episode in written]) for key in written[0]}


def counted(*columns):
    return Counter(map(tuple, np.column_stack(columns).astype(np.float32).tolist()))


def expected(rows):
    masks = [rows[key] for key in ("action_mask", "next_action_mask") if key in rows]
    return counted(*(rows[x] for x in ("observations", "actions", "rewards", "terminals", "next_observations")), *masks)


def transitions(data):
    rows = data.transition_rows()
    following = data.next_observations(rows)
    masks = [] if data.masks is None else [data.masks[rows], following["action_mask",]]
    steps = (data.observations[()][rows], data.actions[rows], data.rewards[rows], data.is_terminal(rows))
    return counted(*steps, following[()], *masks)


def as_table(rows):
    columns = {}
    for key, values in rows.items():
        columns |= {key: values} if values.ndim == 1 else {f"{key}_{x}": own for x, own in enumerate(values.T)}
    return pd.DataFrame(columns)


def write_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        file.update(rows)


WRITERS = {
    "npz": lambda path, rows: np.savez(path, **rows),
    "h5": write_hdf5,
    "pkl": lambda path, rows: path.write_bytes(pickle.dumps(rows)),
    "pickle": lambda path, rows: path.write_bytes(pickle.dumps([rows])),  # As if it were one episode.
    "csv": lambda path, rows: as_table(rows).to_csv(path, index=False, float_format="%.9g"),
    "parquet": lambda path, rows: as_table(rows).to_parquet(path),
    "jsonl": lambda path, rows: as_table(rows).to_json(path, orient="records", lines=True, double_precision=15),
}


@settings(max_examples=15)
@given(ENDS, st.booleans(), st.integers(0, 6), st.sampled_from(["pickle", "minari"]))
def test_the_formats_of_collect_give_its_transitions(ends, masked, split, kind):
    episodes = record(ends, masked, split)
    with tempfile.TemporaryDirectory() as folder:
        parts = {Path(folder, f"part-v{x}"): own for x, own in enumerate([episodes[:split], episodes[split:]]) if own}
        for path, own in parts.items():
            write_pickle(path, own) if kind == "pickle" else write_minari(path, own, GROUP, None, "")
        data = read_trajectories(list(parts))
    assert transitions(data) == expected(as_rows(episodes))
    assert data.lengths.tolist() == [length for length, _ in ends]


@pytest.mark.slow
@settings(max_examples=150)
@given(
    ENDS,
    st.booleans(),
    st.integers(0, 99),
    st.sampled_from(sorted(WRITERS)),
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from([(), ("episode",), ("episode", "step")]),
)
def test_rows_give_the_same_transitions_or_a_refusal(ends, masked, seed, suffix, shuffled, files, markers):
    rows, lengths = as_rows(record(ends, masked, seed)), [length for length, _ in ends]
    numbers = {"episode": np.repeat(range(len(ends)), lengths), "step": np.concatenate([range(x) for x in lengths])}
    logged = rows | {name: numbers[name] for name in markers}
    order = np.random.default_rng(seed).permutation(sum(lengths)) if shuffled else np.arange(sum(lengths))
    with tempfile.TemporaryDirectory() as folder:
        for index, part in enumerate(filter(len, np.array_split(order, files))):
            WRITERS[suffix](Path(folder, f"{index}.{suffix}"), {key: values[part] for key, values in logged.items()})
        try:
            data = read_trajectories(folder)
        except UsageError:
            assert shuffled
            return
    assert transitions(data) == expected(rows)
    inside = np.flatnonzero(~data.is_last(np.arange(data.steps)))
    np.testing.assert_array_equal(data.next_observations(inside)[()], data.observations[()][inside + 1])
    if not shuffled and suffix != "pickle":
        assert data.lengths.tolist() == lengths
