"""Value functions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.transitions import ReplayModel, Transitions
from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.networks import CNN, MLP, Network
from lightning_rl.networks.encoder import Inputs, InputShape, action_codes
from lightning_rl.networks.given import with_fresh_weights
from lightning_rl.networks.modes import frozen, is_frozen
from lightning_rl.networks.normalization import RewardUnits, RunningMoments
from lightning_rl.networks.tower import SharedTower, Tower, build_tower
from lightning_rl.policy.actors import EXPLORING_MEMORY, Actors
from lightning_rl.spaces import Group, Spaces
from lightning_rl.training.update import ParameterGroups

WIDEST_HEAD = 128


def actor_critic_groups(actors: Actors, critics: nn.Module, lr: float, critic_lr: float) -> ParameterGroups:
    """Return the parameter groups of actors and their critics. A shared encoder has its own, at the critics' rate."""
    shared = [weights for trunk in actors.trunks() for weights in trunk.parameters()]
    own = [weights for weights in actors.parameters() if weights not in set(shared)]
    groups: ParameterGroups = {"actor": (own, lr), "critic": (critics.parameters(), critic_lr)}
    return groups | {"encoder": (shared, critic_lr)} if shared else groups


def add_rewards(units: RewardUnits, rollout: TensorDict, spaces: Spaces, world: World) -> None:
    """Let the critics' units follow the rewards of a rollout's agents."""
    for group in spaces.groups:
        outcome = group.of(rollout["next"])
        units.update(outcome["reward"], outcome["terminated"], group.of(rollout).get("mask", None), world)


class ValueCritic(nn.Module):
    """V(s) for one group. With `normalize`, its own units are standardised returns.

    Args:
        state_key: Where steps hold its memory.
    """

    def __init__(
        self,
        group: Group,
        network: Network,
        shape: InputShape,
        normalize: bool,
        shared: bool = True,
        state_key: str = "critic_state",
    ) -> None:
        super().__init__()
        self.state_key = state_key
        self.carry_key = f"{state_key}/{group.name}"
        self.tower = build_tower(network, shape, 1, separate=0 if shared else len(group.agents))
        self.moments = RunningMoments(1) if normalize else None

    def forward(self, inputs: Inputs, data: TensorDict) -> Tensor:
        """Return the values of a batch, in the critic's own units."""
        return self.tower.run(inputs, data, self.state_key)

    def values(
        self, now: Inputs, following: Inputs, data: TensorDict, carry: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the value of each step of a rollout and of its next observation, in units of return.

        A critic with memory goes on from its state in `carry`, and stores each step's state in `data`.
        """
        value, next_value, states = self.tower.now_and_next(now, following, carry.get(self.carry_key), data["is_init"])
        if states is not None:
            data[self.state_key] = states[:, :-1]
            carry[self.carry_key] = states[:, -1]
        return self.to_returns(value), self.to_returns(next_value)

    def to_returns(self, value: Tensor) -> Tensor:
        """Turn values from the critic's own units into units of return."""
        return value if self.moments is None else self.moments.restore(value)

    def episode_values(self, inputs: Inputs, data: TensorDict) -> Tensor:
        """Return the value at each step of an episode, in units of return."""
        if "action" in data:
            raise UsageError("This model's critic values observations, not actions. Leave the actions out.")
        return self.to_returns(self.tower.run_episode(inputs, data["is_init"]))

    def to_own_units(self, value: Tensor, target: Tensor, mask: Tensor | None, world: World) -> tuple[Tensor, Tensor]:
        """Add a rollout's targets to the running statistics, and return values and targets as `forward` gives them."""
        if self.moments is None:
            return value, target
        value = self.moments(value)
        if not is_frozen(self):
            self.moments.update(target, mask, world)
        return value, self.moments(target)


def check_head(head: object) -> MLP | None:
    """Return `critic_head` if it is None or fits. BatchNorm would count the padding of the windows."""
    if head is None or (isinstance(head, MLP) and not isinstance(head, CNN) and not head.batch_norm):
        return head
    raise UsageError(
        f"critic_head must be an MLP without batch_norm, such as MLP([128, 128], layer_norm=True), not {head!r}."
    )


class QCritic(nn.Module):
    """Q(s, a) for one group.

    With memory, the recurrent layers see each observation with the action that was taken before it. The action to be
    valued joins after them, so trying another action never disturbs the memory.

    Args:
        outputs: 1 for a plain value, or the number of atoms of the model's `value_head`.
        head: The layers after a memory. By default they are two, as wide as its outputs.
    """

    def __init__(
        self,
        group: Group,
        network: Network,
        shape: InputShape,
        action_size: int,
        shared: bool,
        number: int,
        outputs: int = 1,
        head: MLP | None = None,
    ) -> None:
        super().__init__()
        self.state_key = f"critic_{number}_state"
        separate = 0 if shared else len(group.agents)
        tower = build_tower(network, shape.widen(action_size), outputs, separate=separate)
        memory = tower if tower.state_size else None
        if memory is not None:
            width = min(memory.state_size, WIDEST_HEAD)
            for member in [each for each in memory.modules() if isinstance(each, SharedTower)]:
                member.set_head(width, gain=1.0)
            joined = InputShape(shape.vector + width + action_size)
            tower = build_tower(head or MLP((width, width)), joined, outputs, separate=separate)
        self.tower: Tower = tower
        self.memory: Tower | None = memory

    def forward(self, step: Transitions, action: Tensor, target: bool = False, learn: bool = True) -> Tensor:
        """Return the value of `action`.

        Args:
            target: Whether this is a target network, which reads through the target encoder.
            learn: Whether gradients flow into the memory and the encoder.
        """
        outputs, _ = self.tower(self.inputs(step, action, target, learn))
        head = step.model.value_head
        return outputs if head is None else head(outputs)

    def inputs(self, step: Transitions, action: Tensor, target: bool = False, learn: bool = True) -> Inputs:
        """Return what `tower` takes in to value `action`."""
        inputs = self.read(step, target)
        return (inputs if learn else inputs.detach()).join(step.critic_action(action))

    def read(self, step: Transitions, target: bool = False) -> Inputs:
        """Return all that the critic knows before the action joins."""
        inputs = step.critic_inputs(target)
        if self.memory is None:
            return inputs
        return Inputs(inputs.vector).join(step.recalled(self.memory, self.state_key, target))

    def frozen(self, step: Transitions, action: Tensor) -> Tensor:
        """Return the value of `action`, with a gradient for the action alone."""
        with frozen(self.tower.parameters()):
            return self(step, action, learn=False)


class StateValue(nn.Module):
    """V(s) beside an action-value network. It reads through that one's encoder and memory, and trains neither.

    Its network is a fresh copy of that one's, with zeros for the action, so that one plain module serves as both.
    """

    def __init__(self, critic: QCritic) -> None:
        super().__init__()
        self.tower = with_fresh_weights(critic.tower)

    def forward(self, step: Transitions, critic: QCritic) -> Tensor:
        """Return the value of the observations."""
        return self.tower(critic.read(step).detach().join(torch.zeros_like(step.action)))[0]


class QCritics(nn.ModuleList):
    """One group's action-value networks. Each method returns their values side by side, as `[critics, ..., 1]`."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[QCritic]: ...

        def __getitem__(self, index: int) -> QCritic: ...  # type: ignore[override]

    def forward(self, step: Transitions, action: Tensor, target: bool = False) -> Tensor:
        """Return the values of `action`."""
        return _side_by_side([critic(step, action, target) for critic in self])

    def target(self, step: Transitions, action: Tensor) -> Tensor:
        """Return the target networks' values of `action`."""
        return step.model.target_of(self)(step, action, target=True)

    def frozen(self, step: Transitions, action: Tensor) -> Tensor:
        """Return the values of `action`, with a gradient for the action alone."""
        return _side_by_side([critic.frozen(step, action) for critic in self])

    def logits(self, step: Transitions, action: Tensor, target: bool = False) -> Tensor:
        """Return what categorical critics, or their target networks, give for `action`: `[critics, ..., atoms]`."""
        critics = step.model.target_of(self) if target else self
        return torch.stack([critic.tower(critic.inputs(step, action, target))[0] for critic in critics])

    def joint_logits(self, step: Transitions, next_action: Tensor, target: bool = False) -> tuple[Tensor, Tensor]:
        """Return the `logits` of the action that was taken and of `next_action`, from one batch that holds both."""
        logits = []
        for critic in step.model.target_of(self) if target else self:
            now = critic.inputs(step, step.action, target)
            with torch.no_grad():
                following = critic.inputs(step.next, next_action, target)
            images = tuple(map(torch.cat, zip(now.images, following.images, strict=True)))
            logits.append(critic.tower(Inputs(torch.cat([now.vector, following.vector]), images))[0].chunk(2))
        taken, after = map(torch.stack, zip(*logits, strict=True))
        return taken, after


def _side_by_side(values: list[Tensor]) -> Tensor:
    return torch.stack(values) if len(values) > 1 else values[0].unsqueeze(0)


def memory_weights(groups: Sequence[Sequence[QCritic]]) -> list[nn.Parameter]:
    """Return the weights of the critics' memories, which is all that comes before the action joins."""
    memories = [critic.memory for critics in groups for critic in critics if critic.memory is not None]
    return [weights for memory in memories for weights in memory.parameters()]


def unroll_memories(
    model: ReplayModel, q_critics: Sequence[Sequence[QCritic]], rollout: TensorDict, carry: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Run the critics' memories through a rollout, and store each step's state in it.

    They go on from `carry`, which is what this returned for the rollout before.
    """
    groups = model.spaces.groups
    carried = {}
    for index, group in enumerate(groups):
        actions = group.of(rollout)["action"]
        before = carry.get(f"action/{index}", torch.zeros_like(actions[:, -1:]))
        group.of(rollout)["previous_action"] = torch.cat([before, actions[:, :-1]], 1)
        carried[f"action/{index}"] = actions[:, -1:]
    history = model.critic_history(rollout, model.critic_observations(rollout, model.actors.encode(rollout)))
    for index, critics in enumerate(q_critics):
        data = groups[index].of(rollout)
        for number, critic in enumerate(critics):
            assert critic.memory is not None
            name = f"critic/{index}/{number}"
            _, states = critic.memory.unroll(history[index], carry.get(name), data["is_init"])
            data[critic.state_key] = states[:, :-1]
            carried[name] = states[:, -1]
    return carried


def episode_q_values(model: ReplayModel, q_critics: Sequence[QCritics], episode: TensorDict) -> list[Tensor]:
    """Return the lowest of each group's critics' values: of an episode's actions, or else of the policy's."""
    observed = model.actors.encode(episode)
    for actor, inputs in zip(model.actors, observed, strict=True):
        data = actor.group.of(episode)
        if "action" not in data:
            outputs = actor.tower.run_episode(inputs, data["is_init"])
            unread = dict.fromkeys(EXPLORING_MEMORY, outputs)
            data["action"] = actor.choose(outputs, {**data, **unread}, explore=False)["action"]
        data["previous_action"] = data["action"].roll(1, 1)
    taken = [action_codes(group.of(episode)["action"], group.action) for group in model.spaces.groups]
    seen = model.critic_observations(episode, observed)
    history = model.critic_history(episode, seen)
    lowest = []
    for index, (group, critics) in enumerate(zip(model.spaces.groups, q_critics, strict=True)):
        action = model.critic_action(index, taken[index], taken, episode)
        values = []
        for critic in critics:
            inputs = seen[index]
            if critic.memory is not None:
                inputs = Inputs(inputs.vector).join(
                    critic.memory.run_episode(history[index], group.of(episode)["is_init"])
                )
            outputs, _ = critic.tower(inputs.join(action))
            values.append(outputs if model.value_head is None else model.value_head(outputs))
        lowest.append(torch.stack(values).amin(0))
    return lowest
