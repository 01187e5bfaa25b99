import inspect
import re
from pathlib import Path

import docstring_parser
import pytest

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.settings.help import descriptions

PLACES = {
    lrl.Algorithm: "model",
    ExperienceDataModule: "data",
    lrl.Network: "model.actor",
    lrl.MergeRule: "model.merge_rule",
}
PUBLIC = {name: getattr(lrl, name) for name in lrl.__all__}
CLASSES = {
    name: where
    for name, cls in PUBLIC.items()
    for base, where in PLACES.items()
    if inspect.isclass(cls) and issubclass(cls, base)
}
OWN = '''
import lightning_rl as lrl


class Curious(lrl.PPO):
    """Seeks what is new.

    Args:
        bonus: The pay for a new state.
    """

    def __init__(self, bonus: float = 0.25, unexplained=(1, 2), lr: float = 0.5, **kwargs):
        super().__init__(lr=lr, **kwargs)
'''


@pytest.mark.parametrize(("name", "where"), CLASSES.items())
def test_help_lists_every_argument_on_a_few_narrow_screens(command, monkeypatch, name, where):
    monkeypatch.setenv("COLUMNS", "80")
    assert command("fit", f"--{where}.help", name) == 0
    assert len(command.out.splitlines()) < 250
    assert re.findall(rf"^  --{where}\.(\w+)", command.out, re.M) == list(argument_defaults(PUBLIC[name]))


@pytest.mark.parametrize("name", [*CLASSES, "EstimateReturn", "LogVideos"])
def test_every_argument_of_a_class_is_described(name):
    assert argument_defaults(PUBLIC[name]).keys() - descriptions(PUBLIC[name]).keys() == set()


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_every_argument_of_a_function_is_described(name):
    described = {parameter.arg_name.lstrip("*") for parameter in docstring_parser.parse(PUBLIC[name].__doc__).params}
    assert described == inspect.signature(PUBLIC[name]).parameters.keys()


def test_own_arguments_come_first_with_their_own_defaults(command):
    assert command("fit", "--model.help", "TD3") == 0
    places = [command.out.index(f"--model.{name} ") for name in ("actor_interval", "replay_size", "initial_weights")]
    assert places == sorted(places)
    assert "--model.noise {gaussian, ou} (default: ou)" in command.out
    assert "--model.n_steps int (default: 3)" in command.out


def test_a_class_of_the_user_s_has_help(command):
    Path("curious_ppo.py").write_text(OWN)
    assert command("fit", "--model.help", "curious_ppo.Curious") == 0
    own = command.out.partition("From PPO:")[0]
    assert "Seeks what is new." in own and "--model.bonus float (default: 0.25)\n      The pay for a new state." in own
    assert "--model.unexplained (default: [1, 2])\n  --model.lr float (default: 0.5)\n      The actor's learning" in own


def test_a_required_argument_says_so(command):
    assert command("fit", "--data.help", "RolloutDataModule") == 0
    assert "(required)" in command.out.partition("--data.num_envs")[0]


def test_help_for_the_wrong_class_is_refused(command):
    assert "Did you mean 'SAC'?" in command.refusal("fit", "--model.help", "SACC")
    assert "GRU is not an algorithm" in command.refusal("fit", "--model.help", "GRU")


def test_an_env_s_argument_may_be_called_help(command):
    assert command("fit", "--config", "tiny.yaml", "--data.env_kwargs.help", "PPO", "--print_config") == 0
    assert "help: PPO" in command.out
