"""YAML as people write and save it."""

from pathlib import Path

import pytest

from lightning_rl.errors import UsageError
from lightning_rl.settings.config_files import MAX_BYTES, MAX_DEPTH, MAX_VALUES, parse_value, read_config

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
        ("1e18", 10**18),
        ("1.0e+18", 1e18),
        ("12:30", "12:30"),
        ("0420", "0420"),
        ("0", 0),
        ("0x10", 16),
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


def doubling(first, step, times=40):
    """A few hundred bytes in which each anchor holds the one before it twice."""
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {step.replace('*', f'*a{n}')}" for n in range(times))]
    )


BEYOND_THE_LIMITS = {
    "date": ("start: 2024-02-30", "2024-02-30 is not a valid date. If it is text, put it in quotes"),
    "tag": ("flag: !!bool 7", "7 is not a valid bool"),
    "digits": ("count: " + "9" * 5000, "is not a valid int"),
    "cycle": ("a: &a [1, *a]", "the alias *a is inside the value"),
    "nesting": ("a: " + "[" * 5000 + "]" * 5000, "nested more than 50 deep"),
    "nesting by aliases": (doubling("[1]", "[*]", 60), "nested more than 50 deep"),
    "aliases": (doubling("[1]", "[*, *]"), "more than 50,000 values"),
    "merges": (doubling("{x: 1}", "{<<: [*, *]}", 20), "more than 50,000 values"),
    "aliases of text": (doubling("x" * 10_000, "[*, *]", 10), "2,000,000 characters"),
    "values": ("a: [" + "1," * MAX_VALUES + "]", "more than 50,000 values"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("text", "message"), BEYOND_THE_LIMITS.values(), ids=BEYOND_THE_LIMITS)
def test_what_cannot_be_held_is_one_line_from_a_file_and_from_a_flag(command, text, message):
    Path("config.yaml").write_text(text)
    assert message in (line := command.refusal("fit", "--config", "config.yaml")) and "config.yaml, line " in line
    assert message in command.refusal("fit", "--config", "tiny.yaml", "--data.env_kwargs", text)
    assert message in command.refusal("evaluate", "--random", "--env_kwargs", text)


def test_a_binary_file_is_one_line(command):
    Path("config.yaml").write_bytes(bytes(range(128, 256)))
    assert "cannot be read as text" in command.refusal("fit", "--config", "config.yaml")


def test_a_large_file_is_refused_by_its_size(command):
    Path("config.yaml").write_bytes(b"#" * (MAX_BYTES + 1))
    assert "2,000,000 bytes" in command.refusal("fit", "--config", "config.yaml")


def test_what_is_within_the_limits_is_read():
    deep = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    Path("config.yaml").write_text(f"# {' ' * 100_000}x\nstart: '2024-02-30'\ndeep: {deep}\nhours: {[0.5] * 8760}")
    config = read_config("config.yaml")
    assert (config["start"], str(config["deep"]), config["hours"]) == ("2024-02-30", deep, [0.5] * 8760)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("word", ["Größe", "São João", "Søren", "€5", "µm °C"])
def test_a_few_accents_keep_their_meaning(word, encoding):
    Path("config.yaml").write_bytes(f"model: PPO\ndata:\n  site: {word}\n".encode(encoding))
    assert read_config("config.yaml")["data"]["site"] == word


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("site", ["a", "ab", "é", "éa"])
def test_a_file_that_is_mostly_punctuation_is_still_text(site, encoding):
    rows = ["#|" * 39] * 9
    Path("config.yaml").write_bytes(f"map: {rows}\nsite: {site}\n".encode(encoding))
    assert read_config("config.yaml") == {"map": rows, "site": site}


def test_what_editors_leave_behind_is_dropped_but_values_keep_their_spaces():
    text = "data:\n\t\n\u00a0\u00a0site:\u00a0'a\u00a0b'\nmap: |\n  x \n  xx\n\x1a"
    Path("config.yaml").write_text(text, encoding="utf-8")
    assert read_config("config.yaml") == {"data": {"site": "a\u00a0b"}, "map": "x \nxx\n"}


def test_a_merged_key_may_be_overridden():
    Path("config.yaml").write_text("a: &shared {x: 1, y: 2}\nb: {<<: *shared, x: 3}\n")
    assert read_config("config.yaml")["b"] == {"x": 3, "y": 2}


def test_a_recipe_is_found_by_name_from_any_folder():
    assert read_config("ppo/cartpole") == read_config("configs/ppo/cartpole.yaml")
    assert read_config("ppo/cartpole")["data"]["init_args"]["env"] == "CartPole-v1"
