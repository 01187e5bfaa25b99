"""The marker that stands in a description for what must not, or cannot, be saved."""

from typing import Any

# Stands in a description for a function, class or object that plain data cannot hold.
NOT_SAVED = "not_saved"
# What that marker names in place of a token or a password.
SECRET = "a secret"


def not_saved(value: object) -> dict[str, str]:
    """Return the marker for a function, a class or an object."""
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return {NOT_SAVED: f"{named.__module__}.{named.__qualname__}"}


def unsaved(plain: object) -> list[str]:
    """Return the names in the `NOT_SAVED` markers within a description."""
    if isinstance(plain, dict):
        return [plain[NOT_SAVED]] if NOT_SAVED in plain else unsaved(list(plain.values()))
    return [name for item in plain for name in unsaved(item)] if isinstance(plain, list) else []
