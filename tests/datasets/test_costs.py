"""Cost follows the columns that are used. benchmarks/speed/table_costs.py measures the same at full size."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lightning_rl as lrl
from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.columns import MOST_COLUMNS
from lightning_rl.datasets.one_hot import OneHot
from lightning_rl.datasets.summary import summarize_data
from tests import toys

STEP = {"obs": 0.5, "action": 1, "reward": 1.0, "episode": 0}
POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # It must outlive what it allocates.


def lines(records):
    Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "log.jsonl"


def read_within(megabytes, source, **options):
    read_trajectories(pd.DataFrame([STEP]))  # Imports do not count.
    tracemalloc.start()
    try:
        summary = summarize_data(read_trajectories(source, ReadOptions(**options)))
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()
    return summary


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lines", "list", "frame", "batches"])
def test_a_new_key_in_each_row_builds_no_column(kind):
    records = [STEP | {"info": {f"key_{row}": 1}, f"key_{row}": 1} for row in range(2000)]
    batch = {"type": "SampleBatch", "obs": [0.5], "actions": [1], "rewards": [1.0], "eps_id": [0]}
    sources = {
        "lines": lambda: lines(records),
        "list": lambda: records,
        "frame": lambda: pd.DataFrame(records, columns=[*STEP, "info"]),
        "batches": lambda: lines(batch | {f"key_{row}": [1]} for row in range(2000)),
    }
    assert read_within(15, sources[kind]())["return_mean"] == 2000  # A cell for each would take 32 MB.


def test_a_large_dict_that_all_rows_share_is_not_copied():
    records = [STEP | {"info": shared} for shared in [dict.fromkeys(map(str, range(2000)), 1)] * 2000]
    for source in (records, pd.DataFrame(records)):
        assert read_within(15, source, max_gigabytes=0.01)["steps"] == 2000


def test_a_key_that_later_lines_lack_is_empty_there(monkeypatch):
    monkeypatch.setattr("lightning_rl.datasets.formats.json.CHUNK_CHARACTERS", 10)
    step = {"obs": {"x": 1}, "action": 0, "reward": 1}
    data = read_trajectories(lines([step | {"done": True}, {}, step, step, step | {"done": True, "late": 1}]))
    assert data.lengths.tolist() == [1, 3]
    assert "not used: 'late'" in data.notes[-1]


def test_unused_columns_of_parquet_are_not_read():
    table = pa.Table.from_pylist([STEP | {"remark": "x" * 1000, "info": {"text": "y" * 1000}}] * 50)
    pq.write_table(table, "log.parquet", compression="none")
    content = bytearray(Path("log.parquet").read_bytes())
    for place in (4, 5):
        start = pq.read_metadata("log.parquet").row_group(0).column(place).dictionary_page_offset
        content[start : start + 100] = b"\xff" * 100
    Path("log.parquet").write_bytes(content)
    with pytest.raises(OSError, match="page header"):
        pq.read_table("log.parquet")
    assert read_trajectories("log.parquet").returns == [50]


@pytest.mark.parametrize("kind", ["csv", "parquet", "json"])
def test_a_row_with_only_an_unused_cell_is_a_hole_and_an_empty_row_is_nothing(kind, refusal):
    frame = pd.DataFrame([STEP | {"remark": "a"}, {}, STEP | {"remark": "b"}])
    save = {"csv": {"index": False}, "parquet": {}, "json": {"orient": "records", "lines": True}}[kind]
    getattr(frame, f"to_{kind}")("log", **save)
    assert read_trajectories("log").lengths == [2]
    getattr(frame.assign(remark="a"), f"to_{kind}")("log", **save)
    assert "is empty" in refusal("log")


def test_words_are_held_as_indices():
    words = [f"item {number:03}" for number in range(1000)]
    frame = pd.DataFrame(STEP | {"obs": pd.Categorical.from_codes(np.arange(50_000) % 1000, words)})
    summary = read_within(30, frame, categories={"obs": []}, max_gigabytes=0.01)  # Their codes would take 200 MB.
    assert summary["observation_shape"] == [1000]


@pytest.mark.parametrize("algorithm", [lrl.BC, lrl.DQN])
def test_codes_that_are_expanded_for_each_batch_train_the_same_policy(algorithm, monkeypatch):
    rng = np.random.default_rng(0)
    modes, levels = rng.choice(["on", "off", "eco"], 41), rng.normal(size=41)
    seen = {"obs_mode": modes[:-1], "obs_level": levels[:-1], "next_obs_mode": modes[1:], "next_obs_level": levels[1:]}
    frame = pd.DataFrame(
        seen | {"action": rng.integers(2, size=40), "reward": levels[1:], "episode": np.arange(40) // 5}
    )

    def trained():
        data, model = lrl.TrajectoryDataModule(frame, seed=0), algorithm(batch_size=8)
        toys.trainer(max_steps=3).fit(model, data)
        return data.trajectories, {name: weight.numpy() for name, weight in model.state_dict().items()}

    whole, expected = trained()
    monkeypatch.setattr("lightning_rl.datasets.one_hot.LARGEST_EXPANDED", 0)
    lazy, weights = trained()
    assert isinstance(lazy.observations[()], OneHot)
    assert lazy.observations[()][0].tolist() == [*(modes[0] == np.array(["eco", "off", "on"])), np.float32(levels[0])]
    np.testing.assert_equal(weights, expected)
    assert lazy.fingerprint() == whole.fingerprint() == read_trajectories(whole).fingerprint()


@pytest.mark.slow
def test_the_limit_on_columns_counts_those_that_are_read(refusal):
    names = [f"obs_{number}" for number in range(MOST_COLUMNS)]
    Path("log.csv").write_text(",".join([*names, "action", "reward", "done"]) + "\n" + "1," * (MOST_COLUMNS + 2) + "1")
    assert "20,003 columns would be read, over the limit of 20,000" in refusal("log.csv")
    assert read_trajectories("log.csv", ReadOptions({"observations": "obs_7"})).steps == 1


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ("[1,", "]")])
def test_the_limit_on_nesting_holds_for_cells_that_are_read(opening, closing, refusal):
    def nested(name, rows=(0, 1)):
        path = Path(lines(STEP | ({name: "@"} if row in rows else {}) for row in range(2)))
        path.write_text(path.read_text().replace('"@"', opening * 800 + "1" + closing * 800))
        return path

    for name in ("obs", "action"):
        assert "nested beyond the limit of 16" in refusal(nested(name))
    for name in ("obs", "action", "reward"):
        refusal(nested(name, rows=[1]))
    assert read_trajectories(nested("info")).steps == 2


def test_long_cells(refusal):
    frame = pd.DataFrame(STEP | {"time": ['a"' * 100_000] * 2})
    frame.to_csv("log.csv", index=False)
    frame.to_parquet("log.parquet")
    for source in (frame, "log.csv", "log.parquet"):
        assert read_trajectories(source).steps == 2
        assert "an id or a word may have 1,000" in refusal(source, columns={"episode": "time"})


def test_a_new_key_of_the_observation_in_each_row_is_refused(refusal):
    path = lines(STEP | {"obs": {f"key_{row}": 1}} for row in range(2500))
    assert "a row has only about 4 of them" in refusal(path, missing=0)


@pytest.mark.parametrize("text", ["x" * 300_000, "0." + "1" * 300_000], ids=["letters", "digits"])
@pytest.mark.parametrize("form", ["plain", "list", "struct"])
def test_a_long_text_in_every_row_of_parquet_is_not_written_out(form, text, refusal):
    rows = 50_000
    column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])
    if form == "list":
        column = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32), column)
    if form == "struct":
        column = pa.StructArray.from_arrays([column], ["gear"])
    table = pa.Table.from_pylist([STEP] * rows).set_column(1, "action", column)
    pq.write_table(table, "log.parquet", store_schema=False)
    default = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    try:
        assert "this machine's memory" not in refusal("log.parquet")
    finally:
        pa.set_memory_pool(default)
    assert POOL.max_memory() < 500e6  # 15 GB, written out.


@pytest.mark.parametrize("name", ["obs", "action"])
def test_the_limit_on_nesting_holds_for_parquet_structs(name, refusal):
    def save(name, depth):
        cell = 1.0
        for _ in range(depth):
            cell = {"a": cell}
        pq.write_table(pa.Table.from_pylist([STEP | {name: cell}] * 2), "log.parquet")
        return "log.parquet"

    assert read_trajectories(save(name, 16)).steps == read_trajectories(save("info", 30)).steps == 2
    assert "nested beyond the limit of 16" in refusal(save(name, 17))
