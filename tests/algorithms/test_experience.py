"""A replay algorithm's `Experience`, and the ways in which a subclass reaches it."""

import copy
from pathlib import Path

import pytest
import torch

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults
from lightning_rl.data.learner import Run
from lightning_rl.distributed import World
from lightning_rl.replay.experience import Experience, Pace, ReplaySettings
from lightning_rl.replay.sampler import Sampler, Window
from tests import runs, toys


def rollouts():
    """Return the spaces and the rollouts of a tiny run. Each has 8 frames."""
    kept = []

    class Keeping(lrl.DDPG):
        def observe(self, rollout):
            kept.append(rollout.clone())

    model = runs.replaying(Keeping)
    runs.fit(model)
    return model.spaces, kept


def test_it_stores_earns_updates_samples_and_is_restored_with_no_algorithm():
    spaces, stored = rollouts()

    def empty():
        settings = ReplaySettings(spaces, Window(gamma=0.9), memories={}, batch_size=5, replay_size=100)
        pace = Pace(updates_per_frame=0.5, prefill=12, ranks=1, total=None)
        return Experience(settings, pace, Run(num_envs=2), rollout_steps=4, device=torch.device("cpu"))

    experience = empty()
    assert [experience.add(rollout) for rollout in stored[:3]] == [0, 2, 4]
    restored = empty()
    assert restored.load_states([experience.state_dict()], World())
    batch = experience.sample()
    assert batch.shape == (5,) and (batch == restored.sample()).all()


def test_batches_and_priorities_go_through_an_overridden_sampler():
    priorities = []

    class Unpaid(Sampler):
        def __init__(self, source):
            self.source = source

        def draw(self, count, rng, beta=1.0):
            return self.source.draw(count, rng, beta) | {("next", "reward"): torch.zeros(count, 1)}

        def set_priorities(self, index, values):
            priorities.append(values)

    class Wrapping(lrl.SAC):
        @property
        def sampler(self):
            return Unpaid(super().sampler)

    model = runs.replaying(Wrapping, prioritized=True)
    watch = runs.Watch(lambda trainer, model, batch: batch["next", "reward"])
    runs.fit(model, callbacks=[watch])
    assert not torch.cat(watch.seen).any() and len(priorities) == model.updates


def test_a_copy_has_the_counters_and_none_of_the_steps():
    model = runs.replaying()
    runs.fit(model)
    twin = copy.deepcopy(model)
    assert twin.experience.replay is None and model.experience.replay.filled
    assert twin.counters() == {"prefill_frames": 18, "epsilon_frames": 14, "from_log": False, "stored_frames": 72}


@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.DQN])
def test_a_subclass_that_only_calls_super_learns_the_same(algorithm):
    class Passing(algorithm):
        def prepare(self, rollout):
            return super().prepare(rollout)

    models = [runs.replaying(algorithm)]
    models.append(Passing(**models[0].arguments))
    for model in models:
        runs.fit(model, runs.data(toys.Counting))
    assert toys.same_weights(*models)


def test_a_replay_folder_that_is_a_url_is_refused():
    with pytest.raises(lrl.UsageError, match=r"replay_folder must be on a local disk.*Give a local folder"):
        runs.fit(runs.replaying(replay_storage="memmap", replay_folder="memory://runs/replay"))
    assert not Path("memory:").exists()


@pytest.mark.parametrize(
    ("algorithm", "of_siblings"),
    [
        (lrl.DDPG, {"actor_interval", "target_noise_std", "temperature"}),
        (lrl.TD3BC, {"output_penalty", "atoms"}),
        (lrl.SAC, {"noise", "noise_std", "ou_theta", "output_penalty", "actor_interval"}),
        (lrl.XQC, {"learn_temperature", "noise"}),
        (lrl.IQL, {"temperature", "noise"}),
    ],
)
def test_a_shared_base_lends_no_argument_that_would_do_nothing(algorithm, of_siblings):
    names = argument_defaults(algorithm).keys()
    assert names >= argument_defaults(lrl.OffPolicyAlgorithm).keys() and not names & of_siblings
