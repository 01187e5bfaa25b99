"""A graph's matrix products are torch's, whatever the shapes and the strides."""

import pytest
import torch

from lightning_rl.compile import inductor, products

SHAPES = [(1, 1, 1), (1, 67, 5), (131, 1, 3), (7, 257, 1), (67, 131, 71), (3, 5000, 2), (1031, 130, 67), (4, 0, 3)]
SHAPES += [(150, 200, 3), (1100, 140, 23)]
LAYOUTS = {
    "rows": lambda whole: whole.contiguous(),
    "columns": lambda whole: whole.mT.contiguous().mT,
    "slice": lambda whole: torch.cat([whole, whole], -1)[..., 1 : whole.shape[-1] + 1],
    "spaced": lambda whole: whole.repeat_interleave(2, -1)[..., ::2],
    "repeated": lambda whole: whole[..., :1, :].expand_as(whole),
}


def whole_numbers(*shape):
    """Their products are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def count_products(work, inputs):
    graph = inductor.trace(lambda: [work(*inputs)], inputs)
    return len(graph.graph.find_nodes(op="call_function", target=products.product))


@pytest.mark.slow
def test_built_products_are_exact_on_one_thread_and_on_several(tmp_path):
    layouts = list(LAYOUTS.values())
    pairs = [
        (layout(whole_numbers(rows, depth)), layouts[(first + second) % 5](whole_numbers(depth, columns)))
        for first, (rows, depth, columns) in enumerate(SHAPES)
        for second, layout in enumerate(layouts)
    ]
    pairs += [(layout(whole_numbers(5, 70, 130)), layout(whole_numbers(5, 130, 66))) for layout in layouts]
    inputs = [side for pair in pairs for side in pair]
    traced = inductor.trace(lambda: [left @ right for left, right in pairs], inputs)
    graph = inductor.for_cpu(traced, inputs, tmp_path / "graph.pt2")
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            for result, (left, right) in zip(graph(inputs), pairs, strict=True):
                assert torch.equal(result, left @ right)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not products.available(), reason="needs oneDNN's small kernels")
def test_only_float32_products_take_the_small_kernels(monkeypatch):
    left = torch.ones(32, 32)
    assert count_products(torch.mm, [left, left.clone()]) == 1
    assert count_products(torch.mm, [left.double(), left.double()]) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert count_products(torch.mm, [left, left.clone()]) == 0
    monkeypatch.setattr(products, "available", lambda: False)
    assert count_products(torch.mm, [left, left.clone()]) == 0


def test_products_can_be_given_back_to_the_usual_kernels():
    inputs = [whole_numbers(8, 8), whole_numbers(8, 8)]
    graph = inductor.trace(lambda: [inputs[0] @ inputs[1]], inputs)
    assert products.give_back(graph) == products.available()
    assert "lightning_rl" not in graph.code
    assert torch.equal(graph(*inputs)[0], inputs[0] @ inputs[1])
