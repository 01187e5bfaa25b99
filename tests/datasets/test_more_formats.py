"""Parquet, JSON, robomimic, torch files and lists of transitions."""

import base64
import json
import pickle
from collections import deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_rl.cli import main
from lightning_rl.datasets import ReadOptions, read_trajectories

IDS, STEPS = [7, 7, 7, 3, 5, 5, 5, 5], [0, 1, 2, 0, 0, 1, 2, 3]
Transition = namedtuple("Transition", "state action next_state reward terminated truncated")


@dataclass
class Step:
    state: object
    action: object
    next_state: object
    reward: object
    terminated: object
    truncated: object


class Calls:
    def __reduce__(self):
        return Path.touch, (Path("called"),)


def lines(path, records):
    Path(path).write_text("".join(json.dumps(record, default=lambda x: x.tolist()) + "\n" for record in records))
    return path


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def packed(value):
    return base64.b64encode(pa.compress(pickle.dumps(value), "lz4", asbytes=True)).decode()


def test_every_kind_of_table_gives_the_same_log(log, monkeypatch):
    monkeypatch.setattr("lightning_rl.datasets.formats.parquet.BATCH_VALUES", 30)
    monkeypatch.setattr("lightning_rl.datasets.formats.json.CHUNK_CHARACTERS", 300)
    table = log.table()
    table.to_parquet("a")
    table.to_json("b", orient="records", lines=True, double_precision=15)
    table.to_json("c", orient="records", indent=2, double_precision=15)
    Path("d").write_text(Path("b").read_text().replace("\n", "\r\n\r\n"), "utf-16")
    for source in ("a", "b", "c", "d", pa.Table.from_pandas(table), table.to_dict("records")):
        assert log.check_transitions(source).observation_names == ("obs_x", "obs_v")


def test_nested_cells_become_columns(log):
    steps = rows_of(log.flat)
    for step in steps:
        for key in ("observations", "next_observations"):
            step[key] = {"x": step[key][0], "more": {"v": step[key][1]}}
    pq.write_table(pa.Table.from_pylist(steps), "log.parquet")
    for source in (lines("log.jsonl", steps), "log.parquet"):
        assert log.check_transitions(source).observation_names == ("observations.x", "observations.more.v")


def test_json_with_an_episode_on_each_line_or_flat_arrays(log):
    log.check_transitions(lines("episodes.jsonl", log.episodes))
    log.check_transitions(lines("flat.json", [log.flat]))
    log.check_transitions(lines("list.json", [log.episodes]))


def test_bad_json_and_parquet_name_their_place(log, refusal):
    steps = rows_of(log.flat)
    del steps[4]["rewards"]
    assert "episode 2, line 5: 'rewards' is empty" in refusal(lines("log.jsonl", steps))
    steps[1]["actions"] = [1.0]
    assert "line 2: 'actions' is '[1.0]', not a list of 2 numbers" in refusal(lines("log.jsonl", steps))
    Path("log.jsonl").write_text(Path("log.jsonl").read_text()[:-20])
    assert "line 8: the JSON is cut off" in refusal("log.jsonl")
    Path("log.parquet").write_bytes(log.table().to_parquet()[:-50])
    assert "the Parquet file is cut off" in refusal("log.parquet")


def test_a_lerobot_folder(log):
    columns = {"observation.state": list(log.flat["observations"]), "action": list(log.flat["actions"])}
    columns |= {"observation.image": [{"bytes": b"PNG", "path": "a.png"}] * 8, "timestamp": np.divide(STEPS, 30)}
    columns |= {"episode_index": np.repeat([0, 1, 2], log.lengths), "frame_index": STEPS}
    table = pd.DataFrame(columns | {"index": range(8), "task_index": 0, "next.reward": log.flat["rewards"]})
    for folder in ("set/data/chunk-000", "set/meta"):
        Path(folder).mkdir(parents=True)
    for name in ("info.json", "episodes.jsonl"):
        Path("set/meta", name).write_text('{"fps": 30}')
    for index, episode in table.groupby("episode_index"):
        episode.to_parquet(f"set/data/chunk-000/episode_{index:06d}.parquet", index=False)
    assert log.check("set").observation_names == ("observation.state",)
    assert read_trajectories(table.drop(columns="next.reward")).rewards is None


def rllib_columns(log):
    names = {"obs": "observations", "new_obs": "next_observations", "actions": "actions", "rewards": "rewards"}
    columns = {ours: log.flat[key] for ours, key in (names | {"terminateds": "terminals"}).items()}
    columns |= {"truncateds": log.flat["timeouts"], "eps_id": np.array(IDS) + 10**17, "t": np.array(STEPS)}
    return columns | {"action_dist_inputs": np.ones((8, 4)), "agent_index": np.zeros(8, int), "infos": [{}] * 8}


@pytest.mark.parametrize("pack", [packed, np.asarray])
def test_rllib_batches_whose_episodes_go_on_in_the_next_line_and_file(pack, log):
    batches = []
    for rows in (slice(0, 2), slice(2, 6), slice(6, 8)):
        batch = {name: values[rows] for name, values in rllib_columns(log).items()}
        batches.append({"type": "SampleBatch", **batch, "obs": pack(batch["obs"]), "new_obs": pack(batch["new_obs"])})
    wrapped = {"type": "MultiAgentBatch", "count": 2, "policy_batches": {"default_policy": batches[2]}}
    log.check_transitions([lines("output-0.json", batches[:2]), lines("output-1.json", [wrapped])])


def test_rllib_rows_with_packed_cells(log):
    steps = [
        row | {"obs": packed(row["obs"]), "new_obs": packed(row["new_obs"])} for row in rows_of(rllib_columns(log))
    ]
    pd.DataFrame(steps).drop(columns=["infos", "t"]).to_parquet("log.parquet")
    log.check_transitions("log.parquet")


def test_a_packed_column_cannot_call_anything(refusal):
    batch = {"type": "SampleBatch", "obs": packed(Calls()), "actions": [0], "rewards": [1], "eps_id": [0]}
    assert "line 1: the pickle holds a " in refusal(lines("log.json", [batch]))
    assert not Path("called").exists()


def test_robomimic(log):
    with h5py.File("demos.hdf5", "w") as file:
        file["mask/train"] = [b"demo_1"]
        for index, episode in zip((1, 2, 10), log.episodes, strict=True):
            demo = file.create_group(f"data/demo_{index}")
            demo.update(actions=episode["actions"], rewards=episode["rewards"], dones=episode["terminals"].astype(int))
            demo["states"] = np.zeros((len(episode["actions"]), 5))
            for group, key in (("obs", "observations"), ("next_obs", "next_observations")):
                demo[f"{group}/object"] = episode[key]
                demo[f"{group}/image"] = np.ones((len(episode[key]), 8, 8, 3), np.uint8)
    data = read_trajectories("demos.hdf5")
    assert {path: part.dtype for path, part in data.observations.items()} == {
        ("image",): "uint8",
        ("object",): "float32",
    }
    assert data.locate(5) == "episode demo_10, step 1"
    np.testing.assert_array_equal(data.next_observations(np.arange(8))["object",], log.flat["next_observations"])
    log.check_transitions("demos.hdf5", columns={"observations": "obs/object"})


def test_tensors_are_loaded_weights_only(log, refusal, capsys):
    flat = {name: torch.as_tensor(values) for name, values in log.flat.items()}
    after = {
        "observation": "next_observations",
        "reward": "rewards",
        "terminated": "terminals",
        "truncated": "timeouts",
    }
    torchrl = {"observation": flat["observations"], "action": flat["actions"], "terminated": torch.zeros(8, 1)}
    for content in (
        flat,
        [{name: torch.as_tensor(values) for name, values in episode.items()} for episode in log.episodes],
        torchrl | {"next": {name: flat[key].reshape(8, -1) for name, key in after.items()}},
    ):
        torch.save(content, "log.pt")
        log.check_transitions("log.pt")
    main(["inspect", "log.pt", "--json"])
    assert json.loads(capsys.readouterr().out)["steps"] == 8
    torch.save(flat | {"infos": Calls()}, "log.pt")
    assert "more than tensors and plain containers" in refusal("log.pt")
    assert not Path("called").exists()


@pytest.mark.parametrize("kind", [lambda *parts: parts, Transition, Step])
@pytest.mark.parametrize("container", [list, lambda steps: deque(steps, maxlen=100)])
def test_transitions(kind, container, log):
    keys = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
    steps = container([kind(*parts) for parts in zip(*map(log.flat.get, keys), strict=True)])
    Path("log.pkl").write_bytes(pickle.dumps(steps))
    log.check_transitions(steps)
    log.check_transitions("log.pkl")


@pytest.mark.parametrize("order", ["sarnd", "sanrd", "sardn"])
def test_the_order_within_a_tuple_is_found_even_for_single_numbers(order):
    parts = {
        "s": [5, 6, 7, 1],
        "a": [0, 1, 1, 0],
        "r": [0, 0, 1, 0],
        "n": [6, 7, 8, 2],
        "d": [False, False, True, False],
    }
    data = read_trajectories(list(zip(*map(parts.get, order), strict=True)))
    assert (data.returns.tolist(), data.terminated.tolist()) == ([1, 0], [True, False])
    assert data.next_observations(np.arange(4))[()].ravel().tolist() == parts["n"]
    assert f"rewards: {order.index('r')}" in data.notes[0]


def test_a_reward_in_an_array_of_one_does_not_make_a_transition_an_episode(log):
    steps = rows_of(log.flat | {"rewards": log.flat["rewards"][:, None]})
    log.check_transitions(steps)
    assert read_trajectories([step | {"actions": [0.5]} for step in steps]).lengths.tolist() == log.lengths


def test_transitions_that_end_in_none_or_lie_in_a_list_for_each_episode():
    steps = [([1.0, 1], 0, [2.0, 2], 1.0), ([2.0, 2], 1, None, 2.0), ([5.0, 5], 1, [6.0, 6], 4.0)]
    for source in (steps, [steps[:2], steps[2:]]):
        data = read_trajectories(source)
        assert (data.returns.tolist(), data.terminated.tolist()) == ([3, 4], [True, False])
    swapped = [(reward, action, state, True) for state, action, _, reward in steps]
    assert read_trajectories(swapped, ReadOptions({"observations": 2, "rewards": 0})).returns.tolist() == [1, 2, 4]


@pytest.mark.parametrize("kind", ["arrays", "episodes", "npz", "hdf5", "table"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_values_that_float32_cannot_hold_are_pointed_out_in_every_source(kind, dtype, log):
    def notes(offset):
        flat = log.flat | {"observations": np.column_stack([np.arange(8), offset + np.arange(8)]).astype(dtype)}
        np.savez("log.npz", **flat)
        with h5py.File("log.h5", "w") as file:
            file.update(flat)
        sources = {"arrays": flat, "episodes": [flat], "npz": "log.npz", "hdf5": "log.h5", "table": rows_of(flat)}
        return [note for note in read_trajectories(sources[kind]).notes if "32-bit" in note]

    assert "lose that: 'observations[1]'." in notes(1_700_000_000)[0]
    assert notes(1000) == []
