"""Each notebook runs on a share of its training, and a check of its own then looks at what it left behind."""

from pathlib import Path

import nbformat
import numpy as np
import pytest
from PIL import Image

import lightning_rl as lrl

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# A random policy keeps CartPole's pole up for about 22 steps.
BETTER_THAN_RANDOM = 30


def check_first_run(names):
    assert names["model"].frames == 2048
    assert BETTER_THAN_RANDOM < names["trainer"].checkpoint_callback.best_model_score <= 500
    with Image.open("curve.png") as curve, Image.open("cartpole.gif") as video:
        assert curve.format == "PNG" and video.n_frames > 1


def check_logs_to_policy(names):
    best = names["ranking"][0]
    assert len(list(Path("logs").glob("*.csv"))) == 60 and Path("thermostat.onnx").is_file()
    assert best.name == "iql" and best.value > best.log_return
    assert names["true"]["iql"] > max(names["true"]["bc"], best.log_return)
    assert all(abs(each.value - names["true"][each.name]) < 8 for each in names["ranking"])


def check_recurrent_mappo(names):
    assert abs(names["returns"]["MLP"]) < 0.3 < names["returns"]["GRU"] <= 1
    assert names["rewards"].keys() == {"courier_0", "courier_1"} and min(names["rewards"].values()) > 0


def check_federated(names):
    def actions(folder):
        """Return what each of a run's clients does with the pendulum upright."""
        files = sorted(Path(folder, "checkpoints/clients").glob("*.ckpt"))
        assert [lrl.load_model(file).frames for file in files] == [30] * 3
        return {lrl.load_policy(file)(np.float32([1, 0, 0])).item() for file in files}

    assert len(actions("runs/pendulums")) == 1 and len(actions("runs/pendulums/version_1")) == 3
    with Image.open("federated.png") as curve:
        assert curve.format == "PNG"


def check_own_algorithm(names):
    assert names["trainer"].lightning_module.frames == names["model"].frames == 8192
    assert BETTER_THAN_RANDOM < names["trainer"].checkpoint_callback.best_model_score <= 500
    assert BETTER_THAN_RANDOM < names["model"].score(names["data"])["return"] <= 500


def check_controller(names):
    results = {each.name: each for each in names["results"]}
    assert results["learned"].value > results["rule"].value
    assert results["learned"].metrics["overheated_mean"].value < 2 * names["LIMIT"]
    assert len(names["over_cooling"]) == 6 and 0 <= names["power"].item() <= 10
    with Image.open("cooling.png") as picture:
        assert picture.format == "PNG"


# Each notebook's share of its training, and its check.
CHECKS = {
    "1_first_ppo_run": (0.05, check_first_run),
    "2_from_logs_to_a_policy": (0.1, check_logs_to_policy),
    "3_recurrent_mappo": (0.064, check_recurrent_mappo),
    "4_federated": (0.005, check_federated),
    "5_your_own_algorithm": (0.2, check_own_algorithm),
    "6_from_a_simulator_to_a_controller": (0.3, check_controller),
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_notebook_gets_its_result_on_a_small_budget(path, monkeypatch):
    """The cells run in this process, since a new kernel would import torch and Lightning again for each notebook."""
    budget, check = CHECKS[path.stem]
    monkeypatch.setenv("NOTEBOOK_BUDGET", str(budget))
    monkeypatch.setenv("MPLBACKEND", "agg")
    notebook, names = nbformat.read(path, as_version=4), {"__name__": "notebook"}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, f"{path.name}, {cell.id}", "exec"), names)
    check(names)
