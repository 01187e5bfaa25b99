"""A SLURM job that is started again goes on in its folder, and no other job takes its place."""

import signal
from pathlib import Path

import pytest
import torch

import lightning_rl as lrl
from tests import toys
from tests.runs import LAST, At, Watch, data, fit, ppo, replaying


@pytest.fixture(autouse=True)
def _in_a_job(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "42", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda command: 0)


def start(model, stop=None, number=signal.SIGUSR1, module=None, root="run", **arguments):
    """Start the job, stop it at an (epoch, batch), and return the number of updates that it began with."""
    watch = Watch(lambda trainer, model, batch: model.updates)
    if stop is None:
        fit(model, module, root=root, logger=True, callbacks=[watch], **arguments)
    else:
        stopping = At(*stop, lambda: signal.raise_signal(number))
        with pytest.raises(SystemExit):
            fit(model, module, root=root, logger=True, callbacks=[watch, stopping], **arguments)
    return watch.seen[0]


@pytest.mark.slow
@pytest.mark.parametrize(("root", "folder"), [("run", "run"), (".", "lightning_logs/version_0")])
def test_each_start_goes_on_in_place_from_the_newest_save_and_the_last_leaves_nothing_behind(root, folder):
    whole, last = replaying(), replaying()
    fit(whole)
    assert start(replaying(), (0, 1), root=root) == 0
    assert start(replaying(), (1, 1), root=root) == 2
    assert start(replaying(), (2, 1), signal.SIGTERM, root=root) == 6
    assert start(last, root=root) == 18 and toys.same_weights(last, whole)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {Path(folder), Path(folder, "checkpoints")}
    assert not [path for path in files if path.name.startswith(("hpc", ".requeue"))]
    assert start(replaying(), root=root) == 0


@pytest.mark.slow
def test_another_job_and_another_run_of_the_same_job_start_afresh(monkeypatch):
    start(ppo(), (1, 1))
    assert start(ppo(), module=data(seed=1)) == 0
    monkeypatch.setenv("SLURM_JOB_ID", "43")
    assert start(ppo(), (0, 2)) == 0
    model = ppo()
    toys.trainer(default_root_dir="run").test(model, data(), verbose=False)
    assert model.updates == 0
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert start(ppo()) == 14 and lrl.load_model(LAST).frames == 72
    monkeypatch.setenv("SLURM_JOB_ID", "43")
    assert start(ppo()) == 3


def test_a_run_without_checkpoints_of_its_own_goes_on_in_place_too():
    start(ppo(), (1, 1), enable_checkpointing=False)
    assert start(ppo(), enable_checkpointing=False) == 14 and not list(Path("run").glob("[vh][ep][rc]*"))


def test_a_file_that_names_no_job_is_resumed_by_a_run_with_its_settings():
    start(ppo(center_rewards=False, correlated_share=0), (1, 1))  # As the release that wrote such files had it.
    next(Path("run").glob(".requeue*")).unlink()
    checkpoint = torch.load("run/hpc_ckpt_1.ckpt")
    del checkpoint["lightning_rl"]["job"]
    torch.save(checkpoint, "run/hpc_ckpt_1.ckpt")
    assert [start(model) for model in (ppo(lr=0.1), ppo(), ppo())] == [0, 14, 0]
