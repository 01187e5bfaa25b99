"""Which changes to a reward are the task, and which only shape it for training."""

from collections import Counter
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from torchrl.envs import (
    ActionMask,
    FrameSkipTransform,
    GymWrapper,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    RewardClipping,
    RewardScaling,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecNormV2,
)

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.envs.history import History
from tests import runs
from tests.envs.helpers import opened, play, stored
from tests.tensor_toys import Relay
from tests.toys import Counting


class Costs(Counting):
    """Gives 3 at each of its three steps, or four."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 3.0, *rest[:2], {}


class Negated(gym.RewardWrapper):
    def reward(self, reward):
        return -reward


def clipped(env):
    return wrappers.ClipReward(env, -1, 1)


def first_reward_and_return(env, **recipe):
    with opened(env, **recipe) as envs:
        reward = play(envs, 6)["reward",][0, 0].item()
        (total,) = {episode.returns.item() for episode in envs.statistics.finished}
        return reward, total


@pytest.mark.parametrize(
    ("env", "recipe", "expected"),
    [
        (lambda: Negated(Costs()), {}, (-3, -9)),
        (lambda: Negated(Costs()), {"stepping": "subprocess"}, (-3, -9)),
        (lambda: Negated(Costs()), {"wrappers": [Negated]}, (3, -9)),
        (Costs, {"wrappers": [lambda env: clipped(Negated(env))]}, (-1, 9)),
        (lambda: clipped(Negated(Costs())), {}, (-1, -9)),
        (lambda: Negated(clipped(Costs())), {}, (-1, -9)),
        (lambda: Negated(clipped(Costs())), {"action_repeat": 2}, (-2, -9)),
        (
            lambda: SyncVectorEnv([lambda: Negated(Costs())]),
            {"wrappers": [{"ClipReward": {"min_reward": -1}}]},
            (-1, -9),
        ),
        (lambda: wrappers.vector.TransformReward(SyncVectorEnv([lambda: clipped(Costs())]), np.negative), {}, (-1, -9)),
        (lambda: wrappers.TransformReward(wrappers.NormalizeReward(Costs()), lambda r: np.clip(r, -2, 2)), {}, (2, 9)),
    ],
)
def test_only_clipping_normalising_and_given_wrappers_are_left_out_of_a_return(env, recipe, expected):
    assert first_reward_and_return(env, **recipe) == expected


def test_a_wrapper_above_the_clipping_keeps_its_own_counts():
    class Tiring(gym.RewardWrapper):
        def reset(self, **kwargs):
            self.steps, self.visits = 0, Counter()
            return super().reset(**kwargs)

        def reward(self, reward):
            self.steps += 1
            self.visits["here"] += 1
            return reward - self.steps - self.visits["here"]

    with opened(lambda: Tiring(clipped(Costs()))) as envs:
        assert play(envs, 3)["reward",][:, 0, 0].tolist() == [-1, -3, -5]
        assert envs.statistics.finished[0].returns == 1 - 1 - 3


def test_clipping_in_the_processes_of_a_ready_env_is_refused_until_they_can_be_made_again():
    make = partial(gym.vector.AsyncVectorEnv, [lambda: clipped(Costs())], context="fork")
    with closing(make()) as ready, pytest.raises(lrl.UsageError, match=r"hold ClipReward.*Pass a function"):
        opened(ready)
    assert first_reward_and_return(make) == (1, 9)


def test_a_best_score_that_was_saved_without_the_tasks_wrapper_starts_again():
    def train(frames, ckpt_path=None):
        data = runs.data(lambda: Negated(Costs()), env_kwargs={}, total_frames=frames)
        return runs.fit(runs.ppo(), data, ckpt_path, "run").checkpoint_callback.best_model_score

    train(24)
    checkpoint = torch.load(runs.LAST)
    del checkpoint[SECTION]["data"]["reward_wrappers"]
    for state in checkpoint["callbacks"].values():
        state.update({"best_model_score": torch.tensor(9.0)} if "best_model_score" in state else {})
    torch.save(checkpoint, runs.LAST)
    with pytest.warns(UserWarning, match="reward_wrappers"):
        assert train(48, runs.LAST) == -9


def test_the_tasks_own_wrapper_is_logged():
    logged = runs.fit(runs.ppo(), runs.data(lambda: Negated(Costs()), env_kwargs={})).callback_metrics
    assert (logged["train/return"], logged["eval/return"]) == (-9, -9)


def test_episodes_whose_returns_were_saved_without_the_tasks_wrapper_go_on():
    with opened(lambda: Negated(Costs())) as whole, opened(lambda: Negated(Costs())) as resumed:
        play(whole, 2, history := History(whole))
        state = stored(history)
        del state["reward_wrappers"]
        assert History(resumed).restore(state | {"returns": [-returns for returns in state["returns"]]})
        assert resumed.statistics.running()[0].returns == -6


def costs(*transforms, length=3):
    env = GymWrapper(Costs(length), categorical_action_encoding=True)
    for transform in transforms:
        env = env.append_transform(transform())
    return env


DOUBLE, CLIP = partial(RewardScaling, 0, 2), partial(RewardClipping, -1, 1)


class Negation(Transform):
    def __init__(self):
        super().__init__(in_keys=["reward"], out_keys=["reward"])

    def _apply_transform(self, reward):
        return -reward


def in_processes(make):
    return ParallelEnv(2, make, mp_start_method="fork")


@pytest.mark.parametrize(
    ("env", "recipe", "expected"),
    [
        (partial(costs, DOUBLE), {}, (6, 18)),
        (partial(costs, DOUBLE, CLIP), {}, (1, 18)),
        (partial(costs, CLIP, Negation), {}, (-1, -9)),
        (partial(costs, DOUBLE), {"wrappers": [lambda env: env.append_transform(DOUBLE())]}, (12, 18)),
        (partial(costs, DOUBLE), {"wrappers": [lambda env: TransformedEnv(env, DOUBLE(), auto_unwrap=True)]}, (12, 18)),
        (partial(costs, partial(VecNormV2, ["reward"])), {}, (0, 9)),
        (partial(costs, CLIP, partial(FrameSkipTransform, 2), length=4), {}, (2, 12)),
        (lambda: SerialEnv(2, costs).append_transform(CLIP()), {}, (1, 9)),
        (lambda: SerialEnv(2, partial(costs, CLIP)).append_transform(Negation()), {}, (-1, -9)),
        (lambda: in_processes(partial(costs, DOUBLE, CLIP)), {}, (1, 18)),
    ],
)
def test_torchrls_transforms_follow_the_same_rule(env, recipe, expected):
    assert first_reward_and_return(env, **recipe) == pytest.approx(expected, abs=1e-3)


def test_each_agent_of_a_torchrl_env_has_its_raw_return():
    with opened(lambda: Relay(2, "cpu").append_transform(RewardClipping(5, 6, [("runner", "reward")]))) as envs:
        assert (play(envs, 5)["runner", "reward"] == 5).all()
        assert all(0 <= episode.returns[0] <= 5 for episode in envs.statistics.finished) and envs.statistics.finished


def started():
    env = in_processes(partial(costs, CLIP))
    env.reset()
    return env


def fitted():
    return ObservationNorm(torch.rand(1), 1.0, in_keys=["observation"])


def misnamed():
    env = Relay(1, "cpu").append_transform(RenameTransform([("runner", "action_mask")], [("runner", "ok")]))
    return env.append_transform(ActionMask(("runner", "action"), ("runner", "ok")))


GATHERING = partial(costs, partial(VecNormV2, ["observation"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda: SerialEnv(2, GATHERING), "VecNorm gathers"),
        (lambda: in_processes(GATHERING).append_transform(DOUBLE()), "VecNorm gathers"),
        (partial(costs, fitted), "other statistics in each copy"),
        (lambda: SerialEnv(2, partial(costs, fitted)), "other statistics in each copy"),
        (lambda: in_processes(partial(costs, fitted)), "other statistics in each copy"),
        (misnamed, "only be observed"),
        (started, "before its first reset"),
    ],
)
def test_misleading_transforms_are_refused_at_any_depth(env, words):
    with pytest.raises(lrl.UsageError, match=words):
        runs.fit(lrl.MAPPO() if env is misnamed else runs.ppo(), runs.data(env, env_kwargs={}, num_envs=None))


def test_a_fixed_scaling_inside_a_batch_is_applied():
    fixed = partial(ObservationNorm, 10.0, 1.0, in_keys=["observation"])
    with opened(lambda: SerialEnv(2, partial(costs, fixed)), num_envs=1) as envs:
        assert play(envs, 1)["observation",].ravel().tolist() == [11, 11]
