import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from torchrl.envs import GymWrapper

import lightning_rl as lrl
from lightning_rl.distributed import World
from tests import runs, toys
from tests.envs.games import Nim


class Machine(toys.Counting):
    """Keeps the steps of each episode that was begun, and can be neither copied nor used once it is closed."""

    def __init__(self, length=7):
        super().__init__(length)
        self.episodes, self.closed = [], False

    def __deepcopy__(self, memo):
        raise AssertionError("copied")

    def reset(self, **kwargs):
        self.episodes.append(0)
        return super().reset(**kwargs)

    def step(self, action):
        assert not self.closed
        self.episodes[-1] += 1
        return super().step(action)

    def close(self):
        self.closed = True


def data(env, **arguments):
    return lrl.RolloutDataModule(env, **{"total_frames": 72, "frames_per_epoch": 24, "eval_episodes": 2} | arguments)


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.DQN])
def test_evaluation_comes_between_whole_episodes_and_every_training_step_is_learned_from(algorithm):
    seen = []

    class Watched(algorithm):
        def prepare(self, rollout):
            seen.extend(rollout["observation"].ravel().tolist())
            return super().prepare(rollout)

    model = Watched(rollout_steps=2, batch_size=2, **{"prefill_frames": 4} if algorithm is lrl.DQN else {})
    machine, watch = Machine(), runs.Watch()
    fitter = runs.fit(model, module := data(machine), callbacks=[watch])
    assert set(machine.episodes) == {0, 7} and sum(machine.episodes) == 77 + 3 * 2 * 7
    assert seen == [step % 7 for step in range(model.frames)] and len(watch.evaluated) == 3
    assert fitter.callback_metrics["eval/return"] == fitter.callback_metrics["train/return"] == 7
    assert fitter.test(model, module, verbose=False)[0]["eval/return"] == 7 and not machine.closed


def test_a_resumed_run_replays_nothing():
    runs.fit(runs.ppo(), data(Machine(), total_frames=24, eval_episodes=0), root="run")
    machine = Machine()
    with pytest.warns(UserWarning) as caught:
        runs.fit(runs.ppo(), data(machine, total_frames=48, eval_episodes=0), root="run", ckpt_path=runs.LAST)
    assert sum(machine.episodes) == 24
    assert [str(x.message)[:24] for x in caught if "episodes" in str(x.message) or "data is" in str(x.message)] == [
        "The episodes in progress"
    ]


def test_an_episode_with_no_end_is_never_interrupted():
    machine = Machine(length=np.inf)
    with pytest.warns(UserWarning, match="none has ended yet. The evaluation is skipped"):
        runs.fit(runs.ppo(), data(machine), root="run")
    assert [steps for steps in machine.episodes if steps] == [72] and runs.LAST.exists()


def test_wrappers_and_attributes_apply_to_it_once():
    machine = Machine()
    module = data(machine, wrappers=["TimeAwareObservation"], max_episode_steps=5, reward_scale=2)
    module.set_attr("length", 4)
    with warnings.catch_warnings(action="ignore"):
        metrics = runs.fit(runs.ppo(), module).callback_metrics
    assert (machine.length, metrics["eval/return"], module.spaces.groups[0].observation[0].shape) == (4, 4, (2,))


def test_other_kinds_of_env_may_be_ready_too():
    machine = Machine()
    assert runs.fit(runs.ppo(), data(GymWrapper(machine))).callback_metrics["eval/return"] == 7
    assert set(machine.episodes) == {0, 7} and not machine.closed
    model = lrl.MAPPO(rollout_steps=8, batch_size=8, update_epochs=1)
    metrics = runs.fit(model, data(Nim(), eval_fixed_agents={"b": "random"})).callback_metrics
    assert "eval/win_rate" in metrics and "train/win_rate" not in metrics
    with pytest.warns(UserWarning, match="do not end together"):
        runs.fit(model := runs.ppo(), data(gym.vector.SyncVectorEnv([Machine] * 2)))
    assert model.frames == 72


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 2}, "num_envs is 2, but Machine is one ready env"),
        ({"env_kwargs": {"length": 3}}, "ready env, which takes no length"),
        ({"eval_max_episode_steps": 3}, "eval_max_episode_steps needs an env of its own"),
        ({"stepping": "subprocess"}, "stepping cannot be applied to a ready env"),
        ({"num_workers": 1}, "num_workers cannot be used with Machine, as there is only one"),
    ],
)
def test_what_needs_a_second_env_is_refused(options, message):
    machine = Machine()
    with pytest.raises(lrl.UsageError, match=message):
        runs.fit(runs.replaying(lrl.DQN), data(machine, **options))
    assert sum(machine.episodes) == 0


def test_it_goes_to_no_other_process_and_no_federation():
    with pytest.raises(lrl.UsageError, match="2 processes cannot share the one Machine"):
        data(Machine(), seed=0).join(World(0, 2))
    with pytest.raises(lrl.UsageError, match="cannot be copied to another process"):
        pickle.dumps(data(Machine()))
    with pytest.raises(lrl.UsageError, match="only one Machine, which also trains"):
        data(Machine()).evaluation_envs.set_attr("length", 3)
    with pytest.raises(lrl.UsageError, match="takes no ready env"):
        lrl.FederatedDataModule([Machine(), Machine()])
    with pytest.raises(lrl.UsageError, match="Rendering needs an env of its own"):
        runs.fit(runs.ppo(), data(Machine()), callbacks=[lrl.LogVideos()])
