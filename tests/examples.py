"""The manual's examples, and running one."""

import re
import sys
import types
from pathlib import Path

import lightning as L

import lightning_rl.algorithms  # noqa: F401  (before the Trainer is replaced)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}
# An example whose first line names a file, as "# rooms.py" does, can be imported by the others.
MODULES = {named[1]: code for code in EXAMPLES.values() if (named := re.match(r"# (\w+)\.py\n", code))}


def provide_modules(monkeypatch):
    for name, code in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(compile(code, name, "exec"), vars(module))


def run_example(name, code, monkeypatch):
    """Run a program, and return the Trainers that trained. One that asserts nothing is cut to two updates."""
    trainers, original = [], L.Trainer
    limits = {} if "assert" in code else {"max_steps": 2, "devices": 1}

    def trainer(**arguments):
        trainers.append(original(**arguments | limits))
        return trainers[-1]

    provide_modules(monkeypatch)
    monkeypatch.setattr(L, "Trainer", trainer)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile(code, name, "exec"), vars(module))
    return [each for each in trainers if each.global_step]
