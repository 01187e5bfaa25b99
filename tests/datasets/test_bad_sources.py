import io
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_rl.datasets import read_trajectories
from lightning_rl.errors import UsageError


def save(kind, arrays, path):
    if kind == "pickle":
        path.write_bytes(pickle.dumps(arrays))
    elif kind == "npz":
        with path.open("wb") as file:
            np.savez(file, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


each_kind = pytest.mark.parametrize("kind", ["pickle", "npz", "hdf5"])


@each_kind
def test_a_file_cut_off_anywhere(kind, log, tmp_path, refusal):
    whole = save(kind, log.flat, tmp_path / "log").read_bytes()
    for size in np.linspace(10, len(whole) - 1, 20).astype(int):
        (tmp_path / "log").write_bytes(whole[:size])
        assert "cut off" in refusal(tmp_path / "log")


@each_kind
@pytest.mark.parametrize(
    ("key", "change", "expected"),
    [
        ("observations", lambda a: np.where(a == a[5, 1], np.nan, a), "episode 2, step 1: observations[1] is NaN"),
        ("rewards", lambda a: np.where(a == 4, 1e300, a), "episode 1, step 0: rewards is infinite"),
        ("rewards", lambda a: a[:-2], "episode 2: 'rewards' has 6 rows, but the actions have 8"),
        ("rewards", lambda a: np.stack([a, a], 1), "needs one number for each step"),
        ("terminals", lambda a: np.where(np.arange(8) == 1, np.nan, a), "episode 0, row 1: 'terminals' is nan"),
        ("actions", lambda a: np.array([b"left"] * 8), "'actions' holds text"),
        ("actions", None, "no key for the actions"),
        ("rewards", None, "no key for the rewards"),
    ],
)
def test_bad_flat_arrays(kind, key, change, expected, log, tmp_path, refusal):
    value = log.flat.pop(key)
    arrays = log.flat | ({key: change(value)} if change else {})
    assert expected in refusal(save(kind, arrays, tmp_path / "log"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda episode: episode.pop("actions"), "episode 2: no key for the actions"),
        (lambda episode: episode.update(rewards=np.ones(3)), "episode 2: rewards has 3 rows, but actions has 4"),
        (lambda episode: episode.update(terminals=np.ones(2)), "episode 2: terminals has 2 rows"),
        (lambda episode: episode.update(actions=np.ones((4, 3))), "episode 2: the rows of actions have shape (3,)"),
        (lambda episode: episode.update(actions=[[1], [1, 2]] * 2), "episode 2: the rows of 'actions' differ"),
        (lambda episode: episode["actions"].put(7, np.nan), "episode 2, step 3: actions[1] is NaN"),
    ],
)
def test_a_bad_episode_is_named(change, expected, log, tmp_path, refusal):
    change(log.episodes[2])
    assert expected in refusal(save("pickle", log.episodes, tmp_path / "log"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "the file is empty"),
        (pickle.dumps([]), "no steps"),
        (pickle.dumps(3), "not a list of episodes"),
        (pickle.dumps([[1, 2]]), "episode 0: it is a list"),
        (b"\x1f\x8b\x08", "compressed"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(range(256)), "not a pickle"),
        (b"Dear reader,\nthese are only words.\n", "not a pickle"),
    ],
)
def test_files_that_hold_no_log(content, expected, tmp_path, refusal):
    (tmp_path / "log").write_bytes(content)
    assert expected in refusal(tmp_path / "log")


def test_a_wrong_path(tmp_path, refusal):
    (tmp_path / "hopper.pkl").touch()
    assert "Did you mean 'hopper.pkl'?" in refusal(tmp_path / "hoper.pkl")
    assert "its files are empty" in refusal(tmp_path)
    (tmp_path / "hopper.pkl").unlink()
    assert "not a Minari dataset" in refusal(tmp_path)


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_a_pickle_cannot_call_anything(log, tmp_path, refusal):
    log.episodes[0]["infos"] = np.array([Calls(Path.touch, tmp_path / "called")])
    assert "only numpy arrays and plain containers" in refusal(save("pickle", log.episodes, tmp_path / "log"))
    assert not (tmp_path / "called").exists()


def huge_hdf5(path, log):
    with h5py.File(save("hdf5", log.flat, path), "a") as file:
        del file["observations"]
        file.create_dataset("observations", (10**9, 10), "f4", chunks=True)


def huge_npz(path, log):
    del log.flat["observations"]
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10)})
    with zipfile.ZipFile(save("npz", log.flat, path), "a") as archive:
        archive.writestr("observations.npy", header.getvalue())


def huge_by_sharing(path, log):
    save("pickle", [log.episodes[0] | {"observations": [[[0.0] * 2000] * 2000] * 2000}], path)


def huge_constructor(path, log):
    save("pickle", [log.episodes[0] | {"observations": Calls(np.ndarray, (10**9,))}], path)


def huge_length(path, log):
    path.write_bytes(b"\x80\x05\x96" + (10**9).to_bytes(8, "little") + b".")


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (huge_hdf5, "40 GB of arrays, over the limit of 8 GB"),
        (huge_npz, "40 GB of arrays, over the limit of 8 GB"),
        (huge_by_sharing, "64 GB of arrays, over the limit of 8 GB"),
        (huge_constructor, "not numbers"),
        (huge_length, "cut off"),
    ],
)
def test_a_small_file_that_declares_a_huge_one_allocates_nothing(write, expected, log, tmp_path, refusal):
    write(tmp_path / "log", log)
    tracemalloc.start()
    try:
        assert expected in refusal(tmp_path / "log")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@each_kind
def test_the_size_limit_is_adjustable(kind, log, tmp_path, refusal):
    assert "max_gigabytes" in refusal(save(kind, log.flat, tmp_path / "log"), max_gigabytes=1e-7)
    log.check(tmp_path / "log", max_gigabytes=1e-5)


@pytest.mark.parametrize("kind", ["pickle", "npz"])
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_byte_is_read_or_refused_but_never_crashes(kind, place, byte, log, tmp_path):
    content = bytearray(save(kind, log.episodes if kind == "pickle" else log.flat, tmp_path / "log").read_bytes())
    content[int(place * len(content))] = byte
    (tmp_path / "log").write_bytes(content)
    try:
        data = read_trajectories(tmp_path / "log")
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert data.lengths.sum() == len(data.actions) == len(data.observations[()]) == len(data.rewards)
