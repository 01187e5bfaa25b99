"""Actors, the part of a model that turns observations into actions, and driving them through episodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.arguments import to_plain
from lightning_rl.distributed import World
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.networks.distributions import Beta, Distribution, Normal, by_choice, over_actions
from lightning_rl.networks.encoder import Encoder, Inputs, Scaling
from lightning_rl.networks.given import Body, copy_modules
from lightning_rl.networks.modes import is_frozen
from lightning_rl.networks.tower import Tower, build_tower
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, as_tensors, move, nest

Step = Mapping[str, Any]
DistributionName = Literal["auto", "normal", "beta", "categorical"]
# These memories tie a training run's random draws together. With zeros for them, each step's draw is as likely.
TRAINING_MEMORY = ("held", "draw")
# The memories that only exploration has a use for.
EXPLORING_MEMORY = ("noise", *TRAINING_MEMORY)
DISTRIBUTIONS = ("auto", "normal", "beta", "categorical")


class Observations(Protocol):
    """One group's observations in a replay batch, as `Transitions` gives them."""

    @property
    def data(self) -> Step: ...

    def outputs(self, tower: Tower, target: bool = False) -> Tensor: ...


class Actor(nn.Module, ABC):
    """Acts for one group, as a pure function: what it remembers goes out and comes back as tensors.

    Attributes:
        memory: The name and length of each vector that it carries from step to step, per agent. They start as zeros.
        settings: Numbers that a caller may choose per episode, such as a target return, with their defaults.
        interchangeable: Whether it treats all agents alike, and so serves a team of any size.
        made_with: The positional arguments after the group, and the named ones, as plain data.
        compile_safe: A class sets this if its methods, inherited ones included, keep no state in Python and so can be
            traced. A subclass that overrides any of them acts eagerly until it sets this again.
        synced_buffers: Its buffers that are kept equal on all ranks, which DDP need not broadcast.
    """

    compile_safe = False
    synced_buffers: tuple[str, ...] = ()
    made_with: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__dict__["made_with"] = to_plain([args[1:], kwargs])  # A Module refuses attributes before its __init__.
        return self

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.memory: dict[str, int] = {}
        self.settings: dict[str, float] = {}
        self.interchangeable = True

    @property
    def remembers(self) -> bool:
        """Whether its deterministic action depends on what it carries from earlier steps."""
        return any(name not in EXPLORING_MEMORY for name in self.memory)

    @property
    def observation_scaling(self) -> Scaling | None:
        """How it scales its observations, if it says."""
        return None

    @abstractmethod
    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        """Return "action", in policy units, and the new value of each memory.

        Args:
            step: Tensors of `[envs, (agents), ...]`: "observation", "is_init", "previous_reward", "action_mask" if
                the group has masks, each memory and each setting. Where "is_init" is true, the memory is stale.
            explore: Whether to act as in training, not deterministically.
        """


class NetworkActor(Actor):
    """An actor with one network, which has `outputs` numbers per agent. Subclasses say what they mean.

    Args:
        shared: Whether all of the group's agents use the same weights.
        agent_ids: Whether each agent's id joins its observation.
        encoder: A feed-forward network under this one, whose features the group's critics get too.
    """

    def __init__(
        self,
        group: Group,
        network: Body,
        outputs: int,
        scaling: Scaling = "none",
        shared: bool = True,
        agent_ids: bool = False,
        gain: float = 0.01,
        encoder: Body | None = None,
    ) -> None:
        super().__init__(group)
        agents = len(group.agents)
        self.encoder = Encoder(group.observation, scaling, group.frame_stack, agents if agent_ids else 0)
        separate = 0 if shared else agents
        if encoder is not None:
            trunk = build_tower(encoder, self.encoder.shape, None, separate=separate)
            if trunk.state_size:
                raise UsageError("encoder must be feed-forward. For memory above it, use a GRU as the actor or critic.")
            self.encoder.add_trunk(trunk, trunk.output_size)
        self.tower = build_tower(network, self.encoder.shape, outputs, gain, separate)
        self.interchangeable = shared and not agent_ids
        if self.tower.state_size:
            self.memory["actor_state"] = self.tower.state_size

    @property
    def observation_scaling(self) -> Scaling:
        return self.encoder.scaling

    @abstractmethod
    def choose(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        """Turn the network's outputs into "action", and any memory beside the network's."""

    def distribution(self, inputs: Inputs, batch: Step) -> Distribution:
        """Return the policy at every step of a batch, given its encoded observations."""
        return self.distribution_of(self.tower.run(inputs, batch, "actor_state"), batch)

    def episode_outputs(self, inputs: Inputs, is_init: Tensor) -> Tensor:
        """Return the network's outputs while it acts through episodes of `[batch, time]`, from their starts."""
        return self.tower.run_episode(inputs, is_init)

    def distribution_of(self, outputs: Tensor, step: Step) -> Distribution:
        """Return the policy that the network's outputs stand for."""
        raise UsageError("This model's policy is deterministic, so its actions have no log-probability.")

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        outputs, state = self.tower.step(self.encoder(step["observation"]), step.get("actor_state"), step["is_init"])
        chosen = self.choose(outputs, step, explore)
        return chosen if state is None else {**chosen, "actor_state": state}


class StochasticActor(NetworkActor):
    """Samples from a Normal, a Beta or a categorical distribution.

    Args:
        distribution: For an action that has both kinds of parts, that of the continuous ones.
        initial_std: A Normal's first deviation, in half-widths of the bounds. It is learned, and is the same in every
            state.
        correlated: Whether a Normal remembers its last draw, so that the next can have a `correlation` with it.
    """

    compile_safe = True
    synced_buffers = ("correlation",)
    correlation: Tensor

    def __init__(
        self,
        group: Group,
        network: Body,
        distribution: DistributionName = "auto",
        initial_std: float = 1.0,
        scaling: Scaling = "none",
        shared: bool = True,
        agent_ids: bool = False,
        encoder: Body | None = None,
        correlated: bool = False,
    ) -> None:
        action = group.action
        reals = group.action.size - len(group.action.choices)
        fitting = ("normal", "beta") if reals else ("categorical",)
        kind = fitting[0] if distribution == "auto" else distribution
        if kind not in fitting:
            raise UsageError(f"distribution={kind!r} does not fit actions of {action}. Use {fitting[0]!r} or 'auto'.")
        if kind == "beta":
            require_bounds(group, "A Beta policy", "use distribution='normal'")
        outputs = action.width
        if kind == "beta":  # It has two parameters for each element.
            outputs += reals
        super().__init__(group, network, outputs, scaling, shared, agent_ids, encoder=encoder)
        self.kind = kind
        if kind == "normal":
            shape = (reals,) if shared else (*group.agent_shape, reals)
            self.log_std = nn.Parameter(torch.full(shape, math.log(initial_std)))
        if correlated and kind == "normal" and action.continuous:
            self.memory["draw"] = reals
            self.register_buffer("correlation", torch.zeros(()), persistent=False)

    def distribution_of(self, outputs: Tensor, step: Step) -> Distribution:
        mask = None if self.group.action.continuous else step.get("action_mask")
        return over_actions(outputs, self.group.action, mask, self._over_reals)

    def _over_reals(self, outputs: Tensor) -> Distribution:
        return Normal(outputs, self.log_std) if self.kind == "normal" else Beta(outputs)

    def choose(self, outputs: Tensor, step: Step, explore: bool) -> dict[str, Tensor]:
        distribution = self.distribution_of(outputs, step)
        if "draw" not in self.memory:
            return {"action": distribution.sample() if explore else distribution.mode()}
        if not explore:
            return {"action": distribution.mode(), "draw": step["draw"]}
        if not isinstance(distribution, Normal):  # A subclass has another.
            return {"action": distribution.sample(), "draw": step["draw"]}
        kept = self.correlation * ~step["is_init"]
        draw = kept * step["draw"] + (1 - kept.square()).sqrt() * torch.randn_like(distribution.mean)
        return {"action": distribution.at(draw), "draw": draw}


class RandomActor(Actor):
    """Picks among the legal actions at random: the score to beat."""

    compile_safe = True

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        return {"action": random_action(self.group, step)}


def random_action(group: Group, step: Step, noise: Tensor | None = None) -> Tensor:
    """Draw legal actions uniformly, in policy units.

    Args:
        noise: The uniform numbers to make them from: one for each real number and each option.
    """
    action = group.action
    if noise is None:
        noise = torch.rand(*step["is_init"].shape[:-1], action.width, device=step["is_init"].device)
    if action.continuous:
        return 2 * noise - 1
    reals = action.width - action.mask_size
    choices = by_choice(noise[..., reals:], action.choices, step.get("action_mask")).argmax(-1)
    if not reals:
        return choices
    return torch.cat([2 * noise[..., :reals] - 1, choices.float()], -1)


def require_bounds(group: Group, user: str, alternative: str) -> None:
    """Refuse continuous actions without finite bounds."""
    if not group.action.finite.all():
        raise UsageError(
            f"{user} needs finite action bounds, but the space is {group.action}. "
            f"Give the env's action space finite bounds, or {alternative}."
        )


class Actors(nn.ModuleList):
    """One actor for each group, in the order of `Spaces.groups`."""

    if TYPE_CHECKING:  # Each algorithm knows which kind of actor it has.

        def __iter__(self) -> Iterator[Any]: ...

        def __getitem__(self, index: Any) -> Any: ...

    def for_team(self, spaces: Spaces) -> "Actors":
        """Return actors with these weights for the agents of `spaces`, whose groups may have other sizes."""
        actors = copy_modules(self)
        for actor, group in zip(actors, spaces.groups, strict=True):
            if len(group.agents) != len(actor.group.agents) and not actor.interchangeable:
                raise UsageError(
                    f"The policy was trained for {len(actor.group.agents)} of {group.name!r}, not {len(group.agents)}. "
                    "Another team size needs shared parameters and no agent ids."
                )
            actor.group = replace(group, action=actor.group.action)  # Its outputs are in units of its own bounds.
        return actors

    def encode(self, data: Step) -> list[Inputs]:
        """Return each group's encoded observations, from a rollout, a batch or their "next" entries."""
        return [actor.encoder(actor.group.of(data)["observation"]) for actor in self]

    def trunks(self) -> list[nn.Module]:
        """Return the networks that an algorithm's `encoder` put under the actors and their critics."""
        return [x.trunk for x in self.modules() if isinstance(x, Encoder) and x.trunk is not None]

    def update_statistics(self, rollout: Step, world: World) -> None:
        """Add a rollout's observations to each group's running statistics. A frozen actor keeps its own."""
        for actor in self:
            if not is_frozen(*actor.children()):
                data = actor.group.of(rollout)
                actor.encoder.update(data["observation"], data.get("mask", None), world)

    def initial_memory(self, envs: int, device: torch.device | str) -> Tensors:
        """Return every actor's memory, zeroed."""
        return {
            actor.group.key(name): torch.zeros(envs, *actor.group.agent_shape, size, device=device)
            for actor in self
            for name, size in actor.memory.items()
        }

    def forward(self, inputs: Tensors, explore: bool) -> Tensors:
        """Act for every group. Keys are those of a rollout."""
        tree = nest(inputs)
        outputs = {}
        for actor in self:
            group = actor.group
            for name, value in actor(group.of(tree), explore).items():
                outputs[group.key(name)] = value
        return outputs


class Acting:
    """Calls actors step after step on a batch of envs, and keeps their memory in between.

    The caller turns off gradients and training mode, once around all its steps.

    Args:
        settings: Values for the actors' settings: one number, or one for each env.
    """

    def __init__(
        self,
        actors: Actors,
        num_envs: int,
        device: torch.device | str,
        explore: bool,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.actors = actors
        self.device = torch.device(device)
        self.explore = explore
        self.memory = actors.initial_memory(num_envs, device)
        self.settings = expand_settings(actors, settings or {}, num_envs, self.device)
        self._on_cpu = self.device.type == "cpu"
        self._seen: Arrays | None = None
        self._views: Tensors = {}

    def __call__(self, seen: dict[Key, Any]) -> dict[Key, Any]:
        """Return each group's action for what its agents see now: arrays for arrays, and tensors for tensors."""
        is_init = seen["is_init",]
        sees_tensors = isinstance(is_init, Tensor)
        if sees_tensors:
            inputs = move(seen, self.device)
        else:
            if seen is not self._seen:  # `Envs` refill the same arrays, so their tensors serve again.
                self._seen = seen
                self._views = as_tensors(seen)
            inputs = self._views if self._on_cpu else move(self._views, self.device)
        outputs = self.actors({**inputs, **self.memory, **self.settings}, self.explore)
        if self.memory:
            self.memory = {key: outputs.pop(key) for key in self.memory}
        return move(outputs, is_init.device) if sees_tensors else as_arrays(outputs)


def expand_settings(actors: Actors, chosen: Mapping[str, object], num_envs: int, device: torch.device) -> Tensors:
    """Return each setting as `[envs, (agents), 1]`, with the actors' defaults where none is chosen."""
    known = {name for actor in actors for name in actor.settings}
    for name in chosen.keys() - known:
        raise UsageError(f"This policy takes no {name!r}.{suggestion(name, known)}")
    settings = {}
    for actor in actors:
        for name, default in actor.settings.items():
            values = torch.tensor(np.asarray(default if chosen.get(name) is None else chosen[name], np.float32))
            if not values.isfinite().all():
                raise UsageError(f"{name} must be a finite number, not {chosen[name]!r}.")
            if values.numel() not in (1, num_envs):
                raise UsageError(f"{name} must be one number, or one for each of the {num_envs} envs.")
            shape = (num_envs, *actor.group.agent_shape, 1)
            settings[actor.group.key(name)] = values.view(-1, *[1] * (len(shape) - 1)).expand(shape).to(device)
    return settings
