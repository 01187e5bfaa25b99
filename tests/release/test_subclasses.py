"""Subclasses written against the public members of release 0.1 still train. The classes here never change."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import lightning_rl as lrl
from lightning_rl.policy import Actors, NetworkActor, StochasticActor
from tests import runs, toys


class EpsilonGreedy(NetworkActor):
    def __init__(self, group, network, **options):
        super().__init__(group, network, group.action.width, **options)
        self.register_buffer("epsilon", torch.zeros(()))

    def choose(self, outputs, step, explore):
        action = outputs.argmax(-1, keepdim=True)
        if explore:
            random = torch.randint_like(action, outputs.shape[-1])
            action = torch.where(torch.rand(action.shape) < self.epsilon, random, action)
        return {"action": action}


class Trailing(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.network, self.sources = copy.deepcopy(source).requires_grad_(False), list(source.parameters())

    @torch.no_grad()
    def follow(self, share):
        for own, theirs in zip(self.network.parameters(), self.sources, strict=True):
            own.lerp_(theirs, share)


class QLearning(lrl.OffPolicyAlgorithm):
    """Q-learning, beside an estimate of the mean reward that sits out every second update."""

    action_kinds = ("discrete",)

    def build_networks(self, spaces):
        self.actors = Actors(EpsilonGreedy(group, lrl.MLP([16]), **self.actor_options) for group in spaces.groups)
        self.targets = nn.ModuleDict({"critic": Trailing(self.actors[0].tower)})
        self.mean_reward = nn.Parameter(torch.zeros(()))

    def parameter_groups(self):
        return {"critic": (self.actors.parameters(), self.lr), "reward": ([self.mean_reward], self.lr)}

    @property
    def resting(self):
        return ("reward",) if self.updates % 2 else ()

    def loss(self, batch):
        reader, outcome, mask = self.reader(batch, self.actors.encode), batch["next"], batch.get("mask", None)
        value = reader.outputs(self.actors[0].tower, 0, "actor_state").gather(-1, batch["action"])
        with torch.no_grad():
            following = reader.outputs(self.targets["critic"].network, 0, "actor_state", "next")
            target = outcome["reward"] + outcome["discount"] * following.amax(-1, keepdim=True)
        loss = self.weighted_mean((value - target).square(), mask, batch)
        self.record({"loss/critic": loss})
        self.record_errors([(value, target, mask)])
        return loss + (self.mean_reward - outcome["reward"]).square().mean()


def test_a_replay_algorithm_learns():
    sizes = {"batch_size": 16, "prefill_frames": 40, "rollout_steps": 8, "updates_per_frame": 0.5}
    model = QLearning(lr=2e-2, gamma=0.5, tau=0.2, prioritized=True, epsilon_start=1.0, epsilon_end=0.3, **sizes)
    watch = runs.Watch(lambda trainer, model, batch: (model.mean_reward.item(), batch["weight"].std().item()))
    trainer = runs.fit(model, runs.data(toys.Match, total_frames=200, frames_per_epoch=200), callbacks=[watch])

    assert (model.frames, model.updates) == (208, 84)
    assert trainer.callback_metrics["eval/return"] == 7 and "loss/critic" in trainer.callback_metrics
    estimates, spreads = zip(*watch.seen, strict=True)
    moves = np.diff(estimates)
    assert moves[::2].all() and not moves[1::2].any(), "A resting group must stay still, and only then."
    assert spreads[0] == 0 < spreads[-1], "The recorded errors must become priorities."
    pairs = zip(model.targets["critic"].network.parameters(), model.actors[0].tower.parameters(), strict=True)
    assert 0 < max((trailing - own).abs().max() for trailing, own in pairs) < 0.1


class Imitation(lrl.OfflineAlgorithm):
    context_length = 2
    uses_returns = True

    def build_networks(self, spaces):
        self.actors = Actors([StochasticActor(spaces.groups[0], lrl.MLP([16]))])

    def adapt(self, split):
        self.adapted = True

    def loss(self, batch):
        self.shapes = {key: batch[key].shape[:2] for key in ("observation", "action", "timestep", "return_to_go")}
        (inputs,) = self.actors.encode(batch)
        return self.action_loss(self.actors[0].distribution(inputs, batch), batch)

    def figures(self, episodes, data):
        return super().figures(episodes, data) | {"episodes": len(episodes)}


def test_an_offline_algorithm_learns():
    cues = np.random.default_rng(0).integers(2, 5, (12, 8))
    episodes = [{"observations": each, "actions": each[:-1] - 3, "rewards": np.ones(7)} for each in cues]
    data = lrl.TrajectoryDataModule(episodes, lambda: toys.Match(7), updates_per_epoch=30, eval_episodes=3, seed=0)
    model = Imitation(batch_size=8, lr=3e-2)
    metrics = runs.fit(model, data, root="run", max_steps=30).callback_metrics

    assert model.adapted and model.updates == 30 and set(model.shapes.values()) == {(8, 2)}
    assert (metrics["eval/return"], metrics["eval/episodes"]) == (7, 3) and metrics["train/accuracy"] > 0.5
    assert [lrl.load_policy(runs.LAST)(cue) for cue in (2, 3, 4)] == [-1, 0, 1]


class Hooked(lrl.PPO):
    """PPO with one more weight, plain gradient descent and its own clipping, which counts the calls of its hooks."""

    def __init__(self, limit=0.5, **kwargs):
        super().__init__(**kwargs)
        self.limit, self.calls = limit, Counter()

    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.extra = nn.Parameter(torch.zeros(()))

    def parameter_groups(self):
        self.calls["parameter_groups"] += 1
        return super().parameter_groups() | {"extra": ([self.extra], 0.1)}

    def make_optimizer(self, fused=True):
        self.calls["make_optimizer"] += 1
        groups = super().make_optimizer(fused).param_groups
        return torch.optim.SGD([{key: group[key] for key in ("name", "params", "lr")} for group in groups])

    def clipping(self):
        self.calls["clipping"] += 1
        return self.limit, True

    def clip_groups(self, optimizer, check=True):
        self.calls["clip_groups"] += 1
        super().clip_groups(optimizer, check)

    def start_afresh(self):
        self.calls["start_afresh"] += 1
        super().start_afresh()

    def begin(self, run):
        self.calls["begin"] += 1
        super().begin(run)

    def rollout_size(self):
        self.calls["rollout_size"] += 1
        return super().rollout_size()

    def before_rollout(self):
        self.calls["before_rollout"] += 1
        super().before_rollout()

    def prepare(self, rollout):
        self.calls["prepare"] += 1
        return super().prepare(rollout)

    def batches(self, experience):
        self.calls["batches"] += 1
        yield from super().batches(experience)

    def loss(self, batch):
        self.calls["loss"] += 1
        self.record({"train/extra": self.extra})
        return super().loss(batch) - 100 * self.extra

    def finish_batch(self, batch, updated=True):
        self.calls["finish_batch"] += 1
        super().finish_batch(batch, updated)

    def after_batch(self, batch):
        self.calls["after_batch"] += "train/extra" in self.recorded
        super().after_batch(batch)

    def after_update(self):
        self.calls["after_update"] += 1
        assert self.updates == self.calls["after_update"]
        super().after_update()

    def score(self, data):
        self.calls["score"] += 1
        return super().score(data) | {"own": 1.0}

    def validation_figures(self, data):
        self.calls["validation_figures"] += 1
        return super().validation_figures(data) | {"own/figure": 2.0}


def test_every_hook_of_a_subclass_is_called_and_takes_effect():
    sizes = {"rollout_steps": 4, "batch_size": 4, "update_epochs": 2}
    model = Hooked(limit=0.25, actor=lrl.MLP([8]), critic=lrl.MLP([8]), schedule="constant", **sizes)
    trainer = runs.fit(model, root="run")

    exact = dict.fromkeys(["start_afresh", "begin"], 1) | dict.fromkeys(["score", "validation_figures"], 3)
    exact |= dict.fromkeys(["before_rollout", "prepare", "batches"], 9)
    exact |= dict.fromkeys(["loss", "clip_groups", "finish_batch", "after_batch", "after_update"], 36)
    assert {name: model.calls[name] for name in exact} == exact
    assert all(model.calls[name] for name in ("parameter_groups", "make_optimizer", "clipping", "rollout_size"))
    assert model.extra.item() == pytest.approx(36 * 0.1 * 0.25)  # Steps of SGD, at the group's rate, clipped by value.
    metrics = trainer.callback_metrics
    assert (metrics["eval/own"], metrics["own/figure"]) == (1, 2) and {"train/extra", "lr/extra"} <= metrics.keys()
    loaded = lrl.load_model(runs.LAST)
    assert (type(loaded), loaded.limit, loaded.extra.item()) == (Hooked, 0.25, model.extra.item())
