"""The merge rule under which a federation learns as one Adam would on all its clients' batches."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer

from lightning_rl.errors import UsageError
from lightning_rl.federated.merging import Contributions, MergeRule, require_adam

MOMENTS = ("exp_avg", "exp_avg_sq")
# From so many updates in a round, a client's steps are no longer than its own noise allows. With longer ones it would
# drift too far before the merge.
LONG_ROUND = 50


class SharedAdam(MergeRule):
    """All clients share one Adam, whose moments are those of their mean gradient.

    An average of Adam's steps gives a client with little at stake as much say as one that is failing, and is as slow as
    one client's noise makes it. Here each client multiplies its round's step by what its Adam divided by. The server
    adds those up, and divides by the shared second moment, which holds only the noise that is left in the mean.
    The clients also share the target networks, since their own would trail weights that have drifted.

    With `merge_interval=1` that is exactly one Adam step on the mean gradient. It sends three times what `FedAvg` does.
    """

    shares_targets = True
    within_rollouts = True

    def check(self, optimizer: Optimizer) -> None:
        require_adam(self, optimizer)
        if optimizer.defaults["amsgrad"]:
            raise UsageError(
                "SharedAdam does not share the largest moment that amsgrad keeps. Turn it off, or use FedAvg."
            )

    def hand_out(self, parameters: Sequence[Tensor], optimizer: Optimizer, state: dict[str, Tensor]) -> None:
        """Give a client's Adam the shared moments and counts of steps."""
        _begin(state, parameters)
        sizes = [weights.numel() for weights in parameters]
        groups = _groups(optimizer)
        shared = zip(parameters, state["step"], *(state[name].split(sizes) for name in MOMENTS), strict=True)
        for weights, step, *moments in shared:
            if weights not in groups:
                continue
            own = optimizer.state[weights]
            if not own:
                own["step"] = torch.zeros((), device=weights.device if groups[weights]["fused"] else "cpu")
                own.update({name: torch.zeros_like(weights) for name in MOMENTS})
            own["step"].copy_(step)
            for name, values in zip(MOMENTS, moments, strict=True):
                own[name].copy_(values.view_as(weights))

    def merge(self, server: Tensor, clients: Contributions, state: dict[str, Tensor]) -> Tensor:
        _begin(state, clients.like)
        sizes = torch.tensor([weights.numel() for weights in clients.like], device=server.device)
        total = server.new_zeros(3 * len(server) + 6 * len(sizes))
        for number, parameters in clients.own.items():
            share = clients.shares[number]
            total.add_(_message(server, parameters, clients.optimizers[number], share, state, sizes), alpha=share)
        vectors, numbers = clients.world.sum(total).split([3 * len(server), 6 * len(sizes)])
        pull, first, noise = vectors.view(3, -1)
        step = numbers[: len(sizes)]
        fresh_first, fresh_second, filled, eps, decay = numbers.view(6, -1)[1:].repeat_interleave(sizes, 1)

        gradient = _mean_gradient(first, state["exp_avg"], fresh_first)
        second = (1 - fresh_second) * state["exp_avg_sq"] + fresh_second * gradient.square() + noise
        state.update(step=step.clone(), exp_avg=first.clone(), exp_avg_sq=second)
        return (1 - decay) * server + pull / _divisor(second, filled, eps)


def _message(
    server: Tensor,
    parameters: Sequence[Tensor],
    optimizer: Optimizer,
    share: float,
    state: dict[str, Tensor],
    sizes: Tensor,
) -> Tensor:
    """Return what a client adds to the server's sums: three vectors, and then six numbers for each tensor."""
    groups = _groups(optimizer)
    before = state["step"].tolist()
    rows = [_numbers(groups.get(x), optimizer.state.get(x), step) for x, step in zip(parameters, before, strict=True)]
    numbers = server.new_tensor(rows).T
    fresh_first, fresh_second, filled, eps, decay = numbers[1:].repeat_interleave(sizes, 1)
    first, second = (
        parameters_to_vector(optimizer.state[x][name] if x in groups else torch.zeros_like(x) for x in parameters)
        for name in MOMENTS
    )

    pull = (parameters_to_vector(parameters) - (1 - decay) * server) * _divisor(second, filled, eps)
    gradient = _mean_gradient(first, state["exp_avg"], fresh_first)
    variance = second - (1 - fresh_second) * state["exp_avg_sq"] - fresh_second * gradient.square()
    # The clients' batches are independent, so their variances enter the mean's with the squares of their shares.
    updates = max(row[0] - step for row, step in zip(rows, before, strict=True))
    kept = max(share, min(1.0, updates / LONG_ROUND))
    return torch.cat([pull, first, kept * variance.clamp(min=0), numbers.flatten()])


def _numbers(group: dict | None, own: dict[str, Tensor] | None, step_before: float) -> tuple[float, ...]:
    """Return what the server needs to know of one tensor's steps. One that Adam does not train gets a plain mean.

    The numbers are its count of steps, the shares of the two moments that stem from this round, the second moment's
    bias correction, epsilon, and the share of the weights that weight decay has taken.
    """
    if group is None or own is None:
        return 0.0, 0.0, 0.0, 0.0, 1.0, 0.0
    step = float(own["step"])
    made = round(step - step_before)
    beta1, beta2 = group["betas"]
    decay = float(group["lr"]) * group["weight_decay"] * group["decoupled_weight_decay"]
    return step, 1 - beta1**made, 1 - beta2**made, 1 - beta2**step, group["eps"], 1 - (1 - decay) ** made


def _mean_gradient(first: Tensor, first_before: Tensor, fresh: Tensor) -> Tensor:
    """Return the mean of the gradients that have moved a first moment, weighted as they are in it."""
    return torch.where(fresh > 0, first_before + (first - first_before) / fresh, 0.0)


def _divisor(second: Tensor, filled: Tensor, eps: Tensor) -> Tensor:
    """Return what Adam divides by."""
    return torch.where(filled > 0, second / filled, 0.0).sqrt() + eps


def _groups(optimizer: Optimizer) -> dict[Tensor, dict]:
    return {weights: group for group in optimizer.param_groups for weights in group["params"]}


def _begin(state: dict[str, Tensor], parameters: Sequence[Tensor]) -> None:
    """Start Adam anew, unless the state is of these parameters. A resumed run may merge other parts."""
    size = sum(weights.numel() for weights in parameters)
    if not state or (len(state["step"]), len(state["exp_avg"])) != (len(parameters), size):
        state.update({name: parameters[0].new_zeros(size) for name in MOMENTS})
        state["step"] = parameters[0].new_zeros(len(parameters))
