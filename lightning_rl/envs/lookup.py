"""From what a user names to something that makes an env."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

import lightning_rl.envs.shipped  # noqa: F401  (registers the envs that ship)
from lightning_rl.errors import UsageError, import_extra, suggestion

EnvLike = str | Callable[..., Any]
WrapperLike = str | Mapping[str, Any] | Callable[..., Any]

# Ids whose packages this library knows to import, by the id's first word: (module, extra).
NAMESPACES = {
    "ALE": ("ale_py", "atari"),
    "MinAtar": ("minatar.gym", "minatar"),
    "dm_control": ("shimmy.dm_control_compatibility", "dm-control"),
    "mpe2": ("mpe2", "multiagent"),
    "pettingzoo": ("pettingzoo", "multiagent"),
    "vmas": ("vmas", "vmas"),
}
# The same for ids that have no namespace, by what stands before their first hyphen.
PREFIXES = {
    "BabyAI": ("minigrid", "gridworlds"),
    "Foraging": ("lbforaging", "gridworlds"),
    "MiniGrid": ("minigrid", "gridworlds"),
    "rware": ("rware", "gridworlds"),
    **{f"PointMaze_{maze}": ("gymnasium_robotics", "robotics") for maze in ("Open", "UMaze", "Medium", "Large")},
}
# The TorchRL envs that ship, which Gymnasium's registry cannot hold.
TORCHRL_ENVS = {"lightning_rl/BatchedPendulum-v0": "lightning_rl.envs.shipped.batched_pendulum:BatchedPendulum"}


def is_plain_id(env: object) -> bool:
    """Whether making `env` imports only what this library or Gymnasium's registry already names."""
    if not isinstance(env, str) or ":" in env:
        return False
    namespace, _, name = env.partition("/")
    known = env in gym.registry or env in TORCHRL_ENVS or _has_known_prefix(env)
    return known or (namespace in NAMESPACES and name.replace("-", "_").isidentifier())


def _has_known_prefix(name: str) -> bool:
    return name.partition("-")[0] in PREFIXES and name.replace("-", "_").isidentifier()


def is_plain_wrapper(wrapper: object) -> bool:
    """Whether `wrapper` is the bare name of one of Gymnasium's, with or without arguments."""
    names = list(wrapper) if isinstance(wrapper, Mapping) else [wrapper]
    return len(names) == 1 and names[0] in gym.wrappers.__all__


def env_name(env: EnvLike) -> str:
    """Name an env for messages."""
    if is_ready(env):
        return type(env.unwrapped if isinstance(env, gym.Env) else env).__name__
    named = env.func if isinstance(env, functools.partial) else env
    return (
        named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__).replace("<lambda>", "env")
    )


def is_ready(env: object) -> bool:
    """Whether `env` is itself an env, and not a way to make one."""
    return hasattr(env, "step") and not (isinstance(env, type) or inspect.ismodule(env))


def find_env(env: EnvLike) -> str | Callable[..., Any]:
    """Return a registered Gymnasium id, a callable that makes the env, or the env itself if it is a ready one."""
    if isinstance(env, str):
        found = _find_by_name(env)
        if isinstance(found, str):
            return found
    else:
        found = env
    found = getattr(found, "parallel_env", getattr(found, "env", found)) if inspect.ismodule(found) else found
    if not (callable(found) or is_ready(found)):
        raise UsageError(f"env must be a Gymnasium id, an import path, a class, a factory or an env, not {found!r}.")
    return found


def _find_by_name(name: str) -> Any:
    name = TORCHRL_ENVS.get(name, name)
    namespace, _, rest = name.partition("/")
    if namespace in NAMESPACES and name not in gym.registry:
        module = import_extra(*NAMESPACES[namespace])
        if namespace == "mpe2":
            known = [found.name for found in pkgutil.iter_modules(module.__path__) if found.name.startswith("simple")]
            if rest not in known:
                raise UsageError(f"mpe2 has no env {rest!r}.{suggestion(rest, known)}")
            return importlib.import_module(f"mpe2.{rest}")
        if namespace == "pettingzoo":
            return _find_in_pettingzoo(module, rest)
        if namespace == "vmas":
            if rest not in (known := [*module.scenarios, *module.mpe_scenarios, *module.debug_scenarios]):
                raise UsageError(f"VMAS has no scenario {rest!r}.{suggestion(rest, known)}")
            return functools.partial(_make_vmas, rest)
        if not any(known.startswith(f"{namespace}/") for known in gym.registry) and hasattr(module, "register_envs"):
            module.register_envs()
    if _has_known_prefix(name) and name not in gym.registry:
        import_extra(*PREFIXES[name.partition("-")[0]])
    if ":" in name:
        module_name, _, rest = name.partition(":")
        module = _import(module_name, f"env {name!r}")
        if rest not in gym.registry and not any(rest == spec.name for spec in gym.registry.values()):
            if not hasattr(module, rest):
                refuse_old_id(rest)
            return _import(name, f"env {name!r}")
        name = rest
    if name in gym.registry:
        return name
    versions = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0).id
    if all(word.isidentifier() for word in name.split(".")) and "." in name:
        return _import(name, f"env {name!r}")
    refuse_old_id(name)
    raise UsageError(
        f"Unknown env id {name!r}.{suggestion(name, gym.registry)} For an env of your own, give 'module:Class'."
    )


def _find_in_pettingzoo(pettingzoo: Any, name: str) -> Callable[..., Any]:
    """Return the maker of one of PettingZoo's own envs: its parallel form, or the turn-based one if it has no other."""
    registries = (pettingzoo.aec_registry, pettingzoo.parallel_registry)
    known = {f"{spec.name}_v{spec.version}": spec for registry in registries for spec in registry.values()}
    if name not in known:
        raise UsageError(f"PettingZoo has no env {name!r}.{suggestion(name, known)}")
    return known[name].make


def _make_vmas(scenario: str, *, num_envs: int, device: str, **kwargs: object) -> object:
    from torchrl.envs import VmasEnv

    return VmasEnv(scenario, num_envs=num_envs, device=device, **kwargs)


def _import(path: str, what: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import the {what}: {error}. Check the name, and that it is on PYTHONPATH.") from None


def find_wrapper(wrapper: WrapperLike) -> Callable[[Any], Any]:
    """Return a function from an env to a wrapped env.

    `wrapper` is such a function or class, an import path, the name of one of Gymnasium's, or `{name: arguments}`.
    """
    if callable(wrapper):
        return wrapper
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        ((name, kwargs),) = wrapper.items()
        return functools.partial(find_wrapper(name), **(kwargs or {}))
    if not isinstance(wrapper, str):
        raise UsageError(f"A wrapper must be a class, a function, a name or {{name: arguments}}, not {wrapper!r}.")
    if wrapper in gym.wrappers.__all__ and wrapper != "vector":
        return getattr(gym.wrappers, wrapper)
    if wrapper in gym.wrappers.vector.__all__:
        return getattr(gym.wrappers.vector, wrapper)
    if wrapper.isidentifier():
        raise UsageError(f"Gymnasium has no wrapper {wrapper!r}.{suggestion(wrapper, gym.wrappers.__all__)}")
    return _import(wrapper, f"wrapper {wrapper!r}")


def find_function(function: str | Callable[..., object], what: str) -> Callable[..., Any]:
    """Return a function that is given as itself or by its import path."""
    return function if callable(function) else _import(function, f"{what} {function!r}")


def refuse_old_id(env_id: str) -> None:
    """Refuse an id that only the old `gym` package knows."""
    if env_id in getattr(getattr(sys.modules.get("gym.envs"), "registry", None), "keys", tuple)():
        raise UsageError(
            f"{env_id} is registered with the old gym package, not with Gymnasium. Pass a function that returns "
            f"shimmy.GymV26CompatibilityV0({env_id!r})."
        )
