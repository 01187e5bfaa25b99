from lightning_rl.settings.config_files import parse_names, parse_value, read_config  # noqa: F401
