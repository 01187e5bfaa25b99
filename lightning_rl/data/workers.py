"""Actor processes that collect while the learner trains, on TorchRL's multi-process collectors."""

import functools
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import AsyncCollector
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from lightning_rl.data.learner import Learner, Run
from lightning_rl.envs.base import Envs, Episode
from lightning_rl.envs.worker_signals import outlast_stop_signals
from lightning_rl.errors import ActorDiedError
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors
from lightning_rl.seeding import derive_seed, seed_globals
from lightning_rl.state import State
from lightning_rl.tensors import Key, to_tensordict

# Our keys cross TorchRL's collector as flat names, so that it takes none of them for a signal to reset.
SEPARATOR = "|"


def _name(role: str, key: Key) -> str:
    return SEPARATOR.join((role, *key))


def _with_role(data: Any, role: str) -> dict[Key, Any]:
    keys = {name: tuple(name.split(SEPARATOR)) for name in data.keys()}  # noqa: SIM118
    return {key[1:]: data[name] for name, key in keys.items() if key[0] == role and key[1:]}


class _WorkerEnv(EnvBase):
    """`Envs` as a TorchRL env. They reset themselves, so it never reports an ending."""

    def __init__(self, open_envs: Callable[[int], Envs], seed: int, error_file: Path, parent: int) -> None:
        outlast_stop_signals(parent)
        seed_globals(derive_seed(seed, "globals"))
        envs = open_envs(seed)
        super().__init__(batch_size=[envs.num_envs])
        self.envs, self.error_file = envs, error_file
        specs = {name: Unbounded(value.shape, dtype=value.dtype) for name, value in self._observe().items()}
        self.observation_spec = Composite(specs, shape=self.batch_size)
        self.reward_spec = Unbounded((envs.num_envs, 1))
        actions = {
            _name("action", group.key("action")): Unbounded(
                (envs.num_envs, *group.agent_shape, group.action.size),
                dtype=torch.float32 if group.action.continuous else torch.int64,
            )
            for group in envs.spaces.groups
        }
        self.full_action_spec = Composite(actions, shape=self.batch_size)

    def _observe(self) -> TensorDict:
        envs = self.envs
        agents = max(1, len(envs.spaces.agents))
        ended = np.full((envs.num_envs, 1 + agents + len(envs.info_keys)), np.nan)
        for episode in envs.finished:
            ended[episode.env] = [
                episode.length,
                *episode.returns,
                *(episode.info.get(key, np.nan) for key in envs.info_keys),
            ]
        envs.finished.clear()
        arrays = {_name("seen", key): values for key, values in envs.seen.items()}
        arrays |= {_name("outcome", key): values for key, values in envs.outcome.items()} | {"ended": ended}
        arrays["running"] = np.column_stack([envs.lengths, *(each.reshape(envs.num_envs, -1) for each in envs.returns)])
        return TensorDict({name: torch.tensor(values) for name, values in arrays.items()}, self.batch_size)

    def _reset(self, tensordict: object = None, **kwargs: object) -> TensorDict:
        return self._observe()

    def _step(self, tensordict: TensorDict) -> TensorDict:
        try:
            self.envs.step({key: values.numpy() for key, values in _with_role(tensordict, "action").items()})
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.error_file.write_text(f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")
            raise SystemExit(1) from None
        no_ending = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        return self._observe().update({"reward": no_ending.float(), "done": no_ending, "terminated": no_ending.clone()})

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing: the envs were seeded when they were opened."""

    def close(self, **kwargs: object) -> None:
        self.envs.close()
        super().close(**kwargs)


class _WorkerPolicy:
    """Acts with actors whose weights are in shared memory."""

    def __init__(self, actors: Actors, num_envs: int) -> None:
        self.acting = Acting(actors, num_envs, "cpu", explore=True)

    @torch.no_grad()
    def __call__(self, tensordict: TensorDict) -> TensorDict:
        memory = self.acting.memory
        actions = self.acting({key: values.numpy() for key, values in _with_role(tensordict, "seen").items()})
        tensordict.update({_name("memory", key): values for key, values in memory.items()})
        return tensordict.update({_name("action", key): torch.from_numpy(values) for key, values in actions.items()})


class WorkerCollector:
    """Joins one rollout from each actor process. Each goes on to its next rollout at once.

    One `AsyncCollector` per process, unlike one `MultiAsyncCollector`, keeps every env's steps in order and in step.
    """

    def __init__(
        self,
        open_envs: Callable[[int], Envs],
        learner: Learner,
        run: Run,
        workers: int,
        refresh_interval: int,
        info_keys: Sequence[str],
    ) -> None:
        self.learner, self.refresh_interval, self.info_keys = learner, refresh_interval, info_keys
        self.shared = copy_modules(learner.actors).cpu().eval().requires_grad_(False).share_memory()
        self._folder = tempfile.TemporaryDirectory(prefix="lightning_rl_")
        self._rollouts = 0
        self._episodes: list[Episode] = []
        self._running: list[Episode] = []
        self._collectors: list[Any] = []
        share, threads = run.num_envs // workers, torch.get_num_threads()
        try:
            for worker in range(workers):
                seed = derive_seed(run.derive("envs"), worker, learner.frames)
                self._collectors.append(
                    AsyncCollector(
                        functools.partial(_WorkerEnv, open_envs, seed, self._error_file(worker), os.getpid()),
                        _WorkerPolicy(self.shared, share),
                        frames_per_batch=share * learner.rollout_size().steps,
                        trust_policy=True,
                        num_threads=threads,
                    )
                )
        except BaseException:
            self.shutdown()
            raise
        self._iterators = [iter(collector) for collector in self._collectors]

    def _error_file(self, worker: int) -> Path:
        return Path(self._folder.name, str(worker))

    def update_policy_weights_(self) -> None:
        """Give every actor the learner's weights, normalisers and exploration rate."""
        self.shared.load_state_dict(self.learner.actors.state_dict())

    def collect(self) -> TensorDict:
        """Return the next rollout, `[envs, time]`."""
        if self._rollouts % self.refresh_interval == 0:
            self.update_policy_weights_()
        self._rollouts += 1
        data: Any = torch.cat([self._next(worker) for worker in range(len(self._iterators))])
        rollout = _with_role(data, "seen") | _with_role(data, "action") | _with_role(data, "memory")
        rollout |= {("next", *key): values for key, values in _with_role(data["next"], "outcome").items()}
        ended = data["next", "ended"].numpy()
        for env, time in np.argwhere(~np.isnan(ended[..., 0])):
            length, returns, info = np.split(ended[env, time], [1, ended.shape[2] - len(self.info_keys)])
            known = {key: value for key, value in zip(self.info_keys, info, strict=True) if not np.isnan(value)}
            self._episodes.append(Episode(int(env), returns, int(length[0]), known))
        running = enumerate(data["next", "running"][:, -1].numpy())
        self._running = [Episode(env, row[1:], int(row[0]), {}) for env, row in running]
        return to_tensordict({key: values.to(self.learner.device) for key, values in rollout.items()}, data.shape)

    def _next(self, worker: int) -> TensorDict:
        try:
            return next(self._iterators[worker])
        except (RuntimeError, OSError, EOFError) as error:
            file = self._error_file(worker)
            cause = file.read_text() if file.exists() else str(error).splitlines()[0]
            raise ActorDiedError(f"Actor process {worker} died: {cause}") from None

    def take_episodes(self) -> list[Episode]:
        """Return the episodes that ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def running_episodes(self) -> list[Episode]:
        """Return the episodes in progress, as far as they had come in the last rollout."""
        return self._running

    def state_dict(self) -> State:
        """Return nothing: the actors are ahead of the learner, so their episodes are not saved."""
        return {}

    def load_state_dict(self, state: State) -> bool:
        """Report that new episodes start."""
        return False

    def shutdown(self) -> None:
        """End the processes."""
        threads = torch.get_num_threads()
        while self._collectors:
            self._collectors.pop().shutdown(timeout=3, raise_on_error=False)
        torch.set_num_threads(threads)
        self._folder.cleanup()
