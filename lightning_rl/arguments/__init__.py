"""Constructor arguments as plain data: how algorithms, networks and DataModules are written to a checkpoint."""

from lightning_rl.arguments.configurable import (
    DEFAULTS,
    Configurable,
    argument_defaults,
    as_config,
    class_path,
    declared_arguments,
    find_class,
    from_plain,
    is_ours,
    map_dicts,
    rebuild,
    to_plain,
    to_plain_with_secrets,
    to_yaml,
)
from lightning_rl.arguments.env_values import is_for_env, map_env_values, untag
from lightning_rl.arguments.markers import NOT_SAVED, SECRET, unsaved
from lightning_rl.arguments.restorable import FOR_NONE, Restorable
from lightning_rl.arguments.secrets import hide_secrets, map_secrets, names_a_secret, secrets_in

__all__ = [
    "DEFAULTS",
    "FOR_NONE",
    "NOT_SAVED",
    "SECRET",
    "Configurable",
    "Restorable",
    "argument_defaults",
    "as_config",
    "class_path",
    "declared_arguments",
    "find_class",
    "from_plain",
    "hide_secrets",
    "is_for_env",
    "is_ours",
    "map_dicts",
    "map_env_values",
    "map_secrets",
    "names_a_secret",
    "rebuild",
    "secrets_in",
    "to_plain",
    "to_plain_with_secrets",
    "to_yaml",
    "unsaved",
    "untag",
]
