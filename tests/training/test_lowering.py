"""What a graph holds in place of an operation gives that operation's results."""

import pytest
import torch

from lightning_rl.compile import inductor

SCANS = {
    "cumsum": lambda values, dim: [values.cumsum(dim)],
    "cumprod": lambda values, dim: [values.cumprod(dim)],
    "cummax": lambda values, dim: list(values.cummax(dim)),
}


def traced(work, *inputs):
    return inductor.trace(lambda: work(*inputs), list(inputs))


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64, torch.float64])
@pytest.mark.parametrize(("shape", "dim"), [((1, 1), 1), ((40, 7), -1), ((3, 9, 2), 0), ((2, 8), 1), ((0, 3), 1)])
def test_scans_are_exact(name, dtype, shape, dim):
    values = torch.randint(-2, 3, shape).to(dtype)
    graph = traced(lambda given: SCANS[name](given, dim), torch.zeros_like(values))
    assert_same(graph(values), SCANS[name](values, dim))
    lowered = dtype != torch.float64 and shape[dim] < 8 and (name, dtype) != ("cummax", torch.bool)
    assert (f"aten.{name}" not in graph.code) == lowered


@pytest.mark.parametrize("options", [{}, {"side": "right"}, {"right": True}, {"side": "left"}, {"out_int32": True}])
def test_a_search_of_a_short_list_is_exact(options):
    inputs = [torch.tensor([0, 2, 2, 5]), torch.arange(-1, 7).view(2, 4)]
    graph = traced(lambda ends, values: [torch.searchsorted(ends, values, **options)], *inputs)
    assert_same(graph(*inputs), [torch.searchsorted(*inputs, **options)])
    assert ("searchsorted" in graph.code) == ("out_int32" in options)


def test_tanh_is_right_within_rounding_at_any_size_and_saturates():
    sizes = torch.cat([torch.logspace(-30, 30, 1000), torch.linspace(0, 10, 100_000)])
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    graph = traced(lambda given: [given.tanh()], values)
    (found,) = graph(values)
    assert "aten.tanh" not in graph.code
    torch.testing.assert_close(found.double(), values.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)
    assert found[:-1].abs().max() == 1
    assert (found[values.abs() >= 9].abs() == 1).all()


def test_single_numbers_are_stacked_as_they_are():
    numbers = [torch.tensor(value) for value in (2.0, torch.inf, -0.5, torch.nan)]
    graph = traced(lambda *given: [torch.stack(given), torch.stack([given[0].long(), given[2]])], *numbers)
    expected = [torch.tensor([2.0, torch.inf, -0.5, torch.nan]), torch.tensor([2.0, -0.5])]
    torch.testing.assert_close(list(graph(*numbers)), expected, rtol=0, atol=0, equal_nan=True)
    assert graph.code.count("aten.stack") == 1
