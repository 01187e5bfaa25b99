"""A policy that learned with masks never acts without one, and never repeats an action that has become illegal."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Binary
from torchrl.envs import GymWrapper, default_info_dict_reader

import lightning_rl as lrl
from tests import runs
from tests.toys import Match, OneLegal, Team

FIVE = partial(OneLegal, n=5)
ONLY = np.eye(5, dtype=bool)


def built(model, env=FIVE, **data):
    return model.build(lrl.RolloutDataModule(env, **data).spaces)


def with_masks(model, team_size=0, repeat=1):
    """Build a model for five actions under masks."""
    agents = tuple(f"robot_{number}" for number in range(team_size))
    group = lrl.spaces.Group(
        (lrl.spaces.Space.box((1,)),), lrl.spaces.Space.discrete(5), "robot" * bool(agents), agents, True
    )
    return model.build(lrl.Spaces((group,), action_repeat=repeat))


CALLS = {
    "one": lambda model, **mask: model.policy()([0.5], **mask),
    "value": lambda model, **mask: model.value_of([0.5], **mask),
    "log_prob": lambda model, **mask: model.log_prob_of([0.5], 3, **mask),
}


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_missing_mask_is_refused(call, source):
    model = built(lrl.PPO(), partial(FIVE, source))
    with pytest.raises(lrl.UsageError, match="action_mask="):
        call(model)
    assert np.isfinite(call(model, action_mask=np.ones(5)))


def test_a_batch_a_dict_observation_and_each_agent_need_theirs():
    with pytest.raises(lrl.UsageError, match="action_mask="):
        built(lrl.DQN()).policy()(np.zeros((3, 1)))
    with pytest.raises(lrl.UsageError, match="action_mask="):
        built(lrl.DQN(), partial(FIVE, "observation")).policy()({"observation": [0.5]})
    team, seen = with_masks(lrl.MAPPO(), 2).policy(), {"robot_0": [0.0], "robot_1": [0.0]}
    with pytest.raises(lrl.UsageError, match=r"agent 'robot_1' has none.*action_mask="):
        team(seen, action_mask={"robot_0": ONLY[2]})
    assert team(seen, action_mask={"robot_0": ONLY[2], "robot_1": ONLY[4]}) == {"robot_0": 2, "robot_1": 4}


def test_a_stored_policy_and_its_export_take_the_mask():
    runs.fit(runs.replaying(lrl.DQN), runs.data(FIVE, env_kwargs={}, total_frames=24), root="run")
    with pytest.raises(lrl.UsageError, match="action_mask="):
        lrl.load_policy("run")([0.5])
    assert list(lrl.export_policy(lrl.load_model("run"), "policy.pt2")["inputs"]) == ["observation", "action_mask"]
    graph = torch.export.load(Path("policy.pt2")).module()
    assert [graph(torch.zeros(1, 1), torch.tensor(mask[None]))[0].item() for mask in ONLY] == [0, 1, 2, 3, 4]


def test_a_module_needs_the_mask_and_finds_it_as_its_error_says():
    policy, env = built(lrl.DQN()).policy(), GymWrapper(FIVE())
    with pytest.raises(lrl.UsageError, match=r"action_mask.*set_info_dict_reader.*Binary\(5\)"):
        env.rollout(4, policy.as_module(env))
    env.set_info_dict_reader(default_info_dict_reader(["action_mask"], [Binary(5)]))
    assert env.rollout(4, policy.as_module(env))["next", "reward"].sum() == 4


def test_an_env_without_masks_is_refused_for_it():
    unmasked = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[:1], FIVE().observation_space)
    unmasked.action_space = FIVE().action_space
    with pytest.raises(lrl.UsageError, match="action_mask"):
        built(lrl.DQN()).spaces.check_fits(lrl.RolloutDataModule(lambda: unmasked).spaces, "the model", "the env")


def favouring(model, action=0):
    model.actors[0].tower.head.bias.data[action] = 9
    return model


# Action 0 is best. Where it is forbidden, 1 is the only choice, and is then held for its own three steps.
MASKS = [ONLY[0] | ONLY[1], ONLY[1], *[ONLY[0] | ONLY[1]] * 4]
HELD = [0, 1, 1, 1, 0, 0]


def test_a_held_action_ends_when_it_becomes_illegal_in_that_env_alone():
    policy = favouring(with_masks(lrl.PPO(), repeat=3)).policy()
    others = [ONLY[1], *[ONLY[0] | ONLY[1]] * 5]
    actions = [policy(np.zeros((2, 1)), action_mask=np.stack(masks)) for masks in zip(MASKS, others, strict=True)]
    assert np.transpose(actions).tolist() == [HELD, [1, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize("as_module", [False, True])
def test_all_agents_choose_again_when_one_must(as_module):
    policy = favouring(with_masks(lrl.MAPPO(), 2, repeat=3)).policy()
    module, step, actions = policy.as_module(), TensorDict({"robot": {"observation": torch.zeros(2, 1)}}), []
    for time, masks in enumerate(zip(MASKS, [ONLY[1], *[ONLY[0] | ONLY[1]] * 5], strict=True)):
        if as_module:
            step.update({"is_init": torch.tensor([time == 0]), "robot": {"action_mask": torch.tensor(np.stack(masks))}})
            actions.append(module(step)["robot", "action"].tolist())
        else:
            seen = {"robot_0": [0.0], "robot_1": [0.0]}
            actions.append(list(policy(seen, action_mask=dict(zip(seen, masks, strict=True))).values()))
    assert np.transpose(actions).tolist() == [HELD, [1, 0, 0, 0, 0, 0]]


def test_all_agents_choose_again_when_one_leaves():
    model = built(lrl.MAPPO(), partial(Team, Match), action_repeat=3)
    policy, both = model.policy(), {"robot_0": 2, "robot_1": 2}
    first = policy(both)["robot_0"]
    policy.actors[0].tower.head.bias[(first + 2) % 3] = 9
    assert policy(both)["robot_0"] == first
    assert policy({"robot_0": 2})["robot_0"] != first
