"""Links, partitions, and small tables that are parsed together."""

from pathlib import Path

import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, Rules, names_dataset, read_trajectories


def write(path, rows=3, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"obs": range(rows), "action": 0.5, "reward": 1} | columns).to_csv(path, index=False)


def lengths(source, **options):
    return read_trajectories(source, ReadOptions(**options)).lengths.tolist()


@pytest.mark.parametrize("source", ["logs", "logs/*", "logs/*/*.csv", "logs/**/*.csv"])
def test_a_link_to_a_folder_is_read_once_and_one_that_leads_nowhere_is_refused(source, refusal):
    write("logs/jan/a.csv", 3)
    write("elsewhere/b.csv", 4)
    Path("logs/feb").symlink_to("../elsewhere")
    Path("logs/latest").symlink_to("jan")
    Path("logs/jan/newest.csv").symlink_to("a.csv")
    assert lengths(source) == [4, 3]
    Path("elsewhere").rename("moved")
    assert "logs/feb is a link to ../elsewhere, which is not there" in refusal(source)


def test_a_circle_of_links_a_link_to_a_file_and_a_stored_run(refusal):
    write("logs/a.csv", 3)
    write("elsewhere/b.csv", 4)
    write("logs/.store/c", 5)
    Path("logs/b").symlink_to("../elsewhere")
    Path("logs/c.csv").symlink_to(".store/c")
    Path("elsewhere/back").symlink_to("../logs")
    assert lengths("logs") == [3, 4, 5]
    Path("logs/d.csv").symlink_to("gone.csv")
    assert "logs/d.csv is a link" in refusal("logs")
    assert lengths("logs", rules=Rules.FORMAT_2) == [3, 5]


@pytest.mark.parametrize("above", ["t=5", "done=1"])
def test_only_folders_beneath_the_source_are_partitions(above):
    files = [f"{above}/logs/site={site}/day.csv" for site in ("a", "b")]
    for file in files:
        write(file)
    for source in (f"{above}/logs", Path(above).absolute(), f"{above}/*/site=*/*.csv", files):
        assert lengths(source) == [3, 3]
        assert read_trajectories(source, ReadOptions({"group": "site"})).groups == ["a", "b"]
    assert lengths(f"{above}/logs", rules=Rules.FORMAT_2) == [1] * 6


def test_each_of_many_small_files_keeps_its_own_marks_totals_and_lines(refusal):
    for number in range(8):
        write(f"logs/{number}.csv", 4, episode=f"run {number}", reward=[1, 0.5][number % 2])
    with Path("logs/3.csv").open("a") as file:
        file.write("6,2,2,Total\n")
    Path("logs/5.csv").write_text('obs,action,reward,episode\n1,"0,5","1,25",run 5\n')
    data = read_trajectories("logs")
    assert data.returns.tolist() == [4, 2, 4, 2, 4, 1.25, 4, 2]
    assert "left out: line 6 of logs/3.csv." in data.notes[-1]
    write("logs/7.csv", 4, episode="run 7", reward=[1, 1, None, 1])
    assert "logs/7.csv: episode run 7, line 4: 'reward' is empty" in refusal("logs")


def test_flags_that_only_a_later_file_has_are_not_left_out_unasked(refusal):
    write("logs/1.csv")
    write("logs/2.csv", terminated=[0, 1, 0])
    assert "logs/2.csv: it has 'terminated', which the first rows" in refusal("logs")
    assert "{terminals: []}" in refusal("logs")
    assert lengths("logs", columns={"terminals": []}) == lengths("logs", rules=Rules.FORMAT_2) == [3, 3]


def test_a_name_that_starts_with_a_tilde_and_names_no_home():
    Path("~plant.csv").write_text("obs,action,reward,done\n1,0,1,1\n")
    assert names_dataset("~plant.csv")
    assert read_trajectories("~plant.csv").steps == read_trajectories("~pla*.csv").steps == 1


def test_a_pattern_over_a_loop_of_links():
    Path("logs/jan").mkdir(parents=True)
    Path("logs/jan/a.csv").write_text("obs,action,reward,done\n1,0,1,1\n")
    Path("logs/jan/loop").symlink_to("..")
    assert read_trajectories("logs/**/*.csv").steps == 1
