"""Folders, globs and lists, and sources that are mapped from disk."""

import json
import pickle
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl.cli import main
from lightning_rl.datasets import ReadOptions, Trajectories, read_trajectories, reading
from lightning_rl.datasets.formats.writing import RecordedEpisode, write_minari
from lightning_rl.datasets.storage import Growing, on_disk
from lightning_rl.spaces import Group, Space

PARTS = [slice(0, 3), slice(3, 4), slice(4, 8)]


@pytest.fixture
def tables(log):
    """One table for each episode, with nothing in it that marks an end, and the same as files."""
    table = log.table().filter(regex="^(obs|action|rew)")
    Path("logs/.hidden").mkdir(parents=True)
    table[PARTS[0]].to_csv("logs/day 1.csv", index=False)
    table[PARTS[1]].iloc[:, ::-1].rename(columns=str.upper).to_csv("logs/day 2.csv", index=False, sep=";", decimal=",")
    table[PARTS[2]].to_parquet("logs/day 10.parquet")
    for name in ("README.txt", "settings.json", "._day 1.csv", ".hidden/old.csv"):
        Path("logs", name).write_text("not a log")
    return [table[rows] for rows in PARTS]


def test_each_file_or_table_is_an_episode(tables, log, capsys):
    files = ["logs/day 1.csv", Path("logs/day 2.csv"), "logs/day 10.parquet"]
    for source in ("logs", "logs/day*", files, ["logs/*.csv", tables[2]], tables, iter(tables)):
        log.check(source)
    data = read_trajectories("logs")
    assert data.locate(3) == "episode logs/day 2.csv, step 0"
    assert "not read: 'README.txt', 'settings.json'." in data.notes[0]
    assert read_trajectories("logs/*.parquet").episodes == 1
    assert read_trajectories(Path("logs").glob("day*.csv")).lengths.tolist() == [3, 1]
    main(["inspect", "logs/day 1.csv", "logs/day 2.csv", "--json"])
    assert json.loads(capsys.readouterr().out)["episodes"] == 2


def test_a_fault_names_its_file_and_an_empty_file_is_left_out(tables, log, refusal):
    Path("logs/day 3.csv").touch()
    tables[0].head(0).to_csv("logs/day 4.csv", index=False)
    notes = " ".join(log.check("logs").notes)
    assert "day 3.csv" in notes
    assert "day 4.csv" in notes
    tables[0].assign(rewards=["1", "?", "1"]).to_csv("logs/day 4.csv", index=False)
    assert "logs/day 4.csv: line 3: 'rewards' is '?'" in refusal("logs")
    tables[0].drop(columns="obs_v").to_csv("logs/day 4.csv", index=False)
    assert "day 4.csv: line 2: it needs one column for each of 'obs_v', as in logs/day 1.csv" in refusal("logs")
    assert "no file matches" in refusal("logs/*.npz")


@pytest.mark.parametrize(
    ("first", "second", "lengths"),
    [
        ({"episode": [0, 0, 1]}, {"episode": [0, 1, 1]}, [2, 1, 1, 2]),
        ({"episode": [0, 0, 1], "step": [0, 1, 0]}, {"episode": [0, 1, 1], "step": [0, 0, 1]}, [2, 1, 1, 2]),
        ({"episode": [0, 0, 1], "step": [0, 1, 2]}, {"episode": [0, 1, 1], "step": [3, 4, 5]}, [2, 1, 1, 2]),
        ({"episode": [0, 0, 1], "step": [0, 1, 0]}, {"episode": [1, 1, 2], "step": [1, 2, 0]}, [2, 3, 1]),
        ({"done": [1, 0, 0]}, {"done": [0, 1, 0]}, [1, 2, 2, 1]),
        ({"step": [0, 1, 0]}, {"step": [1, 2, 3]}, [2, 1, 3]),
    ],
)
def test_an_id_goes_on_in_another_file_only_if_its_steps_do(first, second, lengths):
    tables = [pd.DataFrame({"obs": 1.0, "action": 0, "reward": 1, **marks}) for marks in (first, second)]
    assert read_trajectories(tables).lengths.tolist() == lengths


def test_files_of_other_formats_are_joined(log, refusal):
    Path("logs").mkdir()
    np.savez(
        "logs/0.npz", obs=log.paths[0], **{key: log.episodes[0][key] for key in ("actions", "rewards", "terminals")}
    )
    Path("logs/1.pkl").write_bytes(pickle.dumps(log.episodes[1:2]))
    log.table()[PARTS[2]].to_csv("logs/2.csv", index=False)
    assert log.check_transitions("logs").locate(3) == "episode 0 of logs/1.pkl, step 0"
    np.savez("logs/3.npz", obs=np.ones((2, 3)), actions=np.ones((2, 2)), rewards=np.ones(2))
    assert "logs/3.npz has observations of shape (3,)" in refusal("logs")


def test_the_folders_of_a_partitioned_table_are_columns(log):
    log.table().assign(site=list("aaabcccc")).to_parquet("logs", partition_cols=["site"])
    assert log.check_transitions("logs", columns={"group": "site"}).groups == ["a", "b", "c"]


def save(kind, log):
    table = log.table().assign(episode=list("aaabcccc"), step=range(8), obs_mode=["on", "off"] * 4, next_obs_mode="on")
    table.loc[5, "rewards"] = None
    if kind == "npz":
        np.savez_compressed("log.npz", **log.flat, episode=np.repeat([4, 2, 9], log.lengths))
    elif kind == "h5":
        with h5py.File("log.h5", "w") as file:
            file.update({name: values.astype(">f8") for name, values in log.flat.items()})
    elif kind == "pkl":
        Path("log.pkl").write_bytes(pickle.dumps(log.episodes))
    elif kind == "minari":
        episodes = [RecordedEpisode({(): log.paths[0]}, log.episodes[0]["actions"], np.ones(3), True)]
        write_minari(Path("log.minari"), episodes, Group((Space.box((2,)),), Space.box((2,), -5, 5)), None, "")
    else:
        getattr(table[::-1], f"to_{kind}")(f"log.{kind}", index=False)
    return f"log.{kind}"


@pytest.mark.parametrize("kind", ["npz", "h5", "pkl", "minari", "csv", "parquet"])
def test_a_mapped_source_equals_one_in_memory(kind, log, monkeypatch):
    path = save(kind, log)
    plain = read_trajectories(path, ReadOptions(missing="drop"))
    for module in ("storage", "container", "formats.arrays", "boundaries"):
        monkeypatch.setattr(f"lightning_rl.datasets.{module}.BLOCK_ELEMENTS", 3)
    mapped = read_trajectories(path, ReadOptions(missing="drop", cache_dir="cache"))
    assert isinstance(mapped.observations[()].base, np.memmap)
    assert mapped.notes[:-1] == plain.notes
    for name in {field.name for field in fields(Trajectories)} - {"notes", "folder"} | {"returns", "returns_to_go"}:
        np.testing.assert_equal(getattr(mapped, name), getattr(plain, name), name)
    np.testing.assert_equal(mapped.transition_rows(), plain.transition_rows())


def test_a_large_source_is_converted_once_and_again_when_it_changes(log, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    del log.flat["next_observations"]
    np.savez_compressed("log.npz", **log.flat | {"observations": np.zeros((8, 10_000))})
    assert read_trajectories("log.npz").folder is None
    monkeypatch.setattr("lightning_rl.datasets.options.MAPPED_ABOVE_BYTES", 100_000)  # The file is smaller than that.
    calls, read = [], reading.read_npz
    monkeypatch.setattr(reading, "read_npz", lambda *arguments: calls.append(1) or read(*arguments))
    folder = read_trajectories("log.npz").folder
    assert folder.is_relative_to(tmp_path / "cache")
    calls.clear()
    assert (read_trajectories("log.npz").returns.tolist(), calls) == ([6, 4, 26], [])
    (folder / "0.npy").write_bytes(b"")
    assert read_trajectories("log.npz").observations[()].shape == (8, 10_000)
    np.savez("log.npz", **log.flat | {"observations": np.zeros((8, 10_000)), "rewards": np.ones(8)})
    assert read_trajectories("log.npz").returns.tolist() == [3, 1, 4]
    assert [entry for entry in folder.parent.iterdir() if entry.is_dir()] == [folder]


def test_a_cache_folder_that_cannot_be_written(log, refusal):
    assert "Choose another cache_dir" in refusal(save("npz", log), cache_dir="log.npz/cache")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["bool", "uint8", "int64", "float32"])), min_size=1),
    st.booleans(),
)
def test_a_growing_array_keeps_every_value_whatever_the_types(blocks, in_file):
    blocks = [(np.arange(2 * rows).reshape(rows, 2) * 1.5).astype(dtype) for rows, dtype in blocks]
    with on_disk(Path.cwd() if in_file else None):
        array = Growing()
        for block in blocks:
            array.add(block)
        np.testing.assert_array_equal(array.finish(), np.concatenate(blocks))
