from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import lightning_rl as lrl
from lightning_rl.envs.backends.tuple_agents import has_tuple_of_agents
from lightning_rl.envs.lookup import is_plain_id
from lightning_rl.envs.roles import AgentRoles
from tests import toys
from tests.data.rollouts import rollout
from tests.envs.helpers import opened, play, resumes_exactly

FORAGING = "Foraging-5x5-3p-1f-v3"


class Pair(gym.Env):
    """Each of two agents is shown its own cue, and is paid 1 for naming it. The first ends a step before the second."""

    observation_space = spaces.Tuple((spaces.Discrete(2), spaces.Discrete(3)))
    action_space = spaces.Tuple((spaces.Discrete(2), spaces.Discrete(3)))

    def __init__(self, pay=list):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues, self.steps = tuple(self.np_random.integers([2, 3])), 0
        return self.cues, {}

    def step(self, actions):
        assert self.action_space.contains(actions)
        self.steps += 1
        rewards = [float(action == cue) for action, cue in zip(actions, self.cues, strict=True)]
        return self.cues, self.pay(rewards), [True, self.steps == 2], False, {}


def test_each_agent_learns_from_its_own_place_and_ends_by_its_own_flag():
    model = lrl.MAPPO(lr=2e-3, rollout_steps=16)
    assert toys.score(model, Pair, 1500) == 1.5
    assert [group.agents for group in model.spaces.groups] == [("agent_0",), ("agent_1",)]


def test_one_reward_for_two_tuples_is_one_agent_unless_the_env_counts_its_agents():
    env = Pair(sum)
    assert not has_tuple_of_agents(env)
    env.n_agents = 2
    assert has_tuple_of_agents(env)


def test_a_shared_reward_goes_to_every_agent():
    class Shared(Pair):
        n_agents = 2

    data = rollout(partial(Shared, lambda rewards: 4.0), steps=1)["next"]
    assert [group["reward"].unique().tolist() for name, group in data.items() if name != "done"] == [[4], [4]]


@pytest.mark.parametrize(
    "recipe", [{}, {"action_repeat": 2}, {"roles": AgentRoles(fixed_agents={"agent_0": "random"})}]
)
def test_returns_are_summed_beneath_reward_wrappers(recipe):
    clip = {"ClipReward": {"min_reward": 0, "max_reward": 1}}
    with opened(partial(Pair, lambda _: [3.0, 5.0]), wrappers=[clip], **recipe) as envs:
        rewards = play(envs, 2)[envs.spaces.groups[-1].key("reward")]
        first = envs.statistics.finished[0]
    assert (rewards == 1).all()
    assert [*first.info.values(), *first.returns] == [3, 10]


def test_a_shared_reward_that_is_normalised_resumes_exactly():
    class Shared(Pair):
        n_agents = 2

        def step(self, actions):
            observations, reward, flags, *rest = super().step(actions)
            return observations, reward, all(flags), *rest

    assert resumes_exactly(partial(Shared, sum), wrappers=["NormalizeReward"])


def test_masks_are_dealt_out():
    class Masked(Pair):
        def action_masks(self):
            return [0, 1], [0, 0, 1]

        def step(self, actions):
            assert tuple(actions) == (1, 2)
            return self.cues, [0, 0], True, False, {}

    assert toys.score(lrl.MAPPO(rollout_steps=8, update_epochs=1), Masked, 64) == 0


def test_too_few_rewards_are_refused():
    class Short(Pair):
        n_agents = 2

    with pytest.raises(lrl.UsageError, match="has 2 agents, but gave 1 rewards"):
        rollout(partial(Short, lambda rewards: rewards[:1]))


@pytest.mark.parametrize(("env", "agents"), [(FORAGING, 3), ("rware-tiny-2ag-v2", 2)])
def test_foraging_and_rware_open_by_their_ids_and_resume_exactly(env, agents):
    assert is_plain_id(env)
    with opened(env, max_episode_steps=4) as envs:
        assert len(envs.spaces.agents) == agents
        assert play(envs, 4)["done",][-1].all()
    assert resumes_exactly(env, steps=30, max_episode_steps=4)


def test_a_foraging_episode_follows_from_its_seed_alone():
    with opened(FORAGING) as envs:
        first = envs.seen["agent", "observation"].copy()
        envs.start(0)
        assert np.array_equal(envs.seen["agent", "observation"], first)
