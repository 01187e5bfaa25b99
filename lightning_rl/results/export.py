"""A policy as one graph that runs without this library: `torch.export` or ONNX."""

import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.errors import UsageError, import_extra
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy.actors import Actor, Actors
from lightning_rl.spaces import Space
from lightning_rl.tensors import Tensors, nest

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


class GroupGraph(nn.Module):
    """One group's deterministic policy, from raw observations to actions in the env's units.

    All that it remembers (recurrent state, context, earlier frames) is one flat "state", which is zero at first.
    """

    def __init__(self, actor: Actor, batch_size: int) -> None:
        super().__init__()
        self.actor, self.group = actor, actor.group
        group, self.leading = actor.group, (batch_size, *actor.group.agent_shape)
        self.stacked = group.observation if group.frame_stack > 1 else ()
        self.memory = {name: size for name, size in actor.memory.items() if name != "noise"}
        self.sizes = [*self.memory.values(), *((group.frame_stack - 1) * part.size for part in self.stacked)]
        action = group.action
        for name, values in zip(
            ("low", "high", "centre", "half_width"), (*action.bounds, *action.scaling), strict=True
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def examples(self) -> dict[str, Tensor]:
        """Return a valid first input, by name."""
        inputs = {_part_name(part): self._lowest(part) for part in self.group.observation}
        if self.group.masked:
            inputs["action_mask"] = torch.ones(*self.leading, self.group.action.width, dtype=torch.bool)
        if self.actor.settings:
            inputs["previous_reward"] = torch.zeros(*self.leading, 1)
        inputs |= {name: torch.full((*self.leading, 1), float(value)) for name, value in self.actor.settings.items()}
        if self.sizes:
            inputs["is_init"] = torch.ones(*self.leading, 1, dtype=torch.bool)
            inputs["state"] = torch.zeros(*self.leading, sum(self.sizes))
        return inputs

    def _lowest(self, part: Space) -> Tensor:
        values = np.zeros(part.size) if part.continuous else part.bounds[0]
        return (
            torch.from_numpy(values.reshape(part.shape).astype(part.stored_dtype))
            .expand(*self.leading, *part.shape)
            .clone()
        )

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        step: Tensors = {(name,): value for name, value in inputs.items() if not name.startswith("observation")}
        step.setdefault(("is_init",), torch.zeros(*self.leading, 1, dtype=torch.bool))
        step["noise",] = torch.zeros(())
        held = list(inputs["state"].split(self.sizes, -1)) if self.sizes else []
        step |= {(name,): held.pop(0) for name in self.memory}
        frames = []
        for part in self.group.observation:
            values = inputs[_part_name(part)]
            if self.stacked:
                newest = values.reshape(*self.leading, part.size).float()
                older = torch.where(
                    step["is_init",], torch.cat([newest] * (self.group.frame_stack - 1), -1), held.pop(0)
                )
                stack = torch.cat([older, newest], -1)
                frames.append(stack[..., part.size :])
                values = stack.reshape(*self.leading, self.group.frame_stack, *part.shape).to(values.dtype)
            step[part.key("observation")] = values
        chosen = self.actor(nest(step), False)
        outputs = {"action": self._in_env_units(chosen["action"])}
        if self.sizes:
            outputs["next_state"] = torch.cat([*(chosen[name] for name in self.memory), *frames], -1)
        return outputs

    def _in_env_units(self, action: Tensor) -> Tensor:
        space, bounds = self.group.action, dict(self.named_buffers(recurse=False))
        if not space.continuous:
            action = action + bounds["low"].long()
        else:
            action = (bounds["centre"] + bounds["half_width"] * action).maximum(bounds["low"]).minimum(bounds["high"])
            action = action if space.dtype.startswith("float") else action.round().long()
        return action.reshape(*self.leading, *space.shape)


def _part_name(part: Space) -> str:
    return f"observation_{'_'.join(map(str, part.path))}" if part.path else "observation"


class PolicyGraph(nn.Module):
    """Every group's graph, with flat arguments and results. With many agents a name starts with its group's."""

    def __init__(self, actors: Actors, batch_size: int) -> None:
        super().__init__()
        frozen = copy_modules(actors).cpu().requires_grad_(False)
        graphs = [GroupGraph(actor, batch_size) for actor in frozen]
        self.graphs: Any = nn.ModuleList(graphs)
        self.own_names = [list(graph.examples()) for graph in graphs]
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
    inputs = graph.named([own.examples() for own in graph.graphs])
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
