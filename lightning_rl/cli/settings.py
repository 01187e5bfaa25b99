from lightning_rl.settings.classes import build_value  # noqa: F401
