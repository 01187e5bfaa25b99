"""A policy as one graph that runs without this library: `torch.export` or ONNX."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.checkpoints.protocols import Model
from lightning_rl.errors import UsageError, import_extra
from lightning_rl.files import Location, PathLike
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy import Policy
from lightning_rl.policy.actors import Actor, Actors
from lightning_rl.policy.graph import GroupGraph
from lightning_rl.tensors import Key, Tensors


def export_policy(
    model: Model | Policy, path: PathLike, batch_size: int = 1, agent: str | None = None
) -> dict[str, Any]:
    """Write a model's deterministic policy to an .onnx or a .pt2 file, and return a description of its interface.

    The description is also stored in the file, under "lightning_rl": in ONNX's metadata, or as an extra file.

    It lists the inputs and outputs, the order of named `columns` and of `categories`, and the env's `wrappers`, which
    the graph does not hold.

    | Input | Present | Meaning |
    |---|---|---|
    | `observation`, or `observation_KEY` | Always | Raw values: float32, int64 if discrete, or an image's own type |
    | `action_mask` | If trained with masks | True for each legal action, with all parts in one flat array |
    | `previous_reward`, `target_return` | For a Decision Transformer | The last reward, and the return to ask for |
    | `is_init` | With memory, a context or a frame stack | True at an episode's first step |
    | `state` | Likewise | Zero at first, and then the last `next_state` |

    The outputs are `action`, or `action_KEY` for each part, and `next_state` if there is a state. Nested keys are
    joined by `_`. Words go in as one-hot codes and come out as an index. Tensors are `[batch, ...]`. With many agents
    they are `[batch, agents, ...]`, and each name starts with its group's.

    Args:
        model: A model or a `Policy`.
        path: The file, whose suffix chooses the format.
        batch_size: The size of the leading axis, which is fixed.
        agent: With many agents, the one to export. Its inputs and outputs then have no agent axis.
    """
    path = Location(path)
    suffix = PurePath(path.name).suffix
    if suffix not in (".onnx", ".pt2"):
        raise UsageError(f"{path} must end in .onnx, or in .pt2 for torch.export.")
    if suffix == ".onnx":
        import_extra("onnxscript", "export")
        asks_for_torchvision = logging.getLogger("torch.onnx._internal.exporter._registration")
        asks_for_torchvision.setLevel(logging.ERROR)
    if agent is not None and agent not in model.spaces.agents:
        known = ", ".join(model.spaces.agents) or "one agent, so leave agent out"
        raise UsageError(f"The model has no agent {agent!r}. It has {known}.")
    policy = model if isinstance(model, Policy) else model.policy()
    graph = PolicyGraph(policy.actors, batch_size, agent)
    inputs, outputs = graph.interface()
    interface = {"inputs": _describe(inputs), "outputs": _describe(outputs)} | _describe_use(policy, agent)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.export.export(graph, tuple(inputs.values()))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would put this machine's paths in the file.
        try:
            with path.replacing() as draft, draft.open("wb") as file:
                if suffix == ".pt2":
                    torch.export.save(program, file, extra_files={"lightning_rl": json.dumps(interface)})
                else:
                    onnx: Any = torch.onnx.export(
                        program, input_names=list(inputs), output_names=list(outputs), verbose=False
                    )
                    onnx.model.metadata_props["lightning_rl"] = json.dumps(interface)
                    file.write(onnx.model_proto.SerializeToString())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return {"path": str(path), **interface}


def _describe_use(policy: Policy, agent: str | None) -> dict[str, Any]:
    """Return what the graph's caller needs to know beside its inputs and outputs."""
    spaces = policy.spaces
    use: dict[str, Any] = {
        "agents": {group.name: list(group.agents) for group in spaces.groups if group.agents and not agent},
        "defaults": {name: value for actor in policy.actors for name, value in actor.settings.items()},
        "action_repeat": spaces.action_repeat,
    }
    if policy.wrappers:
        use["wrappers"] = policy.wrappers
    if agent is not None:
        use["agent"] = agent
    roles = {"observation": spaces.groups[0].observation[0], "action": spaces.groups[0].action}
    if columns := {role: list(space.columns) for role, space in roles.items() if space.columns}:
        use["columns"] = columns
    if categories := {name: list(each) for space in roles.values() for name, each in space.categories}:
        use["categories"] = categories
    return use


def _describe(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in tensors.items()
    }


class AgentGraph(nn.Module):
    """One agent's part of its group's graph, with no agent axis."""

    def __init__(self, actor: Actor, agent: str) -> None:
        super().__init__()
        if actor.interchangeable:
            actor.group = replace(actor.group, agents=(agent,))
        self.graph = GroupGraph(actor)
        self.slot = actor.group.agents.index(agent)
        self.group = replace(actor.group, name="", agents=())

    def examples(self, batch_size: int) -> Tensors:
        """Return a valid first input."""
        return {name: values[:, self.slot].clone() for name, values in self.graph.examples(batch_size).items()}

    def forward(self, inputs: Tensors) -> Tensors:
        count = len(self.graph.group.agents)  # Agents do not see each other, so this one's inputs fill every place.
        outputs = self.graph({name: torch.stack([values] * count, 1) for name, values in inputs.items()})
        return {name: values[:, self.slot] for name, values in outputs.items()}


class PolicyGraph(nn.Module):
    """Every group's graph, with flat arguments and results. With many agents a name starts with its group's.

    Args:
        agent: The one agent to act for, as if it were alone.
    """

    def __init__(self, actors: Actors, batch_size: int, agent: str | None = None) -> None:
        super().__init__()
        frozen = copy_modules(actors).cpu().requires_grad_(False)
        graphs: list[GroupGraph | AgentGraph] = [
            GroupGraph(actor) if agent is None else AgentGraph(actor, agent)
            for actor in frozen
            if agent is None or agent in actor.group.agents
        ]
        self.graphs: Any = nn.ModuleList(graphs)
        self.examples = [graph.examples(batch_size) for graph in graphs]
        self.own_keys = [list(each) for each in self.examples]
        self.eval()

    def interface(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return a valid first input and its output, by name. No name stands for two tensors."""
        inputs = self._joined(self.examples)
        outputs = self._joined(self.by_group(*(value for _, value in inputs)))
        taken: dict[str, Key] = {}
        for key, _ in (*inputs, *outputs):
            name = "_".join(key)
            if name in taken:
                raise UsageError(
                    f"Two of the graph's tensors would be called {name!r}: {taken[name]} and {key}. Rename one of "
                    "those parts in the env, and train again."
                )
            taken[name] = key
        return {"_".join(key): x for key, x in inputs}, {"_".join(key): x for key, x in outputs}

    def _joined(self, each: list[Tensors]) -> list[tuple[Key, Tensor]]:
        pairs = zip(self.graphs, each, strict=True)
        return [((*graph.group.key(), *key), value) for graph, own in pairs for key, value in own.items()]

    def by_group(self, *inputs: Tensor) -> list[Tensors]:
        """Return each group's outputs."""
        values = iter(inputs)
        pairs = zip(self.graphs, self.own_keys, strict=True)
        return [graph({key: next(values) for key in keys}) for graph, keys in pairs]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(value for own in self.by_group(*inputs) for value in own.values())
