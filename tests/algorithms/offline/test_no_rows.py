"""Nothing that an offline run writes holds a row of its log."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION

GENERATOR = np.random.default_rng(0)
SEEN = GENERATOR.normal(size=(12, 4, 3)).astype(np.float32)
LOG = [{"observations": x, "actions": GENERATOR.normal(size=3), "rewards": x[:3, 0]} for x in SEEN]
NET = {"actor": lrl.MLP([4]), "critic": lrl.MLP([4]), "batch_size": 4}
MODELS = {
    "transformer": lambda: lrl.DecisionTransformer(2, hidden_size=4, num_layers=1, max_timestep=4),
    "BC": lambda: lrl.BC(lrl.MLP([4]), 2),
    "IQL": lambda: lrl.IQL(**NET),
    "TD3BC": lambda: lrl.TD3BC(**NET),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*is far beyond")


def files_with_an_observation(pattern="*"):
    """Look for each row's bytes, in single and in double precision. torch stores tensors uncompressed."""
    rows = [row.astype(dtype).tobytes() for row in SEEN.reshape(-1, 3) for dtype in ("float32", "float64")]
    files = [file for file in Path().rglob(pattern) if file.is_file()]
    assert files
    return [file.name for file in files if any(row in file.read_bytes() for row in rows)]


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_checkpoints_logs_and_exports_hold_no_observation(make, fit):
    model = make()
    fit(model, LOG, 2, logger=True)
    lrl.export_policy(model, "policy.pt2")
    assert files_with_an_observation() == []


def test_a_stored_transformer_with_its_starts_still_warns_and_its_resume_writes_none(fit):
    last = fit(MODELS["transformer"](), LOG, 2).checkpoint_callback.last_model_path
    checkpoint = torch.load(last)
    del checkpoint[SECTION]["reachable_returns"]
    checkpoint[SECTION]["reachable"] = {"starts": torch.tensor(SEEN[:, 0]), "returns": torch.tensor(SEEN[:, 0, 0])}
    torch.save(checkpoint, last)
    assert files_with_an_observation() == ["last.ckpt"]
    policy = lrl.load_policy(last)
    policy.reset(target_return=9)
    with pytest.warns(UserWarning, match="is far beyond"):
        policy(SEEN[0, 0])
    fit(MODELS["transformer"](), LOG, 4, ckpt_path=last)
    assert files_with_an_observation() == []


@pytest.mark.parametrize("episodes", [1, 2, 40])
def test_no_return_that_a_start_achieved_is_called_out_of_reach(episodes, fit):
    starts = np.linspace(-3, 2, episodes)
    log = [{"observations": np.full(2, x), "actions": [0.1, 0.2], "rewards": np.full(2, x * x)} for x in starts]
    model = MODELS["transformer"]()
    fit(model, log, 1, {"validation_fraction": 0})
    policy = model.policy()
    policy.reset(target_return=2 * starts**2)
    with warnings.catch_warnings(action="error"):
        policy(starts[:, None])
