import re
import sys
import types
from pathlib import Path

import lightning as L
import pytest

import lightning_rl.algorithms  # noqa: F401  (before the Trainer is replaced)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_runs(name, monkeypatch):
    """An example that asserts nothing about its result is cut to two updates."""
    if "assert" not in EXAMPLES[name]:
        original = L.Trainer
        monkeypatch.setattr(L, "Trainer", lambda **kwargs: original(**kwargs | {"max_steps": 2, "devices": 1}))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile(EXAMPLES[name], name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
