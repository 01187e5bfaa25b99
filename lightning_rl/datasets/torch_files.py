"""Files of `torch.save`, opened weights-only. Only reading one of these loads torch."""

import importlib
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions


def is_torch_file(path: Path) -> bool:
    """Whether a file is an archive of `torch.save`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def load_tensors(path: Path, options: ReadOptions) -> object:
    """Return a file's content with its tensors as arrays, which are mapped from it."""
    torch = importlib.import_module("torch")
    with zipfile.ZipFile(path) as archive:
        options.check_size(sum(member.file_size for member in archive.infolist()))
    seen: dict[int, object] = {}

    def converted(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            is_dict = isinstance(value, Mapping)
            seen[id(value)] = {x: converted(value[x]) for x in value} if is_dict else list(map(converted, value))
        return seen.get(id(value), value)

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if isinstance(content, Mapping) and "state_dict" in content:
            raise Unreadable("it is a checkpoint, not a log")
        return converted(content)
    except pickle.UnpicklingError:
        raise Unreadable(
            "it holds more than tensors and plain containers, and nothing else is opened. Save a dict of tensors, "
            "such as a TensorDict's to_dict()"
        ) from None
    except (RuntimeError, TypeError, ValueError, EOFError, LookupError) as error:
        raise Unreadable(f"its tensors cannot be read ({error})") from None
