"""What the process that a sweep's runs are forked from imports, so that none of them has to."""

from lightning_rl.importing import importing

with importing():
    import torch._dynamo  # noqa: F401

    import lightning_rl.sweeps.training  # noqa: F401
