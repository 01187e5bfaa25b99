"""What the run's callbacks share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import lightning as L
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_rl.compile.parts import CompiledParts, Part
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import Limits
from lightning_rl.data.streams import Stream
from lightning_rl.distributed import World
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.training.loop import Loop, Plan
from lightning_rl.training.metrics import MetricMeans
from lightning_rl.training.optimizers import Optimizers
from lightning_rl.training.update import Update

C = TypeVar("C", bound=L.Callback)
HOOKS = ("setup", "teardown", *(name for name in vars(L.Callback) if name.startswith("on_")))


class Model(Protocol):
    """What the callbacks need of an algorithm beside its being a `LightningModule`. `Algorithm` documents these."""

    lr: float
    updates: int
    spaces: Spaces
    loop: Loop
    compiled_parts: CompiledParts
    metrics: MetricMeans
    updater: Update
    optimizer_choice: Optimizers

    def describe(self) -> dict[str, Any]: ...

    def run_config(self, trainer: L.Trainer) -> dict[str, Any]: ...

    def take_over_attributes(self) -> None: ...

    def forget_assignments(self) -> None: ...

    def build_for(self, data: ExperienceDataModule, stage: str) -> None: ...

    def plan(self, data: ExperienceDataModule, limits: Limits) -> Plan | None: ...

    def start_afresh(self) -> None: ...

    def start(self, data: ExperienceDataModule, limits: Limits) -> Loop: ...

    def choose_compiling(self, limits: Limits) -> None: ...

    def keep_compiling(self, parts: Sequence[Part]) -> None: ...

    def record(self, values: Mapping[str, Tensor | float]) -> None: ...

    def check_finite(self, value: float) -> None: ...

    def counters(self) -> State: ...

    def load_counters(self, counters: State) -> None: ...

    def rank_state(self) -> State: ...

    def load_rank_state(self, state: State) -> None: ...

    def replay_state(self) -> State | None: ...

    def load_replay_state(self, states: Sequence[State], world: World) -> bool: ...


class RunCallback(L.Callback):
    """A callback for one `fit` of one model. The algorithm makes new ones for each."""

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        self.trainer: Any = trainer  # Many of a Trainer's attributes are missing from its type.
        self.model = model
        self.data: ExperienceDataModule = trainer.datamodule  # type: ignore[attr-defined]

    @property
    def stream(self) -> Stream:
        """The stream of the run, once it has started."""
        return self.model.loop.stream

    @property
    def fitting(self) -> bool:
        """Whether the Trainer is in `fit`. The callbacks stay with it for `validate`, `test` and `predict`."""
        return self.trainer.state.fn == "fit"

    def close(self) -> None:
        """Undo whatever was set up for the run, however it ended."""

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.close()


class RunCallbacks(L.Callback):
    """The run's callbacks as one, whose hooks call those members that override them, in their order.

    Lightning calls and profiles every hook of every callback, also those that do nothing.
    """

    def __init__(self, members: Sequence[RunCallback]) -> None:
        self.members = members
        # They make a compiled step, so none of them stands in its way. See `hooks.py`.
        self.compile_safe = True
        self.every_update = False
        for hook in HOOKS:
            if overridden := [getattr(member, hook) for member in members if is_overridden(hook, member)]:
                setattr(self, hook, partial(_call_each, overridden))

    def close(self) -> None:
        """Close all members."""
        for member in self.members:
            member.close()


def _call_each(hooks: Sequence[Callable[..., None]], *args: object, **kwargs: object) -> None:
    for hook in hooks:
        hook(*args, **kwargs)


def find_callback(trainer: L.Trainer, kind: type[C]) -> C | None:
    """Return the first callback of a kind, among the Trainer's and the run's own, if there is one."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, kind):
            return callback
        if isinstance(callback, RunCallbacks):
            for member in callback.members:
                if isinstance(member, kind):
                    return member
    return None


def the_callback(trainer: L.Trainer, kind: type[C]) -> C:
    """Return one of the callbacks that every run has."""
    found = find_callback(trainer, kind)
    assert found is not None
    return found
