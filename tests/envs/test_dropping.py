from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces

import lightning_rl as lrl
from tests import toys
from tests.envs.helpers import opened, play


class Talkative(toys.Match):
    """`Match`, with its cue among words."""

    observation_space = spaces.Dict(
        mission=spaces.Text(9), seen=spaces.Tuple((spaces.Text(9), toys.Match.observation_space))
    )

    def _show(self):
        return {"mission": "match", "seen": ("cue", super()._show())}


WORDS = ["mission", "seen.0"]


def test_the_error_says_how_to_leave_a_part_out():
    with pytest.raises(lrl.UsageError, match=r"Text at 'mission'.*drop_observations=\['mission'\]"):
        opened(Talkative, stepping="subprocess")
    with pytest.raises(lrl.UsageError, match=r"drop_observations=\['mission', 'seen.0'\]"):
        opened(Talkative, drop_observations="mission")


def test_the_rest_is_learned_from_and_the_policy_takes_whole_observations():
    model = lrl.PPO(rollout_steps=16, lr=3e-3)
    assert toys.score(model, Talkative, 1000, drop_observations=WORDS) == 1
    assert model.policy()({"mission": "other words", "seen": ("", 4)}) == 1


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Talkative, {"stepping": "subprocess"}),
        (lambda: gym.vector.SyncVectorEnv([Talkative] * 2), {}),
        (partial(toys.Team, Talkative), {}),
    ],
)
def test_parts_are_left_out_of_every_kind_of_env(env, options):
    with opened(env, drop_observations=WORDS, **options) as envs:
        (group,) = envs.spaces.groups
        assert [part.name for part in group.observation] == ["seen.1"]
        assert set(play(envs, 9)[group.key("observation", "seen.1")].ravel()) == {2, 3, 4}


def test_a_torchrl_env_and_minigrid_lose_a_part():
    from torchrl.envs import PendulumEnv

    with opened(PendulumEnv, drop_observations=["params"]) as envs:
        assert [part.name for part in envs.spaces.groups[0].observation] == ["th", "thdot"]
    with opened("MiniGrid-DoorKey-5x5-v0", drop_observations=["mission"], stepping="subprocess") as envs:
        assert play(envs, 2)["observation", "image"].any()


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (
            [*WORDS, "misson"],
            "names 'misson', which the observation of Talkative does not have. Did you mean 'mission'",
        ),
        (["mission", "seen"], "leaves Talkative nothing to observe"),
        (["action_mask"], "says which actions are legal"),
    ],
)
def test_mistakes_are_refused(dropped, message):
    with pytest.raises(lrl.UsageError, match=message):
        opened(Talkative, drop_observations=dropped)
