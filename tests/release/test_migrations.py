"""What a release stored is brought into the present format wherever it is read."""

import shutil
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.migrations import migrate_settings
from tests import runs
from tests.release.stored_runs import AIM, CLIENT, RUNS, federation, folder, mlp

NOISE = {"noise": "gaussian", "noise_std": 0.2, "ou_theta": 0.15, "output_penalty": None}


class Derived(lrl.SAC):
    pass


def name_the_noise(plain):
    """Give each SAC the arguments that the releases saved for it."""
    if isinstance(plain, dict):
        if "learn_temperature" in plain:
            plain |= NOISE
        for value in plain.values():
            name_the_noise(value)


@pytest.mark.parametrize("cls", [lrl.SAC, Derived])
def test_a_federation_of_sac_that_names_dropped_arguments_opens_and_resumes(cls):
    def model():
        return lrl.Federated(cls(mlp(), mlp(), **CLIENT), merge_interval=4)

    runs.fit(model(), federation(AIM), root="run", max_epochs=1)
    for file in (runs.LAST, runs.LAST.parent / "clients/client_0.ckpt"):
        checkpoint = torch.load(file)
        name_the_noise(checkpoint)
        torch.save(checkpoint, file)
        assert "ou_theta" not in repr([lrl.load_model(file).hparams, read_checkpoint(file)[SECTION]["config"]])
    runs.fit(resumed := model(), federation(AIM), runs.LAST)
    assert resumed.frames == 96


@pytest.mark.parametrize(
    ("path", "given", "kept"),
    [
        ("SAC", {"ou_theta": 0.3, "noise": "gaussian"}, {}),
        ("lightning_rl.SAC", {"noise_std": 0.5}, {"noise_std": 0.5}),
        ("lightning_rl.DDPG", NOISE, NOISE),
        ("mine.Explorer", NOISE, NOISE),
    ],
)
def test_only_what_did_nothing_is_dropped(path, given, kept):
    settings = {"model": {"class_path": path, "init_args": dict(given)}}
    migrate_settings(settings)
    assert settings["model"]["init_args"] == kept


def test_a_stored_run_resumes_through_a_plugin_of_the_users_own():
    class Own(TorchCheckpointIO):
        pass

    shutil.copytree(folder(1) / "DQN-images", "run")
    model, _ = RUNS["DQN-images"].fit(ckpt_path=runs.LAST, plugins=[Own()])
    assert model.frames == 72


def test_migrating_a_config_loads_no_torch():
    program = "import sys, lightning_rl.checkpoints.migrations; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_order_of_clients_is_also_known_where_one_entry_had_all_their_envs():
    def pendulums(*gravities):
        return lrl.FederatedDataModule("Pendulum-v1", client_env_kwargs=[{"g": g} for g in gravities])

    checkpoint = torch.load(folder(2) / "Federated/checkpoints/last.ckpt")
    checkpoint[SECTION]["data"] = {"env": "Pendulum-v1", "client_env_kwargs": [{"g": 8}, {"g": 12}]}
    torch.save(checkpoint, "released.ckpt")
    identity = read_checkpoint("released.ckpt")[SECTION]["data"]
    pendulums(8, 12).check_order(identity)
    with pytest.raises(lrl.UsageError, match="client_0 now has the env that client_1 had"):
        pendulums(12, 8).check_order(identity)
