"""YAML as people write and save it."""

from pathlib import Path

import pytest

from lightning_rl.cli.config_files import parse_value, read_config
from lightning_rl.errors import UsageError

TEXT = "# Réglages\ndata:\n  total_frames: 1e6\n  env: CartPole-v1\nmodel:\n  lr: 3e-4\nroot: C:\\runs\\café\n"
CONFIG = {"data": {"total_frames": 10**6, "env": "CartPole-v1"}, "model": {"lr": 0.0003}, "root": "C:\\runs\\café"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \t\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, ending):
    Path("config.yaml").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert repr(read_config("config.yaml")) == repr(CONFIG)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e6", 10**6),
        ("2.5E5", 250_000),
        ("1.0e+6", 10**6),
        ("1_000", 1000),
        ("1e-3", 0.001),
        ("1.0", 1.0),
        ("e6", "e6"),
    ],
)
def test_numbers_with_exponents(text, value):
    assert repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  lr: 1\n  gamma: 1\n  lr: 2\n", "line 4: 'lr' is given twice"),
        ("model:\n\tlr: 1\n", "line 2: .* Indent with spaces"),
        ("model: [1\n", "line 2"),
        ("model: !!python/object/apply:print [1]\n", "line 1: could not determine a constructor"),
        ("", "holds no settings"),
        ("- model\n", "holds no settings"),
        ("\x01\x02", "cannot be read as text"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(text, message):
    Path("config.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_config("config.yaml")


def test_a_merged_key_may_be_overridden():
    Path("config.yaml").write_text("a: &shared {x: 1, y: 2}\nb: {<<: *shared, x: 3}\n")
    assert read_config("config.yaml")["b"] == {"x": 3, "y": 2}


def test_a_recipe_is_found_by_name_from_any_folder():
    assert read_config("ppo/cartpole") == read_config("configs/ppo/cartpole.yaml")
    assert read_config("ppo/cartpole")["data"]["init_args"]["env"] == "CartPole-v1"
