import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.estimation import fqe
from lightning_rl.estimation.estimator import Estimator
from tests import heating, runs, toys

LOG = heating.record(heating.thermostat(20), 60, noise=15)
TINY = lrl.MLP([8])


@pytest.fixture(autouse=True, scope="module")
def _short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fqe, "UPDATES", 120)
        yield


@pytest.fixture(scope="module")
def room():
    return Estimator(lrl.TrajectoryDataModule(LOG), {})


@pytest.mark.parametrize("goal", [19, 20, 21])
def test_the_estimate_is_near_the_true_return_whether_that_is_above_or_below_the_logs(goal, room):
    policy = heating.thermostat(goal)
    result = room(policy, "thermostat")
    assert result.value == pytest.approx(heating.true_return(policy), abs=2)
    assert result.low < result["return"] < result.high and not result.warnings
    assert result.log_return == pytest.approx(np.mean([own["rewards"].sum() for own in LOG]))
    assert (result.horizon, result.length) == (24, pytest.approx(24))


def test_a_policy_that_leaves_the_logs_actions_is_not_trusted(room):
    assert room(heating.thermostat(20), "near").uncovered < 0.05
    far = room(lambda seen: np.zeros(len(seen)), "off")
    assert far.uncovered > 0.5 and "never tried" in far.warnings[0] and not far["trusted"]


def chain():
    """In state 0, action 0 pays 1 and stays. Action 1 pays nothing, and ends the episode or, half of the time, leads to
    state 1. There action 0 pays 4 and stays, and action 1 is never tried. Episodes are cut after three steps."""

    def episode(states, actions, rewards, terminated=False):
        last = np.arange(len(actions)) == len(actions) - 1
        steps = {"observations": np.array(states), "actions": np.array(actions), "rewards": np.array(rewards, float)}
        return steps | {"terminated": last & terminated, "truncated": last & (not terminated)}

    kinds = [
        episode([0] * 4, [0] * 3, [1] * 3),
        episode([0, 1, 1, 1], [1, 0, 0], [0, 4, 4]),
        episode([0, 0], [1], [0], True),
    ]
    return kinds * 400


@pytest.mark.slow
def test_a_small_chain_by_hand():
    policies = {"stay": lambda s: 0 * s, "go": lambda s: 1 - s, "untried": lambda s: 0 * s + 1}
    with pytest.warns(UserWarning, match="Do not trust the estimate for"):
        ranking = lrl.estimate(policies, chain(), horizon=10)
    by_name = {result.name: result for result in ranking}
    assert [result.value for result in ranking] == sorted((result.value for result in ranking), reverse=True)
    assert by_name["stay"].value == pytest.approx(
        10, abs=1e-3
    )  # The time limit is no ending, and nothing is discounted.
    assert by_name["go"].low < 0.5 * 9 * 4 < by_name["go"].high < 21
    assert by_name["go"].length == pytest.approx(5.5, abs=0.4)
    assert by_name["go"].uncovered == 0 and by_name["untried"].uncovered > 0.2
    assert by_name["go"].log_return == pytest.approx(11 / 3) and "extrapolated" in by_name["go"].warnings[0]


def test_a_shorter_horizon_cuts_the_logs_return_too_and_few_episodes_are_warned_of():
    with pytest.warns(UserWarning, match="only 3 episodes"):
        result = lrl.estimate(lambda s: 0 * s, chain()[:3], horizon=2)
    assert result.log_return == pytest.approx((2 + 4 + 0) / 3)


def built(model, env=heating.Room, **arguments):
    return model.build(lrl.RolloutDataModule(env, **arguments).spaces)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: built(lrl.DecisionTransformer(hidden_size=8, num_layers=1)), "asked for a return"),
        (lambda: built(lrl.IQL(lrl.GRU(4))), "has memory"),
        (lambda: built(lrl.BC(TINY, context_length=2)), "has memory"),
        (lambda: built(runs.ppo(), frame_stack=2), "stack of frames"),
        (lambda: built(runs.ppo(), action_repeat=2), "repeats its actions"),
        (lambda: built(lrl.MAPPO(), partial(toys.Team, toys.Aim)), "several agents"),
        (lambda: built(runs.ppo(), "Pendulum-v1"), "of shape"),
        (lambda: [], "no policy"),
        (lambda: LOG, "no policy"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_the_reason(make, cause):
    with pytest.raises(lrl.UsageError, match=cause):
        lrl.estimate(make(), LOG)


def test_a_function_must_give_a_finite_action_for_each_observation(room):
    with pytest.raises(lrl.UsageError, match="batch of observations"):
        room(lambda seen: 3.0, "one")
    with pytest.raises(lrl.UsageError, match="not finite"):
        room(lambda seen: seen[:, 0] * np.nan, "nan")


def clone(goal, root, **arguments):
    """Its log has a narrower range of actions than `LOG`, and so has the policy."""
    data = lrl.TrajectoryDataModule(heating.record(heating.thermostat(goal), 20, noise=5), seed=0, updates_per_epoch=60)
    runs.fit(model := lrl.BC(lrl.MLP([16]), lr=3e-2, batch_size=64), data, root=root, max_steps=60, **arguments)
    return model


@pytest.mark.slow
def test_the_command_ranks_checkpoints(capfd):
    truth = {f"{goal}/checkpoints/last.ckpt": heating.true_return(clone(goal, str(goal)).policy()) for goal in (19, 21)}
    Path("log.pkl").write_bytes(pickle.dumps(LOG))
    capfd.readouterr()
    assert main(["estimate", *truth, "--data", "log.pkl", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert [row["name"] for row in report["ranking"]] == list(truth)[::-1]
    assert {row["name"]: row["return"] for row in report["ranking"]} == pytest.approx(truth, abs=3)
    assert report["return"] == report["ranking"][0]["return"]
    assert main(["estimate", *truth, "--data", "log.pkl", "--horizon", "0"]) == 2


@pytest.mark.slow
def test_the_callback_picks_the_best_checkpoint_and_leaves_training_alone():
    def fit(*callbacks):
        model, logger = lrl.TD3BC(TINY, TINY, lr=0.3, batch_size=16), runs.ListLogger()
        data = lrl.TrajectoryDataModule(LOG, seed=0, updates_per_epoch=4)
        runs.fit(model, data, root=f"run{len(callbacks)}", max_steps=12, callbacks=list(callbacks), logger=logger)
        return model, logger.curve("estimate/return")

    model, curve = fit(lrl.EstimateReturn())
    assert list(curve) == [4, 8, 12]
    assert lrl.load_model("run1/checkpoints/best.ckpt").updates == max(curve, key=curve.get) < 12
    assert toys.same_weights(model, fit()[0])


def test_the_callback_refuses_before_training():
    model, data = lrl.BC(lrl.GRU(4)), lrl.TrajectoryDataModule(LOG)
    with pytest.raises(lrl.UsageError, match="has memory"):
        runs.fit(model, data, max_steps=2, callbacks=[lrl.EstimateReturn()])
    with pytest.raises(lrl.UsageError, match="needs a log"):
        runs.fit(runs.ppo(), callbacks=[lrl.EstimateReturn()])
    assert model.updates == 0


def test_a_log_is_read_with_the_words_that_the_policy_learned():
    def table(gears):
        return pd.DataFrame(
            {"obs": 0.0, "action": gears, "reward": [float(x == "low") for x in gears], "terminated": True}
        )

    model, data = (
        lrl.BC(TINY, lr=0.1),
        lrl.TrajectoryDataModule(table(["high", "idle"] + ["low"] * 18), seed=0, validation_fraction=0),
    )
    runs.fit(model, data, max_steps=20)
    assert lrl.estimate(model, table(["idle", "low"] * 20)).value == pytest.approx(1, abs=1e-3)


def counting(episodes=100):
    steps = np.tile(np.arange(10.0), episodes)
    actions = np.random.default_rng(0).uniform(-1, 1, len(steps))
    frame = pd.DataFrame({"step": steps, "obs": steps, "action": actions, "reward": steps, "next_obs": steps + 1})
    return frame.assign(episode=frame.index // 10, terminated=steps == 9)


@pytest.mark.slow
@pytest.mark.parametrize("missing", [None, "drop"])
def test_a_later_piece_of_an_episode_is_no_start(missing):
    frame = counting()
    lost = (frame.episode < 9) & (frame.step == 7)
    frame = frame.assign(action=frame.action.mask(lost)) if missing else frame[~lost]
    result = lrl.estimate(lambda seen: np.zeros(len(seen)), lrl.TrajectoryDataModule(frame, missing=missing))
    assert result.value == pytest.approx(45, abs=0.3)
    assert result.log_return == pytest.approx(45 - 9 * 7 / 100)


def test_padding_that_passes_for_episodes_is_doubted():
    frame = counting(20).drop(columns=["episode", "step", "next_obs"])
    frame = frame.assign(terminated=frame.obs >= 3, reward=frame.obs <= 3)
    with pytest.warns(UserWarning, match="If those rows are padding"):
        lrl.estimate(lambda seen: np.zeros(len(seen)), frame)
