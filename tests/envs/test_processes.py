"""Env processes: their deaths, the job's signals, and the death of their parent."""

import ctypes
import gc
import multiprocessing
import os
import signal
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, VectorWrapper
from torchrl.envs import GymWrapper, ParallelEnv

import lightning_rl as lrl
from lightning_rl.envs.history import History
from lightning_rl.errors import ActorDiedError
from tests.envs.helpers import opened, play, stored
from tests.runs import LAST, fit, ppo
from tests.toys import Counting, OneLegal

WAYS = {
    "subprocess": lambda env: {"env": env, "stepping": "subprocess"},
    "async vector": lambda env: {"env": lambda: AsyncVectorEnv([env, env], context="fork")},
    "wrapped": lambda env: {"env": lambda: VectorWrapper(AsyncVectorEnv([env, env], context="fork"))},
}
ALL_WAYS = WAYS | {
    "torchrl": lambda env: {"env": lambda: ParallelEnv(2, lambda: GymWrapper(env()), mp_start_method="fork")}
}
TESTS = os.getpid()


class Fails(Counting):
    def __init__(self, how, at=2):
        super().__init__()
        self.how, self.left = how, at

    def step(self, action):
        self.left -= 1
        if not self.left:
            self.how()
        return super().step(action)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def break_down():
    raise OSError("no\nsensor")


@pytest.fixture
def workers():
    """Returns the processes that the test has started and that still run. None may be left at its end."""
    before = set(multiprocessing.active_children())
    yield lambda: set(multiprocessing.active_children()) - before
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (kill, "it was killed by SIGKILL"),
        (partial(os._exit, 3), "it exited with status 3"),
        (break_down, r"OSError: no sensor \(.*test_processes.py, line \d+\)"),
    ],
)
def test_a_workers_death_is_told_in_one_line_and_ends_the_others(way, how, cause, workers, capfd):
    with opened(**WAYS[way](partial(Fails, how))) as envs, warnings.catch_warnings(action="error"):
        with pytest.raises(ActorDiedError, match=rf"^The process of \w+ \(env \d\) died: {cause}[^\n]*$"):
            play(envs, 2)
        assert not workers()
    assert not capfd.readouterr().err


@pytest.mark.parametrize("way", ALL_WAYS)
def test_a_worker_that_is_killed_between_steps_is_noticed(way, workers):
    with opened(**ALL_WAYS[way](Counting)) as envs:
        victim = workers().pop()
        victim.kill()
        victim.join()
        with pytest.raises(ActorDiedError, match="died"):
            play(envs, 1)


def test_a_torchrl_worker_that_ignores_sigterm_is_ended_after_anothers_death(workers):
    def stubborn():
        if os.getpid() != TESTS:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return Counting()

    with opened(**ALL_WAYS["torchrl"](stubborn)) as envs:
        victim = workers().pop()
        victim.kill()
        victim.join()
        with pytest.raises(ActorDiedError, match="died"):
            play(envs, 1)
        assert not workers()


@pytest.mark.parametrize(("how", "cause"), [(kill, "SIGKILL"), (break_down, "OSError: no sensor")])
def test_a_worker_that_cannot_make_its_env_says_why(how, cause, workers, capfd):
    with pytest.raises(ActorDiedError, match=cause):
        opened(lambda: Counting() if os.getpid() == TESTS else how(), stepping="subprocess")
    assert not capfd.readouterr().err


def test_a_worker_does_not_finalise_its_parents_garbage(workers):
    class Fragile:
        def __del__(self):
            if os.getpid() != TESTS:
                kill()

    def make():
        if os.getpid() != TESTS:
            gc.collect()
        return Counting()

    garbage = Fragile()
    garbage.cycle = garbage
    gc.collect(1)  # It is then too old for any but a full collection.
    del garbage
    with opened(make, stepping="subprocess") as envs:
        play(envs, 1)


def test_the_run_is_saved_when_a_worker_dies_and_resumes(workers):
    def data(at):
        options = {"stepping": "subprocess", "wrappers": ["NormalizeReward"], "eval_episodes": 1, "seed": 0}
        return lrl.RolloutDataModule(partial(Fails, kill, at), 2, 32, frames_per_epoch=32, **options)

    with pytest.raises(ActorDiedError):
        fit(ppo(), data(10), root="run")
    assert lrl.load_model(LAST).frames == 16
    fit(model := ppo(), data(99), LAST)
    assert model.frames == 32


@pytest.mark.parametrize("way", ALL_WAYS)
def test_workers_outlast_requeue_signals(way, workers):
    with opened(**ALL_WAYS[way](Counting)) as envs:
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
            for worker in workers():
                os.kill(worker.pid, number)
        play(envs, 3)
        assert len(workers()) == 2


def test_resuming_gives_no_worker_an_illegal_action(workers):
    with opened(OneLegal, stepping="subprocess") as envs, opened(OneLegal, stepping="subprocess") as resumed:
        history = History(envs)
        envs.reset(np.array([1]))
        for _ in range(2):
            envs.step(actions := {("action",): envs.seen["action_mask",].argmax(-1, keepdims=True)})
            history.add(actions)
            envs.reset(np.array([1]))
        assert History(resumed).restore(stored(history))


def hang(holding_the_gil):
    Path(f"{os.getpid()}.pid").touch()
    (ctypes.PyDLL(None) if holding_the_gil else time).sleep(600)


def step_for_ever(recipe):
    with opened(**recipe) as envs:
        play(envs, 2)


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("way", ["subprocess", "async vector"])
def test_a_hanging_worker_does_not_outlive_a_killed_parent(way):
    recipe = WAYS[way](partial(Fails, partial(hang, way == "subprocess" and psutil.LINUX)))
    parent = multiprocessing.get_context("fork").Process(target=step_for_ever, args=(recipe,))
    parent.start()
    try:
        assert eventually(lambda: len(list(Path().glob("*.pid"))) == 2)
        hanging = [psutil.Process(int(file.stem)) for file in Path().glob("*.pid")]
    finally:
        parent.kill()
    try:
        assert eventually(lambda: all(map(has_ended, hanging)))
    finally:
        for process in hanging:
            if not has_ended(process):
                process.kill()
        parent.join()
