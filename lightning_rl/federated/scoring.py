"""A federation's evaluation: on every client's env, and on the held-out ones."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import numpy as np

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.federated_module import FederatedDataModule, client_name
from lightning_rl.optim.metrics import mean_metrics


def score_clients(
    data: FederatedDataModule, players: Mapping[int, Algorithm], guard: Callable[[int], AbstractContextManager[object]]
) -> dict[str, float]:
    """Let each of `players` play on the env of the client with its number, and sum up over all processes.

    Args:
        guard: Gives the context in which a client plays. If that swallows an error, the client has no score.
    """
    own = {}
    for number, player in players.items():
        with guard(number):
            own[number] = player.score(data.clients[number])
    each = dict(sorted(pair for rank in data.world.gather(own) for pair in rank.items()))
    metrics = mean_metrics(each.values())
    for name in ("return", "length") if each else ():  # The deviation over all episodes, from each client's moments.
        variances = [x[f"{name}_std"] ** 2 + (x[name] - metrics[name]) ** 2 for x in each.values()]
        metrics[f"{name}_std"] = float(np.sqrt(np.mean(variances)))
    return metrics | {f"return/{client_name(number)}": scores["return"] for number, scores in each.items()}


def score_held_out(data: FederatedDataModule, players: list[Algorithm]) -> dict[str, float]:
    """Return each held-out variant's return, as a mean over the `players` of all processes."""
    if not data.held_out:
        return {}
    own = [[player.score(variant)["return"] for variant in data.held_out] for player in players]
    returns = np.mean([row for rank in data.world.gather(own) for row in rank], axis=0).tolist()
    variants = {f"held_out_return/variant_{number}": value for number, value in enumerate(returns)}
    return {"held_out_return": float(np.mean(returns))} | variants
