"""`stepping="cores"`: five envs on three cores, as two workers with two each and one env in this process."""

import multiprocessing
import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import lightning_rl as lrl
from lightning_rl.envs import making
from lightning_rl.envs.history import History
from lightning_rl.errors import ActorDiedError
from tests.envs.helpers import opened, play, same, stored
from tests.toys import Counting

TESTS = os.getpid()


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(making, "usable_cores", partial(min, 3))
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


class Rich(gym.Env):
    """Has parts of each type, a mask, a Dict action, episodes of any length, and an `info` that cannot be pickled."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4), np.uint8), place=spaces.Box(-9, 9, (2,), np.float64), room=spaces.Discrete(5)
    )
    action_space = spaces.Dict(gear=spaces.Discrete(3), push=spaces.Box(0, 2, (2,)))

    def __init__(self):
        self.pid = os.getpid()

    def _show(self, place):
        draw = self.np_random.integers
        seen = {"image": draw(256, size=(4, 4), dtype=np.uint8), "place": place, "room": draw(5)}
        return seen, {"action_mask": draw(2, size=3), "cost": float(place[0]), "hook": lambda: None}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(np.zeros(2))

    def step(self, action):
        seen, info = self._show(action["push"] + self.np_random.random(2))
        ending = self.np_random.random()
        return seen, action["gear"] + ending, ending < 0.2, ending > 0.9, info | {"is_success": ending < 0.1}

    def close(self):
        Path(f"{os.getpid()}.{id(self)}.closed").touch()


RECIPE = {"wrappers": ["NormalizeReward"], "frame_stack": 2, "info_keys": ["cost", "cost:sum"]}


def results(envs):
    return [(x.env, x.returns.item(), x.length, x.info) for x in envs.statistics.finished]


@pytest.mark.parametrize("stepping", ["cores", "subprocess"])
def test_steps_and_episodes_are_those_of_one_process(stepping):
    with opened(Rich, 5, **RECIPE) as alone, opened(Rich, 5, stepping=stepping, **RECIPE) as shared:
        assert same(play(alone, 30), play(shared, 30)) and same(alone.seen, shared.seen)
        for envs in (alone, shared):
            envs.reset(np.array([4, 0, 3]))
            for _ in range(10):
                envs.step({("action",): np.ones((5, 3), np.float32)}, np.array([1, 4]))
        assert same(alone.seen, shared.seen) and results(alone) == results(shared) and len(results(alone)) > 30
        assert alone.backend.reward_statistics() == shared.backend.reward_statistics()


@pytest.mark.parametrize(("saving", "resuming"), [("sync", "cores"), ("cores", "sync"), ("cores", "subprocess")])
def test_episodes_resume_exactly_under_any_stepping(saving, resuming):
    with opened(Rich, 5, stepping=saving, **RECIPE) as whole, opened(Rich, 5, stepping=resuming, **RECIPE) as resumed:
        play(whole, 9, history := History(whole))
        assert History(resumed).restore(stored(history))
        assert same(play(whole, 9, seed=1), play(resumed, 9, seed=1))


def test_reward_statistics_of_an_earlier_release_reach_their_own_envs():
    each = [[[0.0, 1.0, float(count), 0.0]] for count in (3, 7)]
    with opened(Counting, stepping="subprocess", wrappers=["NormalizeReward"]) as envs:
        envs.backend.load_reward_statistics([[], *each])
        assert [moments.count for moments in envs.attributes.get_attr("return_rms")] == [3, 7]


def test_this_process_steps_the_last_share_and_all_envs_are_closed():
    with opened(Rich, 5, stepping="cores") as envs:
        first, same_first, second, same_second, own = envs.attributes.get_attr("pid")
        assert (same_first, same_second, own) == (first, second, TESTS) and len({first, second, own}) == 3
        envs.attributes.set_attr("pid", [0, 1, 2, 3, 4])
        assert envs.attributes.get_attr("pid") == (0, 1, 2, 3, 4)
    assert len(list(Path().glob("*.closed"))) == 5


def test_one_env_needs_no_worker():
    with opened(Rich, 1, stepping="cores") as envs:
        assert envs.attributes.get_attr("pid") == (TESTS,) and not multiprocessing.active_children()


class Breaks(Counting):
    broken = False

    def step(self, action):
        if self.broken:
            raise KeyError("sensor")
        return super().step(action)


def test_a_workers_failure_names_its_envs():
    with opened(Breaks, 5, stepping="cores") as envs:
        envs.attributes.set_attr("broken", [False, False, False, True, False])
        with pytest.raises(ActorDiedError, match=r"The process of Breaks \(envs 2 to 3\) died: KeyError: 'sensor'"):
            play(envs, 1)
        assert not multiprocessing.active_children()


def test_a_failure_in_this_process_leaves_no_answer_of_a_worker_unread():
    with opened(Breaks, 5, stepping="cores") as envs:
        envs.attributes.set_attr("broken", [False, False, False, False, True])
        with pytest.raises(KeyError, match="sensor"):
            play(envs, 1)
        assert [count.item() for count in envs.attributes.get_attr("count")] == [1, 1, 1, 1, 0]


def test_after_an_interrupted_wait_no_old_answer_is_taken_for_a_new_one(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with opened(Counting, 5, stepping="cores") as envs:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("lightning_rl.envs.processes._next_message", interrupt)
            play(envs, 1)
        with pytest.raises(ActorDiedError, match="interrupted"):
            play(envs, 1)


def test_copies_with_other_spaces_are_refused():
    def make():
        env = Counting()
        env.action_space = spaces.Discrete(2 if os.getpid() == TESTS else 3)
        return env

    with pytest.raises(lrl.UsageError, match="differ in their spaces"):
        opened(make, 5, stepping="cores")
