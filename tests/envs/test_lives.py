"""Predicted episodes in which an agent ends and comes back."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import lightning_rl as lrl
from tests.toys import trainer


class Comeback(ParallelEnv):
    """The guest ends at step 2 and is back at step 3. All ends at step 5. Each observes the step, and is paid it."""

    metadata = {"name": "comeback"}  # noqa: RUF012
    possible_agents = ("host", "guest")

    def __init__(self, flag):
        self.flag = flag

    def observation_space(self, agent):
        return spaces.Box(0, 5, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.float32([0])), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        agents = self.possible_agents
        flags = {"terminated": dict.fromkeys(agents, self.steps == 5), "truncated": dict.fromkeys(agents, False)}
        flags[self.flag]["guest"] |= self.steps == 2
        self.agents = [agent for agent in agents if not any(ended[agent] for ended in flags.values())]
        observations = dict.fromkeys(agents, np.float32([self.steps]))
        return observations, dict.fromkeys(actions, self.steps), *flags.values(), {agent: {} for agent in agents}


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("fixed", [{}, {"host": "random"}])
def test_each_life_of_an_agent_is_an_episode_of_its_own(flag, fixed):
    data = lrl.RolloutDataModule(partial(Comeback, flag), seed=0, eval_episodes=2, fixed_agents=fixed)
    episodes = trainer().predict(lrl.MAPPO(), data)
    assert len(episodes) == 2
    for episode in episodes:
        assert episode.keys() == {"host", "guest", "guest#2"} - fixed.keys()
        first, second = episode["guest"], episode["guest#2"]
        assert first["observations"].ravel().tolist() == [0, 1, 2]
        assert first[flag].tolist() == [False, True]
        assert second["observations"].ravel().tolist() == [3, 4, 5]
        assert second["rewards"].tolist() == [4, 5]
        assert second["terminated"].tolist() == [False, True]
