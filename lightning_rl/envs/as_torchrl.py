"""Any batch of envs as a TorchRL env, for TorchRL's collectors to step."""

import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from lightning_rl.envs.access import serve
from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.history import History
from lightning_rl.processes import outlast_stop_signals
from lightning_rl.seeding import derive_seed, seed_globals
from lightning_rl.tensors import Key, Tensors, flatten, move, to_tensordict

ENDINGS = ("done", "terminated", "truncated")
# `[envs, 2]`: the seed of the batch of envs that a step is from, and the step's number.
PLACE = ("place",)
# From another process, under "next": whether each env's episode ended, its length, its returns and its `info` values.
EPISODE = ("episode",)


def key_in_next(key: Key) -> Key:
    """Return where a step holds an entry of `Envs.outcome`. To TorchRL, "mask" under "next" is the coming step's."""
    return ("next", *key[:-1], "valued" if key[-1] == "mask" else key[-1])


class AsTorchRLEnv(EnvBase):
    """Gives the entries of a rollout, takes actions in policy units, and carries the actors' memory.

    The envs start their next episodes by themselves, so `reset` only shows where they are.

    Args:
        memory: The actors' memory for one env.
        error_file: In another process than the learner's, where to leave the cause of a failure.
    """

    def __init__(self, envs: Envs, memory: Tensors, error_file: Path | None = None) -> None:
        super().__init__(batch_size=[envs.num_envs], device=envs.traits.device or "cpu")
        self.envs = envs
        self.history = History(envs)
        self.error_file = error_file
        self.steps = 0
        self.memory = {key: x.repeat_interleave(envs.num_envs, 0).to(self.device) for key, x in memory.items()}
        self.stepping: AbstractContextManager[object] = nullcontext()
        if error_file is not None:
            lock = threading.Lock()
            serve(envs.attributes, lock, error_file)
            self.stepping = lock
        outcome = self._tensors(envs.outcome)
        self._not_ended = {key: torch.zeros_like(values) for key, values in outcome.items() if key[-1] in ENDINGS}
        self._not_ended["terminated",] = self._not_ended["done",]
        self._no_episodes = torch.zeros(
            envs.num_envs, 2 + max(1, len(envs.spaces.agents)) + len(envs.statistics.metric_names)
        )
        self._no_episodes = self._no_episodes.to(self.device)
        only_results = outcome.keys() - envs.seen.keys() - self._not_ended.keys()
        further = [key for key in outcome if key[-1] == "mask" or (key in only_results and key[-1] != "reward")]
        self._further = {key_in_next(key)[1:]: outcome[key] for key in further}  # The specs must cover these too.
        self._describe({key: values for key, values in outcome.items() if key[-1] == "reward"})

    def _describe(self, rewards: Tensors) -> None:
        def specs(entries: dict[Key, Any]) -> Composite:
            composite = Composite(shape=self.batch_size, device=self.device)
            for key, x in entries.items():
                kind = Categorical if key[-1] in ENDINGS else Unbounded
                options = {"device": self.device} | ({"n": 2} if kind is Categorical else {})
                composite[key] = kind(shape=x.shape, dtype=x.dtype, **options) if isinstance(x, Tensor) else x
            return composite

        actions = {}
        for group in self.envs.spaces.groups:
            shape = (*self.batch_size, *group.agent_shape, group.action.size)
            space = group.action
            reals = space.size - len(space.choices)
            dtype = getattr(torch, space.policy_dtype.name)
            lowest = [-1] * reals + [0] * len(space.choices)
            highest = [1] * reals + [n - 1 for n in space.choices]
            bounds = (torch.tensor(bound, dtype=dtype).expand(shape) for bound in (lowest, highest))
            actions[group.key("action")] = Bounded(*bounds, shape, self.device, dtype)
        self.observation_spec = specs({key: x for key, x in self._observe().items() if key[-1] not in ENDINGS})
        self.full_done_spec = specs(self._not_ended)
        self.full_reward_spec = specs(rewards)
        self.full_action_spec = specs(actions)

    def _tensors(self, arrays: dict[Key, Any]) -> Tensors:
        """Copy arrays that the envs will overwrite."""
        return {key: x.clone() if isinstance(x, Tensor) else torch.tensor(x) for key, x in arrays.items()}

    def _observe(self) -> Tensors:
        place = move(
            {PLACE: torch.tensor([self.envs.progress.seed, self.steps]).repeat(self.envs.num_envs, 1)}, self.device
        )
        fixed = self._not_ended | self._further | {EPISODE: self._no_episodes}
        return self._tensors(self.envs.seen) | self.memory | fixed | place

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: object) -> TensorDict:
        return self._as_tensordict(self._tensors(self._observe()))

    def _step(self, tensordict: TensorDict) -> TensorDict:
        envs = self.envs
        given = flatten(tensordict)
        actions = {
            key: envs.backend.buffers.arrays.of(given[key].clone())
            for key in (x.key("action") for x in envs.spaces.groups)
        }
        try:
            with self.stepping:
                envs.step(actions)
        except Exception as error:
            if self.error_file is None:
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.error_file.write_text(f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")
            raise SystemExit(1) from None
        self.history.add(actions)
        self.steps += 1
        self.memory = {key: given["next", *key] for key in self.memory}
        self._upcoming = self._observe()
        outcome = {key_in_next(key)[1:]: values for key, values in self._tensors(envs.outcome).items()}
        return self._as_tensordict(self._upcoming | outcome | ({EPISODE: self._episodes()} if self.error_file else {}))

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """Step. Nothing is left to reset, and asking again which episodes ended would make the host wait."""
        return self.step(tensordict), self._as_tensordict(self._upcoming)

    def count_from_zero(self) -> None:
        """Number the coming steps as a new collector expects them."""
        self.steps = 0

    def _as_tensordict(self, tensors: Tensors) -> TensorDict:
        return to_tensordict(tensors, self.batch_size)

    def _episodes(self) -> Tensor:
        envs = self.envs
        table = np.full(self._no_episodes.shape, np.nan, np.float32)
        returns = (as_numpy(each).reshape(envs.num_envs, -1) for each in envs.statistics.returns)
        running = np.column_stack([np.zeros(envs.num_envs), envs.progress.lengths, *returns])
        table[:, : running.shape[1]] = running
        for episode in envs.statistics.take_finished():
            infos = (episode.info.get(key, np.nan) for key in envs.statistics.metric_names)
            table[episode.env] = [1, episode.length, *episode.returns, *infos]
        return torch.from_numpy(table).to(self.device)

    def _set_seed(self, seed: int | None) -> None:
        if self.error_file is not None:
            seed_globals(derive_seed(seed or 0, "globals"))
        self.envs.start(derive_seed(seed or 0, "envs"))

    def close(self, **kwargs: object) -> None:
        if self.error_file is not None:  # In the learner's process the envs outlive a collector.
            self.envs.close()
            super().close(**kwargs)


def episode_of(env: int, row: np.ndarray, names: Sequence[str]) -> Episode:
    """Read one env's row of `EPISODE`."""
    returns, values = np.split(row[2:], [len(row) - 2 - len(names)])
    info = {key: value for key, value in zip(names, values.tolist(), strict=True) if not np.isnan(value)}
    return Episode(env, returns.astype(np.float64), int(row[1]), info)


class TorchRLEnvMaker:
    """What a collector calls to get its env, in the learner's process or in another.

    Attributes:
        local: The env in the learner's process, if one was asked for there. Every such call gets the same one.
    """

    def __init__(self, open_envs: Callable[[int], Envs], seed: int, memory: Tensors, error_file: Path) -> None:
        self.open_envs = open_envs
        self.seed = seed
        self.memory = memory
        self.error_file = error_file
        self.learner_pid = os.getpid()
        self.local: AsTorchRLEnv | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"local": None}

    def __deepcopy__(self, memo: object) -> "TorchRLEnvMaker":
        return self

    def __call__(self) -> AsTorchRLEnv:
        if os.getpid() == self.learner_pid:
            if self.local is None:
                self.local = AsTorchRLEnv(self.open_envs(self.seed), self.memory)
            return self.local
        if (parent := multiprocessing.parent_process()) is not None and parent.pid == self.learner_pid:
            outlast_stop_signals(self.learner_pid)
        seed_globals(derive_seed(self.seed, "globals"))
        return AsTorchRLEnv(self.open_envs(self.seed), self.memory, self.error_file)
