"""Actors that play the other seats: which weights play each turn, what they remember, and their graphs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile.acting import CompiledActing
from lightning_rl.envs.backends.base import EnvTraits
from lightning_rl.envs.opponents.network_player import Turn, network_players
from lightning_rl.policy.actors import StochasticActor
from lightning_rl.spaces import Group, Space, Spaces
from tests import runs
from tests.envs.games import Duel, Secrets

AGENTS = ("a", "b", "c")
GROUP = Group((Space.box((2,)),), Space.box((1,)), "seats", AGENTS)


def player_of(actor, num_envs=2):
    traits = EnvTraits("Game", Spaces((actor.group,), turn_based=True), num_envs)
    return network_players(dict.fromkeys(AGENTS, actor), False, traits)["a"]


def alone(actor, agent, observations):
    """Return an agent's actions through an episode, from an actor that is shown them in every agent's place."""
    state, actions, depth = torch.zeros(1, 3, actor.memory["actor_state"]), [], actor.group.frame_stack
    for time in range(len(observations)):
        stack = torch.tensor(observations[np.arange(time - depth + 1, time + 1).clip(0)]).squeeze(0)
        step = {"observation": stack.expand(1, 3, *stack.shape), "is_init": torch.full((1, 3, 1), time == 0)}
        outputs = actor(step | {"actor_state": state}, False)
        state = outputs["actor_state"]
        actions.append(outputs["action"][0, AGENTS.index(agent)].item())
    return actions


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("options", [{}, {"agent_ids": True}, {"shared": False}])
def test_each_turn_is_played_with_its_own_weights_and_memory_however_many_are_due(options, frame_stack):
    actor = StochasticActor(replace(GROUP, frame_stack=frame_stack), lrl.GRU(4), **options)
    player, agents = player_of(actor), "cacbccc"
    observations = np.random.default_rng(0).normal(size=(len(agents), 4, 2)).astype(np.float32)
    memories, played = [{} for _ in agents], [[] for _ in agents]
    for due in ([0, 1, 2, 3, 4, 5, 6], [6, 1], [3], [6, 5, 4, 3, 2, 1, 0], [0, 2, 4, 5]):
        turns = [Turn(agents[x], observations[x, len(played[x])], None, memories[x]) for x in due]
        for number, action in zip(due, player.act(turns), strict=True):
            played[number].append(action.item())
    for agent, seen, actions in zip(agents, observations, played, strict=True):
        assert actions == pytest.approx(alone(actor, agent, seen[: len(actions)]), abs=1e-7)
    assert np.ptp([actions[0] for actions in played]) > 1e-4


def test_only_the_networks_of_those_who_move_are_run():
    actor, ran = StochasticActor(GROUP, lrl.MLP([4]), shared=False), []
    for agent, member in zip(AGENTS, actor.tower.members, strict=True):
        member.register_forward_hook(lambda *_, agent=agent: ran.append(agent))
    player_of(actor).act([Turn("b", np.zeros(2, np.float32), None, {})])
    assert ran == ["b"]
    actor({"observation": torch.zeros(1, 3, 2), "is_init": torch.ones(1, 3, 1, dtype=torch.bool)}, False)
    assert ran == ["b", *AGENTS]


def test_earlier_turns_do_not_change_what_a_later_one_draws():
    actor = StochasticActor(replace(GROUP, action=Space.box((8,), -1, 1)), lrl.MLP([]), "beta")
    traits = EnvTraits("Game", Spaces((actor.group,)), 4)
    used, fresh = (network_players(dict.fromkeys(AGENTS, actor), True, traits)["a"] for _ in range(2))
    used.act([Turn("a", np.float32([900, -900]), None, {}) for _ in range(12)])
    drawn = []
    for player in (used, fresh):
        torch.manual_seed(0)
        player.act([Turn("a", np.zeros(2, np.float32), None, {})])
        drawn.append(torch.rand(()))
    assert drawn[0] == drawn[1]


@pytest.mark.slow
@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize(
    ("env", "options"),
    [(Secrets, {}), (partial(Duel, length=3), {"teams": {"red": "red_*", "blue": "blue_*"}, "opponent_pool": 2})],
)
def test_a_compiled_run_plays_the_other_seats_through_graphs_and_learns_the_same(env, options, monkeypatch):
    graphs, act = set(), CompiledActing.__call__
    monkeypatch.setattr(CompiledActing, "__call__", lambda self: graphs.add(self) or act(self))
    small = {"rollout_steps": 5, "batch_size": 4, "update_epochs": 1, "lr": 0.05, "share_parameters": False}
    eager, compiled = (lrl.MAPPO(lrl.GRU(4), lrl.MLP([4]), compile=each, **small) for each in (False, True))
    for model in (eager, compiled):
        runs.fit(model, runs.data(env, env_kwargs={}, **options))
    assert len(graphs) > 1 and "acting" in compiled.compiled_parts.in_use
    assert_close(compiled.state_dict(), eager.state_dict(), atol=2e-4, rtol=1e-3)


def test_an_actor_that_never_saw_a_mask_obeys_the_one_of_a_fixed_agent():
    actor = StochasticActor(replace(GROUP, action=Space.discrete(50)), lrl.MLP([4]))
    player = network_players({"guest": actor}, True, EnvTraits("Game", Spaces((actor.group,)), 1))["guest"]
    turns = [Turn("guest", np.zeros(2, np.float32), {"action_mask": np.arange(50) == legal}, {}) for legal in (7, 31)]
    assert player.act(turns) == [7, 31]
