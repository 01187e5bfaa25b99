"""Envs that reset themselves, and agents that come back."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv, StepCounter, TransformedEnv

import lightning_rl as lrl
from lightning_rl.envs.roles import AgentRoles
from tests import runs
from tests.data.rollouts import rollout
from tests.envs.helpers import opened, play


class Resetting(VectorEnv):
    """Env i counts to `4 + i` and is truncated. It pays 1 a step, resets in the same step and tells nothing more."""

    single_observation_space, single_action_space, num_envs = spaces.Box(0, 9, (1,)), spaces.Discrete(2), 2

    def __init__(self, mode=None, convert=np.float32):
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.convert = convert

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(2)
        return self.convert(self.count[:, None]), {}

    def step(self, actions):
        over = self.count + 1 == [4, 5]
        self.count = (self.count + 1) * ~over
        return self.convert(self.count[:, None]), np.ones(2), np.zeros(2, bool), over, {}


class Simulator(gym.Env):
    """`Resetting` as a plain env, which is how Isaac Lab has it."""

    single_observation_space, single_action_space, num_envs = spaces.Box(0, 9, (1,)), spaces.Discrete(2), 2
    __init__, reset, step = Resetting.__init__, Resetting.reset, Resetting.step


def test_a_vector_env_is_refused_until_it_says_when_it_resets():
    with pytest.raises(lrl.UsageError, match=r"does not say when it resets.*SAME_STEP.*NEXT_STEP"):
        runs.fit(runs.ppo(), runs.data(Resetting, env_kwargs={}))
    metrics = runs.fit(runs.ppo(), runs.data(Resetting, env_kwargs={"mode": AutoresetMode.SAME_STEP})).callback_metrics
    assert metrics["eval/return"] == 4.5


def test_a_trained_policy_is_stopped_in_such_an_env_before_a_return_is_miscounted():
    with pytest.warns(UserWarning, match="does not say"), opened(Resetting, already_trained=True) as envs:  # noqa: SIM117
        with pytest.raises(lrl.UsageError, match="resets in the step that ends an episode"):
            play(envs, 5)


@pytest.mark.parametrize("eval_episodes", [0, 2])
def test_a_stored_run_in_an_env_that_does_not_say_so_resumes(eval_episodes, monkeypatch):
    def train(frames, ckpt_path=None):
        make = partial(CartPoleVectorEnv, 2, max_episode_steps=5)
        data = runs.data(make, env_kwargs={}, total_frames=frames, eval_episodes=eval_episodes)
        return runs.fit(runs.ppo(), data, ckpt_path, "run").lightning_module.frames

    train(16)
    monkeypatch.setattr(CartPoleVectorEnv, "metadata", {})
    with pytest.warns(UserWarning, match="does not say when it resets"):
        assert train(40, runs.LAST) >= 40


class SelfResetting(EnvBase):
    """`Resetting` for TorchRL. It observes its count, plus 10 for each reset so far."""

    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)[..., None]
        super().__init__(batch_size=self.lengths.shape[:-1])
        shape = self.lengths.shape
        self.observation_spec = Composite(observation=Unbounded(shape), shape=self.batch_size)
        self.action_spec, self.reward_spec = Categorical(2, self.batch_size), Unbounded(shape)
        flags = {name: Categorical(2, shape, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=self.batch_size)
        self.count = torch.zeros(shape)

    def _reset(self, tensordict=None, **kwargs):
        self.count = self.count // 10 * 10 + 10
        return TensorDict(observation=self.count, batch_size=self.batch_size)

    def _step(self, tensordict):
        over = (self.count + 1) % 10 == self.lengths
        self.count = torch.where(over, self.count // 10 * 10 + 10, self.count + 1)
        flags = {"done": over, "truncated": over, "terminated": over & False}
        return TensorDict(observation=self.count, reward=torch.ones(over.shape), **flags, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


def auto(lengths=(4, 5), **options):
    return SelfResetting(lengths, auto_reset=True, **options)


@pytest.mark.parametrize(
    "env",
    [
        partial(Resetting, AutoresetMode.SAME_STEP),
        partial(Resetting, AutoresetMode.SAME_STEP, partial(torch.tensor, dtype=torch.float32)),
        partial(Simulator, AutoresetMode.SAME_STEP, partial(torch.tensor, dtype=torch.float32)),
        auto,
        partial(auto, (4, 4)),
        partial(auto, 4),
        partial(auto, auto_reset_replace=False),
        lambda: TransformedEnv(auto(auto_reset_replace=False), StepCounter()),
        lambda: SerialEnv(2, [partial(auto, 4, auto_reset_replace=False), partial(auto, 5)]),
    ],
)
def test_with_no_final_observation_a_time_limit_bootstraps_from_the_last_one_seen(env):
    data = rollout(env, steps=9)[0]
    seen, following = data["observation"][:, 0], data["next", "observation"][:, 0]
    assert (seen % 10).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert (following - seen).tolist() == [1, 1, 1, 0, 1, 1, 1, 0, 1]
    assert data["next", "truncated"][:, 0].nonzero().ravel().tolist() == [3, 7]


def test_a_limit_that_an_auto_resetting_env_would_ignore_is_an_error():
    with opened(partial(auto, (2, 9)), max_episode_steps=3) as envs:  # noqa: SIM117
        with pytest.raises(lrl.UsageError, match="set the limit in the env"):
            play(envs, 3)


class Returning(ParallelEnv):
    """Everyone observes the step, as does the state. The hero is truncated at step 2, and is back at `back`.

    In its new life it sees 100 more. All end at step 6.
    """

    metadata = {"name": "returning"}  # noqa: RUF012
    possible_agents = ("hero", "extra")

    def __init__(self, back=4):
        self.back = back

    def observation_space(self, agent):
        return spaces.Box(0, 200, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([self.steps])

    def _show(self, agents):
        return {x: self.state() + 100 * (x == "hero" and self.steps >= self.back) for x in agents}

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, list(self.possible_agents)
        return self._show(self.agents), {}

    def step(self, actions):
        self.steps += 1
        self.agents = [] if self.steps == 6 else ["hero"] * (not 2 <= self.steps < self.back) + ["extra"]
        rewards, ended = dict.fromkeys(actions, 1.0), dict.fromkeys(actions, self.steps == 6)
        return self._show({*actions, *self.agents}), rewards, ended, {"hero": self.steps == 2}, {}


ALONE = {"extra": "random"}


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_an_agent_that_is_back_by_its_next_move_bootstraps_from_where_it_was_truncated(frame_stack):
    data = rollout(Returning, num_envs=1, steps=4, frame_stack=frame_stack, roles=AgentRoles(fixed_agents=ALONE))[0]
    assert data["hero", "observation"].flatten(1)[:, -1].tolist() == [0, 1, 104, 105]
    assert data["next", "hero", "observation"].flatten(1)[:, -1].tolist() == [1, 2, 105, 106]
    assert data["next", "state"].ravel().tolist() == [1, 2, 5, 6]
    assert data["next", "hero", "truncated"].ravel().tolist() == [False, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("back", "last"), [(2, 1), (3, 2), (4, 2)])
@pytest.mark.parametrize("fixed_agents", [{}, ALONE])
@pytest.mark.parametrize(("network", "n_steps"), [(lrl.MLP([4]), 1), (lrl.GRU(4), 3)])
def test_a_replay_never_joins_two_lives(back, last, fixed_agents, network, n_steps):
    """An agent that is reset in the very step that truncates it gives no final observation."""
    model = lrl.VDN(network, n_steps=n_steps, gamma=0.5, prefill_frames=23)
    data = lrl.RolloutDataModule(partial(Returning, back), 1, 24, 0, fixed_agents=fixed_agents, eval_episodes=0)
    next(data.batches(model.build(data.spaces)))
    batch, group = model.sampler.sample(200, np.random.default_rng(0)), model.spaces.groups[0]
    own, following = group.of(batch), group.of(batch["next"])
    real = own["mask"][..., 0, 0]
    seen = own["observation"][..., 0, 0][real]
    ahead, discount = (following[name][..., 0, 0][real] for name in ("observation", "discount"))
    assert set(ahead[seen == 1].tolist()) == {last} and set(discount[seen == 1].tolist()) == {0.5}
    assert (ahead[seen > 100] > seen[seen > 100]).all() and (seen > 100).any()
