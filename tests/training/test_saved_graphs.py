"""A run takes the graph that an earlier one built, and never one that is stale or damaged."""

import copy

import pytest
import torch
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile import cache, inductor, loops
from lightning_rl.compile.fingerprint import fingerprint
from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from tests import runs, toys
from tests.compiling import MODELS, as_traced, fit

pytestmark = pytest.mark.slow

WEIGHT = 1.0


class Weighted(lrl.DQN):
    def loss(self, batch):
        return super().loss(batch) + WEIGHT * self.actors[0].tower.head.bias.sum()


@pytest.mark.filterwarnings("error:compile=True is ignored")
def test_a_graph_serves_other_seeds_but_not_an_edited_loss_and_not_when_it_is_damaged(monkeypatch):
    traces, trace = [], inductor.trace
    monkeypatch.setattr(inductor, "trace", lambda *given: traces.append(given) or trace(*given))

    def traces_of_a_run(seed):
        models, before = [Weighted(lrl.MLP([]), batch_size=4, compile=on) for on in (False, True)], len(traces)
        for model in models:
            runs.fit(model, runs.data(toys.Match, seed=seed, total_frames=24))
        assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)
        return len(traces) - before

    assert [traces_of_a_run(0), traces_of_a_run(1)] == [3, 0]  # They act, store and update.
    file = min(cache.folder().glob("*/*.graph"), key=lambda file: file.stat().st_mtime)
    file.write_bytes(file.read_bytes()[:-9] + b"different")
    assert [traces_of_a_run(0), traces_of_a_run(0)] == [1, 0]
    monkeypatch.setitem(globals(), "WEIGHT", -1.0)
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    assert traces_of_a_run(0) == 1


@pytest.mark.parametrize("name", ["ppo-beta-lstm", "td3", "sac", "maddpg", "vdn"])
def test_an_algorithms_graphs_have_the_same_names_whatever_the_seed(name, monkeypatch):
    names = []
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    monkeypatch.setattr(cache, "saved", lambda name: names[-1].append(name))
    for seed in (0, 1):
        names.append([])
        loops._loop_for.cache_clear()
        fit(MODELS[name][0](compile=True), MODELS[name][1], max_steps=2, seed=seed)
    assert names[0] == names[1] and len(set(names[0])) >= 2


def test_processors_with_other_instructions_do_not_share_a_graph(monkeypatch):
    monkeypatch.setattr(cache, "saved", lambda checksum: None)
    built, own = [], dict(torch.cpu.get_capabilities())
    for other in ({}, {"num_logical_cores": 999}, {"avx512_bf16": not own.get("avx512_bf16")}):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda other=other: own | other)
        cache.saved_or_built("work", lambda file: file.touch())
        built.append(len(list(cache.folder().iterdir())))
    assert built == [1, 1, 2]


def test_a_fingerprint_follows_operations_numbers_sources_and_shapes_but_not_the_inputs_values():
    def of(work, size=2):
        inputs = list(torch.randn(2, size))
        return fingerprint(lambda: [work(*inputs)], inputs).checksum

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
    assert names == [of(work) for work in works] and len({*names, of(works[0], size=3)}) == len(works) + 1


def test_a_graph_follows_a_tensor_that_the_work_was_not_given_and_serves_another_in_its_place():
    def scaling_by(factor):
        return CheckedGraph(lambda inputs: [inputs[0] * factor], [torch.zeros(2)])

    first, second = torch.tensor([1.0, 2.0]), torch.tensor([5.0, 6.0])
    graphs = [scaling_by(first), scaling_by(second)]
    first += 2
    assert [graph([torch.ones(2)])[0].tolist() for graph in graphs] == [[3, 4], [5, 6]]
    assert len(list(cache.folder().glob("*/*.graph"))) == 1


def test_work_may_fill_a_cache_in_its_first_run_but_not_keep_changing(monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    kept = []

    def caching(inputs):
        kept[:] = kept or [torch.arange(2)]
        return [inputs[0] + kept[0]]

    def averaging(inputs):
        kept[0] = (kept[0] + inputs[0]) / 2
        return kept

    assert CheckedGraph(caching, [torch.zeros(2)])([torch.ones(2)])[0].tolist() == [1, 2]
    with pytest.raises(NotCompilableError, match="differs from one call to the next"):
        CheckedGraph(averaging, [torch.zeros(2)])


def test_a_really_compiled_graph_reads_dropouts_mask_after_it_is_drawn():
    layers = [torch.nn.LazyLinear(64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Dropout(0.2)]
    steps = {"observations": torch.randn(300, 2), "actions": torch.randn(300, 1), "rewards": torch.zeros(300)}
    steps = {name: values.numpy() for name, values in (steps | {"terminals": torch.arange(300) % 10 == 9}).items()}
    losses = []
    for compile in (False, True):
        torch.manual_seed(0)
        model = lrl.BC(actor=copy.deepcopy(torch.nn.Sequential(*layers)), compile=compile)
        fitter = runs.fit(model, lrl.TrajectoryDataModule(steps, seed=0), max_steps=5, limit_val_batches=0)
        losses.append(fitter.callback_metrics["loss/total"])
    assert "updating" in model.compiled_parts.in_use
    assert_close(*losses, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_graph_that_the_compiler_got_wrong_is_refused_and_leaves_no_trace(factor, monkeypatch):
    def wrongly(graph, inputs, file):
        def run(tensors):
            graph(*tensors)
            tensors[-1].mul_(factor)

        return run

    monkeypatch.setattr(inductor, "for_cpu", wrongly)
    total = torch.ones(2)
    with pytest.raises(NotCompilableError, match="does not give the eager results"):
        CheckedGraph(lambda inputs: [total.add_(inputs[0]) * 2], [torch.ones(2)])
    assert total.tolist() == [1, 1]
