"""A policy as one graph that runs without this library: `torch.export` or ONNX."""

import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_rl.errors import UsageError, import_extra
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy.actors import Actors
from lightning_rl.policy.graph import GroupGraph

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


class PolicyGraph(nn.Module):
    """Every group's graph, with flat arguments and results. With many agents a name starts with its group's."""

    def __init__(self, actors: Actors, batch_size: int) -> None:
        super().__init__()
        frozen = copy_modules(actors).cpu().requires_grad_(False)
        graphs = [GroupGraph(actor) for actor in frozen]
        self.graphs: Any = nn.ModuleList(graphs)
        self.examples = [graph.examples(batch_size) for graph in graphs]
        self.own_names = [list(each) for each in self.examples]
        self.eval()

    def named(self, each: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Join the groups' tensors under the graph's names."""
        pairs = zip(self.graphs, each, strict=True)
        return {"_".join(graph.group.key(name)): value for graph, own in pairs for name, value in own.items()}

    def by_group(self, *inputs: Tensor) -> list[dict[str, Tensor]]:
        """Return each group's outputs."""
        values = iter(inputs)
        return [
            graph({name: next(values) for name in names})
            for graph, names in zip(self.graphs, self.own_names, strict=True)
        ]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(value for own in self.by_group(*inputs) for value in own.values())


def export_policy(model: "Algorithm", path: str | Path, batch_size: int = 1) -> dict[str, Any]:
    """Write a model's deterministic policy to an .onnx or a .pt2 file, and return a description of its interface.

    The description is also stored in the file, under "lightning_rl": in ONNX's metadata, or as an extra file.
    """
    path = Path(path)
    if path.suffix not in (".onnx", ".pt2"):
        raise UsageError(f"{path} must end in .onnx, or in .pt2 for torch.export.")
    if path.suffix == ".onnx":
        import_extra("onnxscript", "export")
        asks_for_torchvision = logging.getLogger("torch.onnx._internal.exporter._registration")
        asks_for_torchvision.setLevel(logging.ERROR)
    graph = PolicyGraph(model.policy().actors, batch_size)
    inputs = graph.named(graph.examples)
    outputs = graph.named(graph.by_group(*inputs.values()))
    interface = {
        "inputs": _describe(inputs),
        "outputs": _describe(outputs),
        "agents": {group.name: list(group.agents) for group in model.spaces.groups if group.agents},
        "defaults": {name: value for actor in graph.graphs for name, value in actor.actor.settings.items()},
        "action_repeat": model.spaces.action_repeat,
    }
    group = model.spaces.groups[0]
    if columns := {
        name: list(x.columns)
        for name, x in (("observation", group.observation[0]), ("action", group.action))
        if x.columns
    }:
        interface["columns"] = columns
    if categories := {name: list(words) for x in (group.observation[0], group.action) for name, words in x.categories}:
        interface["categories"] = categories
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.export.export(graph, tuple(inputs.values()))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would put this machine's paths in the file.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".pt2":
                torch.export.save(program, path, extra_files={"lightning_rl": json.dumps(interface)})
            else:
                onnx: Any = torch.onnx.export(
                    program, input_names=list(inputs), output_names=list(outputs), verbose=False
                )
                onnx.model.metadata_props["lightning_rl"] = json.dumps(interface)
                onnx.save(path, external_data=False)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return {"path": str(path), **interface}


def _describe(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in tensors.items()
    }
