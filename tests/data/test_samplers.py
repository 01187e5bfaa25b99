"""A log and a mixture give the batches that a replay would."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import lightning_rl as lrl
from lightning_rl.datasets import read_trajectories
from lightning_rl.replay.buffer import Replay, Window
from lightning_rl.replay.log import LogSampler
from lightning_rl.replay.sampler import Mixture, as_batch, draws_in_blocks
from lightning_rl.replay.storage import allocate, replay_layout
from lightning_rl.spaces import Space, Spaces

SPACES = Spaces.single(Space.box((1,)), Space.box((1,), 0, 1000))


def episode(first, length, terminated=False, final=True):
    """Observations count up from `first`. The action is the observation, and the reward one more."""
    seen = first + np.arange(length + 1.0)[:, None]
    last = np.arange(length) == length - 1
    flags = {"terminated": last & terminated, "truncated": last & (not terminated)}
    return {"observations": seen[: length + final], "actions": seen[:-1], "rewards": seen[1:, 0], **flags}


def log_of(episodes, window, spaces=SPACES, chosen=None, **arguments):
    data = read_trajectories(episodes)
    return LogSampler(spaces, data, np.arange(data.episodes) if chosen is None else chosen, window, **arguments)


def replay_of(episodes, window, spaces=SPACES, memories=None, prioritized=False):
    storage = allocate(replay_layout(spaces, memories or {}), 200, "memory", torch.device("cpu"))
    replay, stack = Replay(spaces, storage, 1, window, prioritized), spaces.groups[0].frame_stack
    for own in episodes:
        seen, time = torch.tensor(own["observations"]).float(), torch.arange(len(own["actions"]))
        seen = seen[:, None] if stack > 1 else seen
        outcome = {"observation": seen[1:], "reward": torch.tensor(own["rewards"]).float()[:, None]}
        outcome |= {"terminated": torch.tensor(own["terminated"])[:, None], "done": (time == time[-1])[:, None]}
        action = torch.tensor(spaces.groups[0].action.from_env(own["actions"]))
        steps = {"observation": seen[:-1], "action": action, "is_init": (time == 0)[:, None], "next": outcome}
        steps |= {key[0]: torch.zeros(len(time), *shape) for key, shape in (memories or {}).items()}
        replay.extend(TensorDict(steps, [len(time)])[None])
    return replay


def by_start(sampler):
    """Return each sample by its first observation, without the entries that a mask says are meaningless."""
    batch = sampler.draw(600, np.random.default_rng(0))
    if ("next", "acted") in batch:
        batch["next", "action"] = batch["next", "action"] * batch["next", "acted"]
    if ("window", "is_init") in batch:
        batch["window", "previous_action"] = batch["window", "previous_action"] * ~batch["window", "is_init"]
    starts = {seen.flatten(1)[0, -1].item() if seen.ndim > 2 else seen.max().item(): row
              for row, seen in enumerate(batch["observation",])}  # fmt: skip
    return {start: {key: (x.dtype, x[row].tolist()) for key, x in batch.items()} for start, row in starts.items()}


@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4),
    st.builds(Window, st.just(0.5), st.integers(1, 3), st.integers(0, 3), st.integers(0, 2), st.booleans()),
    st.integers(1, 3),
)
def test_a_log_gives_what_a_replay_of_the_same_episodes_does(shapes, window, stack):
    episodes = [episode(100 * number, *shape) for number, shape in enumerate(shapes)]
    spaces = replace(SPACES, groups=(replace(SPACES.groups[0], frame_stack=stack),))
    memories = {("actor_state",): (2,)} if window.length else {}
    expected = by_start(replay_of(episodes, window, spaces, memories))
    assert by_start(log_of(episodes, window, spaces, memories=memories)) == expected


def outcomes(sampler):
    batch = sampler.sample(300, np.random.default_rng(0))
    columns = [batch[key] for key in ("observation", *(("next", x) for x in ("observation", "reward", "discount")))]
    return {seen: tuple(rest) for seen, *rest in torch.cat(columns, 1).tolist()}


def test_a_time_limit_bootstraps_an_ending_does_not_and_a_step_with_no_outcome_is_left_out():
    episodes = [episode(0, 2), episode(10, 2, True, final=False), episode(20, 2, final=False)]
    episodes += [episode(30, 1, final=False), episode(40, 1)]
    assert outcomes(log_of(episodes, Window(0.5), chosen=np.arange(4))) == {
        0: (1, 1, 0.5),
        1: (2, 2, 0.5),
        10: (11, 11, 0.5),
        11: (11, 12, 0),
        20: (21, 21, 0.5),
    }


def test_a_logged_next_observation_wins_over_the_row_below():
    own = episode(0, 3, final=False) | {"next_observations": np.array([[1.0], [7.0], [3.0]])}
    assert {seen: after[0] for seen, after in outcomes(log_of([own], Window(0.5))).items()} == {0: 1, 1: 7, 2: 3}


def test_a_log_of_whole_frame_stacks_is_not_stacked_again():
    spaces = replace(SPACES, groups=(replace(SPACES.groups[0], frame_stack=2),))
    own = episode(0, 1) | {"observations": np.array([[[5.0], [6.0]], [[7.0], [8.0]]])}
    batch = log_of([own], Window(0.5), spaces).sample(1, np.random.default_rng(0))
    assert batch["observation"].tolist() == [[[5], [6]]] and batch["next", "observation"].tolist() == [[[7], [8]]]


def test_logged_action_masks_reach_the_batch():
    masks = np.array([[1, 0], [0, 1]], bool)
    own = episode(0, 1) | {"observations": {"x": np.zeros((2, 1)), "action_mask": masks}, "actions": np.array([0])}
    spaces = Spaces.single(replace(Space.box((1,)), path=("x",)), Space.discrete(2))
    spaces = replace(spaces, groups=(replace(spaces.groups[0], masked=True),))
    batch = log_of([own], Window(0.5), spaces).sample(1, np.random.default_rng(0))
    assert [batch["action_mask"][0].tolist(), batch["next", "action_mask"][0].tolist()] == masks.tolist()


def test_a_log_with_nothing_to_learn_from_is_refused():
    with pytest.raises(lrl.UsageError, match="one step each"):
        log_of([episode(0, 1, final=False)], Window(0.5))
    with pytest.raises(lrl.UsageError, match="no rewards"):
        LogSampler(SPACES, replace(read_trajectories([episode(0, 3)]), rewards=None), np.arange(1), Window(0.5))


@pytest.mark.parametrize(("share", "logged"), [(0.5, 4), (0.25, 2), (0.001, 1), (0.999, 7)])
def test_a_mixture_takes_its_share_of_every_batch(share, logged):
    mixture = Mixture(replay_of([episode(0, 3)], Window(0.5)), log_of([episode(100, 50)], Window(0.5)), share)
    assert (mixture.sample(8, np.random.default_rng(0))["observation"] >= 100).sum() == logged


def test_each_part_of_a_mixture_gets_its_own_priorities():
    replay = replay_of([episode(0, 2)], Window(0.5), prioritized=True)
    mixture = Mixture(replay, log_of([episode(100, 2)], Window(0.5), prioritized=True), 0.5)
    rng, wanted = np.random.default_rng(0), {0: 1.0, 1: 3.0, 100: 9.0, 101: 1.0}
    batch = mixture.sample(40, rng)
    mixture.set_priorities(batch["index"], torch.tensor([wanted[x] for x in batch["observation"].flatten().tolist()]))
    counts = Counter(mixture.sample(8000, rng)["observation"].flatten().tolist())
    assert [counts[seen] / 4000 for seen in wanted] == pytest.approx([0.25, 0.75, 0.9, 0.1], abs=0.03)


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_log_draws_each_start_equally_often(length):
    log = LogSampler(
        SPACES,
        read_trajectories([episode(0, 4), episode(1, 1), episode(2, 7)]),
        np.array([2, 0, 1]),
        Window(0.5, length=length),
    )
    starts = np.flatnonzero(log._starts)
    assert log.starts_at((np.arange(len(starts)) + 0.5) / len(starts)).tolist() == starts.tolist()


@pytest.mark.parametrize("block_bytes", [1, 1000, 10**6])
def test_batches_that_are_drawn_in_blocks_are_those_drawn_one_by_one(block_bytes, monkeypatch):
    monkeypatch.setattr("lightning_rl.replay.sampler.BLOCK_BYTES", block_bytes)
    log = LogSampler(SPACES, read_trajectories([episode(0, 4), episode(1, 9)]), np.arange(2), Window(0.5, n_steps=2))
    rng = np.random.default_rng(0)
    expected = [log.sample(8, rng) for _ in range(11)]
    found = map(as_batch, draws_in_blocks(log, (8,), 11, np.random.default_rng(0)))
    assert all((one == other).all() for one, other in zip(found, expected, strict=True))
