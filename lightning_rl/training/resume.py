"""A run's state beyond weights and optimiser: saving it from every rank, and going on from it."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning_rl.arguments import argument_defaults, to_plain, unsaved
from lightning_rl.data.stream import Stream
from lightning_rl.errors import UsageError
from lightning_rl.seeding import global_state


def gather_state(
    stream: Stream, carry: Mapping[str, Any], random_state: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the state of all ranks. Every rank calls this."""
    own = {
        "stream": stream.state_dict(),
        "carry": {name: value.cpu() for name, value in carry.items()},
        "random": random_state or global_state(),
    }
    return {"seed": stream.run.seed, "num_envs": stream.run.num_envs, "ranks": stream.run.world.gather(own)}


def own_state(saved: Mapping[str, Any], stream: Stream) -> dict[str, Any] | None:
    """Return this rank's part of `gather_state`, or None with a warning if the run is now laid out differently."""
    run = stream.run
    then, now = (len(saved["ranks"]), saved["num_envs"], saved["seed"]), (run.world.size, run.num_envs, run.seed)
    if then == now:
        return saved["ranks"][run.world.rank]
    if run.world.rank == 0:
        warnings.warn(
            f"The run had (devices, num_envs, seed) = {then} and now has {now}. Weights, optimiser, normalisers and "
            "schedules go on exactly. Episodes and random streams start afresh, and a rollout in progress is dropped.",
            stacklevel=1,
        )
    return None


def check_same_model(model: Any, section: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Refuse to resume with another algorithm, other spaces, or arguments that change the networks."""
    saved, now = section["model"], model.describe()
    alone = "To start from its weights alone, use initial_weights."
    if saved["class_path"] != now["class_path"]:
        raise UsageError(f"The checkpoint is of {saved['class_path']}, not {now['class_path']}. {alone}")
    if section["spaces"] != model.spaces.to_dict():
        then = type(model.spaces).from_dict(section["spaces"])
        raise UsageError(f"The checkpoint has {then}, but the data has {model.spaces}. {alone}")
    defaults = to_plain(argument_defaults(type(model)))
    before, after = defaults | saved["init_args"], defaults | now["init_args"]
    changed = [
        name for name in after if before.get(name) != after[name] and not unsaved([before.get(name), after[name]])
    ]
    shapes = ({name: value.shape for name, value in state.items()} for state in (weights, model.state_dict()))
    fixed = [name for name in changed if name in model.fixed_arguments]
    if fixed or next(shapes) != next(shapes):
        raise UsageError(
            f"{', '.join(fixed or changed) or 'The networks'} cannot change when a run is resumed, as its saved state "
            f"depends on it. {alone}"
        )
