"""The names, arguments, members, config keys and flags that the released manual shows are all still there."""

import argparse
import importlib
import json
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.envs.lookup import TORCHRL_ENVS
from tests.release import surface

RELEASE = json.loads(surface.SNAPSHOT.read_text())
# The breaks that CHANGELOG.md gives an upgrade step for, beside the `NEW_DEFAULTS`.
DROPPED = [f"lightning_rl.SAC: {name} is gone" for name in ("noise", "noise_std", "ou_theta", "output_penalty")]
DROPPED += ["lightning_rl.Transitions: shared is gone", "lightning_rl.Transitions: reader is new and required"]
NEW_DEFAULTS = (
    "the default of compile was False and is 'auto'",
    "the default of observation_scaling was 'bounds' and is 'running'",
    "the default of normalize_rewards was False and is True",
    "the default of schedule was 'constant' and is 'linear'",
    "TD3: the default of noise was 'gaussian' and is 'ou'",
    "TD3: the default of noise_std was 0.2 and is 0.3",
    "TD3: the default of output_penalty was None and is 0.01",
    "TD3: the default of n_steps was 1 and is 3",
    "SAC: the default of n_steps was 1 and is None",
    "the default of gamma was 0.99 and is None",
)
OWNERS = [section.removeprefix("members of ") for section in RELEASE if section.startswith("members of ")]


@pytest.fixture(scope="module")
def examples():
    return surface.examples()


def test_every_name_imports_and_takes_the_arguments_that_it_did():
    faults = [f"{path}: {fault}" for path, old in RELEASE["names"].items() for fault in surface.broken_name(path, old)]
    assert all(any(fault.endswith(change) for fault in faults) for change in NEW_DEFAULTS)
    assert [fault for fault in faults if not fault.endswith(NEW_DEFAULTS)] == DROPPED


@pytest.mark.parametrize("owner", OWNERS)
def test_a_base_class_has_the_members_that_it_had(owner, examples):
    cls, members = getattr(lrl, owner), RELEASE[f"members of {owner}"]
    faults = {name: list(surface.broken_member(cls, examples[owner], name, old)) for name, old in members.items()}
    assert {name: each for name, each in faults.items() if each} == {}


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_subcommand_has_the_flags_that_it_had(command):
    assert list(surface.broken_flags(RELEASE["commands"][command], surface.command_flags(command))) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASE["configs"])
def test_the_command_reads_every_key_of_a_released_recipe(name, capsys, monkeypatch):
    """Between them, these recipes have every key that any released recipe gives to a class."""
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the command sets is undone.
    Path("released.yaml").write_text(yaml.safe_dump(RELEASE["configs"][name]))
    try:
        status = main(["fit", "--config", "released.yaml", "--print_config"])
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert status == 0, printed.err
    given, read = surface.settings(RELEASE["configs"][name]), surface.settings(yaml.safe_load(printed.out))
    assert {key: read.get(key, "missing") for key in given} == given


def test_the_recipes_and_envs_keep_their_names():
    importlib.import_module("lightning_rl.envs.shipped")
    recipes = Path(__file__).parents[2] / "configs"
    assert [name for name in RELEASE["shipped"]["recipes"] if not (recipes / f"{name}.yaml").is_file()] == []
    assert set(RELEASE["shipped"]["envs"]) <= {*gym.registry, *TORCHRL_ENVS}


# The rest shows that the comparisons above allow growth and catch breaks.


def faults_of(old, new):
    return list(surface.broken_arguments(surface.arguments(old), surface.arguments(new)))


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, c=(2,), d=None, *, e=0: 0, []),
        (lambda a=0, b=1, c=(2,), **more: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, b=1, **more: 0, ["c is gone"]),
        (lambda a, c=(2,), b=1: 0, ["b is no longer argument 2", "c is no longer argument 3"]),
        (lambda a, b=1, d=0, c=(2,): 0, ["c is no longer argument 3"]),
        (lambda a, b=1, *, c=(2,): 0, ["c is no longer argument 3"]),
        (lambda a, b=2, c=(2,): 0, ["the default of b was 1 and is 2"]),
        (lambda a, b, c=(2,): 0, ["the default of b was 1 and is '<required>'"]),
        (lambda a, b=1, c=(2,), *, d: 0, ["d is new and required"]),
    ],
)
def test_changes_to_a_function_are_told_apart(new, faults):
    assert faults_of(lambda a, b=1, c=(2,): 0, new) == faults


@pytest.mark.parametrize(
    ("own", "base", "faults"),
    [
        (lambda self, a=0, b=1, c=2, **kwargs: None, lambda self: None, []),
        (lambda self, a=0, **kwargs: None, lambda self, c=2, b=1: None, []),
        (lambda self, b=1, **kwargs: None, lambda self, a=0, c=2: None, ["a is no longer", "b is no longer"]),
        (lambda self, a=0, d=3, **kwargs: None, lambda self, b=1, c=2: None, ["b is no longer"]),
        (lambda self, a=0, b=1: None, lambda self, c=2: None, ["c is gone"]),
        (lambda self, a=0, b=1, **kwargs: None, lambda self, c=3: None, ["the default of c"]),
    ],
)
def test_changes_to_a_constructor_are_told_apart(own, base, faults):
    def family(own, base):
        return type("Child", (type("Base", (), {"__init__": base}),), {"__init__": own})

    found = faults_of(family(lambda self, a=0, b=1, **kwargs: None, lambda self, c=2: None), family(own, base))
    assert len(found) == len(faults) and all(map(str.startswith, found, faults)), found


def test_changes_to_members_are_told_apart():
    class Old:
        limit = 1
        ready = property(lambda self: True)

        def __init__(self):
            self.count = 0

        def act(self, fast=True): ...

        @classmethod
        def load(cls, path): ...

    class Moved(Old):
        def act(self, fast=True, far=False): ...

    class Broken:
        limit = 2

        def ready(self): ...

        def act(self, fast=False): ...

        def load(self, path): ...

    members = surface.members(Old, Old(), ["act", "count", "limit", "load", "ready"])

    def broken(cls):
        return [name for name, old in members.items() if any(surface.broken_member(cls, cls(), name, old))]

    assert broken(Moved) == []
    assert broken(Broken) == ["act", "count", "limit", "load", "ready"]


def test_a_lost_import_path_is_caught():
    for path in ("lightning_rl.nowhere.PPO", "lightning_rl.policy.Nothing"):
        assert list(surface.broken_name(path, None)) == ["it is gone"]


def test_changes_to_flags_are_told_apart():
    def described(**flags):
        parser = argparse.ArgumentParser()
        for name, options in flags.items():
            parser.add_argument(f"--{name}", **options)
        return surface.flags(parser)

    old = described(seed={"default": 0}, kind={"choices": "ab"}, fast={"action": "store_true"})
    grown = described(seed={"default": 0}, kind={"choices": "abc"}, fast={"action": "store_true"}, jobs={})
    broken = described(seed={"default": 1}, kind={"choices": "a"}, jobs={"required": True})
    assert list(surface.broken_flags(old, grown)) == []
    assert list(surface.broken_flags(old, broken)) == [
        "the default of --seed has changed",
        "--kind has fewer choices",
        "--fast is gone",
        "--jobs is new and required",
    ]
