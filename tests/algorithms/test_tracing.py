"""Storing, gathering, the loss and moving the targets read only tensors, so one graph can hold them all."""

import copy

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import lightning_rl as lrl
from lightning_rl.tensors import as_arrays, flatten, to_tensordict
from tests import runs

ITEMS = 32


class Keeping(lrl.SAC):
    """Keeps the rollouts that it stores."""

    def prepare(self, rollout):
        self.rollouts = [*getattr(self, "rollouts", []), flatten(rollout.clone())]
        return super().prepare(rollout)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_one_graph_of_sacs_frame_gives_the_eager_result(n_steps):
    model = runs.replaying(Keeping, n_steps=n_steps, tau=0.3)
    runs.fit(model)
    replay = model.experience.replay
    columns = flatten(replay.storage)
    state = [*columns.values(), *model.targets.parameters()]
    weights = [each for each in model.parameters() if each.requires_grad]
    rng = np.random.default_rng(0)

    def on_the_host(rollout):
        rows, after = map(torch.from_numpy, replay.reserve(as_arrays(rollout)))
        starts = np.concatenate([rows.flatten(), replay.draw_starts(ITEMS - rows.numel(), rng)])
        return rollout, rows, after, {name: rows.clone() for name, rows in replay.locate(starts).items()}

    def frame(rollout, rows, after, places):
        replay.write(columns, rows, after, rollout)
        loss = model.loss(to_tensordict(replay.gather(places), [ITEMS]))
        gradients = torch.autograd.grad(loss, weights)
        model.move_targets(model.tau)
        return loss, *gradients

    graph = make_fx(frame)(*on_the_host(model.rollouts[0]))
    inputs = on_the_host(model.rollouts[1])  # Other steps, in other rows, than the graph was traced with.
    before = copy.deepcopy(state)

    def results_of(function):
        for tensor, earlier in zip(state, before, strict=True):
            tensor.copy_(earlier)
        torch.manual_seed(0)
        return [*function(*inputs), *copy.deepcopy(state)]

    traced = results_of(graph)
    torch.testing.assert_close(traced, results_of(frame), rtol=0, atol=0)
    assert not torch.equal(state[0], before[0]) and not torch.equal(state[-1], before[-1])
