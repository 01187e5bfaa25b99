"""Importing torch and Lightning without paying for the garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(own_process: bool = True) -> Iterator[None]:
    """Run a block of imports. They make a million lasting objects, which the collector would search again and again.

    Args:
        own_process: Whether no code of the user's has run yet. All that exists is then left out of later searches too,
            such as those at exit, which take a second.
    """
    modules = len(sys.modules)
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if own_process and len(sys.modules) > modules:
            gc.freeze()
        if enabled:
            gc.enable()
