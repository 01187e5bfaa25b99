import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_rl.optim.adam import CpuAdamW


def train(optimizer_class, network, steps, saved=None):
    groups = [{"params": network[0].parameters(), "lr": 0.1}, {"params": network[1].parameters(), "lr": 0.01}]
    optimizer = optimizer_class(groups, weight_decay=0.1, eps=1e-3, fused=True)
    if saved:
        optimizer.load_state_dict(saved)
    for step in steps:
        optimizer.zero_grad()
        network(torch.full((2, 3), float(step))).square().mean().backward()
        if step % 2:
            network[0].bias.grad = None
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("first", [CpuAdamW, torch.optim.AdamW])
def test_it_is_torchs_adamw_bit_for_bit_and_takes_over_its_state(first):
    stock = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    own = copy.deepcopy(stock)
    expected = train(torch.optim.AdamW, stock, range(6))
    found = train(CpuAdamW, own, range(3, 6), train(first, own, range(3)).state_dict())
    assert_close(own.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_close(found.state_dict()["state"], expected.state_dict()["state"], rtol=0, atol=0)


def test_hooks_run_once_around_the_closure():
    optimizer, calls = CpuAdamW(nn.Linear(1, 1).parameters(), fused=True), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    assert optimizer.step(lambda: calls.append("closure") or 7) == 7
    assert calls == ["before", "closure", "after"]
