import re
import shlex

import pytest

import lightning_rl as lrl
from tests.cli.conftest import command  # noqa: F401
from tests.examples import EXAMPLES, PAGES, ROOT, provide_modules, run_example


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_runs(name, monkeypatch):
    run_example(name, EXAMPLES[name], monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_quickstart_s_commands_run(command, monkeypatch):  # noqa: F811
    provide_modules(monkeypatch)
    (script,) = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs" / "quickstart.md").read_text(), re.M | re.S)
    for line in script.replace("\\\n", "").replace("2e4", "2048").splitlines():
        assert command(*shlex.split(line)[1:]) == 0, command.err


def test_every_public_name_is_in_the_reference():
    pages = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"^::: lightning_rl\.(\w+)$", pages, re.M)) == set(lrl.__all__)
