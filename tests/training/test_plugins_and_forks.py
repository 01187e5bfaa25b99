"""Lightning's plugins and launchers that put a save, or a whole run, in another thread or process."""

import copy
import os
import threading
import time
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

import lightning_rl as lrl
from tests import toys
from tests.processes import free_port, on_ranks, result_in_child
from tests.runs import BEST, LAST, At, Watch, data, fit, ppo, replaying
from tests.training.helpers import Falling

pytestmark = pytest.mark.filterwarnings("error:The replay")


class Held(TorchCheckpointIO):
    """Writes only while `open` is set, and fails while `full` is."""

    def __init__(self):
        self.open, self.full, self.written = threading.Event(), False, threading.Event()
        self.open.set()

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.open.wait(60)
        if self.full:
            raise OSError("No space left on device")
        super().save_checkpoint(checkpoint, path, storage_options)
        if path.endswith("last.ckpt"):
            self.written.set()


def is_whole(frames):
    """Whether last.ckpt is from `frames`, and has its replay."""
    token = TorchCheckpointIO().load_checkpoint(LAST, weights_only=True)["lightning_rl"]["replay"]
    return lrl.load_model(LAST).frames == frames and LAST.with_name(f"last.replay-{token}.rank0.pt").exists()


def test_an_asynchronous_save_removes_nothing_before_it_is_written():
    held, seen = Held(), []

    def hold():
        held.written.wait(60)
        held.open.clear()

    def look_and_release():
        seen.append((is_whole(24), len(list(Path("theirs").iterdir()))))
        held.open.set()

    callbacks = [At(1, 0, hold), At(3, 0, look_and_release), ModelCheckpoint("theirs")]
    fit(replaying(), data(total_frames=96), root="run", plugins=[AsyncCheckpointIO(held)], callbacks=callbacks)
    assert seen == [(True, 1)] and is_whole(96)
    assert len(list(LAST.parent.iterdir())) == 3 and len(list(Path("theirs").iterdir())) == 1


def test_an_asynchronous_save_that_fails_leaves_the_one_before():
    held = Held()

    def fill():
        held.written.wait(60)
        held.full = True

    with pytest.raises(OSError, match="No space"):
        fit(replaying(), root="run", plugins=[AsyncCheckpointIO(held)], callbacks=[At(1, 0, fill)])
    assert is_whole(24)


def test_a_plugin_that_puts_its_writes_off_in_its_own_way_loses_nothing_either():
    class Later(TorchCheckpointIO):
        waiting = ()

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.teardown()
            self.waiting = (copy.deepcopy(checkpoint), path)

        def teardown(self):
            if self.waiting:
                super().save_checkpoint(*self.waiting)

    seen = []
    look = At(2, 0, lambda: seen.append(is_whole(24)))
    fit(replaying(), root="run", plugins=[Later()], callbacks=[look], limit_val_batches=0)
    assert seen == [True] and is_whole(72) and len(list(LAST.parent.iterdir())) == 2


class NoteFrames(L.Callback):
    def on_test_epoch_end(self, trainer, model):
        model.log("frames", float(model.frames), sync_dist=True)


def fit_and_test_in_forks(port):

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    model = ppo()
    forks = {"devices": 2, "strategy": "ddp_fork", "plugins": [AsyncCheckpointIO()]}
    fitter = fit(model, root="run", logger=True, callbacks=[Falling(), NoteFrames()], **forks)
    return [fitter.test(model, data(), ckpt_path=name, verbose=False)[0]["frames"] for name in ("best", "last")]


@pytest.mark.slow
def test_after_a_fit_in_forks_a_test_finds_the_best_weights_and_the_runs_folder():
    assert result_in_child(fit_and_test_in_forks, free_port()) == [32, 80]
    assert sorted(path for path in Path("run").rglob("*") if path.parent != Path("run")) == [BEST, LAST]


def test_a_trainer_that_was_made_in_another_thread_writes_the_usual_files():
    fitter = toys.trainer(default_root_dir="run", max_epochs=1)
    thread = threading.Thread(target=fitter.fit, args=(ppo(), data()))
    thread.start()
    thread.join()
    assert sorted(path for path in Path("run").rglob("*") if path.parent != Path("run")) == [BEST, LAST]


def test_a_trainer_that_validates_first_writes_the_usual_files():
    model, fitter = ppo(), toys.trainer(default_root_dir="run", callbacks=[Falling()])
    fitter.validate(model, data(), verbose=False)
    fitter.fit(model, data())
    fitter.test(model, data(), ckpt_path="best", verbose=False)
    assert model.frames == 24 and list(Path("run").glob("events.*"))


def validate_by_the_clock(devices):
    """An hour passes at the 5th update on the first rank, and at the 9th on the others."""
    real, hours = time.monotonic, []
    watch = Watch()
    ticks = [At(0, 4, lambda: hours.append(1), rank=0), At(1, 0, lambda: hours.append(1), rank=1)]
    time.monotonic = lambda: real() + 3600 * len(hours)
    try:
        fit(ppo(), devices=devices, val_check_interval="00:00:30:00", callbacks=[watch, *ticks])
    finally:
        time.monotonic = real
    return watch.evaluated


def test_a_validation_interval_in_time_is_kept_and_the_ranks_follow_one_clock():
    assert validate_by_the_clock(1) == [16, 72]
    assert on_ranks(validate_by_the_clock, 2) == ([0, 0], [[32, 80]] * 2)
