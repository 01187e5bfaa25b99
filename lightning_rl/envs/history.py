"""Saving episodes in progress as their seeds and actions.

Pickling a simulator can lose its physics without a word, and would put code in a checkpoint. Playing the same actions
from the same seed restores it bit for bit.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch

from lightning_rl.envs.arrays import Array, as_numpy
from lightning_rl.envs.batch import Envs
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key, as_arrays, as_tensors

LONGEST_EPISODE = 100_000


class History:
    """The actions since the oldest running episode began."""

    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self._actions: deque[Mapping[Key, Array]] = deque(maxlen=LONGEST_EPISODE if envs.traits.replayable else 0)

    def add(self, actions: Mapping[Key, Array]) -> None:
        """Note the actions of a step that has just been taken."""
        self._actions.append(actions)
        longest = self.envs.progress.longest
        while len(self._actions) > longest:
            self._actions.popleft()

    def state_dict(self) -> State:
        """Return what `restore` needs, as tensors and primitives."""
        envs = self.envs
        steps = self._actions
        return {
            "seed": envs.progress.seed,
            "frames": envs.progress.frames,
            "episode_counts": envs.progress.counts.tolist(),
            "lengths": envs.progress.lengths.tolist(),
            "returns": [torch.tensor(as_numpy(returns)) for returns in envs.statistics.returns],
            "actions": as_tensors(
                {key: np.stack([as_numpy(step[key]) for step in steps]) for key in (steps[0] if steps else ())}
            ),
            "seen": {key: torch.tensor(as_numpy(values)) for key, values in envs.seen.items()},
            "reward_statistics": envs.backend.reward_statistics(),
            "reward_wrappers": list(envs.traits.reward_wrappers),
            "attributes": list(envs.attributes.changes),
            "own": envs.backend.own_state(),
        }

    def restore(self, state: State) -> bool:
        """Play the saved episodes again. If the envs do not arrive where they were, start new ones and return False."""
        envs = self.envs
        envs.attributes.rewind(state["attributes"])
        restored = envs.traits.replayable and self._replay(state) and self._matches(state)
        envs.progress.go_to(state["seed"], state["frames"], state["episode_counts"])
        envs.statistics.take_finished()
        envs.attributes.catch_up()
        reward_statistics = state.get("reward_statistics", [])
        if restored:
            envs.backend.load_reward_statistics(reward_statistics)
        else:
            self._actions.clear()
            envs.start_again("resumed", reward_statistics)
        return restored

    def _replay(self, state: State) -> bool:
        envs = self.envs
        actions = as_arrays(state["actions"])
        lengths = np.array(state["lengths"])
        earlier_episodes = np.array(state["episode_counts"]) - 1
        steps = len(next(iter(actions.values()), ()))
        if lengths.max() > steps:
            return False
        try:
            with envs.backend.replaying(state["own"]):
                for time in range(steps + 1):  # Each env starts late enough for all to arrive together.
                    frames = state["frames"] - (steps - time) * envs.progress.frames_per_step
                    envs.attributes.advance(frames)
                    starting = np.flatnonzero(lengths == steps - time)
                    if len(starting):
                        envs.progress.go_to(state["seed"], frames, earlier_episodes)
                        envs.reset(starting)
                    envs.attributes.advance(frames + 1)
                    if time < steps:
                        step = {key: values[time] for key, values in actions.items()}
                        self._actions.append(step)
                        started = lengths >= steps - time
                        envs.step(self._legal(step, ~started), np.flatnonzero(started))
        except Exception:  # An env that took another course may refuse the old actions in any way.
            return False
        return True

    def _legal(self, actions: Arrays, waiting: np.ndarray) -> Arrays:
        """Give legal actions to the envs that have not started yet, since a vector env steps those too."""
        actions = dict(actions)
        for group in self.envs.spaces.groups:
            if group.masked:
                masks = as_numpy(self.envs.seen[group.key("action_mask")])[waiting]
                each = np.split(masks, np.cumsum(group.action.choices)[:-1], -1)
                chosen = actions[group.key("action")] = actions[group.key("action")].copy()
                chosen[waiting, ..., -len(each) :] = np.stack([mask.argmax(-1) for mask in each], -1)
        return actions

    def _matches(self, state: State) -> bool:
        envs = self.envs
        # A state with no reward statistics summed its returns above any reward wrappers, so they cannot be compared.
        comparable = "reward_statistics" in state or not envs.traits.shapes_rewards
        comparable &= state.get("reward_wrappers", []) == list(envs.traits.reward_wrappers)
        returns = zip(envs.statistics.returns, state["returns"], strict=True) if comparable else ()
        return (
            envs.progress.lengths.tolist() == state["lengths"]
            and all(
                np.array_equal(as_numpy(envs.seen[key]), values) for key, values in as_arrays(state["seen"]).items()
            )
            and all(np.array_equal(as_numpy(now), then.numpy()) for now, then in returns)
        )
