import h5py
import numpy as np
import pytest

from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.formats.writing import RecordedEpisode, write_minari, write_pickle
from lightning_rl.spaces import Group, Space

ROWS = np.arange(8)


def test_arrays_and_tables_keep_flags_and_final_observations(log, tmp_path):
    log.check_transitions(log.flat)
    log.check_transitions(log.episodes)
    table = log.table().assign(episode=np.repeat([0, 1, 2], log.lengths), step=ROWS)
    table.iloc[[2, 0, 3, 7, 1, 5, 4, 6]].to_csv(tmp_path / "log.csv", index=False)
    log.check_transitions(tmp_path / "log.csv")


def test_what_collect_writes_keeps_them(log, tmp_path):
    episodes = [
        RecordedEpisode({(): path}, episode["actions"], episode["rewards"], bool(episode["terminals"][-1]))
        for path, episode in zip(log.paths, log.episodes, strict=True)
    ]
    write_pickle(tmp_path / "log.pkl", episodes)
    write_minari(tmp_path / "log-v0", episodes, Group((Space.box((2,)),), Space.box((2,), -5, 5)), None, "")
    log.check_transitions(tmp_path / "log.pkl")
    log.check_transitions(tmp_path / "log-v0")


def test_a_cut_episode_without_a_final_observation_loses_its_last_step(log):
    table = log.table()
    table.loc[3, "next_obs_x"] = np.nan
    del log.flat["next_observations"]
    for source in (log.flat, table):
        data = log.check(source)
        assert data.transition_rows().tolist() == [0, 1, 2, 4, 5, 6, 7]
        assert data.transition_rows(np.array([0, 1])).tolist() == [0, 1, 2]
        assert "1 episodes are cut off with no final observation" in data.ending_notes[0]


def test_rows_that_do_not_join_up_keep_their_own_next_observations(log):
    order = [5, 0, 2, 6, 4, 1, 3, 7]
    data = read_trajectories({name: values[order] for name, values in log.flat.items()})
    following = data.next_observations(ROWS.reshape(2, 4))[()]
    np.testing.assert_array_equal(following.reshape(8, 2), log.flat["next_observations"][order])


@pytest.mark.parametrize(
    ("flags", "options", "terminated"),
    [
        ({"done": [2, 4, 7]}, {}, [False, True, False]),
        ({"done": [1, 3, 7]}, {}, [True, True, True]),
        ({"done": [1, 3, 7]}, {"episode_steps": 4}, [True, True, False]),
        ({"done": [1, 7]}, {"episode_steps": 4}, [True, False, True]),
        ({"done": [2, 4, 7]}, {"columns": {"terminals": "done"}}, [True, True, True]),
        ({"done": [2, 4, 7], "timeout": [4]}, {}, [True, False, True]),
        ({"done": [2, 4, 7], "terminated": [2]}, {}, [True, False, False]),
        ({"truncated": [2, 4], "terminated": [2]}, {}, [True, False, False]),
        ({"is_first": [0, 3, 5]}, {}, [False, False, False]),
    ],
)
def test_which_ends_are_terminal(flags, options, terminated):
    arrays = {"obs": ROWS, "action": ROWS, "reward": ROWS} | {name: np.isin(ROWS, at) for name, at in flags.items()}
    assert read_trajectories(arrays, ReadOptions(**options)).terminated.tolist() == terminated


def test_cutting_ends_only_the_last_part_in_a_terminal_state(log):
    data = read_trajectories(log.flat, ReadOptions(episode_steps=2))
    assert data.terminated.tolist() == [False, True, False, False, True]
    np.testing.assert_array_equal(data.next_observations(ROWS)[()], log.flat["next_observations"])
    data = read_trajectories(log.episodes, ReadOptions(episode_steps=2))
    assert data.terminated.tolist() == [False, True, False, False, True]
    assert data.transition_rows().tolist() == ROWS.tolist()
    np.testing.assert_array_equal(data.next_observations(ROWS)[()], log.flat["next_observations"])


def test_d3rlpy_and_imitation_flags(log, tmp_path):
    with h5py.File(tmp_path / "v1", "w") as file:
        file.update({key: log.flat[key] for key in ("observations", "actions", "rewards")})
        file.update(terminals=np.isin(ROWS, [1, 2, 6, 7]), episode_terminals=np.isin(ROWS, [2, 3, 7]))
    with h5py.File(tmp_path / "v2", "w") as file:
        file["num_episodes"] = 3
        for index, episode in enumerate(log.episodes):
            file.update({f"{key}_{index}": episode[key] for key in ("observations", "actions", "rewards")})
            file[f"terminated_{index}"] = index != 1
    for name in ("v1", "v2"):
        assert log.check(tmp_path / name).terminated.tolist() == [True, False, True]
    arrays = {"obs": np.concatenate(log.paths), "acts": log.flat["actions"], "rews": log.flat["rewards"]}
    np.savez(tmp_path / "a.npz", **arrays, indices=[3, 4], terminal=[True, False, True])
    log.check_transitions(tmp_path / "a.npz")
