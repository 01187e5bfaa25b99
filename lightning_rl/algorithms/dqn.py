"""Deep Q-learning (Mnih et al., 2015), with the double, duelling and categorical (C51) options."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.categorical import CategoricalHead
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import UsageError
from lightning_rl.functional.losses import masked_mean
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import one_hot
from lightning_rl.networks.target import Target
from lightning_rl.policy.actors import Actors
from lightning_rl.policy.exploration import GreedyActor
from lightning_rl.replay.sampler import Draw, as_batch
from lightning_rl.spaces import Spaces
from lightning_rl.training.optimizers import ScheduleName
from lightning_rl.training.update import ParameterGroups


class DQN(OffPolicyAlgorithm):
    """Learns `Q(s, a) = r + gamma * max Q'(s', a')` over the legal actions, under the Huber loss, and acts greedily.

    It takes all arguments of `OffPolicyAlgorithm`.

    A multi-discrete action's value is the sum of its choices' values. With `atoms`, each choice has its own
    distribution of the whole return, and the target is their average.

    Args:
        critic: The action-value network; by default two ReLU layers of 128 with LayerNorm, after a `CNN` for images.
            A `GRU` or an `LSTM` gives it memory.
        lr: The learning rate.
        double: Whether the trained network picks the next action, and the target network only values it.
        dueling: Whether the values are a state's value plus each action's advantage.
        updates_per_frame: Updates for each frame that a device collects.
        n_steps: The rewards that are summed before bootstrapping.
        epsilon_start: The probability of a random action after the prefill.
        epsilon_end: The floor that it falls to.
        max_grad_norm: The gradient is scaled down to this norm.
        atoms: If set, the network gives the return's distribution over this many values, as in C51. 51 is usual.
        value_range: The lowest and the highest of those values. By default they follow the returns that are seen.
        schedule: How the learning rate falls over the run.
    """

    compile_safe = True
    diverges_offline = True
    action_kinds = ("discrete",)
    for_other_actions = "SAC, TD3, DDPG or PPO"
    fixed_arguments = (*OffPolicyAlgorithm.fixed_arguments, "dueling")
    mixes_by_scene = False

    def __init__(
        self,
        critic: Network | nn.Module | None = None,
        lr: float = 1e-3,
        double: bool = True,
        dueling: bool = False,
        updates_per_frame: float = 0.25,
        n_steps: int = 3,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.05,
        max_grad_norm: float | None = 10.0,
        atoms: int | None = None,
        value_range: Sequence[float] | None = None,
        schedule: ScheduleName = "linear",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            lr=lr,
            schedule=schedule,
            epsilon_start=epsilon_start,
            epsilon_end=epsilon_end,
            updates_per_frame=updates_per_frame,
            n_steps=n_steps,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.critic_network = self.choose_network("critic", critic, MLP((128, 128), layer_norm=True))
        self.double_q = double
        self.dueling = dueling
        self.use_atoms(atoms, value_range)
        if atoms is not None and self.multi_agent:
            raise UsageError(f"{type(self).__name__} mixes its agents' values, not distributions. Leave atoms out.")

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        if spaces.privileged and not cls.mixes_by_scene:
            others = "QMIX, MAPPO or MADDPG" if cls.multi_agent else "PPO or DDPG"
            return f"{cls.__name__} acts by its critic, so it has no use for privileged parts. Use {others}."
        return super().misfit(spaces)

    def build_networks(self, spaces: Spaces) -> None:
        options = self.actor_options | ({} if self.value_head is None else {"atoms": self.value_head.count})
        self.actors = Actors(
            GreedyActor(group, self.critic_network, self.dueling, hold=self.epsilon_hold, **options)
            for group in spaces.groups
        )
        self.targets["critics"] = Target(nn.ModuleList(actor.tower for actor in self.actors))

    def parameter_groups(self) -> ParameterGroups:
        return {"critic": (self.actors.parameters(), self.lr)}

    def mix(
        self, values: list[Tensor], targets: list[Tensor], batch: TensorDict
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the value, the target and the mask to learn from, given each group's values and targets."""
        return values[0], targets[0], batch.get("mask", None)

    def value_and_target(self, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the value, the target and the mask that the error is taken of."""
        values = []
        targets = []
        for actor, step in zip(self.actors, self.transitions(batch), strict=True):
            values.append(self.taken_value(actor, step))
            targets.append(self.value_target(actor, step))
        return self.mix(values, targets, batch)

    def loss(self, batch: TensorDict) -> Tensor:
        if self.value_head is not None:
            return self._categorical_loss(self.value_head, self.actors[0], self.transitions(batch)[0])
        value, target, mask = self.value_and_target(batch)
        loss = self.weighted_mean(nn.functional.smooth_l1_loss(value, target, reduction="none"), mask, batch)
        usual_value = self.in_rewards(masked_mean(value.detach(), mask), agents=len(self.spaces.agents) or 1)
        self.record({"loss/critic": loss, "train/q": usual_value})
        self.record_errors([(value, target, mask)])
        if (weight := batch.get("margin_weight", None)) is None:
            return loss
        error = masked_mean((value - target).detach().abs(), mask)
        steps = zip(self.actors, self.transitions(batch), strict=True)
        return loss + weight.flatten()[0] * sum(_margin_loss(actor, step, error) for actor, step in steps)

    def amend(self, draws: Iterator[Draw | TensorDict]) -> Iterator[Draw | TensorDict]:
        """In a handover, give each batch the falling "margin_weight"."""
        weight = 1 - self.handed_over
        if not weight:
            return draws
        batches = map(as_batch, draws)
        return (x.set("margin_weight", torch.full(x.shape, weight, device=self.device)) for x in batches)

    def taken_value(self, actor: GreedyActor, step: Transitions) -> Tensor:
        """Return `Q(s, a)` for the action that was taken."""
        return _value_of(actor.values(step.outputs(actor.tower)), step.data["action"])

    def value_target(self, actor: GreedyActor, step: Transitions) -> Tensor:
        """Return `reward + discount * next_value`."""
        return step.reward + step.discount * self.next_value(actor, step)

    @torch.no_grad()
    def next_value(self, actor: GreedyActor, step: Transitions) -> Tensor:
        """Return `Q'(next, the best legal action there)`."""
        outputs, best = self._next_choice(actor, step)
        return _value_of(actor.values(outputs), best)

    @torch.no_grad()
    def _next_choice(self, actor: GreedyActor, step: Transitions) -> tuple[Tensor, Tensor]:
        """Return the target network's outputs at the next observation, and the best legal action there."""
        valuing = step.next.outputs(actor.tower, target=True)
        picking = step.next.outputs(actor.tower) if self.double_q else valuing
        return valuing, actor.values(picking, step.next.data.get("action_mask", None)).argmax(-1)

    def _categorical_loss(self, head: CategoricalHead, actor: GreedyActor, step: Transitions) -> Tensor:
        taken = _mean_of(actor, actor.logits(step.outputs(actor.tower)).log_softmax(-1), step.data["action"])
        outputs, best = self._next_choice(actor, step)
        loss = head.loss(step, taken[None], _mean_of(actor, actor.logits(outputs).softmax(-1), best))
        self.record_errors(step.reader.errors)
        return loss

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        values = []
        for actor, inputs in zip(self.actors, self.actors.encode(episode), strict=True):
            data = actor.group.of(episode)
            outputs = actor.tower.run_episode(inputs, data["is_init"])
            action = data.get("action", actor.values(outputs, data["action_mask"]).argmax(-1))
            if self.value_head is None:
                values.append(self.in_rewards(_value_of(actor.values(outputs), action)))
            else:
                values.append(self.in_rewards(_mean_of(actor, self.value_head(actor.logits(outputs)), action)))
        return values


def _margin_loss(actor: GreedyActor, step: Transitions, margin: Tensor) -> Tensor:
    """Return how far the replay's actions are from leading all others by `margin`, as in Hester et al. (2018).

    A trained network's actions often differ in value by less than its errors, so a few updates would reorder them.
    """
    values = actor.values(step.outputs(actor.tower), step.data.get("action_mask", None))
    taken = step.data["action"].unsqueeze(-1)
    is_other = torch.arange(values.shape[-1], device=values.device) != taken
    return step.mean(((values + margin * is_other).amax(-1, keepdim=True) - values.gather(-1, taken)).sum(-2))


def _value_of(options: Tensor, action: Tensor) -> Tensor:
    """Add up the values of an action's choices: `[..., choices, options]` and `[..., choices]` give `[..., 1]`."""
    return options.gather(-1, action.unsqueeze(-1)).sum(-2)


def _mean_of(actor: GreedyActor, options: Tensor, action: Tensor) -> Tensor:
    """Average `[..., options of all choices, size]` over an action's choices, each of which tells the whole return."""
    choices = actor.group.action.choices
    return (options * one_hot(action, choices).unsqueeze(-1)).sum(-2) / len(choices)
