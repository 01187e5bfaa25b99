"""No name in an export stands for two tensors, and an export goes where its run is."""

import pytest
import torch
from tensordict import TensorDict

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.files import Location
from lightning_rl.spaces import Group, Space
from tests import runs

ACTION = Space.box((1,), -1, 1)


def parts(*paths):
    return tuple(Space.of("box", (1,), "float32", -1, 1, path) for path in paths)


ARM = lrl.Spaces.single(parts(("arm", "pos"), ("arm_pos",)), ACTION)
TEAMS = lrl.Spaces(tuple(Group(parts(()), ACTION, name, (f"{name}_0",)) for name in ("red", "red_next")))


@pytest.mark.parametrize(
    ("algorithm", "spaces", "name"), [(lrl.PPO, ARM, "observation_arm_pos"), (lrl.MAPPO, TEAMS, "red_next_state")]
)
def test_names_that_collide_are_refused(algorithm, spaces, name):
    with pytest.raises(lrl.UsageError, match=f"would be called '{name}'"):
        lrl.export_policy(algorithm(lrl.GRU(4)).build(spaces), "policy.pt2")


def test_a_module_tells_such_parts_apart():
    policy = lrl.PPO().build(ARM).policy()
    seen = {"arm": {"pos": torch.tensor([0.9])}, "arm_pos": torch.tensor([-0.9])}
    assert policy.as_module()(TensorDict(seen))["action"].item() == pytest.approx(policy(seen).item(), rel=1e-5)


def test_a_runs_folder_at_a_url_serves_everywhere(tmp_path):
    model, folder = runs.ppo(), Location(f"memory://{tmp_path.name}/run")
    runs.fit(model, runs.data(total_frames=8), root="run")
    Location(runs.BEST).copy_to(folder / "checkpoints/best.ckpt")
    started = runs.ppo().build(model.spaces)
    started.load_weights(str(folder))
    for policy in (lrl.load_policy(str(folder)), lrl.load_model(str(folder)).policy(), started.policy()):
        assert policy([0.1, 0.2]).tolist() == model.policy()([0.1, 0.2]).tolist()
    main(["export", str(folder), "-o", f"{folder}/policy.pt2"])
    with (folder / "policy.pt2").reading() as file, file.open("rb") as opened:
        (action,) = torch.export.load(opened).module()(torch.tensor([[0.1, 0.2]]))
    assert action[0].tolist() == pytest.approx(model.policy()([0.1, 0.2]).tolist())


def test_parts_that_a_rollout_would_store_as_one_are_refused():
    model = lrl.PPO().build(lrl.Spaces.single(parts(("arm", "pos"), ("arm.pos",)), ACTION))
    with pytest.raises(lrl.UsageError, match=r"both be stored as 'arm\.pos'"):
        model.begin(model.run)
