"""Which names are read, in which order, and what a user is told where the names are not enough."""

import bz2
import gzip
import lzma
import re
from pathlib import Path

import numpy as np
import pandas
import pytest

import lightning_rl as lrl
from lightning_rl.datasets import ReadOptions, Rules, read_trajectories
from tests import toys

REST = {"action": [0.5, 1.5], "reward": [1.0, 2.0], "done": [0, 1]}


def saved_as(kind, columns):
    frame = pandas.DataFrame(columns)
    if kind == "npz":
        np.savez("log.npz", **columns)
    elif kind == "jsonl":
        frame.to_json("log.jsonl", orient="records", lines=True)
    elif kind in ("csv", "parquet"):
        getattr(frame, f"to_{kind}")(f"log.{kind}", index=False)
    return {"frame": frame, "episodes": [columns], "transitions": frame.to_dict("records")}.get(kind, f"log.{kind}")


def observed(names, kind="frame", **options):
    source = saved_as(kind, {name: [place, place] for place, name in enumerate(names)} | REST)
    data = read_trajectories(source, ReadOptions(**options))
    assert data.observations[()][0].tolist() == [names.index(name) for name in data.observation_names]
    return list(data.observation_names)


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "frame", "npz", "episodes", "transitions"])
def test_numbered_names_are_in_numeric_order(kind):
    joints = ["obs_joint_1", "obs_joint_10", "obs_joint_2"]
    assert observed(joints, kind) == ["obs_joint_1", "obs_joint_2", "obs_joint_10"]
    assert observed(joints, kind, rules=Rules.FORMAT_2) == joints
    assert observed(joints, kind, columns={"observations": joints}) == joints
    assert observed(["f.2", "f.1", "f.0"], kind, columns={"observations": "f.*"}) == ["f.0", "f.1", "f.2"]


@pytest.mark.parametrize(
    "right",
    [
        "obs_pos_2 obs_pos_10 obs_vel_2 obs_vel_10",
        "obs_j2_pos obs_j2_vel obs_j10_pos obs_j10_vel",
        "obs_ray_-30 obs_ray_-15 obs_ray_0 obs_ray_15",
        "obs_at_0.25 obs_at_0.5 obs_at_0.75 obs_at_1",
        "obs.map.0.2 obs.map.0.10 obs.map.1.2 obs.map.1.10",
        "obs-x-1 obs-x-2 obs-x-3 obs-x-10",
    ],
)
def test_each_series_is_sorted_among_its_own_places(right):
    assert observed(right.split()) == right.split()
    assert observed(sorted(right.split())) == right.split()


def test_numbered_actions_and_next_observations_are_sorted_too():
    columns = {"obs_q10": [1, 3], "obs_q2": [2, 4], "next_obs_q10": [3, 5], "next_obs_q2": [4, 6]}
    columns |= {"action_m10": [0.1, 0.1], "action_m2": [0.5, 0.5], "reward": [1, 1], "truncated": [0, 1]}
    data = read_trajectories(pandas.DataFrame(columns))
    assert data.action_names == ("action_m2", "action_m10")
    assert data.next_observations(np.arange(2))[()].tolist() == [[4, 3], [6, 5]]


def test_whole_words_decide_what_is_observed():
    kept = ["obs_x", "obs_probe_temp", "obs_elasticity", "obs_pad_wear", "obs_n_ext", "obs_meander", "obs_preview"]
    dropped = ["obs_last_x", "obs_logProb", "obs_x_is_pad", "obs_xnext", "obs_std2", "obs_names", "obs_logstd"]
    assert observed(kept + dropped) == kept
    assert observed(kept + dropped, rules=Rules.FORMAT_2) == ["obs_x", "obs_pad_wear", "obs_n_ext", "obs_x_is_pad"]


def test_lerobots_padding_and_cameras_are_not_observed():
    names = ["observation.state", "observation.state_is_pad", "observation.imager_temp", "observation.images.top"]
    frame = pandas.DataFrame(dict.fromkeys(names, 1.0) | REST | {"episode_index": 0, "frame_index": [0, 1]})
    assert read_trajectories(frame).observation_names == ("observation.state", "observation.imager_temp")


def test_one_message_asks_for_every_role(refusal):
    frame = pandas.DataFrame({"run": [1, 1], "level": 1.0, "valve": 0.5, "gain": 1.0})
    message = refusal(frame)
    assert "{observations: NAME, actions: NAME, rewards: NAME}" in message
    assert "{episode: NAME}" in message
    columns = {"observations": "level", "actions": "valve", "rewards": "gain", "episode": "run"}
    assert read_trajectories(frame, ReadOptions(columns)).returns == [2]


def advised(message):
    """Return what the call that a message shows gives."""
    return eval(re.search(r"pandas\.read_\w+\(.*\)", message)[0])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("obs,action,reward,done\n°C,%,EUR,\n1.5,0.5,1,0\n2.5,1.5,2,1\n", "utf-8"),
        ("Hall 7\n\nobs;action;reward;done\n[°C];N;1;-\n1,5;0,5;1;0\n2,5;1,5;2;1\n", "cp1252"),
        ("episode\tobs\taction\treward\n\tm/s\tkW\t\n\tspeed\tpower\tgain\na\t1.5\t0.5\t1\na\t2.5\t1.5\t2\n", "utf-16"),
    ],
)
def test_a_row_of_units_is_named_with_a_call_that_works(text, encoding, refusal):
    Path("log.csv").write_text(text, encoding)
    message = refusal("log.csv")
    assert "a row of units" in message
    data = read_trajectories(advised(message))
    assert (data.observations[()].tolist(), data.returns.tolist()) == ([[1.5], [2.5]], [3])


def test_a_row_of_units_in_a_data_frame(refusal):
    frame = pandas.DataFrame({"obs": ["°C", "1"], "action": ["%", "2"], "reward": [None, 3], "done": [None, 1]})
    assert "table.iloc[1:]" in refusal(frame)
    assert read_trajectories(frame.iloc[1:]).returns == [3]


@pytest.mark.parametrize("row", ["1.5,2,0.5,1,{}", "1,5;2;0,5;1;{}", "1.5  2  0.5  1  {}", "eco,east,on,1,{}"])
def test_a_file_with_no_header_has_a_way_in(row, refusal):
    Path("log.csv").write_text("".join(row.format(done) + "\n" for done in (0, 0, 1)))
    message = refusal("log.csv")
    assert "no header row" in message
    columns = {"observations": [0, 1], "actions": 2, "rewards": 3, "dones": 4}
    assert read_trajectories(advised(message), ReadOptions(columns)).returns == [3]


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_a_compressed_table_is_refused_with_a_call_that_works(module, suffix, log, refusal):
    table = log.table()
    Path("logs").mkdir()
    for name, text in {
        "a.csv": table.to_csv(index=False, sep=";"),
        "b.json": table.to_json(orient="records", double_precision=15),
        "c.json": table.to_json(orient="records", lines=True, double_precision=15),
    }.items():
        Path(f"logs/{name}.{suffix}").write_bytes(module.compress(text.encode()))
        log.check_transitions(advised(refusal(f"logs/{name}.{suffix}")))
    table.to_csv("logs/d.csv", index=False)
    assert f"a.csv.{suffix}: it is compressed" in refusal("logs")
    Path("logs/d.csv").rename("logs/a.csv")
    log.check("logs")


def test_a_bad_next_observation_is_refused_and_does_not_drop_the_others(refusal):
    frame = pandas.DataFrame({"obs": [1, 2], "next_obs": ["2", "ERR"], **REST})
    assert "'next_obs' is 'ERR'" in refusal(frame)
    assert "{next_observations: []}" in refusal(frame)
    for options in ({"columns": {"next_observations": []}}, {"rules": Rules.FORMAT_2}, {"missing_values": ["ERR"]}):
        assert read_trajectories(frame, ReadOptions(**options)).returns == [3]


def test_a_run_of_an_earlier_release_resumes_with_its_columns_and_its_policy_keeps_them():
    rng = np.random.default_rng(0)
    names = ["obs_joint_1", "obs_joint_10", "obs_probe", "obs_joint_2"]
    frame = pandas.DataFrame(rng.normal(size=(40, 6)), columns=[*names, "action", "reward"]).assign(episode=0)
    stored = ("obs_joint_1", "obs_joint_10", "obs_joint_2")
    data = lrl.TrajectoryDataModule(frame)
    data.read_by_rules(Rules.FORMAT_2)
    (trainer := toys.trainer(max_steps=2)).fit(lrl.BC(actor=lrl.MLP([4])), data)
    trainer.save_checkpoint("old.ckpt")
    data, model = lrl.TrajectoryDataModule(frame), lrl.BC(actor=lrl.MLP([4]))
    assert len(data.trajectories.observation_names) == 4
    toys.trainer(max_steps=4).fit(model, data, ckpt_path="old.ckpt")
    assert data.trajectories.observation_names == stored
    policy = lrl.load_policy("old.ckpt")
    np.testing.assert_array_equal(policy(frame), policy(frame[list(stored)].to_numpy()))


def test_a_row_of_units_with_dashes_is_no_total(refusal):
    Path("log.csv").write_text("episode,obs,action,reward\n-,m,N,EUR\n" + "1,0.5,0.5,1\n" * 4)
    assert "a row of units" in refusal("log.csv")


def test_a_zipped_table_is_named_with_a_call_that_works(refusal):
    pandas.DataFrame({"obs": [1, 2], "action": 0, "reward": 1, "episode": 0}).to_csv("log.csv.zip", index=False)
    assert read_trajectories(advised(refusal("log.csv.zip"))).returns == [2]
