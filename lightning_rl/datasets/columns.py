"""Which key or column of a log plays which role."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from lightning_rl.datasets.container import Rules, Unreadable
from lightning_rl.errors import suggestion
from lightning_rl.text import looks_garbled

Roles = dict[str, list[str]]
Columns = Mapping[str, str | Sequence[str]]

_MASK_NAMES = (
    *("action_mask", "action_masks", "legal_actions_mask", "legal_actions", "avail_actions", "available_actions"),
    *("obs_action_mask", "observation_action_mask", "observations_action_mask", "info_action_mask"),
    *("infos_action_mask", "mask"),
)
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
    "action_mask": _MASK_NAMES,
    "next_action_mask": tuple(f"next_{name}" for name in _MASK_NAMES),
    "group": (),
}
END_FLAGS = ("terminals", "timeouts", "dones")
FLAGS = (*END_FLAGS, "episode_starts")
MARKERS = (*FLAGS, "episode", "step")
VECTORS = ("observations", "actions", "next_observations")
MASKS = ("action_mask", "next_action_mask")
# The roles that hold what a step led to, each with the role whose columns it repeats.
BEFORE = {"next_observations": "observations", "next_action_mask": "action_mask"}

MOST_COLUMNS = 20_000  # That are read.

# Words that make `action_...` or `obs_...` something about the action or observation instead of a part of it.
_NOT_A_PART = re.compile(
    r"\b(next|prev(ious)?|last|is pad(ded|ding)?|(log)?prob(a?s?|abilit(y|ies))|(log)?(std|stdd?ev)s?|masked"
    r"|(log ?p|logit|mask|q?value|space|name|label|noise|mean)s?)\b"
)
# What does so anywhere in a name, by the rules of formats 1 and 2.
_NOT_A_PART_IN_FORMAT_2 = re.compile(r"next|prev|last|prob|logp|logit|mask|value|space|name|label|noise|mean|std")
# A dash after a letter only joins, and the dots in "f.1.2" only divide.
_NUMBER = re.compile(r"(?:(?<![^\W_])-)?(?:(?<![.\d])\d+\.\d+(?![.\d])|\d+)")


class MissingRoles(Unreadable):
    """The names do not show which column or key plays a role."""


@lru_cache(maxsize=1024)  # The aliases are asked for again with each episode.
def plain(name: str) -> str:
    """Return a name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def match_columns(names: Iterable[str], given: Columns | None, noun: str, rules: Rules = Rules.CURRENT) -> Roles:
    """Return the names that play each role: those `given`, and a guess for the others. Absent roles are left out.

    Args:
        noun: "column" or "key", for messages.
    """
    given = given or {}
    every = dict.fromkeys(names)
    roles = {role: _named(every, wanted, noun, rules) for role, wanted in given.items()}
    taken = {name for role, found in roles.items() if role != "group" for name in found}
    free = {name: plain(name) for name in every if name not in taken}
    doubts = []
    for role in ALIASES:
        if role in given:
            continue
        families = _families(role, free, rules)
        roles[role] = [name for family in families for name in family]
        if len(families) > 1 and role in ("observations", "actions"):
            firsts = listed([family[0] for family in families])
            doubts.append(f"{firsts} could each be the {role}. Choose the {noun}s with columns: {{{role}: [NAMES]}}")
    several = (*VECTORS, *MASKS, *END_FLAGS, "group", *{"episode", "step"} & given.keys())
    for role, found in roles.items():
        if len(found) > 1 and role not in several:
            doubts.append(f"{listed(found)} could each be the {role}. Choose one with columns: {{{role}: NAME}}")
    faults = [*_lacking(roles, given, list(every), noun), *doubts]
    if faults:
        raise MissingRoles(". ".join(faults))
    for role, before in BEFORE.items():
        if role not in given:
            roles[role] = _next_of(roles[before], free) or roles[role]
    may_have_twins = not roles["next_observations"] and given.keys().isdisjoint(("observations", "next_observations"))
    if may_have_twins and rules == Rules.CURRENT:  # The check of the log's values takes them apart again, or asks.
        observations = set(roles["observations"])
        roles["observations"] += marked_twins(roles["observations"], [x for x in free if x not in observations])
    count = sum(map(len, roles.values()))
    if count > MOST_COLUMNS:
        raise Unreadable(
            f"{count:,} {noun}s would be read, over the limit of {MOST_COLUMNS:,}. Name fewer with columns, or put "
            f"the numbers of one vector into one {noun}"
        )
    return {role: found for role, found in roles.items() if found}


def _lacking(roles: Roles, given: Columns, names: list[str], noun: str) -> list[str]:
    """Return the sentences that ask for all the roles which no name plays."""
    needed = ["observations", "actions"]
    if "rewards" not in given:
        needed.append("rewards")
    lacking = [role for role in needed if not roles[role]]
    if not lacking:
        return []
    others = "".join(f", nor for the {role}" for role in lacking[1:])
    wanted = ", ".join(f"{role}: NAME" for role in lacking)
    sentences = [f"no {noun} for the {lacking[0]} among {listed(names)}{others}", f"Give columns: {{{wanted}}}"]
    if "rewards" in lacking:
        sentences.append("If there are no rewards, give {rewards: []}")
    if not any(roles[role] for role in (*MARKERS, "next_observations")):
        sentences.append(
            "If it holds several episodes, also name their ids, end flags or timestamps with {episode: NAME}, "
            "{dones: NAME} or {step: NAME}, or set episode_steps"
        )
    return sentences


def _next_of(observations: Sequence[str], free: Mapping[str, str], mark: str = "next") -> list[str]:
    """Return the name that adds `mark` to each of the observations', in their order, or none if one lacks it."""
    by_rest = {bare.replace(mark, "", 1): name for name, bare in free.items() if mark in bare}
    found = [by_rest[bare] for bare in map(plain, observations) if bare in by_rest]
    return found if len(set(found)) == len(observations) else []


def marked_twins(observations: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the names among `others` that may be the observations' of the next step, as obs_tp1, sp and ns may."""
    marks = ["tp1", "prime"]
    if all(re.fullmatch(r"s\d*", plain(name)) for name in observations):
        marks += ["p", "n"]
    free = {name: plain(name) for name in others}
    for mark in marks:
        twins = _next_of(observations, free, mark)
        if twins:
            return twins
    return []


def in_numeric_order(names: Sequence[str]) -> list[str]:
    """Sort the names that differ only in their numbers, among the places that they have. Others keep their places."""
    series = defaultdict(list)
    for place, name in enumerate(names):
        series[without_numbers(name)].append(place)
    ordered = list(names)
    for places in series.values():
        members = sorted((names[place] for place in places), key=_numbers_in)
        for place, name in zip(places, members, strict=True):
            ordered[place] = name
    return ordered


def _numbers_in(name: str) -> list[float]:
    return list(map(float, _NUMBER.findall(name)))


def without_numbers(name: str) -> tuple[str, ...]:
    """Return what stands before, between and after the numbers in a name."""
    return tuple(map(plain, _NUMBER.split(name)))


def format_columns(names: Sequence[str], rules: Rules = Rules.CURRENT) -> Columns:
    """Return the roles that LeRobot or RLlib give these columns, if one of them wrote the table."""
    if {"episode_index", "frame_index", "action"} <= set(names):
        seen = [name for name in names if name.startswith("observation.")]
        if rules < Rules.CURRENT:
            seen = [name for name in seen if not name.startswith("observation.image")]
        else:
            seen = in_numeric_order([name for name in seen if not _is_camera_or_padding(name)])
        roles = {"observations": seen, "actions": ["action"], "rewards": ["next.reward"], "dones": ["next.done"]}
        roles |= {"episode": ["episode_index"], "step": ["frame_index"]}
    elif {"eps_id", "obs", "actions"} <= set(names):
        seen = ["obs"]
        ids = [name for name in ("eps_id", "agent_index") if name in names]
        roles = {"observations": seen, "actions": ["actions"], "episode": ids}
        roles |= {"terminals": ["terminateds"], "timeouts": ["truncateds"], "next_observations": ["new_obs"]}
    else:
        return {}
    found = {role: wanted for role, wanted in roles.items() if seen and set(wanted) <= set(names)}
    if found and "frame_index" in names and "rewards" not in found and not guess("rewards", names):
        return found | {"rewards": []}
    return found


def _is_camera_or_padding(name: str) -> bool:
    """LeRobot's cameras are videos or encoded images."""
    words = _words(name)
    return words[1:2] in (["image"], ["images"]) or words[-2:] == ["is", "pad"]


def used_names(roles: Roles) -> list[str]:
    """Return the names that play any role."""
    return [name for names in roles.values() for name in names]


def given_names(given: Columns | None) -> list[str]:
    """Return the names and patterns that the user gave for any role."""
    return [name for names in (given or {}).values() for name in as_list(names)]


def id_columns(roles: Roles) -> list[str]:
    """Return the names that together say which episode a row is of."""
    return [*roles.get("group", ()), *roles.get("episode", ())]


def joined_names(keys: Sequence[str]) -> tuple[str, ...] | None:
    """Return the keys that are joined into one vector. A single key stands for a whole array, and names no column."""
    return tuple(keys) if len(keys) > 1 else None


def count_known(names: Sequence[str], given: Columns | None) -> int:
    """Count the names that look like a header's."""
    wanted = set(map(_spaced, given_names(given)))
    patterns = [_pattern(name) for name in wanted if "*" in name]
    words = {plain(alias) for aliases in ALIASES.values() for alias in aliases}
    return sum(
        plain(name).rstrip("0123456789") in words
        or _spaced(name) in wanted
        or any(pattern.fullmatch(_spaced(name)) for pattern in patterns)
        for name in names
    )


def listed(names: Sequence[object], most: int = 12) -> str:
    """Write names for a message."""
    return first_few([repr(str(name)[:40]) for name in names[: most + 1]], most) or "nothing"


def first_few(texts: Sequence[str], most: int = 12) -> str:
    """Join some texts for a message."""
    if len(texts) > most:
        texts = [*texts[:most], "..."]
    return ", ".join(texts)


def element_name(name: str, element: int, width: int) -> str:
    """Name one element of a column or an array, for a message."""
    return f"{name}[{element}]" if width > 1 else name


def as_list(wanted: object) -> list[str]:
    """Return names as text. YAML reads a column called 3 as a number, and an empty value as None."""
    return [str(name) for name in (wanted if isinstance(wanted, list | tuple) else [wanted]) if name is not None]


def _spaced(name: str) -> str:
    return "_".join(name.casefold().split())


def _pattern(wanted: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, _spaced(wanted).split("*"))))


def _words(name: str) -> list[str]:
    """Split a name at its punctuation, its digits and the capitals of camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _named(names: Mapping[str, None], wanted: str | Sequence[str], noun: str, rules: Rules) -> list[str]:
    """Return the names that the user gave, in that order. Those that one pattern finds are in numeric order."""
    spellings = defaultdict(list)
    for name in names:
        spellings[_spaced(name)].append(name)
    found = []
    for one in as_list(wanted):
        if one in names:
            matches = [one]
        elif "*" in one:
            pattern = _pattern(one)
            matches = [name for name in names if pattern.fullmatch(_spaced(name))]
        else:
            matches = spellings[_spaced(one)]
        if not matches:
            hint = suggestion(one, names)
            if looks_garbled(one):
                hint = " If a config gave that name with other letters, save the config as UTF-8."
            raise MissingRoles(f"no {noun} {one!r} among {listed(list(names))}.{hint}")
        found += matches if rules < Rules.CURRENT else in_numeric_order(matches)
    return found


def guess(role: str, names: Iterable[str]) -> list[str]:
    """Return the names that would be taken for a role."""
    families = _families(role, {name: plain(name) for name in names}, Rules.CURRENT)
    return [name for family in families for name in family]


def _families(role: str, free: Mapping[str, str], rules: Rules) -> list[list[str]]:
    """Return the names that each alias of a role finds. `free` holds each name's plain form."""
    if role in MASKS:
        return _mask_family(role, free)
    words = [alias for alias in ALIASES[role] if len(alias) > 1]
    letters = [alias for alias in ALIASES[role] if len(alias) == 1]
    for aliases in (words, letters):  # A single letter counts only where no longer name does.
        families = [_family(alias, free, role in VECTORS, rules) for alias in aliases]
        if any(families):
            return list(filter(None, families))
    return []


def _mask_family(role: str, free: Mapping[str, str]) -> list[list[str]]:
    """A "mask" that is not numbered is something else, such as 1 - done."""
    for alias in ALIASES[role]:
        family = _family(alias, free, vector=True, rules=Rules.CURRENT)
        if alias in ("mask", "next_mask"):
            family = [name for name in family if free[name].removeprefix(plain(alias)).isdecimal()]
        if family:
            return [family]
    return []


def _family(alias: str, free: Mapping[str, str], vector: bool, rules: Rules) -> list[str]:
    """Return the names that are `alias` itself or, for a vector, its numbered or named elements."""
    stem = plain(alias)
    endings = {name: bare.removeprefix(stem) for name, bare in free.items() if bare.startswith(stem)}
    whole = [name for name, ending in endings.items() if not ending]
    if not vector or not endings:
        return whole
    numbered = [name for name, ending in endings.items() if ending.isdecimal()]
    rests = {}  # What follows the alias in the names of elements that are not just numbered.
    if len(alias) > 1 and (numbered or not whole):
        start = re.compile(r"\s*" + alias.replace("_", r"[\W_]") + r"[\W_]+(?=\w)", re.IGNORECASE)
        matches = (start.match(name) for name, ending in endings.items() if not ending.isdecimal())
        rests = {match.string: match.string[match.end() :] for match in matches if match}
    if rules < Rules.CURRENT:
        numbered.sort(key=lambda name: list(map(float, re.findall(r"\d+", name))))
        named = [name for name, rest in rests.items() if not _NOT_A_PART_IN_FORMAT_2.search(rest.casefold())]
    else:
        numbered.sort(key=_numbers_in)
        known = set(endings.values())
        named = in_numeric_order([name for name, rest in rests.items() if _is_part(rest, known)])
    return whole + numbered + named


def _is_part(rest: str, known: set[str]) -> bool:
    """Whether what follows the alias in a name is a part's. "xnext" is not, if "x" is among those `known`."""
    if _NOT_A_PART.search(" ".join(_words(rest))):
        return False
    return "next" not in plain(rest) or plain(rest).replace("next", "", 1) not in known
