"""Two passes that keep reads and writes in their order, where Inductor would silently give a wrong result."""

from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def keep_old_values(graph: Graph) -> None:
    """Put clones back where an input's old values are still needed, as in each example below.

    Inductor drops every clone, makes an `index_put` in place where it can, and ends a graph with a `copy_` into each
    changed input, in the inputs' order. An input that only `index_put`s write, as a replay's, is never cloned.
    """
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    final_values = {copy.args[0]: copy.args[1] for copy in copies}
    for write in graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, _, values, *_ = write.args
        if _base(values) is _base(target):  # a[rows] = a[:2].clone()
            _clone_argument(write, 2)
        if target in final_values and not _only_puts(final_values[target], write):  # a[rows] = b; a.copy_(a.flip(0))
            _clone_argument(write, 0)
    for copy in copies:
        if _base(copy.args[1]) in final_values.keys() - {copy.args[0]}:  # b.copy_(a); a.add_(1)
            _clone_argument(copy, 1)


def read_after_writes(nodes: list[Any]) -> list[Any]:
    """Tie each loop to the writes in place that it must follow, such as the one that draws dropout's mask.

    Without such a tie, Inductor forgets those writes when it reshapes a CPU's loop to join it with another.
    """
    from torch._inductor.dependencies import StarDep

    for node in nodes:
        for write in node.mutation_renames.values():
            if any(read.name == write for read in node.read_writes.reads):
                node.add_fake_dep(StarDep(write))
    return nodes


def _base(node: Any) -> Node:
    """Return the node whose memory this one may have. A view's or a write's is that of its first argument."""
    while node.args and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def _only_puts(last: Any, first: Node) -> bool:
    """Whether `last` comes from `first` by `index_put`s alone."""
    while last is not first and last.target is aten.index_put.default:
        last = last.args[0]
    return last is first


def _clone_argument(node: Node, place: int) -> None:
    """Clone it as soon as it exists, and so before anything overwrites it."""
    values: Any = node.args[place]
    following = values.next
    while following.op == "placeholder":
        following = following.next
    with node.graph.inserting_before(following):
        node.update_arg(place, node.graph.call_function(aten.clone.default, (values,)))
