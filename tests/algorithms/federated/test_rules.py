"""Merge rules, and what can be kept of each merge."""

import shutil
from functools import partial

import gymnasium as gym
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.distributed import World
from lightning_rl.federated import Contributions, FisherAvg, MergeRule
from lightning_rl.results.runs import EVENT_FILES, read_scalars
from tests.algorithms.federated.tiny import LAST, algorithm, client_models, fit, pendulums, vector
from tests.toys import RAW, same_weights


class Loud(gym.RewardWrapper):
    def reward(self, reward):
        return reward * (1000 if self.unwrapped.g > 10 else 1)


class Median(MergeRule):
    def merge(self, server, clients, state):
        return clients.stack().median(0).values


class Momentum(MergeRule):
    def __init__(self, kept=0.5):
        self.kept = kept

    def merge(self, server, clients, state):
        state["step"] = self.kept * state.get("step", 0) + clients.mean() - server
        return server + state["step"]


class Forgetful(MergeRule):
    def merge(self, server, clients, state):
        return server[:-1]


def test_fisher_weights_by_hand():
    def client(values, gradients, steps):
        weights = torch.nn.Parameter(torch.tensor(values))
        adam = torch.optim.AdamW([weights], lr=0)
        for _ in range(steps):
            weights.grad = torch.tensor(gradients)
            adam.step()
        return [weights], adam

    (one, first), (other, second) = client([1.0, 1, 1], [3.0, 0, 0], 1), client([5.0, 5, 5], [1.0, 2, 0], 7)
    clients = Contributions({0: 0.25, 1: 0.75}, {0: one, 1: other}, {0: first, 1: second}, one, World())
    expected = [(0.25 * 9 * 1 + 0.75 * 1 * 5) / (0.25 * 9 + 0.75 * 1), 5, 0.25 * 1 + 0.75 * 5]
    assert FisherAvg().merge(torch.zeros(3), clients, {}).tolist() == pytest.approx(expected, rel=1e-4)


def test_server_momentum_is_torchs_nesterov_step_on_the_way_to_the_mean():
    server, state, reference = torch.zeros(2), {}, torch.nn.Parameter(torch.zeros(2))
    sgd = torch.optim.SGD([reference], lr=1, momentum=0.5, nesterov=True)
    for moves in torch.tensor([[[1.0, 0], [3, 2]], [[0, 4], [0, 0]], [[-1, 1], [1, 1]]]):
        own = {number: [server + move] for number, move in enumerate(moves)}
        server = lrl.FedAvg(0.5).merge(
            server, Contributions({0: 0.5, 1: 0.5}, own, {0: sgd, 1: sgd}, [server], World()), state
        )
        reference.grad = -moves.mean(0)
        sgd.step()
        torch.testing.assert_close(server, reference.detach())


@pytest.mark.slow
def test_server_momentum_resumes_exactly_and_outlasts_a_change_of_what_is_merged():
    def federation(**arguments):
        return lrl.Federated(algorithm(), 3, merge_rule=FisherAvg(momentum=0.7), **arguments)

    fit(federation(), default_root_dir="run", max_steps=2)
    shutil.copytree("run", "copy")
    assert same_weights(fit(federation(), ckpt_path=LAST), whole := fit(federation()))
    assert not same_weights(whole, fit(lrl.Federated(algorithm(), 3, merge_rule=FisherAvg())))
    wider = fit(federation(average_targets=True), ckpt_path="copy/checkpoints/last.ckpt")
    assert len(wider.merge_state["velocity"]) == 2 * len(whole.merge_state["velocity"])


def test_fisher_weights_favour_the_client_with_the_larger_gradients():
    data = pendulums(wrappers=[Loud])
    quiet, loud = (vector(x.critics) for x in client_models(fit(lrl.Federated(algorithm(**RAW), None), data)))
    merged = vector(fit(lrl.Federated(algorithm(**RAW), 12, True, merge_rule=FisherAvg()), data).critics)
    assert (merged - loud).norm() < 0.05 * (merged - quiet).norm()
    with pytest.raises(lrl.UsageError, match="needs Adam or AdamW, not SGD"):
        fit(lrl.Federated(algorithm(), merge_rule=FisherAvg()).use_optimizer(partial(torch.optim.SGD)))


def test_a_users_rule_decides_the_merge():
    data = pendulums((7, 10, 13))
    alone = torch.stack(
        [vector(x.actors, x.critics) for x in client_models(fit(lrl.Federated(algorithm(), None), data))]
    )
    model = fit(lrl.Federated(algorithm(), 12, merge_rule=Median()), data)
    for each in (model, *client_models(model)):
        assert torch.equal(vector(each.actors, each.critics), alone.sort(0).values[1])


def test_a_rules_arguments_and_state_are_saved_with_the_run():
    def federation():
        return lrl.Federated(algorithm(), 3, merge_rule=Momentum(0.7))

    whole = fit(federation())
    assert not same_weights(whole, fit())
    fit(federation(), default_root_dir="run", max_steps=2)
    assert lrl.load_model(LAST).merge_rule.kept == 0.7
    assert same_weights(fit(federation(), ckpt_path=LAST), whole)


def test_a_rule_must_return_all_parameters():
    with pytest.raises(lrl.UsageError, match=r"Forgetful\.merge must return a vector of 90"):
        fit(lrl.Federated(algorithm(), 3, merge_rule=Forgetful()))


def test_the_server_is_kept_every_so_many_merges(tmp_path):
    fit(lrl.Federated(algorithm(), 2, keep_interval=2, fine_tune_frames=8), default_root_dir="run")
    first, second = sorted(tmp_path.glob("run/checkpoints/merges/*"))
    assert (first.name, second.name) == ("merge_000002.ckpt", "merge_000004.ckpt")
    assert same_weights(lrl.load_model(first).actors, fit(lrl.Federated(algorithm(), 2), max_steps=2).actors)


@pytest.mark.parametrize("wanted", [False, True])
def test_each_clients_metrics_can_be_logged(tmp_path, wanted):
    inner = algorithm(epsilon_start=0.9, epsilon_end=0.1, epsilon_frames=8)
    fit(lrl.Federated(inner, 3, log_clients=wanted), pendulums(max_episode_steps=4), default_root_dir="run")
    logged = {name: curve[40] for name, curve in read_scalars(list(tmp_path.glob(f"run/{EVENT_FILES}"))).items()}
    assert ("loss/critic/client_1" in logged) == ("train/replay_size/client_1" in logged) == wanted
    if wanted:
        first, second = logged["loss/critic/client_0"], logged["loss/critic/client_1"]
        assert first != second and logged["loss/critic"] == pytest.approx((first + second) / 2)
        assert logged["train/epsilon/client_1"] == pytest.approx(0.1)
        assert logged["train/replay_size/client_1"] >= 40
