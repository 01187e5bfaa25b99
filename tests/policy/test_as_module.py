"""`policy.as_module()` under TorchRL acts as the policy itself does."""

import pickle
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, GymWrapper, InitTracker, ParallelEnv, RenameTransform, SerialEnv

import lightning_rl as lrl
from lightning_rl.envs.shipped.batched_pendulum import BatchedPendulum
from tests import toys
from tests.policy.helpers import shaken
from tests.processes import forking
from tests.tensor_toys import Relay

PENDULUM = partial(shaken, env="Pendulum-v1")
MODELS = {
    "plain": lambda: PENDULUM(lrl.SAC()),
    "memory": lambda: PENDULUM(lrl.PPO(lrl.LSTM(4))),
    "stack and repeat": lambda: PENDULUM(lrl.DDPG(lrl.GRU(4)), frame_stack=2, action_repeat=3),
    "history": lambda: PENDULUM(lrl.BC(context_length=3)),
    "transformer": lambda: PENDULUM(lrl.DecisionTransformer(3, hidden_size=8, num_layers=1)),
}


def assert_acts_as(policy, steps):
    """Play one env's steps again through the policy, which is reset by hand."""
    reward, ends = 0.0, 0
    policy.reset()
    for step in steps:
        np.testing.assert_allclose(step["action"], policy(step["observation"].numpy(), reward), atol=1e-4)
        reward = step["next", "reward"].item()
        if step["next", "done"]:
            policy.reset()
            reward, ends = 0.0, ends + 1
    assert ends >= 2


def staggered():
    env = BatchedPendulum(2, "cpu", episode_steps=5)
    env.episode_steps = torch.tensor([[4], [7]])
    return env


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tracked", [False, True])
def test_in_a_rollout_each_env_has_its_own_memory_and_forgets_at_its_resets(name, tracked):
    model, env = MODELS[name](), staggered().append_transform(InitTracker()) if tracked else staggered()
    module = model.policy().as_module()
    assert isinstance(module, TensorDictModule)
    for _ in range(2):
        for steps in env.rollout(16, module, break_when_any_done=False):
            assert_acts_as(model.policy(), steps)


@pytest.mark.parametrize("name", MODELS)
def test_in_a_collector_memory_lasts_from_batch_to_batch(name):
    model = MODELS[name]()
    module = pickle.loads(pickle.dumps(model.policy().as_module()))
    collector = Collector(staggered, module, frames_per_batch=6, total_frames=36)
    for steps in torch.cat([batch.clone() for batch in collector], 1):
        assert_acts_as(model.policy(), steps)


def short_pendulum(steps=4):
    return GymEnv("Pendulum-v1", max_episode_steps=steps)


@pytest.mark.parametrize("name", ["memory", "transformer"])
def test_an_env_with_no_batch_axis(name):
    model, env = MODELS[name](), short_pendulum()
    module = model.policy().as_module()
    assert_acts_as(model.policy(), env.rollout(10, module, break_when_any_done=False))
    assert_acts_as(model.policy(), torch.cat([env.rollout(500, module) for _ in range(2)]))


@pytest.mark.slow
@pytest.mark.parametrize("batched", [SerialEnv, partial(ParallelEnv, mp_start_method="fork")])
def test_torchrls_batches_of_envs(batched):
    model, env = MODELS["transformer"](), batched(2, [partial(short_pendulum, steps) for steps in (3, 4)])
    with closing(env):
        for steps in env.rollout(14, model.policy().as_module(), break_when_any_done=False):
            assert_acts_as(model.policy(), steps)


def test_a_new_rollout_forgets_the_last_one_even_if_it_starts_where_that_ended():
    module, env = MODELS["memory"]().policy().as_module(), staggered()
    env._observe = lambda: TensorDict(observation=torch.ones(2, 3), batch_size=[2])
    first, second = (env.rollout(3, module)["action"] for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first[:, 0], first[:, 1])


def test_a_reset_that_ends_no_episode_is_noticed_too():
    model = MODELS["memory"]()
    collector = Collector(
        staggered, model.policy().as_module(), frames_per_batch=6, total_frames=12, reset_at_each_iter=True
    )
    for first in (batch[:, 0] for batch in collector):
        np.testing.assert_allclose(first["action"], model.policy()(first["observation"].numpy()), atol=1e-4)


def test_a_lone_observation_under_any_name_is_told_from_the_envs_state():
    def make(num_envs, device):
        env = BatchedPendulum(num_envs, device)
        return env.append_transform(RenameTransform(["observation"], ["angle"]))

    policy, env = shaken(lrl.PPO(), make).policy(), make(2, "cpu")
    step = env.reset().set("gravity", torch.ones(2, 1))
    with pytest.raises(lrl.UsageError, match=r"pass it: policy.as_module\(env\)"):
        policy.as_module()(step)
    np.testing.assert_allclose(policy.as_module(env)(step)["action"], policy(step["angle"].numpy()), atol=1e-5)


def test_a_collector_in_other_processes():
    model = MODELS["memory"]()
    with forking():
        sizes = {"frames_per_batch": 6, "total_frames": 24, "cat_results": "stack"}
        collector = MultiSyncCollector([short_pendulum] * 2, model.policy().as_module(), **sizes)
        batches = [batch.clone() for batch in collector]
        collector.shutdown()
    for steps in torch.cat(batches, 1):
        assert_acts_as(model.policy(), steps)


@pytest.mark.parametrize("as_indices", [False, True])
def test_discrete_actions_and_observations_follow_the_envs_encoding(as_indices):
    def make():
        return GymWrapper(gym.make("FrozenLake-v1"), categorical_action_encoding=as_indices)

    policy, env = shaken(lrl.PPO(), "FrozenLake-v1").policy(), SerialEnv(2, make)
    collected = next(iter(Collector(make, policy.as_module(), frames_per_batch=8)))
    for steps in (env.rollout(8, policy.as_module(env), break_when_any_done=False).flatten(), collected):
        seen, chosen = (steps[key] if as_indices else steps[key].long().argmax(-1) for key in ("observation", "action"))
        assert chosen.tolist() == [policy(int(each)) for each in seen]


def test_discrete_actions_for_an_env_that_it_cannot_follow_are_refused():
    policy = shaken(lrl.PPO(), "CartPole-v1").policy()
    with pytest.raises(lrl.UsageError, match=r"policy.as_module\(env\)"):
        GymEnv("CartPole-v1").rollout(3, policy.as_module())
    assert policy.as_module()(TensorDict(observation=torch.ones(4)))["action"].item() == policy(np.ones(4))


def test_a_dict_of_an_image_and_a_vector():
    policy, env = shaken(lrl.PPO(), toys.Lamp).policy(), GymWrapper(toys.Lamp(), categorical_action_encoding=True)
    for step in env.rollout(6, policy.as_module(env), break_when_any_done=False):
        assert step["action"].tolist() == policy({key: step[key].numpy() for key in ("image", "vector")}).tolist()


def test_agents_obey_their_masks():
    policy, env = shaken(lrl.MAPPO(lrl.GRU(4)), Relay).policy(deterministic=False), Relay(3, "cpu")
    steps = env.rollout(10, policy.as_module(env), break_when_any_done=False)
    assert steps["next", "runner", "reward"].sum((1, 3)).tolist() == [[10, 4]] * 3


def test_an_env_with_other_observations_is_refused():
    with pytest.raises(lrl.UsageError, match=r"has shape \(4,\), but the policy learned"):
        GymEnv("CartPole-v1").rollout(2, MODELS["plain"]().policy().as_module())
