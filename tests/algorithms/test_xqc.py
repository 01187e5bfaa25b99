import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.networks.distributions import Normal
from tests import runs
from tests.algorithms.helpers import gives, moves, shake, snapshots
from tests.compiling import assert_same_as_eager
from tests.processes import on_ranks
from tests.toys import RAW, Aim, Match, first_batch, same_weights, score

NET = lrl.MLP([8], batch_norm=True)
LONG_AIM = partial(Aim, length=10**6)


@pytest.mark.slow
def test_it_learns_from_observations_far_from_zero_and_huge_rewards():
    networks = (lrl.MLP(sizes, batch_norm=True) for sizes in ([32], [32, 32]))
    model = lrl.XQC(*networks, 21, lr=1e-2, actor_interval=1, batch_size=64, rollout_steps=8)
    assert score(model, partial(Aim, offset=30), 1200, reward_scale=1e4) > -0.08


def test_the_loss_by_hand(monkeypatch):
    model = lrl.XQC(NET, NET, 3, [-10, 10], gamma=0.5, temperature=0.5, target_entropy=-1.0)
    batch = first_batch(model, LONG_AIM)
    batch["next", "reward"].fill_(1)
    monkeypatch.setattr(Normal, "squashed_sample", lambda x: (x.mean.tanh(), torch.full_like(x.mean[:, :1], -2.0)))
    own = [[0.2, 0.3, 0.5], [0.5, 0.25, 0.25]]
    for critics, shares in ((model.critics[0], own), (model.targets["critics"].copy[0], [[0, 0, 1], [0.5, 0, 0.5]])):
        for critic, each in zip(critics, shares, strict=True):
            gives(critic.tower, each)
    model.loss(batch).backward()
    # The atoms span 20, so the entropy of 2 is worth 2 * 0.5 * 2. The lower target's -10 and 10 become -3 and 7.
    target = [0.5 * 0.3, 0.5 * 0.7 + 0.5 * 0.3, 0.5 * 0.7]
    assert model.recorded["loss/critic"].item() == pytest.approx(-(np.log(own) @ target).sum())
    assert model.recorded["loss/actor"].item() == pytest.approx(0.5 * -2 + 2.5 / 2)
    assert model.log_temperature.grad == 3


def test_each_pass_uses_the_statistics_that_it_should_and_only_training_passes_move_them(monkeypatch):
    model = lrl.XQC(NET, NET, 11, gamma=0.5, temperature=1e-9, **RAW)
    batch = first_batch(model, partial(LONG_AIM, offset=3))
    shake(model)
    monkeypatch.setattr(Normal, "sample", lambda self: self.mean)
    before = copy.deepcopy(model.state_dict())
    actor, *critics = (
        copy.deepcopy(nn.Sequential(x.tower.body, x.tower.head))
        for x in (model.actors[0], *model.critics[0], *model.targets["critics"].copy[0])
    )
    now, following, atoms = batch["observation"], batch["next", "observation"], model.value_head.atoms("cpu")

    next_action = actor.eval()(following)[:, :2].tanh()
    both = torch.cat([torch.cat([now, batch["action"]], 1), torch.cat([following, next_action], 1)])
    first, second, *trailing = (critic.train()(both).softmax(-1) for critic in critics)
    one, other = (shares[len(batch) :] for shares in trailing)
    lower = torch.where((one @ atoms < other @ atoms)[:, None], one, other)
    values = (batch["next", "reward"] + 0.5 * atoms).clamp(atoms[0], atoms[-1])
    target = (lower[..., None] * (1 - (values[..., None] - atoms).abs() / (atoms[1] - atoms[0])).clamp_min(0)).sum(1)
    critic_loss = -(target * (first * second)[: len(batch)].log()).sum(1).mean()
    tried = torch.cat([now, actor.train()(now)[:, :2].tanh()], 1)
    value = torch.minimum(*(critic.eval()(tried).softmax(-1) @ atoms for critic in critics[:2])).mean()

    model.loss(batch)
    assert_close(model.recorded["loss/critic"], critic_loss.detach())
    assert_close(model.recorded["loss/actor"], -value.detach() * 5 / atoms[-1])
    assert same_weights(model.actors[0].tower.body, actor[0])
    assert_close(model.critics[0][0].tower.body.state_dict(), critics[0][0].state_dict())
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items() if name.startswith("targets"))


def test_weights_keep_unit_length_and_the_actor_moves_once_in_three_updates():
    seen = snapshots(lrl.XQC(NET, NET, lr=0.1), 4)
    for weights in seen:
        matrices = [x for name, x in weights.items() if x.ndim == 2 and not name.startswith("targets")]
        assert len(matrices) == 6 and all(x.norm(dim=1).allclose(torch.ones(())) for x in matrices)
    assert_close(seen[0]["targets.critics.copy.0.1.tower.head.weight"], seen[0]["critics.0.1.tower.head.weight"])
    assert moves(seen, "critics") == [True] * 4
    for part in ("actors.0.tower.head.bias", "log_temperature", "targets"):
        assert moves(seen, part) == [True, False, False, True]


def test_networks_without_batch_norm_and_frozen_layers_keep_their_weights_size():
    body = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.ReLU())
    frozen = body[0].weight.clone()
    runs.fit(model := runs.replaying(lrl.XQC, critic=body), max_steps=2)
    assert torch.equal(body[0].weight, frozen) and model.actors[0].tower.head.weight.norm() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", [{}, {"accumulate_grad_batches": 2}])
def test_the_traced_update_gives_the_eager_weights_and_statistics(kwargs, traced_only):
    assert_same_as_eager(partial(lrl.XQC, NET, NET, 11, batch_size=8), partial(Aim, length=5), **kwargs)


def first_statistics():
    model = runs.replaying(partial(lrl.XQC, **RAW), actor=NET, critic=NET)
    watch = runs.Watch(lambda trainer, model, batch: batch["observation"].mean(0).numpy())
    runs.fit(model, devices=2, max_steps=1, callbacks=[watch])
    return watch.seen[0], model.actors[0].tower.body[0].running_mean.numpy()


def test_the_running_statistics_come_from_every_ranks_batches():
    statuses, ((one, first), (other, second)) = on_ranks(first_statistics)
    assert statuses == [0, 0] and not np.allclose(one, other) and np.array_equal(first, second)
    np.testing.assert_allclose(first, 0.01 * (one + other) / 2, rtol=1e-4)


def test_acting_and_the_exported_graph_use_the_running_statistics():
    runs.fit(
        model := runs.replaying(lrl.XQC, actor=NET, critic=NET, **RAW), runs.data(env_kwargs={"offset": 5}), root="run"
    )
    before, seen = copy.deepcopy(model.state_dict()), np.float32([[5.2, 4.9], [4.4, 5.5]])
    tower = copy.deepcopy(model.actors[0].tower).eval()
    expected = model.spaces.groups[0].action.to_env(
        tower.head(tower.body(torch.tensor(seen)))[:, :2].tanh().detach().numpy()
    )
    np.testing.assert_allclose(model.policy()(seen), expected, rtol=1e-5)
    np.testing.assert_allclose(lrl.load_policy(runs.LAST)(seen[0]), expected[0], rtol=1e-5)
    lrl.export_policy(model, "policy.pt2", batch_size=2)
    exported = torch.export.load("policy.pt2").module()(torch.tensor(seen))
    np.testing.assert_allclose(exported[0].detach(), expected, rtol=1e-5)
    assert math.isfinite(model.value_of(seen[0])) and same_weights(model, before)


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (partial(lrl.XQC, lrl.GRU(4)), Aim, "BatchNorm would count the padding"),
        (partial(lrl.XQC, batch_size=1), Aim, "batch_size cannot be 1"),
        (partial(lrl.XQC, atoms=None), Aim, "atoms must be a whole number"),
        (lrl.XQC, Match, "XQC cannot learn discrete actions"),
        (partial(lrl.MLP, layer_norm=True, batch_norm=True), Aim, "not both"),
    ],
)
def test_bad_input_is_refused_before_training(make, env, message):
    with pytest.raises(lrl.UsageError, match=message):
        score(make(), env, 100)
