"""What holds for every table, whether it is read from a file or passed as a DataFrame."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, Rules, read_trajectories
from lightning_rl.datasets.fitting import infer_spaces
from lightning_rl.errors import UsageError


@pytest.fixture(params=["path", "frame", "frame of text", "frame of nullable types"])
def read(request):
    def read(lines, **options):
        path = Path("log.csv")
        path.write_text("\n".join(lines), "utf-8")
        sources = {
            "path": lambda: path,
            "frame": lambda: pd.read_csv(path),
            "frame of text": lambda: pd.read_csv(path, dtype=str),
            "frame of nullable types": lambda: pd.read_csv(path).convert_dtypes(),
        }
        return read_trajectories(sources[request.param](), ReadOptions(**options))

    return read


HEADER = "episode,obs,action,reward"


def steps(*ids):
    return [f"{name},{step + 1},{step + 0.5},2" for name in ids for step in range(3)]


@pytest.mark.parametrize(
    "rows",
    [
        [*steps(1, 2), "Total,900,100.00,2100"],
        [*steps(1, 2), "Yhteensä,900,100.00,2100"],
        [*steps("north", "south"), ",,,", "Grand total:,900,,2100", "Average,2,1.5,2"],
        [*steps("Run 1"), "Run 1 Total,6,4.5,6", *steps("Run 2"), "Run 2 Total,6,4.5,6"],
        [*steps("a"), "Subtotal,6,4.5,6", *steps("b"), "Subtotal,6,4.5,6"],
        ["Total,900,100.00,2100", *steps(1, 2)],
        [*sorted(steps("a", "b"), key=lambda row: row[2:]), "SUM,900,100,2100"],
        [*steps("north", "south"), "both,12,9,12"],
    ],
)
def test_rows_of_totals_are_left_out_with_a_warning(rows, read):
    data = read([HEADER, *rows])
    assert data.returns.tolist() == [6, 6]
    assert str(infer_spaces(data).groups[0].action) == "Box(0.5, 2.5, (1,), float32)"
    assert "sum up others" in data.notes[-1]


@pytest.mark.parametrize("last", ["Mean,2,1.5,2", ",12,9,12"])
def test_a_total_is_found_without_ids(last, read):
    data = read(["time,obs,action,reward", *steps("9:00", "9:05"), last], episode_steps=3)
    assert data.lengths.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [
        (steps(1, 2, "total"), [3, 3, 3]),
        ([*steps(1, 2), "3,900,100,2100"], [3, 3, 1]),
        ([*steps("north", "south"), "west,1,0.5,2"], [3, 3, 1]),
        (sorted(steps("Max", "Anna"), key=lambda row: row[-7:]), [3, 3]),
    ],
)
def test_real_episodes_are_not_taken_for_totals(rows, lengths, read):
    assert read([HEADER, *rows]).lengths.tolist() == lengths


def test_a_released_run_keeps_the_episodes_that_it_had(read):
    data = read([HEADER, *steps(1, 2), "Total,900,100.00,2100"], episode_steps=2, rules=Rules.FORMAT_1)
    assert data.lengths.tolist() == [3, 3, 1]


@pytest.mark.parametrize("ids", [("Run A", "run a"), ("run_1", "Run 01"), ("Run A", "Run\u00a0 A")])
def test_ids_that_are_nearly_the_same_cause_a_warning_until_they_are_spelled_alike(ids, read):
    data = read([HEADER, *steps(*ids)])
    assert data.episodes == 2
    assert f"{ids[0]!r} and {ids[1]!r} are read as two episodes" in data.notes[0]
    assert read([HEADER, *steps(ids[0], ids[0])]).notes == []


def test_ids_that_only_share_their_digits_are_distinct(read):
    assert read([HEADER, *steps("1-11", "11-1", "111", "-111")]).notes == []


def test_episode_steps_cuts_the_rows_of_each_id(read):
    rows = [f"{site},{hour},0.5,1" for hour in range(100) for site in ("north", "south")]
    data = read(["site,obs,action,reward", *rows], columns={"episode": "site"}, episode_steps=48)
    assert data.lengths.tolist() == [48, 48, 4] * 2
    assert data.observations[()][data.starts, 0].tolist() == [0, 48, 96] * 2
    assert data.locate(150) == "episode south (part 2), step 2"


def test_an_end_flag_within_an_id_restarts_the_count_of_steps(read):
    rows = [f"{site},{hour},0.5,1,{hour == 1}" for hour in range(8) for site in ("north", "south")]
    data = read([HEADER + ",done", *rows], episode_steps=3)
    assert data.lengths.tolist() == [2, 3, 3] * 2
    assert not data.last_unfinished


@pytest.mark.parametrize(
    ("actions", "expected"),
    [(range(101), "Box(0, 100, (1,), float32)"), (range(18, 24), "Discrete(6, start=18)"), (range(3), "Discrete(3)")],
)
def test_the_action_space_does_not_depend_on_the_type_of_a_column(actions, expected, read):
    data = read([HEADER, *(f"1,0.5,{action},1" for action in actions)])
    assert str(infer_spaces(data).groups[0].action) == expected


def test_cells_of_text_and_empty_flags(read):
    data = read(["obs,action,reward,done", '"[1, 2]","0,5",1,', '"[3, 4]","1,5",2,yes', ",,,"])
    assert (data.observations[()].tolist(), data.actions.tolist()) == ([[1, 2], [3, 4]], [[0.5], [1.5]])
    assert (data.lengths.tolist(), data.last_unfinished) == ([2], False)


def test_a_bad_cell_is_named_by_its_row(read):
    with pytest.raises(UsageError, match=r"episode 7, (line 3|row 1): 'action' is empty"):
        read([HEADER, "7,1,0,1", "7,1,,1"])


@pytest.mark.parametrize(
    ("lines", "advice", "fix"),
    [
        (["x,action,reward,done", "1,0,1,1"], "{observations: NAME}", {"columns": {"observations": "x"}}),
        (["obs,action,done", "1,0,1"], "{rewards: []}", {"columns": {"rewards": []}}),
        (["obs,state,act,rew,done", "1,2,0,1,1"], "{observations: [NAMES]}", {"columns": {"observations": ["obs"]}}),
        (["obs,act,rew,reward,done", "1,0,1,1,1"], "{rewards: NAME}", {"columns": {"rewards": "rew"}}),
        (["obs,act,rew,run", "1,0,1,1"], "{episode: NAME}", {"columns": {"episode": "run"}}),
        (["obs,act,rew,over", "1,0,1,1"], "{dones: NAME}", {"columns": {"dones": "over"}}),
        (["obs,act,rew", "1,0,1"], "set episode_steps", {"episode_steps": 5}),
        (["t,obs,act,rew,done", "9:00,1,0,1,1"], "{step: []}", {"columns": {"step": []}}),
        (["t,obs,act,rew,done", "0,1,0,1,0", "3,1,0,1,0", "2,1,0,1,1"], "{step: []}", {"columns": {"step": []}}),
        (["obs,act,rew,done", '1,0,"1,250",1'], "Set decimal", {"decimal": ","}),
    ],
)
def test_the_advice_of_a_refusal_works(lines, advice, fix, read):
    with pytest.raises(UsageError, match=re.escape(advice)):
        read(lines)
    assert read(lines, **fix).lengths.tolist() == [len(lines) - 1]


def test_the_names_of_the_columns_are_kept_in_the_order_used(read):
    lines = ["obs_10,t,obs_2,action,reward", "1,0,2,0.5,1"]
    data = read(lines)
    assert (data.observation_names, data.action_names) == (("obs_2", "obs_10"), ("action",))
    data = read(lines, columns={"observations": ["t", "obs*"], "step": "t"})
    assert data.observation_names == ("t", "obs_2", "obs_10")
    assert data.observations[()].tolist() == [[0, 2, 1]]


def test_images_in_a_data_frame_keep_their_shape_and_type():
    images = np.ones((2, 8, 8), np.uint8)
    data = read_trajectories(pd.DataFrame({"obs": list(images), "action": [0, 1], "reward": 1, "done": [0, 1]}))
    np.testing.assert_array_equal(data.observations[()], images, strict=True)
