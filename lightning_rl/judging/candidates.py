"""The policies to judge, from whatever stands for one."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_rl.data.rules import Rule
from lightning_rl.envs.gym_spaces import MASK
from lightning_rl.envs.lookup import find_function, is_ready
from lightning_rl.envs.making import kinds_of
from lightning_rl.envs.roles import RANDOM
from lightning_rl.envs.wrappers import layers
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.loading import load_policy
from lightning_rl.policy import Policy
from lightning_rl.run_layout import find_checkpoint
from lightning_rl.spaces import Spaces

# A checkpoint or a run's folder, "random", a model, a `Policy`, or the user's own function or object, or its path.
PolicyLike = str | os.PathLike[str] | Callable[..., Any]


@dataclass(frozen=True)
class Candidate:
    """A policy under its name.

    Attributes:
        policy: None stands for random legal actions.
        spaces: What it was trained for. Without them it meets the env as that is.
        checkpoint: The file that it came from.
    """

    name: str
    policy: Policy | Rule | None
    spaces: Spaces | None = None
    checkpoint: str | None = None


def by_name(policies: Mapping[Any, PolicyLike] | Iterable[PolicyLike]) -> dict[str, PolicyLike]:
    """Name each policy by its key, its path, or its function or class. A name that is taken gets a number."""
    pairs = policies.items() if isinstance(policies, Mapping) else [(_name_of(each), each) for each in policies]
    named: dict[str, PolicyLike] = {}
    for number, (key, policy) in enumerate(pairs):
        name = str(key)
        while name in named:
            name = f"{name} ({number})"
        named[name] = policy
    if not named:
        raise UsageError("There is no policy to evaluate. Give at least one.")
    return named


def _name_of(policy: Any) -> str:
    if isinstance(policy, str | os.PathLike):
        return os.fspath(policy)
    return getattr(policy, "__name__", type(policy).__name__)


def names_a_checkpoint(policy: object) -> bool:
    """Whether a policy is given as a file or a folder. One that exists wins over "random" and over an import path."""
    if not isinstance(policy, str):
        return isinstance(policy, os.PathLike)
    may_be_code = policy == RANDOM or re.fullmatch(r"[\w.]+:[\w.]+", policy)
    return not may_be_code or Location(policy).is_file() or bool(Location(policy).children())


def _load(checkpoint: str) -> Policy:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The policy was trained under wrappers")  # They are applied for it.
        return load_policy(checkpoint)


def open_candidate(name: str, given: Any, env: Any = None, load: Callable[[str], Any] = _load) -> Candidate:
    """Make a policy ready to play.

    Args:
        env: The env as the user gave it. A ready one is not copied along with an object that holds it.
        load: Returns a checkpoint's policy or model.
    """
    checkpoint = None
    if names_a_checkpoint(given):
        checkpoint = find_checkpoint(given)
        given = load(checkpoint)
    elif isinstance(given, str):
        if given == RANDOM:
            return Candidate(name, None)
        given = find_function(given, "policy")
    if "AlgorithmInterface" in kinds_of(given):  # Importing that class would load Lightning.
        given = given.policy()
    if isinstance(given, Policy) and type(given).__call__ is Policy.__call__:
        return Candidate(name, given, given.spaces, checkpoint)
    _check_call(name, given)
    rule = Rule(given, name, layers(env) if is_ready(env) else ())
    if not isinstance(given, Policy):
        return Candidate(name, rule)
    # A subclass that acts in its own way is called, and so stacks frames and repeats actions by itself.
    groups = tuple(replace(group, frame_stack=1) for group in given.spaces.groups)
    return Candidate(name, rule, replace(given.spaces, groups=groups, action_repeat=1), checkpoint)


def _check_call(name: str, given: object) -> None:
    """Refuse what cannot be called with an observation."""
    if not callable(given):
        raise UsageError(
            f"{name} is no policy. Give a checkpoint, a model, a Policy, or a function from an observation to an "
            "action. If an object acts through a method, give that, as in controller.act."
        )
    try:
        signature = inspect.signature(given)
    except ValueError:  # Some built-in functions have none.
        return
    if not inspect.isclass(getattr(given, "func", given)):
        offered = [each for each in list(signature.parameters)[1:] if each in (MASK, "agent")]
        try:
            signature.bind(None, **dict.fromkeys(offered))
        except TypeError as error:
            raise UsageError(
                f"{name} cannot be called with one observation: {error}. Give a function that takes just that."
            ) from None
