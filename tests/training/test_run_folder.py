"""A run never writes over another run's files."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_rl as lrl
from lightning_rl.checkpoints.saving import RunFolder
from tests import toys
from tests.processes import in_child
from tests.runs import BEST, LAST, At, data, fit, ppo, replaying


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plain_fit(model, ckpt_path=None, **arguments):
    return fit(model, ckpt_path=ckpt_path, logger=True, enable_checkpointing=True, **arguments)


def test_a_run_folder_holds_the_config_the_events_and_two_checkpoints():
    fit(ppo(lr=0.125), data(seed=None), root="run", logger=True, max_epochs=2)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["model"]["init_args"]["lr"] == 0.125 and config["trainer"]["max_epochs"] == 2
    assert isinstance(config["data"]["init_args"]["seed"], int)
    assert list(Path("run").glob("events.out.tfevents.*")) and sorted(LAST.parent.iterdir()) == [BEST, LAST]


@pytest.mark.parametrize("ckpt_path", [None, BEST])
def test_a_second_run_or_a_branch_from_best_gets_its_own_folder(ckpt_path):
    fit(ppo(), root="run", logger=True, max_epochs=1)
    before = contents("run")
    fit(ppo(), ckpt_path=ckpt_path, root="run", logger=True)
    assert contents("run").items() > before.items()
    assert lrl.load_model("run/version_1/checkpoints/last.ckpt").frames == 72
    assert Path("run/version_1/checkpoints/best.ckpt").exists()


def test_a_trainer_that_fits_again_takes_its_logs_to_the_new_folder():
    model = ppo()
    fitter = fit(model, root="run", logger=True)
    before = contents("run")
    fitter.fit(model, data(total_frames=96))
    new = contents("run").items() - before.items()
    assert model.frames == 96 and {path.parts[1] for path, _ in new} == {"version_1"}


def test_with_no_root_runs_are_numbered_and_resume_in_place():
    plain_fit(ppo(), max_epochs=1)
    plain_fit(ppo(), max_epochs=1)
    plain_fit(ppo(), "lightning_logs/version_0/checkpoints/last.ckpt")
    assert [lrl.load_model(path).frames for path in sorted(Path().rglob("last.ckpt"))] == [72, 24]


def test_with_no_root_a_run_shares_the_folder_of_a_logger_that_numbers_its_own():
    for _ in range(2):
        fit(ppo(), logger=TensorBoardLogger("."), enable_checkpointing=True, max_steps=1)
    assert [path.parent.name for path in sorted(Path().rglob("config.yaml"))] == ["version_0", "version_1"]


@pytest.mark.filterwarnings("error:The replay")
def test_a_moved_run_goes_on_where_it_now_is():
    whole, resumed = replaying(), replaying()
    fit(whole)
    fit(replaying(), root="run", max_epochs=1)
    shutil.move("run", "moved [1]")
    plain_fit(resumed, "moved [1]/checkpoints/last.ckpt")
    assert list(Path().iterdir()) == [Path("moved [1]")] and toys.same_weights(resumed, whole)


def test_resuming_under_another_root_leaves_the_first_folder_alone():
    fit(replaying(), root="run", max_epochs=1)
    before = contents("run")
    fit(replaying(), ckpt_path=LAST, root="branch")
    assert contents("run") == before and lrl.load_model("branch/checkpoints/last.ckpt").frames == 72


def test_a_users_own_config_is_not_taken_for_a_runs():
    fit(ppo(), root="run", max_epochs=1)
    shutil.copytree(LAST.parent, "checkpoints")
    Path("config.yaml").write_text("mine: 1")
    plain_fit(ppo(), "checkpoints/last.ckpt")
    assert Path("config.yaml").read_text() == "mine: 1"


def resume_too():
    with pytest.raises(lrl.UsageError, match="still going"):
        fit(ppo(), ckpt_path=LAST, root="run")
    assert fit(ppo(), ckpt_path=LAST, root="other").current_epoch == 3


def test_a_run_that_is_still_going_can_be_resumed_only_under_another_root():
    statuses = []
    fit(ppo(), root="run", callbacks=[At(1, 0, lambda: statuses.append(in_child(resume_too)[0]))])
    assert statuses == [0]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_flock_still_holds_one_run_in_a_folder(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    def resume_meanwhile():
        with pytest.raises(lrl.UsageError, match=r"still going.*remove .*run/\.lock\.holder"):
            RunFolder("run", LAST)

    fit(ppo(), root="run", max_epochs=1)
    monkeypatch.setattr("fcntl.flock", flock)
    fit(ppo(), ckpt_path=LAST, root="run", max_epochs=2, callbacks=[At(1, 0, resume_meanwhile)])
    fit(ppo(), ckpt_path=LAST, root="run")
    assert lrl.load_model(LAST).frames == 72


def without_flock(ckpt_path, callbacks):
    fcntl.flock = Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))
    fit(ppo(), ckpt_path=ckpt_path, root="run", callbacks=callbacks)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def test_without_flock_a_killed_run_is_resumed():
    assert in_child(without_flock, None, [At(1, 1, kill)])[0] == -signal.SIGKILL
    assert in_child(without_flock, LAST, [])[0] == 0 and lrl.load_model(LAST).frames == 72


def test_a_root_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(lrl.UsageError, match=r"Cannot write to .*file.* Choose another default_root_dir"):
        fit(ppo(), root="file/run")


def test_a_checkpoint_cannot_have_other_files_removed():
    def periodic():
        return [ModelCheckpoint(dirpath=".", every_n_train_steps=5)]

    fit(ppo(), root="run", callbacks=periodic(), max_epochs=1)
    Path("notes.txt").touch()
    checkpoint = torch.load(LAST)
    checkpoint["callbacks"][periodic()[0].state_key]["best_model_path"] = str(Path("notes.txt").resolve())
    torch.save(checkpoint, LAST)
    fit(ppo(), ckpt_path=LAST, root="run", callbacks=periodic())
    assert Path("notes.txt").exists()
