"""Tiny envs that live in tensors, on any device. None makes the host wait."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class TensorCounting(VectorEnv):
    """`toys.Counting` with env i ending after `3 + i` steps. The odd ones are truncated. It insists on tensors."""

    single_observation_space, single_action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, device, mode="SAME_STEP"):
        self.num_envs, self.device, self.mode = num_envs, torch.device(device), mode
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}
        self.numbers = torch.arange(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        self.ended = torch.zeros_like(self.numbers, dtype=torch.bool)
        self.count = self.count.masked_fill(options["reset_mask"], 0) if options else 0.0 * self.numbers
        return self.count[:, None], {}

    def step(self, actions):
        if not (isinstance(actions, torch.Tensor) and actions.device.type == self.device.type):
            raise ValueError(f"The actions are {actions!r}.")
        self.count, reward = (self.count + 1).masked_fill(self.ended, 0), (~self.ended).float()
        over, odd, info = self.count >= 3 + self.numbers, self.numbers % 2 == 1, {"count": self.count}
        if self.mode == "SAME_STEP":
            info, self.count = {"final_obs": self.count[:, None], "final_info": info}, self.count.masked_fill(over, 0)
        self.ended = over & (self.mode == "NEXT_STEP")
        return self.count[:, None], reward, over & ~odd, over & odd, info


class WantsArrays(TensorCounting):
    def step(self, actions):
        return super().step(torch.from_numpy(actions.astype(np.int64)))


class Relay(EnvBase):
    """Two runners, of which the second leaves after 2 steps and the first after 5. Only one action is ever legal.

    They observe the step, whose parity is that action, and get 1 for taking it.
    """

    def __init__(self, num_envs, device):
        super().__init__(batch_size=[num_envs], device=device)
        shape = (num_envs, 2)

        def of_runners(**specs):
            return Composite(runner=Composite(specs, shape=shape), shape=[num_envs])

        flags = {name: Categorical(2, (*shape, 1), dtype=torch.bool) for name in ("done", "terminated")}
        legal = Binary(2, (*shape, 2), dtype=torch.bool)
        self.observation_spec = of_runners(observation=Unbounded((*shape, 1)), action_mask=legal)
        self.full_action_spec = of_runners(action=Categorical(2, shape))
        self.full_reward_spec = of_runners(reward=Unbounded((*shape, 1)))
        self.full_done_spec = of_runners(**flags).update({"done": Categorical(2, (num_envs, 1), dtype=torch.bool)})
        self.steps = torch.zeros(*shape, 1, device=device)
        self.lengths = (5 - 3 * torch.arange(2, device=device))[:, None]

    def _show(self, **more):
        legal = self.steps % 2 == torch.arange(2, device=self.device)
        runners = TensorDict(observation=self.steps, action_mask=legal, batch_size=self.steps.shape[:2], **more)
        return TensorDict(runner=runners, batch_size=self.batch_size)

    def _reset(self, tensordict=None, **kwargs):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self.steps = 0 * self.steps if chosen is None else self.steps.masked_fill(chosen[..., None], 0)
        return self._show()

    def _step(self, tensordict):
        reward = (tensordict["runner", "action"][..., None] == self.steps % 2) & (self.steps < self.lengths)
        self.steps = self.steps + 1
        over = self.steps >= self.lengths
        return self._show(reward=reward.float(), done=over, terminated=over).set("done", over.all(1))

    def _set_seed(self, seed):
        pass
