"""A run and its data: what a resume compares, what a model remembers of a log, and sizes that cannot fit."""

import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.datasets import Rules
from tests import toys
from tests.runs import LAST, data, fit, ppo, replaying
from tests.valves import log, table

NET = lrl.MLP([8])


def scaled_by(factor):
    return lambda reward: factor * reward


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"reward_scale": 100}),
        ({}, {"reward_shift": 1}),
        ({}, {"reward_fn": abs}),
        ({"reward_fn": abs}, {"reward_fn": np.sign}),
        ({"reward_fn": lambda reward: reward * 2}, {"reward_fn": lambda reward: reward + 2}),
        ({"reward_fn": scaled_by(2)}, {"reward_fn": scaled_by(3)}),
        ({}, {"action_repeat": 2}),
        ({}, {"frame_stack": 2}),
    ],
)
def test_a_resume_names_the_argument_of_the_data_that_cannot_change(before, after):
    fit(replaying(), data(**before), root="run", max_epochs=1)
    with pytest.raises(lrl.UsageError, match=rf"^data\.{next(iter(after))} cannot change.* Undo the change"):
        fit(replaying(), data(**after), LAST)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The data is not")
        assert fit(replaying(), data(**before), LAST).global_step == 28


def test_a_run_of_format_1_is_held_to_its_arguments_too(capsys, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/stopped_DDPG", "run")
    assert main(["fit", "--ckpt_path", str(LAST), "--data.reward_scale", "100"]) == 2
    assert "data.reward_scale cannot change" in capsys.readouterr().err


def test_a_resume_in_another_env_says_what_changed():
    fit(replaying(), root="run", max_epochs=1)
    with pytest.warns(UserWarning, match=r"env_kwargs was \{'length': 7\} and is now \{'length': 9\}"):
        fit(replaying(), data(env_kwargs={"length": 9}), LAST)


def test_fitting_again_on_other_data_says_that_the_replay_starts_afresh():
    fitter = fit(model := replaying())
    with pytest.warns(UserWarning, match="in reward_scale.*replay start afresh"):
        fitter.fit(model, data(total_frames=104, reward_scale=100))
    assert model.counters()["stored_frames"] == 32


def test_a_run_that_began_under_a_refused_wrapper_resumes_and_validates_but_a_new_one_is_refused():
    wrapped = partial(data, wrappers=["NormalizeObservation"])
    with pytest.raises(lrl.UsageError, match="observation_scaling='running'"):
        fit(ppo(), wrapped())
    fit(ppo(), root="run", max_epochs=1)
    with pytest.warns(UserWarning, match="NormalizeObservation gathers"):
        assert fit(ppo(), wrapped(), LAST).global_step == 36
        assert "eval/return" in toys.trainer().validate(ppo(), wrapped(), LAST, verbose=False)[0]


def clone(**arguments):
    return lrl.BC(NET, batch_size=2, lr=0.05, **arguments)


def test_a_resume_on_a_replaced_file_says_what_changed_and_keeps_the_runs_spaces():
    table().to_csv("log.csv", index=False)
    fit(first := clone(), log("log.csv"), root="run", max_steps=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The data is not")
        fit(clone(), log(Path("log.csv").resolve()), LAST, max_steps=6)
    table(12, seed=1).to_csv("log.csv", index=False)
    with pytest.warns(UserWarning, match="steps was 60 and is now 72; episodes was 10 and is now 12"):
        fit(resumed := clone(), log("log.csv"), LAST, max_steps=6)
    assert resumed.spaces == first.spaces != log("log.csv").spaces and resumed.updates == 6


def test_a_run_of_format_1_keeps_its_split_through_every_resume():
    def module():
        return log(table(20), top_fraction=0.5, validation_fraction=0.3)

    released = module()
    released.read_by_rules(Rules.FORMAT_1)
    fit(clone(), released, root="run", max_steps=3)
    checkpoint = torch.load(LAST)
    del checkpoint["lightning_rl"]["data"]
    torch.save(checkpoint, LAST)
    for steps in (6, 9):
        fit(clone(), resumed := module(), LAST, root="run", max_steps=steps)
        np.testing.assert_equal(resumed.split, released.split)
    assert module().split[1].tolist() != released.split[1].tolist()


def test_test_scores_all_of_a_held_out_file_and_only_the_held_out_part_of_the_training_file():
    class Counting(lrl.BC):
        def loss(self, batch):
            rows.append(len(batch))
            return super().loss(batch)

    rows, model, training = [], Counting(**clone().arguments), log(table())
    fit(model, training, root="run", max_steps=3)
    for module, path, expected in ((log(table(9, 1, 19, 22)), None, 54), (log(table()), None, 6), (training, LAST, 6)):
        rows.clear()
        toys.trainer().test(model, module, path, verbose=False)
        assert sum(rows) == expected


def test_a_policy_from_named_columns_reads_labelled_rows_in_any_order():
    frame = table()
    fit(clone(), log(frame), root="run", max_steps=9)
    policy, shuffled = lrl.load_policy(LAST), frame[["reward", "outside", "inside"]]
    expected = policy(frame[["inside", "outside"]].to_numpy())
    np.testing.assert_equal(policy(shuffled), expected)
    for row in (shuffled.iloc[3], shuffled.iloc[3].to_dict(), pd.Series(shuffled.iloc[3, :0:-1].to_numpy())):
        np.testing.assert_allclose(policy(row), expected[3], rtol=1e-6)
    with pytest.raises(lrl.UsageError, match=r"lacks inside\. It needs inside, outside"):
        policy({"outside": 1.0})
    lrl.export_policy(lrl.load_model(LAST), "policy.pt2")
    torch.export.load("policy.pt2", extra_files=(files := {"lightning_rl": ""}))
    assert json.loads(files["lightning_rl"])["columns"] == {"observation": ["inside", "outside"], "action": ["valve"]}


def test_columns_in_another_order_are_refused_with_the_right_one():
    fit(model := clone(), log(table()), max_steps=3)
    swapped = log(table(seed=1), columns={"observations": ["outside", "inside"], "actions": "valve"})
    with pytest.raises(lrl.UsageError, match=r"another order.*observations: \['inside', 'outside'\]"):
        toys.trainer().test(model, swapped)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.TD3, lrl.SAC])
def test_a_replay_algorithm_starts_with_a_clones_actions_and_keeps_them_in_its_checkpoints(algorithm):
    rng = np.random.default_rng(0)
    seen = rng.uniform(-0.7, 0.7, (60, 2))
    source = [{"observations": seen, "actions": [4, -0.05] + seen * [2.6, 0.06], "rewards": np.zeros(60)}]
    fit(cloned := lrl.BC(NET, lr=0.03, batch_size=16), lrl.TrajectoryDataModule(source * 2), root="run", max_steps=60)
    make = partial(replaying, algorithm, observation_scaling="running")
    model = make(initial_weights=str(LAST))
    toys.trainer().validate(model, data(), verbose=False)
    inside = (np.abs(seen) < 0.55).all(1)
    np.testing.assert_allclose(model.policy()(seen[inside]), cloned.policy()(seen[inside]), atol=1e-4)
    fit(whole := make(initial_weights=str(LAST)))
    fit(make(initial_weights=str(LAST)), root="later", max_epochs=1)
    fit(resumed := make(), ckpt_path="later/checkpoints/last.ckpt")
    assert toys.same_weights(resumed, whole) and lrl.load_model("later/checkpoints/last.ckpt").actors[0].cloned


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: ppo(rollout_steps=1e12), "rollout_steps"),
        (lambda: replaying(rollout_steps=1e12), "rollout_steps"),
        (lambda: replaying(batch_size=1e12), "batch_size"),
        (lambda: replaying(n_steps=1e12), "n_steps"),
        (lambda: ppo(actor=lrl.MLP([10**6, 10**6])), "hidden_sizes"),
        (lambda: ppo(critic=lrl.LSTM(10**6)), "hidden_size"),
        (lambda: lrl.BC(batch_size=1e12), "batch_size"),
        (lambda: lrl.DecisionTransformer(hidden_size=10**6), "hidden_size"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_with_the_memory_that_it_needs(make, argument):
    model = make()
    with pytest.raises(lrl.UsageError, match=rf"^{argument}=.* needs [\d,.]+ GB of memory"):
        fit(model, log(table()) if isinstance(model, lrl.OfflineAlgorithm) else data(), max_steps=1)


def test_too_many_layers_are_refused():
    with pytest.raises(lrl.UsageError, match="1,000,000 layers, and the limit is 1,000"):
        fit(ppo(actor=lrl.GRU(1, num_layers=10**6)))


def test_a_checkpoint_that_declares_larger_layers_is_refused_from_the_shapes_alone(monkeypatch, capsys):
    fit(ppo(), data("CartPole-v1", env_kwargs={}), root="run", max_steps=1)
    checkpoint, devices = torch.load(LAST), set()
    for model in (checkpoint["lightning_rl"]["model"], checkpoint["lightning_rl"]["config"]["model"]):
        model["init_args"]["actor"]["init_args"]["hidden_sizes"] = [3000, 3000]
    torch.save(checkpoint, LAST)
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda weights, *_: devices.add(weights.device.type))
    with pytest.raises(lrl.UsageError, match=r"is \(8, 4\), not \(3000, 4\)"):
        lrl.load_policy(LAST)
    assert main(["fit", "--ckpt_path", str(LAST)]) == 2 and "not (3000, 4)" in capsys.readouterr().err
    assert devices == {"meta"}


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, reward):
        return self.factor * reward

    def method(self, reward):
        return self.factor * reward


def aim(length=7, prices=None):
    return toys.Aim(length=length)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("reward_fn", Scaled),
        ("reward_fn", lambda x: Scaled(x).method),
        ("env", lambda x: partial(aim, prices=x)),
        ("wrappers", lambda x: [partial(gym.wrappers.ClipReward, max_reward=x)]),
        ("env_kwargs", lambda x: {"prices": np.r_[np.zeros(20_000), x]}),
        ("env_kwargs", lambda x: {"prices": pd.DataFrame({"day": ["a", "b"], "price": [0, x]})}),
    ],
)
def test_a_resume_notices_a_change_within_what_a_checkpoint_cannot_hold(name, make):
    fit(replaying(), data(**{"env": aim, name: make(1)}), root="run", max_epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The data is not")
        fit(replaying(), data(**{"env": aim, name: make(1)}), LAST, max_epochs=2)
        with pytest.raises(UserWarning, match=f"the checksum of {name} "):
            fit(replaying(), data(**{"env": aim, name: make(2)}), LAST)


def test_initial_weights_refuse_columns_in_another_order_with_the_right_one():
    fit(clone(), log(table()), root="run", max_steps=3)
    swapped = log(table(), columns={"observations": ["outside", "inside"], "actions": "valve"})
    with pytest.raises(lrl.UsageError, match=r"another order.*observations: \['inside', 'outside'\]"):
        fit(clone(initial_weights=str(LAST)), swapped, max_steps=3)
    assert fit(clone(initial_weights=str(LAST)), log(table()), max_steps=3).global_step == 3


def test_every_kind_of_labelled_row_and_action_is_read_by_name():
    frame = table().assign(fan=lambda rows: -rows.valve)
    columns = {"observations": ["inside", "outside"], "actions": ["valve", "fan"]}
    fit(model := clone(), log(frame, columns=columns), max_steps=9)
    policy, rows = model.policy(), frame[["outside", "inside", "fan", "valve"]][:2]
    expected, records = policy(rows[["inside", "outside"]].to_numpy()), rows.to_records()
    for given in ([row for _, row in rows.iterrows()], list(rows.itertuples()), rows.to_dict("records"), records):
        np.testing.assert_equal(policy(given), expected)
        np.testing.assert_allclose(policy(given[1]), expected[1], rtol=1e-6)
    np.testing.assert_equal(model.log_prob_of(rows, rows), model.log_prob_of(rows, rows[["valve", "fan"]].to_numpy()))
    with_gradient = torch.tensor(rows[["inside", "outside"]].to_numpy().copy(), requires_grad=True)
    np.testing.assert_equal(policy(with_gradient), expected)
    for given, cause in (
        (pd.concat([rows, rows[["inside"]]], axis=1), "more than one column called 'inside'"),
        ({"inside": None, "outside": 1}, "'inside' is empty or holds text"),
        (rows[:0], "batch of observations is empty"),
    ):
        with pytest.raises(lrl.UsageError, match=cause):
            policy(given)


def test_a_column_that_32_bits_would_flatten_is_named():
    frame = table().assign(inside=1.7e9 + np.arange(60))
    assert "32-bit numbers lose that: 'inside'." in " ".join(log(frame).trajectories.notes)
    assert "32-bit" not in " ".join(log(frame.assign(inside=frame.inside - 1.7e9, outside=1e9)).trajectories.notes)


def test_too_many_evaluation_episodes_are_refused():
    with pytest.raises(lrl.UsageError, match=r"^eval_episodes=.* GB of memory"):
        data(eval_episodes=1e12)
