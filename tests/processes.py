"""Processes for tests, forked from one server that has paid for the imports."""

import logging
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["lightning_rl.settings.lightning_cli", "lightning_rl.data.rollout_module", "torch._dynamo", "pettingzoo", "pytest"]
)
# Only a hang takes this long, and it must fail its test rather than the whole suite.
PATIENCE = 900


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def forking():
    """Start TorchRL's processes without importing everything again."""
    before, others = multiprocessing.get_start_method(), set(multiprocessing.active_children())
    multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert set(multiprocessing.active_children()) <= others


def _child(function, arguments, variables, result):
    os.setpgid(0, 0)  # A test may signal its whole job.
    os.environ.update(variables)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    result.write_bytes(pickle.dumps(function(*arguments)))


def _run(function, arguments, variables):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(variables))]
        children = [
            CONTEXT.Process(target=_child, args=(function, arguments, *own))
            for own in zip(variables, files, strict=True)
        ]
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(PATIENCE)
            statuses = [child.exitcode for child in children]
        finally:
            for child in children:
                if child.is_alive():
                    child.kill()
        return statuses, [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def in_child(function, *arguments):
    """Call a module-level function in a new process, and return its exit status and its result."""
    (status,), (result,) = _run(function, arguments, [{}])
    return status, result


def _outcome(function, *arguments):
    try:
        return function(*arguments), None
    except BaseException:
        return None, traceback.format_exc(-12)


def result_in_child(function, *arguments):
    """Return what a module-level function gives in a new process, or fail with its traceback."""
    status, outcome = in_child(_outcome, function, *arguments)
    assert status == 0
    result, failure = outcome
    assert failure is None, failure
    return result


def on_ranks(function, *arguments, ranks=2):
    """Call a module-level function on each rank, as a launcher would. Return the exit statuses and the results."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return _run(function, arguments, [shared | {"LOCAL_RANK": str(rank)} for rank in range(ranks)])
