"""Whatever goes wrong, the last checkpoint and its replay stay whole and matching."""

import contextlib
import os
import resource
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from tests import toys
from tests.processes import in_child, on_ranks
from tests.runs import BEST, LAST, At, data, fit, ppo, replaying

pytestmark = pytest.mark.filterwarnings("error:The replay")


def names():
    return sorted(path.name for path in LAST.parent.iterdir())


def resumes_exactly():
    whole, resumed = replaying(), replaying()
    fit(whole)
    fit(resumed, ckpt_path=LAST, root="run")
    return toys.same_weights(resumed, whole) and len(names()) == 3


def test_the_replay_is_beside_last_ckpt_with_its_filled_rows_only():
    fit(replaying(replay_size=1_000_000), root="run")
    best, last, replay = names()
    assert (best, last) == ("best.ckpt", "last.ckpt") and replay.endswith(".rank0.pt")
    assert max(path.stat().st_size for path in LAST.parent.iterdir()) < 100_000
    assert "replay" not in torch.load(BEST)["lightning_rl"]
    rows = torch.load(LAST.with_name(replay))["rows"]
    assert len(rows["observation",]) == 72 + 2 * 6  # Each episode's last observation has a row too.


def die_during_a_save(operation, calls):
    """Be killed at the given call of a file operation, counted from the start of the second epoch's last.ckpt."""
    left, real = [calls], getattr(os, operation)

    def fatal(*arguments):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    class Arm(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 1:
                setattr(os, operation, fatal)

    fit(replaying(), root="run", callbacks=[Arm()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "calls", "frames"), [("fsync", 1, 24), ("fsync", 2, 24), ("replace", 2, 24), ("unlink", 1, 48)]
)
def test_a_kill_at_each_stage_of_a_save_loses_nothing_and_leaves_no_litter(operation, calls, frames):
    assert in_child(die_during_a_save, operation, calls)[0] == -signal.SIGKILL
    assert lrl.load_model(LAST).frames == frames and len(names()) > 3
    assert resumes_exactly()


def run_out_of_room(limit, rank=0, devices=1):
    fill = At(1, 0, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY)), rank)
    with pytest.raises(lrl.RunError) as failure:
        fit(replaying(), root="run", callbacks=[fill], devices=devices, limit_val_batches=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return str(failure.value)


@pytest.mark.parametrize(("limit", "file"), [(1000, ".rank0.pt"), (20_000, "last.ckpt")])
def test_a_full_disk_is_an_error_and_the_previous_checkpoint_stays(limit, file):
    _, message = in_child(run_out_of_room, limit)
    assert f"{file}: File too large. The previous checkpoint is unchanged." in message
    assert lrl.load_model(LAST).frames == 24 and len(names()) == 2
    assert resumes_exactly()


@pytest.mark.slow
def test_one_ranks_full_disk_stops_both_with_the_cause():
    statuses, messages = on_ranks(run_out_of_room, 1000, 1, 2)
    assert statuses == [0, 0] and messages[0] == messages[1] and "rank1.pt: File too large" in messages[0]
    token = torch.load(LAST)["lightning_rl"]["replay"]
    assert names() == ["last.ckpt", f"last.replay-{token}.rank0.pt", f"last.replay-{token}.rank1.pt"]


def save_and_resume_with_own_hooks():
    class Forgetful(lrl.DDPG):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1

        def on_load_checkpoint(self, checkpoint):
            self.mine = checkpoint["mine"]

    whole, first, resumed, reshaped = (Forgetful(**replaying().arguments) for _ in range(4))
    fit(whole, devices=2)
    fit(first, root="run", devices=2, max_epochs=1)
    fit(resumed, ckpt_path=LAST, devices=2)
    with pytest.raises(lrl.UsageError, match="reward_scale cannot change"):
        fit(reshaped, data(reward_scale=2.0), LAST, devices=2)
    return len(list(LAST.parent.glob("last.replay-*"))), resumed.mine, toys.same_weights(resumed, whole)


@pytest.mark.slow
def test_a_subclass_whose_checkpoint_hooks_do_not_call_super_saves_every_replay_and_is_still_checked():
    assert on_ranks(save_and_resume_with_own_hooks) == ([0, 0], [(2, 1, True)] * 2)


def test_state_that_could_not_be_opened_again_fails_the_save():
    class Keeping(L.Callback):
        def state_dict(self):
            return {"values": np.zeros(2)}

    with pytest.raises(lrl.RunError, match=r"could not be opened again.*numpy"):
        fit(ppo(), root="run", callbacks=[Keeping()])
    assert names() == []


@pytest.mark.parametrize("poison", [lambda loss: loss * np.nan, lambda loss: loss + np.inf], ids=["gradient", "loss"])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(poison):
    model = replaying()
    sound = model.loss
    model.loss = lambda batch: poison(sound(batch)) if model.updates == 6 else sound(batch)
    with pytest.raises(lrl.RunError, match=r"became (nan|inf) .* last good checkpoint is kept"):
        fit(model, root="run")
    assert lrl.load_model(LAST).frames == lrl.load_model(BEST).frames == 24
    assert resumes_exactly()


def test_weights_that_are_not_finite_are_never_saved():
    class Spoil(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 1:
                next(model.parameters()).data.fill_(np.inf)

    with pytest.raises(lrl.RunError, match="no longer finite"):
        fit(ppo(), root="run", callbacks=[Spoil()])
    assert lrl.load_model(LAST).frames == 24


def test_a_checkpoint_saved_after_fit_goes_on_exactly():
    whole, resumed = replaying(), replaying()
    fit(whole, data(total_frames=96))
    fit(replaying()).save_checkpoint(Path("kept") / "mine.ckpt")
    with contextlib.chdir("kept"):
        fit(resumed, data(total_frames=96), "mine.ckpt")
    assert toys.same_weights(resumed, whole)


def test_an_env_that_fails_on_the_actions_of_diverged_weights_is_not_blamed():
    model = replaying()
    model.after_update = lambda: model.updates == 4 and model.actors[0].tower.head.bias.data.fill_(np.nan)
    with pytest.raises(lrl.RunError, match="The loss or its gradient became nan"):
        fit(model, data("Pendulum-v1", env_kwargs={}))
