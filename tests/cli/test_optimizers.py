"""`--optimizer` and `--lr_scheduler`, as far as `model.use_optimizer`."""

import math
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import ReduceLROnPlateau
from torch.optim import SGD, Adam, RMSprop
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import lightning_rl as lrl

FIT = ("fit", "--config", "tiny.yaml")


@pytest.fixture
def calls(monkeypatch):
    """The classes and arguments of each call of `use_optimizer`."""
    seen = []

    def use_optimizer(self, optimizer=None, lr_scheduler=None):
        seen.append([x and (x.func, x.keywords) for x in (optimizer, lr_scheduler)])

    monkeypatch.setattr(lrl.PPO, "use_optimizer", use_optimizer, raising=False)
    return seen


def test_without_either_the_model_keeps_its_own(command, calls):
    command.report(*FIT)
    assert not calls and "optimizer" not in yaml.safe_load(Path("run/config.yaml").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--optimizer SGD --optimizer.momentum 0.9 --lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.01",
            [(SGD, {"momentum": 0.9}), (OneCycleLR, {"max_lr": 0.01})],
        ),
        ("--optimizer torch.optim.Adam --optimizer.init_args.betas [0.5,0.9]", [(Adam, {"betas": (0.5, 0.9)}), None]),
        (
            "--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor eval/return --lr_scheduler.mode max",
            [None, (ReduceLROnPlateau, {"monitor": "eval/return", "mode": "max"})],
        ),
    ],
)
def test_only_what_was_written_reaches_the_model_and_comes_back_on_resume(command, calls, flags, expected):
    last = command.report(*FIT, *flags.split())["last"]
    assert command.report("fit", "--ckpt_path", last, "--data.total_frames", 72)["frames"] == 72
    command.report("fit", "--config", "run/config.yaml")
    assert calls == [expected] * 3


def test_a_config_gives_them_too_and_flags_win(command, calls):
    Path("more.yaml").write_text("optimizer: {class_path: SGD, init_args: {lr: 1e-2, momentum: 0.5, nesterov: true}}")
    command.report(*FIT, "--config", "more.yaml", "--optimizer", "RMSprop", "--optimizer.momentum", 0.25)
    command.report(*FIT, "--config", "more.yaml", "--optimizer", "null")
    assert calls == [[(RMSprop, {"lr": 0.01, "momentum": 0.25}), None]]


def test_a_function_of_the_users_comes_back_with_the_config(command, calls):
    last = command.report(*FIT, "--lr_scheduler", "LambdaLR", "--lr_scheduler.lr_lambda", "math.cos")["last"]
    assert "--config" in command.refusal("fit", "--ckpt_path", last)
    command.report("fit", "--ckpt_path", last, "--config", "run/config.yaml")
    assert calls == [[None, (LambdaLR, {"lr_lambda": math.cos})]] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer sgd", "Did you mean 'SGD'?"),
        ("--optimiser SGD", "Did you mean 'optimizer'?"),
        ("--optimizer torch.nn.Linear", "It must derive from torch's Optimizer"),
        ("--optimizer.lr 0.1", "optimizer needs a class, as in --optimizer NAME"),
        ("--optimizer SGD --optimizer.momentun 0.9", "not a setting of SGD. Did you mean 'momentum'?"),
        ("--optimizer SGD --optimizer.params []", "optimizer.params is not a setting"),
        ("--optimizer SGD --optimizer.momentum high", "optimizer.momentum must be a number, not 'high'"),
        ("--optimizer SGD --optimizer.nesterov true", "optimizer: Nesterov momentum requires a momentum"),
        ("--lr_scheduler OneCycle", "Did you mean 'OneCycleLR'?"),
        ("--lr_scheduler OneCycleLR", "Give --lr_scheduler.max_lr"),
        ("--lr_scheduler ReduceLROnPlateau", "Give --lr_scheduler.monitor"),
        (
            "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 1 --lr_scheduler.pct_start 2",
            "lr_scheduler: Expected float",
        ),
    ],
)
def test_a_mistake_is_one_line(command, calls, flags, message):
    assert message in command.refusal(*FIT, *flags.split())
    assert not calls and not Path("run").exists()


def test_an_optimizer_lists_its_settings(command):
    assert command("fit", "--optimizer.help", "SGD") == 0 and "momentum" in command.out
