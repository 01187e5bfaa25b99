from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.algorithms.qmix import Mixer
from lightning_rl.networks.encoder import Inputs, InputShape
from tests.toys import RAW, Aim, Lamp, Match, OneLegal, Shifts, Team, first_batch, score


class TwoSteps(Team):
    """The game of Rashid et al. The first agent picks a table: 7 whatever they do, or [[0, 1], [1, 8]].

    Under random play the best sum of two values rates the second table at 6.5, so VDN takes the first.
    """

    def __init__(self):
        self.possible_agents, self.has_state = ["player_0", "player_1"], False

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.table = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        one, other = actions.values()
        reward, over = [0, 7, [[0, 1], [1, 8]][one][other]][self.table], self.table > 0
        everyone, self.table = partial(dict.fromkeys, self.agents), self.table or 1 + one
        self.agents = [] if over else self.agents
        return everyone(self.table), everyone(reward / 2), everyone(over), everyone(False), {}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "best"), [(lrl.VDN, 7), (lrl.QMIX, 8)])
def test_only_qmix_finds_the_joint_action_that_a_sum_underrates(kind, best):
    model = kind(
        lrl.MLP([32]), agent_ids=True, epsilon_end=1.0, epsilon_hold=1, n_steps=1, lr=1e-2, tau=0.1, schedule="constant"
    )
    assert 2 * score(model, TwoSteps, 1600, num_envs=4, eval_episodes=1) == best


def test_the_mixer_follows_its_equation_and_never_falls():
    torch.manual_seed(0)
    mixer = Mixer(lrl.MLP([8]), InputShape(5), agents=3, size=4)
    values, scene = torch.randn(3, 7, 3, 1, requires_grad=True), Inputs(torch.randn(3, 7, 5))
    mixed = mixer(values, scene)
    given, q = mixer.hypernetwork(scene)[0][2, 5].detach().numpy(), values[2, 5, :, 0].detach().numpy()
    hidden = q @ np.abs(given[:12]).reshape(3, 4) + given[12:16]
    expected = np.where(hidden > 0, hidden, np.expm1(hidden)) @ np.abs(given[16:20]) + given[20]
    assert mixed.shape == (3, 7, 1) and mixed[2, 5].item() == pytest.approx(expected, abs=1e-5)
    assert (torch.autograd.grad(mixed.sum(), values)[0] > 0).all()


def test_the_loss_by_hand_while_agents_come_and_go():
    model = lrl.QMIX(gamma=0.5, n_steps=1, batch_size=64, mixer_size=1, **RAW)
    batch = first_batch(model, Shifts)
    for tower, outputs in (
        (model.actors[0].tower, [1.0]),
        (model.target_of(model.actors[0].tower), [4.0]),
        (model.mixer.hypernetwork, [1, -2, 3, 0, -1, -10.0]),
        (model.target_of(model.mixer).hypernetwork, [1, 1, 2, 1, 2, 0.0]),
    ):
        tower.head.weight.data.zero_()
        tower.head.bias.data[:] = torch.tensor(outputs)
    values = torch.tensor([1 + 2, 1 + 2 + 3, 2 + 3, 2 + 3.0]) - 10
    # At the last step one agent is terminated and the other truncated, so the team goes on with that one's value.
    next_values = 2 * (4 * torch.tensor([1 + 1 + 2, 1 + 2, 1 + 2, 1.0]) + 1)
    errors = torch.tensor([2, 9, 2, 2]) + 0.5 * next_values - values
    steps = batch["worker", "observation", "observation"][:, 1, 0].long()
    assert_close(model.loss(batch), (errors[steps] - 0.5).mean())


def test_nothing_follows_once_every_agent_has_terminated():
    model = lrl.QMIX(batch_size=16, **RAW)
    batch = first_batch(model, partial(Team, Match))
    assert_close(model.value_and_target(batch)[1], batch["next", "robot", "reward"].sum(-2))


def test_the_mixer_sees_the_state_and_its_target_the_next_one():
    model = lrl.QMIX(batch_size=16, n_steps=1, observation_scaling="running")
    batch = first_batch(model, partial(Team, Match, state=True, length=50))
    assert model.central.state_encoder.moments.count == model.frames
    value, target, _ = model.value_and_target(batch)
    for key, changed in (("state", [True, False]), (("next", "state"), [False, True])):
        now = model.value_and_target(batch.clone().set(key, batch[key] + 1))
        assert [not torch.equal(now[0], value), not torch.equal(now[1], target)] == changed


def test_an_absent_agents_entries_do_not_matter():
    model = lrl.QMIX(batch_size=16)
    batch = first_batch(model, Shifts)
    expected = model.loss(batch)
    for data in (batch["worker"], batch["next", "worker"]):
        absent = ~data["mask"][..., 0]
        assert absent.any()
        data["observation", "observation"][absent] = 3
    assert_close(model.loss(batch), expected)


@pytest.mark.parametrize(
    ("arguments", "env", "best"),
    [
        ({"critic": lrl.GRU(4), "share_parameters": False, "prioritized": True}, Shifts, 5),
        ({}, partial(Team, OneLegal, source="observation"), 4),
        ({"encoder": lrl.MLP([8])}, partial(Team, Lamp), None),
        ({"hypernetwork": torch.nn.Tanh()}, partial(Team, Lamp), None),
    ],
)
def test_it_trains_with_memory_masks_images_and_an_encoder(arguments, env, best):
    model = lrl.QMIX(batch_size=4, **arguments)
    found = score(model, env, 32, num_envs=2, eval_episodes=1)
    assert best in (None, found)
    assert not torch.equal(model.mixer.hypernetwork.head.weight, model.target_of(model.mixer).hypernetwork.head.weight)


def test_refusals():
    with pytest.raises(lrl.UsageError, match=r"hypernetwork must be feed-forward"):
        score(lrl.QMIX(hypernetwork=lrl.GRU()), Shifts, 10)
    with pytest.raises(lrl.UsageError, match=r"^QMIX cannot learn continuous actions .* Use MAPPO or MADDPG\.$"):
        score(lrl.QMIX(), partial(Team, Aim), 10)
    with pytest.raises(lrl.UsageError, match=r"^QMIX mixes its agents' values"):
        score(lrl.QMIX(atoms=5), Shifts, 10)
