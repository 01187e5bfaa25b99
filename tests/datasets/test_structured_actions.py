"""Logs of Dict and Tuple actions."""

import json
import logging
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.datasets import LoggedActions
from tests import runs, toys
from tests.structured import Drive, InParts, drive_log

SPACE = Drive().action_space
LOG = drive_log(3, length=2)
ACTIONS = [action for episode in LOG for action in episode["actions"]]
FLAT = np.array([[x["throttle"], x["gear"], *x["arm"][0], *x["arm"][1]] for x in ACTIONS], np.float32)
STEPS = {"observations": np.concatenate([x["observations"][:-1] for x in LOG]), "rewards": np.zeros(6)}
STEPS |= {"dones": np.arange(6) % 2}
BY_PART = concatenate(SPACE, ACTIONS, create_empty_array(SPACE, 6))


def table(names):
    columns = dict(zip(names.split(), FLAT.T, strict=True))
    return pd.DataFrame(STEPS | {"observations": list(STEPS["observations"])} | columns)


def transitions():
    steps = zip(STEPS["observations"], ACTIONS, STEPS["dones"], strict=True)
    return [{"obs": seen, "action": dict(sorted(x.items())), "reward": 0.0, "done": done} for seen, x, done in steps]


def json_lines():
    with Path("log.jsonl").open("w") as file:
        file.writelines(json.dumps(step, default=lambda x: x.tolist()) + "\n" for step in transitions())
    return "log.jsonl"


def mapped():
    Path("log.pkl").write_bytes(pickle.dumps(LOG))
    return lrl.TrajectoryDataModule("log.pkl", Drive, cache_dir="cache")


NAMED = "action.throttle action.gear action.arm.0.0 action.arm.0.1 action_arm_1_0 action_arm_1_1"
SOURCES = {
    "step by step": lambda: LOG,
    "part by part": lambda: STEPS | {"actions": BY_PART},
    "objects": lambda: STEPS | {"actions": np.array(ACTIONS)},
    "flat": lambda: STEPS | {"actions": FLAT},
    "numbered columns": lambda: table("action_0 action_1 action_2 action_3 action_4 action_5"),
    "named columns": lambda: table(NAMED).iloc[:, [0, 1, 2, 8, 7, 4, 6, 5, 3]],
    "transitions": transitions,
    "tuples": lambda: [tuple(step.values()) for step in transitions()],
    "JSON lines": json_lines,
    "mapped": mapped,
}


@pytest.mark.parametrize("form", SOURCES)
def test_each_form_of_a_log_gives_the_envs_own_actions(form):
    source = SOURCES[form]()
    data = source if isinstance(source, lrl.TrajectoryDataModule) else lrl.TrajectoryDataModule(source, Drive)
    found = LoggedActions(data.trajectories, data.spaces.groups[0].action).in_env_units(np.arange(6))
    np.testing.assert_array_equal(found, FLAT)


def test_parts_that_only_their_order_tells_apart_are_spelled_out(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        assert lrl.TrajectoryDataModule(table(NAMED), Drive).spaces and "side by side" not in caplog.text
        assert lrl.TrajectoryDataModule(STEPS | {"actions": FLAT}, Drive).spaces
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert "side by side: 'throttle', 'gear', 'arm.0', 'arm.1'" in caplog.text


def test_with_no_env_floats_are_continuous_and_integers_are_choices():
    action = lrl.TrajectoryDataModule(drive_log()).spaces.groups[0].action
    assert str(action) == (
        "Dict(arm: Tuple(Box([3, -0.075], [5, -0.025], (2,), float32), MultiDiscrete([2, 2])), "
        "gear: Discrete(3, start=-1), throttle: Box(2.5, 7.5, (), float32))"
    )
    arms = [x["arm"] for x in ACTIONS]
    for actions in (BY_PART["arm"], [(list(reals), int(lamps[0])) for reals, lamps in arms]):
        found = lrl.TrajectoryDataModule(STEPS | {"actions": actions}).spaces.groups[0].action
        assert found.kind == "tuple" and [part.continuous for part in found.parts] == [True, False]


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ({"gear": BY_PART["gear"]}, r"it has actions with gear of shape \(\), but Drive has Dict\(throttle"),
        (BY_PART | {"gear": BY_PART["gear"] + 5}, r"step 0: \[[46]\.0\] is not among the actions.gear"),
        (BY_PART | {"throttle": BY_PART["throttle"] + 50}, "100.0% of the action values of 'throttle' lie outside"),
        (BY_PART | {"gear": BY_PART["gear"][:5]}, "'actions.gear' has 5 rows"),
        ([*ACTIONS[:5], {"gear": 0}], "the actions differ in their parts"),
        (FLAT[:, :5], "its actions have 5 numbers, but Drive has Dict"),
    ],
)
def test_actions_that_do_not_fit_are_refused(actions, words):
    with pytest.raises(lrl.UsageError, match=words):
        lrl.TrajectoryDataModule(STEPS | {"actions": actions}, Drive).spaces  # noqa: B018


def test_a_tuple_whose_parts_differ_in_shape_is_read_from_json_lines():
    Path("log.jsonl").write_text('{"obs": [0, 0], "action": [{"second": [-0.1]}, [3]], "reward": 0, "done": 1}\n' * 2)
    data = lrl.TrajectoryDataModule("log.jsonl", lambda: InParts(toys.Aim()))
    assert LoggedActions(data.trajectories, data.spaces.groups[0].action)[np.array([1])].tolist() == [[-1, -0.5]]


def test_episodes_with_other_parts_are_refused(refusal):
    renamed = [{"brake" if key == "throttle" else key: value for key, value in x.items()} for x in LOG[1]["actions"]]
    assert "episode 1: it has actions with arm.0" in refusal([LOG[0], LOG[1] | {"actions": renamed}])


def mean_return(policy):
    env, total = Drive(), 0
    for seed in range(8):
        policy.reset()
        total += env.step(policy(env.reset(seed=seed)[0]))[1] / 8
    return total


def clone(data, **arguments):
    model = lrl.BC(lrl.MLP([32]), batch_size=32, lr=2e-2)
    runs.fit(model, data, max_steps=80, **arguments)
    return model


@pytest.mark.parametrize("env", [Drive, None])
def test_bc_and_the_decision_transformer_clone_every_part(env):
    assert mean_return(clone(lrl.TrajectoryDataModule(drive_log(), env, updates_per_epoch=80)).policy()) > -0.02
    model = lrl.DecisionTransformer(2, hidden_size=16, num_layers=1, dropout=0, batch_size=32, lr=2e-2)
    runs.fit(model, lrl.TrajectoryDataModule(drive_log(), env, updates_per_epoch=80), max_steps=80)
    assert min(mean_return(model.policy(deterministic)) for deterministic in (True, False)) > -0.1


class Sorted(Drive):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict(dict(SPACE))


def test_a_clone_keeps_its_actions_in_an_env_with_other_bounds_and_another_order(capsys):
    clone(lrl.TrajectoryDataModule(drive_log(), updates_per_epoch=80), root="run")
    assert main(["evaluate", str(runs.LAST), "--env", "tests.structured:Drive", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] > -0.02
    ppo = lrl.PPO(lrl.MLP([32])).build(lrl.RolloutDataModule(Sorted).spaces)
    ppo.load_weights(runs.LAST)
    assert mean_return(ppo.policy()) > -0.02
    with pytest.raises(lrl.UsageError, match="train them with this env as the eval_env"):
        lrl.PPO(lrl.MLP([32])).build(lrl.RolloutDataModule(Drive).spaces).load_weights(runs.LAST)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["log.pkl", "drive-v0"])
def test_what_collect_writes_is_cloned_again(output):
    clone(lrl.TrajectoryDataModule(drive_log(), Drive, updates_per_epoch=80), root="run")
    words = ["collect", str(runs.LAST), "--env", "tests.structured:Drive", "--episodes", "60", "--noise", "0.05"]
    assert main([*words, "--output", output]) == 0
    assert main(["inspect", output]) == 0
    assert mean_return(clone(lrl.TrajectoryDataModule(output, updates_per_epoch=80)).policy()) > -0.05


def test_predicted_episodes_are_a_log():
    data = lrl.RolloutDataModule(Drive, env_kwargs={"length": 2}, eval_episodes=3)
    episodes = toys.trainer().predict(lrl.PPO(), data)
    assert episodes[0]["actions"]["arm"][0].shape == (2, 2)
    assert lrl.TrajectoryDataModule(episodes, Drive).spaces == data.spaces


def test_a_table_whose_actions_mix_words_and_numbers_gives_a_dict():
    cold = np.arange(40) % 2
    log = pd.DataFrame({"obs": cold, "mode": np.where(cold, "heat", "vent"), "level": 20.5 + cold, "reward": 0.0})
    data = lrl.TrajectoryDataModule(log, columns={"actions": ["mode", "level"]}, episode_steps=4, updates_per_epoch=80)
    model = clone(data, root="run")
    assert lrl.load_policy(runs.LAST)({"obs": 1}) == {"mode": "heat", "level": pytest.approx(21.5, abs=0.05)}
    assert model.policy()([[0], [1]])["mode"].tolist() == ["vent", "heat"]
    likely, unlikely = (model.log_prob_of([1], {"mode": mode, "level": 21.5}) for mode in ("heat", "vent"))
    assert likely > unlikely + 3
    with pytest.raises(lrl.UsageError, match="the estimate cannot compare actions with both"):
        lrl.estimate(model, data)


@pytest.mark.slow
def test_demonstrations_and_estimates_follow_the_envs_order():
    steps = np.random.default_rng(0).uniform(size=(200, 2)).astype(np.float32)
    actions = {1: 2 + 4 * steps[:, :1], 0: {"second": -0.1 * steps[:, 1:]}}
    log = {"observations": 0 * steps, "actions": actions, "rewards": steps[:, 0], "terminals": np.ones(200)}
    batch = toys.first_batch(lrl.SAC(prefill_frames=4), lambda: InParts(toys.Aim()), demonstrations=log)[-64:]
    torch.testing.assert_close(batch["action"][:, 1:], 2 * batch["next", "reward"] - 1)
    found = lrl.estimate(lambda x: ({"second": np.full(len(x), -0.05)}, np.full(len(x), 5.0)), log)
    assert found["return"] == pytest.approx(0.75, abs=0.05)
