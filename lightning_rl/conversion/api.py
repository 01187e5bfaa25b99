"""`lightning_rl.convert`."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, Literal

import lightning as L
import numpy as np

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.checkpoints.format import CONVERTED, SECTION
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.conversion import spaces as saved_spaces
from lightning_rl.conversion.files import SavedModel, blaming, read_model, read_normalizer
from lightning_rl.conversion.models import Conversion, Source
from lightning_rl.conversion.settings import Settings
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.errors import UsageError
from lightning_rl.files import Location, PathLike
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State


def convert(
    source: PathLike,
    env: str | Callable[..., Any] | None = None,
    output: PathLike | None = None,
    normalizer: PathLike | Literal[False] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[str | dict[str, Any] | Callable[..., Any]] = (),
    max_episode_steps: int | None = None,
) -> dict[str, Any]:
    """Write a model of Stable-Baselines3 as a checkpoint that takes the same actions, and return a report.

    That library is not needed, and nothing in the files is run. Whatever does not carry over gets a warning.

    The critics, SAC's temperature, the scale of the rewards and the arguments carry over. These things differ when
    training goes on:

    - AdamW starts afresh. A replay algorithm begins with a handover of 1,000 updates, in which its own policy fills the
        replay.
    - A constant learning rate and a linear fall to 0 are recognised. Any other goes on at its last value, and a
        scheduled `clip_range` at its first.
    - A2C is a `PPO` that makes one update with each whole rollout, which gives A2C's gradient.
    - DQN explores at `exploration_final_eps` from the start.
    - Gaussian noise takes gSDE's place, of the size that gSDE's had at the last saved observations.
    - PPO's actor and critic each get a copy of the layers that they shared, and only the first two critics are kept.
    - SAC's log deviation is clipped at -10, not -20.
    - PPO's actions are in half-widths of the bounds. Where one is above 4, the actor's `lr` is multiplied by 4 over it.
    - With a `clip_obs` other than 10, or `norm_obs_keys` that leave a Box out, the statistics stay fixed.
    - In place of `clip_reward`, PPO clips rewards at 10 deviations, and the replay algorithms do not clip them.

    Args:
        source: The zip of a PPO, A2C, SAC, TD3, DDPG or DQN with an MlpPolicy or a MultiInputPolicy.
        env: The env that it was trained in, as a `RolloutDataModule` takes it. Its spaces are checked, and the
            checkpoint names it. Without one, the spaces are those in the file.
        output: Where the checkpoint goes; by default beside the zip. No file is replaced.
        normalizer: What `VecNormalize.save` wrote, or False to say that its observations were not normalised. The
            checkpoint holds the statistics, so the policy takes raw observations.
        env_kwargs: Keyword arguments for the env.
        wrappers: Those that it was trained under, as a `RolloutDataModule` takes them. For `VecFrameStack`, the error
            names those to give.
        max_episode_steps: Replaces the env's step limit.
    """
    target = _free_output(source, output)
    if env is None and (env_kwargs or wrappers or max_episode_steps):
        raise UsageError("env_kwargs, wrappers and max_episode_steps describe an env. Name it with --env.")
    saved = read_model(source)
    statistics = None if normalizer is None or normalizer is False else read_normalizer(normalizer)
    notes: list[str] = []
    with blaming(source):
        saved_group = saved_spaces.saved_group(saved)
        num_envs = Settings(saved).num_envs
        if normalizer is None:
            notes += saved_spaces.doubts_without_normalizer(saved, saved_group)
    if normalizer and statistics:
        with blaming(normalizer):
            saved_spaces.check_normalizer(statistics, saved_group)
            notes += saved_spaces.doubts_about_normalizer(saved, saved_group, statistics)

    data = None
    spaces = Spaces((saved_group,))
    if env is not None:
        data = RolloutDataModule(
            env, num_envs, env_kwargs=env_kwargs or None, wrappers=wrappers, max_episode_steps=max_episode_steps
        )
        spaces = data.spaces  # The env's own errors are not the file's.
    with blaming(source), isolated():
        if data is not None:
            spaces = saved_spaces.fitting_spaces(saved_group, spaces, data.maker.name)
            notes += saved_spaces.doubts_about_env(saved_group, data.spaces, data.maker.name)
        saved_spaces.refuse_images(saved_group, spaces.groups[0])
        conversion = Conversion(Source(saved, statistics, saved_group, spaces))
        model = conversion.model()
        training_return = _training_return(saved)
    notes += conversion.notes

    write_atomically(_checkpoint(model, data, saved.algorithm), target)
    for note in notes:
        warnings.warn(f"{Location(source).name}: {note}", stacklevel=2)
    return {
        "checkpoint": str(target),
        "converted_from": saved.algorithm,
        "model": model.describe(),
        "spaces": str(spaces),
        "env": data.maker.name if data else None,
        "num_envs": num_envs,
        "frames": model.frames,
        "updates": model.updates,
        "training_return": training_return,
        "notes": notes,
    }


def _free_output(source: PathLike, output: PathLike | None) -> Location:
    beside = Location(source).parent / f"{PurePath(Location(source).name).stem}.ckpt"
    target = beside if output is None else Location(output)
    if target.is_file() or (target.local is not None and target.local.exists()):
        raise UsageError(f"{target} exists already. Remove it, or name another file with --output.")
    return target


def _training_return(saved: SavedModel) -> float | None:
    """Return the mean over the last training episodes that the file records."""
    episodes = saved.value("ep_info_buffer")
    returns = [x["r"] for x in episodes if isinstance(x, dict)] if isinstance(episodes, list) else []
    return float(np.mean(returns)) if returns and np.isfinite(returns).all() else None


def _checkpoint(model: Algorithm, data: RolloutDataModule | None, algorithm: str) -> State:
    """Return what a run would save with its weights alone."""
    config = {"model": model.describe()} | ({"data": data.describe()} if data else {})
    section = model.description() | {"data": data.identity() if data else {}, "config": config, CONVERTED: algorithm}
    return {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": L.__version__,
        "state_dict": model.state_dict(),
        SECTION: section,
    }
