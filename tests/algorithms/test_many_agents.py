import itertools
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.networks.encoder import Inputs
from tests.toys import RAW, Aim, Lamp, Match, OneLegal, Recall, Shifts, Team, first_batch, same_weights, score


class Swarm(Team):
    """Observations of 14, a state of 7 per agent, and actions of 2."""

    def __init__(self, n, state):
        super().__init__(Aim, n, state, low=(-1, -1), high=(1, 1), length=5)
        for env in self.envs.values():
            env.observation_space = spaces.Box(-1, 1, (14,))
            env._show = lambda show=env._show: np.tile(show(), 7)

    def state(self):
        return super().state().reshape(-1, 14)[:, :7].ravel()


CASES = [
    *itertools.product([1, 2, 5], [lrl.GRU, lrl.LSTM], [1, 2], [True, False], [True, False]),
    (2, lrl.GRU, 3, False, True),
]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "kind", "layers", "shared", "state"), CASES)
def test_recurrent_mappo_trains_in_every_configuration(n, kind, layers, shared, state):
    model = lrl.MAPPO(
        kind(4, layers), kind(4, layers), share_parameters=shared, rollout_steps=6, batch_size=6, update_epochs=1
    )
    data = lrl.RolloutDataModule(partial(Swarm, n, state), num_envs=2, total_frames=12, seed=0)
    model.build(data.spaces)
    assert [part.shape for part in model.spaces.state] == [(7 * n,)] * state
    before, optimizer = [weights.clone() for weights in model.parameters()], model.make_optimizer()
    for batch in data.batches(model):
        model.loss(batch).backward()
        assert model.updates or model.recorded["train/kl"] < 1e-9
        optimizer.step()
    assert all(
        now.isfinite().all() and not torch.equal(now, then)
        for now, then in zip(model.parameters(), before, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("network", [lrl.GRU(16), lrl.MLP()])
def test_only_recurrent_mappo_solves_a_task_that_needs_memory(network):
    model = lrl.MAPPO(network, network, rollout_steps=24, lr=5e-3, update_epochs=4)
    found = score(model, partial(Team, Recall, continuous=True), 2500, eval_episodes=50)
    assert found < 0.65 if isinstance(network, lrl.MLP) else found > 0.9


class Whisper(Team):
    """The speaker sees a cue and says a word. The listener hears it a step later, and both are paid if it is right."""

    def __init__(self):
        self.possible_agents, self.has_state = ["speaker", "listener"], False

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker" else spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker" else spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.cue, self.spoken = list(self.possible_agents), np.random.default_rng(seed).integers(2), False
        return {"speaker": self.cue, "listener": np.zeros(3)}, {}

    def step(self, actions):
        over, self.spoken = self.spoken, True
        reward = over * (1 - abs(actions["listener"][0] - self.cue))
        everyone, self.agents = partial(dict.fromkeys, self.agents), [] if over else self.agents
        return (
            {"speaker": self.cue, "listener": np.eye(3)[actions["speaker"]]},
            everyone(reward),
            everyone(over),
            everyone(False),
            {},
        )


@pytest.mark.slow
def test_groups_with_unequal_spaces_beat_the_best_policy_without_messages():
    assert score(lrl.MAPPO(rollout_steps=32, lr=3e-3, update_epochs=4), Whisper, 4000, eval_episodes=50) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "env", "frames", "best"),
    [
        (partial(lrl.MAPPO, critic_view="local", rollout_steps=32, lr=2e-3), Match, 1000, 1),
        (
            partial(lrl.MADDPG, lrl.MLP([32]), lrl.MLP([64, 32]), lr=3e-3, updates_per_frame=0.5, batch_size=64),
            Aim,
            1000,
            -0.1,
        ),
        (
            partial(lrl.MADDPG, lrl.MLP([32]), lrl.MLP([32]), lr=3e-3, epsilon_end=0.2, share_parameters=False),
            Match,
            700,
            1,
        ),
        (partial(lrl.VDN, epsilon_end=0.5, batch_size=32), Match, 600, 1),
        (
            partial(lrl.VDN, lrl.GRU(16), lr=5e-3, epsilon_end=0.3, sequence_length=4, burn_in=0, tau=0.1),
            Recall,
            1000,
            0.9,
        ),
    ],
)
def test_teams_learn(model, env, frames, best):
    assert score(model(), partial(Team, env), frames, num_envs=4) >= best


MODELS = [
    partial(lrl.MAPPO, rollout_steps=8, batch_size=8, update_epochs=1),
    partial(lrl.MAPPO, lrl.GRU(4), lrl.GRU(4), rewards="team", rollout_steps=8, batch_size=8, update_epochs=1),
    partial(lrl.MADDPG, batch_size=8),
    partial(lrl.MADDPG, lrl.GRU(4), lrl.LSTM(4), batch_size=4, prioritized=True, n_steps=2),
    partial(lrl.VDN, batch_size=8),
    partial(lrl.VDN, lrl.GRU(4), batch_size=4, share_parameters=False),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("env", "best"), [(Shifts, 5), (partial(Team, OneLegal, source="observation"), 4)])
def test_masks_hold_and_nothing_turns_nan_while_agents_come_and_go(model, env, best):
    assert score(model(), env, 32, num_envs=2, eval_episodes=1) == best


@pytest.mark.parametrize("model", [MODELS[0], MODELS[2], MODELS[4]])
def test_an_absent_agents_entries_do_not_matter(model):
    model = model(batch_size=16)
    batch = first_batch(model, Shifts)
    torch.manual_seed(1)
    expected, data = model.loss(batch), batch["worker"]
    absent = ~data["mask"][..., 0]
    data["observation", "observation"][absent] = 3
    data["action"][absent] = 1
    torch.manual_seed(1)
    assert absent.any()
    assert_close(model.loss(batch), expected)


def test_a_central_critic_joins_images_too():
    assert first_batch(lrl.MAPPO(rollout_steps=8), partial(Team, Lamp))["robot", "value"].shape == (64, 2, 1)


@pytest.mark.parametrize(("rewards", "expected"), [("individual", [7, 1, 1]), ("team", [3, 3, 3])])
def test_the_choice_of_rewards_and_a_leaving_agents_last_reward(rewards, expected):
    model = lrl.MAPPO(gamma=0, rewards=rewards, normalize_values=False, rollout_steps=4, batch_size=4)
    data = first_batch(model, Shifts, num_envs=1)["worker"]
    second_step = data["observation", "observation"][:, 1, 0] == 1
    assert data["value_target"][second_step].flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("batch_size", [3, 5])
def test_mappos_loss_equals_a_loop_over_agents(batch_size):
    raw = {"observation_scaling": "none", "normalize_advantages": False}
    model = lrl.MAPPO(share_parameters=False, batch_size=batch_size, rollout_steps=15, **raw)
    batch = first_batch(model, partial(Team, n=3, state=True), num_envs=1)
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    data, actor, losses = batch["robot"], model.actors[0], []
    for agent in range(3):
        own = data.apply(lambda values, agent=agent: values[:, agent])
        policy = torch.distributions.Normal(
            actor.tower.members[agent](Inputs(own["observation"]))[0], actor.log_std[agent].exp()
        )
        ratio = (policy.log_prob(own["action"]).sum(-1, keepdim=True) - own["log_prob"]).exp()
        seen = torch.cat([own["observation"], torch.eye(3)[agent].expand(batch_size, 3), batch["state"]], -1)
        value = model.critics[0].tower.members[agent](Inputs(seen))[0]
        gain = torch.minimum(ratio * own["advantage"], ratio.clamp(0.8, 1.2) * own["advantage"])
        losses.append(-gain.mean() + 0.5 * (value - own["value_target"]).square().mean())
    assert_close(model.loss(batch), torch.stack(losses).mean())


@pytest.mark.parametrize("batch_size", [3, 5])
def test_maddpgs_loss_equals_a_loop_over_agents(batch_size):
    model = lrl.MADDPG(batch_size=batch_size, output_penalty=0, **RAW)
    batch = first_batch(model, partial(Team, n=3, length=4))
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    now, outcome, losses = batch["robot"], batch["next", "robot"], []

    def value(critics, seen, agent, own, everyone):
        others = everyone.clone()
        others[:, agent] = 0
        parts = [seen[:, agent], torch.eye(3)[agent].expand(batch_size, 3), seen.flatten(1), own, others.flatten(1)]
        return critics[0][0].tower(Inputs(torch.cat(parts, -1)))[0]

    following = model.targets["actors"].copy[0](Inputs(outcome["observation"]))[0].tanh()
    for agent in range(3):
        later = value(model.targets["critics"].copy, outcome["observation"], agent, following[:, agent], following)
        target = outcome["reward"][:, agent] + outcome["discount"][:, agent] * later
        error = value(model.critics, now["observation"], agent, now["action"][:, agent], now["action"]) - target
        proposed = model.actors[0].tower(Inputs(now["observation"][:, agent]))[0].tanh()
        losses.append(
            error.square().mean() - value(model.critics, now["observation"], agent, proposed, now["action"]).mean()
        )
    assert_close(model.loss(batch), torch.stack(losses).mean())


def test_vdns_loss_by_hand():
    model = lrl.VDN(gamma=0.5, n_steps=1, batch_size=64, **RAW)
    batch = first_batch(model, Shifts)
    for tower, value in ((model.actors[0].tower, 1.0), (model.targets["critics"].copy[0], 4.0)):
        tower.head.weight.data.zero_()
        tower.head.bias.data.fill_(value)
    # At each step: the rewards, plus 2 for each agent that goes on or joins, less 1 for each that acted.
    errors = torch.tensor([2 + 6 - 2, 9 + 4 - 3, 2 + 4 - 2, 2 + 2 - 2.0])
    steps = batch["worker", "observation", "observation"][:, 1, 0].long()
    assert_close(model.loss(batch), (errors[steps] - 0.5).mean())


def test_separate_parameters_differ():
    one, other = lrl.VDN(share_parameters=False).build(lrl.RolloutDataModule(Shifts).spaces).actors[0].tower.members[:2]
    assert not same_weights(one, other)


def test_vdn_refuses_continuous_actions_and_suggests_others():
    with pytest.raises(lrl.UsageError, match=r"^VDN cannot learn continuous actions .* Use MAPPO or MADDPG\.$"):
        score(lrl.VDN(), Team, 100)
