from multiprocessing import forkserver

import pytest

from tests import processes
from tests.cli.conftest import command  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def _one_server():
    """Sweeps use the fork server that the other tests do."""
    assert processes.CONTEXT.get_start_method() == "forkserver"
    forkserver.ensure_running()
