"""Values that are handed on to an env, and so must come back from a checkpoint or a config with their types."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.arguments.markers import not_saved
from lightning_rl.errors import UsageError

_LARGEST_SAVED_ARRAY = 10_000
_NUMPY_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIqQlLefd"}
# Types that a checkpoint or YAML would lose. Each has its name in a description, and the ways to plain data and back.
_TAGGED_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, lambda items: sorted(items, key=repr), set),
    "frozenset": (frozenset, lambda items: sorted(items, key=repr), frozenset),
    "range": (range, lambda steps: [steps.start, steps.stop, steps.step], lambda bounds: range(*bounds)),
    "dict": (dict, lambda mapping: list(map(list, mapping.items())), dict),
    "OrderedDict": (OrderedDict, lambda mapping: list(map(list, mapping.items())), OrderedDict),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "Path": (type(Path()), str, Path),
    **{cls.__name__: (cls, cls.isoformat, cls.fromisoformat) for cls in (date, datetime, time)},
    **{name: (cls, cls.item, cls) for name, cls in _NUMPY_TYPES.items()},
    "ndarray": (np.ndarray, lambda x: [x.dtype.name, x.tolist()], lambda x: np.array(x[1], _NUMPY_TYPES[x[0]])),
}


def is_for_env(argument: object) -> bool:
    """Whether an argument holds values that are handed on to an env or its wrappers, and so must keep their types."""
    return str(argument).endswith(("env_kwargs", "wrappers"))


def map_env_values(convert: Callable[[Any], object], argument: object) -> Any:
    """Convert each value in keyword arguments, in a list of them, or in a list of wrappers."""
    if isinstance(argument, Mapping) and all(type(key) is str for key in argument):
        return {key: convert(value) for key, value in argument.items()}
    if isinstance(argument, Sequence) and not isinstance(argument, str):
        return [map_env_values(convert, item) for item in argument]
    return convert(argument)


def tag(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """Write what would change its type as `{"python_type": name, "value": plain}`, and the rest by `otherwise`."""
    if type(value) is list:
        return [tag(item, otherwise) for item in value]
    keys_are_plain = isinstance(value, Mapping) and all(type(key) in (str, int) for key in value)
    if keys_are_plain and type(value) is not OrderedDict:
        return {key: tag(item, otherwise) for key, item in value.items()}
    if isinstance(value, np.ndarray) and not (
        value.dtype.name in _NUMPY_TYPES and 0 < value.size <= _LARGEST_SAVED_ARRAY
    ):
        return not_saved(value)
    for name, (cls, simplify, _) in _TAGGED_TYPES.items():
        if type(value) is cls:
            return {"python_type": name, "value": tag(simplify(value), otherwise)}
    return not_saved(value) if isinstance(value, list | tuple) else otherwise(value)


def untag(mapping: dict[Any, Any]) -> Any:
    """Return the value that `tag` wrote as `{"python_type", "value"}`. Any other mapping is returned as it is."""
    if mapping.keys() != {"python_type", "value"}:
        return mapping
    try:
        return _TAGGED_TYPES[mapping["python_type"]][2](mapping["value"])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UsageError(f"The settings hold {str(mapping)[:100]}, which is no value of that type.") from None
