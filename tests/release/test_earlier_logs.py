"""A run that began on an unchecked log resumes on the same episodes, with the same spaces."""

import numpy as np
import pytest

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.datasets import Rules
from tests import runs, toys

SMALL = lrl.MLP([4])
SEEN = np.random.default_rng(0).normal(size=(401, 1))
DONE = np.arange(400) % 10 == 9
LOG = {"obs": SEEN[:-1], "action": np.linspace(-1, 1, 400), "reward": np.ones(400), "done": DONE}
SHUFFLED = LOG | {"next_obs": SEEN[:0:-1]}


def iql():
    return lrl.IQL(SMALL, SMALL, n_steps=3)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The data is not")
@pytest.mark.parametrize(
    ("model", "changes", "arguments"),
    [
        (iql, {"reward": DONE}, {}),
        (iql, SHUFFLED, {"top_fraction": 0.5}),
        (iql, {"obs2": SEEN[1:]}, {}),
        (iql, {"step": np.arange(400) % 10 + 40 * DONE}, {}),
        (iql, {"action": np.arange(400) % 2, "action_mask": np.zeros((400, 3))}, {}),
        (iql, {"action": np.arange(400.0) % 35}, {}),
        (lambda: lrl.TD3BC(SMALL, SMALL), {"action": np.arange(400.0) % 35}, {}),
    ],
    ids=["last reward", "shuffled", "obs2", "gaps", "masks", "whole numbers", "whole numbers for TD3BC"],
)
def test_a_stored_run_goes_on_as_it_would_have(model, changes, arguments):
    def data(earlier):
        module = lrl.TrajectoryDataModule(LOG | changes, seed=0, updates_per_epoch=2, **arguments)
        if earlier:
            module.read_by_rules(Rules.FORMAT_2)
        return module

    runs.fit(straight := model(), data(earlier=True), max_steps=4)
    runs.fit(model(), data(earlier=True), root="run", max_steps=2)
    assert read_checkpoint(runs.LAST)[SECTION]["data"]["log_rules"] == 2
    runs.fit(resumed := model(), data(earlier=False), runs.LAST, max_steps=4)
    assert resumed.spaces == straight.spaces and toys.same_weights(resumed, straight)


def test_a_stored_run_keeps_its_demonstrations():
    sample = toys.Aim().observation_space.sample()
    log = SHUFFLED | {key: np.tile(SHUFFLED[key], len(sample)) for key in ("obs", "next_obs")}
    log["action"] = np.tile(toys.Aim().action_space.sample(), (400, 1))
    earlier = runs.data(demonstrations=log)
    earlier.demonstrations.log.read_by_rules(Rules.FORMAT_2)
    runs.fit(runs.replaying(n_steps=3), earlier, root="run", max_epochs=1)
    runs.fit(resumed := runs.replaying(n_steps=3), runs.data(demonstrations=log), runs.LAST)
    assert resumed.experience.log.data.episodes == 40
    with pytest.raises(lrl.UsageError, match="single transitions"):
        runs.fit(runs.replaying(n_steps=3), runs.data(demonstrations=log))
