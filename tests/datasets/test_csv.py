import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_rl.datasets import ReadOptions, read_trajectories
from lightning_rl.datasets.tables.cells import number


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return tmp_path / "log.csv"

    return save


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["Données de l'essai, épisode, action"], []], [["Run", "7"], ["Reward", "dense"]]]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    marker=st.sampled_from(["episode id", "done", "is_first", "step"]),
    words=st.sampled_from([("0", "1"), ("False", "True"), ("FALSCH", "WAHR"), ("", "yes")]),
    order=st.permutations(range(7)),
)
def test_every_way_of_saving_gives_the_same_log(
    separator, decimal, encoding, case, title, newline, quoting, marker, words, order, log, saved
):
    steps = [0, 1, 2, 0, 0, 1, 2, 3]
    marks = {
        "episode id": list("bbbaçççç"),
        "done": [words[row in (2, 3, 7)] for row in range(8)],
        "is_first": [words[step == 0] for step in steps],
        "step": steps,
    }
    values = np.column_stack([log.flat[key] for key in ("observations", "actions", "rewards")]).tolist()
    rows = [[case(name) for name in ("obs_2", "obs_10", "action[0]", "action[1]", "reward", marker, "remark")]]
    for row, mark in zip(values, marks[marker], strict=True):
        rows.append([*(repr(value).replace(".", decimal) for value in row), mark, "très bien; oui, 1"])
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows([*title, *([row[index] for index in order] for row in rows), [""] * 7])
    log.check(saved(text.getvalue(), encoding))


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1.234,5", ",", 1234.5),
        ("1,234.5", ".", 1234.5),
        ("-1\u202f234,5", ",", -1234.5),
        ("1'234.5", ".", 1234.5),
        ("\u22122,5E-01", ",", -0.25),
        ("(2.5)", ".", -2.5),
        ("0.123", ",", None),
        ("1,5", ".", None),
        ("12%", ".", None),
    ],
)
def test_numbers(cell, decimal, value):
    assert number(cell, decimal) == value


def test_an_ambiguous_decimal_mark_is_asked_for(saved, refusal):
    path = saved("episode;obs;action;reward\n1;2;0;1,250\n")
    assert "'1,250' may have a decimal mark or a thousands mark" in refusal(path)
    assert read_trajectories(path, ReadOptions(decimal=",")).returns == [1.25]
    assert read_trajectories(path, ReadOptions(decimal=".")).returns == [1250]


def test_named_columns(saved, refusal):
    path = saved("Versuch;Höhe;Größe 1;Größe 2;Ventil;Ertrag\nA;1;2;3;0,5;1\nB;4;5;6;0,25;2\n", "cp1252")
    assert "no column for the observations among 'Versuch', 'Höhe'" in refusal(path)
    columns = {"episode": "versuch", "observations": ["größe *", "Höhe"], "actions": "Ventil", "rewards": "Ertrag"}
    data = read_trajectories(path, ReadOptions(columns))
    assert data.observations[()].tolist() == [[2, 3, 1], [5, 6, 4]]
    assert data.actions.tolist() == [[0.5], [0.25]]
    assert "Did you mean 'Ventil'?" in refusal(path, columns=columns | {"actions": "Ventl"})


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Température", "cp1252"),
        ("T °C", "cp1252"),
        ("m³/h", "cp1252"),
        ("\N{MINUS SIGN}x", "utf-8"),
        ("✅✅", "utf-8"),
    ],
)
def test_a_name_is_decoded_among_many_numbers(name, encoding, saved):
    path = saved(f"{name},action,reward,done\n" + "1.5,0,1,1\n" * 40, encoding)
    assert read_trajectories(path, ReadOptions({"observations": name})).observation_names == (name,)


@pytest.mark.parametrize(("name", "encoding"), [("Tělo", "cp1250"), ("Скорость", "cp1251"), ("速度の合計", "cp932")])
def test_other_code_pages_need_to_be_named(name, encoding, saved, refusal):
    path = saved(f"{name},action,reward,done\n1.5,0,1,1\n", encoding)
    assert "set encoding" in refusal(path, columns={"observations": name})
    assert read_trajectories(path, ReadOptions({"observations": name}, encoding=encoding)).observation_names == (name,)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_words_whose_first_accent_comes_late(encoding, saved):
    rows = f"aus,0,1,0,{'x' * 1000}\n" * 1100 + "Größe,0,1,0,x\nGrüße,0,1,1,x\n"
    data = read_trajectories(saved("obs,action,reward,done,remark\n" + rows, encoding))
    assert data.categories == {"obs": ("aus", "Größe", "Grüße")}


def test_bytes_that_break_the_encoding_are_not_replaced(saved, refusal):
    path = saved("obs,action,reward,done\n" + "é,0,1,0\n" + "e,0,1,0\n" * 10_000)
    path.write_bytes(path.read_bytes() + "è,0,1,1\n".encode("cp1252"))
    assert "not all of it is text in utf_8" in refusal(path)


@pytest.mark.parametrize("size", [1, 40, 200])
def test_the_size_of_a_chunk_changes_nothing(size, saved, refusal, monkeypatch):
    monkeypatch.setattr("lightning_rl.datasets.formats.csv.CHUNK_CHARACTERS", size)
    rows = [f"{name},{step},0,1,x\n" for name in ("run 1", "max", "run 3") for step in range(4)]
    rows[5] = 'max,1,0,1,"two\nlines"\n# a comment\n\n'
    data = read_trajectories(saved("".join(["episode,obs,action,reward,remark\n", *rows, "Total,18,0,12,\n"])))
    assert data.observations[()].ravel().tolist() == [0, 1, 2, 3] * 3
    assert data.returns.tolist() == [4, 4, 4]
    for bad in ("1,x,1,1\n", "1,1\n"):
        assert "episode 30, line 33: " in refusal(saved("obs,action,reward,done\n\n" + "1,0,1,1\n" * 30 + bad))


def test_columns_about_the_action_are_not_part_of_it(saved):
    path = saved("obs_x,obs_v,next_obs_x,action,action_log_prob,reward,done\n1,2,3,4,-0.5,6,1\n")
    data = read_trajectories(path)
    assert (data.observations[()].tolist(), data.actions.tolist()) == ([[1, 2]], [[4]])
    assert data.notes == [
        "The observations have no numbers in their names, and are in this order: 'obs_x', 'obs_v'.",
        "These columns are not used: 'next_obs_x', 'action_log_prob'.",
    ]


def test_vectors_in_one_cell(saved):
    path = saved(',observation,action,reward,done\n0,[ 0.5 -1. ],"[1.5, 2]",1,False\n1,[2e-1 3.],"[3, 4]",1,True\n')
    data = read_trajectories(path)
    np.testing.assert_allclose(data.observations[()], [[0.5, -1], [0.2, 3]])
    assert data.actions.tolist() == [[1.5, 2], [3, 4]]


def test_interleaved_and_unsorted_rows_are_gathered(saved):
    data = read_trajectories(saved("episode,step,obs,action,reward\n7,1,2,0,1\n5,0,3,0,1\n7,0,1,0,1\n5,1,4,0,1\n"))
    assert data.observations[()].ravel().tolist() == [1, 2, 3, 4]
    assert data.locate(2) == "episode 5, step 0"
    assert "out of order" in data.notes[0]


def test_a_long_file_with_comments_and_a_repeated_header(saved):
    rows = [f"{row // 100},{row},0,1\n" for row in range(1500)]
    header = "episode,obs,action,reward\n"
    data = read_trajectories(saved("".join([header, *rows[:700], "# restarted\n\n", header, *rows[700:]])))
    assert data.returns.tolist() == [100] * 15
    assert data.observations[()].ravel().tolist() == list(range(1500))


IDS, FLAGS = "episode,obs,action,reward\n", "obs,action,reward,done\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (IDS + "a,1,0,1\nb,NaN,0,1\n", "episode b, line 3: 'obs' is 'NaN', not a finite number"),
        (IDS + "a,1,0,1\nb,1,,1\n", "episode b, line 3: 'action' is empty"),
        (IDS + "a,1,0,1\nb,1,0", "episode b, line 3: the row has 3 cells, but the header has 4"),
        (IDS + "a,1,0,1\nb,1,5,0,1\n", "episode b, line 3: the row has 5 cells"),
        (IDS + 'a,1.5,0.5,1\na,"1,5",0,1\n', "'1,5', not a finite number with the decimal mark '.'"),
        (FLAGS + "1,0,1,1\n" * 600 + "#DIV/0!,0,1,0\n", "episode 600, line 602: 'obs' is '#DIV/0!'"),
        (FLAGS + "1,0,1,1\n1,0,1,2\n", "episode 1, line 3: 'done' is '2', not true or false"),
        (FLAGS + "1,0,1,nan\n", "episode 0, line 2: 'done' is 'nan'"),
        (FLAGS + "1,0,1\n", "episode 0, line 2: the row has 3 cells"),
        ("Title\n\n" + IDS + '# note\n"a\nb",1,0,1\n\nc,1,x,1\nc,y,0,1\n', "episode c, line 8: 'action' is 'x'"),
        (FLAGS + '1,0,1,0\n1,0,1,"1\n1,0,1,1\n', "line 3, or one above it, opens a quote"),
        (FLAGS, "a header but no steps"),
        ("obs,action,reward\n1,0,1\n", "nothing says where episodes end"),
        ("obs,obs,action,reward,done\n1,2,0,1,1\n", "more than one column is called 'obs'"),
        ("obs,state,action,reward,done\n1,2,0,1,1\n", "'obs', 'state' could each be the observations"),
        ("episode,step,obs,action,reward\n4,0,1,0,1\n4,0,1,0,1\n", "episode 4: step 0 occurs twice"),
        ("episode,obs,action,reward,done\n4,1,0,1,1\n5,1,0,1,1\n4,1,0,1,1\n", "episode 4: rows follow its end flag"),
        ("step,obs,action,reward\n0,1,0,1\n3,1,0,1\n2,1,0,1\n", "episode 0: step 2 follows step 3"),
    ],
)
def test_bad_tables(text, expected, saved, refusal):
    assert expected in refusal(saved(text))


@pytest.mark.parametrize(("word", "encoding"), [("тепло", "cp1251"), ("制冷", "gbk"), ("κρύο", "cp1253")])
def test_categories_in_another_alphabet_are_not_garbled(word, encoding, saved, refusal):
    path = saved(f"obs,action,reward,done\n{word},0,1,1\n", encoding)
    assert "set encoding" in refusal(path)
    assert read_trajectories(path, ReadOptions(encoding=encoding)).categories == {"obs": (word,)}


def test_a_stray_byte_does_not_garble_utf_8(saved, refusal):
    path = saved("obs,action,reward,done,remark\nété,0,1,1,")
    path.write_bytes(path.read_bytes() + b"\xb0\n")
    assert "set encoding" in refusal(path)


def test_a_garbled_name_points_at_the_config(saved, refusal):
    path = saved("Рост,action,reward,done\n1,0,1,1\n")
    assert "save the config as UTF-8" in refusal(
        path, columns={"observations": "Рост".encode("cp1251").decode("cp1252")}
    )
