"""SIGTERM and Ctrl-C save and stop."""

import os
import signal
import subprocess
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

import lightning_rl as lrl
from lightning_rl.training import signals
from tests import toys
from tests.processes import in_child, on_ranks
from tests.runs import LAST, At, Watch, data, fit, ppo, replaying, terminate


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_after_the_update_in_progress_and_exits_with_its_status(number, status):
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    with pytest.raises(SystemExit) as stop:
        fit(ppo(), root="run", callbacks=[At(0, 5, lambda: signal.raise_signal(number))])
    assert stop.value.code == status and lrl.load_model(LAST).updates == 6
    assert [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)] == handlers


def test_a_closed_terminal_saves_and_stops_the_run_unless_it_is_under_nohup():
    hang_up, before = At(0, 5, lambda: signal.raise_signal(signal.SIGHUP)), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(ppo(), callbacks=[hang_up], max_steps=8).global_step == 8
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with pytest.raises(SystemExit, match="129"):
            fit(ppo(), root="run", callbacks=[hang_up])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert lrl.load_model(LAST).updates == 6


@pytest.mark.parametrize(("hook", "updates"), [("on_sanity_check_start", 0), ("on_train_epoch_end", 12)])
def test_a_signal_outside_the_updates_saves_too(hook, updates):
    whole, resumed, callback = ppo(), ppo(), L.Callback()
    setattr(callback, hook, lambda *_: terminate())
    with pytest.raises(SystemExit, match="143"):
        fit(ppo(), root="run", callbacks=[callback])
    assert lrl.load_model(LAST).updates == updates
    assert fit(resumed, ckpt_path=LAST).current_epoch == fit(whole).current_epoch
    assert toys.same_weights(resumed, whole)


def test_a_second_ctrl_c_stops_at_once():
    model = ppo()
    with pytest.raises(SystemExit):
        fit(model, root="run", callbacks=[At(0, 5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])])
    assert model.updates == 5 and not LAST.exists()


def signal_the_whole_job(number):
    class AsRolloutsStart(lrl.PPO):
        def before_rollout(self):
            if self.frames == 32:
                subprocess.run(["sh", "-c", f"kill -{int(number)} -{os.getpid()}"], start_new_session=True, check=True)

    fit(AsRolloutsStart(**ppo().arguments), data(stepping="subprocess"), root="run")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_env_processes_outlast_a_signal_to_the_whole_job(number):
    assert in_child(signal_the_whole_job, number)[0] == 128 + number
    assert torch.load(LAST)["state_dict"]["frames"] == 40


def stop_one_rank_and_resume():
    signals.UPDATES_BETWEEN_ASKING = 4  # Those of one rollout.
    results = []
    for make in (lambda: ppo(actor=lrl.GRU(4), sequence_length=2), lambda: replaying(lrl.TD3, prioritized=True)):
        whole, resumed, longer = make(), make(), {"total_frames": 144, "frames_per_epoch": 48}
        root = type(whole).__name__
        fit(whole, data(**longer), devices=2)
        with pytest.raises(SystemExit) as stop:
            fit(make(), data(**longer), devices=2, root=root, callbacks=[At(1, 1, rank=1)])
        last = Path(root, "checkpoints/last.ckpt")
        frames = lrl.load_model(last).frames
        fit(resumed, data(**longer), last, devices=2)
        results.append((stop.value.code, frames, toys.same_weights(resumed, whole)))
    return results


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly():
    assert on_ranks(stop_one_rank_and_resume) == ([0, 0], [[(143, 64, True)] * 2] * 2)


def test_slurms_requeue_signal_waits_for_the_end_of_an_update(monkeypatch):
    commands, whole, requeued = [], ppo(), ppo()
    fit(whole)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    warning = At(1, 1, lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        fit(ppo(), root="run", plugins=[SLURMEnvironment()], callbacks=[warning])
    assert commands == [["scontrol", "requeue", "42"]]
    fit(requeued, ckpt_path="run/hpc_ckpt_1.ckpt")
    assert lrl.load_model(LAST).updates == 14 and toys.same_weights(requeued, whole)


def test_a_requeued_replay_algorithm_finds_its_checkpoint_and_resumes_exactly(monkeypatch):
    whole, requeued = replaying(), replaying()
    fit(whole)
    for name, value in {"SLURM_JOB_ID": "42", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda command: 0)
    with pytest.raises(SystemExit):
        fit(replaying(), root="run", callbacks=[At(1, 1, lambda: signal.raise_signal(signal.SIGUSR1))])
    watch = Watch(lambda trainer, model, batch: model.updates)
    fit(requeued, root="run", callbacks=[watch])
    assert watch.seen[0] == 6 and toys.same_weights(requeued, whole)


def test_the_first_sigterm_is_acknowledged_its_echo_is_ignored_and_a_later_one_stops_a_hung_run(monkeypatch, capfd):
    def hang():
        terminate()
        terminate()
        said.append(capfd.readouterr().err)
        monkeypatch.setattr("lightning_rl.training.signals.ECHO_SECONDS", 0)
        terminate()
        said.append("It went on.")

    said = []
    monkeypatch.setattr("lightning_rl.training.signals.ECHO_SECONDS", 999)
    with pytest.raises(SystemExit, match="143"):
        fit(ppo(), root="run", callbacks=[At(1, 1, hang)])
    assert [each.count("Got SIGTERM") for each in said] == [1]
    advice = f"Go on with: trainer.fit(model, data, ckpt_path='{LAST.resolve()}')"
    assert f"second SIGTERM. {advice}" in capfd.readouterr().err


def lose_a_rank():
    with pytest.raises(lrl.RunError) as failure:
        fit(ppo(), data(total_frames=144), root="run", devices=2, callbacks=[At(1, 1, lambda: os._exit(9), rank=1)])
    return str(failure.value)


def test_the_death_of_a_rank_ends_the_others_in_one_line_with_the_way_to_resume():
    statuses, (message, _) = on_ranks(lose_a_rank)
    assert statuses == [0, 9] and "\n" not in message
    assert message.startswith("Another process of the run has died") and message.endswith(f"{LAST}')")


def spoil_the_second_rank():
    def spoil_the_loss():
        loss = model.loss
        model.loss = lambda batch: loss(batch) * torch.nan

    def spoil_the_env():
        module.stream.collector.envs.backend.envs[0].offset = torch.nan

    said = []
    for spoil in (spoil_the_loss, spoil_the_env):
        model, module = ppo(), data(total_frames=144)
        with pytest.raises(lrl.RunError) as failure:
            fit(model, module, root=spoil.__name__, devices=2, callbacks=[At(1, 1, spoil, rank=1)])
        said.append(str(failure.value))
    return said


@pytest.mark.slow
def test_a_nan_on_one_rank_ends_each_in_one_line_with_the_way_to_resume():
    statuses, (first, second) = on_ranks(spoil_the_second_rank)
    assert statuses == [0, 0] and all("\n" not in line and "Go on with: " in line for line in first + second)
    assert "became nan" in first[0] and "became nan" in second[0]
    assert first[1].startswith("Another process of the run has died") and "Mend the env" in second[1]
