import json
import pickle
import subprocess
import sys

import h5py
import minari
import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, Rules, names_dataset, read_trajectories
from lightning_rl.datasets.formats.writing import RecordedEpisode, write_minari, write_pickle
from lightning_rl.datasets.summary import format_summary, summarize_data
from lightning_rl.errors import install_command
from lightning_rl.spaces import Group, Space


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            file[name] = value
    return path


def recorded(log):
    return [
        RecordedEpisode({(): path}, episode["actions"], episode["rewards"], bool(episode["terminals"][-1]))
        for path, episode in zip(log.paths, log.episodes, strict=True)
    ]


GROUP = Group((Space.box((2,)),), Space.box((2,), -5, 5))


@pytest.mark.parametrize("protocol", range(6))
def test_pickle_of_episodes_under_a_misleading_name(log, tmp_path, protocol):
    log.episodes[0]["infos"] = np.array([{"x": np.float32(1)}] * 3)
    log.episodes[2]["observations"] = np.asfortranarray(log.episodes[2]["observations"])
    log.episodes[2]["actions"] = log.episodes[2]["actions"].astype(">f8")
    (tmp_path / "log.csv").write_bytes(pickle.dumps(log.episodes, protocol))
    log.check(tmp_path / "log.csv")


def test_pickle_with_singular_keys_from_numpy_1(log, tmp_path):
    content = pickle.dumps([{key[:-1]: value for key, value in episode.items()} for episode in log.episodes], 2)
    assert b"numpy._core" in content
    (tmp_path / "log").write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    log.check(tmp_path / "log")


def test_d4rl_with_float64_columns_and_groups(log, tmp_path):
    arrays = {key: value.astype(np.float64).reshape(8, -1) for key, value in log.flat.items()}
    data = log.check(save_hdf5(tmp_path / "log", arrays | {"infos/qpos": np.ones(8), "metadata/algorithm": "SAC"}))
    assert summarize_data(data)["warnings"] == []


def test_an_unfinished_last_episode_is_kept_and_reported(log):
    log.flat["terminals"][-1] = False
    summary = summarize_data(log.check(log.flat))
    assert summary["last_episode_unfinished"]
    assert "unfinished. Its 4 steps are kept" in format_summary(summary)


def test_without_timeouts_next_observations_show_the_resets(log):
    del log.flat["timeouts"]
    log.check(log.flat)
    del log.flat["next_observations"]
    joined = read_trajectories(log.flat)
    assert joined.lengths.tolist() == [3, 5]
    assert "episode_steps" in joined.notes[0]


def test_episode_steps_cuts_only_what_is_longer(log):
    del log.flat["timeouts"], log.flat["next_observations"]
    assert read_trajectories(log.flat, ReadOptions(episode_steps=3)).lengths.tolist() == [3, 3, 2]


def test_episode_steps_cuts_episodes_that_are_stored_apart(log):
    data = read_trajectories(log.episodes, ReadOptions(episode_steps=3))
    assert data.lengths.tolist() == [3, 1, 3, 1]
    assert data.locate(7) == "episode 2 (part 2), step 0"
    log.check(log.episodes, episode_steps=3, rules=Rules.FORMAT_1)


def test_keys_that_are_joined_keep_one_order_and_their_names(log):
    rest = {"action": [0.5], "reward": [1]}
    data = read_trajectories([{"obs_x": [1], "obs_v": [2], **rest}, {"obs_v": [4], "obs_x": [3], **rest}])
    assert data.observations[()].tolist() == [[1, 2], [3, 4]]
    assert (data.observation_names, data.action_names) == (("obs_x", "obs_v"), None)
    assert read_trajectories(log.flat).observation_names is None


def test_the_fingerprint_follows_the_content_and_not_the_format(log):
    fingerprint = read_trajectories(log.flat).fingerprint()
    assert fingerprint == read_trajectories(log.episodes).fingerprint() == json.loads(json.dumps(fingerprint))
    assert (fingerprint["steps"], fingerprint["episodes"]) == (8, 3)
    for key in ("observations", "actions", "rewards"):
        changed = log.flat[key].copy()
        changed[4] += 1
        other = read_trajectories(log.flat | {key: changed}).fingerprint()
        assert [name for name in fingerprint if fingerprint[name] != other[name]] == [key]
    del log.flat["next_observations"]
    moved_end = read_trajectories(log.flat | {"timeouts": np.arange(8) == 4}).fingerprint()
    assert [name for name in fingerprint if fingerprint[name] != moved_end[name]] == ["lengths"]


def test_d3rlpy_v1_is_split_by_episode_terminals_alone(log, tmp_path):
    arrays = {key: log.flat[key] for key in ("observations", "actions", "rewards")}
    arrays["terminals"] = np.isin(np.arange(8), [1, 2, 6, 7]).astype(np.float32)
    arrays["episode_terminals"] = np.isin(np.arange(8), [2, 3, 7]).astype(np.float32)
    assert log.check(save_hdf5(tmp_path / "log", arrays | {"discrete_action": False})).discrete is False


def test_d3rlpy_v2(log, tmp_path, refusal):
    arrays = {"num_episodes": 3, "version": "2.1"}
    for index, episode in enumerate(log.episodes):
        arrays |= {f"{key}_{index}": episode[key] for key in ("observations", "actions")}
        arrays |= {f"rewards_{index}": episode["rewards"][:, None], f"terminated_{index}": True}
    log.check(save_hdf5(tmp_path / "log", arrays))
    del arrays["actions_1"]
    assert "episode 1: the key 'actions_1' is missing" in refusal(save_hdf5(tmp_path / "log", arrays))


def test_imitation_npz_with_and_without_rewards(log, tmp_path):
    arrays = {"obs": np.concatenate(log.paths), "acts": log.flat["actions"], "indices": [3, 4]}
    np.savez_compressed(tmp_path / "a.npz", **arrays, rews=log.flat["rewards"], infos=np.array([{}] * 8))
    log.check(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", **arrays)
    summary = summarize_data(read_trajectories(tmp_path / "b.npz"))
    assert (summary["steps"], summary["return_mean"]) == (8, None)


def test_stable_baselines_flags_mark_first_rows(log, tmp_path):
    arrays = {"obs": log.flat["observations"], "actions": log.flat["actions"], "rewards": log.flat["rewards"]}
    np.savez(tmp_path / "a.npz", **arrays, episode_starts=np.isin(np.arange(8), [0, 3, 4]))
    assert not log.check(tmp_path / "a.npz").last_unfinished


def test_arrays_in_memory_are_left_as_they_were(log):
    log.check(log.episodes)
    assert [len(episode["actions"]) for episode in log.episodes] == log.lengths
    log.check({key: value.tolist() for key, value in log.flat.items()})
    log.check({**log.flat, "speed": log.flat["actions"], "actions": np.zeros(8)}, columns={"actions": "speed"})


def test_a_data_frame_with_text_ids(log):
    columns = {"Episode": list("bbbacccc"), "reward": log.flat["rewards"], "action": list(log.flat["actions"])}
    log.check(pd.DataFrame(columns | {f"obs_{index}": log.flat["observations"][:, index] for index in (1, 0)}))


def test_a_written_pickle_reads_back(log, tmp_path):
    write_pickle(tmp_path / "new" / "log.pkl", recorded(log))
    log.check(tmp_path / "new" / "log.pkl")
    for written, episode in zip(pickle.loads((tmp_path / "new/log.pkl").read_bytes()), log.episodes, strict=True):
        assert written.pop("timeouts").any() != episode["terminals"].any()
        np.testing.assert_equal(written, episode)


def test_a_written_minari_set_reads_back_by_folder_and_id(log, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert not names_dataset("mine/log-v0")
    write_minari(tmp_path / "mine" / "log-v0", recorded(log), GROUP, "Pendulum-v1", "three episodes")
    assert names_dataset("mine/log-v0")
    for source in (tmp_path / "mine/log-v0", tmp_path / "mine/log-v0/data/main_data.hdf5", "mine/log-v0"):
        data = log.check(source)
        assert (data.env, data.spaces.groups[0]) == ("Pendulum-v1", GROUP)
    assert [bool(episode.truncations[-1]) for episode in minari.load_dataset("mine/log-v0")] == [False, True, False]


def test_a_minari_id_is_downloaded_once(log, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    calls = []

    def download(name):
        calls.append(name)
        write_minari(tmp_path / name, recorded(log), GROUP, None, "")

    monkeypatch.setattr(minari, "download_dataset", download)
    log.check("some/task/medium-v0")
    log.check("some/task/medium-v0")
    assert calls == ["some/task/medium-v0"]


def test_minari_never_makes_the_env_that_it_names(log, tmp_path, refusal):
    write_minari(tmp_path / "log-v0", recorded(log), GROUP, "Pendulum-v1", "")
    file = tmp_path / "log-v0/data/metadata.json"
    metadata = json.loads(file.read_text().replace("gymnasium.envs", "not_installed"))
    file.write_text(json.dumps(metadata))
    log.check(tmp_path / "log-v0")
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    assert "lacks observation_space or action_space" in refusal(tmp_path / "log-v0")


@pytest.mark.parametrize("name", ["log.pkl", "log-v0"])
def test_nested_observations_keep_their_parts_and_types(tmp_path, name):
    parts = {("camera",): np.full((4, 40, 40), 7, np.uint8), ("joints", 0): np.ones((4, 2), np.float32)}
    spaces = (
        Space.of("box", (40, 40), "uint8", 0, 255, ("camera",)),
        Space.of("box", (2,), "f4", -1, 1, ("joints", 0)),
    )
    episodes = [RecordedEpisode(parts, np.array([0, 1, 1]), np.ones(3), True)]
    if name.endswith(".pkl"):
        write_pickle(tmp_path / name, episodes)
    else:
        write_minari(tmp_path / name, episodes, Group(spaces, Space.discrete(2)), None, "")
    data = read_trajectories(tmp_path / name)
    np.testing.assert_equal(data.observations, {path: part[:-1] for path, part in parts.items()})
    assert data.observations["camera",].dtype == np.uint8


def test_pickle_npz_and_csv_need_neither_torch_nor_the_extra(log, tmp_path):
    np.savez(tmp_path / "a.npz", **log.flat)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(log.flat))
    (tmp_path / "a.csv").write_text("obs,action,reward,done,Höhe\n" + "1,0,1,1,2\n" * 3, "utf-16")
    save_hdf5(tmp_path / "a.h5", log.flat)
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "lightning", "h5py", "minari"]))
from lightning_rl.datasets import read_trajectories
from lightning_rl.datasets.summary import summarize_data
for name in sys.argv[1:]:
    print(summarize_data(read_trajectories(name))["episodes"])
"""
    files = [tmp_path / name for name in ("a.npz", "a.pkl", "a.csv", "a.h5")]
    run = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True, check=False)
    assert run.stdout.split() == ["3", "3", "3"]
    assert install_command("offline") in run.stderr
