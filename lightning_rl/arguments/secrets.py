"""Finding tokens and passwords among arguments, so that no file holds them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from lightning_rl.arguments.markers import NOT_SAVED, SECRET

_SECRET_WORDS = re.compile(
    r"\b(token|secrets?|passwords?|passwd|pwd|passphrase|credentials?|authorization|bearer|auth$"
    r"|(api|access|auth) ?(key|token)s?|(private|license|licence|ssh|signing|encryption|account) ?keys?)\b"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/\s]+@")
# A name that is given a value within a text, as in a URL's query or in "host=db password=x".
_NAME_IN_TEXT = re.compile(r"(?<![\w./\\-])([A-Za-z_][\w.-]*)=[^\s&;=]")
# The arguments whose keys name columns, agents, teams or classes, and so say nothing of their values.
_KEYED_BY_NAMES = ("categories", "teams", "fixed_agents", "eval_fixed_agents", "initial_weights", "wrappers")


def names_a_secret(name: object) -> bool:
    """Whether a whole word marks a name as a secret's, as in `api_token`, `dbPassword` or `X-API-Key`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name).rpartition(".")[2])
    return bool(_SECRET_WORDS.search(" ".join(words).lower()))


def map_secrets(convert: Callable[[Any], object], value: Any, name: str = "", secret: bool = False) -> Any:
    """Convert each secret within `value`: text at or beneath a secret's name, and text that has one written into it.

    Args:
        name: The key that `value` stands under.
        secret: Whether a name above `value` is a secret's.
    """
    if isinstance(value, str | bytes):
        hidden = secret or _holds_a_secret(str(value))
        return convert(value) if value and hidden else value
    if type(value) in (list, tuple):
        return type(value)(_map_item(convert, item, name, secret) for item in value)
    if not isinstance(value, Mapping) or NOT_SAVED in value or value.get("python_type") == "ndarray":
        return value
    if value.get("python_type") in ("dict", "OrderedDict") and _are_pairs(value.get("value")):
        pairs = [[key, _map_entry(convert, key, item, name, secret)] for key, item in value["value"]]
        return {**value, "value": pairs}
    return {key: _map_entry(convert, key, item, name, secret) for key, item in value.items()}


def _holds_a_secret(text: str) -> bool:
    """A file's path may have folders such as "token=BTC", and is no secret."""
    if _URL_WITH_PASSWORD.search(text):
        return True
    return any(map(names_a_secret, _NAME_IN_TEXT.findall(text)))


def _map_item(convert: Callable[[Any], object], item: Any, owner: str, secret: bool) -> object:
    """Map one item of a list. It may be a name with its value, as a header is."""
    is_tagged = isinstance(item, Mapping) and item.get("python_type") == "tuple"
    pair = item.get("value") if is_tagged else item
    is_pair = type(pair) in (list, tuple) and len(pair) == 2 and isinstance(pair[0], str)
    if secret or not (is_pair and names_a_secret(pair[0])):
        return map_secrets(convert, item, owner, secret)
    mapped = type(pair)([map_secrets(convert, pair[0]), map_secrets(convert, pair[1], secret=True)])
    return {**item, "value": mapped} if is_tagged else mapped


def _are_pairs(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items)


def _map_entry(convert: Callable[[Any], object], key: object, item: object, owner: str, secret: bool) -> object:
    if key in ("class_path", "python_type"):
        return item
    if owner.rpartition(".")[2] in _KEYED_BY_NAMES:
        return map_secrets(convert, item, "", secret)
    return map_secrets(convert, item, str(key), secret or names_a_secret(key))


def hide_secrets(value: object) -> Any:
    """Return `value` with a `NOT_SAVED` marker in place of each secret."""
    return map_secrets(lambda _: {NOT_SAVED: SECRET}, value)


def secrets_in(value: object) -> list[str]:
    """Return the texts that `hide_secrets` would remove."""
    found: list[str] = []
    map_secrets(found.append, value)
    return found
