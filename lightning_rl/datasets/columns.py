"""Which key or column of a log plays which role."""

import re
from collections.abc import Iterable, Mapping, Sequence

from lightning_rl.datasets.container import Unreadable
from lightning_rl.errors import suggestion

Roles = dict[str, list[str]]
Columns = Mapping[str, str | Sequence[str]]

ALIASES = {
    "observations": ("observations", "observation", "obs", "states", "state", "s", "o"),
    "actions": ("actions", "action", "acts", "act", "a"),
    "rewards": ("rewards", "reward", "rews", "rew", "r"),
    "terminals": ("terminals", "terminal", "terminated", "terminations", "termination", "is_terminal"),
    "timeouts": ("timeouts", "timeout", "truncated", "truncations", "truncation"),
    "dones": ("dones", "done", "is_done", "is_last", "episode_end", "episode_ends", "episode_terminals", "end"),
    "episode_starts": ("episode_starts", "episode_start", "is_first", "is_init"),
    "episode": (
        *("episode", "episodes", "episode_id", "episode_ids", "episode_index", "episode_number", "episode_no"),
        *("ep", "ep_id", "trajectory", "trajectory_id", "traj", "traj_id", "traj_ids"),
    ),
    "step": ("step", "steps", "t", "timestep", "timesteps", "step_id", "step_index"),
    "next_observations": (
        "next_observations",
        "next_observation",
        "next_obs",
        "next_states",
        "next_state",
        "new_obs",
        "new_state",
    ),
    "group": (),
}
END_FLAGS = ("terminals", "timeouts", "dones")
FLAGS = (*END_FLAGS, "episode_starts")
MARKERS = (*FLAGS, "episode", "step")
VECTORS = ("observations", "actions", "next_observations")

# Words that make `action_...` or `obs_...` something about the action or observation instead of a part of it.
_NOT_A_PART = re.compile(r"next|prev|last|prob|logp|logit|mask|value|space|name|label|noise|mean|std")


def plain(name: str) -> str:
    """Return a name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def match_columns(names: Iterable[str], given: Columns | None, noun: str) -> Roles:
    """Return the names that play each role: those `given`, and a guess for the others. Absent roles are left out.

    Args:
        noun: "column" or "key", for messages.
    """
    names = list(names)
    roles = {role: _named(names, wanted, noun) for role, wanted in (given or {}).items()}
    free = [name for name in names if not any(name in taken for role, taken in roles.items() if role != "group")]
    for role in ALIASES:
        if role not in roles:
            roles[role] = _guess(role, free, noun)
    for role in ("observations", "actions", "rewards"):
        if not roles[role] and (role != "rewards" or role not in (given or {})):
            none = ", or give {rewards: []} if there are none" * (role == "rewards")
            raise Unreadable(
                f"no {noun} for the {role} among {listed(names)}. Name it with columns: {{{role}: NAME}}{none}"
            )
    for role, found in roles.items():
        several = (*VECTORS, *END_FLAGS, "group", *{"episode", "step"} & (given or {}).keys())
        if len(found) > 1 and role not in several:
            raise Unreadable(f"{listed(found)} could each be the {role}. Choose one with columns: {{{role}: NAME}}")
    if "next_observations" not in (given or {}):
        roles["next_observations"] = _next_of(roles["observations"], free) or roles["next_observations"]
    return {role: found for role, found in roles.items() if found}


def _next_of(observations: list[str], names: list[str]) -> list[str]:
    """Return the name that adds "next" to each of the observations', in their order, or none if one lacks it."""
    by_rest = {plain(name).replace("next", "", 1): name for name in names if "next" in plain(name)}
    found = [by_rest[plain(name)] for name in observations if plain(name) in by_rest]
    return found if len(set(found)) == len(observations) else []


def format_columns(names: Sequence[str]) -> Columns:
    """Return the roles that LeRobot or RLlib give these columns, if one of them wrote the table."""
    if {"episode_index", "frame_index", "action"} <= set(names):
        # Its cameras are videos or encoded images.
        seen = [name for name in names if name.startswith("observation.") and not name.startswith("observation.image")]
        roles = {"observations": seen, "actions": ["action"], "rewards": ["next.reward"], "dones": ["next.done"]}
        roles |= {"episode": ["episode_index"], "step": ["frame_index"]}
    elif {"eps_id", "obs", "actions"} <= set(names):
        seen, agents = ["obs"], ["agent_index"]
        roles = {"observations": seen, "actions": ["actions"], "episode": ["eps_id", *agents * (agents[0] in names)]}
        roles |= {"terminals": ["terminateds"], "timeouts": ["truncateds"], "next_observations": ["new_obs"]}
    else:
        return {}
    found = {role: wanted for role, wanted in roles.items() if seen and set(wanted) <= set(names)}
    lacks_rewards = "frame_index" in names and "rewards" not in found and not _guess("rewards", list(names), "column")
    return found | ({"rewards": []} if found and lacks_rewards else {})


def joined_names(keys: Sequence[str]) -> tuple[str, ...] | None:
    """Return the keys that are joined into one vector. A single key stands for a whole array, and names no column."""
    return tuple(keys) if len(keys) > 1 else None


def count_known(names: Sequence[str], given: Columns | None) -> int:
    """Count the names that look like a header's."""
    patterns = [_pattern(name) for wanted in (given or {}).values() for name in _as_list(wanted)]
    words = {plain(alias) for aliases in ALIASES.values() for alias in aliases}
    return sum(
        plain(name).rstrip("0123456789") in words or any(pattern.fullmatch(_spaced(name)) for pattern in patterns)
        for name in names
    )


def listed(names: Sequence[object], most: int = 12) -> str:
    """Write names for a message."""
    return ", ".join(repr(str(name)[:40]) for name in names[:most]) + ", ..." * (len(names) > most) or "nothing"


def _as_list(wanted: object) -> list[str]:
    """Return names as text. YAML reads a column called 3 as a number, and an empty value as None."""
    return [str(name) for name in (wanted if isinstance(wanted, list | tuple) else [wanted]) if name is not None]


def _spaced(name: str) -> str:
    return "_".join(name.casefold().split())


def _pattern(wanted: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, _spaced(wanted).split("*"))))


def _named(names: list[str], wanted: str | Sequence[str], noun: str) -> list[str]:
    found = []
    for one in _as_list(wanted):
        matches = [one] if one in names else [name for name in names if _pattern(one).fullmatch(_spaced(name))]
        if not matches:
            raise Unreadable(f"no {noun} {one!r} among {listed(names)}.{suggestion(one, names)}")
        found += matches
    return found


def _guess(role: str, names: list[str], noun: str) -> list[str]:
    # A single letter counts only where no longer name does.
    for aliases in ([a for a in ALIASES[role] if len(a) > 1], [a for a in ALIASES[role] if len(a) == 1]):
        families = [family for alias in aliases if (family := _family(alias, names, role in VECTORS))]
        if len(families) > 1 and role in ("observations", "actions"):
            firsts = listed([family[0] for family in families])
            raise Unreadable(f"{firsts} could each be the {role}. Choose the {noun}s with columns: {{{role}: [NAMES]}}")
        if families:
            return [name for family in families for name in family]
    return []


def _family(alias: str, names: list[str], vector: bool) -> list[str]:
    """Return the names that are `alias` itself or, for a vector, its numbered or named elements."""
    stem = plain(alias)
    whole = [name for name in names if plain(name) == stem]
    if not vector:
        return whole
    numbered = [name for name in names if re.fullmatch(rf"{stem}\d+", plain(name))]
    numbered.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    if whole and not numbered:
        return whole
    named = [
        name
        for name in names
        if len(alias) > 1
        and name not in numbered
        and (match := re.fullmatch(rf"{alias}[\W_]+(\w.*)", name.strip().casefold()))
        and not _NOT_A_PART.search(match[1])
    ]
    return whole + numbered + named
