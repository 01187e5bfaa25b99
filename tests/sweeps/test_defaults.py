"""A sweep that goes on finds its runs, and its new runs get the defaults that the others had."""

import shutil
from pathlib import Path

import pytest
import yaml

import lightning_rl as lrl
from lightning_rl.settings.lightning_cli import prepare
from lightning_rl.sweeps.api import _earlier_layout, _lay_out
from lightning_rl.sweeps.folders import open_defaults
from lightning_rl.sweeps.plan import Plan
from lightning_rl.sweeps.training import _as_flags, _keep_defaults
from tests.later_release import change_defaults
from tests.sweeps.dial import TINY
from tests.sweeps.test_changes import STORED

PENDULUM = {"data.env": "Pendulum-v1"}


def grid():
    return {"model": [lrl.SAC(tau=0.3), lrl.Federated(lrl.PPO(gamma=0.5))]}


def test_a_folder_keeps_its_name_when_defaults_change(monkeypatch):
    def names():
        layout = _lay_out(Plan([lrl.TD3(), PENDULUM]), grid(), None, 1, None)
        return [layout.root / variant.folder_name for variant in layout.variants]

    before = names()
    change_defaults(monkeypatch)
    assert names() == before


def test_a_released_sweep_of_objects_is_found_under_other_defaults(monkeypatch):
    """Commit a147960's code gave these names."""
    change_defaults(monkeypatch)
    folders = ["model=SAC_tau=0.3-10130524", "model=Federated_algorithm=PPO_gamma=0.5-c5a7be1f"]
    root = Path("lightning_logs/sweep_102144ce")
    assert _earlier_layout([PENDULUM], grid(), None, 1, None) is None
    shutil.copytree(STORED / "seeds", root / folders[0])
    layout = _earlier_layout([PENDULUM], grid(), None, 1, None)
    assert (layout.root, [variant.folder_name for variant in layout.variants]) == (root.resolve(), folders)


def test_a_new_run_of_a_released_sweep_gets_its_defaults_on_every_rank(command, monkeypatch):
    shutil.copytree(STORED / "seeds", "out")
    change_defaults(monkeypatch)
    open_defaults(Path("out"))
    flags = _as_flags(Plan([TINY, {"trainer.devices": 2, "model.observation_scaling": "running"}]).variant({}).settings)
    first_rank, _ = prepare([], None, flags)
    with pytest.warns(UserWarning, match="New runs keep the defaults that this sweep began with: .*gamma=0.99"):
        flags += _keep_defaults(first_rank, Path("out"))
    second_rank, _ = prepare([], None, flags)
    assert second_rank.model.describe() == first_rank.model.describe()
    assert (first_rank.model.gamma, first_rank.model.actor_network.hidden_sizes) == (0.99, [64, 64])


@pytest.mark.slow
def test_a_sweep_records_its_defaults_and_further_seeds_get_them():
    short = {"data.total_frames": 8}
    lrl.sweep(TINY, short, seeds=[1], episodes=1)
    recorded = yaml.safe_load(Path("out/defaults.yaml").read_text())
    assert recorded["lightning_rl.PPO"]["clip_range"] == lrl.load_model("out/seed_1").clip_range
    recorded["lightning_rl.PPO"] |= {"clip_range": 0.125, "update_epochs": 7}  # As if those had been the defaults.
    Path("out/defaults.yaml").write_text(yaml.safe_dump(recorded))
    lrl.sweep(TINY, short, seeds=[1, 2], episodes=1)
    added = lrl.load_model("out/seed_2")
    assert (added.clip_range, added.update_epochs) == (0.125, 1)
