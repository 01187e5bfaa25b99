"""Recognising a model of Stable-Baselines3, which only `convert` opens."""

import shlex
import zipfile

from lightning_rl.files import PathLike


def holds_sb3_model(archive: zipfile.ZipFile) -> bool:
    """Whether an archive is what a model's `save` writes there."""
    return {"data", "policy.pth"} <= set(archive.namelist())


def conversion_advice(path: PathLike) -> str:
    """Return the sentence that tells how to make a checkpoint of such a file."""
    name = str(path)
    argument = shlex.quote(f"./{name}" if name.startswith("-") else name)
    return f"Run `lightning-rl convert {argument} --env ENV` with the env that it was trained in, to get a checkpoint."
