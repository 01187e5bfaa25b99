"""The words of a command line: flags as pairs, and a place for those that hold secrets. It loads nothing heavy."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_rl.errors import UsageError

# The only argument of a command whose real ones are in the environment variable of this name.
HIDDEN_ARGUMENTS = "LIGHTNING_RL_ARGUMENTS"


def split_flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Turn `--a.b 1 --c=2` into pairs of key and text."""
    pairs = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        key, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            raise UsageError(f"Unexpected {word!r}. Settings are written --key value, and a file follows --config.")
        if not equals and (not rest or rest[0].startswith("--")):
            raise UsageError(f"{word} needs a value.")
        pairs.append((key, value if equals else rest.pop(0)))
    return pairs


@contextmanager
def hidden_arguments(words: Sequence[str]) -> Iterator[None]:
    """Move the command's arguments from `sys.argv` to the environment, where the ranks that it starts find them."""
    shown = sys.argv
    os.environ[HIDDEN_ARGUMENTS] = json.dumps(words)
    sys.argv = [shown[0], HIDDEN_ARGUMENTS]
    try:
        yield
    finally:
        sys.argv = shown
        os.environ.pop(HIDDEN_ARGUMENTS, None)


def real_arguments(words: list[str]) -> list[str]:
    """Return a command's arguments, from the environment if they were hidden there."""
    if words == [HIDDEN_ARGUMENTS]:
        return json.loads(os.environ.get(HIDDEN_ARGUMENTS, "[]"))
    return words
