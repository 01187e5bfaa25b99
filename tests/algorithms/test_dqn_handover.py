"""DQN's margin loss, when weights from a log go on in an env."""

import pytest
import torch

import lightning_rl as lrl
from tests import runs, toys


def test_the_margin_loss_is_how_far_the_taken_action_is_from_leading_by_the_mean_error():
    model = lrl.DQN(lrl.MLP([]), gamma=0.0, n_steps=1, normalize_rewards=False)
    batch = toys.first_batch(model, toys.Match)[:2]
    head = model.actors[0].tower.head
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor([3.0, 1.0, 0.0]))
    batch["action"] = torch.tensor([[0], [1]])
    batch["next", "reward"] = torch.tensor([[2.0], [1.0]])
    plain = model.loss(batch)
    # The errors are 1 and 0, so the margin is 0.5. Action 0 leads by more, and action 1 lacks 2.5.
    held = model.loss(batch.set("margin_weight", torch.full((2,), 0.4)))
    assert (held - plain).item() == pytest.approx(0.4 * 2.5 / 2)


def test_its_weight_falls_over_the_handover_and_only_weights_from_a_log_have_one():
    log = {"observations": [2, 3, 4] * 4, "actions": [-1, 0, 1] * 4, "rewards": [1.0] * 12, "terminals": [True] * 12}
    data = lrl.TrajectoryDataModule(log, eval_env=toys.Match, eval_episodes=1)
    with pytest.warns(UserWarning, match="known to diverge"):
        runs.fit(lrl.DQN(lrl.MLP([8])), data, root="run", max_steps=1)

    def weights(**arguments):
        watch = runs.Watch(lambda trainer, model, batch: batch.get("margin_weight", torch.zeros(1))[0].item())
        runs.fit(runs.replaying(lrl.DQN, handover_updates=16, **arguments), runs.data(toys.Match), callbacks=[watch])
        return watch.seen[::4]

    assert weights(initial_weights=runs.LAST) == [0.75, 0.5, 0.25, 0, 0, 0, 0]
    assert not any(weights())
