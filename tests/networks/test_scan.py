"""The recurrent core inside a graph, against torch's own layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile import inductor, loops
from lightning_rl.networks.modes import TRACING
from tests.compiling import as_traced


def outputs_and_gradients(core, tracing, inputs, state, is_init):
    token = TRACING.set(tracing)
    try:
        results = core(inputs, state, is_init)
        loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)
        return [*results, *torch.autograd.grad(loss, [inputs, state, *core.parameters()])]
    finally:
        TRACING.reset(token)


def drawn(core, is_init):
    sizes = [(*is_init.shape[:2], 2), (len(is_init), core.state_size)]
    return *(torch.randn(size, requires_grad=True) for size in sizes), is_init


@pytest.mark.parametrize("kind", [lrl.GRU, lrl.LSTM])
@settings(max_examples=15)
@given(layers=st.integers(1, 2), resets=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_outputs_and_all_gradients_are_those_of_torchs_kernel(kind, layers, resets):
    core = kind(3, layers).build(2)
    for weights in core.parameters():
        torch.nn.init.normal_(weights)
    given = drawn(core, torch.tensor(resets).T[..., None])
    assert_close(*(outputs_and_gradients(core, on, *given) for on in (True, False)), atol=1e-4, rtol=1e-4)


def test_a_graph_does_not_grow_with_the_sequences():
    core = lrl.LSTM(3).build(2)
    trace = make_fx(lambda *given: outputs_and_gradients(core, True, *given))
    assert len({len(trace(*drawn(core, torch.zeros(2, n, 1, dtype=torch.bool))).graph.nodes) for n in (3, 30)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lrl.GRU, lrl.LSTM])
def test_a_graph_takes_each_step_through_a_small_graph_that_is_built_once(kind, monkeypatch, tmp_path):
    built = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(inductor, "has_compiler", lambda: True)
    monkeypatch.setattr(inductor, "for_cpu", lambda *given: built.append(given) or as_traced(*given))
    loops._loop_for.cache_clear()
    core = kind(3).build(2)
    example = drawn(core, torch.zeros(2, 5, 1, dtype=torch.bool))
    graph = make_fx(lambda *given: outputs_and_gradients(core, True, *given))(*example)
    assert not built
    for _ in range(2):
        given = drawn(core, torch.rand(2, 5, 1) < 0.3)
        with torch.no_grad():
            found = graph(*given)
        assert_close(found, outputs_and_gradients(core, False, *given), atol=1e-5, rtol=1e-4)
    loops._loop_for.cache_clear()
    assert len(built) == 2
