"""Finding a run again when SLURM starts its job anew."""

import functools
import os
import re
import zlib
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_rl.arguments import Restorable, class_path, to_plain
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.protocols import Model
from lightning_rl.checkpoints.resume import changed_arguments
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.networks.given import copy_modules
from lightning_rl.run_layout import CHECKPOINTS, CONFIG, LAST


class Job:
    """One `fit` of a SLURM job. When it is stopped, it leaves a note in the root that says where its folder is.

    Lightning alone would resume the root's newest `hpc_ckpt_N.ckpt`, whoever wrote it and whatever was saved since.

    Attributes:
        key: The same at each start of this `fit` in this job, and different for all others.
    """

    def __init__(self, trainer: Any) -> None:
        self.model: Model = trainer.lightning_module
        self.root = Location(trainer.default_root_dir).resolve()
        self._data = trainer.datamodule.describe()["init_args"]
        self._data.pop("total_frames", None)
        seed = os.environ.get("PL_GLOBAL_SEED")
        settings = zlib.crc32(repr([_as_set(self.model), self._data, seed]).encode())
        self.key = f"{os.environ.get('SLURM_JOB_ID')}-{settings:08x}"
        self._note = self.root / f".requeue-{self.key}"

    @classmethod
    def of(cls, trainer: Any) -> "Job | None":
        """Return the job that the Trainer is about to fit in, if there is one."""
        return cls(trainer) if trainer.state.fn == "fit" and SLURMEnvironment.detect() else None

    def note_folder(self, folder: Location) -> None:
        """Say where the next start finds the run."""
        write_atomically(str(folder), self._note)

    @property
    def last(self) -> Location | None:
        """The place of last.ckpt in the folder that an earlier start had."""
        if not self._note.is_file():
            return None
        folder = Location(self._note.read_bytes().decode())
        return folder / CHECKPOINTS / LAST if (folder / CONFIG).is_file() else None

    @functools.cached_property
    def newest_save(self) -> str | None:
        """What this start goes on from. last.ckpt is written before each of Lightning's files, and after them."""
        if (last := self.last) is not None and last.is_file():
            return str(last)
        if own := self.lightnings_files():
            return str(own[-1])
        if others := self._hpc_files():
            rank_zero_info(f"{others[-1]} is of another job or run, so a new run starts. To resume it, give ckpt_path.")
        return None

    def lightnings_files(self) -> list[Location]:
        """Return those that Lightning wrote when it requeued this job, the newest last."""
        return [file for file in self._hpc_files() if self._is_own(file)]

    def forget(self) -> None:
        """End the job's claim on a run that is complete."""
        self._note.remove()

    def _hpc_files(self) -> list[Location]:
        files = [file for file in self.root.children() if re.fullmatch(r"hpc_ckpt_[0-9]+\.ckpt", file.name)]
        return sorted(files, key=lambda file: (len(file.name), file.name))

    def _is_own(self, file: Location) -> bool:
        try:
            section = read_checkpoint(file)[SECTION]
        except UsageError:
            return False
        if "job" in section:
            return section["job"] == self.key
        # A file that names no job is known by its settings.
        env = section["config"].get("data", {}).get("init_args", {}).get("env")
        same_class = section["model"]["class_path"] == self.model.describe()["class_path"]
        if not same_class or env != self._data.get("env"):
            return False
        earlier = copy_modules(self.model)
        try:
            earlier.take_settings({"init_args": {}})  # As the release that wrote the file would have made it.
        except UsageError:
            return False
        return not changed_arguments(earlier, section)


def _as_set(model: Any) -> object:
    """Return a model as what the user set for it, which stays the same when a default changes."""
    given = model.given_arguments()
    plain = to_plain(given) | {name: _as_set(part) for name, part in given.items() if isinstance(part, Restorable)}
    return [class_path(type(model)), sorted(plain.items())]
