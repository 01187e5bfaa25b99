from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import lightning_rl as lrl
from tests.toys import Aim, score, trainer

NET = lrl.MLP([8])


def test_a_clone_of_a_log_with_a_narrower_range_gives_ppo_the_same_actions(tmp_path):
    rng = np.random.default_rng(0)
    log = [
        {
            "observations": rng.random((9, 2)),
            "actions": rng.uniform([4, -0.03], [5, -0.02], (9, 2)),
            "rewards": np.ones(9),
        }
    ]
    clone = lrl.BC(actor=NET, lr=1e-2)
    trainer(max_steps=5, default_root_dir=tmp_path / "run").fit(clone, lrl.TrajectoryDataModule(log * 2))
    model = lrl.PPO(NET).build(lrl.RolloutDataModule(Aim).spaces)
    model.load_weights("run/checkpoints/last.ckpt")
    np.testing.assert_allclose(model.policy()([0.3, 0.6]), clone.policy()([0.3, 0.6]), rtol=1e-5)


def test_other_scalings_are_refused_or_named(tmp_path):
    score(lrl.DDPG(NET, NET, observation_scaling="bounds"), Aim, 8, {"default_root_dir": tmp_path / "run"})
    with pytest.raises(lrl.UsageError, match="observation scaling"):
        lrl.PPO(NET).build(lrl.RolloutDataModule(Aim).spaces).load_weights("run/checkpoints/last.ckpt")
    wider = lrl.DDPG(NET, NET, observation_scaling="bounds").build(
        lrl.RolloutDataModule(partial(Aim, high=(9, 9))).spaces
    )
    with pytest.warns(UserWarning, match="stretched"):
        wider.load_weights("run/checkpoints/last.ckpt")


class Bounded(Aim):
    def __init__(self, reach=4):
        super().__init__()
        self.observation_space = spaces.Box(-reach, reach, (2,))


def started(algorithm, scaling, env):
    model = algorithm(NET, observation_scaling=scaling).build(lrl.RolloutDataModule(env).spaces)
    model.load_weights("run/checkpoints/last.ckpt")
    return model.policy()([0.3, 0.6])


@pytest.mark.filterwarnings("error:The actor in")
@pytest.mark.parametrize(
    ("then", "env", "now", "advice"),
    [
        ("running", Bounded, "bounds", "running"),
        ("none", Bounded, "running", "none"),
        ("none", Bounded, "bounds", "none"),
        ("bounds", Bounded, "none", "bounds"),
        ("bounds", Aim, "bounds", "none"),
    ],
)
def test_the_scaling_that_gives_the_saved_actions_is_named(then, env, now, advice):
    score(first := lrl.TD3(NET, NET, observation_scaling=then), env, 8, {"default_root_dir": "run"}, eval_episodes=1)
    with pytest.raises((lrl.UsageError, UserWarning), match=f"Give this model observation_scaling='{advice}'"):
        started(lrl.DDPG, now, Bounded)
    np.testing.assert_equal(started(lrl.DDPG, advice, Bounded), first.policy()([0.3, 0.6]))


def test_other_bounds_of_the_observations_are_named():
    score(lrl.TD3(NET, NET, observation_scaling="bounds"), Bounded, 8, {"default_root_dir": "run"}, eval_episodes=1)
    with pytest.warns(UserWarning, match="first actions differ. Its bounds were not this env's"):
        started(lrl.TD3, "bounds", partial(Bounded, 9))
