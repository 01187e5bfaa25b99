"""MPE's simple_spread as one batch of tensors. It has the same rules as `mpe2/simple_spread_v4`, and steps far faster.

lightning-rl fit --config mappo/simple_spread_discrete_gru --data.env benchmarks.scores.batched_spread:BatchedSpread
"""

import torch
from tensordict import TensorDict
from torch.nn.functional import one_hot, softplus
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

AGENTS, STEPS, SECONDS_PER_STEP, OBSERVED = 3, 25, 0.1, 18
THRUST, KEPT_SPEED, TOUCHING, STIFFNESS, SOFTNESS = 5.0, 0.75, 0.3, 100.0, 1e-3
OTHERS = torch.tensor([[1, 2], [0, 2], [0, 1]])
# An action's five entries: rest, left, right, down and up.
DIRECTIONS = torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


class BatchedSpread(EnvBase):
    """Three agents pay for each landmark's distance from its nearest agent, and for touching one another."""

    def __init__(self, num_envs: int, continuous_actions: bool = False) -> None:
        super().__init__(batch_size=[num_envs])
        self.continuous, each = continuous_actions, (num_envs, AGENTS)

        def for_agents(**specs: object) -> Composite:
            return Composite(agent=Composite(specs, shape=each), shape=[num_envs])

        observed = for_agents(observation=Unbounded((*each, OBSERVED)))
        self.observation_spec = observed.update({"state": Unbounded((num_envs, AGENTS * OBSERVED))})
        action = Bounded(0.0, 1.0, (*each, 5)) if continuous_actions else Categorical(5, each)
        self.full_action_spec = for_agents(action=action)
        self.full_reward_spec = for_agents(reward=Unbounded((*each, 1)))
        flags = {name: Categorical(2, (num_envs, 1), dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=[num_envs])
        self.positions, self.velocities, self.landmarks = torch.zeros(3, *each, 2)
        self.steps = torch.zeros(num_envs, 1)

    def _to_others(self) -> torch.Tensor:
        return self.positions[:, OTHERS] - self.positions[:, :, None]

    def _to_landmarks(self) -> torch.Tensor:
        return self.landmarks[:, None] - self.positions[:, :, None]

    def _observe(self) -> TensorDict:
        others = self._to_others().flatten(2)
        silence = torch.zeros_like(others)
        seen = torch.cat([self.velocities, self.positions, self._to_landmarks().flatten(2), others, silence], 2)
        agents = TensorDict(observation=seen, batch_size=seen.shape[:2])
        return TensorDict(agent=agents, state=seen.flatten(1), batch_size=self.batch_size)

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: object) -> TensorDict:
        everyone = torch.ones_like(self.steps, dtype=torch.bool)
        chosen = (everyone if tensordict is None else tensordict.get("_reset", everyone))[..., None]
        positions, landmarks = 2 * torch.rand(2, *self.positions.shape) - 1
        self.positions = torch.where(chosen, positions, self.positions)
        self.landmarks = torch.where(chosen, landmarks, self.landmarks)
        self.velocities, self.steps = self.velocities.masked_fill(chosen, 0), self.steps.masked_fill(chosen[:, 0], 0)
        return self._observe()

    def _step(self, tensordict: TensorDict) -> TensorDict:
        action, others = tensordict["agent", "action"], self._to_others()
        push = (action if self.continuous else one_hot(action, 5).float()) @ DIRECTIONS
        apart = others.norm(dim=-1, keepdim=True)
        contact = STIFFNESS * softplus(TOUCHING - apart, beta=1 / SOFTNESS) * others / apart
        self.positions = self.positions + SECONDS_PER_STEP * self.velocities
        self.velocities = KEPT_SPEED * self.velocities + SECONDS_PER_STEP * (THRUST * push - contact.sum(2))
        self.steps = self.steps + 1
        uncovered = self._to_landmarks().norm(dim=-1).amin(1).sum(1, keepdim=True)
        touched = (self._to_others().norm(dim=-1) < TOUCHING).sum(2)
        over = self.steps >= STEPS
        endings = {"done": over, "truncated": over, "terminated": torch.zeros_like(over)}
        return self._observe().update(endings).set(("agent", "reward"), -0.5 * (uncovered + touched)[..., None])

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing: the run seeds torch's generators."""
