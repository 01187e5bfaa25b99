"""The command that a missing extra advises suits how the package was installed."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from lightning_rl import errors

CHECKOUT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "install"]


@pytest.fixture
def advice(monkeypatch):
    def advise(extra, has_pip=True):
        monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * has_pip)
        with pytest.raises(errors.MissingExtraError, match=r"^absent is not installed\. Run: ") as caught:
            errors.import_extra("absent", extra)
        return shlex.split(str(caught.value).partition("Run: ")[2])

    return advise


def test_a_checkout_is_installed_from_its_folder(advice):
    assert advice("plot") == [*PIP, "-e", f"{CHECKOUT}[plot]"]
    assert advice("plot", has_pip=False) == ["uv", "pip", "install", "--python", sys.executable, *advice("plot")[-2:]]


@pytest.mark.parametrize("extra", ["mujoco", "dm-control", "video"])
def test_an_installed_copy_names_the_extras_own_packages(advice, monkeypatch, extra):
    monkeypatch.setattr(errors, "__file__", str(Path("site-packages/lightning_rl/errors.py").resolve()))
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    assert advice(extra) == [*PIP, *sorted(declared)]
