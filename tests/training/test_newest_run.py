"""A run's folder stands for the checkpoint of its newest run."""

import shutil
from pathlib import Path

import pytest

import lightning_rl as lrl
from lightning_rl.run_layout import find_checkpoint
from tests import toys
from tests.runs import At, CrashError, crash, data, fit, ppo


def short_run(lr, root="run", **arguments):
    model = ppo(lr=lr)
    fit(model, data(total_frames=24), root=root, **arguments)
    return model


@pytest.mark.parametrize("root", ["run", "."])
def test_a_script_that_is_run_twice_loads_its_second_run(root):
    short_run(0.1, root)
    second = short_run(0.2, root)
    assert toys.same_weights(lrl.load_model(root), second)
    assert toys.same_weights(lrl.load_policy(Path(root)).actors, second.actors)
    started = ppo(initial_weights=root)
    fit(started, root=root, limit_train_batches=0)
    assert toys.same_weights(started.actors, second.actors)


@pytest.mark.slow
@pytest.mark.parametrize("ckpt_path", ["run", "last"])
def test_the_newest_run_is_resumed_in_its_own_folder(ckpt_path):
    short_run(0.1)
    short_run(0.2)
    fitter = fit(ppo(lr=0.2), ckpt_path=ckpt_path, root="run")
    assert [lrl.load_model(path).frames for path in sorted(Path("run").rglob("last.ckpt"))] == [24, 72]
    fitter.test(ppo(), data(), ckpt_path="run", verbose=False)
    assert fitter.ckpt_path == "run/version_1/checkpoints/best.ckpt"


@pytest.mark.parametrize("name", ["a$HOME", "b_${HOME}/c", "logs #2", "d~/~", "e::[1]"])
def test_a_name_is_taken_as_typed(name):
    if "::" in name:  # Lightning's own logger and callback refuse it in a root.
        fit(ppo(), max_steps=1).save_checkpoint(f"{name}/mine.ckpt")
        assert lrl.load_model(f"{name}/mine.ckpt").updates == 1
        return
    fitter = fit(ppo(), data(total_frames=24), root=name, logger=True)
    fitter.test(fitter.model, data(), verbose=False)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {Path(name), Path(name, "checkpoints")}
    assert Path(name, "hparams.yaml") in files and Path(fitter.log_dir) == Path(name).resolve()


def test_the_newest_run_has_the_highest_number_also_after_others_were_removed():
    short_run(0.1)
    for number in (2, 10):
        shutil.copytree("run/checkpoints", f"run/version_{number}/checkpoints")
    assert find_checkpoint("run") == "run/version_10/checkpoints/best.ckpt"
    assert find_checkpoint("run/", resuming=True) == "run/version_10/checkpoints/last.ckpt"
    assert find_checkpoint("run/checkpoints") == "run/checkpoints/best.ckpt"
    shutil.rmtree("run/checkpoints")
    Path("run/config.yaml").unlink()
    short_run(0.2, limit_val_batches=0)
    assert find_checkpoint("run") == "run/version_11/checkpoints/last.ckpt"


def test_an_older_run_does_not_stand_in_for_one_that_saved_nothing():
    short_run(0.1)
    with pytest.raises(CrashError):
        short_run(0.2, callbacks=[At(0, 1, crash)])
    with pytest.raises(lrl.UsageError, match="run/version_1, has saved no checkpoint"):
        lrl.load_policy("run")
    assert lrl.load_model("run/checkpoints/best.ckpt").lr == 0.1
