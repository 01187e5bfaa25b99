"""AdamW with little work around its kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_ONE = torch.ones(())


def adam_state(optimizer: torch.optim.Optimizer, group: dict[str, Any], weights: Tensor) -> dict[str, Tensor]:
    """Return a parameter's "step", "exp_avg" and "exp_avg_sq", made as AdamW makes them if they are not there yet."""
    if not (state := optimizer.state[weights]):
        state["step"] = torch.zeros((), device=weights.device if group["fused"] else "cpu")
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weights), torch.zeros_like(weights)
    return state


class CpuAdamW(torch.optim.AdamW):
    """`AdamW(fused=True)` for the CPU, with the same results and the same saved state.

    The stock step opens a profiler scope, and checks and sorts its tensors, which costs a small network more than the
    arithmetic does.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return self.profile_hook_step(CpuAdamW._step)(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # Keeps torch from wrapping every call.

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if trained := [weights for weights in group["params"] if weights.grad is not None]:
                    self._step_group(group, trained)
        return loss

    def _step_group(self, group: dict[str, Any], trained: list[Any]) -> None:
        states = [adam_state(self, group, weights) for weights in trained]
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, _ONE, alpha=1)
        torch._fused_adamw_(
            trained,
            [weights.grad for weights in trained],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
