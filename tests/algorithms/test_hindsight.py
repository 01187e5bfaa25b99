import copy
import itertools
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_rl as lrl
from lightning_rl.compile import inductor
from tests import cases, runs, toys
from tests.algorithms.helpers import GAMMA, after, draw, sac
from tests.compiling import as_traced
from tests.processes import on_ranks
from tests.second_device.running import emulated

pytestmark = pytest.mark.filterwarnings("error:A step of")


class Walk(gym.Env):
    """Walks on a line, one step to the right whatever it does. It observes its place, its steps left and its goal.

    Each episode starts at a hundred of its own, so that a place tells the episode. It is paid minus its distance from
    the goal, which lies 3 steps on. Episodes last up to 9 steps, and those of an even length end in a crash.
    """

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        {name: spaces.Box(0, np.inf, (1,), np.float64) for name in ("left", "achieved_goal", "desired_goal")}
    )
    price = 1.0

    def __init__(self, stops=False):
        self.stops = stops

    def compute_reward(self, achieved, desired, info):
        return -self.price * np.abs(achieved - desired).sum(-1)

    def compute_terminated(self, achieved, desired, info):
        return self.stops and bool(np.all(achieved == desired))  # On a batch this gives one answer.

    def _show(self):
        values = {"left": self.length - self.steps, "achieved_goal": self.start + self.steps}
        return {name: np.array([float(x)]) for name, x in (values | {"desired_goal": self.start + 3}).items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.length, self.steps = 100 * self.np_random.integers(10**5), self.np_random.integers(1, 10), 0
        return self._show(), {}

    def step(self, action):
        self.steps += 1
        seen, over = self._show(), self.steps == self.length
        goals = seen["achieved_goal"], seen["desired_goal"], {}
        crashed = over and self.length % 2 == 0
        return seen, self.compute_reward(*goals), crashed or self.compute_terminated(*goals), over, {}


def played(place, left, goal, n_steps, stops, newest):
    """Return the sum and the discount of `n_steps` from `place`, had `goal` been the aim, and the steps that remain."""
    start, total = place - place % 100, 0
    crash = place + left if (place + left - start) % 2 == 0 else None
    last = min(place + left, start + 3 if stops else np.inf, newest.get(start, np.inf))
    for step in range(min(n_steps, last - place)):
        reached = place + step + 1
        total -= GAMMA**step * abs(reached - goal)
        # A crash on the episode's own goal cannot be told from the ending that the goal brings.
        if (stops and reached == goal) or (
            reached == crash and (goal == start + 3 or not (stops and reached % 100 == 3))
        ):
            return total, 0, last
    return total, GAMMA ** (step + 1), last


def newest_places(data):
    return {env.start: env.start + env.steps for env in data.get_attr("unwrapped")}


def whole(values):
    return values.flatten(1)[:, -1].long().tolist()


def check_transitions(batch, n_steps, stops, newest):
    seen, outcome, ahead = batch["observation"], batch["next"], []
    assert torch.equal(seen["desired_goal"], outcome["observation", "desired_goal"])
    assert (seen["desired_goal"].flatten(1).diff() == 0).all()  # In every stacked frame.
    items = zip(*(whole(seen[name]) for name in ("achieved_goal", "left", "desired_goal")), strict=True)
    for index, (place, left, goal) in enumerate(items):
        total, discount, last = played(place, left, goal, n_steps, stops, newest)
        assert goal % 100 == 3 or place < goal <= last
        if goal % 100 != 3 or not stops:
            assert (outcome["reward"][index].item(), outcome["discount"][index].item()) == (total, discount)
        ahead.append((last - place, goal - place))
    return ahead


@pytest.mark.parametrize(("stops", "n_steps"), itertools.product([False, True], [1, 3]))
@pytest.mark.parametrize("options", [{}, {"frame_stack": 2}])
def test_transitions_are_those_that_the_new_goal_would_have_given(stops, n_steps, options):
    model = sac(n_steps=n_steps, replay_size=60)  # It has wrapped around.
    data = after(model, partial(Walk, stops), **options)
    stored = model.experience.replay.storage.clone()
    check_transitions(draw(model), n_steps, stops, newest_places(data))
    assert (model.experience.replay.storage == stored).all()


def test_goals_are_drawn_evenly_from_the_rest_of_the_episode_in_the_asked_share():
    model = sac(600, hindsight_goals=3)
    data = after(model, Walk, 600)
    batch = draw(model, 20_000)
    late = batch[(batch["observation", "achieved_goal"][:, 0] % 100 >= 3)]  # The own goal lies behind these.
    left, ahead = np.array(check_transitions(late, 1, False, newest_places(data))).T
    assert (ahead > 0).mean() == pytest.approx(3 / 4, abs=0.02)
    counts = np.bincount(ahead[(left == 4) & (ahead > 0)])[1:]
    assert counts / counts.sum() == pytest.approx([1 / 4] * 4, abs=0.05)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 150), min_size=2, max_size=2), st.integers(1, 300))
def test_the_steps_left_in_an_episode_stop_at_the_write_head(lengths, steps):
    model = lrl.DQN(lrl.MLP([]), replay_size=400, rollout_steps=steps // 4 + 1, prefill_frames=2 * steps - 1)
    envs = lambda: gym.vector.SyncVectorEnv([partial(toys.Counting, length) for length in lengths])  # noqa: E731
    after(model, envs, 2 * steps, num_envs=None)
    starts = np.unique(model.experience.replay.draw_starts(300, np.random.default_rng(0)))
    counts = model.experience.replay.storage["observation"][starts, 0].long().numpy()
    for env, length in enumerate(lengths):
        own = starts % 2 == env
        times = (model.experience.replay._heads[env] - starts[own] // 2) % 200
        assert (model.experience.replay.steps_left(starts)[own] == np.minimum(length - counts[own], times)).all()


@pytest.mark.parametrize("stops", [False, True])
def test_a_window_has_one_goal_and_ends_where_that_goal_ends_it(stops):
    model = sac(actor=lrl.GRU(4), sequence_length=2, burn_in=2, n_steps=2, replay_size=90)
    newest, batch, cut = newest_places(after(model, partial(Walk, stops))), draw(model), 0
    for item in batch:
        goals = [item[*part, "observation", "desired_goal"] for part in ((), ("next",), ("window",))]
        (goal,) = torch.cat(goals).unique().long().tolist()
        first, left = (int(item["observation", name][0]) for name in ("achieved_goal", "left"))
        last = played(first, left, goal, 1, stops, newest)[2]
        real = [first + step < last and not (stops and first < goal <= first + step) for step in range(2)]
        assert item["mask"][:, 0].tolist() == real
        cut += first + 1 < last and not real[1]
        for step in np.flatnonzero(real).tolist() if goal % 100 != 3 or not stops else ():
            found = [item["next", name][step].item() for name in ("reward", "discount")]
            assert found == [*played(first + step, left - step, goal, 2, stops, newest)[:2]]
    assert bool(cut) == stops


def walks(count=40):
    return toys.trainer().predict(lrl.PPO(), lrl.RolloutDataModule(Walk, eval_episodes=count, seed=1))


def test_demonstrations_and_logs_are_relabelled_too_with_the_rewards_that_training_sees():
    log, model = walks(), sac(n_steps=2, prioritized=True)
    data = after(model, Walk, demonstrations=log, reward_scale=2)
    batch = draw(model)
    batch["next", "reward"] /= 2
    check_transitions(batch, 2, False, newest_places(data))
    assert all((half["observation", "desired_goal"] % 100 != 3).float().mean() > 0.5 for half in batch.chunk(2))

    offline, logged = lrl.IQL(hindsight_goals=4, gamma=GAMMA, n_steps=3), lrl.TrajectoryDataModule(log, Walk)
    batch = next(logged.batches(offline.build(logged.spaces), max_steps=1))
    check_transitions(batch, 3, False, {})
    assert (batch["observation", "desired_goal"] % 100 != 3).float().mean() > 0.5


def test_priorities_belong_to_the_stored_steps():
    model = sac(prioritized=True)
    after(model, Walk)
    batch = draw(model, 4000)
    chosen = batch["index"][batch["observation", "left"][:, 0] > 3][0]
    model.sampler.set_priorities(batch["index"], 1e6 * (batch["index"] == chosen) + 1e-6)
    again = draw(model, 50)
    assert (again["index"] == chosen).all() and len(again["observation", "desired_goal"].unique()) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stepping": "subprocess", "num_envs": 2},
        {"num_workers": 1, "num_envs": 1},
        {"env": lambda: gym.vector.AsyncVectorEnv([Walk], context="fork"), "num_envs": None},
        {"env": Walk(), "num_envs": None},
    ],
    ids=["sync", "subprocess", "actors", "vector env", "instance"],
)
def test_rewards_follow_the_envs_attributes_wherever_those_live(options):
    model = sac(40)
    data = after(model, **{"env": Walk, "frames": 40} | options)
    draw(model)
    data.set_attr("price", 3)
    with pytest.warns(UserWarning, match="Unless the env has been changed since"):
        batch = draw(model)
    batch = batch[batch["observation", "desired_goal"][:, 0] % 100 != 3]
    distance = (batch["next", "observation", "achieved_goal"] - batch["observation", "desired_goal"]).abs()
    assert distance.any() and torch.equal(batch["next", "reward"], -3 * distance)
    assert copy.deepcopy(model).experience.goals is None
    data.kept_open.close()


class FixedGoal(Walk):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = 0
        return self._show(), {}


def test_running_statistics_cover_the_new_goals_where_the_real_one_never_changes():
    model = sac(observation_scaling="running")
    after(model, FixedGoal)
    observation = draw(model)["observation"]
    encoded = model.actors[0].encoder(observation).vector
    assert len(encoded[:, 1].unique()) == len(observation["desired_goal"].unique()) > 5


@pytest.mark.parametrize(("stops", "largest"), [(False, 200), (True, 100)])
def test_atoms_cover_the_return_at_a_goal_that_was_never_reached(stops, largest):
    bonus = like_walk(compute_reward=lambda self, achieved, desired, info: 100.0 * (achieved == desired).all(-1))
    model = lrl.DDPG(gamma=GAMMA, atoms=5, hindsight_goals=4, prefill_frames=1, center_rewards=False)
    after(model, partial(bonus, stops), 2, num_envs=1)
    assert model.frames < 3 and model.value_head.largest == largest


class Bits(gym.Env):
    """The task of Andrychowicz et al.: flip one bit at a time until all are as asked. Its methods take no batches."""

    def __init__(self, n=10):
        self.n, self.action_space = n, spaces.Discrete(n)
        self.observation_space = spaces.Dict(achieved_goal=spaces.MultiBinary(n), desired_goal=spaces.MultiBinary(n))

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.steps = self.np_random.integers(2, size=(2, self.n), dtype=np.int8), 0
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps, done = self.steps + 1, self.compute_terminated(self.bits, self.goal, {})
        seen = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}
        return seen, done - 1.0, done, self.steps == self.n, {"is_success": done}


@pytest.mark.slow
@pytest.mark.parametrize("hindsight_goals", [0, 4])
def test_only_hindsight_learns_to_flip_ten_bits(hindsight_goals):
    model = lrl.DQN(
        lrl.MLP([128]), lr=5e-3, gamma=0.8, n_steps=1, tau=0.1, updates_per_frame=0.125, hindsight_goals=hindsight_goals
    )
    fitter = runs.fit(model, lrl.RolloutDataModule(Bits, 8, 5000, 0, frames_per_epoch=5000, eval_episodes=40))
    success = fitter.callback_metrics["eval/is_success"]
    assert success > 0.8 if hindsight_goals else success < 0.2


def hindsight(network, **arguments):
    return lrl.SAC(network, network, hindsight_goals=4, prioritized=True, n_steps=2, **cases.REPLAY | arguments)


CASE = replace(cases.CASES["SAC-recurrent"], make=hindsight, env=partial(Walk, stops=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The episodes in progress", "error:The replay")
def test_a_resume_is_exact():
    assert toys.same_weights(cases.train_with_stops(CASE)[0], cases.train(CASE)[0])


def weights_on_two_ranks():
    return {key: values.numpy() for key, values in cases.train(CASE, ranks=2)[0].state_dict().items()}


@pytest.mark.slow
def test_two_ranks_agree():
    statuses, weights = on_ranks(weights_on_two_ranks, ranks=2)
    assert statuses == [0, 0]
    np.testing.assert_equal(*weights)


@pytest.mark.filterwarnings("error:.*compil")
def test_a_traced_run_equals_the_eager_one(monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    models = [runs.replaying(lrl.DQN, hindsight_goals=4, compile=flag) for flag in (False, True)]
    for model in models:
        runs.fit(model, runs.data(Bits, env_kwargs={"n": 3}, total_frames=32))
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-5, rtol=1e-4)


def train_with_the_replay_on_a_device(device):
    model = runs.replaying(actor=lrl.GRU(4), sequence_length=2, hindsight_goals=4, replay_storage="device")
    runs.fit(model, runs.data(Walk, env_kwargs={}, total_frames=32, demonstrations=walks(4)), accelerator=device)
    return model.updates


@pytest.mark.slow
def test_the_replay_may_be_on_a_device():
    assert emulated(train_with_the_replay_on_a_device) == 8


def test_a_federations_clients_each_ask_their_own_env():
    dear = type("Dear", (Walk,), {"price": 5.0})
    model = lrl.Federated(runs.replaying(hindsight_goals=4), 2)
    runs.fit(model, lrl.FederatedDataModule([Walk, dear], num_envs=2, total_frames=32, seed=0, eval_episodes=1))
    rewards = [
        x.model.experience.goals.rewards(np.zeros((1, 1)), np.ones((1, 1))).item() for x in model.clients.values()
    ]
    assert rewards == [-1, -5]


def like_walk(**members):
    return type("Odd", (Walk,), members)


def unwritten(*_):
    raise NotImplementedError


def needs_info(self, achieved, desired, info):
    return info["cost"]


PAYS_ITSELF = {"step": lambda self, action: (self._show(), 0.0, False, True, {})}
OTHER_GOALS = spaces.Dict({**Walk.observation_space, "desired_goal": spaces.Discrete(3)})


def show_a_number(self):
    return Walk._show(self) | {"desired_goal": 0}


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (toys.Aim, {}, "needs a Dict observation with the arrays 'achieved_goal' and 'desired_goal'"),
        (Walk, {"drop_observations": ["achieved_goal"]}, "needs a Dict observation with the arrays"),
        (like_walk(observation_space=OTHER_GOALS, _show=show_a_number), {}, "Give the two the same space"),
        (like_walk(compute_reward=unwritten, **PAYS_ITSELF), {}, r"needs compute_reward\(.*which Odd lacks"),
        (like_walk(compute_reward=needs_info, **PAYS_ITSELF), {}, r"KeyError\('cost'\).*Return in info"),
        (like_walk(compute_reward=lambda *_: [0, 0], **PAYS_ITSELF), {}, "must return one number"),
        (Walk, {"action_repeat": 2}, "Set action_repeat to 1"),
        (
            Walk,
            {"wrappers": [{"ClipReward": {"min_reward": -1}}]},
            "Remove them, and use the DataModule's reward_scale",
        ),
    ],
)
def test_an_env_whose_goals_cannot_be_relabelled_is_refused_before_training(env, options, words):
    with pytest.raises(lrl.UsageError, match=words):
        after(model := sac(), env, **options)
    assert model.frames == 0


def test_other_refusals():
    with pytest.raises(lrl.UsageError, match="a single agent only"):
        after(lrl.MADDPG(hindsight_goals=4), partial(toys.Team, Walk))
    log = walks(10)
    no_finals = [x | {"observations": {key: part[:-1] for key, part in x["observations"].items()}} for x in log]
    for data, words in (
        (lrl.TrajectoryDataModule(log), "Give the DataModule an eval_env"),
        (lrl.TrajectoryDataModule(log, Walk, delayed_rewards=True), "Leave delayed_rewards off"),
        (lrl.TrajectoryDataModule(no_finals, Walk), "Add the next observations"),
    ):
        with pytest.raises(lrl.UsageError, match=words):
            runs.fit(lrl.IQL(hindsight_goals=4), data, max_steps=1)


def test_rewards_that_compute_reward_does_not_explain_are_refused_before_any_update():
    def step(self, action):
        seen, reward, *rest = Walk.step(self, action)
        return seen, reward - 0.1, *rest

    with pytest.raises(lrl.UsageError, match=r"was paid -\d\.1, but compute_reward gives -?\d for its goals"):
        after(model := sac(), like_walk(step=step))
    assert model.updates == 0
    dearer = [episode | {"rewards": episode["rewards"] - 0.1} for episode in walks(4)]
    with pytest.raises(lrl.UsageError, match=r"was paid -\d\.1"):
        after(sac(), Walk, demonstrations=dearer)
