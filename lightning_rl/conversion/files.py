"""Reading a model's zip and a VecNormalize pickle.

The zip holds state dicts, and the model's attributes as JSON. An attribute that JSON cannot hold is a pickle there,
with the text of its own attributes beside it. Such a pickle only ever meets the restricted reader, which calls nothing.
"""

import base64
import io
import json
import pickle
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.formats.pickles import loads_plain
from lightning_rl.errors import UsageError, check_number
from lightning_rl.files import Location, PathLike
from lightning_rl.foreign_files import holds_sb3_model
from lightning_rl.memory import require_memory

PICKLE = ":serialized:"
CONVERTED_KINDS = "PPO, A2C, SAC, TD3, DDPG and DQN with an MlpPolicy or a MultiInputPolicy can be converted"
POLICY_MODULE = re.compile(r"stable_baselines3\.(common|ppo|a2c|sac|td3|ddpg|dqn)\.policies")
PLAIN_EXTRACTOR = re.compile(r"stable_baselines3\.common\.torch_layers\.(Flatten|Combined)Extractor")
DAMAGE = (
    *(Unreadable, zipfile.BadZipFile, zlib.error, pickle.PickleError, EOFError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
)


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Put a file's name before a refusal, and refuse the file if it does not hold what its format promises."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UsageError(f"{path} is cut off or damaged ({cause[:100]}). Copy or save it again.") from error


def class_name(text: object) -> str:
    """Return the import path in a class's text, such as "<class 'torch.nn.ReLU'>". Other text is only shortened."""
    found = re.fullmatch(r"<class '([\w.<>]+)'>", str(text))
    return found[1][:80] if found else repr(str(text)[:80])


@dataclass(frozen=True)
class SavedModel:
    """What a zip holds.

    Attributes:
        data: The model's attributes.
        weights: The state dict of its policy, critics included.
        variables: Its other tensors, such as SAC's temperature.
        last_rate: The optimiser's learning rate when it was saved, if that can be read.
    """

    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]
    last_rate: float | None

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        """The policy's arguments. Classes and functions are text."""
        return self.data.get("policy_kwargs") or {}

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that wrote it. The file has only that of the policy's module."""
        if "cg_max_steps" in self.data:
            return "TRPO"
        module = str(self.data["policy_class"]["__module__"])
        found = POLICY_MODULE.fullmatch(module)
        if not found:
            return f"a policy class from {module[:80]!r}"
        if found[1] in ("common", "ppo", "a2c"):
            return "PPO" if "n_epochs" in self.data or "clip_range" in self.data else "A2C"
        if found[1] in ("td3", "ddpg"):  # DDPG there is TD3 with all three of its additions turned off.
            has_twin = "critic.qf1.0.weight" in self.weights
            is_plain = self.data.get("policy_delay", 1) == 1 and not self.data.get("target_noise_clip")
            return "DDPG" if is_plain and not has_twin else "TD3"
        return found[1].upper()

    def value(self, name: str) -> Any:
        """Return an attribute as plain data, or None. An object gives its own attributes, or else its arguments."""
        if (content := self._pickle(name)) is None:
            return self.data.get(name)
        with suppress(Unreadable):
            return loads_plain(content, skip_calls=True)
        return None

    def attributes(self, name: str) -> dict[str, Any]:
        """Return the attributes of an object. Where its pickle does not give them, the text beside it serves."""
        return next((each for each in (self.value(name), self.data.get(name)) if isinstance(each, dict)), {})

    def numbers_in(self, name: str) -> set[float]:
        """Return a setting that is a number, or the positive floats within one that is a function."""
        if isinstance(number := self.value(name), int | float | np.number):
            return {float(number)}
        with suppress(ValueError):
            opcodes = pickletools.genops(self._pickle(name) or b"")
            return {argument for _, argument, _ in opcodes if isinstance(argument, float) and argument > 0}
        return set()

    def _pickle(self, name: str) -> bytes | None:
        entry = self.data.get(name)
        if not (isinstance(entry, dict) and PICKLE in entry):
            return None
        with suppress(ValueError):
            return base64.b64decode(entry[PICKLE])
        return b""


def read_model(path: PathLike) -> SavedModel:
    """Open a zip, and refuse it unless its policy consists of fully connected layers of Stable-Baselines3's own."""
    _require_file(path, "Name the zip that model.save wrote.")
    with blaming(path), Location(path).reading() as local:
        with local.open("rb") as file:
            if file.read(2) != b"PK":
                raise UsageError("It is not a zip. Name the one that model.save wrote.")
        with zipfile.ZipFile(local) as archive:
            saved = _read_archive(archive)
        _check_policy(saved)
    return saved


def _require_file(path: PathLike, advice: str) -> None:
    if not Location(path).is_file():
        raise UsageError(f"There is no file at {path}. {advice}")


def _read_archive(archive: zipfile.ZipFile) -> SavedModel:
    names = archive.namelist()
    if "parameter_list" in names:
        raise UsageError("It is a model of the TensorFlow Stable Baselines. Only Stable-Baselines3's can be converted.")
    if not holds_sb3_model(archive):
        raise UsageError(
            "It is not a model of Stable-Baselines3. Name the zip that model.save wrote. A lightning_rl checkpoint "
            "needs no converting."
        )
    advice = "Convert it on a larger machine."
    require_memory(2 * sum(member.file_size for member in archive.infolist()), "Unpacking it", advice)
    weights = _read_tensors(archive, "policy.pth")
    require_memory(32 * sum(values.numel() for values in weights.values()), "Converting it", advice)
    variables = {}
    for name in {"pytorch_variables.pth", "tensors.pth"} & set(names):  # The second is the name before release 0.9.
        variables = _read_tensors(archive, name)
    last_rate = None
    for name in {"policy.optimizer.pth", "actor.optimizer.pth"} & set(names):
        with suppress(*DAMAGE):  # A schedule may have left a number of numpy's there, which torch does not open.
            last_rate = float(_read_tensors(archive, name)["param_groups"][0]["lr"])
    return SavedModel(json.loads(archive.read("data")), dict(weights), variables, last_rate)


def _read_tensors(archive: zipfile.ZipFile, name: str) -> Any:
    try:
        return torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(f"Its {name} holds objects other than tensors, and was not opened.") from None


def _check_policy(saved: SavedModel) -> None:
    if saved.algorithm not in ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN"):
        raise UsageError(f"It was trained with {saved.algorithm}. Only {CONVERTED_KINDS}.")
    extractor = saved.policy_kwargs.get("features_extractor_class")
    if extractor and not PLAIN_EXTRACTOR.fullmatch(class_name(extractor)):
        raise UsageError(f"It has the features extractor {class_name(extractor)}. Only {CONVERTED_KINDS}.")
    if saved.policy_kwargs.get("sde_net_arch") is not None:
        raise UsageError("It has an sde_net_arch, which cannot be converted. Train it again without one.")
    for name, values in saved.weights.items():
        if "features_extractor" in name:
            raise UsageError(f"It has a CnnPolicy, or other layers for images. Only {CONVERTED_KINDS}.")
        if not values.isfinite().all():
            raise UsageError(f"Its weights in {name[:80]!r} are not finite. Convert an earlier save of the model.")


@dataclass(frozen=True)
class Moments:
    """Flat running statistics. The variance includes VecNormalize's `epsilon`."""

    mean: np.ndarray
    variance: np.ndarray
    count: int


@dataclass(frozen=True)
class Normalizer:
    """What a VecNormalize did to observations and rewards.

    Attributes:
        observations: The statistics of each part that it standardised, by the part's key, or "" for a whole one.
        clip: The most deviations that a standardised number may be from 0.
        returns: Those of the discounted return, if rewards were divided by its deviation.
    """

    observations: dict[str, Moments]
    clip: float
    returns: Moments | None


def read_normalizer(path: PathLike) -> Normalizer:
    """Open what `VecNormalize.save` wrote."""
    advice = "Name the file that VecNormalize.save wrote."
    _require_file(path, advice)
    with blaming(path), Location(path).reading() as local:
        require_memory(2 * local.stat().st_size, "Reading it", advice)
        content = local.read_bytes()
        state = loads_plain(content, skip_calls=True) if content.startswith(b"\x80") else None
        if not (isinstance(state, dict) and {"norm_obs", "clip_obs", "epsilon"} <= state.keys()):
            raise UsageError(f"It does not hold a VecNormalize. {advice}")
        epsilon = check_number("epsilon", state["epsilon"], 0)
        parts = {}
        if state["norm_obs"]:
            statistics = state["obs_rms"]
            is_whole = isinstance(statistics.get("var"), np.ndarray | np.number)
            keys = state.get("norm_obs_keys") or statistics
            parts = {"": statistics} if is_whole else {key: statistics[key] for key in keys}
        if not state["clip_obs"] > 0:
            raise UsageError(f"Its clip_obs is {state['clip_obs']}, which leaves the policy nothing to see.")
        returns = _moments(state["ret_rms"], epsilon) if state["norm_reward"] else None
        return Normalizer({key: _moments(x, epsilon) for key, x in parts.items()}, float(state["clip_obs"]), returns)


def _moments(state: dict[str, Any], epsilon: float) -> Moments:
    mean = np.asarray(state["mean"], float).ravel()
    variance = np.asarray(state["var"], float).reshape(-1) + epsilon
    if not (mean.shape == variance.shape and np.isfinite([mean, variance]).all() and (variance > 0).all()):
        raise UsageError("Its statistics are not finite, or have no spread. Use an earlier save of them.")
    return Moments(mean, variance, round(state["count"]))
