"""The manual's examples and notebook 5, word for word as release 0.1 had them, still run."""

import sys
import types
from pathlib import Path

import lightning as L
import pytest

PROGRAMS = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "fixtures/release_0_1/programs").glob("*.txt"))
}
# What must hold at the end of a program, where it does more than fit a model and asserts nothing itself.
RESULTS = {
    "README-0": "policy([0, 0, 0, 0]) in (0, 1)",
    "after-training-0": "reward <= 0",
    "algorithms-0": "(model.frames, model.updates) == (2048, 320) and policy([0, 0, 0, 0]) in (0, 1)",
    "federated-0": "abs(policy([1, 0, 0])[0]) <= 2",
    "many-agents-0": "env.steps == 10 and len(observations) == 5",
    "memory-0": "over",
    "notebook-5": "model.updates == 2 and model.score(data)['return'] > 0",
    "obstacle-cartpole-0": "observation in env.observation_space",
    "obstacle-cartpole-1": "figure.axes",
    "your-env-0": "trainers[0].callback_metrics['eval/miss'] > 0",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_written_against_the_release_runs(name, monkeypatch):
    """A program that asserts nothing about its result is cut to two steps."""
    code, trainers, original = PROGRAMS[name].read_text(), [], L.Trainer
    limit = {} if "assert" in code else {"max_steps": 2}

    def trainer(**arguments):
        trainers.append(original(**arguments | limit | {"accelerator": "cpu", "devices": 1}))
        return trainers[-1]

    monkeypatch.setattr(L, "Trainer", trainer)
    monkeypatch.setenv("NOTEBOOK_BUDGET", "0.0128")  # Two rollouts.
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile(code, PROGRAMS[name], "exec"), vars(module))

    assert len(trainers) == code.count("L.Trainer(")
    for each in trainers:
        assert each.global_step == each.max_steps
        assert all(weights.isfinite().all() for weights in each.lightning_module.parameters())
    if name in RESULTS or not trainers:
        assert eval(RESULTS[name], vars(module) | {"trainers": trainers})


def test_no_program_is_lost():
    assert len(PROGRAMS) == 16 and RESULTS.keys() <= PROGRAMS.keys()
