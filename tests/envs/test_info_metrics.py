from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import lightning_rl as lrl
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.data.playing import summarize
from lightning_rl.envs.episodes import find
from tests import runs, toys
from tests.envs.helpers import opened, play


class Bills(toys.Counting):
    """Step t costs t. Step 2 alone has a "bump" of 5, and only the last step says that it is a success."""

    def __init__(self, length=4, factor=1.0):
        super().__init__(length)
        self.factor = factor

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"costs": {"energy": 100.0}}

    def step(self, action):
        *result, _ = super().step(action)
        step = float(self.count[0])
        info = {"costs": {"energy": step * self.factor}, "is_success": result[2]}
        return *result, info | ({"bump": 5.0} if step == 2 else {})


KEYS = ["costs.energy", "costs.energy:sum", "costs.energy:mean", "bump", "bump:sum", "bump:mean"]
EXPECTED = {"costs.energy": 4, "costs.energy_sum": 10, "costs.energy_mean": 2.5, "bump_sum": 5, "bump_mean": 5}


def vector(mode):
    return lambda: SyncVectorEnv([Bills, partial(Bills, 3, 0.0)], autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "recipe"),
    [
        (Bills, {}),
        (Bills, {"action_repeat": 3}),
        (Bills, {"stepping": "subprocess", "action_repeat": 3}),
        *((vector(mode), {}) for mode in AutoresetMode),
        (partial(toys.Team, Bills), {}),
        (partial(toys.Team, Bills), {"action_repeat": 3}),
    ],
)
def test_every_episode_has_the_last_value_the_sum_and_the_mean(env, recipe):
    with opened(env, info_keys=KEYS, **recipe) as envs:
        play(envs, 12)
        episodes = [episode.info for episode in envs.statistics.finished if episode.env == 0]
    assert len(episodes) >= 3 and all(info == EXPECTED | {"is_success": 1} for info in episodes)


def test_sums_are_read_from_torchrl_envs():
    with opened("vmas/navigation", info_keys=["pos_rew:sum", "final_rew:sum"], kwargs={"max_steps": 3}) as envs:
        play(envs, 3)
        metrics = summarize(envs.statistics.finished, envs.spaces)
    assert metrics["pos_rew_sum"] == pytest.approx(metrics["return"], abs=1e-6) and metrics["return"] != 0


def test_a_name_with_dots_comes_before_a_path():
    info = {"a.b": 1, "a": {"b": 2, "c.d": {"e": 3}}, "f": 4}
    assert [find(info, key) for key in ("a.b", "a.c.d.e", "f.g", "a.x")] == [1, 3, None, None]


def test_success_is_logged_unasked_and_a_key_that_never_comes_is_named():
    with pytest.warns(UserWarning, match="info_keys names 'bumps', but no step had"):
        metrics = runs.fit(runs.ppo(), runs.data(Bills, info_keys=["bumps:sum"])).callback_metrics
    assert metrics["train/is_success"] == metrics["eval/is_success"] == 1


def test_an_episode_that_does_not_tell_of_success_has_failed():
    class Sometimes(toys.Counting):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            return *super().step(action)[:4], {"is_success": True} if self.episodes == 2 else {}

    with opened(partial(Sometimes, 1), num_envs=1) as envs:
        play(envs, 4)
        assert summarize(envs.statistics.take_finished(), envs.spaces)["is_success"] == 0.25
        play(envs, 2)
        assert summarize(envs.statistics.take_finished(), envs.spaces)["is_success"] == 0


def test_a_metric_from_info_picks_the_best_checkpoint():
    data = runs.data(Bills, info_keys=["costs.energy:sum"], best_metric="costs.energy_sum", best_mode="min")
    factors = iter([2.0, 1.0, 3.0])

    class Prices(runs.Watch):
        def on_train_epoch_start(self, trainer, pl_module):
            data.evaluation_envs.set_attr("factor", next(factors))

    fitter = runs.fit(runs.ppo(), data, root="run", callbacks=[Prices()])
    assert fitter.checkpoint_callback.best_model_score == torch.tensor(28.0)
    assert read_checkpoint(runs.BEST)["state_dict"]["frames"] == 48


def test_a_best_metric_that_cannot_come_is_refused_before_training():
    model = runs.ppo()
    with pytest.raises(lrl.UsageError, match=r"'eval/is_sucess'.*Did you mean 'eval/is_success'"):
        runs.fit(model, runs.data(Bills, best_metric="is_sucess"))
    assert model.frames == 0


def test_a_run_goes_on_while_its_best_metric_is_missing():
    with pytest.warns(UserWarning, match="best.ckpt is not written until an evaluation has given eval/is_success"):
        runs.fit(runs.ppo(), runs.data(best_metric="is_success"), root="run")
    assert runs.LAST.exists() and not runs.BEST.exists()


def test_info_keys_must_be_a_list_of_text():
    with pytest.raises(lrl.UsageError, match=r"info_keys must be a list such as .*:sum"):
        lrl.RolloutDataModule(gym.Env, info_keys={"cost": "sum"})
