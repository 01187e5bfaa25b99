"""Short names for groups of runs, as a table or a legend shows them."""

from collections import Counter
from collections.abc import Mapping, Sequence

# A group's settings as text, under dotted keys such as "model.lr".
Experiment = Mapping[str, str]

LONGEST = 48
LONGEST_WORD = 28
MODEL = "model.class_path"


def short_labels(labels: Sequence[str], experiments: Sequence[Experiment]) -> list[str]:
    """Return the labels, with a short name in place of each that is too long. No two are the same.

    A short name has the algorithm and the fewest settings that tell its group from the others, and counts the rest:
    "PPO, lr=0.001, +7 more". Where even those are too many, groups with the same name are numbered.
    """
    names = [
        label if len(label) <= LONGEST else _name(one, experiments)
        for label, one in zip(labels, experiments, strict=True)
    ]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{number}" for number, name in enumerate(names, 1)]


def short_key(key: str, keys: Sequence[str]) -> str:
    """Drop the leading `model.`, `data.` or `trainer.` where the rest says enough."""
    name = key.removesuffix(".class_path")
    rest = name.partition(".")[2]
    shared = sum(other.partition(".")[2] == key.partition(".")[2] for other in keys) > 1
    return rest if rest and not shared else name


def _name(one: Experiment, experiments: Sequence[Experiment]) -> str:
    rivals = [rival for rival in experiments if rival.get(MODEL) == one.get(MODEL)]
    differing = _differing(rivals)
    words = [_word(MODEL, one, differing)] if MODEL in one else []
    left = len(differing)
    while keys := _differing(rivals):
        key = min(keys, key=lambda key: _rank(key, rivals))
        word = _word(key, one, differing)
        rest = _more(left - 1)
        if words and len(", ".join([*words, word, *rest])) > LONGEST:
            break
        words.append(word)
        left -= 1
        rivals = [rival for rival in rivals if rival.get(key) == one.get(key)]
    if not words:  # It has no rival, as in a grid of one combination.
        words = [_word(key, one, list(one)) for key in list(one)[:1]]
        left = len(one) - 1
    return ", ".join([*words, *_more(left)])


def _differing(rivals: Sequence[Experiment]) -> list[str]:
    keys = dict.fromkeys(key for rival in rivals for key in rival)
    return [key for key in keys if len({rival.get(key) for rival in rivals}) > 1]


def _rank(key: str, rivals: Sequence[Experiment]) -> tuple[bool, int, int]:
    """Put classes first, then the setting that tells most groups apart, and then the one that is shortest to write."""
    values = {str(rival.get(key)) for rival in rivals}
    return not key.endswith("class_path"), -len(values), len(key.partition(".")[2]) + max(map(len, values))


def _word(key: str, one: Experiment, keys: Sequence[str]) -> str:
    value = str(one.get(key))
    if key.endswith("class_path"):
        value = value.rpartition(".")[2]
    word = value if key == MODEL else f"{short_key(key, keys)}={value}"
    if len(word) <= LONGEST_WORD:
        return word
    return f"{word[:8]}...{word[11 - LONGEST_WORD :]}"  # Paths differ at their ends.


def _more(count: int) -> list[str]:
    return [f"+{count} more"] if count > 0 else []
