"""Telling the library's definitions from a user's."""


def is_ours(definition: object) -> bool:
    """Whether a class or a function is the library's, and not a user's."""
    return getattr(definition, "__module__", "").startswith("lightning_rl.")
