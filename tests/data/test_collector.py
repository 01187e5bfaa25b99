from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import GymEnv, GymWrapper, InitTracker, PendulumEnv, SerialEnv, StepCounter, VmasEnv

import lightning_rl as lrl
from lightning_rl.policy import Actor
from tests.data.rollouts import collector, rollout
from tests.toys import Counting, Shifts, score


class Parity(Actor):
    def forward(self, step, explore):
        return {"action": step["observation"].long() % 2}


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("as_torchrl_env", [False, True])
def test_the_tight_loop_and_torchrls_collector_give_the_same_data(truncate, as_torchrl_env):
    def wrapped():
        return GymWrapper(Counting(4, truncate), categorical_action_encoding=True)

    policy = TensorDictModule(lambda seen: seen[..., 0].long() % 2, ["observation"], ["action"])
    stock = Collector(SerialEnv(2, wrapped).append_transform(InitTracker()), policy, frames_per_batch=20)
    theirs = next(iter(stock))
    stock.shutdown()
    source = collector(wrapped if as_torchrl_env else partial(Counting, 4, truncate), steps=10, actor=Parity)
    ours = next(iter(source))
    assert isinstance(source, BaseCollector)
    assert torch.equal(ours["action"][..., 0], theirs["action"])
    for key in (
        "observation",
        "is_init",
        *(("next", name) for name in ("observation", "reward", "terminated", "truncated", "done")),
    ):
        assert torch.equal(ours[key], theirs[key]), key


def test_vmas_gives_what_its_own_rollout_does():
    source = collector("vmas/balance", steps=4)
    env = VmasEnv("balance", num_envs=2)
    env.set_seed(0)
    start = env.reset()
    source.envs.backend.env.set_seed(0)
    source.envs.reset(torch.arange(2).numpy())
    ours = source.collect()
    actions = iter(ours["agents", "action"].unbind(1))
    theirs = env.rollout(4, lambda step: step.set(env.action_key, next(actions)), auto_reset=False, tensordict=start)
    for key in (("agents", "observation"), ("next", "agents", "observation"), ("next", "agents", "reward")):
        assert_close(ours[key], theirs[key])


def test_torchrl_envs_with_one_hot_actions_or_nested_observations_train():
    assert score(lrl.PPO(rollout_steps=8), lambda: GymEnv("CartPole-v1"), 64, eval_episodes=2) >= 8
    assert -100 < score(lrl.DDPG(), lambda: PendulumEnv().append_transform(StepCounter(5)), 20, eval_episodes=2) < 0


def test_whole_episodes_are_padded_and_masked():
    lengths = iter([2, 3])
    data = rollout(lambda: Counting(next(lengths)), episodes=2, steps=0)
    assert data["mask"][..., 0].int().tolist() == [[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]]
    assert data["observation"][data["mask"]].tolist() == [0, 1, 0, 1, 0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("env", "recipe"), [("Hopper-v5", {"frame_stack": 2}), ("Hopper-v5", {"stepping": "subprocess"}), (Shifts, {})]
)
def test_episodes_in_progress_are_restored_bit_for_bit(env, recipe):
    first, second = collector(env, steps=31, **recipe), collector(env, steps=31, **recipe)
    first.collect()
    torch.save(first.state_dict(), "state.pt")
    assert second.load_state_dict(torch.load("state.pt", weights_only=True))
    data = []
    for source in (first, second):
        torch.manual_seed(1)
        data.append(source.collect())
        source.shutdown()
    assert (data[0] == data[1]).all()


def test_an_env_that_ignores_its_seed_starts_afresh():
    class Unseeded(Counting):
        def step(self, action):
            self.count += torch.rand(1).numpy() / 10
            return super().step(action)

    first, second = collector(partial(Unseeded, 50)), collector(partial(Unseeded, 50))
    first.collect()
    assert not second.load_state_dict(first.state_dict())
    assert second.collect()["is_init"][:, 0].all()
