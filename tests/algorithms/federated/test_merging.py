import os
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.precision import MixedPrecision

import lightning_rl as lrl
from lightning_rl.compile import inductor
from lightning_rl.functional.averaging import average
from tests.algorithms.federated.tiny import SHARED, algorithm, client_models, fit, pendulums, vector
from tests.compiling import as_traced
from tests.toys import Aim, same_weights, trainer


def test_average_by_hand():
    one, other = [torch.tensor([[1.0, 2.0]]), torch.tensor(4.0)], [torch.tensor([[5.0, -2.0]]), torch.tensor(0.0)]
    assert [part.tolist() for part in average(one, [(0.75, one), (0.25, other)])] == [[[2.0, 1.0]], 3.0]


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "targets"), [(None, False), ([1, 2, 5], True)])
def test_a_merge_is_the_mean_of_what_the_clients_learn_alone(weights, targets):
    data = pendulums((7, 10, 13))
    alone = client_models(fit(lrl.Federated(algorithm(), None), data))
    model = fit(lrl.Federated(algorithm(), 12, average_targets=targets, client_weights=weights), data)
    shares = [1 / 3] * 3 if weights is None else [1 / 8, 2 / 8, 5 / 8]

    def mean(vectors):
        assert not torch.allclose(vectors[0], vectors[1], atol=1e-5)
        return sum(share * each for share, each in zip(shares, vectors, strict=True))

    for merged in (model, *client_models(model)):
        torch.testing.assert_close(
            vector(merged.actors, merged.critics), mean([vector(x.actors, x.critics) for x in alone]), atol=1e-6, rtol=0
        )
    for merged, own in zip(client_models(model), alone, strict=True):
        expected = mean([vector(x.targets) for x in alone]) if targets else vector(own.targets)
        torch.testing.assert_close(vector(merged.targets), expected, atol=1e-6, rtol=0)
    moments = [client.optimizer.state_dict()["state"][0]["exp_avg"] for client in model.clients.values()]
    assert not torch.allclose(moments[0], moments[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "env", "arguments", "settings"),
    [
        (lrl.DDPG, "Pendulum-v1", {"schedule": "linear", "prioritized": True}, dict),
        (lrl.DDPG, "Pendulum-v1", {"actor": lrl.GRU(4), "critic": lrl.GRU(4), "sequence_length": 2}, dict),
        (lrl.TD3, "Pendulum-v1", {}, lambda: {"gradient_clip_val": 0.01}),
        (lrl.SAC, "Pendulum-v1", {}, lambda: {"accumulate_grad_batches": 2}),
        (lrl.DDPG, "Pendulum-v1", {}, lambda: {"precision": "bf16-mixed"}),
        (lrl.DDPG, "Pendulum-v1", {}, lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu"))}),
        (lrl.DQN, "CartPole-v1", {}, dict),
    ],
)
def test_one_client_equals_the_plain_algorithm(cls, env, arguments, settings):
    plain = fit(algorithm(cls, **arguments), lrl.RolloutDataModule(env, **SHARED), **settings())
    model = fit(lrl.Federated(algorithm(cls, **arguments), 3), lrl.FederatedDataModule([env], **SHARED), **settings())
    assert plain.updates >= 6
    assert same_weights(model.clients[0].model, plain)
    assert torch.equal(vector(model.actors), vector(plain.actors))


@pytest.mark.slow
def test_each_client_traces_its_own_update_and_it_sees_the_merges(monkeypatch):
    graphs = []
    monkeypatch.setattr(inductor, "for_cpu", lambda *given: graphs.append(given) or as_traced(*given))
    model, eager = fit(lrl.Federated(algorithm(compile=True), 3)), fit()
    assert len(graphs) == 6  # Each acts, stores and updates.
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=1e-5, rtol=0)


def test_without_merging_a_client_does_not_depend_on_the_others():
    def second(gravities, interval):
        return fit(lrl.Federated(algorithm(), interval), pendulums(gravities)).clients[1].model

    assert same_weights(second((8, 10), None), second((20, 10, 3), None))
    assert not same_weights(second((8, 10), 3), second((20, 10), 3))


def test_clients_with_one_env_have_their_own_experience():
    one, other = client_models(fit(lrl.Federated(algorithm(), None), pendulums((10, 10))))
    assert not same_weights(one, other)


def test_only_the_chosen_clients_train_and_count():
    rounds = []

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            self.before = [vector(each.actors) for each in client_models(model)]

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            first, second = chosen = batch["chosen"].tolist()
            mean = ((first + 1) * self.before[first] + (second + 1) * self.before[second]) / (first + second + 2)
            for each in (model, *client_models(model)):
                torch.testing.assert_close(vector(each.actors), mean)
            rounds.append((chosen, [each.updates for each in client_models(model)]))

    model = lrl.Federated(algorithm(), 3, participation=0.5, client_weights=[1, 2, 3, 4])
    fit(model, pendulums((7, 9, 11, 13)), callbacks=[Watch()])
    assert rounds[0][1] == [3 * (number in rounds[0][0]) for number in range(4)]
    assert (len(rounds), rounds[1][1], rounds[-1][1], model.frames) == (8, [3] * 4, [12] * 4, 160)
    assert len({tuple(chosen) for chosen, _ in rounds}) > 2


@pytest.mark.slow
def test_the_server_learns_what_its_clients_do():
    model = lrl.Federated(algorithm(actor=lrl.MLP((32,)), critic=lrl.MLP((64, 64)), batch_size=64, lr=5e-3), 10)
    fit(model, lrl.FederatedDataModule([Aim, Aim], total_frames=400, frames_per_epoch=400, seed=0, eval_episodes=50))
    assert model.trainer.callback_metrics["eval/return"] > -0.1  # Aiming at the centre scores -0.33.


def noted_pendulum(g):
    Path(f"made-{g}-{os.environ.get('LOCAL_RANK')}").touch()
    return gym.make("Pendulum-v1", g=g)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [lrl.FedAvg, lrl.SharedAdam])
def test_two_processes_equal_one_and_make_only_their_own_envs(tmp_path, rule):
    def run(folder, **settings):
        data = lrl.FederatedDataModule(noted_pendulum, [{"g": 7}, {"g": 10}, {"g": 13}], None, [{"g": 5}], **SHARED)
        model = lrl.Federated(algorithm(), 3, client_weights=[1, 2, 3], participation=0.67, merge_rule=rule())
        fitter = trainer(default_root_dir=tmp_path / folder, **settings)
        fitter.fit(model, data)
        files = sorted((tmp_path / folder).glob("checkpoints/clients/*.ckpt"))
        weights = [each.state_dict() for each in (model, *map(lrl.load_model, files))]
        return weights, {name: x for name, x in fitter.callback_metrics.items() if not name.startswith("time/")}

    two = run("two", devices=2, strategy="ddp_spawn" if torch.cuda.is_available() else "ddp_fork")
    made = {path.name for path in tmp_path.glob("made-*-[01]")}
    assert made == {"made-7-0", "made-13-0", "made-5-0", "made-10-1"}
    one = run("one")
    assert len(one[0]) == 4
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)
