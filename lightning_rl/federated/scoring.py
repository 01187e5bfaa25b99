"""A federation's evaluation: on every client's env, and on the held-out ones."""

from collections.abc import Mapping

import numpy as np
import torch

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.data.federated_module import FederatedDataModule, client_name
from lightning_rl.federated.callbacks import client_file
from lightning_rl.files import Location
from lightning_rl.networks.given import copy_modules
from lightning_rl.training.metrics import mean_metrics


def on_device(model: Algorithm, device: torch.device) -> Algorithm:
    """Move a model unless it is there. On CUDA, any `to` packs a GRU's weights anew, from under a compiled graph."""
    return model if model.device == device else model.to(device)


def summarize_clients(data: FederatedDataModule, own: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """Return the means over the clients of all processes, given the scores of this one's."""
    each = dict(sorted(pair for rank in data.world.gather(own) for pair in rank.items()))
    metrics = mean_metrics(each.values())
    for name in ("return", "length"):  # The deviation over all clients' episodes, from each client's moments.
        variances = [x[f"{name}_std"] ** 2 + (x[name] - metrics[name]) ** 2 for x in each.values()]
        metrics[f"{name}_std"] = float(np.sqrt(np.mean(variances)))
    return metrics | {f"return/{client_name(number)}": scores["return"] for number, scores in each.items()}


def score_held_out(data: FederatedDataModule, players: list[Algorithm]) -> dict[str, float]:
    """Return each held-out variant's return, as a mean over the `players` of all processes."""
    own = [[player.score(variant)["return"] for variant in data.held_out] for player in players]
    returns = np.mean([row for rank in data.world.gather(own) for row in rank], axis=0).tolist()
    variants = {f"held_out_return/variant_{number}": value for number, value in enumerate(returns)}
    return {"held_out_return": float(np.mean(returns))} | variants


def load_client_models(server: Algorithm, data: FederatedDataModule, checkpoint: Location) -> dict[int, Algorithm]:
    """Return this process's clients as they were saved with a checkpoint, as far as their files are there."""
    found = {}
    for number in data.own:
        if (file := client_file(checkpoint, client_name(number))) is not None and file.is_file():
            found[number] = copy_modules(server)
            found[number].load_state_dict(read_checkpoint(file)["state_dict"])
    return found
