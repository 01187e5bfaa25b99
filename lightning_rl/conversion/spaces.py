"""The spaces that a model was saved with, and whether an env and a normaliser fit them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.conversion.files import Normalizer, SavedModel
from lightning_rl.errors import UsageError
from lightning_rl.memory import require_memory
from lightning_rl.spaces import Group, Path, Space, Spaces, describe_parts

Observation = dict[str, np.ndarray]

NORMALIZER_ADVICE = "Give its statistics with --normalizer, or --no_normalizer if it did not normalise observations."
STACK_ADVICE = (
    "For VecFrameStack, give --wrappers '{{FrameStackObservation: {{stack_size: {depth}, padding_type: zero}}}}' "
    "FlattenObservation."
)
# Statistics that were saved a little later than the model move an observation by fewer deviations than this.
STATISTICS_DRIFT = 1.0


def saved_group(saved: SavedModel) -> Group:
    """Return the model's spaces, with the parts of a Dict in the order in which its networks take them."""
    observation = saved.attributes("observation_space")
    if "spaces" in observation:
        parts = tuple(_space(part, (key,)) for key, part in observation["spaces"].items())
    else:
        parts = (_space(observation),)
    action = _space(saved.attributes("action_space"))
    for space in (*parts, action):
        if not space.continuous and any(space.low):
            raise UsageError(
                f"Its space {space} does not start at 0, which Stable-Baselines3 ignores. Train it again in an env "
                "that counts from 0."
            )
    return Group(parts, action)


def _space(attributes: Mapping[str, Any], path: Path = ()) -> Space:
    """Describe a space of Gymnasium or of any release of gym, which its attributes tell apart."""
    shape = tuple(attributes["_shape"] if "_shape" in attributes else attributes["shape"])
    require_memory(32 * math.prod(shape), "One of its spaces", "Copy or save it again.")
    dtype = getattr(attributes["dtype"], "dtype", attributes["dtype"])
    if "low" in attributes:
        low, high = (_numbers(attributes[name]).astype(dtype).reshape(shape) for name in ("low", "high"))
        return Space.of("box", shape, dtype, low, high, path)
    start = _numbers(attributes.get("start", 0))
    if "nvec" in attributes:
        return Space.of("multi_discrete", shape, dtype, start, start + _numbers(attributes["nvec"]) - 1, path)
    if shape:
        return Space.of("multi_binary", shape, dtype, 0, 1, path)
    return Space.of("discrete", (), dtype, start.item(), (start + _numbers(attributes["n"]) - 1).item(), path)


def _numbers(value: object) -> np.ndarray:
    """Read an array, or the text that numpy prints for one."""
    return np.array(re.findall(r"[^][\s,]+", value) if isinstance(value, str) else value, float)


def fitting_spaces(saved: Group, spaces: Spaces, env: str) -> Spaces:
    """Return an env's spaces, or refuse the env if the model's weights would mean something else there."""
    if spaces.multi_agent:
        raise UsageError(f"It acts for one agent, and {env} has several. Give the env that it was trained in.")
    (group,) = spaces.groups
    theirs = {part.name: part for part in saved.observation}
    ours = {part.name: part for part in group.observation}
    if group.masked and "action_mask" in theirs.keys() - ours.keys():
        raise UsageError(
            "It observes the part 'action_mask', which networks here are not shown. Train it again with that part "
            "under another name."
        )
    if theirs.keys() != ours.keys() or not all(_fits(theirs[x], ours[x], group.frame_stack) for x in ours):
        raise UsageError(
            f"It observes {describe_parts(saved.observation)}, but {env} gives {describe_parts(group.observation)}. "
            f"{_observation_advice(saved.observation[0], group.observation[0])}"
        )
    if not (_fits(saved.action, group.action) and _same_bounds(saved.action, group.action)):
        is_rescaled = _fits(saved.action, group.action)
        advice = "--wrappers, such as RescaleAction," if is_rescaled else "env, --env_kwargs and --wrappers"
        raise UsageError(
            f"It acts in {saved.action}, but {env} takes {group.action}. Give the {advice} that it was trained with."
        )
    # The model has never seen a mask, and so its policy must not ask for one.
    return replace(spaces, groups=(replace(group, masked=False),))


def _fits(saved: Space, own: Space, frame_stack: int = 1) -> bool:
    shape = (frame_stack, *own.shape) if frame_stack > 1 else own.shape
    if saved.kind != own.kind:
        return False
    if saved.continuous:
        one_is_flat = min(len(shape), len(saved.shape)) <= 1
        return shape == saved.shape or (one_is_flat and math.prod(shape) == saved.size)
    return shape == saved.shape and _same_bounds(saved, own)


def _same_bounds(one: Space, other: Space) -> bool:
    """Compare the bounds that are finite. Releases of one env write the others as infinity or as the largest float."""
    if not np.array_equal(one.finite, other.finite):
        return False
    return all(
        np.allclose(x[one.finite], y[one.finite], 1e-6, 0) for x, y in zip(one.bounds, other.bounds, strict=True)
    )


def _observation_advice(saved: Space, own: Space) -> str:
    """Recognise a stack of frames by its repeated bounds."""
    depth, rest = divmod(saved.size, own.size)
    is_vector = saved.continuous and own.continuous and not (saved.path or own.path) and len(saved.shape) == 1
    if is_vector and depth > 1 and not rest:
        repeated = Space.box(saved.shape, *(np.tile(bound, depth) for bound in own.bounds))
        if _same_bounds(saved, repeated):
            return STACK_ADVICE.format(depth=depth)
    return "Give the env, --env_kwargs and --wrappers that it was trained with."


def refuse_images(saved: Group, group: Group) -> None:
    """Refuse what either library treats as an image: the one transposes and scales it, and the other convolves it."""
    for part in saved.observation:
        if len(part.shape) == 3 and part.dtype == "uint8" and (part.low, part.high) == ((0,), (255,)):
            raise UsageError(f"It observes an image, {part}. Only models of vectors and choices can be converted.")
    for part in group.observation:
        if part.is_image:
            advice = "" if part.path else " Give --env with --wrappers FlattenObservation."
            raise UsageError(f"It takes {part} as a vector, and here that is an image, for convolutions.{advice}")


def doubts_about_env(saved: Group, spaces: Spaces, env: str) -> Iterator[str]:
    """Yield the differences between the model's spaces and an env's that leave the weights' meaning as it is."""
    (group,) = spaces.groups
    theirs = {part.name: part for part in saved.observation}
    for part in group.observation:
        if group.frame_stack == 1 and not _same_bounds(theirs[part.name], part):
            yield (
                f"The model observed {describe_parts((theirs[part.name],))}, and {env} gives {part}. If a wrapper "
                "rescaled its observations, give that with --wrappers."
            )
    if group.masked:
        yield f"{env} gives action masks, which the model has never seen. Evaluation and training apply them."


# VecNormalize.


def last_observation(saved: SavedModel, group: Group, name: str = "_last_obs") -> Observation | None:
    """Return each part of an observation that was saved with the model, as `[envs, size]`, if it can be read."""
    value = saved.value(name)
    parts = value if isinstance(value, dict) else {"": value}
    if not all(isinstance(parts.get(part.name), np.ndarray) for part in group.observation):
        return None
    return {part.name: parts[part.name].reshape(-1, part.size) for part in group.observation}


def check_normalizer(normalizer: Normalizer, group: Group) -> None:
    """Refuse the statistics of other observations."""
    sizes = {part.name: part.size for part in group.observation if part.continuous}
    for key, moments in normalizer.observations.items():
        if sizes.get(key) != moments.mean.size:
            part = f" for {key!r}" if key else ""
            raise UsageError(
                f"It has statistics of {moments.mean.size} numbers{part}, but the model observes "
                f"{describe_parts(group.observation)}. Give the file that was saved with this model."
            )


def doubts_without_normalizer(saved: SavedModel, group: Group) -> Iterator[str]:
    """Refuse a model that was trained under a VecNormalize, and say so where the file leaves that open.

    PPO and A2C keep an original observation only under one. A replay algorithm always keeps it: under one it is the
    last observation before it was standardised, and otherwise it is the observation before the last.
    """
    reals = [part for part in group.observation if part.continuous]
    if not reals or saved.data.get("_last_original_obs") is None:
        return
    if saved.algorithm in ("PPO", "A2C") or _was_standardised(saved, group, reals):
        raise UsageError(f"It was trained under VecNormalize. {NORMALIZER_ADVICE}")
    yield (
        f"A file of {saved.algorithm} does not show whether it was trained under VecNormalize. If it was, its actions "
        "are wrong without --normalizer. If not, --no_normalizer says so."
    )


def _was_standardised(saved: SavedModel, group: Group, reals: list[Space]) -> bool:
    """Whether the last observation has another type than the original one, or has left the bounds which that keeps."""
    seen = last_observation(saved, group)
    original = last_observation(saved, group, "_last_original_obs")
    if seen is None or original is None:
        return False
    for part in reals:
        has_left = part.outside(seen[part.name]).any() and not part.outside(original[part.name]).any()
        if has_left or seen[part.name].dtype != original[part.name].dtype:
            return True
    return False


def doubts_about_normalizer(saved: SavedModel, group: Group, normalizer: Normalizer) -> Iterator[str]:
    """Say so if the model's last observations do not bear out that it was trained with these statistics."""
    seen = last_observation(saved, group)
    original = last_observation(saved, group, "_last_original_obs")
    if seen is None or not normalizer.observations:
        return
    if saved.data.get("_last_original_obs") is None:
        yield "The model was last trained without VecNormalize. Check that it needs --normalizer."
    elif original is not None and saved.algorithm not in ("PPO", "A2C"):
        for key, moments in normalizer.observations.items():
            expected = (original[key] - moments.mean) / np.sqrt(moments.variance)
            if np.abs(expected.clip(-normalizer.clip, normalizer.clip) - seen[key]).max() > STATISTICS_DRIFT:
                yield "These statistics do not give the model's last observation. Check that --normalizer is its own."
                return
