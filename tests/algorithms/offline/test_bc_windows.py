"""BC with memory acts on the windows that it was trained on."""

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.replay.log import TrainingSplit

SEEN = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
LOG = [{"observations": SEEN, "actions": np.linspace(-1, 1, 9), "rewards": np.ones(9)}] * 2


def acted(policy):
    return np.ravel([policy(x) for x in SEEN])


def by_torch(model, first):
    """The action at each step, from torch's own GRU over the observations from `first(step)` on."""
    tower, inputs = model.actor.tower, model.actor.encoder(torch.tensor(SEEN)).vector
    return [tower.head(tower.body.rnn(inputs[first(t) : t + 1])[0][-1]).clamp(-1, 1).item() for t in range(9)]


@pytest.mark.parametrize("network", [lrl.GRU(8), lrl.LSTM(4, 2, before=lrl.MLP([4]))])
@pytest.mark.parametrize("length", [1, 3])
def test_every_way_of_acting_gives_what_training_predicts(network, length, fit):
    model = lrl.BC(network, length, lr=0.1)
    last = fit(model, LOG, 5).checkpoint_callback.last_model_path
    split = TrainingSplit(lrl.TrajectoryDataModule(LOG).trajectories, np.arange(1), model.spaces.groups[0], False)
    steps = model._steps(next(split.every_window(length, "cpu")))
    with torch.no_grad():
        trained = model.actor.distribution(model.actor.encoder(steps["observation"]), steps)
    for policy in (model.policy(), lrl.load_policy(last), lrl.load_model(last).policy()):
        np.testing.assert_allclose(acted(policy), trained.mode()[:, -1, 0].clamp(-1, 1), atol=1e-5)
    expected = trained.log_prob(steps["action"])[:, -1, 0].detach()
    np.testing.assert_allclose(model.log_prob_of(SEEN, LOG[0]["actions"]), expected, atol=1e-5)


def test_each_env_and_an_export_have_their_own_windows(fit):
    model = lrl.BC(lrl.GRU(8), 3, lr=0.1)
    fit(model, LOG, 5)
    lrl.export_policy(model, "policy.pt2", batch_size=2)
    graph, state, actions = torch.export.load("policy.pt2").module(), torch.zeros(2, 24), []
    for time, seen in enumerate(torch.tensor(SEEN)):
        action, state = graph(torch.stack([seen, seen]), torch.tensor([[time == 0], [time in (0, 5)]]), state)
        actions.append(action[:, 0].tolist())
    expected = by_torch(model, lambda t: max(0, t - 2)), by_torch(model, lambda t: max(5 * (t >= 5), t - 2))
    np.testing.assert_allclose(np.transpose(actions), expected, atol=1e-5)


def test_a_stored_run_that_acted_on_whole_episodes_goes_on_doing_so(fit):
    last = fit(lrl.BC(lrl.GRU(8), 3, lr=0.1), LOG, 5).checkpoint_callback.last_model_path
    checkpoint = torch.load(last)
    del checkpoint[SECTION]["acts_on_windows"], checkpoint[SECTION]["actors"]
    torch.save(checkpoint, last)
    model = lrl.load_model(last)
    np.testing.assert_allclose(acted(lrl.load_policy(last)), by_torch(model, lambda t: 0), atol=1e-5)
    model = lrl.BC(lrl.GRU(8), 3, lr=0.1)
    fit(model, LOG, 7, ckpt_path=last)
    assert not np.allclose(by_torch(model, lambda t: 0), by_torch(model, lambda t: max(0, t - 2)), atol=1e-3)
    for policy in (model.policy(), lrl.load_policy(last)):
        np.testing.assert_allclose(acted(policy), by_torch(model, lambda t: 0), atol=1e-5)
