"""Recognising envs that were written for the old `gym` package, and saying what to change."""

import inspect
import re

from lightning_rl.errors import UsageError

PORT = (
    "subclass gymnasium.Env, use gymnasium.spaces, define reset(self, seed=None, options=None) to return "
    "(observation, info), and have step return (observation, reward, terminated, truncated, info)"
)
# What Python and Gymnasium say when they meet such an env, also from inside a wrapper or another process.
SYMPTOMS = {
    r"reset\(\) got an unexpected keyword argument '(seed|options)'": (
        "{name}.reset() must take a seed and options. Define it as reset(self, seed=None, options=None), and draw the "
        "episode from that seed."
    ),
    r"not enough values to unpack \(expected 5, got 4\)": (
        "{name}.step() must return (observation, reward, terminated, truncated, info)."
    ),
    r"Gym is incompatible with Gymnasium|must inherit from the gymnasium.Env|Expected env to be a `gymnasium.Env`": (
        f"{{name}} is not a Gymnasium env. If it was written for the old gym package, port it: {PORT}."
    ),
}


def explain_old_api(error: Exception, name: str) -> None:
    """Raise a `UsageError` that names the fix, if `error` comes from an env with the old `reset` or `step`."""
    for symptom, message in SYMPTOMS.items():
        if re.search(symptom, str(error)):
            raise UsageError(message.format(name=name)) from error


def is_from_old_gym(thing: object) -> bool:
    """Whether this env or space is of a class of the old `gym` package."""
    return any(cls.__module__.partition(".")[0] == "gym" for cls in type(thing).__mro__)


def refuse_old_env(env: object, name: str) -> None:
    """Refuse an env of the old `gym` package, naming the bridge that suits its version."""
    if not is_from_old_gym(env):
        return
    inner = getattr(env, "unwrapped", env)
    takes_seed = "seed" in inspect.signature(getattr(inner, "reset")).parameters  # noqa: B009
    bridge = "GymV26CompatibilityV0" if takes_seed else "GymV21CompatibilityV0" if hasattr(inner, "seed") else None
    wrap = f"Pass a function that returns shimmy.{bridge}(env=your_env), or port it" if bridge else "Port it"
    raise UsageError(f"{name} is an env of the old gym package. {wrap}: {PORT}.")
