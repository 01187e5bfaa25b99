"""What a user got wrong is said in one line, with no traceback."""

import pickle
from pathlib import Path

import pytest
import torch

import lightning_rl as lrl
from lightning_rl.checkpoints.format import read_checkpoint
from tests import runs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fti", "Did you mean 'fit'?"),
        ("fit", "No model is given"),
        ("fit --config ppo/hoper", "Did you mean 'ppo/hopper'?"),
        ("fit tiny.yaml", "a file follows --config"),
        ("fit --model POP", "Did you mean 'PPO'?"),
        ("fit --model ppo", "Did you mean 'PPO'?"),
        ("fit --model PPO.", "Cannot import PPO."),
        ("fit --model.class_path null", "There is no class None"),
        ("fit --model PPO", "Give --data.env"),
        ("fit --model PPO --data.env CartPole-v1", "The run has no end"),
        ("fit --model nowhere.Agent", "Cannot import nowhere.Agent"),
        ("fit --model MLP --data.env CartPole-v1", "model cannot be MLP"),
        ("fit --ckpt_path run", "no checkpoint file at run"),
        ("fit --ckpt-path run", "Did you mean 'ckpt_path'?"),
        ("evaluate", "needs a checkpoint"),
        ("evaluate --random --epsiodes 3", "Did you mean '--episodes'?"),
        ("evaluate --random --episodes 0", "--episodes must be a whole number"),
        ("evaluate --random", "Name one with --env"),
        ("inspect CartPole-v1 --env_kwargs 3", "--env_kwargs: it must be a mapping"),
        ("inspect CartPol-v1", "Did you mean 'CartPole-v1'?"),
    ],
)
def test_a_wrong_command(command, words, message):
    assert message in command.refusal(*words.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.gama 0.9", "model.gama is not a setting of PPO. Did you mean 'gamma'?"),
        ("--model.actor.hidden_size 3", "Did you mean 'hidden_sizes'?"),
        ("--data.total_frame 9", "Did you mean 'total_frames'?"),
        ("--trainer.device 2", "Did you mean 'devices'?"),
        ("--trainer.callback+=Timer", "Did you mean 'callbacks'?"),
        ("--trainer.callbacks+=Early", "there is no class 'Early'"),
        ("--trainer.callbacks+=EarlyStopping", "arguments are required: monitor"),
        ("--modle.lr 1", "Did you mean 'model'?"),
        ("--lr 1", "Did you mean 'model.lr'?"),
        ("--data.lr 1", "Did you mean 'model.lr'?"),
        ("--model.lr", "--model.lr needs a value"),
        ("--model.lr fast", "model.lr must be a number, not 'fast'"),
        ("--model.lr -1", "lr must be a number above 0"),
        ("--model.schedule lineer", "model.schedule must be one of"),
        ("--model.actor.hidden_sizes 64", "model.actor.hidden_sizes must be a list such as [1, 2], not '64'"),
        ("--model.actor [64,64]", "model.actor needs a class"),
        ("--model 3", "model must hold"),
        ("--model.init_args 3", "model.init_args must hold"),
        ("--data.total_frames 1.5", "data.total_frames must be a whole number, not '1.5'"),
        ("--data.total_frames 1,000", "data.total_frames must be a whole number, not '1,000'"),
        ("--data.env_kwargs {gravity:1}", "CartPole-v1 cannot be made"),
        ("--data CartPole-v1", "There is no class 'CartPole-v1'"),
        ("--model DDPG --model.prefill_frames 99", "takes up the whole run"),
        ("--model SAC", "SAC cannot learn discrete actions"),
        ("--trainer.precision 64", "is not supported"),
        ("--trainer.devices 0", "devices"),
        ("--trainer.accelerator tpu", "torch_xla"),
        ("--trainer.num_nodes 2", "give --trainer.num_nodes 1"),
    ],
)
def test_a_wrong_setting(command, flags, message, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert message in command.refusal("fit", "--config", "tiny.yaml", *flags.split())
    assert not Path("run").exists()


def changed(source, change):
    checkpoint = torch.load(source)
    change(checkpoint["lightning_rl"])
    torch.save(checkpoint, "bad.ckpt")


def flip_a_weight(source):
    whole, weight = source.read_bytes(), torch.load(source)["state_dict"]["actors.0.tower.head.weight"]
    Path("bad.ckpt").write_bytes(whole.replace(weight.numpy().tobytes(), (-weight).numpy().tobytes()))


@pytest.mark.slow
def test_a_bad_checkpoint_says_what_is_wrong_with_it_in_every_command(command, last):
    bad = Path("bad.ckpt")
    for spoil, message in [
        (lambda: bad.write_bytes(last.read_bytes()[:-100]), "cut off or damaged"),
        (lambda: bad.write_bytes(b""), "cut off or damaged"),
        (lambda: flip_a_weight(last), "cut off or damaged"),
        (lambda: bad.write_text("<html>"), "not a lightning_rl checkpoint"),
        (lambda: bad.write_bytes(pickle.dumps({})), "not a lightning_rl checkpoint"),
        (lambda: torch.save({"state_dict": {}}, bad), "not a lightning_rl checkpoint"),
        (lambda: torch.save(torch.nn.Linear(1, 1), bad), "not a lightning_rl checkpoint"),
        (lambda: changed(last, lambda section: section.update(format=4)), "format 4, and this version reads up to 3"),
        (lambda: changed(last, lambda section: section.pop("model")), "lacks its weights or the description"),
    ]:
        spoil()
        for words in ("fit --ckpt_path", "evaluate", "collect -o out.pkl"):
            assert message in command.refusal(*words.split(), bad)
        assert message in command.refusal("fit", "--config", "tiny.yaml", "--model.initial_weights", bad)
        with pytest.raises(lrl.UsageError, match=message):
            runs.toys.trainer().validate(runs.ppo(), runs.data(), bad)
    assert read_checkpoint(last)["global_step"] == 12
