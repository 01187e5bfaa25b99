"""Where the command names a fix, the fix works."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_rl as lrl
from tests import runs, toys

FIT = "fit -c tiny.yaml --print_config"
OWN = "tests.cli.own_code"
PLAY = "evaluate --random --max_episode_steps 2 --episodes 1"


def follow(command, words, message, refused, *mended):
    """`words` has a gap. With `refused` in it the command gives the message, and with any of `mended` it succeeds."""
    assert message in command.refusal(*shlex.split(words.replace("...", refused)))
    for fix in mended:
        assert command(*shlex.split(words.replace("...", fix))) == 0, command.err


@pytest.mark.parametrize(
    "row",
    [
        ("... CartPole-v1", "Did you mean 'inspect'? See lightning-rl --help", "inspcet", "inspect", "--help"),
        ("export ...", "See lightning-rl export --help", "", "--help"),
        (f"{PLAY} ... CartPole-v1", "Did you mean '--env'", "--evn", "--env"),
        ("evaluate ...", "or --random with --env", "", "--random --env CartPole-v1"),
        (f"{PLAY} ...", "Name one with --env", "", "--env CartPole-v1"),
        (f"{PLAY} --env Pendulum-v1 --env_kwargs ...", "such as '{g: 9.0}'", "g=9", "'{g: 9.0}'"),
        (f"{PLAY} --env CartPole-v1 --episodes ...", "Lower it", "1000000000000", "2"),
        (f"{PLAY} --env {OWN}:Receiving --env_kwargs ...", "name in quotes", "'{on: 1}'", """'{"on": 1}'"""),
        (f"{PLAY} --env CartPole-v1 --video ...", "must end in .mp4 or .gif", "a.avi", "a.gif"),
        (f"{PLAY} --env ...", "Did you mean 'simple_spread_v4'", "mpe2/simple_spred_v4", "mpe2/simple_spread_v4"),
        (f"{PLAY} --env ...", "Did you mean 'balance'", "vmas/balanse", "vmas/balance"),
        (f"{PLAY} --env ...", "Check the name, and that it is on PYTHONPATH", "toys:Aim", "tests.toys:Aim"),
        ("fit --print_config -c ...", "Did you mean 'ppo/hopper'", "ppo/hoper", "ppo/hopper"),
        ("fit --print_config ...", "--model PPO --data.env CartPole-v1", "", "--model PPO --data.env CartPole-v1"),
        (f"{FIT} --model ...", "Give your own as module.Class", "Encoded", "tests.cli.own_code.Encoded"),
    ],
    ids=lambda row: row[1],
)
def test_advice_on_the_words_of_a_command(command, row):
    follow(command, *row)


SETTINGS = [
    ("a file follows --config", "tiny.yaml", "--config tiny.yaml"),
    ("Indent with spaces", "-c tabs.yaml", "-c spaces.yaml"),
    ("has the keys model, data and trainer", "-c list.yaml", "-c spaces.yaml"),
    ("Did you mean 'PPO'", "--model POP", "--model PPO"),
    ("Name an algorithm, such as PPO", "--model MLP", "--model PPO"),
    ("must hold a class_path and its init_args", "--model 3", "--model '{class_path: PPO, init_args: {gamma: 0.1}}'"),
    ("must hold names and values", "--model.init_args 3", "--model.init_args '{weight_decay: 0.1}'"),
    ("as in --model.actor NAME", "--model.actor [64,64]", "--model.actor GRU"),
    ("on PYTHONPATH", "--model.critic runs.OwnNetwork", "--model.critic tests.runs.OwnNetwork"),
    ("needs a value", "--model.warmup", "--model.warmup 0"),
    ("Did you mean 'model.lr'", "--data.lr 0.1", "--model.lr 0.1"),
    ("Did you mean 'gamma'", "--model.gama 0.5", "--model.gamma 0.5"),
    ("Give --data.env", "--data.env null", "--data.env tests.cli.own_code:Receiving"),
    ("put it in quotes", "--data.env_kwargs.day 2024-02-30", "--data.env_kwargs.day \"'2024-02-30'\""),
    ("such as devices: 2", "--trainer 2", "--trainer '{devices: 1}'"),
    ("give --trainer.num_nodes 1", "--trainer.num_nodes 2", "--trainer.num_nodes 1"),
    ("must derive from torch's Optimizer", "--optimizer torch.nn.Linear", "--optimizer torch.optim.SGD"),
    ("Give --lr_scheduler.max_lr", "--lr_scheduler OneCycleLR", "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.1"),
]


def test_advice_on_settings(command, monkeypatch):
    """One run takes all the fixes."""
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, text in {"tabs": "model:\n\tlr: 0.1", "spaces": "model:\n  lr: 0.1", "list": "- lr"}.items():
        Path(f"{name}.yaml").write_text(text)
    for message, refused, _ in SETTINGS:
        assert message in command.refusal("fit", "-c", "tiny.yaml", *shlex.split(refused))
    assert command.report("fit", *shlex.split(" ".join(mended for *_, mended in SETTINGS)))["frames"] == 48


def test_advice_after_training(command, last):
    collect = f"collect {last} --episodes 1"
    follow(command, f"{collect} -o ...", "Name a .pkl file, or a folder for Minari", "a.csv", "a.pkl", "a-v0")
    follow(command, f"{collect} -o ...", "choose another --output", "a.pkl", "b.pkl")
    follow(command, f"{collect} -o c.pkl --noise ...", "at most 1", "2", "1")
    follow(command, f"{collect} -o d.pkl --episodes ...", "Lower it", "1000000000000", "2")
    assert command("fit", "--ckpt_path", last, "--data.env", "Acrobot-v1") == 2 and "goes on" not in command.err
    resume = f"fit --ckpt_path {last} --data.total_frames 72 ..."
    follow(command, resume, "For new streams, give --data.seed", "--seed_everything 5", "--data.seed 5")


def test_advice_on_plots(command):
    command.report("fit", "-c", "tiny.yaml")
    Path("empty").mkdir()
    follow(command, "plot ...", "Name a run's folder", "absent", "run")
    follow(command, "plot ...", "Name the trainer.default_root_dir of a run", "empty", "run")
    follow(command, "plot run -o ...", "End its name in one of .png, .svg", "a.txt", "a.svg")
    follow(command, "plot run -o ...", "Choose another place", "tiny.yaml/a.svg", "a.svg")
    Path("empty/metrics.csv").write_text("name,score\nx,1\n")
    follow(command, "plot ...", "Name only folders of runs", ".", "run")
    shutil.copytree("run", "other")
    Path("other/config.yaml").write_text("model: [")
    follow(command, "plot run ...", "leave this run's folder out", "other", "")
    Path("run/events.out.tfevents.1").write_bytes(b"\x02" + bytes(11) + b"\xff" * 6)
    assert "Move it out of the run's folder" in command.refusal("plot", "run")
    Path("run/events.out.tfevents.1").rename("damaged")
    assert command("plot", "run") == 0


def test_a_stopped_run_with_its_own_code_goes_on_with_the_command_that_it_printed(command, monkeypatch):
    said, own = [], ("fit", "-c", "tiny.yaml", "--data.env", "tests.toys:Aim", "--trainer.default_root_dir")
    whole = command.report(*own, "my run")["last"]
    with monkeypatch.context() as patch:
        patch.setattr("lightning_rl.training.signals.rank_zero_info", said.append)
        patch.setattr(lrl.PPO, "after_update", lambda self: self.updates == 7 and runs.terminate())
        assert command(*own, "my run") == 128 + signal.SIGTERM
    last = command.report(*shlex.split(said[0].partition("Go on with: lightning-rl ")[2]))["last"]
    assert last.endswith("my run/version_1/checkpoints/last.ckpt")
    assert toys.same_weights(lrl.load_model(last), lrl.load_model(whole))


def test_without_a_screen_a_video_serves(command, monkeypatch):
    monkeypatch.setattr("lightning_rl.envs.rendering.has_screen", lambda: False)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    follow(
        command,
        f"{PLAY} --env CartPole-v1 ...",
        "--video out.mp4, or run under xvfb-run",
        "--render",
        "--video out.mp4",
    )


def film_hopper(variables):
    """Run in a new interpreter, since MuJoCo settles how it draws when it is imported."""
    inherited = {name: x for name, x in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")}
    words = [sys.executable, "-m", "lightning_rl", *PLAY.split(), "--env", "Hopper-v5", "--video", "out.gif"]
    return subprocess.run(words, env=inherited | variables, capture_output=True, text=True)


@pytest.mark.skipif(not all(map(find_library, ("EGL", "OSMesa"))), reason="EGL and OSMesa are not both installed")
def test_mujoco_draws_with_egl_or_with_osmesa():
    no_driver = {"__EGL_VENDOR_LIBRARY_DIRS": str(Path.cwd())}
    refused = film_hopper(no_driver)
    assert refused.returncode == 2 and "Install EGL" in refused.stderr and "MUJOCO_GL=osmesa" in refused.stderr
    assert [film_hopper(fix).returncode for fix in ({}, no_driver | {"MUJOCO_GL": "osmesa"})] == [0, 0]


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="xvfb is not installed")
def test_without_a_screen_xvfb_serves(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    words = ["xvfb-run", "-a", sys.executable, "-m", "lightning_rl", *PLAY.split(), "--env", "CartPole-v1", "--render"]
    assert "return: 2.00" in subprocess.check_output(words, text=True)


def test_an_endless_episode_ends_at_the_commands_own_step_limit(command, monkeypatch):
    monkeypatch.setattr("lightning_rl.data.playing.LONGEST_UNLIMITED_EPISODE", 20)
    words = ("evaluate", "--random", "--env", "tests.toys:Counting", "--env_kwargs", "{length: 900}")
    assert command.report(*words)["length"] == 20 and "evaluate's --max_episode_steps" in command.err
    assert command.report(*words, "--max_episode_steps", 30)["length"] == 30 and "step limit" not in command.err


def test_inspect_and_export_list_the_columns_of_a_policy(command):
    values = np.random.default_rng(0).normal(size=(60, 4))
    table = pd.DataFrame(values, columns=["inside", "outside", "valve", "reward"]).assign(episode=np.arange(60) // 6)
    log = lrl.TrajectoryDataModule(table, columns={"observations": ["inside", "outside"], "actions": "valve"})
    runs.fit(lrl.BC(lrl.MLP([8])), log, root="run", max_steps=1)
    for words in (["inspect"], ["export", "-o", "policy.pt2"]):
        assert command(*words, runs.LAST) == 0
        assert "observation columns: inside, outside\naction columns: valve" in command.out
