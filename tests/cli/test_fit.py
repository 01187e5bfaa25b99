import errno
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

import lightning_rl as lrl
from lightning_rl.cli import COMMANDS
from lightning_rl.results.runs import read_scalars
from lightning_rl.settings.config_files import parse_value
from lightning_rl.training.logging import RunProgressBar
from tests import runs, toys

FIT = ("fit", "--config", "tiny.yaml")


def test_flags_alone_train_and_report(command):
    words = "fit --model DQN --data.env CartPole-v1 --data.total_frames 1e2 --data.frames_per_epoch=1e2"
    assert command(*words.split(), "--trainer.accelerator", "cpu") == 0
    assert "Trained on 100 frames.\neval/return: " in command.out
    assert lrl.load_model("lightning_logs/version_0/checkpoints/best.ckpt").frames == 100


def test_flags_win_over_files_and_later_files_over_earlier_ones(command):
    Path("more.yaml").write_text("model: {lr: 1e-2, gamma: 0.5, batch_size: '2'}")
    flags = "--model.gamma 0.25 --model.actor GRU --model.actor.hidden_size 5 --data.total_frames 1e6"
    assert command(*FIT, "--config", "more.yaml", *flags.split(), "--print_config") == 0
    config = yaml.safe_load(command.out)
    model = config["model"]["init_args"]
    assert (model["lr"], model["gamma"], model["batch_size"]) == (0.01, 0.25, 2)
    assert model["actor"]["init_args"]["hidden_size"] == 5 and not Path("run").exists()
    assert repr(config["data"]["init_args"]["total_frames"]) == "1000000"


def test_later_layers_change_single_keys_of_a_mapping(command):
    Path("more.yaml").write_text("data: {env_kwargs: {a: 1, prices: {low: 1, high: 2}}}")
    flags = ["--data.env_kwargs", "{b: '12e3'}", "--data.env_kwargs.prices.high", "3.0"]
    assert command(*FIT, "--config", "more.yaml", *flags, "--print_config") == 0
    merged = parse_value(command.out)["data"]["init_args"]["env_kwargs"]
    assert repr(merged) == repr({"a": 1, "prices": {"low": 1, "high": 3.0}, "b": "12e3"})


def test_infinity_is_a_number_for_the_trainer_too(command):
    Path("more.yaml").write_text("trainer: {gradient_clip_val: .inf}")
    stopping = [
        "--trainer.callbacks+=EarlyStopping",
        "--trainer.callbacks.monitor=a",
        "--trainer.callbacks.min_delta=.inf",
    ]
    assert command(*FIT, "--config", "more.yaml", *stopping, "--print_config") == 0
    trainer = yaml.safe_load(command.out)["trainer"]
    assert trainer["gradient_clip_val"] == trainer["callbacks"][0]["init_args"]["min_delta"] == float("inf")


def test_an_encoder_is_a_network_like_the_actor(command):
    words = (*FIT, "--model", "tests.cli.own_code.Encoded", "--model.encoder", "GRU")
    assert "Did you mean 'hidden_size'?" in command.refusal(*words, "--model.encoder.hidden", 3)
    model = lrl.load_model(command.report(*words, "--model.encoder.hidden_size", 3)["last"])
    assert (type(model.arguments["encoder"]), model.arguments["encoder"].hidden_size) == (lrl.GRU, 3)


@pytest.mark.parametrize(
    ("flags", "bars"),
    [
        ("--trainer.enable_progress_bar=null", [RunProgressBar]),
        ("--trainer.enable_progress_bar=true --trainer.callbacks=Timer", [RunProgressBar]),
        ("--trainer.enable_progress_bar=true --trainer.callbacks+=TQDMProgressBar", [TQDMProgressBar]),
        ("--trainer.enable_progress_bar=false", []),
        ("--trainer.enable_progress_bar=null --trainer.barebones=true", []),
    ],
)
def test_the_runs_progress_bar_is_the_default_and_no_setting(command, monkeypatch, flags, bars):
    seen = []
    monkeypatch.setattr(L.Trainer, "fit", lambda trainer, model, *_, **__: seen.extend([trainer, model]))
    assert command(*FIT, *flags.split()) == 0
    trainer, model = seen
    assert [type(each) for each in trainer.callbacks if isinstance(each, ProgressBar)] == bars
    assert "RunProgressBar" not in str(model.config)


def test_the_saved_config_repeats_the_run(command, last):
    again = command.report("fit", "--config", "run/config.yaml")["last"]
    assert "version_1" in again and toys.same_weights(lrl.load_model(again), lrl.load_model(last))


def test_a_checkpoint_alone_resumes_and_a_larger_total_wins(command, last):
    whole = command.report(*FIT, "--data.total_frames", 96, "--trainer.default_root_dir", "whole")
    assert command.report("fit", "--ckpt_path", last)["frames"] == 48
    report = command.report("fit", "--ckpt_path", last, "--data.total_frames", 96)
    assert Path(report["last"]) == last and toys.same_weights(lrl.load_model(last), lrl.load_model(whole["last"]))
    assert list(read_scalars(list(Path("run").glob("events.*")))["eval/return"]) == [24, 48, 72, 96]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["init_args"]["total_frames"] == 96


def test_a_given_argument_wins_or_is_refused_by_name(command, last):
    resume = ("fit", "--ckpt_path", last, "--data.total_frames", 72)
    assert "actor cannot change" in command.refusal(*resume, "--model.actor.hidden_sizes", "[9]")
    assert "seed_everything cannot change" in command.refusal(*resume, "--seed_everything", 5)
    assert command.report(*resume, "--model.lr", "0.125")["lr/actor"] == 0.125


@pytest.mark.slow
@pytest.mark.parametrize("limits", [({"total_frames": 72}, {}), ({"total_frames": None}, {"max_epochs": 3})])
def test_a_scripts_stopped_run_resumes_on_the_command_line(command, limits):
    def train(model, **arguments):
        module = runs.data("Pendulum-v1", env_kwargs={"g": 9.0}, max_episode_steps=7, seed=None, **limits[0])
        return runs.fit(
            model, module, gradient_clip_val=0.01, gradient_clip_algorithm="value", **limits[1], **arguments
        )

    train(whole := runs.replaying(lrl.SAC))
    torch.manual_seed(0)
    with pytest.raises(SystemExit):
        train(runs.replaying(lrl.SAC), root="run", callbacks=[runs.At(1, 1)])
    assert command.report("fit", "--ckpt_path", runs.LAST, "--trainer.accelerator", "cpu")["frames"] == 72
    assert toys.same_weights(lrl.load_model(runs.LAST), whole)


def test_stock_callbacks_and_loggers_come_back_with_the_checkpoint(command):
    stopping = ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=eval/length_std"]
    stopping += ["--trainer.callbacks.patience=2", "--trainer.callbacks.min_delta=1e9"]
    last = command.report(*FIT, *stopping, "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=csv")["last"]
    assert command.report("fit", "--ckpt_path", last, "--data.total_frames", 999)["frames"] == 72
    assert len(list(Path("csv").rglob("metrics.csv"))) == 2


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_exits_with_130(command, monkeypatch, times):
    monkeypatch.setattr(lrl.PPO, "after_update", lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(times)])
    assert command(*FIT) == 130 and "Traceback" not in command.err
    assert runs.LAST.exists() == (times == 1)


def test_a_run_that_fails_exits_with_1_and_one_line(command):
    assert command(*FIT, "--model.lr", "1e30") == 1
    assert command.err.startswith("error: The loss or its gradient became") and command.err.count("\n") == 1


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_disk_too_full_for_the_logs_is_one_line_too(command, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    writing = "tensorboard.summary.writer.record_writer.RecordWriter.write"
    monkeypatch.setattr(lrl.PPO, "after_update", lambda _: monkeypatch.setattr(writing, full))
    assert command(*FIT) == 1 and command.err == "error: Could not write a file: No space left on device.\n"


HELP = """
import contextlib, sys
from lightning_rl.cli import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
    assert not {"torch", "lightning", "gymnasium", "matplotlib", "pandas"} & sys.modules.keys(), words
"""


def test_help_imports_nothing_slow():
    shown = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert all(f"usage: lightning-rl {name}" in shown.stdout for name in COMMANDS)
