"""The supervision that env processes, actor processes and a sweep's runs share."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from lightning_rl.processes import end_all, end_with_parent, fatal_signal, first_to_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They fork.")


def started(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def keep_a_simulator(pipe, parent=None):
    if parent is not None:
        end_with_parent(parent)
    simulator = subprocess.Popen(["sleep", "60"])
    pipe.send([os.getpid(), simulator.pid])
    time.sleep(60)


def keep_a_worker(pipe):
    started(keep_a_simulator, pipe, os.getpid())
    time.sleep(60)


def all_end(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, processes))


def test_ending_a_child_ends_what_it_started():
    ours, theirs = multiprocessing.Pipe()
    child = started(keep_a_simulator, theirs)
    family = list(map(psutil.Process, ours.recv()))
    end_all([child])
    assert fatal_signal(child.exitcode) == "SIGKILL"
    assert all_end(family)


def test_a_child_and_what_it_started_end_when_the_parent_is_killed():
    ours, theirs = multiprocessing.Pipe()
    parent = started(keep_a_worker, theirs)
    family = list(map(psutil.Process, ours.recv()))
    parent.kill()
    assert all_end(family)
    parent.join()


def test_the_child_that_died_is_found():
    children = [started(time.sleep, 60), started(os._exit, 3)]
    assert first_to_end(children, 10) is children[1]
    assert first_to_end(children[:1], 0) is None
    end_all(children)


def test_a_signal_with_no_name_is_told_by_its_number():
    assert fatal_signal(-signal.SIGRTMIN - 1) == f"signal {signal.SIGRTMIN + 1}"
