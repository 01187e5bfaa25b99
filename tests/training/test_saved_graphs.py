"""A run takes the graph that an earlier one built, and never one that is stale or damaged."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.optim import compiled, saved_graphs
from lightning_rl.optim.fingerprint import fingerprint
from tests import runs, toys
from tests.training.test_compiled import MODELS, as_traced, fit

WEIGHT = 1.0


class Weighted(lrl.DQN):
    def loss(self, batch):
        return super().loss(batch) + WEIGHT * self.actors[0].tower.head.bias.sum()


@pytest.mark.filterwarnings("error:compile=True is ignored")
def test_a_graph_serves_other_seeds_but_not_an_edited_loss_and_not_when_it_is_damaged(monkeypatch):
    traces, make_fx = [], compiled.make_fx
    monkeypatch.setattr(compiled, "make_fx", lambda *given: traces.append(given) or make_fx(*given))

    def traces_of_a_run(seed):
        models, before = [Weighted(lrl.MLP([]), batch_size=4, compile=on) for on in (False, True)], len(traces)
        for model in models:
            runs.fit(model, runs.data(toys.Match, seed=seed, total_frames=24))
        assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)
        return len(traces) - before

    assert [traces_of_a_run(0), traces_of_a_run(1)] == [1, 0]
    (file,) = saved_graphs.folder().glob("*/*.graph")
    file.write_bytes(file.read_bytes()[:-9] + b"different")
    assert [traces_of_a_run(0), traces_of_a_run(0)] == [1, 0]
    monkeypatch.setitem(globals(), "WEIGHT", -1.0)
    monkeypatch.setattr(compiled, "_optimize", as_traced)
    assert traces_of_a_run(0) == 1


@pytest.mark.parametrize("name", ["ppo-beta-lstm", "td3", "sac", "maddpg", "vdn"])
def test_an_algorithms_graphs_have_the_same_names_whatever_the_seed(name, monkeypatch):
    names = []
    monkeypatch.setattr(compiled, "_optimize", as_traced)
    monkeypatch.setattr(compiled, "saved_or_built", lambda name, build: names[-1].append(name()) or build())
    for seed in (0, 1):
        names.append([])
        fit(MODELS[name][0](compile=True), MODELS[name][1], max_steps=2, seed=seed)
    assert names[0] == names[1] and all(names[0])


def test_a_fingerprint_follows_operations_numbers_sources_and_shapes_but_not_the_inputs_values():
    def of(work, size=2):
        return fingerprint(lambda a, b: [work(a, b)], list(torch.randn(2, size)))

    works = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a + b,
        lambda a, b: a.add(b, alpha=2),
        lambda a, b: a * 2,
        lambda a, b: a * 2.0000001,
        lambda a, b: a * torch.tensor([1.0, 2.0]),
        lambda a, b: a * torch.tensor([1.0, 3.0]),
        lambda a, b: (a - b, a)[1],
    ]
    names = [of(work) for work in works]
    assert names == [of(work) for work in works] and len({*names, of(works[0], size=3), None}) == len(works) + 2
    assert of(partial(lambda outside, a, b: a * outside, torch.ones(2))) is None


def test_work_that_differs_from_its_first_run_is_not_saved():
    class Built(torch._inductor.CompiledArtifact):
        __call__ = None

        def save(self, path):
            pytest.fail("It was saved.")

    graph = Built(None, None)
    assert saved_graphs.saved_or_built(partial(next, iter(["first", "second"])), lambda: graph) is graph
