"""Why a run may not have learned, as far as its own metrics show, and what to try."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_rl.arguments import argument_defaults
from lightning_rl.policy.exploration import DeterministicActor, EpsilonActor, GreedyActor
from lightning_rl.replay.experience import Experience

# The metrics that these functions read. With several groups of agents, each has the group's name after it.
VALUES = "train/q"
ENTROPY = "train/entropy"
LENGTH = "train/length"
# A policy has stopped exploring below this entropy for each choice, and for each continuous element. The second is
# that of a Normal whose deviation is 0.07 half-widths of the bounds, and lies just under SAC's usual target.
LEAST_ENTROPY_OF_CHOICE = 0.1
LEAST_ENTROPY_OF_REAL = -1.25
LEAST_EPSILON = 0.01
LEAST_NOISE = 0.02


def number(value: float) -> str:
    """Write a return with about four digits."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def stored_rewards(learner: Any) -> tuple[float, ...]:
    """Return the lowest and the highest reward that an algorithm's replay and log hold, if it has those."""
    experience = getattr(learner, "experience", None)
    return experience.reward_range() if isinstance(experience, Experience) else ()


def outgrown_values(learners: Sequence[Any], latest: Mapping[str, float]) -> str | None:
    """Say so if the critics' mean value lies further outside the possible returns than those are wide."""
    values = [value for name, value in latest.items() if name.startswith(VALUES)]
    rewards = [reward for each in learners for reward in stored_rewards(each)] if values else []
    if len(set(rewards)) < 2 or learners[0].hindsight_goals:  # Other goals pay other rewards than the stored ones.
        return None
    learner = learners[0]
    gamma = learner.experience.settings.window.gamma
    steps = 1 / (1 - gamma) if gamma < 1 else latest.get(LENGTH) or _longest_logged(learner)
    if not steps:
        return None
    agents = max(1, len(learner.spaces.agents))  # A critic may value a whole team.
    low = steps * min(min(rewards), agents * min(rewards))
    high = steps * max(max(rewards), agents * max(rewards))
    width = high - low
    for value in values:
        if not min(0, low - width) <= value <= max(0, high + width):  # A critic starts at 0, and may still be near it.
            return (
                f"its values outgrew any possible return: {VALUES} is {number(value)}, where the rewards allow "
                f"{number(low)} to {number(high)}"
            )
    return None


def _longest_logged(learner: Any) -> int:
    log = learner.experience.log
    return 0 if log is None else int(log.data.lengths.max())


def stopped_exploring(learner: Any, latest: Mapping[str, float]) -> str | None:
    """Say so if a policy has next to no entropy, or next to no noise is added to one that has none of its own."""
    for actor in learner.actors:
        group = actor.group
        name = ENTROPY if ENTROPY in latest else f"{ENTROPY}/{group.name}"
        choices = len(group.action.choices)
        least = LEAST_ENTROPY_OF_CHOICE * choices + LEAST_ENTROPY_OF_REAL * (group.action.size - choices)
        if latest.get(name, least) < least:
            return f"the policy stopped exploring: {name} is {latest[name]:.2g}"
        if not isinstance(actor, EpsilonActor) or (epsilon := actor.epsilon.item()) >= LEAST_EPSILON:
            continue
        if isinstance(actor, GreedyActor):
            return f"the policy stopped exploring: epsilon is {epsilon:.2g}"
        if isinstance(actor, DeterministicActor) and group.action.continuous and actor.noise_std < LEAST_NOISE:
            return f"the policy stopped exploring: noise_std is {actor.noise_std:.2g}"
    return None


def to_explore(learner: Any) -> dict[str, object]:
    """Return the arguments that would make this algorithm explore more, each with a value to try."""
    actor = learner.actors[0]
    changes: dict[str, object] = {}
    target_entropy = getattr(learner, "target_entropy", None)
    if getattr(learner, "entropy_weight", None) is not None:
        if getattr(actor, "kind", None) == "normal" and getattr(learner, "initial_std", 1) < 0.5:
            changes["initial_std"] = 1.0
        changes["entropy_weight"] = max(0.05, 3 * float(learner.entropy_weight))
    elif getattr(learner, "learn_temperature", False) and (target_entropy is None or target_entropy < 0):
        changes["target_entropy"] = 0.0
    elif hasattr(learner, "first_temperature"):
        changes["temperature"] = 10 * learner.first_temperature
    elif isinstance(actor, DeterministicActor) and actor.group.action.continuous:
        changes["noise_std"] = max(0.5, 2 * actor.noise_std)
        if getattr(learner, "noise", None) == "gaussian":
            changes["noise"] = "ou"
    elif isinstance(actor, EpsilonActor) and learner.off_policy and learner.epsilon.end < 0.5:
        changes["epsilon_end"] = max(0.2, 2 * learner.epsilon.end)
    return _own(learner, changes)


def to_steady(learner: Any) -> dict[str, object]:
    """Return the arguments that would make this algorithm's steps smaller."""
    rate = "critic_lr" if learner.arguments.get("critic_lr") and learner.critic_lr > learner.lr else "lr"
    return _own(learner, {rate: getattr(learner, rate) / 10})


def to_bound_values(learner: Any) -> dict[str, object]:
    """Return the arguments that would keep this algorithm's errors from feeding on themselves."""
    gamma = learner.experience.settings.window.gamma
    shorter = {"gamma": 0.99 if gamma > 0.99 else 0.9} if gamma > 0.9 else {}
    return _own(learner, shorter) | to_steady(learner)


def _own(learner: Any, changes: Mapping[str, object]) -> dict[str, object]:
    """Leave out what a subclass's constructor does not take."""
    return {name: value for name, value in changes.items() if name in argument_defaults(type(learner))}


def as_advice(changes: Mapping[str, object]) -> list[str]:
    """Write each argument as a call takes it."""
    return [
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}" for name, value in changes.items()
    ]
