"""A graph's matrix products are torch's, whatever the shapes and the strides."""

from itertools import product

import pytest
import torch

from lightning_rl.compile import inductor, products

SHAPES = [(1, 1, 1), (1, 67, 5), (7, 257, 1), (67, 131, 71), (3, 5000, 2), (1031, 130, 67), (20, 500, 300), (4, 0, 3)]


def whole_numbers(*shape):
    """Their products are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def by_columns(*shape):
    return whole_numbers(*shape[:-2], shape[-1], shape[-2]).mT


def count_products(work, inputs):
    graph = inductor.trace(lambda: [work(*inputs)], inputs)
    return len(graph.graph.find_nodes(op="call_function", target=products.OPERATOR))


@pytest.mark.slow
def test_built_products_are_exact_on_one_thread_and_on_several(tmp_path):
    pairs = [
        (first(rows, depth), second(depth, columns))
        for rows, depth, columns in SHAPES
        for first, second in product([whole_numbers, by_columns], repeat=2)
    ]
    pairs += [(make(5, 70, 130), make(5, 130, 66)) for make in (whole_numbers, by_columns)]
    pairs.append((by_columns(2, 9, 3), whole_numbers(2, 3, 1)))
    pairs.append((whole_numbers(16, 32)[:, ::2], by_columns(32, 16)[1:17]))
    pairs.append((whole_numbers(1, 16).expand(16, 16), whole_numbers(16, 32)[:, 1:17]))
    inputs = [side for pair in pairs for side in pair]
    before = torch.get_num_threads()
    torch.set_num_threads(3)  # Small products still take one.
    try:
        traced = inductor.trace(lambda: [left @ right for left, right in pairs], inputs)
        found = len(traced.graph.find_nodes(op="call_function", target=products.OPERATOR))
        results = inductor.for_cpu(traced, inputs, tmp_path / "graph")(inputs)
    finally:
        torch.set_num_threads(before)
    assert len(traced.graph.find_nodes(op="call_function", target=products.OPERATOR)) == found  # None was given back.
    for result, (left, right) in zip(results, pairs, strict=True):
        assert torch.equal(result, left @ right)


@pytest.mark.skipif(not products.available(), reason="needs oneDNN's small kernels")
def test_only_float32_products_take_the_small_kernels(monkeypatch):
    left = torch.ones(32, 32)
    assert count_products(torch.mm, [left, left.clone()]) == 1
    assert count_products(torch.mm, [left.double(), left.double()]) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert count_products(torch.mm, [left, left.clone()]) == 0
    monkeypatch.setattr(products, "available", lambda: False)
    assert count_products(torch.mm, [left, left.clone()]) == 0


@pytest.mark.skipif(not products.available(), reason="needs oneDNN's small kernels")
@pytest.mark.parametrize(("vectors", "takes_large_ones"), [("AVX2", False), ("AVX512", True)])
def test_large_products_take_the_small_kernels_only_with_wide_vectors(vectors, takes_large_ones, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    assert products.suits(torch.ones(256, 256), torch.ones(256, 256))
    assert products.suits(torch.ones(257, 256), torch.ones(256, 256)) == takes_large_ones


def test_products_can_be_given_back_to_the_usual_kernels():
    inputs = [whole_numbers(8, 8), whole_numbers(8, 8)]
    graph = inductor.trace(lambda: [inputs[0] @ inputs[1]], inputs)
    assert products.give_back(graph) == products.available()
    assert "torch.ops.lightning_rl" not in graph.code
    assert torch.equal(graph(*inputs)[0], inputs[0] @ inputs[1])
