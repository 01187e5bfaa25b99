import pytest

import lightning_rl as lrl
from lightning_rl.results.labels import LONGEST
from lightning_rl.sweeps.plan import Plan, group_labels

PLAN = {"model": {"class_path": "PPO"}, "data.env": "CartPole-v1"}
FOLDER = "/a/folder/that/lies/very/deep/within/the/file/system"
TWO = [1, 2]


@pytest.mark.parametrize(
    ("grid", "first"),
    [
        ({}, "PPO"),
        ({"model.lr": [0.1, 0.2]}, "model.lr=0.1"),
        (
            {"model.update_epochs": TWO, "model.batch_size": TWO, "data.num_envs": TWO},
            "num_envs=1, batch_size=1, update_epochs=1",
        ),
        ({"model.initial_weights": [f"{FOLDER}/a.ckpt", f"{FOLDER}/b.ckpt"]}, "initial_...ile/system/a.ckpt"),
        ({"model.initial_weights": [f"{FOLDER}/a.ckpt"]}, "initial_...ile/system/a.ckpt"),
        ({"model": [lrl.PPO(lrl.GRU(8), gamma=0.5, lr=lr, update_epochs=3) for lr in (0.1, 0.2)]}, "PPO, lr=0.1"),
        (
            {f"model.{name}": TWO for name in ("update_epochs", "rollout_steps", "sequence_length", "batch_size")},
            "batch_size=1, update_epochs=1, +2 more #1",
        ),
        ({"model.initial_weights": [f"/a/{FOLDER}", f"/b/{FOLDER}"]}, "initial_...n/the/file/system #1"),
    ],
)
def test_a_grid_s_labels_are_short_and_distinct(grid, first):
    variants = Plan([PLAN]).grid(grid)
    labels = group_labels(variants)
    assert labels[0] == first
    assert len(set(labels)) == len(variants) and max(map(len, labels)) <= LONGEST


def test_a_folder_keeps_every_setting_in_its_name():
    variant = Plan([PLAN]).grid({"model.update_epochs": TWO, "model.batch_size": TWO, "data.num_envs": TWO})[0]
    assert variant.folder_name == "model.update_epochs=1,model.batch_size=1,data.num_envs=1"
