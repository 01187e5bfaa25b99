import logging
import os

# Before torch is imported, here and in every process that a test starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clean_slate(tmp_path, monkeypatch):
    """Each test runs in its own folder, with no saved graphs, from the same random state."""
    import torch

    from lightning_rl.compile import cache

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "folder", lambda: tmp_path.with_name(f"{tmp_path.name}-graphs"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture
def traced_only(monkeypatch):
    """Run a recorded graph as it is. Building each one with the C++ compiler takes half a minute."""
    from lightning_rl.compile import inductor
    from tests.compiling import as_traced

    monkeypatch.setattr(inductor, "for_cpu", as_traced)
