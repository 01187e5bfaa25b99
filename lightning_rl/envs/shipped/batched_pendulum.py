"""Gymnasium's Pendulum-v1 as a TorchRL env, with any number of pendulums on any device."""

import math

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

MOST_SPEED, MOST_TORQUE, GRAVITY, SECONDS_PER_STEP = 8.0, 2.0, 10.0, 0.05


class BatchedPendulum(EnvBase):
    """Swing a pendulum up and hold it. It observes the angle's cosine and sine, and the angular speed.

    Starts are drawn from torch's generator for the device.
    """

    def __init__(self, num_envs: int, device: str | torch.device, episode_steps: int = 200) -> None:
        super().__init__(batch_size=[num_envs], device=device)
        self.episode_steps, column = episode_steps, (num_envs, 1)
        highest = torch.tensor([1.0, 1.0, MOST_SPEED]).expand(num_envs, 3)
        self.observation_spec = Composite(observation=Bounded(-highest, highest, highest.shape), shape=[num_envs])
        self.action_spec, self.reward_spec = Bounded(-MOST_TORQUE, MOST_TORQUE, column), Unbounded(column)
        flags = {name: Categorical(2, column, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.full_done_spec = Composite(flags, shape=[num_envs])
        self.angle, self.speed, self.steps = torch.zeros(3, *column, device=device)

    def _observe(self) -> TensorDict:
        observation = torch.cat([self.angle.cos(), self.angle.sin(), self.speed], 1)
        return TensorDict(observation=observation, batch_size=self.batch_size)

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: object) -> TensorDict:
        everyone = torch.ones_like(self.angle, dtype=torch.bool)
        chosen = everyone if tensordict is None else tensordict.get("_reset", everyone)
        angle, speed = 2 * torch.rand(2, *self.angle.shape, device=self.device) - 1
        self.angle = torch.where(chosen, math.pi * angle, self.angle)
        self.speed, self.steps = torch.where(chosen, speed, self.speed), self.steps.masked_fill(chosen, 0)
        return self._observe()

    def _step(self, tensordict: TensorDict) -> TensorDict:
        torque = tensordict["action"].clamp(-MOST_TORQUE, MOST_TORQUE)
        from_upright = (self.angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright.square() + 0.1 * self.speed.square() + 0.001 * torque.square()
        acceleration = 1.5 * GRAVITY * self.angle.sin() + 3 * torque
        self.speed = (self.speed + SECONDS_PER_STEP * acceleration).clamp(-MOST_SPEED, MOST_SPEED)
        self.angle, self.steps = self.angle + SECONDS_PER_STEP * self.speed, self.steps + 1
        over = self.steps >= self.episode_steps
        endings = {"done": over, "truncated": over, "terminated": torch.zeros_like(over)}
        return self._observe().update({"reward": -cost, **endings})

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing: the run seeds torch's generators."""
