import lightning_rl as lrl
from lightning_rl.results.runs import find_runs
from tests.toys import Aim, score


def test_a_plot_names_an_env_that_was_given_as_a_class(tmp_path):
    score(lrl.DDPG(), Aim, 8, {"default_root_dir": tmp_path / "run"})
    assert [run.env for run in find_runs(["run"])] == ["tests.toys.Aim"]
