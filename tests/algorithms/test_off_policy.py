import copy
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import DDPGLoss, ValueEstimators

import lightning_rl as lrl
from lightning_rl.networks.distributions import Normal
from tests import runs
from tests.algorithms.helpers import SMALL, constant, moves, shake, snapshots
from tests.toys import RAW, Aim, Counting, Lamp, Match, OneLegal, Recall, first_batch, same_weights, score, trainer

LINEAR = lrl.MLP([])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.TD3, lrl.SAC])
def test_continuous_actions_are_learned_within_uneven_bounds(algorithm):
    assert score(algorithm(**SMALL), Aim, 700) > -0.08


def test_ddpg_learns_discrete_actions_with_an_offset():
    assert score(lrl.DDPG(**SMALL, critic_lr=1e-2, epsilon_end=0.3), Match, 400) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"), [(Match, {}), (Match, {"double": False, "dueling": True, "prioritized": True}), (Lamp, {})]
)
def test_dqn_learns(env, options):
    assert score(lrl.DQN(batch_size=32, epsilon_end=0.5, **options), env, 600) == 1


@pytest.mark.slow
@pytest.mark.parametrize("network", [lrl.GRU(16), lrl.MLP([16])])
@pytest.mark.parametrize("algorithm", ["dqn", "ddpg"])
def test_only_memory_solves_a_task_that_needs_it(algorithm, network):
    options = {
        "lr": 5e-3,
        "sequence_length": 4,
        "burn_in": 0,
        "tau": 0.1,
        "updates_per_frame": 0.25,
        "n_steps": 1,
        "batch_size": 32,
    }
    if algorithm == "dqn":
        model = lrl.DQN(network, epsilon_end=0.3, **options)
    else:
        model = lrl.DDPG(network, network, noise_std=0.7, output_penalty=0.01, **options)
    found = score(model, partial(Recall, continuous=algorithm == "ddpg"), 1200, num_envs=4, eval_episodes=100)
    assert found < 0.65 if isinstance(network, lrl.MLP) else found > 0.9


class Plain(nn.Module):
    """A tower's layers on plain tensors."""

    def __init__(self, tower, squash=False):
        super().__init__()
        self.layers = copy.deepcopy(nn.Sequential(tower.body, tower.head, nn.Tanh() if squash else nn.Identity()))

    def forward(self, *parts):
        return self.layers(torch.cat(parts, -1))


def test_ddpgs_loss_agrees_with_torchrl():
    model = lrl.DDPG(gamma=0.9, **RAW)
    batch = first_batch(model, partial(Aim, length=3))
    shake(model)
    actor = TensorDictModule(Plain(model.actors[0].tower, squash=True), ["observation"], ["action"])
    critic = TensorDictModule(Plain(model.critics[0][0].tower), ["observation", "action"], ["state_action_value"])
    theirs = DDPGLoss(actor, critic, loss_function="l2", delay_actor=True)
    theirs.make_value_estimator(ValueEstimators.TD0, gamma=0.9)
    for name, tower in (
        ("actor", model.targets["actors"].copy[0]),
        ("value", model.targets["critics"].copy[0][0].tower),
    ):
        held = getattr(theirs, f"target_{name}_network_params")["module"]
        for key, weights in Plain(tower).named_parameters():
            held[tuple(key.split("."))].data.copy_(weights)
    given = batch.clone()
    given["next", "terminated"] = given["next", "done"] = batch["next", "discount"] == 0
    with pytest.warns(UserWarning, match="target network updater"):
        parts = theirs(given)
    assert_close(model.loss(batch), parts["loss_actor"] + parts["loss_value"])
    assert_close(model.recorded["loss/actor"], parts["loss_actor"].detach())


@pytest.mark.parametrize(("truncate", "target"), [(True, 10.0), (False, 1.0)])
@pytest.mark.parametrize("algorithm", [lrl.DQN, lrl.DDPG, lrl.TD3])
def test_a_time_limit_is_not_an_ending(algorithm, truncate, target):
    model = algorithm(gamma=0.9, **RAW)
    batch = first_batch(model, partial(Counting, 1, truncate))
    if algorithm is lrl.DQN:
        constant(model.actors[0].tower, 0.0, 0.0)
        constant(model.targets["critics"].copy[0], 10.0, 10.0)
        expected = target - 0.5
    else:
        for online, trailing, value in zip(
            model.critics[0], model.targets["critics"].copy[0], (10.0, 50.0), strict=False
        ):
            constant(online.tower, 0.0)
            constant(trailing.tower, value)  # TD3 takes the lower.
        expected = model.num_critics * target**2
    model.loss(batch)
    assert model.recorded["loss/critic"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("double", "next_value"), [(True, 2.0), (False, 4.0)])
def test_dqn_bootstraps_only_from_legal_actions(double, next_value):
    model = lrl.DQN(double=double, gamma=0.5, n_steps=1, **RAW)
    batch = first_batch(model, partial(OneLegal, n=3))
    batch["action"].fill_(2)
    batch["next", "action_mask"][:] = torch.tensor([False, True, True])
    constant(model.actors[0].tower, 100.0, 1.0, 0.0)
    constant(model.targets["critics"].copy[0], 100.0, 2.0, 4.0)
    assert model.loss(batch).item() == pytest.approx(1 + 0.5 * next_value - 0.5)


@pytest.mark.parametrize("algorithm", [lrl.DQN, lrl.DDPG])
def test_only_legal_actions_are_explored_and_evaluated(algorithm):
    model = algorithm(batch_size=8, epsilon_end=0.5).build(lrl.RolloutDataModule(OneLegal).spaces)
    model.actors[0].tower.head.bias.data[0] = 100
    assert score(model, OneLegal, 60) == 4


def test_sacs_loss_by_hand(monkeypatch):
    model = lrl.SAC(gamma=0.5, temperature=0.3, target_entropy=-1.0, **RAW)
    batch = first_batch(model, partial(Aim, length=10**6))
    batch["next", "reward"].fill_(1)
    monkeypatch.setattr(
        Normal, "squashed_sample", lambda self: (self.mean.tanh(), torch.full_like(self.mean[:, :1], -2.0))
    )
    for critics, values in ((model.critics[0], (1.0, 2.0)), (model.targets["critics"].copy[0], (6.0, 4.0))):
        for critic, value in zip(critics, values, strict=True):
            constant(critic.tower, value)
    target = 1 + 0.5 * (4 + 0.3 * 2)
    model.loss(batch).backward()
    assert model.recorded["loss/critic"].item() == pytest.approx((target - 1) ** 2 + (target - 2) ** 2)
    assert model.recorded["loss/actor"].item() == pytest.approx(0.3 * -2 - 1)
    assert model.log_temperature.grad == 3  # The entropy of 2 is above the target, so the temperature falls.


@pytest.mark.parametrize("critic", [lrl.MLP(), lrl.GRU(8)])
def test_the_actors_loss_gives_the_critic_no_gradient(critic):
    model = lrl.DDPG(critic=critic, prioritized=True)
    batch = first_batch(model, Aim)
    batch["weight"].zero_()  # Silences the critic's own loss.
    model.loss(batch).backward()
    assert all(weights.grad.eq(0).all() for weights in model.critics.parameters())
    assert all(weights.grad.ne(0).any() for weights in model.actors.parameters())


def test_a_critics_memory_advances_on_the_action_that_was_taken():
    model = lrl.DDPG(lrl.GRU(8), lrl.LSTM(8), sequence_length=3, burn_in=2, rollout_steps=4, noise_std=0.5, **RAW)
    batch = first_batch(model, partial(Aim, length=9), num_envs=2)
    rows, memory = model.experience.replay.storage[0:18:2][None], model.critics[0][0].memory  # Env 0's first episode.
    taken = torch.cat([torch.zeros(1, 1, 2), rows["action"][:, :-1]], 1)
    (seen,) = model.actors.encode(rows)
    outputs, states = memory.unroll(seen.join(taken), None, rows["is_init"])
    assert_close(rows["critic_0_state"], states[:, :-1])
    batch = model.experience.replay.sample(500, model.run.rng)
    item = batch[(batch["observation"][:, 0] == rows["observation"][0, 3]).all(-1)][:1]
    (step,) = model.transitions(item)
    assert_close(step.recalled(memory, "critic_0_state"), outputs[:, 3:6])
    assert_close(step.next.recalled(memory, "critic_0_state"), outputs[:, 4:7])


@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.SAC])
@pytest.mark.parametrize(("given", "rate"), [(1e-4, 1e-4), (None, 1e-2)])
def test_a_critics_memory_learns_at_its_own_rate(algorithm, given, rate):
    """Adam's first step moves a weight by the learning rate."""
    network = lrl.LSTM(8, before=lrl.MLP([8]))
    chosen = {"lr": 1e-3, "critic_lr": 1e-2, "critic_memory_lr": given, "schedule": "constant"}
    model = algorithm(network, network, batch_size=8, **chosen)
    before, after = snapshots(model, 1)
    rates = {"actors.0.tower": 1e-3}
    for number in range(model.num_critics):
        rates[f"critics.0.{number}.tower"] = 1e-2
        rates |= {f"critics.0.{number}.memory.{part}": rate for part in ("body.before", "body.rnn", "head")}
    for prefix, expected in rates.items():
        moved = max((after[name] - before[name]).abs().max() for name in before if name.startswith(prefix))
        assert moved.item() == pytest.approx(expected, rel=0.01), prefix


def test_the_action_joins_a_critics_memory_in_its_head(tmp_path):
    """With no hidden layer there, the value is linear in the action. A checkpoint brings the same head back."""
    fitter = trainer(max_steps=3)
    fitter.fit(lrl.TD3(critic=lrl.GRU(8), critic_head=LINEAR), lrl.RolloutDataModule(Aim, total_frames=400, seed=0))
    fitter.save_checkpoint(tmp_path / "saved.ckpt")
    for model, linear in ((lrl.load_model(tmp_path / "saved.ckpt"), True), (lrl.TD3(critic=lrl.GRU(8)), False)):
        (step,) = model.transitions(first_batch(model, Aim))
        low, middle, high = (model.critics[0](step, torch.full_like(step.action, x)) for x in (-1, 0, 1))
        assert not torch.allclose(low, high)
        assert torch.allclose(low + high, 2 * middle, atol=1e-5) == linear


def test_td3s_actor_and_targets_sit_every_other_update_out():
    seen = snapshots(lrl.TD3(**RAW), 4)
    assert moves(seen, "critics") == [True] * 4
    assert moves(seen, "actors") == moves(seen, "targets") == [True, False, True, False]


def test_targets_move_softly_or_are_copied_at_an_interval():
    before, after = snapshots(lrl.DDPG(tau=0.25), 1)
    trailing, online = "targets.actors.copy.0.head.weight", "actors.0.tower.head.weight"
    assert_close(after[trailing], 0.75 * before[trailing] + 0.25 * after[online])
    seen = snapshots(lrl.DDPG(target_interval=3), 4)
    assert moves(seen, "targets") == [False, False, True, False]
    assert_close(seen[3][trailing], seen[3][online])


@pytest.mark.parametrize(("rate", "envs", "updates"), [(0.25, 1, 15), (2, 4, 120), (0.1, 4, 6)])
def test_updates_follow_frames_after_a_random_prefill(rate, envs, updates):
    model = lrl.DDPG(LINEAR, LINEAR, updates_per_frame=rate, prefill_frames=60, noise_std=0, lr=1e-9, batch_size=2)
    score(model, partial(Aim, length=1000), 120, num_envs=envs, eval_max_episode_steps=1)
    actions = model.experience.replay.storage["action"]
    assert model.updates == updates and actions[:60].std() > 0.4 and actions[60:120].abs().max() < 0.05


def test_priorities_follow_the_errors():
    model = lrl.DQN(prioritized=True, priority_alpha=1.0, n_steps=1, **RAW)
    batch = first_batch(model, Match)
    constant(model.actors[0].tower, 3.0, 3.0, 3.0)
    model.loss(batch)
    model.finish_batch(batch)
    assert_close(
        torch.tensor(model.experience.replay._tree.weights[batch["index"]]).float(), 3 - batch["next", "reward"][:, 0]
    )


@pytest.mark.parametrize(
    ("model", "env", "message"),
    [
        (lrl.DDPG, partial(Aim, high=(9, torch.inf)), "DDPG needs finite action bounds.*Give the env's action space"),
        (lrl.DQN, Aim, "DQN cannot learn continuous actions"),
        (lrl.SAC, Match, "SAC cannot learn discrete actions"),
        (partial(lrl.DDPG, prefill_frames=100), Aim, "takes up the whole run"),
        (partial(lrl.DQN, epsilon_decay="exponential", epsilon_end=0), Match, "never reaches 0"),
    ],
)
def test_bad_input_is_refused_before_training(model, env, message):
    with pytest.raises(lrl.UsageError, match=message):
        score(model(), env, 100)


def test_a_plain_loop_in_stretches_learns_as_an_unbroken_one():
    def train(*stops):
        torch.manual_seed(0)
        data = runs.data()
        model = runs.replaying(lrl.SAC).build(data.spaces)
        optimizer = torch.optim.Adam(model.parameters())
        for stop in stops:
            for batch in data.batches(model, max_steps=stop):
                optimizer.zero_grad()
                model.loss(batch).backward()
                optimizer.step()
        return model

    whole, in_stretches = train(None), train(6, 12, None)
    assert whole.updates == in_stretches.updates == 28
    assert same_weights(whole, in_stretches)
