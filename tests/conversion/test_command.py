"""The command, what it refuses, and what the other commands make of a zip and of its checkpoint."""

import base64
import functools
import os
import pickle
import shlex
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import lightning_rl as lrl
from tests import toys
from tests.cli.conftest import command  # noqa: F401
from tests.conversion.sb3_files import VECTOR, Normalizer, Peer, Task, observations

PENDULUM = gym.make("Pendulum-v1")
CONVERT = ("convert", "model.zip", "--env", "Pendulum-v1")


@pytest.fixture
def cli(command):  # noqa: F811
    return command


def pendulum(algorithm="PPO", **options):
    usual = {"observation": PENDULUM.observation_space, "action": PENDULUM.action_space}
    return Peer(algorithm, **usual | options)


def test_the_other_commands_take_the_checkpoint_with_its_env(cli):
    peer, normalizer = pendulum(), Normalizer()
    peer.data["_last_original_obs"] = peer.data["_last_obs"]
    peer.save()
    env = ("--env_kwargs", "{g: 3.0}", "--max_episode_steps", 4)
    assert cli(*CONVERT, *env, "--normalizer", normalizer.save(), "--output", "new/swing.ckpt") == 0
    assert "Wrote new/swing.ckpt: PPO" in cli.out and "returned 2.50" in cli.out and not cli.err

    assert cli.report("evaluate", "new/swing.ckpt", "--episodes", 1)["length"] == 4
    described = cli.report("inspect", "new/swing.ckpt")
    assert (described["frames"], described["resumable"]) == (1600, False)
    assert described["data"]["init_args"]["env_kwargs"] == {"g": 3.0}
    assert cli("collect", "new/swing.ckpt", "--episodes", 1, "--output", "log.pkl") == 0, cli.err
    (episode,) = pickle.loads(Path("log.pkl").read_bytes())
    np.testing.assert_allclose(episode["actions"], peer.predict(normalizer(episode["observations"][:4])), atol=1e-5)
    assert "initial_weights" in cli.refusal("fit", "--ckpt_path", "new/swing.ckpt", "--data.total_frames", 16)


@pytest.mark.slow
def test_an_exported_graph_gives_the_saved_actions(cli):
    peer, normalizer = pendulum("SAC", use_sde=True), Normalizer(clip_obs=1.0)
    peer.save()
    assert cli("convert", "model.zip", "--normalizer", normalizer.save()) == 0
    assert cli("export", "model.ckpt", "--output", "policy.pt2", "--batch_size", 8) == 0, cli.err
    raw = observations(peer.observation, 8)
    graph = torch.export.load("policy.pt2").module()
    (actions,) = torch.utils._pytree.tree_leaves(graph(torch.tensor(raw)))
    np.testing.assert_allclose(actions, peer.predict(normalizer(raw)), atol=1e-5)


def test_the_trainer_tests_it():
    lrl.convert(Peer().save(), Task)
    data = lrl.RolloutDataModule(Task, eval_episodes=1)
    (scores,) = toys.trainer().test(lrl.load_model("model.ckpt"), data, ckpt_path="model.ckpt", verbose=False)
    assert scores["eval/return"] == 5


@pytest.mark.parametrize(
    "words",
    [
        ["evaluate"],
        ["export"],
        ["inspect"],
        ["collect", "--output", "log.pkl"],
        ["estimate", "--data", "log.pkl", "--"],
        ["fit", "--ckpt_path"],
        ["fit", "--config", "tiny.yaml", "--model.initial_weights"],
    ],
    ids=" ".join,
)
def test_the_other_commands_point_to_a_convert_that_works(cli, words):
    refusal = cli.refusal(*words, pendulum().save("my model's.zip"))
    assert "is a model of Stable-Baselines3" in refusal
    _, *advised = shlex.split(refusal.split("`")[1].replace("ENV", "Pendulum-v1"))
    assert cli(*advised) == 0 and Path("my model's.ckpt").is_file()


@pytest.mark.parametrize("load", [lrl.load_policy, lrl.load_model, lambda x: lrl.TrajectoryDataModule(x).spaces])
def test_the_loaders_point_to_convert(load):
    with pytest.raises(lrl.UsageError, match=r"lightning-rl convert model\.zip"):
        load(Peer().save())


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("payload", [pickle.dumps(Trap()), b"not a pickle"], ids=["a call", "damaged"])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
@pytest.mark.filterwarnings("ignore:model.zip")
def test_no_pickle_in_the_zip_is_run_and_the_text_beside_them_is_enough(algorithm, payload):
    def replaced(data):
        trap = {":serialized:": base64.b64encode(payload).decode()}
        return {name: x | trap if isinstance(x, dict) else x for name, x in data.items()}

    peer = Peer(algorithm, VECTOR if algorithm == "PPO" else spaces.MultiDiscrete([3, 4]), activation_fn=nn.ELU)
    lrl.convert(peer.save(change=replaced), peer.env)
    seen = observations(peer.observation)
    np.testing.assert_allclose(lrl.load_policy("model.ckpt")(seen), peer.predict(seen), atol=1e-5)
    assert not Path("ran").exists()


def test_nothing_in_the_weights_or_the_normalizer_is_run(cli):
    peer = pendulum()
    Path("trap.pkl").write_bytes(pickle.dumps(Trap()))
    assert "trap.pkl: It does not hold a VecNormalize" in cli.refusal(
        "convert", peer.save(), "--normalizer", "trap.pkl"
    )
    assert cli("convert", "model.zip", "--normalizer", Normalizer(extra=Trap()).save(), "-o", "fine.ckpt") == 0
    peer.extra["log_std"] = Trap()
    assert "policy.pth holds objects other than tensors" in cli.refusal("convert", peer.save())
    assert not Path("ran").exists()


class OwnExtractor:
    pass


def policy_from(module):
    return {"data": {"policy_class": {"__module__": module}}}


@pytest.mark.parametrize(
    ("options", "extra", "said"),
    [
        (policy_from("sb3_contrib.tqc.policies"), {}, "'sb3_contrib.tqc.policies'"),
        (policy_from("__main__"), {}, "a policy class from '__main__'"),
        ({"data": {"cg_max_steps": 15}}, {}, "trained with TRPO"),
        ({"features_extractor_class": OwnExtractor}, {}, "OwnExtractor"),
        ({"activation_fn": functools.partial(nn.LeakyReLU, 0.2)}, {}, "activation_fn is"),
        ({"activation_fn": nn.Dropout}, {}, "torch.nn.modules.dropout.Dropout"),
        ({"sde_net_arch": [8]}, {}, "sde_net_arch"),
        ({}, {"features_extractor.cnn.0.weight": torch.zeros(1)}, "CnnPolicy"),
        ({}, {"lstm_actor.weight_ih_l0": torch.zeros(1)}, "'lstm_actor.weight_ih_l0'"),
        ({}, {"log_std": torch.tensor([np.nan])}, "'log_std' are not finite"),
        ({}, {"action_net.bias": torch.zeros(7)}, "is cut off or damaged"),
        ({"data": {"gamma": 2}}, {}, "gamma must be"),
        ({"action": spaces.Discrete(3, start=-1)}, {}, "does not start at 0"),
        ({"observation": spaces.Box(0, 255, (2, 2, 3), np.uint8)}, {}, "observes an image"),
        ({"observation": spaces.Box(0, 9, (8, 8), np.uint8)}, {}, "FlattenObservation"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(cli, options, extra, said):
    peer = pendulum(**options)
    peer.extra |= extra
    refusal = cli.refusal("convert", peer.save())
    assert said in refusal and "model.zip" in refusal and not Path("model.ckpt").exists()


def test_other_files_are_refused(cli):
    whole = Path(pendulum().save()).read_bytes()
    Path("cut.zip").write_bytes(whole[: len(whole) // 2])
    with zipfile.ZipFile("tensorflow.zip", "w") as archive:
        archive.writestr("parameter_list", "[]")
    torch.save({}, "other.pt")
    assert "cut off or damaged" in cli.refusal("convert", "cut.zip")
    assert "TensorFlow" in cli.refusal("convert", "tensorflow.zip")
    assert "not a model of Stable-Baselines3" in cli.refusal("convert", "other.pt")
    assert "not a zip" in cli.refusal("convert", "tiny.yaml")
    assert "no file at gone.zip" in cli.refusal("convert", "gone.zip")
    assert "no file at gone.pkl" in cli.refusal(*CONVERT, "--normalizer", "gone.pkl")
    assert "does not hold a VecNormalize" in cli.refusal(*CONVERT, "--normalizer", "model.zip")
    wrong = Normalizer(spaces.Box(0, 1, (5,))).save()
    assert "statistics of 5 numbers" in cli.refusal(*CONVERT, "--normalizer", wrong)
    assert "Name it with --env" in cli.refusal("convert", "model.zip", "--wrappers", "ClipAction")
    assert not list(Path().glob("*.ckpt"))


def test_no_file_is_replaced(cli):
    before = Path(pendulum().save()).read_bytes()
    Path("model.ckpt").write_text("mine")
    for words in ([], ["--output", "model.zip"], ["--output", "."]):
        assert "exists already" in cli.refusal(*CONVERT, *words)
    assert (Path("model.zip").read_bytes(), Path("model.ckpt").read_text()) == (before, "mine")


def test_other_spaces_are_refused_and_the_wrappers_that_are_named_mend_them(cli):
    pendulum(action=spaces.Box(-1, 1, (1,))).save()
    assert "but CartPole-v1 gives" in cli.refusal("convert", "model.zip", "--env", "CartPole-v1")
    assert "RescaleAction" in cli.refusal(*CONVERT)
    assert cli(*CONVERT, "--wrappers", "{RescaleAction: {min_action: -1, max_action: 1}}") == 0, cli.err

    single = PENDULUM.observation_space
    pendulum(observation=spaces.Box(np.tile(single.low, 2), np.tile(single.high, 2))).save()
    stacking = shlex.split(cli.refusal(*CONVERT, "-o", "stacked.ckpt").partition("For VecFrameStack, give")[2][:-1])
    assert cli(*CONVERT, "-o", "stacked.ckpt", "--max_episode_steps", 3, *stacking) == 0, cli.err
    assert cli.report("evaluate", "stacked.ckpt", "--episodes", 1)["length"] == 3


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (lambda: Task(VECTOR, spaces.Discrete(4)), r"acts in Discrete\(3\), but env takes Discrete\(4\)"),
        (lambda: Task(VECTOR, spaces.Discrete(3, start=1)), "start=1"),
        (lambda: Task(spaces.Dict({"x": VECTOR}), spaces.Discrete(3)), "env gives x: Box"),
        (functools.partial(toys.Team, toys.Match), "has several"),
    ],
)
def test_an_env_that_does_not_fit_is_refused(env, said):
    with pytest.raises(lrl.UsageError, match=said):
        lrl.convert(Peer("DQN").save(), env)


def test_other_bounds_of_the_observation_get_a_warning(cli):
    pendulum(observation=spaces.Box(-1, 1, (3,))).save()
    assert cli(*CONVERT) == 0 and "If a wrapper rescaled its observations" in cli.err


INSIDE = np.float32([[0.6, 0.8, 0.5]])


@pytest.mark.parametrize(
    ("algorithm", "seen", "original"),
    [("PPO", INSIDE, INSIDE), ("SAC", 2 * INSIDE, INSIDE), ("TD3", INSIDE, INSIDE.astype(float))],
)
def test_a_model_that_needs_its_statistics_is_refused_without_them(cli, algorithm, seen, original):
    pendulum(algorithm, data={"_last_obs": seen, "_last_original_obs": original}).save()
    assert "It was trained under VecNormalize" in cli.refusal(*CONVERT)
    assert cli(*CONVERT, "--no_normalizer") == 0 and not cli.err


def test_a_replay_algorithm_s_file_may_leave_it_open(cli):
    normalizer = Normalizer()
    original = (normalizer.obs_rms.mean[None] + 0.01).astype(np.float32)
    peer = pendulum("SAC", observation=VECTOR, data={"_last_obs": normalizer(original), "_last_original_obs": original})
    assert "does not show whether" in cli.report("convert", peer.save())["notes"][0] and "warning:" in cli.err
    assert cli.report("convert", "model.zip", "-o", "own.ckpt", "--normalizer", normalizer.save())["notes"] == []
    normalizer.obs_rms.mean += 3
    (note,) = cli.report("convert", "model.zip", "-o", "other.ckpt", "--normalizer", normalizer.save())["notes"]
    assert "do not give the model's last observation" in note


def test_statistics_for_a_model_that_had_none_get_a_warning():
    with pytest.warns(UserWarning, match="last trained without VecNormalize"):
        lrl.convert(Peer().save(), normalizer=Normalizer().save())
