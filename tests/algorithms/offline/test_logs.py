"""Training on logs with words and sites."""

import json
import warnings
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pandas as pd
import pytest

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.errors import UsageError
from lightning_rl.results.export import export_policy

COLUMNS = {"episode": "day", "group": "site", "observations": ["cold", "tariff"], "actions": "heater"}
QUIET = {"enable_progress_bar": False, "logger": False, "accelerator": "cpu"}


@pytest.fixture
def plant():
    """The heater is off when it is warm. When it is cold, the tariff decides. Site "west" earns the least."""
    generator = np.random.default_rng(0)
    log = pd.DataFrame({"site": np.repeat(["east", "north", "south", "west"], 100), "day": np.arange(400) // 10 % 10})
    log["cold"], log["tariff"] = generator.choice([-1.0, 1.0], 400), generator.choice(["peak", "cheap"], 400)
    log["heater"] = np.where(log["cold"] < 0, "off", np.where(log["tariff"] == "peak", "eco", "boost"))
    return log.assign(reward=generator.uniform(size=400) - 5 * (log["site"] == "west"))


def model():
    return lrl.BC(actor=lrl.MLP([16]), lr=0.03, batch_size=64)


def test_a_policy_takes_and_gives_the_words_of_the_log(plant, fit):
    trained = model()
    fit(trained, plant, 60, {"columns": COLUMNS}).save_checkpoint("bc.ckpt")
    policy = lrl.load_policy("bc.ckpt")
    assert policy({"tariff": "peak", "cold": 1}) == "eco"
    assert policy([1.0, "cheap"]) == policy(np.array([1.0, 1, 0])) == policy([1.0, 1, 0]) == "boost"
    assert policy(plant.iloc[0]) == plant["heater"][0]
    for batch in (plant, plant[["cold", "tariff"]].to_numpy(), plant.to_dict("records")):
        assert policy(batch).tolist() == plant["heater"].tolist()
    assert trained.log_prob_of(plant, plant["heater"]).min() > -0.2 > trained.log_prob_of([1.0, "peak"], "off")
    with pytest.raises(UsageError, match="'tariff' is 'night', not one of 'cheap', 'peak'"):
        policy({"tariff": "night", "cold": 1})
    assert export_policy(trained, "bc.pt2")["categories"] == {
        "tariff": ["cheap", "peak"],
        "heater": ["boost", "eco", "off"],
    }

    fewer_words = lrl.TrajectoryDataModule(plant[plant["tariff"] == "peak"], columns=COLUMNS)
    assert L.Trainer(**QUIET).test(trained, fewer_words, verbose=False)[0]["loss/validation"] < 0.1


def test_an_action_of_a_word_and_a_number(plant, fit):
    trained, plant["fan"] = model(), np.where(plant["cold"] > 0, 3, 2)
    fit(trained, plant, 60, {"columns": COLUMNS | {"actions": ["heater", "fan"]}})
    assert trained.policy()([1.0, "peak"]).tolist() == ["eco", 3]


def test_words_need_their_order_to_fit_an_env(valve):
    log = pd.DataFrame({"obs_0": 1.0, "obs_1": 2.0, "action": ["shut", "open"], "reward": 1, "episode": 0})
    env = {"eval_env": valve, "eval_env_kwargs": {"discrete": True}}
    with pytest.raises(UsageError, match="List the words in the order"):
        _ = lrl.TrajectoryDataModule(log, **env).spaces
    data = lrl.TrajectoryDataModule(log, categories={"action": ["unused", "shut", "open"]}, **env)
    assert (str(data.spaces.groups[0].action), data.trajectories.actions.tolist()) == (
        "Discrete(2, start=1)",
        [[1], [2]],
    )


def test_a_policy_of_alphabetical_words_is_refused_in_an_env(valve, fit):
    log = pd.DataFrame({"obs_0": 1.0, "obs_1": 2.0, "action": ["shut", "open"], "reward": 1, "episode": 0})
    choosing = gym.wrappers.TransformAction(valve(discrete=True), lambda x: x + 1, gym.spaces.Discrete(2))
    spaces = lrl.RolloutDataModule(lambda: choosing).spaces
    fit(guessed := model(), log, 1).save_checkpoint("guessed.ckpt")
    with pytest.raises(UsageError, match=r"alphabetically.*categories: {'action': \['open', 'shut'\]}"):
        guessed.spaces.check_fits(spaces, "the model", "the env")
    with pytest.raises(UsageError, match="alphabetically"):
        model().build(spaces).load_weights("guessed.ckpt")
    listed = lrl.TrajectoryDataModule(log, categories={"action": ["open", "shut"]}).spaces
    with warnings.catch_warnings(action="error"):
        listed.check_fits(spaces, "the model", "the env")
        guessed.spaces.check_fits(guessed.spaces, "the model", "the log")


@pytest.fixture
def worded(valve, fit):
    """A log of words, an env of their numbers, and a policy that takes "open" for 0, saved as "words.ckpt"."""
    log = pd.DataFrame({"obs_0": 1.0, "obs_1": 2.0, "action": ["shut", "open"], "reward": 1, "episode": 0})
    trained = lrl.IQL(lrl.MLP([4]), lrl.MLP([4]))
    fit(trained, log, 1, {"categories": {"action": ["open", "shut"]}}).save_checkpoint("words.ckpt")
    return (
        log,
        lambda: gym.wrappers.TransformAction(valve(discrete=True), lambda x: x + 1, gym.spaces.Discrete(2)),
        trained,
    )


@pytest.mark.parametrize("from_file", [True, False])
def test_demonstrations_must_number_their_words_as_the_weights_do(worded, from_file):
    log, env, trained = worded

    def go_on(words):
        learner = lrl.IQL(lrl.MLP([4]), lrl.MLP([4]), initial_weights="words.ckpt") if from_file else trained
        options = {"categories": {"action": words}}
        data = lrl.RolloutDataModule(env, 1, 8, demonstrations=log, demonstration_options=options)
        L.Trainer(**QUIET, enable_checkpointing=False).fit(learner, data)
        return learner

    with pytest.raises(UsageError, match=r"not those of the weights. Give categories: {'action': \['open', 'shut'\]}"):
        go_on(["shut", "open"])
    assert go_on(["open", "shut"]).frames == 8


def test_a_model_is_not_tested_in_an_env_whose_words_have_another_order(worded):
    log, env, trained = worded
    data = lrl.TrajectoryDataModule(log, categories={"action": ["shut", "open"]}, eval_env=env)
    with pytest.raises(UsageError, match="would act wrongly in the eval_env"):
        L.Trainer(**QUIET).test(trained, data)


def sites(data):
    return [{data.trajectories.groups[episode] for episode in side} for side in data.split]


def test_whole_groups_are_held_out(plant):
    training, held_out = sites(lrl.TrajectoryDataModule(plant, columns=COLUMNS, validation_fraction=0.5))
    assert (len(training), len(held_out), training & held_out) == (2, 2, set())
    data = lrl.TrajectoryDataModule(plant, columns=COLUMNS, validation_groups=["north"], top_fraction=0.6)
    with pytest.warns(UserWarning, match="top_fraction=0.6 leaves out every episode of 'west'"):
        assert sites(data) == [{"east", "south"}, {"north"}]
    with pytest.raises(UsageError, match="Did you mean 'north'"):
        sites(lrl.TrajectoryDataModule(plant, columns=COLUMNS, validation_groups="nort"))


def test_a_second_source_gives_the_validation_loss(plant, fit):
    def loss(second):
        trainer = fit(model(), plant, 60, {"columns": COLUMNS, "validation_source": second})
        assert len(trainer.datamodule.split[0]) == 40
        return trainer.callback_metrics["loss/validation"]

    warm = plant[plant["cold"] < 0]
    assert loss(warm) < 0.1 < 2 < loss(warm.assign(heater="boost"))


def test_the_command_line_takes_a_list_of_files_and_the_rules(plant):
    plant.loc[7, "cold"] = -9999
    for site, rows in plant.groupby("site"):
        rows.to_csv(f"{site}.csv", index=False)
    data = {"source": ["east.csv", "s*.csv"], "validation_source": "west.csv", "columns": COLUMNS, "missing": "drop"}
    data |= {"missing_values": [-9999], "categories": {"heater": ["off", "eco", "boost"]}, "cache_dir": "cache"}
    flags = [f"--data.{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in data.items()]
    main(["fit", "--model", "IQL", *flags, "--trainer.max_steps=2", "--trainer.default_root_dir=run"])
    [checkpoint] = Path("run").rglob("last.ckpt")
    policy = lrl.load_policy(checkpoint)
    assert policy.spaces.groups[0].action.categories == (("heater", ("off", "eco", "boost")),)
