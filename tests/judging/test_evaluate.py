import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import lightning_rl as lrl
from lightning_rl.seeding import derive_seed
from tests import runs, toys
from tests.envs.games import Duel, blue_is_wrong
from tests.judging import plants
from tests.judging.plants import Doubled, Echo, Taxed, Told, by_hand, checkpoint, half, idle, model

SEEDS = [derive_seed(derive_seed(0, "after training"), env, 0) for env in range(4)]
SHORT = {"max_episode_steps": 5}
RESCALED = {"RescaleAction": {"min_action": 0, "max_action": 100}}


def close(values):
    return pytest.approx(values, abs=1e-4)


def test_policies_play_the_same_episodes_so_that_luck_cancels():
    best, other = lrl.evaluate([idle, half], partial(Echo, steps=3), episodes=30, info_keys=["effort:sum", "luck"])
    assert (best.name, other.name, best.episodes, best.env, best.length) == ("half", "idle", 30, "Echo", 3)
    assert best.value == close(np.mean(best.returns)) and len(set(best.returns)) == 30
    assert (best.low, best.high) == close(stats.t.interval(0.95, 29, best.value, stats.sem(best.returns)))
    assert best.low < other.high  # Their own intervals overlap, and the difference is exact all the same.
    assert (other.difference_low, other.difference, other.difference_high) == close((-1.5,) * 3)
    assert (best.difference, best.worse, other.worse) == (0, False, True)
    assert (best["effort_sum"], other.metrics["effort_sum"].difference, other.metrics["luck"].difference) == (
        1.5,
        -1.5,
        0,
    )
    alone = lrl.evaluate(idle, partial(Echo, steps=3), episodes=30)
    assert alone.returns == other.returns != lrl.evaluate(idle, partial(Echo, steps=3), 30, seed=1).returns


def test_the_results_as_json_a_dataframe_and_a_table():
    results = lrl.evaluate({"off": idle, "full\x1b[2J\n": lambda _: 0.7}, Echo, 10)
    report = json.loads(json.dumps(results.to_dict(), allow_nan=False))
    assert report["return"] == report["ranking"][0]["return"] == results[0]["return"] == results[0].value
    frame = results.to_frame().set_index("name")
    assert list(frame.columns[:6]) == ["return", "low", "high", "difference", "difference_low", "difference_high"]
    assert frame.loc["off", "difference_high"] == results[1].difference_high < 0
    # The env speaks of success only when there is one.
    assert frame.loc["off", ["is_success", "is_success_high", "is_success_difference"]].tolist() == close(
        [0, 0.3085, -1]
    )
    assert "full\\x1b[2J\\n" in str(results) and len(str(results).splitlines()) == 8


def test_one_episode_has_no_interval_and_equal_policies_are_not_told_apart():
    one = lrl.evaluate([half, idle], Echo, episodes=1)
    assert (one[1].low, one[1].difference_high, one[1].worse) == (None, None, False)
    assert json.dumps(one.to_dict(), allow_nan=False) and one.to_frame()["low"].isna().all() and one.plot()
    first, second = results = lrl.evaluate([half, half], Echo, 5)
    assert (first.name, second.name, second.difference_low, second.difference_high) == ("half", "half (1)", 0, 0)
    assert not second.worse and str(results).endswith("do not show that half is better than half (1).")


@pytest.mark.parametrize(
    "how",
    [
        {"network": lrl.GRU(4)},
        {"frame_stack": 3},
        {"action_repeat": 2},
        {"wrappers": [RESCALED, "TimeAwareObservation"], "max_episode_steps": 9},
        {"wrappers": [{"FrameStackObservation": {"stack_size": 2}}]},
    ],
)
def test_a_model_meets_the_env_as_it_was_trained_to_and_a_rule_as_it_is(how):
    def env():
        return gym.wrappers.TimeLimit(Echo(), 9)

    trained = model(env, **how)
    policy = trained.policy()
    expected = by_hand(policy, policy.wrap(env()), SEEDS)
    policies = {"model": trained, "policy": policy, "rule": plants.Ramp()}
    results = {each.name: each for each in lrl.evaluate(policies, env, 4)}
    assert results["model"].returns == results["policy"].returns == close(expected)
    assert results["rule"].returns == lrl.evaluate(plants.Ramp(), env, 4).returns
    assert lrl.evaluate(policy, lambda: policy.wrap(env()), 4).returns == close(expected)


def test_lengths_in_other_units_are_not_subtracted():
    results = lrl.evaluate({"held": model(action_repeat=2), "rule": idle}, partial(Echo, steps=4), 2)
    assert {each.name: each.length for each in results} == {"held": 2, "rule": 4}
    assert results[1].metrics["length"].difference is None and "held holds each action for 2 steps" in str(results)


def test_a_wrapper_of_the_users_own_is_given_again():
    trained = model(wrappers=[Doubled])
    expected = close(by_hand(trained.policy(), Doubled(Echo()), SEEDS))
    with pytest.raises(lrl.UsageError, match=r"PPO was trained under .*Doubled.*Give them as wrappers"):
        lrl.evaluate(trained, Echo, 4)
    assert lrl.evaluate(trained, Echo, 4, wrappers=[Doubled]).returns == expected
    assert lrl.evaluate(trained, lambda: Doubled(Echo()), 4).returns == expected
    assert lrl.evaluate(trained, lrl.RolloutDataModule(Echo, wrappers=[Doubled]), 4).returns == expected
    both = lrl.evaluate({"learned": trained, "rule": plants.Ramp()}, Echo, 4, wrappers={"learned": [Doubled]})
    assert next(each for each in both if each.name == "learned").returns == expected
    assert lrl.evaluate(idle, Echo, 4, env_kwargs={"steps": 2}, wrappers=[Taxed]).value == close(
        lrl.evaluate(idle, Echo, 4, env_kwargs={"steps": 2}).value - 2
    )


def test_a_policy_goes_without_the_parts_that_it_never_saw_and_a_rule_gets_them_all():
    def rule(observation):
        return observation["hint"] if observation.get("mission", "push") == "push" else 0

    plain = partial(Told, text=False)
    trained = model(plain, drop_observations=["hint"])
    expected = {"PPO": close(by_hand(trained.policy(), Told(), SEEDS))}
    expected["rule"] = lrl.evaluate(half, partial(Echo, steps=2), 4).returns
    for env, more in ((plain, {}), (Told, {"drop_observations": ["mission"]})):
        assert {each.name: each.returns for each in lrl.evaluate([trained, rule], env, 4, **more)} == expected
    assert (
        lrl.evaluate(lambda seen: len(seen["mission"]) / 8, Told, 4, drop_observations=["mission"]).returns
        == expected["rule"]
    )


def test_a_policy_samples_if_asked_and_a_subclass_acts_in_its_own_way():
    trained = model()
    sampled = lrl.evaluate(trained.policy(deterministic=False), Echo, 4).returns
    assert sampled == lrl.evaluate(trained, Echo, 4, stochastic=True).returns != lrl.evaluate(trained, Echo, 4).returns

    class Shielded(lrl.Policy):
        def __call__(self, observation):
            return 0 * super().__call__(observation)

    assert (
        lrl.evaluate(Shielded(trained.actors, trained.spaces), Echo, 4).returns == lrl.evaluate(idle, Echo, 4).returns
    )


def test_only_a_decision_transformer_is_asked_for_a_return():
    path = Path(__file__).parents[1] / "fixtures" / "format_3" / "DecisionTransformer.ckpt"
    env = partial(toys.Aim, length=3)
    low, high = (lrl.evaluate({"asked": path, "random": "random"}, env, 2, target_return=x) for x in (-50, 0))
    changed = {one.name for one in low for other in high if one.name == other.name and one.returns != other.returns}
    assert changed == {"asked"}


def test_a_team_plays_in_its_datamodules_env_beside_a_rule():
    data = lrl.RolloutDataModule(Duel, teams={"red": "red_*", "blue": "blue_*"}, fixed_agents={"blue": blue_is_wrong})
    team = lrl.MAPPO(lrl.MLP([4]), lrl.MLP([4])).build(data.spaces)
    best, other = lrl.evaluate([team, blue_is_wrong], data, 20)
    assert (best.name, best.value, best["win_rate"], best["return/blue"]) == ("blue_is_wrong", 1, 1, -1)
    assert other.metrics["team_return"].difference == 2 * other.difference


@pytest.mark.slow
def test_checkpoints_name_their_env_and_must_agree_on_it():
    light = checkpoint("light", env_kwargs={"g": 2.0}, wrappers=[RESCALED], frame_stack=2, **SHORT)
    heavy = checkpoint("heavy one", env_kwargs={"g": 20.0}, **SHORT)
    with pytest.warns(UserWarning, match="trained under wrappers"):
        policy = lrl.load_policy(light)
    own = lrl.evaluate(Path(light), episodes=4)
    assert own.returns == close(by_hand(policy, policy.wrap(gym.make("Pendulum-v1", g=2.0, **SHORT)), SEEDS))
    given = lrl.evaluate(light, "Pendulum-v1", 4, **SHORT)
    assert given.returns == close(by_hand(policy, policy.wrap(gym.make("Pendulum-v1", **SHORT)), SEEDS)) != own.returns

    with pytest.raises(lrl.UsageError, match=r"light and heavy one differ in env_kwargs\.g.* env_kwargs or grid"):
        lrl.evaluate([light, heavy])
    for settled in ({"env_kwargs": {"g": 2.0}}, {"grid": {"g": [2.0]}}):
        results = {each.name: each.returns for each in lrl.evaluate([heavy, light, half], episodes=4, **settled)}
        assert results["light"] == own.returns
        assert results["half"] == lrl.evaluate(half, "Pendulum-v1", 4, env_kwargs={"g": 2.0}, **SHORT).returns

    runs.fit(runs.ppo(), runs.data(total_frames=8), root="run")
    with pytest.raises(lrl.UsageError, match=r"script gave .*Aim.* Give evaluate the env"):
        lrl.evaluate("run")
    assert lrl.evaluate("run", runs.data(), 2).length == 7


def test_a_grid_plays_every_combination_and_ranks_each():
    results = lrl.evaluate([half, idle], Echo, 5, grid={"gain": np.array([2, -2, 0.5]), "steps": range(1, 3)})
    assert [(*each.env_kwargs.values(), each.name) for each in results[::2]] == [
        (gain, steps, "half" if gain > 0 else "idle") for gain in (2, -2, 0.5) for steps in (1, 2)
    ]
    assert [each.difference for each in results[1::2]] == close([-1, -2, -1, -2, -0.25, -0.5])
    assert results.to_frame().groupby("gain")["difference"].min().tolist() == close([-2, -0.5, -2])
    assert "Echo with gain=-2.0, steps=1, 5 episodes" in str(results)
    first, second = results.plot("grid.png").axes
    assert (first.get_title(), second.get_title(), first.get_xlabel()) == ("Echo, steps=1", "Echo, steps=2", "gain")
    means = {x.env_kwargs["gain"]: x.value for x in results if (x.name, x.env_kwargs["steps"]) == ("half", 2)}
    assert second.lines[0].get_xydata().tolist() == [list(point) for point in sorted(means.items())]
    assert Path("grid.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text_and_secrets_stay_out():
    name = r"_$\frac$"
    results = lrl.evaluate(
        {name: half}, lambda **_: Echo(), 2, grid={"length": [r"$\x$", None], "api_token": ["hunter2"]}
    )
    figure = results.plot("names.svg")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [name]
    assert [text.get_text() for text in figure.axes[0].get_xticklabels()] == [r"$\x$", "null"]
    assert list(results.to_frame().columns[:3]) == ["name", "env_kwargs.length", "api_token"]
    assert "hunter2" not in str(results) + json.dumps(results.to_dict()) + Path("names.svg").read_text()
    with pytest.raises(lrl.UsageError, match="Did you mean 'length'"):
        results.plot(metric="lenght")


def never(observation):
    raise AssertionError("Nothing should have been played.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": []}, "no policy to evaluate"),
        ({"policy": Echo()}, "Echo is no policy"),
        ({"policy": "absent.ckpt"}, "no checkpoint file at absent.ckpt"),
        ({"policy": "nowhere:rule"}, "Cannot import the policy"),
        ({"policy": lambda observation, reward: 0}, "cannot be called with one observation.*'reward'"),
        ({"policy": lrl.PPO()}, "no networks yet"),
        ({"env": None}, "no env to play in. Give evaluate one"),
        ({"episodes": 0}, "episodes must be a whole number"),
        ({"episodes": 10**15}, "episodes=.* needs"),
        ({"target_return": 3}, "target_return is for a Decision Transformer"),
        ({"wrappers": {"nevr": []}}, "Did you mean 'never'"),
        ({"wrappers": Taxed}, "wrappers must be a list"),
        ({"grid": {"gain": 3}}, "needs a list of values for gain"),
        ({"grid": {"gain": [1, 1]}}, "a value of gain twice"),
        ({"grid": {"gain": range(10**12)}}, "more than 1,000 combinations"),
        ({"grid": {"gian": [1, 2]}}, "unexpected keyword argument 'gian'"),
        ({"grid": {"gain": [1, 2]}, "env": Echo()}, "a ready env, which takes no gain"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(lrl.UsageError, match=message):
        lrl.evaluate(**{"policy": never, "env": Echo} | arguments)


def test_a_policy_that_does_not_fit_is_refused_before_any_plays():
    with pytest.raises(lrl.UsageError, match="The spaces differ: other has"):
        lrl.evaluate({"first": never, "other": model(toys.Match)}, Echo)
