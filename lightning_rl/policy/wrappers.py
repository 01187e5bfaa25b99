"""The wrappers that a policy was trained under, as plain data.

Each is the name of one of Gymnasium's, `{name: arguments}` for one of those, or a mere record of the user's own code.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_rl.arguments import NOT_SAVED, from_plain, to_plain, unsaved
from lightning_rl.errors import UsageError


def describe_wrappers(wrappers: Sequence[object]) -> tuple[Any, ...]:
    """Return a DataModule's `wrappers` in the form that `Spaces` holds."""
    return tuple(to_plain({"wrappers": [_by_name(wrapper) for wrapper in wrappers]})["wrappers"])


def _by_name(wrapper: Any) -> object:
    if isinstance(wrapper, str | Mapping):
        return wrapper
    if isinstance(wrapper, partial):
        name = _by_name(wrapper.func)
        if wrapper.args:
            return {NOT_SAVED: _name(name)}
        return {name: wrapper.keywords} if isinstance(name, str) else name
    named = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    if named.__module__.startswith("gymnasium.wrappers."):
        return named.__name__
    # A lambda's name says nothing, so the classes that it mentions go with it.
    mentioned = [name for name in named.__code__.co_names if name[0].isupper()] if hasattr(named, "__code__") else []
    hint = f" ({', '.join(mentioned)})" if mentioned else ""
    return {NOT_SAVED: f"{named.__module__}.{named.__qualname__}{hint}"}


def _name(wrapper: Any) -> str:
    if isinstance(wrapper, Mapping):
        return str(wrapper.get(NOT_SAVED, next(iter(wrapper), "")))
    return str(wrapper)


def _arguments(wrapper: Any) -> dict[str, Any]:
    arguments = wrapper.get(_name(wrapper)) if isinstance(wrapper, Mapping) else None
    return arguments if isinstance(arguments, dict) else {}


def name_wrapper(wrapper: object) -> str:
    """Write a wrapper as a call, such as "RescaleAction(min_action=0, max_action=100)"."""
    arguments = [f"{key}={_show(value)}" for key, value in _arguments(wrapper).items()]
    return f"{_name(wrapper)}({', '.join(arguments)})" if arguments else _name(wrapper)


def _show(value: Any) -> str:
    return repr(from_plain(value, "wrappers")) if _is_data(value) else "..."


def _is_data(value: object) -> bool:
    """Whether a saved value is whole, and names no class to build."""
    return not unsaved(value) and "class_path" not in repr(value)


def apply_wrappers(env: Any, wrappers: Sequence[object], own: Sequence[Callable[[Any], Any]]) -> Any:
    """Wrap an env. Only Gymnasium's wrappers are taken from the record, and `own` stands in for the others in turn."""
    import gymnasium as gym

    def is_saved(wrapper: object) -> bool:
        known = _name(wrapper) in (*gym.wrappers.__all__, *gym.wrappers.vector.__all__)
        return known and _is_data(_arguments(wrapper))

    missing = [name_wrapper(wrapper) for wrapper in wrappers if not is_saved(wrapper)]
    if len(own) != len(missing) or not all(map(callable, own)):
        raise UsageError(
            "A policy holds only Gymnasium's wrappers with plain arguments. After the env, give policy.wrap a class or "
            f"a function for each of the others, in order: {', '.join(missing) or 'there are none'}."
        )
    given = iter(own)
    for wrapper in wrappers:
        if not is_saved(wrapper):
            env = next(given)(env)
            continue
        module = gym.wrappers.vector if isinstance(env, gym.vector.VectorEnv) else gym.wrappers
        if _name(wrapper) not in module.__all__ or not isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise UsageError(
                f"Gymnasium's {_name(wrapper)} cannot wrap a {type(env).__name__}. Give policy.wrap the kind of env "
                "that was trained in. For a batch of single envs, use gym.make_vec(..., wrappers=[policy.wrap])."
            )
        env = getattr(module, _name(wrapper))(env, **from_plain(_arguments(wrapper), "wrappers"))
    return env
