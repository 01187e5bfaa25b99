"""A trained policy as a `TensorDictModule`."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import OneHot, TensorSpec
from torchrl.envs import EnvBase

from lightning_rl.errors import UsageError
from lightning_rl.networks.encoder import one_hot
from lightning_rl.networks.given import copy_modules
from lightning_rl.networks.modes import full_precision
from lightning_rl.policy.actors import Actors
from lightning_rl.policy.graph import GroupGraph, part_key
from lightning_rl.spaces import Composite, Group, Space
from lightning_rl.spaces.composite import is_legal
from lightning_rl.state import State
from lightning_rl.tensors import Key, Tensors, move

# The entries of a TorchRL env's observation spec that are not observed.
BOOKKEEPING = {"action_mask", "mask", "info", "step_count", "is_init", "episode_reward", "traj_count"}
MEMORY = "policy_state"
_NOT_OBSERVED = BOOKKEEPING | {"done", "terminated", "truncated", "action", "reward", "next", "collector", MEMORY}


def for_spec(action: Tensor, space: Space, spec: TensorSpec, shape: tuple[int, ...]) -> Tensor:
    """Return actions in the env's units with the encoding and type of an action spec, in `shape`."""
    if isinstance(spec, OneHot):
        action = one_hot(action.reshape(-1, space.size), space.choices)
    return action.reshape(shape).to(spec.device, spec.dtype)


def as_key(key: str | Key) -> Key:
    """Return a TensorDict's key as a tuple."""
    return (key,) if isinstance(key, str) else tuple(key)


def _action_key(group: Group, leaf: Space) -> Key:
    """Return where a part of the action is written, unless an env's spec says otherwise."""
    return group.key(*part_key(leaf, "action"))


def _keys_for(group: Group, leaf: Space, keys: list[Key]) -> list[Key]:
    """Return those of an env's action keys that may take a part of a group's action."""
    if not isinstance(group.action, Composite):
        return [key for key in keys if not group.agents or ".".join(key[:-1]) == group.name]
    places = (".".join(group.key(*root, *map(str, leaf.path))) for root in ((), ("action",)))
    return [key for place in places for key in keys if ".".join(key) == place][:1]


def _jumped(now: TensorDictBase, earlier: TensorDictBase) -> Tensor:
    """Return a flag for each env that is not where its last step left it, as after a reset that no "done" announced."""
    keys = [key for key in now.keys(True, True) if key in earlier and not _NOT_OBSERVED & {*as_key(key)}]
    changed = [(now[key] != earlier[key]).reshape(now.batch_size.numel(), -1) for key in keys]
    return torch.cat([torch.zeros_like(earlier["done"]).reshape(-1, 1), *changed], 1).any(1)


class PolicyModule(TensorDictModule):
    """Reads a TorchRL env's raw observations, and writes actions in the env's units.

    All that it remembers is one entry for each group, "policy_state", which it replaces at each step. It is not under
    "next", since TorchRL carries nothing over from there that the env's specs do not name. The module learns of resets
    from "is_init". Without that entry it looks at the TensorDict of its last call, where the env has since put the
    step's ending. A Decision Transformer finds the reward there too.
    """

    out_keys: list[Any]

    def __init__(self, actors: Actors, repeat: int, settings: Tensors, explore: bool, env: EnvBase | None) -> None:
        groups = [actor.group for actor in actors]
        graphs = nn.ModuleList(GroupGraph(actor, explore) for actor in copy_modules(actors))
        graphs.to(next(actors.parameters(), torch.zeros(())).device)
        remembering = [x.key(MEMORY) for x, graph in zip(groups, graphs, strict=True) if graph.sizes or repeat > 1]
        super().__init__(
            graphs,
            [x.key(*map(str, part.path or ["observation"])) for x in groups for part in x.observation],
            [*(_action_key(x, leaf) for x in groups for leaf in x.action.leaves), *remembering],
        )
        self.repeat = repeat
        self.settings = dict(settings)
        self._last: list[TensorDictBase] = []  # In a list, or it would count as a part of this module.
        self._remembering = remembering
        self._memory_came = False
        self._observable: set[Key] = set()
        self._specs: dict[Key, tuple[Key, TensorSpec, int]] = {}  # By `_action_key`.
        if env is not None:
            self._follow(env)

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_last": []}

    def register_collector(self, collector: Any) -> None:
        """Follow the action spec of a collector's env. TorchRL calls this."""
        self._follow(collector.env)

    def _follow(self, env: EnvBase) -> None:
        keys = [as_key(key) for key in env.action_keys]
        self._observable = set(map(as_key, env.full_observation_spec.keys(True, True)))
        for graph in self.module:
            group = graph.group
            for leaf in group.action.leaves:
                ours = _action_key(group, leaf)
                own = _keys_for(group, leaf, keys)
                if len(own) != 1:
                    what = group.name or "its agent"
                    if leaf.path:
                        what = f"{leaf.name!r} of {what}"
                    raise UsageError(f"The policy needs one action key for {what}, not {keys}.")
                self._specs[ours] = (own[0], env.full_action_spec[own[0]], len(env.batch_size))
                self.out_keys = [own[0] if as_key(key) == ours else key for key in self.out_keys]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict.batch_size
        earlier = self._last[0].get("next", None) if self._last and self._last[0].batch_size == batch else None
        self._recover_memory(tensordict, earlier)
        inputs = {graph: self._inputs(graph, tensordict, earlier) for graph in self.module}
        may_repeat = self._may_repeat(inputs)
        for graph, given in inputs.items():
            group = graph.group
            device = graph.in_env_units.low.device
            with full_precision(device):
                action, state = self._act(graph, move(given | may_repeat, device))
            home = next(iter(given.values())).device
            if state is not None:
                tensordict.set(group.key(MEMORY), state.to(home).view(*batch, *group.agent_shape, -1))
            for leaf, values in zip(group.action.leaves, graph.in_env_units.by_leaf(action), strict=True):
                self._write_action(_action_key(group, leaf), leaf, values.to(home), tensordict)
        if tensordict.device is None and len({x.device for x in tensordict.values(True, True)}) == 1:
            tensordict.auto_device_()  # Or an env with a device would write the step's ending into a copy.
        self._last = [tensordict]
        return tensordict

    def _recover_memory(self, tensordict: TensorDictBase, earlier: TensorDictBase | None) -> None:
        """Put back the memory that a `ParallelEnv` drops at every step. Its envs are where the last step left them."""
        came_before = self._memory_came
        self._memory_came = all(key in tensordict for key in self._remembering)
        if came_before or self._memory_came or earlier is None or "done" not in earlier:
            return
        if not (_jumped(tensordict, earlier) & ~earlier["done"].reshape(-1)).any():
            tensordict.update(self._last[0].select(*self._remembering))

    def _inputs(self, graph: GroupGraph, tensordict: TensorDictBase, earlier: TensorDictBase | None) -> Tensors:
        leading = (tensordict.batch_size.numel(), *graph.group.agent_shape)
        inputs = self._observed(graph.group, tensordict, leading)
        if graph.sizes or self.repeat > 1:
            inputs |= self._remembered(graph, tensordict, earlier, leading)
        return inputs

    def _may_repeat(self, inputs: dict[GroupGraph, Tensors]) -> Tensors:
        """Return "may_repeat": for each env, whether the actions that all its agents hold are still legal."""
        legal = []
        for graph, given in inputs.items():
            if self.repeat > 1 and ("action_mask",) in given:
                space = graph.group.action
                held = given["state",][..., -space.size :].cpu().numpy()
                flags = is_legal(space, held, given["action_mask",].cpu().numpy())
                legal.append(torch.from_numpy(flags).reshape(len(held), -1))
        return {("may_repeat",): torch.cat(legal, 1).all(1)} if legal else {}

    def _observed(self, group: Group, tensordict: TensorDictBase, leading: tuple[int, ...]) -> Tensors:
        place = tuple(group.name.split(".")) if group.name else ()
        found = {
            as_key(key)[len(place) :]: x
            for key, x in tensordict.items(True, True)
            if as_key(key)[: len(place)] == place and (as_key(key) in self._observable or not self._observable)
        }
        observed = {key: values for key, values in found.items() if key[0] not in _NOT_OBSERVED}
        inputs = {}
        for part in group.observation:
            key = tuple(map(str, part.path)) or (next(iter(observed)) if len(observed) == 1 else ("observation",))
            if (values := observed.get(key)) is None:
                raise UsageError(
                    f"The policy reads {group.key(*key)}, but the TensorDict has {tensordict.sorted_keys}. If this is "
                    "the env that it was trained in, pass it: policy.as_module(env)."
                )
            count = values.numel() / torch.Size(leading).numel()
            if not part.continuous and count == part.width != part.size:
                values = torch.stack([x.argmax(-1) for x in values.long().split(part.choices, -1)], -1)
            elif count != part.size:
                raise UsageError(f"{group.key(*key)} has shape {tuple(values.shape)}, but the policy learned {part}.")
            inputs[part_key(part)] = values.reshape((*leading, *part.shape))
        if not group.action.continuous and ("action_mask",) in found:
            inputs["action_mask",] = found["action_mask",].reshape(*leading, -1).bool()
        elif group.masked:
            raise UsageError(
                f"The policy was trained with action masks, and the TensorDict has no {group.key('action_mask')}. "
                "Without one it takes actions that it never learned about. To take it from a Gymnasium env's info, "
                'first call env.set_info_dict_reader(default_info_dict_reader(["action_mask"], '
                f"[Binary({group.action.mask_size})])), with those two from torchrl.envs and torchrl.data."
            )
        return inputs

    def _remembered(
        self, graph: GroupGraph, tensordict: TensorDictBase, earlier: TensorDictBase | None, leading: tuple[int, ...]
    ) -> Tensors:
        """Return "state", "is_init", "previous_reward" and the actor's settings."""
        group = graph.group
        like = next(iter(tensordict.values(True, True)))
        state = tensordict.get(group.key(MEMORY), None)

        def entry(data: TensorDictBase | None, name: str) -> Tensor | None:
            if data is None:
                return None
            values = data.get(group.key(name), data.get(name, None))
            if values is None:
                return None
            return values.reshape(leading[0], -1, *[1] * len(leading[1:])).expand(*leading, 1)

        reward = entry(earlier, "reward")
        is_init = entry(tensordict, "is_init")
        if state is None:
            size = sum(graph.sizes)
            if self.repeat > 1:  # The count of calls, the reward so far, and the action that is held.
                size += 2 + group.action.size
            state = torch.zeros(*leading, size, device=like.device)
            is_init = torch.ones_like(state[..., :1], dtype=torch.bool)
            reward = torch.zeros_like(state[..., :1])
        elif is_init is None and earlier is not None and "done" in earlier:
            ended = earlier["done"].reshape(-1) | _jumped(tensordict, earlier)
            is_init = ended.view(-1, *[1] * len(leading)).expand(*leading, 1)
        if is_init is None or (reward is None and graph.actor.settings):
            fix = "Append torchrl.envs.InitTracker() to the env." if is_init is None else "Keep it on the env's device."
            raise UsageError(f"The policy has memory, and cannot see what its last step led to. {fix}")
        reward = torch.zeros_like(is_init, dtype=torch.float32) if reward is None else reward.float()
        settings: Tensors = {
            (name,): self.settings[group.key(name)].expand(*leading, 1) for name in graph.actor.settings
        }
        return settings | {
            ("state",): state.reshape(*leading, -1),
            ("is_init",): is_init,
            ("previous_reward",): reward * ~is_init,
        }

    def _act(self, graph: GroupGraph, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        """Return the action in policy units, and all that is to be remembered."""
        if self.repeat == 1:
            return graph.decide(inputs)
        sizes = [sum(graph.sizes), 1, 1, graph.group.action.size]
        state, calls, reward, held = inputs["state",].masked_fill(inputs["is_init",], 0.0).split(sizes, -1)
        if ("may_repeat",) in inputs:
            calls = calls * inputs["may_repeat",].view(-1, *[1] * (calls.ndim - 1))
        reward = reward + inputs["previous_reward",]
        due = calls == 0
        action, after = graph.decide(inputs | {("state",): state, ("previous_reward",): reward})
        held = torch.where(due, action.float(), held)
        state = state if after is None else torch.where(due, after, state)
        return held, torch.cat([state, (calls + 1) % self.repeat, reward * ~due, held], -1)

    def _write_action(self, key: Key, space: Space, action: Tensor, tensordict: TensorDictBase) -> None:
        if key in self._specs:
            key, spec, axes = self._specs[key]
            tensordict.set(key, for_spec(action, space, spec, (*tensordict.batch_size, *spec.shape[axes:])))
            return
        from_an_env = "done" in tensordict
        if from_an_env and not space.continuous:
            raise UsageError(
                "TorchRL's envs take a discrete action as an index or as a one-hot code, and misread the other. Pass "
                "the env, so that the policy can follow it: policy.as_module(env)."
            )
        tensordict.set(key, action.reshape((*tensordict.batch_size, *action.shape[1:])))
