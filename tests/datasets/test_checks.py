"""What a log's own values say against the way that it was read."""

import h5py
import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, Rules, cache, read_trajectories
from lightning_rl.datasets.fitting import check_fits, infer_spaces
from lightning_rl.datasets.selection import best_episodes, require_episodes, require_order, require_transitions
from lightning_rl.datasets.summary import summarize_data
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Space, Spaces


def read(source, **options):
    return read_trajectories(source, ReadOptions(**options))


def walk(episodes=20, length=10, width=2):
    generator, rows = np.random.default_rng(0), episodes * length
    seen = generator.normal(size=(episodes, length + 1, width)).astype(np.float32)
    return {
        "obs": seen[:, :-1].reshape(rows, width),
        "next_obs": seen[:, 1:].reshape(rows, width),
        "action": generator.integers(3, size=rows),
        "reward": np.tile(np.arange(float(length)), episodes),
        "done": np.arange(rows) % length == length - 1,
    }


def at(log, rows):
    return {key: values[rows] for key, values in log.items()}


def shuffled(log):
    return at(log, np.random.default_rng(1).permutation(len(log["action"])))


def without(log, *keys):
    return {key: values for key, values in log.items() if key not in keys}


@pytest.mark.parametrize("flags", ["done", "terminal", None])
def test_shuffled_rows_are_single_transitions(flags):
    log = shuffled(walk())
    data = read(without(log, "done") | ({flags: log["done"]} if flags else {}))
    rows = data.transition_rows()
    assert len(rows) == 200 and data.episodes == 200 - (log["next_obs"][:-1] == log["obs"][1:]).all(1).sum()
    np.testing.assert_array_equal(data.next_observations(rows)[()], log["next_obs"])
    np.testing.assert_array_equal(data.is_terminal(rows), log["done"] & bool(flags))
    with pytest.raises(UsageError, match="single transitions"):
        require_order(data, "memory")


def test_shuffled_rows_of_few_states_are_noticed_though_many_join_by_chance():
    states = np.random.default_rng(0).choice(2, size=401, p=[0.7, 0.3])
    log = {"obs": states[:-1], "next_obs": states[1:], "action": states[1:], "reward": states[1:]}
    log["terminal"] = np.arange(400) % 40 == 39
    assert read(log).episodes == 10
    assert read(shuffled(log)).shuffled


def test_a_few_missing_rows_cut_their_episodes_and_many_make_the_returns_wrong():
    data = read(at(walk(), np.delete(np.arange(200), 13)))
    assert data.lengths[:4].tolist() == [10, 3, 6, 10]
    require_episodes(data, "the estimate")
    blocks = np.random.default_rng(0).permutation(np.arange(2000).reshape(-1, 20)).ravel()
    data = read(at(walk(length=100), blocks))
    require_order(data, "memory")
    with pytest.raises(UsageError, match="needs whole episodes"):
        require_episodes(data, "the estimate")


def test_rounded_next_observations_still_join():
    log = walk()
    assert read(log | {"next_obs": log["next_obs"].round(4)}).lengths.tolist() == [10] * 20


def test_a_shuffled_row_without_its_next_observation_is_no_transition():
    log = shuffled(walk())
    row = int(log["done"].argmin())
    log["next_obs"][row] = np.nan
    assert read(log).transition_rows().tolist() == np.delete(np.arange(200), row).tolist()


def test_next_observations_of_one_number_need_not_have_its_axis():
    log = shuffled(walk(width=1))
    assert read(log | {"next_obs": log["next_obs"][:, 0]}).shuffled


GAP = {"step": [0, 1, 2, 50, 51], "obs": np.arange(5.0), "action": [0] * 5, "reward": [1] * 5}
GAP["terminated"] = [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "source", [GAP, [GAP], pd.DataFrame(GAP), pd.DataFrame(GAP).assign(episode=7)], ids=["flat", "dict", "table", "ids"]
)
def test_a_gap_in_the_step_numbers_cuts_the_episode(source):
    data = read(source)
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 2], [False, True])
    assert data.transition_rows().tolist() == [0, 1, 3, 4]
    assert read(source, episodes_end=True).terminated.tolist() == [False, True]
    assert read(source, max_gap=100).lengths.tolist() == read(source, rules=Rules.FORMAT_2).lengths.tolist() == [5]


@pytest.mark.parametrize(
    ("name", "flags", "lengths"),
    [
        ("terminals", [0, 1, 0, 0, 1], [2, 3]),
        ("terminals", [0, 0, 0, 1, 1], [4, 1]),
        ("timeouts", [1, 0, 0, 0, 0], [1, 4]),
        ("dones", [0, 1, 0, 1, 1], [2, 2, 1]),
        ("dones", [1, 1, 1, 1, 1], [1] * 5),
        ("dones", [0, 0, 1, 1, 1], [5]),
    ],
)
def test_an_end_flag_within_an_episode_cuts_it(name, flags, lengths):
    episode = {"obs": np.arange(5.0), "action": np.zeros(5), "reward": np.ones(5), name: flags}
    for source in ([episode, episode], pd.concat([pd.DataFrame(episode).assign(episode=x) for x in (0, 1)])):
        data = read(source)
        assert data.lengths.tolist() == lengths * 2
        assert read(source, rules=Rules.FORMAT_2).lengths.tolist() == [5, 5]
        if name != "dones":
            assert data.terminated.tolist() == [name == "terminals"] * 4


def test_robomimics_dones_mark_successes_and_cut_nothing():
    with h5py.File("demos.hdf5", "w") as file:
        for index, dones in enumerate([[0, 1, 0, 1, 1], [0, 0, 1, 1]]):
            steps = np.arange(len(dones), dtype=float)
            arrays = {"obs/object": steps, "actions": steps, "rewards": dones, "dones": dones}
            file.create_group(f"data/demo_{index}").update(arrays)
    data = read("demos.hdf5")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([5, 4], [True, True])


@pytest.mark.parametrize("order", [dict, shuffled])
@pytest.mark.parametrize(("now", "later"), [("obs", "obs2"), ("s", "s_"), ("s", "s'"), ("obs_t", "obs_tp1")])
def test_a_marked_twin_of_the_observation_is_the_next_one(now, later, order):
    log = order(walk())
    arrays = {now: log["obs"], later: log["next_obs"]} | without(log, "obs", "next_obs")
    np.savez("log.npz", **arrays)
    table = pd.DataFrame({name: list(values) for name, values in arrays.items()})
    for source in ("log.npz", table, [arrays]):
        data = read(source)
        np.testing.assert_array_equal(data.observations[()], log["obs"])
        np.testing.assert_array_equal(data.next_observations(np.arange(200))[()], log["next_obs"])
    assert read("log.npz", rules=Rules.FORMAT_2).observations[()].shape == (200, 4)


def columns_of(log, names):
    values = np.hstack([log["obs"], log["next_obs"]])
    return pd.DataFrame(dict(zip(names, values.T, strict=False)) | without(log, "obs", "next_obs"))


@pytest.mark.parametrize("names", [["obs_0", "obs_1", "obs2_0", "obs2_1"], ["s0", "s1", "s0'", "s1'"]])
def test_marked_columns_are_the_next_observation(names):
    data = read(columns_of(walk(), names))
    assert data.observation_names == tuple(names[:2])
    np.testing.assert_array_equal(data.next_observations(np.arange(200))[()], walk()["next_obs"])


@pytest.mark.parametrize(
    ("order", "names"),
    [
        (dict, ["obs_x", "obs_y", "obs_u"]),
        (dict, ["obs_0", "obs_1", "obs_2", "obs_3"]),
        (shuffled, ["obs_0", "obs_1", "obs_2", "obs_3"]),
    ],
)
def test_a_column_that_is_another_a_step_later_is_refused_until_it_is_named(order, names, refusal):
    table = columns_of(order(walk()), names)
    assert "one step later. Say which are the observations of a step with columns" in refusal(table)
    assert read(table, columns={"observations": names}).observation_names == tuple(names)


def test_a_twin_that_the_values_do_not_settle_is_refused_and_a_second_sensor_is_kept(refusal):
    log = without(shuffled(walk()), "next_obs")
    states = np.random.default_rng(0).integers(5, size=(2, 200))
    assert "'s_' may be 's' one step later" in refusal(without(log, "obs") | {"s": states[0], "s_": states[1]})
    assert read(log | {"obs2": log["obs"] * 3}).observations[()].shape == (200, 4)
    days = pd.DataFrame(np.eye(7)[np.arange(200) % 7]).add_prefix("obs_").assign(**without(log, "obs"))
    assert read(days).observations[()].shape == (200, 7)


def test_the_next_action_is_no_part_of_the_action():
    log = walk()
    actions = log.pop("action")
    np.testing.assert_array_equal(read(log | {"a": actions, "a_": np.roll(actions, -1)}).actions, actions)


def ending_in(last, rest=0.0, episodes=40):
    rewards = np.zeros((episodes, 10)) + rest
    rewards[:, -1] += last
    return without(walk(episodes), "next_obs") | {"reward": rewards.ravel()}


NOISE = np.random.default_rng(0).normal(size=(40, 10))


@pytest.mark.parametrize(
    ("last", "rest"),
    [(1, 0), (np.arange(40) == 7, 0), (np.resize([1, -1], 40), 0), (2, NOISE), (-100, 1), (20, np.arange(10))],
    ids=["always", "once", "won or lost", "bonus in noise", "penalty", "bonus on a slope"],
)
def test_values_are_not_learned_without_rewards_that_stand_out(last, rest):
    log, every = ending_in(last, rest), np.arange(40)
    with pytest.raises(UsageError, match="set episodes_end=True"):
        require_transitions(read(log), every)
    for options, steps in (
        ({"episodes_end": True}, 400),
        ({"episodes_end": False}, 360),
        ({"rules": Rules.FORMAT_2}, 360),
    ):
        require_transitions(data := read(log, **options), every)
        assert len(data.transition_rows()) == steps


@pytest.mark.parametrize("rest", [1, NOISE, NOISE > 1.5, np.arange(10), -(0.5 ** np.arange(10))])
def test_ordinary_last_rewards_may_be_left_out(rest):
    require_transitions(read(ending_in(0, rest)), np.arange(40))


def test_a_bandit_log_needs_no_flags():
    data = read(without(walk(), "done", "next_obs"), episode_steps=1, episodes_end=True)
    assert data.is_terminal(data.transition_rows()).tolist() == [True] * 200


@pytest.mark.parametrize("order", [dict, shuffled])
def test_the_next_mask_is_that_of_the_next_observation_wherever_the_log_has_it(order):
    log = order(walk())
    log |= {"action_mask": np.c_[log["obs"] > 0, np.ones((200, 2))], "action": np.full(200, 2)}
    data = read(log | {"timeout": log["done"]})
    rows = data.transition_rows()
    assert rows.tolist() == np.flatnonzero(~log["done"]).tolist()  # Nothing says what is legal after the last.
    np.testing.assert_array_equal(data.next_observations(rows)["action_mask",][:, :2], log["next_obs"][rows] > 0)
    group = infer_spaces(data).groups[0]
    assert (group.masked, str(group.action), len(group.observation)) == (True, "Discrete(4)", 1)
    assert read(log, columns={"action_mask": []}).masks is None


def test_masks_that_were_logged_after_the_step_are_those_of_the_next():
    masks = np.eye(3, dtype=bool)[[1, 2, 0]]
    episode = {
        "obs": np.arange(4.0),
        "action": [0, 1, 2],
        "reward": [0] * 3,
        "infos": [{"action_mask": x} for x in masks],
    }
    with pytest.raises(UsageError, match="next_action_mask: NAME"):
        check_fits(data := read([episode]), infer_spaces(data), "Task")
    data = read([episode], columns={"action_mask": [], "next_action_mask": "infos.action_mask"})
    np.testing.assert_array_equal(data.masks, [[1, 1, 1], *masks[:2]])
    np.testing.assert_array_equal(data.next_observations(np.arange(3))["action_mask",], masks)


def test_a_bare_mask_flags_actions_only_if_it_has_several_flags():
    log = walk()
    assert read(log | {"mask": np.ones((200, 3), bool)}).masks.shape == (200, 3)
    assert read(log | {"masks": ~log["done"][:, None]}).masks is None


def test_masks_must_fit_the_actions():
    log = walk() | {"action_mask": np.ones((200, 3)), "action": np.ones(200, int)}
    log["action_mask"][13, 1] = 0
    data = read(log)
    with pytest.raises(UsageError, match="episode 1, step 3: its mask forbids the action"):
        check_fits(data, infer_spaces(data), "Task")
    with pytest.raises(UsageError, match="masks have 3 flags"):
        check_fits(data, Spaces.single(Space.box((2,)), Space.discrete(5)), "Task")


def test_whole_numbers_stay_whole_and_that_is_announced():
    def described(actions):
        data = read(walk(100) | {"action": actions})
        return infer_spaces(data).groups[0].action, " ".join(summarize_data(data)["warnings"])

    space, notes = described(np.arange(1000.0) % 61)
    assert str(space) == "Discrete(61)" and "discrete_actions=False" in notes
    space, notes = described(np.arange(1000.0))
    assert space.to_env(np.array([0.001])).tolist() == [500] and "rounds" in notes
    space, notes = described(np.c_[np.linspace(0, 1, 1000), np.arange(1000.0)])
    assert space.to_env(np.array([0.5, 0.001])).tolist() == [0.75, 500] and "elements [1]" in notes


@pytest.mark.parametrize("actions", [np.linspace(0, 2.6, 200), np.c_[np.zeros((200, 3)), np.linspace(20, 90, 200)]])
def test_actions_mostly_outside_the_bounds_are_refused_unless_they_are_to_be_clipped(actions):
    data = read(walk() | {"action": actions})
    spaces = Spaces.single(Space.box((2,)), Space.box((actions[0].size,), -1, 1))
    with pytest.raises(UsageError, match="set clip_actions=True"):
        check_fits(data, spaces, "Task")
    assert "are clipped" in check_fits(data, spaces, "Task", clip=True)[0]
    with pytest.raises(UsageError, match="lie mostly outside"):
        infer_spaces(data).check_fits(spaces, "the model", "Task")


def test_a_conversion_under_other_rules_is_not_served(monkeypatch):
    np.savez("log.npz", **GAP)
    assert read("log.npz", cache_dir="cache", rules=Rules.FORMAT_2).episodes == 1
    assert read("log.npz", cache_dir="cache").episodes == 2
    (index,) = (x for x in cache.Path("cache").glob("*/index.json") if '"rules": 3' in x.read_text())
    index.write_text(index.read_text().replace('"breaks": 1', '"breaks": 99'))
    assert read("log.npz", cache_dir="cache").breaks == 99
    monkeypatch.setattr(cache, "_FORMAT", cache._FORMAT + 1)
    assert read("log.npz", cache_dir="cache").breaks == 1


@pytest.mark.parametrize("folder", ["log.npz/cache", "x" * 300])
def test_a_cache_folder_that_cannot_be_made_gives_one_line(folder, refusal):
    np.savez("log.npz", **GAP)
    assert "Choose another cache_dir" in refusal("log.npz", cache_dir=folder)


@pytest.mark.parametrize("name", ["terminals", "timeouts"])
def test_padding_whose_flag_stays_on_is_no_episode(name):
    steps = np.arange(8)
    episodes = [{"obs": steps, "action": steps / 9, "reward": steps <= end, name: steps >= end} for end in (2, 6, 7)]
    table = pd.concat([pd.DataFrame(episode).assign(episode=number) for number, episode in enumerate(episodes)])
    for source in (episodes, table):
        assert read(source).returns.tolist() == [3, 7, 8]


def drifting():
    seen = np.random.default_rng(0).normal(size=(500, 21, 2)).cumsum(axis=1)
    return walk(500, 20) | {"obs": seen[:, :-1].reshape(-1, 2), "next_obs": seen[:, 1:].reshape(-1, 2)}


@pytest.mark.parametrize("rows", [100, 1000])
def test_a_sample_of_transitions_with_a_numbered_twin_is_refused(rows, refusal):
    log = at(shuffled(drifting()), np.arange(rows))
    assert "'obs2' may be 'obs' one step later" in refusal(without(log, "next_obs") | {"obs2": log["next_obs"]})


def test_a_second_sensor_that_agrees_with_the_first_is_kept_in_ordered_rows():
    log = without(drifting(), "next_obs")
    assert read(log | {"obs2": log["obs"] + 0.01}).observations[()].shape[1] == 4


@pytest.mark.parametrize(("now", "later"), [("obs", "obs_tp1"), ("State", "statePrime"), ("s", "sp"), ("s", "ns")])
def test_other_usual_names_of_the_next_observation(now, later, refusal):
    log = shuffled(walk())
    rest = without(log, "obs", "next_obs")
    assert read(rest | {now: log["obs"], later: log["next_obs"]}).shuffled
    assert "may be" in refusal(rest | {now: log["obs"], later: log["obs"] * 3})
    assert "may be" in refusal(rest | {now: log["obs"], later: log["next_obs"][:, :1]})


def test_next_observations_of_another_width_are_refused_until_they_are_ignored(refusal):
    log = walk() | {"next_obs": walk(width=3)["next_obs"]}
    assert "columns: {next_observations: []}" in refusal(log)
    assert read(log, columns={"next_observations": []}).episodes == 20


def test_one_wild_value_does_not_hide_that_rows_are_shuffled():
    log = shuffled(walk())
    log["obs"] /= 100
    log["next_obs"] /= 100
    log["obs"][50] = -9999
    assert read(log).shuffled


@pytest.mark.parametrize("episode_steps", [None, 10])
@pytest.mark.parametrize("lost", [[13], [10], list(range(3, 190, 10))], ids=["one", "a first", "in all"])
def test_a_time_limit_stays_one_when_rows_are_lost(lost, episode_steps):
    log = at(without(walk(), "next_obs") | {"step": np.arange(200) % 10}, np.delete(np.arange(195), lost))
    log["done"][-1] = True
    episodes = [at(log, rows) for rows in np.split(np.arange(len(log["done"])), np.flatnonzero(log["done"])[:-1] + 1)]
    for source in (log, episodes):
        data = read(source, episode_steps=episode_steps)
        assert np.flatnonzero(data.terminated).tolist() == [data.episodes - 1]


def test_a_time_limit_stays_one_when_rows_are_shuffled_with_their_ids():
    log = at(walk() | {"episode": np.arange(200) // 10}, np.arange(195))
    log["done"][-1] = True
    assert read(shuffled(log)).terminated.sum() == 1


@pytest.mark.parametrize("missing", [None, "drop"])
def test_the_pieces_of_an_episode_are_ranked_together(missing):
    log = walk() | {"reward": -np.repeat(np.arange(1.0, 21), 10)}
    log["obs"][191] = np.nan
    data = read(log if missing else at(log, np.delete(np.arange(200), 191)), missing=missing)
    assert data.origins[-3:].tolist() == [18, 19, 19]
    assert best_episodes(data, 0.25).tolist() == [0, 1, 2, 3]
