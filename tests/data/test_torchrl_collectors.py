"""Envs that live in tensors, and `collector=`."""

import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from torch.testing import assert_close
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import MultiStep
from torchrl.envs import ActionMask, ExplorationType, GymEnv, ObservationNorm, RenameTransform, RewardScaling, VecNormV2

import lightning_rl as lrl
from lightning_rl.envs.shipped.batched_pendulum import BatchedPendulum
from lightning_rl.tensors import flatten
from tests import runs, toys
from tests.cases import CASES, online, outcome, train, train_with_stops
from tests.processes import forking
from tests.tensor_toys import Relay, TensorCounting, WantsArrays


class Keeping(lrl.PPO):
    """Keeps its rollouts, and never changes its weights."""

    def __init__(self, **arguments):
        super().__init__(**{"rollout_steps": 6, "batch_size": 6} | arguments)
        self.rollouts = []

    def prepare(self, rollout):
        self.rollouts.append({key: values.clone() for key, values in flatten(rollout).items()})
        return super().prepare(rollout)


class KeepingMany(Keeping, lrl.MAPPO):
    pass


def rollouts(env, model=None, **arguments):
    data = lrl.RolloutDataModule(env, **{"num_envs": 2, "total_frames": 24, "seed": 0} | arguments)
    torch.manual_seed(0)
    model = (model or (KeepingMany if data.spaces.multi_agent else Keeping)()).build(data.spaces)
    episodes = [episode for _ in data.batches(model) for episode in data.stream.take_episodes()]
    joined = {key: torch.cat([each[key] for each in model.rollouts], 1) for key in model.rollouts[0]}
    return joined, [(x.env, x.length, x.returns.tolist(), x.info) for x in episodes]


class ByHand:
    """A user's own collector, on the plainest of TorchRL's calls."""

    def __init__(self, create_env_fn, policy, *, frames_per_batch, total_frames):
        self.env, self.policy = create_env_fn(), policy
        self.steps, self.now = frames_per_batch // self.env.batch_size[0], self.env.reset()

    def step(self):
        stepped = self.env.step(self.policy(self.now))
        self.now = self.env.maybe_reset(self.env.step_mdp(stepped.clone()))
        return stepped

    def __iter__(self):
        while True:
            yield torch.stack([self.step() for _ in range(self.steps)], -1)


class OneAhead(ByHand):
    def __iter__(self):
        batches = super().__iter__()
        waiting = next(batches)
        for batch in batches:
            yield waiting
            waiting = batch


class TimeFirst(ByHand):
    def __iter__(self):
        return (batch.transpose(0, 1) for batch in super().__iter__())


@pytest.mark.parametrize("collector", [Collector, ByHand])
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (toys.Shifts, {}),
        (toys.Lamp, {}),
        (partial(toys.OneLegal, n=5), {"frame_stack": 2}),
        (partial(toys.Counting, 9), {"max_episode_steps": 4, "info_keys": ["count"], "reward_scale": 2}),
    ],
)
def test_a_collector_gives_the_tight_loops_rollouts(env, options, collector):
    def play(**chosen):
        model = (KeepingMany if env is toys.Shifts else Keeping)(actor=lrl.GRU(4))
        return rollouts(env, model, **options, **chosen)

    with warnings.catch_warnings(action="error", category=FutureWarning):
        (theirs, their_episodes), (ours, our_episodes) = play(collector=collector), play()
    if collector is ByHand:  # TorchRL's own reset of all envs keeps a memory that is about to be forgotten.
        for each in (theirs, ours):
            key = next(key for key in each if key[-1] == "actor_state")
            each[key] = each[key].masked_fill(each[*key[:-1], "is_init"], 0)
    assert_close(theirs, ours, rtol=0, atol=0)
    assert str(their_episodes) == str(our_episodes) != "[]"


def with_collector(case, collector=Collector):
    def source(env, seed, ranks):
        sizes = {"seed": seed, "total_frames": 72, "frames_per_epoch": 24}
        return runs.data(env, env_kwargs={}, collector=collector, **sizes), {}

    return type(case)(**vars(case) | {"source": source})


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The episodes in progress")
@pytest.mark.parametrize("name", ["PPO-recurrent", "DDPG", "VDN-recurrent", "REINFORCE"])
def test_a_run_under_torchrls_collector_resumes_exactly(name):
    case = with_collector(CASES[name])
    expected = train(case if name == "REINFORCE" else CASES[name])
    assert CASES[name].source is online
    assert toys.same_weights(outcome(*train_with_stops(case)), outcome(*expected))


def test_whole_episodes_come_from_their_starts():
    class KeepingWhole(lrl.REINFORCE):
        rollouts = []  # noqa: RUF012
        prepare = lambda self, rollout: self.rollouts.append(flatten(rollout)) or super().prepare(rollout)  # noqa: E731

    data, _ = rollouts(TensorCounting, KeepingWhole(episodes_per_update=2), total_frames=28)
    for env, length in enumerate([3, 4]):
        assert data["observation",][env][data["mask",][env]].tolist() == [*range(length)] * 4


@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP", "DISABLED"])
def test_a_vector_env_of_tensors_gives_what_one_of_arrays_does(mode):
    def in_numpy():
        makers = [partial(toys.Counting, 3), partial(toys.Counting, 4, truncate=True)]
        return gym.vector.VectorWrapper(SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode[mode]))

    options = {"frame_stack": 2, "info_keys": ["count"], "reward_shift": 1}
    expected = rollouts(in_numpy, **options)
    got = rollouts(TensorCounting, env_kwargs={"mode": mode}, **options)
    assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1] == expected[1] and {info["count"] for *_, info in got[1]} == {3, 4}


class Simulator(TensorCounting):
    """Has the habits of GPU simulators: the earlier name for final observations, and no "final_info"."""

    def __init__(self, num_envs, device, declared=True):
        super().__init__(num_envs, device)
        self.metadata = self.metadata if declared else {}

    def step(self, actions):
        *results, info = super().step(actions)
        return *results, {"final_observation": info["final_obs"], "gravity": torch.tensor(9.0), **info["final_info"]}


def test_a_simulator_has_to_say_that_it_resets_in_the_same_step():
    with pytest.raises(lrl.UsageError, match=r"does not say when it resets.*SAME_STEP"):
        rollouts(Simulator, env_kwargs={"declared": False})
    data, episodes = rollouts(Simulator, info_keys=["count", "gravity"])
    assert_close(data, rollouts(TensorCounting)[0])
    assert [info for *_, info in episodes[:2]] == [{"count": 3, "gravity": 9}, {"count": 4, "gravity": 9}]


def test_a_batch_that_is_no_vector_env_is_told_to_be_one():
    class Batched(toys.Counting):
        num_envs, single_observation_space = 8, toys.Counting.observation_space

    with pytest.raises(lrl.UsageError, match=r"steps 8 envs at once.*VectorEnv"):
        rollouts(Batched)


def test_a_bug_in_the_first_step_is_not_hidden_by_the_try_with_arrays():
    class Broken(TensorCounting):
        def step(self, actions):
            return actions.clamp(0, 1), self.misspelled

    with pytest.raises(AttributeError, match="clamp") as caught:
        rollouts(Broken)
    assert "misspelled" in str(caught.value.__context__)


def test_an_env_that_resets_itself_gives_its_last_observation_again_as_the_final_one():
    class Resetting(BatchedPendulum):
        def _step(self, tensordict):
            result = super()._step(tensordict)
            return result.update(self._reset()) if result["done"].all() else result

    data, episodes = rollouts(lambda num_envs, device: Resetting(num_envs, device, 4, auto_reset=True))
    assert [length for _, length, *_ in episodes] == [4] * 6
    assert_close(data["next", "observation"][:, :4], data["observation",][:, [1, 2, 3, 3]])


def test_transforms_that_would_mislead_are_refused_until_they_are_mended():
    def scaled(num_envs, device, **fixed):
        env = BatchedPendulum(num_envs, device).append_transform(ObservationNorm(in_keys=["observation"], **fixed))
        if not fixed:
            env.transform.init_stats(3, reduce_dim=(0, 1), cat_dim=1)
        return env

    def masked(num_envs, device, name):
        key = ("runner", name)
        env = Relay(num_envs, device).append_transform(RenameTransform([("runner", "action_mask")], [("runner", "ok")]))
        env = env if name == "ok" else env.append_transform(RenameTransform([("runner", "ok")], [key]))
        return env.append_transform(ActionMask(("runner", "action"), key))

    for make, words in ((scaled, "other statistics in each copy"), (partial(masked, name="ok"), "only be observed")):
        with pytest.raises(lrl.UsageError, match=words):
            rollouts(make)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert lrl.RolloutDataModule(partial(masked, name="action_mask")).spaces.groups[0].masked
        assert lrl.RolloutDataModule(partial(scaled, loc=1.0, scale=2.0)).spaces


def test_vmas_has_its_mpe_scenarios_too():
    assert len(lrl.RolloutDataModule("vmas/simple_spread").spaces.agents) == 3


def test_a_vector_env_that_gives_tensors_may_still_take_arrays():
    assert_close(rollouts(WantsArrays)[0], rollouts(TensorCounting)[0])


@pytest.mark.filterwarnings("error:The episodes in progress")
def test_a_vector_env_of_tensors_that_resets_single_envs_resumes_exactly():
    case = type(CASES["DQN"])(**vars(CASES["DQN"]) | {"env": partial(TensorCounting, mode="DISABLED")})
    assert toys.same_weights(outcome(*train_with_stops(case)), outcome(*train(case)))


def test_agents_of_a_torchrl_env_leave_and_obey_their_masks():
    data, episodes = rollouts(Relay)
    assert data["runner", "mask"][0, :6, :, 0].T.int().tolist() == [[1] * 6, [1, 1, 0, 0, 0, 1]]
    assert episodes == [(env, 5, [5, 2], {}) for env in (0, 1)] * 2
    fitter = runs.fit(lrl.MAPPO(rollout_steps=4, batch_size=8), runs.data(Relay, env_kwargs={}, max_episode_steps=4))
    assert fitter.callback_metrics["eval/team_return"] == 4 + 2


def test_a_torchrl_envs_transforms_apply_but_running_statistics_are_refused():
    scaled = rollouts(lambda: BatchedPendulum(2, "cpu").append_transform(RewardScaling(0, 3)))[0]
    assert_close(scaled["next", "reward"][:, 0], 3 * rollouts(BatchedPendulum)[0]["next", "reward"][:, 0])
    normalized = runs.data(lambda: GymEnv("Pendulum-v1").append_transform(VecNormV2(["observation"])), env_kwargs={})
    with pytest.raises(lrl.UsageError, match=r"VecNorm gathers.*observation_scaling='running'"):
        runs.fit(runs.ppo(), normalized)
    runs.fit(
        runs.ppo(observation_scaling="running"),
        runs.data(partial(GymEnv, "Pendulum-v1", max_episode_steps=5), env_kwargs={}),
    )


def test_a_number_that_is_not_finite_is_found_in_tensors_too():
    class Spoiled(BatchedPendulum):
        def _step(self, tensordict):
            self.speed[1] = torch.nan if self.steps[1] == 2 else self.speed[1]
            return super()._step(tensordict)

    with pytest.raises(lrl.RunError, match=r"Spoiled \(env 1 of 2\) gave nan in .* at frame 6"):
        rollouts(Spoiled)


def test_the_batched_pendulum_is_gymnasiums():
    ours, theirs = BatchedPendulum(3, "cpu"), gym.make("Pendulum-v1")
    steps = ours.rollout(300)[1]
    assert len(steps) == 200 and steps["next", "truncated"][-1] and not steps["next", "terminated"].any()
    theirs.reset(seed=0)
    for step in steps[:40]:
        cos, sin, speed = step["observation"].tolist()
        theirs.unwrapped.state = np.array([np.arctan2(sin, cos), speed])
        observation, reward, *_ = theirs.step(step["action"].numpy())
        np.testing.assert_allclose(
            [*observation, reward], [*step["next", "observation"], *step["next", "reward"]], atol=1e-4
        )


def test_a_collector_with_stale_weights_is_refused_under_an_on_policy_algorithm():
    for collector in (partial(MultiAsyncCollector), OneAhead):
        with pytest.raises(lrl.UsageError, match=r"stale weights, which PPO.*or an algorithm with a replay"):
            runs.fit(runs.ppo(), runs.data(collector=collector))
    assert runs.fit(runs.replaying(), runs.data(collector=OneAhead)).global_step == 28


@pytest.mark.parametrize(
    ("collector", "message"),
    [
        (TimeFirst, "with time as the last axis"),
        (lambda *given, total_frames, **sizes: Collector(*given, total_frames=16, **sizes), "ran out of frames"),
        (partial(Collector, postproc=lambda batch: batch.exclude("is_init")), "lack 'is_init'"),
        (partial(Collector, init_random_frames=8), "init_random_frames cannot be used.*prefill_frames"),
        (partial(Collector, max_frames_per_traj=2), "max_frames_per_traj cannot be used.*max_episode_steps"),
        (partial(Collector, reset_at_each_iter=True), "reset_at_each_iter cannot be used"),
        (partial(Collector, set_truncated=True), "set_truncated cannot be used"),
        (partial(Collector, exploration_type=ExplorationType.DETERMINISTIC), "exploration_type cannot be used"),
        (partial(Collector, postproc=MultiStep(0.9, 2)), "MultiStep cannot be used.*n_steps"),
        (lambda env, policy: None, r"cannot be made.*\(env_maker, policy, frames_per_batch=8, total_frames=-1\)"),
    ],
)
def test_a_collector_that_breaks_the_protocol_is_told_so(collector, message):
    with pytest.raises(lrl.UsageError, match=message):
        runs.fit(runs.ppo(), runs.data(collector=collector))


def twice_over(maker, policy, **sizes):
    return MultiSyncCollector([maker, maker], policy, cat_results=-1, **sizes)


@pytest.mark.parametrize(
    "options",
    [
        {"collector": "torchrl.collectors.MultiSyncCollector", "num_workers": 2},
        {"collector": twice_over, "num_envs": 1},
    ],
)
@forking()
def test_processes_that_wait_for_each_update_feed_ppo_with_distinct_envs_and_fresh_weights(options):
    class Silenced(Keeping):
        def before_rollout(self):
            if self.rollouts:
                self.actors[0].log_std.data.fill_(-30)
                self.actors[0].tower.head.weight.data.zero_()

    data, episodes = rollouts(partial(toys.Aim, length=4), Silenced(), **options)
    assert data["observation",].shape == (2, 12, 2) and not torch.equal(*data["observation",])
    assert data["action",][:, :6].abs().min() > 1e-6 > data["action",][:, 6:].abs().max()
    assert_close(data["next", "observation"][:, 4:7], data["observation",][:, 5:8])
    assert sorted(episode[:2] for episode in episodes) == [(0, 4)] * 3 + [(1, 4)] * 3
    assert_close(
        sum(returns[0] for _, _, returns, _ in episodes), data["next", "reward"].sum().item(), rtol=1e-5, atol=0
    )


@pytest.mark.slow
@forking()
def test_processes_that_run_ahead_feed_a_replay_in_order():
    model = runs.replaying(lrl.DQN, n_steps=1)
    runs.fit(model, runs.data(toys.Counting, collector=MultiAsyncCollector, num_workers=2))
    batch = model.sampler.sample(200, np.random.default_rng(0))
    assert model.frames == 72 and torch.equal(batch["observation"] + 1, batch["next", "observation"])
