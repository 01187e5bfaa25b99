"""What a release stored still opens, though it names arguments that SAC has since lost."""

from pathlib import Path

import pytest
import yaml

import lightning_rl as lrl

DROPPED = {"noise": "gaussian", "noise_std": 0.2, "ou_theta": 0.15, "output_penalty": None}
SAC = {
    "model": {"class_path": "SAC", "init_args": {"prefill_frames": 4, "batch_size": 4}},
    "data": {"env": "Pendulum-v1", "total_frames": 8, "frames_per_epoch": 8, "max_episode_steps": 2},
    "trainer": {"accelerator": "cpu", "default_root_dir": "out"},
}


def add_to_model(file, arguments):
    stored = yaml.safe_load(Path(file).read_text())
    stored["model"]["init_args"] |= arguments
    Path(file).write_text(yaml.safe_dump(stored))


def test_a_stored_config_trains_and_a_value_that_never_worked_is_refused(command):
    Path("sac.yaml").write_text(yaml.safe_dump(SAC))
    last = command.report("fit", "--config", "sac.yaml")["last"]
    add_to_model("out/config.yaml", DROPPED)
    assert command("evaluate", last, "--config", "out/config.yaml", "--episodes", 1) == 0, command.err
    assert command("fit", "--config", "out/config.yaml", "--trainer.default_root_dir", "again") == 0, command.err
    add_to_model("out/config.yaml", {"noise_std": 0.5})
    assert "model.noise_std is not a setting" in command.refusal("fit", "--config", "out/config.yaml")


@pytest.mark.slow
def test_a_stored_sweep_goes_on():
    first = lrl.sweep(SAC, seeds=[1], episodes=1)
    add_to_model("out/seed_1/sweep.yaml", DROPPED)
    assert lrl.sweep(SAC, seeds=[1], episodes=1) == first
    add_to_model("out/seed_1/sweep.yaml", {"batch_size": 5})
    with pytest.raises(lrl.UsageError, match=r"model.batch_size was 5"):
        lrl.sweep(SAC, seeds=[1], episodes=1)


@pytest.mark.slow
def test_a_search_goes_on_from_a_stored_config():
    def search(config):
        ranges = {"model.lr": {"low": 1e-4, "high": 1e-2}}
        return lrl.sweep(config, search=ranges, trials=1, final_seeds=[1], episodes=1)["search"]

    Path("sac.yaml").write_text(yaml.safe_dump(SAC))
    first = search("sac.yaml")
    add_to_model("sac.yaml", DROPPED)
    assert search("sac.yaml") == first
