"""Tiny envs with Dict and Tuple actions. Each fails on an action that is not in its space."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drive(gym.Env):
    """Shows two signs, which say what each part of the action should be. Best: 0 a step.

    Its keys are not in alphabetical order, and its choices lie between its continuous parts. With `masks` the first
    gear, or else the last, is illegal at random.
    """

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length=1, masks=None):
        arm = spaces.Tuple([spaces.Box(np.float32([2, -0.1]), np.float32([6, 0])), spaces.MultiBinary(2)])
        parts = [("throttle", spaces.Box(0, 10, (), np.float64)), ("gear", spaces.Discrete(3, start=-1)), ("arm", arm)]
        self.action_space, self.length, self.masks = spaces.Dict(parts), length, masks

    @staticmethod
    def expert(seen):
        first, second = seen
        arm = np.float32([4 + second, -0.05 - 0.025 * first]), np.int8([first > 0, second < 0])
        return {"throttle": np.array(5 + 2.5 * float(first)), "gear": int(second), "arm": arm}

    def _show(self):
        self.seen = np.float32(self.np_random.choice([-1, 1], 2))
        self.illegal = self.np_random.choice([-1, 1]) if self.masks else None
        legal = np.int8(np.arange(-1, 2) != self.illegal)
        mask = {"nested": {"gear": legal, "arm": (None, None)}, "flat": np.int8([*legal, 1, 1, 1, 1])}
        return self.seen.copy(), {"action_mask": mask[self.masks]} if self.masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show()

    def step(self, action):
        assert type(action) is dict and type(action["arm"]) is tuple, action
        assert self.action_space.contains(action | {"throttle": np.array(action["throttle"])}), action
        assert action["gear"] != self.illegal
        best = self.expert(self.seen)
        misses = [(action["throttle"] - best["throttle"]) / 5, *((action["arm"][0] - best["arm"][0]) / [2, 0.05])]
        wrong = [action["gear"] != best["gear"], *(action["arm"][1] != best["arm"][1])]
        self.steps += 1
        observation, info = self._show()
        return observation, -float(np.square(misses).sum() + sum(wrong)), self.steps >= self.length, False, info


class InParts(gym.ActionWrapper):
    """Takes each element of another env's vector of two as a part of its own, the second one first and nested."""

    def __init__(self, env):
        super().__init__(env)
        inner = env.action_space
        if isinstance(inner, spaces.Box):
            one, other = (spaces.Box(low[None], high[None]) for low, high in zip(inner.low, inner.high, strict=True))
        else:
            one, other = map(spaces.Discrete, inner.nvec)
        self.action_space = spaces.Tuple([spaces.Dict(second=other), one])

    def action(self, action):
        assert type(action) is tuple and self.action_space.contains(action), action
        return np.hstack([action[1], action[0]["second"]])


def drive_log(episodes=30, length=4):
    """Return the expert's episodes, with one action for each step."""
    env, log = Drive(length), []
    for seed in range(episodes):
        seen, actions = [env.reset(seed=seed)[0]], []
        for _ in range(length):
            actions.append(env.expert(seen[-1]))
            seen.append(env.step(actions[-1])[0])
        log.append({"observations": np.stack(seen), "actions": actions, "rewards": np.zeros(length)})
    return log
