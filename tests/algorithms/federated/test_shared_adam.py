"""The rule that shares one Adam."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import lightning_rl as lrl
from lightning_rl.distributed import World
from lightning_rl.federated import Contributions
from tests.algorithms.federated.tiny import LAST, BeforeMerge, algorithm, client_models, fit, pendulums, ppo, vector
from tests.toys import same_weights


def two_tensors():
    return [nn.Parameter(torch.linspace(-1, 1, 6).double().view(2, 3)), nn.Parameter(torch.ones(4).double())]


def descend(optimizer, weights, loss):
    optimizer.zero_grad()
    loss(parameters_to_vector(weights)).backward()
    optimizer.step()


def federate(rule, losses, shares, rounds, interval, make=torch.optim.AdamW):
    """Return the server's weights and the rule's state, after clients have descended a loss each."""
    clients = [two_tensors() for _ in losses]
    adams = [make(weights) for weights in clients]
    server = parameters_to_vector(two_tensors()).detach()
    state = {}
    for _ in range(rounds):
        for weights, adam, loss in zip(clients, adams, losses, strict=True):
            with torch.no_grad():
                for tensor, values in zip(weights, server.split([6, 4]), strict=True):
                    tensor.copy_(values.view_as(tensor))
                rule.hand_out(weights, adam, state)
            for _ in range(interval):
                descend(adam, weights, loss)
        sent = (dict(enumerate(each)) for each in (shares, clients, adams))
        with torch.no_grad():
            server = rule.merge(server, Contributions(*sent, two_tensors(), World()), state)
    return server, state


def bowl(centre, steepness):
    return lambda x: steepness * (x - centre * torch.arange(10)).pow(4).sum()


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, lr=0.05, weight_decay=0.3, betas=(0.8, 0.95), eps=1e-3),
        partial(torch.optim.AdamW, lr=0.05, weight_decay=0, fused=True),
        partial(torch.optim.Adam, lr=0.05, weight_decay=0.3),
    ],
)
def test_merging_after_every_update_is_one_adam_on_the_mean_gradient(make):
    losses, shares = [bowl(1, 1), bowl(-1, 30), bowl(0.2, 0.01)], [0.5, 0.2, 0.3]
    pooled = two_tensors()
    adam = make(pooled)
    for _ in range(40):
        descend(adam, pooled, lambda x: sum(share * loss(x) for share, loss in zip(shares, losses, strict=True)))
    wanted = parameters_to_vector(pooled).detach()
    torch.testing.assert_close(federate(lrl.SharedAdam(), losses, shares, 40, 1, make)[0], wanted, atol=1e-6, rtol=0)
    assert (federate(lrl.FedAvg(), losses, shares, 40, 1, make)[0] - wanted).abs().max() > 0.5


def test_clients_that_agree_step_as_one_of_them_would_alone():
    alone = two_tensors()
    adam = torch.optim.AdamW(alone, weight_decay=0)
    for _ in range(30):
        descend(adam, alone, torch.sum)
    merged, _ = federate(
        lrl.SharedAdam(), [torch.sum] * 2, [0.5] * 2, 3, 10, partial(torch.optim.AdamW, weight_decay=0)
    )
    torch.testing.assert_close(merged, parameters_to_vector(alone).detach())


@pytest.mark.parametrize("interval, noise", [(10, 4**2 / 4), (50, 4**2)])
def test_the_shared_second_moment_has_the_noise_of_the_mean_gradient_unless_rounds_are_long(interval, noise):
    torch.manual_seed(0)
    losses = [lambda x: x @ (1 + 4 * torch.randn_like(x))] * 4
    _, state = federate(lrl.SharedAdam(), losses, [0.25] * 4, 400 // interval, interval)
    assert state["step"].tolist() == [400, 400]
    assert state["exp_avg_sq"].mean() / (1 - 0.999**400) == pytest.approx(1 + noise, rel=0.1)


def test_between_merges_a_client_with_more_at_stake_keeps_more_say():
    losses = [lambda x: (x - 1).square().sum(), lambda x: 9 * (x + 1).square().sum()]
    make = partial(torch.optim.AdamW, lr=0.01, weight_decay=0)
    assert federate(lrl.SharedAdam(), losses, [0.5] * 2, 80, 10, make)[0].tolist() == pytest.approx(
        [-0.8] * 10, abs=0.05
    )
    assert federate(lrl.FedAvg(), losses, [0.5] * 2, 80, 10, make)[0].mean() > -0.4


@pytest.mark.parametrize(
    "inner, arguments",
    [
        (algorithm, {"participation": 0.67, "average_targets": True}),
        (partial(algorithm, lrl.TD3), {"private": ["critics"], "fine_tune_frames": 8}),
    ],
)
def test_it_resumes_exactly(inner, arguments):
    def run(rule=lrl.SharedAdam, **trainer):
        return fit(lrl.Federated(inner(), 3, merge_rule=rule(), **arguments), pendulums((7, 10, 13)), **trainer)

    run(default_root_dir="run", max_steps=2)
    whole = run()
    assert same_weights(run(ckpt_path=LAST), whole)
    assert not same_weights(whole, run(lrl.FedAvg))


@pytest.mark.parametrize(
    "inner, share",
    [
        (partial(algorithm, tau=0.5), 1 - 0.5**3),
        (partial(algorithm, lrl.TD3, tau=0.5), 1 - 0.5**2),
        (partial(algorithm, target_interval=3), 1),
        (partial(algorithm, target_interval=4), 0),
    ],
)
def test_all_clients_targets_trail_the_merged_weights(inner, share):
    first = []
    watch = BeforeMerge(1, lambda: first.append(vector(model.critics)))
    model = lrl.Federated(inner(), 3, merge_rule=lrl.SharedAdam())
    fit(model, max_steps=1, callbacks=[watch])
    assert not torch.equal(first[0], vector(model.critics))
    for each in (model, *client_models(model)):
        torch.testing.assert_close(vector(each.targets["critics"]), first[0].lerp(vector(model.critics), share))


def test_a_process_sends_three_numbers_for_each_parameter_however_many_clients_it_has(monkeypatch):
    sent = []
    monkeypatch.setattr(World, "sum", lambda world, values: sent.append(values.numel()) or values)
    federate(lrl.SharedAdam(), [torch.sum] * 5, [0.2] * 5, 1, 10)
    assert sent == [3 * 10 + 6 * 2]


def test_ppo_merges_between_a_rollouts_updates_and_resumes_there():
    def run(**trainer):
        return fit(lrl.Federated(ppo(), 3, merge_rule=lrl.SharedAdam()), pendulums(num_envs=1), **trainer)

    assert run(default_root_dir="run", max_steps=2).updates == 2 * 6
    whole = run()
    assert (whole.roster.merges, whole.updates) == (7, 2 * 20)
    assert same_weights(run(ckpt_path=LAST), whole)


def test_ppos_last_shared_rollout_is_merged_to_its_end():
    model = lrl.Federated(ppo(), 1, merge_rule=lrl.SharedAdam(), fine_tune_frames=8)
    assert fit(model, pendulums(num_envs=1)).roster.merges == 16


def test_a_ppo_client_that_returns_collects_anew_before_it_updates():
    def run(left_out, rounds, ckpt_path=LAST):
        model = lrl.Federated(ppo(), 1, merge_rule=lrl.SharedAdam())
        return fit(model, pendulums(num_envs=1, left_out=left_out), ckpt_path, default_root_dir="run", max_steps=rounds)

    run([], 1, None)
    run([1], 8)
    assert [client.frames for client in client_models(run([], 9))] == [24, 24]


def test_a_client_that_joins_starts_with_the_shared_adam():
    def federation(**arguments):
        return lrl.Federated(algorithm(), 3, merge_rule=lrl.SharedAdam(), **arguments)

    fit(federation(), default_root_dir="run", max_steps=2)
    shutil.copytree("run", "copy")
    model = fit(federation(), pendulums((8, 12, 10)), ckpt_path=LAST, max_steps=3)
    own_updates = model.updates - 2 * 9
    assert {own["step"].item() for own in model.clients[2].optimizer.state.values()} == {6 + own_updates}
    wider = fit(federation(average_targets=True), ckpt_path="copy/checkpoints/last.ckpt")
    assert len(wider.merge_state["exp_avg"]) == 2 * len(model.merge_state["exp_avg"])


@pytest.mark.parametrize("optimizer", [partial(torch.optim.SGD), partial(torch.optim.Adam, amsgrad=True)])
def test_another_optimiser_is_refused(optimizer):
    with pytest.raises(lrl.UsageError, match=r"SharedAdam .*(SGD|amsgrad).*FedAvg"):
        fit(lrl.Federated(algorithm(), merge_rule=lrl.SharedAdam()).use_optimizer(optimizer))
