import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.networks.modes import TRACING
from lightning_rl.replay.buffer import Replay, Window
from lightning_rl.replay.priorities import SumTree
from lightning_rl.replay.storage import allocate, replay_layout
from lightning_rl.tensors import as_tensors
from tests.data.rollouts import collector
from tests.toys import Counting, Lamp, Shifts, first_batch, trainer

RNG = np.random.default_rng


class Labelled(Counting):
    """Observes (env, episode, step), and pays 2 ** step. Even episodes terminate and odd ones are truncated."""

    observation_space = Box(0, 1000, (3,))

    def __init__(self, label, length):
        super().__init__(length)
        self.label, self.episode = label, 0

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.episode += 1
        return np.float32([self.label, self.episode, 0]), {}

    def step(self, action):
        (step,), _, over, _, _ = super().step(action)
        odd = self.episode % 2
        return np.float32([self.label, self.episode, step]), 2 ** (step - 1), over and not odd, over and odd, {}


def labelled(lengths, **kwargs):
    envs = iter([Labelled(*each) for each in enumerate(lengths)])
    return collector(lambda: next(envs), num_envs=len(lengths), **kwargs)


def replay_for(source, window, rows=50, prioritized=False, place="memory"):
    spaces, envs = source.envs.spaces, source.envs.num_envs
    memories = {group.key("actor_state"): (*group.agent_shape, 3) for group in spaces.groups if window.length}
    storage = allocate(replay_layout(spaces, memories), rows * envs, place, torch.device("cpu"))
    return Replay(spaces, storage, envs, window, prioritized)


def fill(replay, source, rollouts):
    for _ in range(rollouts):
        data = source.collect()
        if "observation" in data and replay.window.length:
            data["actor_state"] = data["observation"]  # So that a stored state says which step it is from.
        replay.extend(data)
    return data


SHAPES = (
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(1, 6),
    st.integers(1, 30),
    st.integers(1, 4),
    st.booleans(),
)


@given(*SHAPES, st.integers(1, 4))
def test_a_transition_never_crosses_an_episode_or_the_head(lengths, steps, rollouts, n_steps, prioritized, stack):
    source = labelled(lengths, steps=steps, frame_stack=stack)
    replay = replay_for(source, Window(0.5, n_steps), rows=30, prioritized=prioritized)
    fill(replay, source, rollouts)
    batch, total = replay.sample(64, RNG(0)), steps * rollouts
    for item in batch:
        frames = item["observation"].view(-1, 3).int().tolist()
        env, episode, step = frames[-1]
        played = (episode - (2 if env == 0 else 1)) * lengths[env] + step  # Env 0 is reset once to be described.
        ahead = min(n_steps, lengths[env] - step, total - played)
        assert frames == [[env, episode, max(step - back, 0)] for back in reversed(range(stack))]
        assert item["next", "observation"].view(-1, 3).int().tolist() == [
            [env, episode, max(step + ahead - back, 0)] for back in reversed(range(stack))
        ]
        assert item["next", "reward"] == ahead * 2**step
        terminated = step + ahead == lengths[env] and episode % 2 == 0
        assert item["next", "discount"] == (0 if terminated else 0.5**ahead)


@given(*SHAPES, st.integers(1, 5), st.integers(0, 4))
def test_a_window_is_consecutive_and_in_one_episode(lengths, steps, rollouts, n_steps, prioritized, length, burn_in):
    source = labelled(lengths, steps=steps)
    replay = replay_for(source, Window(0.5, n_steps, length, burn_in), rows=40, prioritized=prioritized)
    fill(replay, source, rollouts)
    for item in replay.sample(24, RNG(0)):
        env, episode, start = item["observation"][0].int().tolist()
        played = (episode - (2 if env == 0 else 1)) * lengths[env] + start
        left = min(lengths[env] - start, steps * rollouts - played)
        times = [min(max(start + offset, 0), start + left) for offset in range(-burn_in, length + n_steps)]
        window = item["window"]
        assert window["observation"].int().tolist() == [[env, episode, time] for time in times]
        assert window["is_init"][:, 0].tolist() == [time == 0 for time in times]
        assert torch.equal(window["actor_state"], window["observation"][0])
        assert item["mask"][:, 0].tolist() == [offset < left for offset in range(length)]
        for offset in range(min(length, left)):
            later = window["observation"][burn_in + offset + item["steps_ahead"][offset]]
            assert torch.equal(item["next", "observation"][offset], later)
            assert later[2] == start + min(offset + n_steps, left)
            assert offset == 0 or torch.equal(window["previous_action"][burn_in + offset], item["action"][offset - 1])


def every_start(replay):
    """Return the starts that evenly spaced numbers pick, if there is one number for each start."""
    count = int(replay._starts.sum())
    return replay.starts_at((np.arange(count) + 0.5) / count).tolist()


@given(*SHAPES[:3], st.integers(0, 4), st.integers(1, 3))
def test_each_start_is_drawn_equally_often_and_a_loaded_replay_draws_the_same(lengths, steps, rollouts, length, stack):
    source = labelled(lengths, steps=steps, frame_stack=stack)
    window = Window(0.5, length=length, burn_in=min(length, 2))
    replay, loaded = (replay_for(source, window, rows=30) for _ in range(2))
    for _ in range(rollouts):
        replay.extend(source.collect().set("actor_state", torch.zeros(len(lengths), steps, 3)))
    assert sorted(every_start(replay)) == np.flatnonzero(replay._starts).tolist()
    loaded.load_state_dict(replay.state_dict())
    assert every_start(loaded) == every_start(replay)


@settings(max_examples=20)
@given(*SHAPES, st.integers(0, 3), st.integers(1, 2))
def test_tensors_keep_the_books_as_arrays_do(lengths, steps, rollouts, n_steps, prioritized, length, stack):
    source = labelled(lengths, steps=steps, frame_stack=stack)
    window = Window(0.5, n_steps, length, burn_in=min(length, 1))
    plain, traced = (replay_for(source, window, rows=30, prioritized=prioritized) for _ in range(2))
    rng = RNG(0)
    for _ in range(min(rollouts, 12)):
        rollout = source.collect()
        rollout["actor_state"] = torch.rand(*rollout.shape, 3)
        plain.extend(rollout)
        choice = plain.choose(8, rng, 0.5)
        expected = plain.read(choice)
        priorities = 3 * expected["action",].flatten(1)[:, 0].abs().float() + 0.1
        if prioritized:
            plain.set_priorities(expected["index",], priorities)
        token = TRACING.set(True)
        try:
            traced.extend(rollout)
            found = traced.read(as_tensors(choice))
            if prioritized:
                traced.set_priorities(found["index",], priorities)
        finally:
            TRACING.reset(token)
        assert_close(found, expected)
    assert_close(traced.state_dict(), plain.state_dict())


def test_episodes_shorter_than_the_window_are_learned_from():
    source = labelled([2, 7], steps=14)
    replay = replay_for(source, Window(0.9, 1, length=10, burn_in=3))
    fill(replay, source, 1)
    assert set(replay.sample(64, RNG(0))["mask"].sum((1, 2)).tolist()) == {2, 7}


def test_n_step_sums_stop_where_any_agent_ends():
    source = collector(Shifts, num_envs=1, steps=4)
    replay = replay_for(source, Window(0.5, n_steps=3))
    fill(replay, source, 1)
    found = {
        int(item["worker", "observation", "observation"][1]): [
            item["next", "worker", name][:, 0].tolist() for name in ("reward", "discount")
        ]
        for item in replay.sample(64, RNG(0))
    }
    assert found[0] == [[4.5, 1.5, 0.5], [0, 0.25, 0.25]]
    assert found[2] == [[0, 1.5, 1.5], [0, 0.25, 0]]


@given(st.integers(1, 3000), st.integers(0, 99))
def test_the_tree_draws_in_proportion_and_never_a_zero(size, seed):
    tree, rng = SumTree(size), RNG(seed)
    tree.set(np.arange(size), 5.0)
    tree.set(np.arange(size), 0.0)
    items = rng.choice(size, min(size, 3), replace=False)
    weights = np.arange(1.0, len(items) + 1)
    tree.set(items, weights)
    counts = np.bincount(tree.items_at(rng.random((tree.depth, 3000))), minlength=size)
    assert counts[items].sum() == 3000
    np.testing.assert_allclose(counts[items] / 3000, weights / weights.sum(), atol=0.04)


def test_importance_weights_undo_the_priorities():
    source = labelled([9], steps=2)
    replay = replay_for(source, Window(0.9), prioritized=True)
    fill(replay, source, 1)
    replay.set_priorities(torch.tensor([0, 1]), torch.tensor([1.0, 4.0]))
    batch = replay.sample(2000, RNG(0), beta=0.5)
    assert batch["index"].float().mean() == pytest.approx(0.8, abs=0.03)
    assert_close(batch["weight"], torch.where(batch["index"] == 1, 0.5, 1.0))


@pytest.mark.parametrize("rollouts", [2, 30])
@pytest.mark.parametrize("place", ["memory", "memmap", "device"])
def test_a_saved_replay_holds_only_filled_rows_and_samples_the_same(rollouts, place, tmp_path):
    source = labelled([3, 5], steps=4)
    one, other = (replay_for(source, Window(0.9, 2), rows=100, prioritized=True, place=place) for _ in range(2))
    fill(one, source, rollouts)
    one.set_priorities(torch.tensor([0]), torch.tensor([9.0]))
    torch.save(one.state_dict(), "replay.pt")
    state = torch.load("replay.pt", weights_only=True)
    assert state["rows"]["observation",].untyped_storage().nbytes() == 12 * (22 if rollouts == 2 else 200)
    other.load_state_dict(state)
    assert (one.sample(50, RNG(0)) == other.sample(50, RNG(0))).all()


def test_images_stay_bytes_and_a_frame_is_stored_once():
    model = lrl.DQN(replay_size=100)
    batch = first_batch(model, Lamp, frame_stack=4)
    assert (batch["observation", "image"].dtype, batch["observation", "image"].shape[1:]) == (torch.uint8, (4, 8, 8, 3))
    images = [rows for rows in model.experience.replay.storage.values(True, True) if rows.ndim > 2]
    assert [(rows.dtype, rows.shape) for rows in images] == [(torch.uint8, (100, 8, 8, 3))]


@pytest.mark.parametrize(
    ("size", "message"), [(1e12, r"needs 2\d+\.\d GB for 1,000,000,000,000 steps.*memmap"), (5, "at least")]
)
def test_a_replay_that_cannot_work_is_refused_at_the_start(size, message):
    model = lrl.DQN(replay_size=size)
    with pytest.raises(lrl.UsageError, match=message):
        trainer().fit(model, lrl.RolloutDataModule(Lamp, total_frames=100))
    assert model.frames == 0
