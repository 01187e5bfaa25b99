"""A path or a name reaches its class as it was typed."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from torch._inductor.runtime.cache_dir_utils import cache_dir

import lightning_rl as lrl
from lightning_rl.arguments import to_yaml
from lightning_rl.cli import fit
from lightning_rl.settings.config_files import parse_value, read_config
from lightning_rl.settings.lightning_cli import flags_as_layers, prepare
from lightning_rl.settings.merging import gather
from lightning_rl.settings.names import disguise, reveal

NAMES = ["logs #2", "1e3", "010", "null", "a: b", "[x]", "${X}", "{a}", "no", "2024-02-30", "'q'", "-1e3", "*a", "1.10"]
BC = ["--model=BC", "--trainer.max_steps=2", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


def write_log(path, episodes):
    steps = 2 * episodes
    with Path(path).open("wb") as file:
        np.savez(
            file,
            observations=np.arange(steps * 1.0),
            actions=np.arange(steps) % 2,
            rewards=np.ones(steps),
            terminals=[0, 1] * episodes,
        )


def data_of(*flags):
    return gather({}, (), [tuple(flag.split("=", 1)) for flag in flags])["data"]["init_args"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_name_reaches_the_classes_and_comes_back_from_the_saved_settings(command, name):
    Path(name).touch()
    words = ["--data.source", name, "--data.validation_source", name, "--data.cache_dir", name]
    words += ["--model.initial_weights", name, "--trainer.default_root_dir", name, "--data.columns.rewards", name]
    words += ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir", name, "--trainer.logger.name", name]
    words += ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.filename", name]
    words += ["--trainer.callbacks.every_n_train_steps=1e3"]
    first, _ = prepare([], None, [*BC, *words])
    Path("saved.yaml").write_text(to_yaml(first.resolved()))
    for cli in (first, prepare(["saved.yaml"], None, [])[0]):
        data, trainer = cli.datamodule, cli.trainer
        got = [data.source, data.validation_source, data.log.options.cache_dir, data.arguments["columns"]["rewards"]]
        got += [cli.model.initial_weights, trainer.default_root_dir, trainer.logger.save_dir, trainer.logger.name]
        assert [*got, trainer.checkpoint_callback.filename] == [name] * 9
        assert cli.resolved()["trainer"]["callbacks"][0]["init_args"]["every_n_train_steps"] == 1000


def test_a_run_trains_on_the_log_that_was_named_and_stays_in_one_folder(command, monkeypatch):
    monkeypatch.setenv("X", "expanded")
    write_log("logs", 3)
    write_log("logs #2", 5)
    folder = "a: [1] $X ${X} #3"
    command.report("fit", *BC, "--data.source", "logs #2", "--trainer.default_root_dir", folder)
    assert command.report("fit", "--ckpt_path", folder, "--trainer.max_steps=4")["updates"] == 4
    assert read_config(f"{folder}/config.yaml")["data"]["init_args"]["source"] == "logs #2"
    assert lrl.load_model(folder).data_identity["episodes"] == 5
    assert command.report("plot", folder, "--metric=loss/total")["groups"][0]["runs"][0]["step"] == 4
    assert command.report("inspect", folder)["data"]["init_args"]["source"] == "logs #2"
    assert {path.name for path in Path().iterdir()} == {"logs", "logs #2", "tiny.yaml", folder}


def test_a_name_may_look_like_a_negative_number(command):
    assert command("fit", "-c", "tiny.yaml", "--trainer.default_root_dir", "-1e3", "--print_config") == 0
    assert parse_value(command.out)["trainer"]["default_root_dir"] == "-1e3"


def test_lists_hold_names_and_null_unsets_where_nothing_has_that_name():
    assert data_of("data.source=[1e3, no, 'a #1', 7]") == {"source": ["1e3", "no", "a #1", "7"]}
    assert data_of("data.source=[ab]*.csv", "data.eval_env=null") == {"source": "[ab]*.csv", "eval_env": None}
    assert data_of("data.validation_groups=[7, 1.10, null]") == {"validation_groups": [7, "1.10", "null"]}
    assert data_of("data.fixed_agents={on: 1e3}") == {"fixed_agents": {"on": "1e3"}}
    assert data_of("data.demonstration_options.cache_dir=1e3") == {"demonstration_options": {"cache_dir": "1e3"}}
    assert data_of("data.total_frames=1e3", "data.max_gap=1e3") == {"total_frames": 1000, "max_gap": 1000}


@pytest.mark.parametrize("text", ["logs #2", "5 #2", "#1", "&a b", "> x", " a ", "--- a", "$HOME"])
def test_text_for_the_env_is_never_cut(text):
    assert data_of(f"data.env_kwargs.site={text}") == {"env_kwargs": {"site": text}}


def test_a_class_of_ones_own_says_which_settings_are_names(command):
    Path("labelled_ppo.py").write_text(
        "from __future__ import annotations\nfrom pathlib import Path\nimport lightning_rl as lrl\n"
        "class Labelled(lrl.PPO):\n"
        "    def __init__(self, label: str = '', notes: Path | None = None, count: int = 0, **kwargs):\n"
        "        super().__init__(**kwargs)\n"
    )
    sys.path.append(str(Path.cwd()))
    words = ["--model.label=1e3", "--model.notes=[a] b", "--model.count=1e3", "--model=labelled_ppo.Labelled"]
    given = prepare(["tiny.yaml"], None, words)[0].model.arguments
    assert (given["label"], given["notes"], given["count"]) == ("1e3", Path("[a] b"), 1000)


def test_a_sweep_s_flags_are_read_alike(command):
    words = ["--trainer.default_root_dir=010", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=1e3"]
    root, trainer = flags_as_layers([], [*words, "--trainer.logger.version=010"])
    logger = trainer["trainer"]["logger"]["init_args"]
    assert (root, logger["save_dir"], logger["version"]) == ({"trainer.default_root_dir": "010"}, "1e3", "010")


def test_in_a_config_file_a_number_is_no_name_and_quoted_digits_are_still_a_number(command):
    Path("more.yaml").write_text("trainer: {default_root_dir: 1e3}")
    assert "put it in quotes" in command.refusal("fit", "-c", "tiny.yaml", "-c", "more.yaml")
    Path("more.yaml").write_text("trainer: {default_root_dir: '1e3'}\nmodel: {lr: '1e-3'}")
    cli, _ = prepare(["tiny.yaml", "more.yaml"], None, [])
    assert (cli.trainer.default_root_dir, cli.model.lr) == ("1e3", 0.001)


@given(st.text())
@example("\udc80")
def test_any_text_comes_out_of_its_disguise(text):
    assert parse_value(disguise(text)) == disguise(text) and reveal(disguise(text)) == text


@pytest.mark.slow
def test_every_command_takes_a_run_s_folder_or_a_url(command, tmp_path):
    for root in ("run", f"memory://{tmp_path.name}/run"):
        command.report("fit", "-c", "tiny.yaml", "--trainer.default_root_dir", root)
        assert command.report("fit", "--ckpt_path", root, "--data.total_frames=72")["frames"] == 72
        assert command.report("inspect", root)["checkpoint"] == f"{root}/checkpoints/best.ckpt"
        assert command.report("evaluate", root, "--episodes=1", "--config", f"{root}/config.yaml")["episodes"] == 1
        (run,) = command.report("plot", root)["groups"][0]["runs"]
        assert run["folder"].endswith(root) and run["step"] == 72
    assert command.report("collect", root, "--episodes=2", "-o", "a.pkl")["episodes"] == 2


def test_a_cache_folder_that_cannot_be_made_is_one_line(command, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "file/cache")
    monkeypatch.setattr(fit, "run", lambda args: cache_dir())  # As importing Lightning does.
    assert "Set TORCHINDUCTOR_CACHE_DIR to another folder" in command.refusal("fit")
