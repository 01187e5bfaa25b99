"""No episode's return leaves its client, and scoring leaves the clients' tensors where they are."""

from typing import ClassVar

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import lightning_rl as lrl
from lightning_rl.distributed import World
from lightning_rl.envs.episodes import Episode
from tests.algorithms.federated.tiny import LAST, algorithm, client_models, fit, pendulums, ppo
from tests.runs import ListLogger, Watch
from tests.toys import Aim


class Marked(Aim):
    """Pays a large number at the first step, so that an episode's return can be told wherever it turns up."""

    paid: ClassVar[list[float]] = []

    def reset(self, **kwargs):
        self.prize = None
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        first, self.prize = self.prize is None, float(self.np_random.uniform(1e3, 1e4))
        self.paid.extend([self.prize] * first)
        return observation, self.prize * first, *rest


def numbers(value):
    if isinstance(value, Episode):
        return value.returns.tolist()
    if isinstance(value, dict):
        return numbers(list(value.values()))
    if isinstance(value, list | tuple):
        return [number for each in value for number in numbers(each)]
    if isinstance(value, torch.Tensor):
        return value.flatten().tolist()
    return [value] if isinstance(value, float) else []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "interval", "eval_episodes"), [(algorithm, 1, 1), (algorithm, None, 2), (ppo, 200, 1), (ppo, 1, 2)]
)
def test_no_single_return_is_sent_logged_or_saved(make, interval, eval_episodes, monkeypatch):
    sent, gather, logger = [], World.gather, ListLogger()
    monkeypatch.setattr(Marked, "paid", [])
    monkeypatch.setattr(World, "gather", lambda world, own: sent.append((world, own)) or gather(world, own))
    sizes = {"num_envs": 1, "total_frames": 64, "frames_per_epoch": 8, "eval_episodes": eval_episodes}
    data = lrl.FederatedDataModule([Marked] * 2, env_kwargs={"length": 9}, seed=0, **sizes)
    watch = Watch(lambda trainer, *_: dict(trainer.callback_metrics))
    model = lrl.Federated(make(), interval, log_clients=True)
    fit(model, data, default_root_dir="run", logger=logger, log_every_n_steps=1, callbacks=[watch])
    sent = [own for world, own in sent if world is data.world]  # A client is a world of its own.
    told = torch.tensor(numbers([sent, logger.rows, watch.seen, torch.load(LAST)]))
    assert not torch.isclose(told[:, None], torch.tensor(Marked.paid), rtol=1e-6).any()

    returns, means = [score for score, _ in model.clients[0].episodes], logger.curve("train/return/client_0")
    groups = [returns] if len(means) == 1 else [returns[:3], returns[3:6]]
    assert list(means.values()) == pytest.approx([sum(group) / len(group) for group in groups])


def test_a_callback_can_follow_the_training_return_before_there_is_one():
    stopping = EarlyStopping("train/return", mode="max", patience=9, check_on_train_epoch_end=True)
    model = fit(data=pendulums(frames_per_epoch=4, max_episode_steps=12), callbacks=[stopping])
    returns = [score for client in model.clients.values() for score, _ in client.episodes]
    assert stopping.best_score.item() == pytest.approx(sum(returns) / 6)


@pytest.mark.parametrize("private", [["critics"], []])
def test_scoring_does_not_move_a_recurrent_layers_weights(private, monkeypatch):
    def flatten_as_cuda_does(layer):
        for weights in layer.parameters():
            weights.data = weights.data.clone()

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_cuda_does)
    watch = Watch(lambda _, model, __: [x.data for each in (model, *client_models(model)) for x in each.parameters()])
    fit(lrl.Federated(algorithm(actor=lrl.GRU(4)), 3, private=private), callbacks=[watch])
    assert len(watch.evaluated) == 2
    assert [x.data_ptr() for x in watch.seen[0]] == [x.data_ptr() for x in watch.seen[-1]]
