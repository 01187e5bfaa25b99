import re
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, TransformObservation, TransformReward

import lightning_rl as lrl
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import install_command
from tests.data.rollouts import collector, rollout
from tests.toys import Aim, Counting, Lamp, OneLegal, first_batch, score, trainer


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", ["sync", "async", "wrapped"])
def test_no_transition_crosses_an_episode_in_any_autoreset_mode(mode, kind):
    def make():
        envs = [lambda: Counting(3), lambda: Counting(5, truncate=True)]
        if kind == "async":
            return AsyncVectorEnv(envs, autoreset_mode=mode, context="fork")
        env = SyncVectorEnv(envs, autoreset_mode=mode)
        return VectorWrapper(env) if kind == "wrapped" else env

    source = collector(make, steps=20, info_keys=["count"])
    data = source.collect()
    source.shutdown()
    real = data.get("mask", torch.ones(2, 20, 1, dtype=torch.bool))
    assert real.all() != (kind == "wrapped" and mode == AutoresetMode.NEXT_STEP)
    assert torch.equal(data["next", "observation"][real], data["observation"][real] + 1)
    for env, (length, flag) in enumerate([(3, "terminated"), (5, "truncated")]):
        own = data[env][real[env, :, 0]]
        assert own["observation"][:, 0].tolist() == [step % length for step in range(len(own))]
        assert torch.equal(own["is_init"], own["observation"] == 0)
        assert torch.equal(own["next", flag], own["observation"] == length - 1)
    episodes = {(each.env, each.length, each.returns.item(), each.info["count"]) for each in source.take_episodes()}
    assert episodes == {(0, 3, 3.0, 3.0), (1, 5, 5.0, 5.0)}


def test_a_native_vector_env_learns():
    def make():
        return gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")

    assert score(lrl.PPO(batch_size=256, lr=2e-3), make, 8000, eval_episodes=8) > 100


def test_an_env_that_reuses_its_array_gives_the_same_data():
    copying, reusing = (rollout(partial(Counting, reuse=reuse)).exclude("action") for reuse in (False, True))
    assert (copying == reusing).all()


@pytest.mark.parametrize("stepping", ["cores", "threads", "subprocess"])
def test_every_stepping_gives_the_same_data(stepping):
    data = []
    for each in ("sync", stepping):
        torch.manual_seed(0)
        data.append(rollout("Hopper-v5", num_envs=3, steps=60, stepping=each))
    assert data[0]["next", "done"].any() and (data[0] == data[1]).all()


def test_envpool_resets_without_a_lost_step():
    data = rollout("CartPole-v1", steps=80, stepping="envpool", max_episode_steps=15)
    going = ~data["next", "done"][:, :-1, 0]
    assert torch.equal(data["next", "observation"][:, :-1][going], data["observation"][:, 1:][going])
    assert data["observation"][data["is_init"][..., 0]].abs().max() <= 0.05
    assert data["next", "truncated"].any() and data["next", "reward"].eq(1).all()


@pytest.mark.parametrize("env", ["tests.toys:Counting", "tests.toys.Counting", Counting, lambda **kw: Counting(**kw)])
def test_envs_are_named_in_many_ways_and_take_arguments_and_wrappers(env):
    wrappers = [partial(TransformReward, func=lambda reward: 3 * reward), {"ClipReward": {"max_reward": 2}}]
    data = rollout(env, kwargs={"length": 4}, wrappers=wrappers)
    assert data["next", "observation"].max() == 4 and data["next", "reward"].eq(2).all()


def test_action_repeat_sums_rewards_and_stops_at_the_end():
    data = rollout(partial(Counting, 5), action_repeat=2, steps=3)[0]
    assert data["next", "observation"][:, 0].tolist() == [2, 4, 5]
    assert data["next", "reward"][:, 0].tolist() == [2, 2, 1]


@pytest.mark.parametrize("how", [{"frame_stack": 3}, {"wrappers": [partial(FrameStackObservation, stack_size=3)]}])
def test_frames_stack_oldest_first_and_never_across_episodes(how):
    source = collector(Counting, steps=4, **how)
    data = source.collect()[0]
    assert source.envs.spaces.groups[0].frame_stack == 3
    assert data["observation"][..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    assert data["next", "observation"][2, :, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("stepping", ["sync", "subprocess"])
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_masks_are_found_wherever_envs_put_them(source, stepping):
    data = rollout(partial(OneLegal, source), stepping=stepping)
    assert torch.equal(data["action"][..., 0], data["action_mask"].int().argmax(-1))
    assert data["next", "action_mask"].sum(-1).eq(1).all()


def test_types_are_kept_in_storage():
    data = rollout(Lamp)["observation"]
    assert (data["image"].dtype, data["vector"].dtype) == (torch.uint8, torch.float32)


def test_tuple_observations_and_multi_binary_actions_learn():
    class Bits(gym.Env):
        observation_space = spaces.Tuple((spaces.MultiBinary(2), spaces.Dict(a=spaces.Discrete(2))))
        action_space = spaces.MultiBinary(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.bits = self.np_random.integers(2, size=3)
            return (self.bits[:2], {"a": self.bits[2]}), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return (self.bits[:2], {"a": 0}), float(np.mean(action == self.bits)), True, False, {}

    assert score(lrl.PPO(rollout_steps=32), Bits, 1000) == 1


def test_training_sees_shaped_rewards_and_the_logs_raw_ones():
    shaping = {"reward_fn": lambda reward: max(reward, 2), "reward_scale": 10, "reward_shift": -1}
    model = lrl.DQN(n_steps=1)
    assert first_batch(model, Counting, **shaping)["next", "reward"].eq(19).all()
    fitter = trainer()
    fitter.fit(
        lrl.PPO(update_epochs=1), lrl.RolloutDataModule(Counting, total_frames=9, info_keys=["count"], **shaping)
    )
    logged = [fitter.callback_metrics[name] for name in ("train/return", "eval/return", "train/count", "eval/count")]
    assert logged == [3, 3, 3, 3]


@pytest.mark.parametrize(
    ("evaluation", "length"), [({}, 4), ({"eval_max_episode_steps": 7}, 7), ({"eval_env_kwargs": {"length": 2}}, 2)]
)
def test_evaluation_has_its_own_limit_and_arguments(evaluation, length):
    fitter = trainer()
    data = lrl.RolloutDataModule(Counting, total_frames=9, env_kwargs={"length": 9}, max_episode_steps=4, **evaluation)
    fitter.fit(lrl.PPO(update_epochs=1), data)
    assert (fitter.callback_metrics["train/length"], fitter.callback_metrics["eval/length"]) == (4, length)


def test_a_step_limit_can_be_raised():
    assert rollout("Pendulum-v1", num_envs=1, steps=250, max_episode_steps=230)["next", "done"].nonzero()[
        :, 1
    ].tolist() == [229]


@pytest.mark.parametrize("key", ["observation", "reward"])
def test_a_nan_is_named_and_reaches_no_weights_or_checkpoint(key, tmp_path):
    class Spoils(Counting):
        steps = 0

        def step(self, action):
            result, self.steps = list(super().step(action)), self.steps + 1
            if self.steps == 50:
                result[key == "reward"] *= np.nan
            return tuple(result)

    model, data = lrl.PPO(rollout_steps=32, update_epochs=1), lrl.RolloutDataModule(Spoils, 2, 500, eval_episodes=1)
    with pytest.raises(lrl.RunError, match=rf"Spoils \(env 0 of 2\) gave nan in '{key}' at frame 100"):
        trainer(default_root_dir=tmp_path / "run").fit(model, data)
    for kept in (model, lrl.load_model(tmp_path / "run/checkpoints/last.ckpt")):
        assert all(weights.isfinite().all() for weights in kept.state_dict().values())


def test_one_env_cannot_serve_both_training_and_evaluation():
    env = Counting()
    with pytest.raises(lrl.UsageError, match="same env twice"):
        score(lrl.DQN(), lambda: env, 100, num_envs=1)


def test_mixed_precision_stays_out_of_an_env_that_simulates_in_torch():
    class Simulated(Counting):
        def step(self, action):
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
            return super().step(action)

    assert score(lrl.DQN(), Simulated, 20, {"precision": "bf16-mixed"}) == 3


def with_spaces(**replaced):
    return type("Odd", (Counting,), replaced)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"env": "CartPol-v1"}, "Unknown env id 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ({"env": "nowhere:Env"}, "Cannot import the env"),
        ({"env": "CartPole-v1", "kwargs": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ({"env": dict}, "not a Gymnasium env"),
        ({"env": partial(lambda env: env, Counting())}, "same env twice"),
        ({"env": with_spaces(observation_space=spaces.Dict(a=spaces.Text(3)))}, "holds a Text at 'a'"),
        ({"env": with_spaces(action_space=spaces.Dict(a=spaces.Text(2)))}, "action space of Odd holds a Text at 'a'"),
        ({"env": with_spaces(observation_space=spaces.Box(0, 1, (3,)))}, r"has shape \(1,\), but its declared space"),
        ({"env": with_spaces(observation_space=spaces.Discrete(2, start=1))}, "is 0.0, but its declared space"),
        ({"env": Aim, "wrappers": ["ClipActon"]}, "Did you mean 'ClipAction'"),
        ({"env": Aim, "wrappers": [lambda env: TransformObservation(env, str, None)]}, "is a str, not numbers"),
        (
            {"env": lambda: SyncVectorEnv([Counting]), "action_repeat": 2},
            "action_repeat cannot be applied to a vector env",
        ),
    ],
)
def test_bad_envs_are_refused_in_one_line(recipe, message):
    with pytest.raises(lrl.UsageError, match=message) as caught:
        EnvMaker(**recipe).open(2, seed=0)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("module", "recipe", "extra"),
    [
        ("mujoco", {"env": "Hopper-v5"}, "mujoco"),
        ("envpool", {"env": "CartPole-v1", "stepping": "envpool"}, "envpool"),
        ("vmas", {"env": "vmas/balance"}, "vmas"),
    ],
)
def test_a_missing_extra_names_the_install_command(module, recipe, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(lrl.UsageError, match=rf"^{module} is not installed. Run: {re.escape(install_command(extra))}$"):
        EnvMaker(**recipe).open(1, seed=0)
