"""What a learner with BatchNorm needs: a choice of statistics, the same ones on every rank, and weights of one size."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.networks.base import Memory
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import SharedTower

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(network: nn.Module) -> list[BatchNorm]:
    """Return a network's BatchNorm layers."""
    return [layer for layer in network.modules() if isinstance(layer, BatchNorm)]


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether a BatchNorm layer normalises by the batch. A frozen one, and that of a target network, does not."""
    trailing = {layer for target in model.modules() if isinstance(target, Target) for layer in target.modules()}
    return any(layer.training or layer.running_mean is None for layer in batch_norms(model) if layer not in trailing)


def refuse_batch_norm_with_memory(model: nn.Module) -> None:
    """Refuse BatchNorm in any network of a model that has memory, as all of them learn from the same sequences."""
    if uses_batch_statistics(model) and any(isinstance(layer, Memory) for layer in model.modules()):
        raise UsageError(
            f"BatchNorm would count the padding of the sequences that memory learns from. Give {type(model).__name__} "
            "only networks without it, its critic too, such as MLP(layer_norm=True). Or freeze the BatchNorm layers, "
            "or use the data's frame_stack in place of memory."
        )


@contextmanager
def statistics(layers: list[BatchNorm], of_batch: bool) -> Iterator[None]:
    """Normalise by the batch's own statistics, or else by the running ones. Either way those stay as they are."""
    before = [(layer, layer.training, layer.track_running_stats) for layer in layers]
    for layer in layers:
        layer.training = of_batch
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer, training, tracks in before:
            layer.training = training
            layer.track_running_stats = tracks


@torch.no_grad()
def average_statistics(network: nn.Module, world: World) -> None:
    """Give every rank the mean of all ranks' running statistics, in one exchange."""
    if world.size == 1:
        return
    own = [x for layer in batch_norms(network) for x in (layer.running_mean, layer.running_var) if x is not None]
    if own:
        for tensor, mean in zip(own, world.mean(torch.cat(own)).split([len(x) for x in own]), strict=True):
            tensor.copy_(mean)


def normalized_layers(network: nn.Module) -> list[nn.Linear]:
    """Return the fully connected layers, with the head, of each tower whose body has BatchNorm."""
    towers = [tower for tower in network.modules() if isinstance(tower, SharedTower) and batch_norms(tower.body)]
    return [x for tower in towers for x in (*tower.body.modules(), tower.head) if isinstance(x, nn.Linear)]


@torch.no_grad()
def normalize_weights(layers: list[nn.Linear]) -> None:
    """Scale the weights into each unit to length 1, unless they are frozen.

    BatchNorm undoes the size of the weights before it. Left alone they grow, and each step then turns them less.
    """
    for layer in layers:
        if layer.weight.requires_grad:
            layer.weight.div_(torch.linalg.vector_norm(layer.weight, dim=1, keepdim=True).clamp_min(1e-12))
