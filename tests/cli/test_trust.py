"""A checkpoint runs none of the code that it names."""

import contextlib
import copy
import json
import sys
from pathlib import Path

import pytest
import torch

import lightning_rl as lrl

OWN_CODE = """
import pathlib
import lightning as L
from tests import runs, toys
import lightning_rl as lrl

pathlib.Path("imported").touch()
Env = toys.Counting
class Net(runs.OwnNetwork): pass
class Agent(lrl.PPO): pass
class Hook(L.Callback): pass
def double(reward): return 2 * reward
"""
NAMED = {"class_path": "theirs.Hook"}
DATA_MODULE = {"class_path": "lightning_rl.RolloutDataModule", "init_args": {"env": "", "reward_fn": "theirs:double"}}
PLANTED = [
    ("model", "class_path", "theirs.Agent"),
    ("model", "actor", {"class_path": "theirs.Net"}),
    ("model", "actor", "theirs.Net"),
    ("model", "actor", DATA_MODULE),
    ("model", "lr_milestones", [DATA_MODULE]),
    ("model", "actor", {"class_path": "lightning_rl.MLP", "init_args": {"activation": "theirs.Net"}}),
    ("model", "actor.class_path", "theirs.Net"),
    ("data", "class_path", "theirs.Env"),
    ("data", "env", "theirs:Env"),
    ("data", "env", "theirs.Env"),
    ("data", "env", "theirs:CartPole-v1"),
    ("data", "reward_fn", "theirs.double"),
    ("data", "collector", "theirs.double"),
    ("data", "wrappers", ["theirs.Env"]),
    ("data", "wrappers", [{"TransformReward": {"func": NAMED}}]),
    ("data", "env_kwargs", {"render_mode": NAMED}),
    ("data", "env_kwargs", json.dumps({"render_mode": NAMED})),
    ("data", "env_kwargs", '{"render_mode": {"\\x63lass_path": "theirs.Hook"}}'),
    ("data", "env_kwargs", {"render_mode": {"python_type": "tuple", "value": [NAMED]}}),
    ("data", "env_kwargs", {"env_id": "theirs:CartPole-v1"}),
    ("data", "info_keys", ['{"\\x63lass_path": "theirs.Hook"}']),
    ("model", "encoder", {"class_path": "theirs.Net"}),
    ("trainer", "callbacks", [NAMED]),
    ("trainer", "callbacks+", [NAMED]),
    ("trainer", "logger", "theirs.Hook"),
    ("trainer", "strategy", NAMED),
    ("trainer", "logger", {"class_path": "lightning.pytorch.loggers.CSVLogger", "dict_kwargs": {"name": NAMED}}),
]


@pytest.fixture
def theirs(command):
    """A module on the path that leaves a file when it is imported."""
    Path("theirs.py").write_text(OWN_CODE)
    sys.path.append(str(Path.cwd()))
    yield Path("imported")
    sys.modules.pop("theirs", None)


def open_in_every_way(command, path):
    statuses = [command(*words.split(), path) for words in ("evaluate --episodes 1", "collect --episodes 1 -o o.pkl")]
    statuses.append(command("export", path, "-o", "missing/policy.txt"))
    Path("o.pkl").unlink(missing_ok=True)
    with contextlib.suppress(lrl.UsageError):
        lrl.load_policy(path)
    assert set(statuses) <= {0, 2}
    return command.refusal("fit", "--ckpt_path", path)


@pytest.mark.slow
def test_nothing_that_a_checkpoint_names_is_imported(command, last, theirs):
    sound = torch.load(last)
    for part, key, value in PLANTED:
        checkpoint = copy.deepcopy(sound)
        section = checkpoint["lightning_rl"]
        for node in [section["config"][part], *[section["model"]] * (part == "model")]:
            (node if part == "trainer" or key == "class_path" else node["init_args"])[key] = value
        torch.save(checkpoint, "theirs.ckpt")
        message = open_in_every_way(command, "theirs.ckpt")
        assert not theirs.exists() and "--config" in message, (part, key, value)


def test_text_for_the_env_stays_text_whatever_it_spells(command, last, theirs):
    checkpoint, text = torch.load(last), '{"\\x63lass_path": "theirs.Hook"}'
    checkpoint["lightning_rl"]["config"]["data"]["init_args"]["env_kwargs"] = {"render_mode": text}
    torch.save(checkpoint, "theirs.ckpt")
    assert command("evaluate", "theirs.ckpt", "--episodes", 1) == 0
    resumed = torch.load(command.report("fit", "--ckpt_path", "theirs.ckpt", "--data.total_frames", 72)["last"])
    assert resumed["lightning_rl"]["config"]["data"]["init_args"]["env_kwargs"] == {"render_mode": text}
    assert not theirs.exists()


@pytest.mark.parametrize(
    ("key", "node"),
    [
        ("optimizer", {"class_path": "theirs.Hook"}),
        ("optimizer", "theirs.Hook"),
        ("optimizer", {"class_path": "torch.optim.SGD", "init_args": {"lr": NAMED}}),
        ("lr_scheduler", {"class_path": "torch.optim.lr_scheduler.LambdaLR", "init_args": {"lr_lambda": "theirs.f"}}),
    ],
)
def test_only_torchs_optimizers_and_schedulers_come_from_a_checkpoint(command, last, theirs, key, node):
    checkpoint = torch.load(last)
    checkpoint["lightning_rl"]["config"][key] = node
    torch.save(checkpoint, "theirs.ckpt")
    assert "--config" in command.refusal("fit", "--ckpt_path", "theirs.ckpt") and not theirs.exists()


def test_a_pickled_call_is_not_made(command, last):
    class Touch:
        def __reduce__(self):
            return open, ("imported", "w")

    torch.save(torch.load(last) | {"extra": Touch()}, "theirs.ckpt")
    assert "was not opened" in open_in_every_way(command, "theirs.ckpt")
    assert not Path("imported").exists()


def test_a_run_with_the_users_own_code_needs_its_config(command, theirs):
    own = "--model theirs.Agent --model.actor theirs.Net --data.env theirs:Env --data.reward_fn theirs.double"
    last = command.report("fit", "--config", "tiny.yaml", *own.split(), "--trainer.callbacks+=theirs.Hook")["last"]
    assert "--config" in command.refusal("fit", "--ckpt_path", last)
    given = ("--config", "run/config.yaml")
    assert command.report("fit", "--ckpt_path", last, *given, "--data.total_frames", 72)["frames"] == 72
    assert command.report("evaluate", last, *given)["return"] == 3
