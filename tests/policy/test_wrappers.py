"""A policy knows the wrappers that it was trained under."""

import json
import sys
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import RescaleAction

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION
from tests import runs

PERCENT = {"min_action": 0, "max_action": 100}
NAMED = "RescaleAction(min_action=0, max_action=100)"
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


def train(*wrappers):
    model = runs.ppo()
    data = runs.data("Pendulum-v1", env_kwargs={}, wrappers=wrappers, max_episode_steps=4, total_frames=8)
    runs.fit(model, data, root="run")
    return model


def torque(env, action):
    env.reset(seed=0)
    env.step(np.float32([action]))
    return env.unwrapped.last_u


def edit(change):
    checkpoint = torch.load(runs.LAST)
    change(checkpoint[SECTION])
    torch.save(checkpoint, "edited.ckpt")
    return "edited.ckpt"


@pytest.mark.parametrize("wrapper", [{"RescaleAction": PERCENT}, partial(RescaleAction, **PERCENT)])
def test_loading_names_them_and_the_policy_applies_them(wrapper):
    model = train(wrapper, gym.wrappers.TimeAwareObservation)
    with pytest.warns(UserWarning, match=r"RescaleAction\(min_action=0, max_action=100\), TimeAware.*policy\.wrap"):
        loaded = lrl.load_policy("run")
    with pytest.warns(UserWarning, match="RescaleAction"):
        rebuilt = lrl.load_model("run").policy()
    for policy in (model.policy(), loaded, rebuilt):
        env = policy.wrap(gym.make("Pendulum-v1"))
        assert torque(env, 75) == pytest.approx(1)
        assert 40 < policy(env.reset()[0]) < 60


def test_a_stack_under_repeated_actions_holds_the_frames_at_which_it_chose():
    data = lrl.RolloutDataModule(
        "Pendulum-v1", wrappers=[{"FrameStackObservation": {"stack_size": 2}}], action_repeat=3
    )
    model = lrl.SAC().build(data.spaces)
    actions = []
    for env in (gym.make("Pendulum-v1"), model.policy().wrap(gym.make("Pendulum-v1"))):
        policy, seen = model.policy(), env.reset(seed=0)[0]
        for _ in range(7):
            actions.append(policy(seen).item())
            seen = env.step(actions[-1:])[0]
    assert actions[:7] == actions[7:]


def test_a_vector_env_gets_the_vector_versions():
    envs = train({"RescaleAction": PERCENT}).policy().wrap(gym.make_vec("Pendulum-v1", 2))
    assert envs.action_space.high.tolist() == [[100], [100]]


def test_an_export_names_them():
    assert lrl.export_policy(train({"RescaleAction": PERCENT}), "policy.pt2")["wrappers"] == [NAMED]
    files = {"lightning_rl": ""}
    torch.export.load("policy.pt2", extra_files=files)
    assert json.loads(files["lightning_rl"])["wrappers"] == [NAMED]


def test_code_of_the_users_own_is_named_and_given_again():
    own = lambda env: RescaleAction(env, 0, 10)  # noqa: E731
    policy = train(own, {"RescaleAction": PERCENT}).policy()
    with pytest.raises(lrl.UsageError, match=r"in order: .*<lambda> \(RescaleAction\)\.$"):
        policy.wrap(gym.make("Pendulum-v1"))
    assert torque(policy.wrap(gym.make("Pendulum-v1"), own), 75) == pytest.approx(1)


def test_a_checkpoint_without_the_entry_has_them_in_its_config():
    train({"RescaleAction": PERCENT})
    with pytest.warns(UserWarning, match="RescaleAction"):
        policy = lrl.load_policy(edit(lambda section: section["spaces"].pop("wrappers")))
    assert torque(policy.wrap(gym.make("Pendulum-v1")), 75) == pytest.approx(1)


def test_nothing_that_the_file_names_is_imported(tmp_path, monkeypatch):
    train()
    with warnings.catch_warnings(action="error"):
        assert lrl.load_policy("run").wrappers == []
    (tmp_path / "my_wrappers.py").write_text("def wrap(env): return env")
    monkeypatch.syspath_prepend(tmp_path)
    built = {"ClipReward": {"min_reward": {"class_path": "lightning_rl.MLP"}}}
    for named in ("my_wrappers:wrap", {"my_wrappers.wrap": {}}, built):
        with pytest.warns(UserWarning, match="my_wrappers|ClipReward"):
            policy = lrl.load_policy(edit(lambda section, named=named: section["spaces"].update(wrappers=[named])))
        with pytest.raises(lrl.UsageError, match="only Gymnasium's"):
            policy.wrap(gym.make("Pendulum-v1"))
    assert "my_wrappers" not in sys.modules


def test_a_second_fit_and_a_federation_keep_them_too():
    model = train()
    runs.fit(model, runs.data("Pendulum-v1", env_kwargs={}, wrappers=["Autoreset"], total_frames=8, eval_episodes=0))
    assert model.policy().wrappers == ["Autoreset"]
    data = lrl.FederatedDataModule(["Pendulum-v1"] * 2, wrappers=[{"RescaleAction": PERCENT}])
    assert lrl.Federated(runs.ppo()).build(data.spaces).policy().wrappers == [NAMED]
