"""What the run's callbacks share."""

from typing import TYPE_CHECKING, Any, TypeVar

import lightning as L

from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.training.loop import Stream

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

C = TypeVar("C", bound=L.Callback)


class RunCallback(L.Callback):
    """A callback for one `fit` of one model. The algorithm makes new ones for each."""

    def __init__(self, trainer: L.Trainer, model: "Algorithm") -> None:
        self.trainer: Any = trainer  # Many of a Trainer's attributes are missing from its type.
        self.model = model
        self.data: ExperienceDataModule = trainer.datamodule  # type: ignore[attr-defined]

    @property
    def stream(self) -> Stream:
        """The stream of the run, once it has started."""
        assert self.data.stream is not None
        return self.data.stream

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


def find_callback(trainer: L.Trainer, kind: type[C]) -> C | None:
    """Return the Trainer's first callback of a kind, if it has one."""
    return next((each for each in trainer.callbacks if isinstance(each, kind)), None)  # type: ignore[attr-defined]


def the_callback(trainer: L.Trainer, kind: type[C]) -> C:
    """Return one of the callbacks that every run has."""
    found = find_callback(trainer, kind)
    assert found is not None
    return found
