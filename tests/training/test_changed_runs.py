"""best.ckpt is never picked by a score that cannot be compared with the one before."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lightning_rl as lrl
from lightning_rl.data.opponents import opposed_pair
from tests import toys
from tests.runs import BEST, LAST, data, fit, ppo, replaying
from tests.training.helpers import TEAMS, Falling, duel, mappo


@pytest.mark.parametrize("name", ["env_kwargs", "eval_env_kwargs"])
def test_a_changed_env_starts_the_best_score_again_for_every_callback(name):
    def callbacks():
        return [
            ModelCheckpoint("theirs", monitor="eval/return", mode="max"),
            EarlyStopping("eval/return", 0, 2, 0, "max"),
        ]

    fit(ppo(), data(toys.Counting, **{name: {"length": 9}}), root="run", max_epochs=1, callbacks=callbacks())
    theirs, stopping = callbacks()
    with pytest.warns(UserWarning, match=rf"{name} was {{'length': 9}} and is now {{'length': 5}}.*best score"):
        fit(ppo(), data(toys.Counting, **{name: {"length": 5}}), LAST, root="run", callbacks=[theirs, stopping])
    assert (lrl.load_model(BEST).frames, theirs.best_model_score, stopping.best_score) == (48, 5, 5)
    assert lrl.load_model(BEST.with_name("best-until-24.ckpt")).frames == 24


@pytest.mark.parametrize("by_id", [False, True])
def test_an_env_whose_code_was_edited_is_another_env(by_id, monkeypatch):
    def halved(self, action, step=toys.Counting.step):
        observation, reward, *rest = step(self, action)
        return observation, reward / 2, *rest

    monkeypatch.setitem(
        gym.registry, "Counting-v0", gym.envs.registration.EnvSpec("Counting-v0", "tests.toys:Counting")
    )
    env = "Counting-v0" if by_id else toys.Counting
    fit(ppo(), data(env), root="run", max_epochs=1)
    monkeypatch.setattr(toys.Counting, "step", halved)
    with pytest.warns(UserWarning, match="the checksum of the env's code"):
        fit(ppo(), data(env), LAST, root="run")
    assert lrl.load_model(BEST).frames == 48


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The data is not")
@pytest.mark.parametrize("argument", ["fixed_agents", "eval_fixed_agents"])
def test_a_fixed_agent_is_known_by_its_weights(argument):
    for seed in (1, 2):
        fit(mappo(), duel(teams=TEAMS, seed=seed), root=f"opponent{seed}", max_epochs=1)

    def go_on(epochs, ckpt_path=LAST):
        module = duel(teams=TEAMS, **{argument: {"blue": "opponent.ckpt"}})
        fit(mappo(), module, ckpt_path, root="run", max_epochs=epochs, callbacks=[Falling()])
        return lrl.load_model(BEST).frames

    shutil.copy("opponent1/checkpoints/best.ckpt", "opponent.ckpt")
    assert (go_on(1, None), go_on(2)) == (24, 24)
    shutil.copy("opponent2/checkpoints/best.ckpt", "opponent.ckpt")
    with pytest.warns(UserWarning, match=rf"the file of {argument}\['blue'\] was"):
        assert go_on(3) == 72


@pytest.mark.parametrize("first", [True, False], ids=["dropped", "added"])
def test_demonstrations_that_come_or_go_are_named(first):
    observations, actions = np.zeros((5, 2), np.float32), np.float32([[3, -0.05]] * 4)
    log = [{"observations": observations, "actions": actions, "rewards": np.ones(4), "terminations": np.arange(4) == 3}]
    fit(replaying(), data(demonstrations=log if first else None), root="run", max_epochs=1, callbacks=[Falling()])
    with pytest.warns(UserWarning, match="demonstrations was"):
        fit(replaying(), data(demonstrations=None if first else log), LAST, root="run", callbacks=[Falling()])
    assert lrl.load_model(BEST).frames == 48


@pytest.mark.filterwarnings("ignore:.*look opposed")
def test_among_opposed_agents_the_latest_checkpoint_is_the_best():
    fit(mappo(), duel(), root="run", max_epochs=2, callbacks=[Falling()])
    assert lrl.load_model(BEST).frames == 48
    fit(mappo(), duel(), LAST, root="run", callbacks=[Falling()])
    assert lrl.load_model(BEST).frames == 72
    fit(mappo(), data(toys.Team, env_kwargs={}), root="team", callbacks=[Falling()])
    assert lrl.load_model("team").frames == 24


def test_three_agents_of_whom_one_wins_a_point_are_opposed():
    winners = np.random.default_rng(0).integers(3, size=60)
    assert opposed_pair(np.eye(3)[winners]) is not None and opposed_pair(np.ones((60, 3))) is None
