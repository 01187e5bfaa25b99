"""What a user wrote for the env reaches it unchanged, and what a file cannot hold can be given again."""

import datetime
import enum
import shlex
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from lightning_rl.arguments import to_plain, to_yaml, unsaved
from lightning_rl.settings.classes import build_value
from lightning_rl.settings.config_files import parse_value
from lightning_rl.settings.merging import gather
from tests import runs, toys
from tests.cli import own_code
from tests.cli.own_code import RECEIVED

OWN = "tests.cli.own_code"
REPORTED = {"site": "0420", "version": "1.10", "opens": "12:30", "prices": {1: 0.5}, "cap": float("inf")}
TRICKY_TEXT = ["0420", "1.10", "12:30", "12e3", "null", "no", "", " ", "[1]", "{a: 1}", "2024-02-30", '"\\', "a\u00a0b"]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(TRICKY_TEXT) | st.dates()
)
KEYS = st.sampled_from(["a.b", "actor", "init_args", "1", 1, 0.5, True, None])
IN_YAML = st.recursive(SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=3), max_leaves=6)
OBJECTS = [Path("a/b"), b"\0", np.float32(0.1), np.int64(3), np.eye(2, dtype="uint8"), {1, 2}, range(3), {(0, 1): 2}]
OBJECTS += [OrderedDict(a=(1,)), datetime.time(12, 30), datetime.datetime(2024, 1, 2, 3)]
IN_PYTHON = st.recursive(IN_YAML | st.sampled_from(OBJECTS), lambda x: st.lists(x, max_size=3).map(tuple), max_leaves=4)
NAMES = st.sampled_from(["site", "model", "encoder", "wrappers"])
few = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def received(command, monkeypatch):
    """Runs a command, and returns the arguments of each env and wrapper. `fit` makes its envs and does not train."""

    def make_envs(trainer, model, data, ckpt_path=None):
        for module in [*getattr(data, "clients", [data]), *getattr(data, "held_out", [])]:
            module.maker.make()
            module.evaluator.maker.make()

    def run(*words):
        RECEIVED.clear()
        with monkeypatch.context() as patch:
            patch.setattr(L.Trainer, "fit", make_envs)
            assert command(*words) == 0, command.err
        return list(map(repr, RECEIVED))

    monkeypatch.setitem(gym.registry, "Receiving-v0", gym.envs.registration.EnvSpec("Receiving-v0", own_code.Receiving))
    return run


@pytest.mark.slow
@few
@example(kwargs=REPORTED)
@example(kwargs={f"text_{number}": text for number, text in enumerate(TRICKY_TEXT)} | {"large": 1e16})
@given(kwargs=st.dictionaries(NAMES, IN_YAML, min_size=1))
def test_yaml_and_flags_reach_the_env_and_its_wrappers_unchanged(received, kwargs):
    data = {"env": "Receiving-v0", "env_kwargs": kwargs, "wrappers": [{f"{OWN}.Noting": kwargs}]}
    Path("more.yaml").write_text(to_yaml({"data": data}))
    assert received("fit", "-c", "tiny.yaml", "-c", "more.yaml") == [repr(kwargs)] * 4
    flags = [f"--data.eval_env_kwargs.{name}={to_yaml(value)}" for name, value in kwargs.items()]
    assert received("fit", "-c", "tiny.yaml", "--data.env=Receiving-v0", *flags) == ["{}", repr(kwargs)]
    playing = ("evaluate", "--random", "--episodes=1", "--env=Receiving-v0")
    assert received(*playing, f"--env_kwargs={to_yaml(kwargs)}") == [repr(kwargs)]


@pytest.mark.slow
@few
@example(kwargs=REPORTED)
@example(kwargs={"objects": OBJECTS, "text": TRICKY_TEXT, "size": (3, 4)})
@given(kwargs=st.dictionaries(NAMES, IN_PYTHON, min_size=1))
def test_a_scripts_arguments_come_back_from_its_checkpoint_and_its_config(received, last, kwargs):
    checkpoint = torch.load(last)
    config = checkpoint["lightning_rl"]["config"]
    config["data"] = runs.data("Receiving-v0", env_kwargs=kwargs).describe()
    torch.save(checkpoint, "script.ckpt")
    Path("script.yaml").write_text(to_yaml(config))
    assert received("fit", "--ckpt_path", "script.ckpt") == [repr(kwargs)] * 2
    assert received("fit", "--config", "script.yaml") == [repr(kwargs)] * 2
    assert received("evaluate", "script.ckpt", "--random", "--episodes=1") == [repr(kwargs)]


@settings(max_examples=200)
@given(IN_PYTHON)
def test_any_value_survives_being_described_written_merged_and_built(value):
    Path("saved.yaml").write_text(to_yaml({"data": to_plain({"env_kwargs": {"value": value}})}))
    merged = gather({}, ["saved.yaml", "saved.yaml"], [("data.env_kwargs.other", "1")])
    assert repr(build_value(merged["data"]["init_args"]["env_kwargs"])) == repr({"value": value, "other": 1})


def test_a_whole_run_keeps_the_types_through_resume_and_evaluate(command, received):
    written = '{site: "0420", version: "1.10", opens: "12:30", prices: {1: 0.5}, cap: .inf}'
    RECEIVED.clear()
    last = command.report("fit", "-c", "tiny.yaml", "--data.env=Receiving-v0", "--data.env_kwargs", written)["last"]
    command.report("fit", "--ckpt_path", last, "--data.total_frames", 72)
    command.report("evaluate", last, "--episodes", 1)
    assert set(map(repr, RECEIVED)) == set(received("fit", "-c", "run/config.yaml")) == {repr(REPORTED)}


def test_clients_and_held_out_envs_get_theirs_unchanged(received):
    lists = [f"--data.{name}_env_kwargs={to_yaml([REPORTED])}" for name in ("client", "held_out")]
    words = ("fit", "--model=Federated", "--model.algorithm=DQN", "--data.env=Receiving-v0", *lists)
    assert received(*words) == [repr(REPORTED)] * 4


@given(st.from_regex(r"[-+]?[0-9_.:]{1,4}([eE][-+]?[0-9]{1,2})?", fullmatch=True) | st.floats())
def test_what_looks_like_a_number_is_written_so_that_it_reads_the_same(value):
    assert repr(parse_value(to_yaml(value))) == repr(value)


def test_what_has_no_plain_form_is_marked_and_not_changed():
    objects = [enum.IntEnum("Level", "easy").easy, np.zeros(10**5), np.zeros((0, 3)), torch.Size([1])]
    plain = to_plain({"env_kwargs": {"objects": objects}, "wrappers": [{own_code.Noting: {}}]})
    assert len(unsaved(yaml.safe_load(to_yaml(plain)))) == 5


def advised(line, flag):
    """Return the value that a message shows for a flag."""
    return shlex.split(line.partition(f"{flag} ")[2].replace("'", ""))[0].rstrip(".,")


def test_a_dataframe_is_given_again_as_advised(command, monkeypatch):
    monkeypatch.setitem(gym.registry, "Market-v0", gym.envs.registration.EnvSpec("Market-v0", own_code.Market))
    runs.fit(runs.ppo(), runs.data("Market-v0", env_kwargs={"prices": own_code.prices(), "extra": 1}), root="run")
    for more in ([], ["--config", "run/config.yaml"], ["--env", f"{OWN}:Market"]):
        line = command.refusal("evaluate", runs.BEST, *more)
        assert "DataFrame in data.env_kwargs.prices" in line and "--config" not in line
        assert advised(line, "--env") == "module:function"
    assert command.report("evaluate", runs.BEST, "--env", f"{OWN}:market")["length"] == 5
    assert "env_kwargs and wrappers are not applied" in command.err
    own_code.prices().to_csv("prices.csv")
    table = "{prices: {class_path: pandas.read_csv, init_args: {filepath_or_buffer: prices.csv}}}"
    assert command.report("evaluate", runs.BEST, "--env_kwargs", table)["length"] == 5

    resume = ("fit", "--ckpt_path", runs.LAST, "--data.total_frames", 96, "--trainer.accelerator", "cpu")
    line = command.refusal(*resume)
    assert "{class_path: module.function}" in line and "with --data.env_kwargs.prices," in line
    assert command.report(*resume, "--data.env_kwargs.prices", f"{{class_path: {OWN}.prices}}")["eval/length"] == 5
    assert "Pass the run's own config with --config" in command.refusal("evaluate", runs.LAST)
    assert command.report("evaluate", runs.LAST, "--config", "run/config.yaml")["length"] == 5


def test_a_packages_env_id_and_wrapper_classes_are_given_again_as_advised(command, monkeypatch):
    """As with MiniGrid, the id is registered only once its package has been imported."""
    Path("grids.py").write_text("import gymnasium\ngymnasium.register('Grid-v0', 'tests.toys:Counting')")
    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", toys.Counting))
    runs.fit(runs.ppo(), runs.data("Grid-v0", wrappers=[own_code.Shortening]), root="run")
    del gym.registry["Grid-v0"]
    assert advised(command.refusal("evaluate", runs.BEST), "--env") == "module:function"
    assert command.report("evaluate", runs.BEST, "--env", f"{OWN}:shortened")["length"] == 2

    resume = ["fit", "--ckpt_path", runs.LAST, "--data.total_frames", 96, "--trainer.accelerator", "cpu"]
    assert "an import path with --data.wrappers" in command.refusal(*resume)
    resume += ["--data.wrappers", f"[{OWN}.Shortening]"]
    resume += ["--data.env", advised(command.refusal(*resume), "--data.env").replace("module", "grids")]
    assert command.report(*resume)["eval/length"] == 2
    assert "--config" in command.refusal("evaluate", runs.LAST, "--env", "CartPole-v1")
    assert command.report("evaluate", runs.LAST, "--config", "run/config.yaml")["length"] == 2


def test_an_object_in_the_model_is_given_again_as_advised(command):
    runs.fit(runs.ppo(actor=own_code.Activated(torch.nn.Mish())), runs.data("CartPole-v1", env_kwargs={}), root="run")
    assert "a --config file that names the model and its actor" in command.refusal("evaluate", runs.BEST)
    assert "give model.actor.layer by its class_path" in command.refusal(
        "evaluate", runs.BEST, "--config=run/config.yaml"
    )
    actor = f"{{class_path: {OWN}.Activated, layer: {{class_path: torch.nn.Mish}}}}"
    Path("model.yaml").write_text(f"model: {{class_path: PPO, actor: {actor}}}")
    assert command.report("evaluate", runs.BEST, "--config", "model.yaml")["episodes"] == 20
