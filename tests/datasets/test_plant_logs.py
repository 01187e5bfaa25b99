"""Timestamps, words, missing values and sentinels, as in the logs of a building."""

import re

import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.fitting import infer_spaces
from lightning_rl.datasets.summary import format_summary, summarize_data
from lightning_rl.errors import UsageError

TIMES = pd.Timestamp("2024-01-12 23:30") + pd.to_timedelta([0, 15, 30, 90, 105, 120, 135], "min")


def table(**columns):
    return pd.DataFrame({"obs": np.arange(7.0), "action": 0.5, "reward": 1.0} | columns)


def read(frame, **options):
    """Read a table as a DataFrame and as a CSV file, which must agree."""
    frame.to_csv("log.csv", index=False)
    data, saved = (read_trajectories(source, ReadOptions(**options)) for source in (frame, "log.csv"))
    assert data.fingerprint() == saved.fingerprint()
    return data


def seen(data):
    return data.observations[()].ravel().tolist()


@pytest.mark.parametrize(
    "form",
    [
        None,
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%Y/%m/%d %H:%M",
        "%d %b %Y %H:%M",
    ],
)
def test_gaps_in_time_end_episodes(form):
    frame = table(Timestamp=TIMES.strftime(form) if form else TIMES)
    data = read(frame[::-1])
    assert (data.lengths.tolist(), seen(data)) == ([3, 4], list(range(7)))
    assert not data.terminated.any()
    assert "gaps of more than 0:22:30" in data.notes[1]
    assert read(frame, max_gap="1h").lengths.tolist() == [7]


def test_times_in_the_index_in_seconds_and_in_arrays():
    table().set_axis(TIMES).to_parquet("log.parquet")
    for source, options in [
        (table().set_axis(TIMES), {}),
        (table(timestamp=TIMES.as_unit("s").astype(int)), {}),
        (table(timestamp=TIMES.as_unit("ms").astype(int)), {"max_gap": "20min"}),
        ("log.parquet", {}),
        (table(day=TIMES.strftime("%d.%m.%Y"), hour=TIMES.strftime("%H:%M")), {"columns": {"step": ["day", "hour"]}}),
        (table(clock=1.7e9 + (TIMES - TIMES[0]).total_seconds()), {"columns": {"step": "clock"}, "max_gap": 1000}),
        ({name: column.to_numpy() for name, column in table(t=TIMES).items()}, {}),
    ]:
        assert read_trajectories(source, ReadOptions(**options)).lengths.tolist() == [3, 4]


def test_a_change_of_clocks_is_no_gap_if_the_times_have_their_zone(refusal):
    times = pd.date_range("2024-10-27 01:00", periods=7, freq="30min", tz="Europe/Berlin")
    assert read(table(time=times)).lengths.tolist() == [7]
    assert "the time 2024-10-27 02:00:00 occurs twice" in refusal(table(time=times.tz_localize(None)))


def test_dates_that_could_be_read_either_way_are_refused(refusal):
    frame = table(time=(TIMES - pd.Timedelta(days=9)).strftime("%d/%m/%Y %H:%M"))
    assert "Set time_format to '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'" in refusal(frame)
    assert read(frame, time_format="%d/%m/%Y %H:%M").lengths.tolist() == [3, 4]
    frame.loc[4, "time"] = "soon"
    assert "row 4: 'time' is 'soon', not a time" in refusal(frame, time_format="%d/%m/%Y %H:%M")


def test_timestamps_that_were_not_asked_for_do_not_divide_episodes_that_have_ids():
    data = read(table(time=TIMES, episode=1))
    assert data.lengths.tolist() == [7]
    assert "columns: {step: time}" in data.notes[-1]


def test_sites_with_their_own_times_in_several_files():
    both = pd.concat([table(time=TIMES, site=site) for site in ("north", "south")]).sort_values("time", kind="stable")
    data = read_trajectories([both[4:], both[:4]], ReadOptions({"episode": "site", "step": "time", "group": "site"}))
    assert (data.lengths.tolist(), seen(data)) == ([3, 4, 3, 4], list(range(7)) * 2)
    assert data.groups == ["north", "north", "south", "south"]


def test_an_id_made_of_several_columns():
    frame = table(site=list("aabbaab"), day=[1, 1, 1, 1, 2, 2, 2])
    arrays = {name: column.to_numpy() for name, column in frame.items()}
    for columns in ({"episode": ["site", "day"]}, {"episode": "day", "group": "site"}):
        for data in (read(frame, columns=columns), read_trajectories(arrays, ReadOptions(columns))):
            assert (data.lengths.tolist(), data.labels) == ([2, 2, 2, 1], ["a/1", "b/1", "a/2", "b/2"])


def test_episodes_end_where_the_rows_stop_joining_up():
    data = read(table(next_obs=[1, 2, 9, 4, 8, 6, 7]))
    assert data.lengths.tolist() == [3, 2, 2]
    assert data.next_observations(data.transition_rows())[()].ravel().tolist() == [1, 2, 9, 4, 8, 6, 7]


MODES = ["no", "eco", "boost", "eco", "None", "no", "eco"]


def test_words_become_codes_that_do_not_depend_on_the_order_of_the_rows():
    frame = table(obs_mode=MODES, action=["on", "off"] * 3 + ["on"], episode=0).rename(columns={"obs": "obs_t"})
    data = read(frame)
    assert data.categories == {"obs_mode": ("boost", "eco", "no", "None"), "action": ("off", "on")}
    assert data.categories == read(frame[::-1]).categories
    assert data.observations[()][:3].tolist() == [[0, 0, 0, 1, 0], [1, 0, 1, 0, 0], [2, 1, 0, 0, 0]]
    assert data.actions.ravel().tolist() == [1, 0, 1, 0, 1, 0, 1]
    data = read(frame, categories={"action": ["on", "half", "off", "boost"]})
    assert (data.actions[:2].tolist(), str(infer_spaces(data).groups[0].action)) == ([[0], [2]], "Discrete(4)")
    assert re.search(r"obs_mode +boost, eco, no, None\n +action +on, half", format_summary(summarize_data(data)))


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"obs": list("12N1R21")}, {}, "row 4: 'obs' is 'R', not a finite number.*categories"),
        ({"obs": ["21 °C"] * 7}, {}, "'21 °C', not a finite number"),
        ({"obs": ["EUR 1.50"] * 7}, {}, "not a finite number"),
        ({"obs": [*MODES[:6], "N/A"]}, {}, "row 6: 'obs' is empty or marked as missing"),
        ({"obs": MODES}, {"categories": {"obs": ["no", "eco"]}}, "row 2: 'obs' is 'boost', not one of 'no', 'eco'"),
        ({"obs": MODES}, {"categories": {"ob": []}}, "Did you mean 'obs'"),
        ({"obs": [*MODES[:6], None]}, {"missing": 0}, "a number cannot stand"),
    ],
)
def test_text_that_is_not_taken_for_categories(columns, options, expected, refusal):
    assert re.search(expected, refusal(table(episode=0, **columns), **options))


def test_spellings_of_one_word_are_one_category_unless_both_are_listed():
    frame = table(episode=0, action=["\u00e9co", "\u00c9CO", "e\u0301co.", "\u00e9co", "p", "P", "p"])
    data = read(frame)
    assert (data.categories["action"], data.actions.ravel().tolist()) == (("P", "p", "\u00e9co"), [2, 2, 2, 2, 1, 0, 1])
    assert "other spellings of them: '\u00c9CO'" in data.notes[0]
    data = read(frame, categories={"action": ["p", "P", "\u00c9CO", "\u00e9co"]})
    assert data.actions.ravel().tolist()[:2] == [3, 2]


def test_a_column_of_digits_and_letters_can_be_named_as_categories():
    data = read(table(episode=0, action=list("12N1R21")), categories={"action": []})
    assert data.actions.ravel().tolist() == [0, 1, 2, 0, 3, 1, 0]


HOLES = {
    "obs": [0, np.nan, 2, np.nan, 4, -9999, 6],
    "episode": [0, 0, 0, 1, 1, 1, 1],
    "terminated": [0, 0, 1] + [0] * 4,
}


@pytest.mark.parametrize(
    ("rule", "values", "lengths", "terminated"),
    [
        ("drop", [0, 2, 4, 6], [1, 1, 1, 1], [False, True, False, False]),
        ("previous", [0, 0, 2, 4, 4, 6], [3, 3], [True, False]),
        ({"observations": -1}, [0, -1, 2, -1, 4, -1, 6], [3, 4], [True, False]),
    ],
)
def test_rules_for_missing_values(rule, values, lengths, terminated, monkeypatch):
    monkeypatch.setattr("lightning_rl.datasets.storage.BLOCK_ELEMENTS", 1)
    options, frame = {"missing": rule, "missing_values": [-9999, "ERR"]}, table(**HOLES)
    arrays = {name: column.to_numpy() for name, column in frame.items()}
    text = frame.assign(obs=["0", "ERR", "2", "n/a", "4", "-9999.0", "6"])
    for data in (read(frame, **options), read(text, **options), read_trajectories(arrays, ReadOptions(**options))):
        assert (seen(data), data.lengths.tolist(), data.terminated.tolist()) == (values, lengths, terminated)
        assert "missing values" in " ".join(data.notes)


def test_a_sentinel_is_found_in_a_vector_but_not_among_the_codes_of_words():
    frame = table(obs=[[1, 2], [0, 2]] * 3 + [[1, 2]], action=MODES, episode=0).convert_dtypes(dtype_backend="pyarrow")
    data = read_trajectories(frame, ReadOptions(missing="drop", missing_values=[0]))
    assert data.actions.ravel().tolist() == [2, 0, 3, 1]


def test_no_transition_spans_a_dropped_row():
    frame = table(episode=0, reward=[1, 1, None, 1, 1, 1, 1], next_obs=[1, 2, 3, 4, 5, 6, 9])
    data = read(frame, missing="drop")
    rows = data.transition_rows()
    assert data.observations[()][rows].ravel().tolist() == [0, 3, 4, 5, 6]
    assert data.next_observations(rows)[()].ravel().tolist() == [1, 4, 5, 6, 9]


def test_missing_values_without_a_rule_are_refused_by_row(refusal):
    assert "episode 0, row 1: 'obs' is empty. To go on, set missing" in refusal(table(**HOLES), missing={"rewards": 0})
    frame = table(**HOLES).fillna(1)
    assert "row 5: 'obs' is '-9999', which stands for a missing value" in refusal(frame, missing_values=-9999)
    assert "'12%', not a finite number" in refusal(frame.assign(obs="12%"), missing="drop")
    assert "every row has a missing value" in refusal(frame.assign(obs=np.nan), missing="previous")


@pytest.mark.parametrize(
    "options",
    [
        {"missing": "mean"},
        {"missing": {"obs": 0}},
        {"max_gap": "long"},
        {"max_gap": -1},
        {"encoding": "western"},
        {"categories": ["a"]},
        {"categories": {"a": [True]}},
    ],
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        ReadOptions(**options)


@pytest.mark.parametrize(
    ("values", "sentinels"),
    [
        ([20.5, -9999, 21, 19, 22, 20, 18], [-9999]),
        ([20.5, -99.9, 21, 19, 65535, 20, 18], [-99.9, 65535]),
        ([0, 15, 40, 99, 60, 80, 3], []),
        ([990, 999, 985, 980, 995, 970, 975], []),
    ],
)
def test_inspect_gives_ranges_and_points_out_sentinels(values, sentinels):
    summary = summarize_data(read(table(obs=values, episode=0)))
    expected = {"name": "obs", "role": "observations", "min": min(values), "max": max(values), "sentinels": sentinels}
    assert summary["columns"][0] == expected
    assert sum("missing_values" in warning for warning in summary["warnings"]) == len(sentinels)
