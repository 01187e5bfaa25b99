"""Which parts of a model are shared, and how the clients' running statistics are pooled."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_rl.distributed import World
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.networks import Target
from lightning_rl.networks.normalization import RunningMoments, as_unit


class Parts:
    """A model's tensors, told apart by the names of its private parts.

    A name is one or more consecutive words of the keys in `state_dict`, as "critics", "head" and "actors.0.tower.head"
    are. A target network is as private as the network that it trails.

    Args:
        with_targets: Whether the target networks are merged too.
    """

    def __init__(self, model: nn.Module, private: Sequence[str], with_targets: bool) -> None:
        self.model = model
        self.with_targets = with_targets
        targets = [module for module in model.modules() if isinstance(module, Target)]
        self._trailing = {tensor for target in targets for tensor in _tensors(target).values()}
        named = {key: tensor for key, tensor in _tensors(model).items() if tensor not in self._trailing}
        self._private: set[Tensor] = set()
        for name in private:
            if not (found := [tensor for key, tensor in named.items() if f".{name}." in f".{key}."]):
                parts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in named))
                near = suggestion(name, {word for key in named for word in key.split(".")})
                raise UsageError(
                    f"private names {name!r}, which {type(model).__name__} does not have.{near} Use words from the "
                    f"keys of its state_dict, which start with {parts}."
                )
            self._private.update(found)
        for layer in model.modules():
            for twin in (target.copy_of(layer) for target in targets):
                for key, tensor in _tensors(layer, recurse=False).items():
                    if twin is not None and tensor in self._private:
                        self._private.add(getattr(twin, key))
        for target in targets:
            target.train(target.training)  # `copy_of` leaves its layers in evaluation mode, which Lightning warns of.

    def check(self) -> None:
        """Refuse a model that cannot be merged."""
        for name, layer in self.model.named_modules():
            tracks = getattr(layer, "track_running_stats", False) and self._trailing.isdisjoint(layer.buffers())
            if tracks and not self._private.issuperset(layer.buffers()):
                raise UsageError(
                    f"{type(layer).__name__} keeps running statistics, which the server cannot have. Use LayerNorm, or "
                    f"leave the layer with its client by adding {name!r} to private."
                )
            if isinstance(layer, RunningMoments) and len({x in self._private for x in layer.buffers()}) > 1:
                raise UsageError(f"private names only some of the statistics in {name}. Name {name!r} as a whole.")
        if self._private and not self.trained:
            raise UsageError("private leaves no parameter to merge. For independent clients, set merge_interval=None.")

    def is_private(self, module: nn.Module) -> bool:
        """Whether any tensor of a part of the model stays with the client."""
        return not self._private.isdisjoint(_tensors(module).values())

    @property
    def trained(self) -> list[Tensor]:
        """The shared parameters that are not frozen."""
        return [x for x in self.model.parameters() if x.requires_grad and x not in self._private]

    @property
    def merged(self) -> list[Tensor]:
        """The parameters that the merge rule is given."""
        return [*self.trained, *self._shared_targets] if self.with_targets else self.trained

    @cached_property
    def _shared_targets(self) -> list[Tensor]:
        return [x for x in self.model.parameters() if x in self._trailing and x not in self._private]

    @cached_property
    def statistics(self) -> list[RunningMoments]:
        """The running statistics that are pooled."""
        found = [module for module in self.model.modules() if isinstance(module, RunningMoments)]
        return [each for each in found if each.count not in self._private and each.count not in self._trailing]

    @torch.no_grad()
    def take_merged(self, server: "Parts", with_targets: bool) -> None:
        """Take over all that a merge gives the server, and if asked its target networks even if they are not merged."""
        for tensor, values in zip(self._shared(with_targets), server._shared(with_targets), strict=True):
            tensor.copy_(values)

    def _shared(self, with_targets: bool) -> list[Tensor]:
        targets = self._shared_targets if with_targets or self.with_targets else []
        return [*self.trained, *targets, *(buffer for each in self.statistics for buffer in each.buffers())]

    @torch.no_grad()
    def take_private(self, weights: Mapping[str, Tensor]) -> None:
        """Take over the private tensors in an earlier `state_dict` of the same client."""
        for key, tensor in _tensors(self.model).items():
            if tensor in self._private and key in weights:
                tensor.copy_(weights[key])

    @torch.no_grad()
    def stand_in(self, client: "Parts") -> None:
        """Take over all of a client's tensors that are not private."""
        for tensor, values in zip(_tensors(self.model).values(), _tensors(client.model).values(), strict=True):
            if tensor not in self._private:
                tensor.copy_(values)


def _tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    named = (module.named_parameters, module.named_buffers)
    return {key: tensor for each in named for key, tensor in each(recurse=recurse, remove_duplicate=False)}


@torch.no_grad()
def pool_statistics(server: RunningMoments, clients: Iterable[RunningMoments], world: World) -> None:
    """Add to the server's statistics what each client has seen since it took them over.

    The result is that of one normaliser that has seen all the values, each once.

    Args:
        clients: This process's. It sends only their sums.
    """
    centre = server.mean.cpu().double()

    def sums(moments: RunningMoments) -> Tensor:
        """Return the sums of `(value - centre) ** power`, for the powers 0, 1 and 2."""
        shift, variance = moments.mean.cpu().double() - centre, moments.variance.cpu().double()
        return int(moments.count) * torch.stack([torch.ones_like(shift), shift, variance + shift.square()])

    before = sums(server)
    added = world.sum(sum((sums(client) - before for client in clients), torch.zeros_like(before)))
    if added[0, 0] > 0:
        count, first, second = before + added
        server.count.copy_(count[0].round())
        server.mean.copy_(centre + first / count)
        server.variance.copy_((second / count - (first / count).square()).clamp(min=0))
        server.deviation.copy_(as_unit(server.variance.sqrt(), server.mean))
