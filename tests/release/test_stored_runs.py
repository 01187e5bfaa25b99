"""Runs that a release stopped still load, act as they did, and resume to the policy that the release reached."""

import json
import re
import shutil
import warnings

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.policy.actors import random_action
from lightning_rl.policy.exploration import EpsilonActor
from lightning_rl.replay.rows import RowSampler
from tests import runs
from tests.release.stored_runs import RUNS, STORED, behaviour, behaviours, counts, folder

EXPECTED = {release: json.loads((folder(release) / "expected.json").read_text()) for release in STORED}
# The warning about a target return speaks of "episodes with a similar start", and of nothing that was stored.
LOST_STATE = re.compile("replay|episodes(?! with a similar start)|refilled|afresh|missing|The run had", re.I)
every_run = pytest.mark.parametrize(("release", "name"), [(x, name) for x, names in STORED.items() for name in names])


def assert_close(found, expected, tolerance):
    """Compare the behaviours of several checkpoints."""
    assert found.keys() == expected.keys()
    for file, parts in expected.items():
        for part, values in parts.items():
            np.testing.assert_allclose(found[file][part], values, rtol=0, atol=tolerance, err_msg=f"{file}: {part}")


@pytest.mark.slow
@every_run
def test_a_stopped_run_loads_and_acts_as_it_did(release, name):
    shutil.copytree(folder(release) / name, "run")
    model = lrl.load_model(runs.LAST)
    assert type(model) is getattr(lrl, name.partition("-")[0])
    assert counts(model) == EXPECTED[release][name]["stopped counts"]
    assert_close(behaviours(RUNS[name]), EXPECTED[release][name]["stopped"], 1e-5)


@pytest.fixture
def draws_as_released(monkeypatch):
    """Use up random numbers as the releases did, so that all else about a resumed run can be compared with theirs."""
    draw_points = RowSampler.draw_points
    starts_at = RowSampler.starts_at

    def by_rejection(self, count, rng):
        if self._tree is not None:
            return draw_points(self, count, rng)
        found = []
        while len(found) < count:
            rows = (rng.random(2 * count * (self.window.length or 1)) * self.filled).astype(np.int64)
            found += rows[self._starts[rows]].tolist()
        return np.array(found[:count])

    def only_when_needed(self, action, step):
        random = torch.rand(*action.shape[:-1], 1) < self.epsilon
        return torch.where(random, random_action(self.group, step), action) if random.any() else action

    monkeypatch.setattr(RowSampler, "draw_points", by_rejection)
    monkeypatch.setattr(RowSampler, "starts_at", lambda self, x: x if self._tree is None else starts_at(self, x))
    monkeypatch.setattr(EpsilonActor, "randomize", only_when_needed)
    monkeypatch.setattr("lightning_rl.replay.sampler.BLOCK_BYTES", 1)


@pytest.mark.slow
@every_run
def test_a_stopped_run_resumes_to_the_same_policy(release, name, draws_as_released):
    run, expected = RUNS[name], EXPECTED[release][name]
    shutil.copytree(folder(release) / name, "run")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model, trainer = run.fit(ckpt_path=runs.LAST)
    assert [str(each.message) for each in caught if LOST_STATE.search(str(each.message))] == []
    assert counts(model) | {"global_step": trainer.global_step} == expected["final counts"]
    assert_close({"last": behaviour(model.policy(), run)}, {"last": expected["final"]["last"]}, 1e-4)
    assert_close(behaviours(run), expected["final"], 1e-4)


@every_run
def test_the_rest_of_a_run_changes_its_policy_by_far_more_than_the_tolerance(release, name):
    expected = EXPECTED[release][name]
    assert 0 < expected["stopped counts"]["updates"] < expected["final counts"]["updates"]
    with pytest.raises(AssertionError):
        assert_close(expected["stopped"], expected["final"], 3e-3)
