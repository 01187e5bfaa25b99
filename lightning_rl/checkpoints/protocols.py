"""What saving and loading need of a model and of its data."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self, runtime_checkable

from torch import nn

from lightning_rl.distributed import World
from lightning_rl.policy import Actors, Policy
from lightning_rl.spaces import Spaces
from lightning_rl.state import State


class Model(Protocol):
    """An `Algorithm` whose networks are built."""

    actors: Actors
    spaces: Spaces
    fixed_arguments: tuple[str, ...]
    group_arguments: tuple[str, ...]

    def build(self, spaces: Spaces) -> Self: ...

    def describe(self) -> State: ...

    def take_settings(self, stored: State) -> None: ...

    def could_start_from(self, checkpoint: State) -> bool: ...

    def policy(self, deterministic: bool = True) -> Policy: ...

    def state_dict(self) -> dict[str, Any]: ...

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...


class TrainedModel(Model, Protocol):
    """One that a Trainer is attached to."""

    lr: float
    frames: int
    updates: int
    data_identity: State | None

    @property
    def trainer(self) -> Any: ...

    @property
    def optimizer_choice(self) -> Any: ...

    def get_parameter(self, target: str) -> nn.Parameter: ...

    def description(self) -> State: ...

    def run_config(self, trainer: Any) -> State: ...

    def accept_checkpoint(self, checkpoint: State) -> None: ...


@runtime_checkable
class HasQCritics(Protocol):
    """A model whose critics take the action as an input, with a list of them for each group."""

    q_critics: Sequence[Any]


@runtime_checkable
class Data(Protocol):
    """One of the library's DataModules."""

    fixed_arguments: tuple[str, ...]
    world: World

    def describe(self) -> State: ...

    def identity(self) -> State: ...
