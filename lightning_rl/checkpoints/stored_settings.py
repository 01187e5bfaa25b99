"""Giving a model the settings of the run that it resumes or starts from, for the arguments that are left unset."""

import copy
import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Self, cast

import lightning as L
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_rl.arguments import (
    DEFAULTS,
    FOR_NONE,
    Configurable,
    Restorable,
    argument_defaults,
    class_path,
    find_class,
    from_plain,
    is_ours,
    to_plain,
    unsaved,
)
from lightning_rl.checkpoints.comparing import attributes_of, differing
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.guards import refuse_other_classes
from lightning_rl.checkpoints.initial_weights import fresh_networks
from lightning_rl.checkpoints.migrations import spelled_out, with_earlier_defaults
from lightning_rl.checkpoints.models import check_shapes
from lightning_rl.checkpoints.protocols import Model
from lightning_rl.errors import UsageError
from lightning_rl.files import PathLike
from lightning_rl.networks import Network
from lightning_rl.networks.given import Body, as_network, copy_modules
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

# The arguments that say how a run starts and what it does on this machine. Only a resume takes them.
OF_THE_RUN = ("initial_weights", "compile", "replay_storage", "replay_folder")
# What an actor's weights depend on, beside its network and the scaling of its observations.
OF_THE_ACTOR = ("encoder", "distribution", "context_length", "dueling", "share_parameters", "agent_ids")
# What a critic's weights depend on, beside its network.
OF_THE_CRITIC = (
    *("critic_head", "critic_view", "atoms", "value_range"),
    *("normalize_rewards", "center_rewards", "normalize_values"),
)
CRITICS = {"critic", "critics"}


class RestorableModule(L.LightningModule, Restorable, ABC):
    """A model that can take a stored run's settings after it was made, since a Trainer names the checkpoint only then.

    Its constructor still decides what they mean. It makes two twins, one with the present arguments and one with the
    stored ones, and the model takes the attributes in which those differ. All else stays as the user left it.
    """

    spaces: Spaces
    initial_weights: str | dict[str, str] | None

    @abstractmethod
    def build(self, spaces: Spaces) -> Self:
        """Make the networks."""

    @property
    @abstractmethod
    def built(self) -> bool:
        """Whether the networks exist."""

    def choose_network(self, name: str, network: Body | None, default: Network) -> Network:
        """Return the recipe for what was given as `name`, or the default, which a checkpoint then records."""
        return as_network(name, self.or_default(name, network, default))

    # Resuming, and evaluating a checkpoint.

    def take_run_settings(self, checkpoint: State, path: PathLike, resuming: bool) -> None:
        """Take the unset arguments from a checkpoint that the Trainer is about to load."""
        described = checkpoint[SECTION]["model"]
        keep = [name for name in OF_THE_RUN if not resuming or unsaved(described["init_args"].get(name))]
        self.take_settings(described, keep)
        self._report(checkpoint, path)

    def take_defaults(self, stored: State) -> None:
        """Take the unset arguments from a description, but let those of `initial_weights` win later."""
        self.take_settings(stored)
        for part in (self, *self.arguments.values()):
            if isinstance(part, RestorableModule):
                part._construction.is_stored = False

    def take_settings(self, stored: State, keep: Collection[str] = ()) -> None:
        """Take the unset arguments from a description. One of another algorithm is ignored.

        Args:
            stored: Without a "class_path" it counts as one of this class. What it lacks gets the `EARLIER_DEFAULTS`.
            keep: Further arguments that stay as they are.
        """
        self.take_over_attributes()
        if (own := self._as_own(stored)) is not None:
            self._take_own(own, keep, stored)

    def _take_own(self, own: State, keep: Collection[str], stored: State) -> None:
        """Take the unset arguments from a description of this class, which was made from `stored`."""
        self._construction.is_stored = True
        unset = self._unset_part(stored, keep)
        if unset == self._unset_part(self.describe(), keep):
            return
        refuse_other_classes(unset)
        with isolated(0):
            twin = self.remade(own, keep)
        if twin.describe() != self.describe():
            self._take_attributes(twin)
        vars(self).update(arguments=twin.arguments, _construction=twin._construction)

    def _unset_part(self, described: State, keep: Collection[str]) -> list[State]:
        left_out = {*self.given_arguments(), *keep}
        arguments = {name: value for name, value in described["init_args"].items() if name not in left_out}
        return [arguments, described.get(DEFAULTS, {})]

    def _as_own(self, stored: State) -> State | None:
        """Return a description as this class takes it, or None if it is of another algorithm."""
        cls = type(self)
        if stored.get("class_path") in (None, class_path(cls)):
            return with_earlier_defaults(stored, cls)
        theirs = find_class(stored["class_path"], RestorableModule)  # type: ignore[type-abstract]
        algorithm = _library_class(cls)
        if theirs is None or _library_class(theirs) is not algorithm or inspect.isabstract(algorithm):
            return None
        stored = with_earlier_defaults(stored, theirs)
        return self._described_by(stored["init_args"], stored.get(DEFAULTS, {}))

    def _described_by(self, values: State, defaults: State) -> State:
        """Describe this class by another's arguments. Those that it may not be given stand in for defaults."""
        own = {name: value for name, value in values.items() if name in self.arguments}
        inner = {name: value for name, value in _usable(values).items() if name not in own}
        networks = {name + FOR_NONE: value for name, value in inner.items() if isinstance(value, dict)}
        return {"init_args": own, DEFAULTS: defaults | inner | networks}

    def _take_attributes(self, twin: Self) -> None:
        """Take what the constructor made differently for `twin`, unless that would drop the user's work."""
        with isolated(0), warnings.catch_warnings(action="ignore"):
            replica = self.replica()
        changed = differing(replica, twin)
        own = attributes_of(self)
        new = attributes_of(twin)
        modules = {name for name in changed if isinstance(own.get(name), nn.Module | nn.Parameter)}
        if self.built:
            lost = differing(_built_copy(replica, self.spaces), _built_copy(twin, self.spaces)) - (changed - modules)
        else:
            lost = differing(self, replica, modules)
        if lost:
            raise self._refusal(twin)
        # Whatever is taken refers to this model and to its modules, where it referred to the twin's.
        in_place = {id(new[name]): own[name] for name in own.keys() & new.keys() - changed if _is_module(new[name])}
        in_place |= {id(given): given for given in twin.arguments.values() if _is_module(given)} | {id(twin): self}
        buffers = dict(twin.named_buffers(recurse=False))
        for name in sorted(changed):
            if name in buffers:
                self.register_buffer(name, new[name])
            elif name in new:
                setattr(self, name, copy.deepcopy(new[name], in_place))
            elif name in own:
                delattr(self, name)
        self.forget_assignments()

    def _refusal(self, twin: Self) -> UsageError:
        present = to_plain(self.arguments)
        wanted = {name: twin.arguments[name] for name, x in to_plain(twin.arguments).items() if x != present.get(name)}
        advice = f"Give it {as_call(wanted)}, or pass" if wanted else "Pass"
        return UsageError(
            f"This {type(self).__name__} already has networks, and the stored run's settings would replace them. "
            f"{advice} a model whose networks have not been built or changed."
        )

    def _report(self, checkpoint: State, path: PathLike) -> None:
        """Say what was taken. Networks are about to be built from it, so the file must also hold what it declares."""
        if taken := self.unusual_arguments():
            check_shapes(checkpoint)
            rank_zero_info(f"Unset arguments come from {path}: {as_call(taken)}.")

    # Starting from weights.

    def take_initial_settings(self, spaces: Spaces) -> None:
        """Take unset arguments from `initial_weights`, unless the model has its networks or a stored run's settings."""
        if not self.initial_weights or self.built or self._construction.is_stored:
            return
        self.take_over_attributes()
        source = self.initial_weights
        path = next(iter(source.values())) if isinstance(source, Mapping) else source
        checkpoint = read_checkpoint(path)
        settings = self._settings_for(checkpoint, spaces, isinstance(source, Mapping))
        had_limit = getattr(self, "cost_limit", None) is not None
        self._take_own(settings, OF_THE_RUN, settings)
        cost = checkpoint[SECTION]["spaces"].get("cost", "")
        if not had_limit and getattr(self, "cost_limit", None) is not None and cost != spaces.cost:
            raise UsageError(
                f"The cost_limit in {path} is for the cost {cost!r}, which this data does not have. Give the "
                "DataModule that cost, or set cost_limit: to a number for another cost, or to None."
            )
        self._report(checkpoint, path)

    def could_start_from(self, checkpoint: State) -> bool:
        """Whether a new model with the arguments that were set for this one could have it as `initial_weights`."""
        if fresh_networks(cast(Model, self), checkpoint) is not None:
            return True
        trial = self._trial(self._settings_for(checkpoint, self.spaces), self.spaces)
        return trial is not None and fresh_networks(trial, checkpoint) is not None

    def _settings_for(self, checkpoint: State, spaces: Spaces, actors_only: bool = False) -> State:
        """Return all of this algorithm's settings in a checkpoint, or those of another that the weights depend on."""
        section = checkpoint[SECTION]
        described = section["model"]
        if isinstance(clients := described["init_args"].get("algorithm"), dict) and "init_args" in clients:
            described = clients
        own = None if actors_only else self._as_own(described)
        if own is not None:
            return {"init_args": _usable(own["init_args"]), DEFAULTS: own.get(DEFAULTS, {})}
        values = spelled_out(described)["init_args"]
        theirs = _policy_network(values)
        ours = _policy_network(self._construction.usual | self._defaults)
        scaling = next(filter(None, section["observation_scalings"]), None)
        actor: State = {"observation_scaling": scaling} if scaling else {}
        if theirs is None or ours is None:
            return self._described_by(actor, {})
        actor |= _usable({ours: values[theirs]} | {name: values[name] for name in OF_THE_ACTOR if name in values})
        of_the_critic = (*OF_THE_CRITIC, "critic") if theirs == ours == "actor" else OF_THE_CRITIC
        critic = _usable({name: values[name] for name in of_the_critic if name in values})
        with_critics = self._described_by(actor | critic, {})
        if critic and not actors_only and _critics_carry_over(self._trial(with_critics, spaces), checkpoint):
            return with_critics
        return self._described_by(actor, {})

    def _trial(self, stored: State, spaces: Spaces) -> Any:
        """Return a built twin with these settings, or None if they do not go with the user's."""
        with suppress(Exception), isolated(), warnings.catch_warnings(action="ignore"):
            return _built_copy(self.remade(stored, OF_THE_RUN), spaces)
        return None


def _library_class(cls: type) -> type:
    return next(filter(is_ours, cls.__mro__))


def _is_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def _built_copy(model: RestorableModule, spaces: Spaces) -> RestorableModule:
    """Build a copy, as the modules that the user gave are shared with the model itself."""
    with isolated(0), warnings.catch_warnings(action="ignore"):
        return copy_modules(model).build(spaces)


def _usable(values: State) -> State:
    """Leave out what cannot be made from a checkpoint: plain modules, secrets, and classes that are not imported."""
    refuse_other_classes(list(values.values()))
    usable = {}
    for name, value in values.items():
        with suppress(UsageError):
            from_plain(value, name)
            usable[name] = value
    return usable


def _policy_network(arguments: Collection[str]) -> str | None:
    """Name the argument whose network acts. DQN and its kin act by their critic."""
    return next((name for name in ("actor", "critic") if name in arguments), None)


def _critics_carry_over(model: Model | None, checkpoint: State) -> bool:
    fresh = None if model is None else fresh_networks(model, checkpoint)
    if model is None or fresh is None or CRITICS.intersection(fresh):
        return False
    ours, theirs = ({name.partition(".")[0] for name in x} for x in (model.state_dict(), checkpoint["state_dict"]))
    return CRITICS & ours == CRITICS & theirs


def as_call(arguments: Mapping[str, object]) -> str:
    """Write arguments as a constructor takes them."""
    return ", ".join(f"{name}={_as_text(value)}" for name, value in arguments.items())


def _as_text(value: object) -> str:
    if not isinstance(value, Configurable):
        return repr(to_plain(value))
    usual = to_plain(argument_defaults(type(value)))
    own = {name: x for name, x in value.arguments.items() if to_plain(x) != usual[name]}
    return f"{type(value).__name__}({as_call(own)})"
