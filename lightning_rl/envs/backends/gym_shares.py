"""A list of Gymnasium envs that is dealt out among processes, which step their shares at the same time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.envs.access import Access, JoinedAccess, RemoteAccess, answer
from lightning_rl.envs.backends.base import Backend, Buffers, EnvTraits
from lightning_rl.envs.episodes import SUCCESS, Start
from lightning_rl.envs.gym_spaces import MASK, raw_mask
from lightning_rl.envs.processes import EnvProcesses
from lightning_rl.envs.reward_wrappers import Statistics
from lightning_rl.errors import ActorDiedError, UsageError

# For each key of `info`, each env's value.
Infos = dict[str, list[object]]
# What a share has written into each of its buffers, and the entries of `info` that were asked for.
Report = tuple[list[bytes], Infos]


def _arrays(buffers: Buffers) -> list[np.ndarray]:
    """Return all that a step writes. The frame, which is all that a reset writes, comes first."""
    return [*buffers.frame.values(), *buffers.results.values(), *buffers.raw_rewards.values()]


class Share:
    """One process's envs, behind methods whose arguments and results are quick to pickle. Indices count from its first.

    A whole `info` is not: pickling Hopper's takes a third as long as its step.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._frame = list(backend.buffers.frame.values())
        self._step = _arrays(backend.buffers)

    def traits(self) -> EnvTraits:
        return self.backend.traits

    def reset(self, indices: list[int], starts: list[Start], keys: list[str]) -> Report:
        self.backend.reset(np.array(indices), starts)
        return [array.tobytes() for array in self._frame], self.infos(keys)

    def step(self, active: list[int], actions: np.ndarray, keys: list[str]) -> Report:
        self.backend.step([actions], np.array(active))
        return [array.tobytes() for array in self._step], self.infos(keys)

    def infos(self, keys: list[str]) -> Infos:
        return {key: [self.backend.info(index, key) for index in range(self.backend.traits.num_envs)] for key in keys}

    def raw(self, index: int) -> tuple[object, object]:
        observation, info = self.backend.raw(index, "") or (None, None)
        return observation, {MASK: raw_mask(observation, info)}  # The rest of `info` may not be picklable.

    def reach(self, request: bytes) -> bytes:
        return answer(self.backend.access(), request)

    def reward_statistics(self) -> list[Statistics]:
        return self.backend.reward_statistics()

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        self.backend.load_reward_statistics(statistics)

    def close(self) -> None:
        self.backend.close()


class GymSharesBackend(Backend):
    """Gives the same steps as one list of all the envs would. A step is one message to each process, and one back.

    Args:
        shares: The envs of each process, from `deal`.
        make: Makes the backend for a number of envs, in a worker.
        make_own: Does so for the last share, if this process is to step that one itself. Each share then has
            a core.
    """

    def __init__(
        self,
        name: str,
        shares: Sequence[range],
        seed: int,
        make: Callable[[int], Backend],
        make_own: Callable[[int], Backend] | None = None,
    ) -> None:
        self._shares = shares
        self._own: Share | None = None
        self._own_number = len(shares) - 1 if make_own else None
        self._processes = EnvProcesses(
            name, shares[: self._own_number], lambda count: Share(make(count)), seed, own_cores=make_own is not None
        )
        workers = range(len(self._processes.processes))
        try:
            self._processes.send("traits", dict.fromkeys(workers, ()))
            if make_own is not None:
                self._own = Share(make_own(len(shares[-1])))
            each = list(self._processes.receive(workers).values())
            self.traits = _joined([*each, self._own.traits()] if self._own else each, shares[-1].stop)
            self.buffers = Buffers(self.traits)
        except BaseException:
            self._release()
            raise
        self._slices = [slice(share.start, share.stop) for share in shares]
        self._rows = [[_as_bytes(array[own]) for array in _arrays(self.buffers)] for own in self._slices]
        self._places = [(number, row) for number, share in enumerate(shares) for row in range(len(share))]
        self._keys = [SUCCESS]  # The entries of `info` that have been asked for. They come with every step.
        self._infos: dict[int, Infos] = {}
        self._statistics: list[Statistics] = []

    def _ask(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        """Call a method of the shares with these numbers, all at the same time."""
        theirs = {number: own for number, own in arguments.items() if number != self._own_number}
        results = {}
        self._processes.send(method, theirs)
        try:
            for number in arguments.keys() - theirs.keys():
                results[number] = getattr(self._own, method)(*arguments[number])
        finally:
            received = self._processes.receive(theirs)
        return received | results

    def _ask_all(self, method: str, *arguments: object) -> dict[int, Any]:
        return self._ask(method, dict.fromkeys(range(len(self._shares)), arguments))

    def _by_share(self, indices: np.ndarray) -> dict[int, list[int]]:
        """Return the rows that these envs have in each share."""
        rows: dict[int, list[int]] = {}
        for index in indices.tolist():
            number, row = self._places[index]
            rows.setdefault(number, []).append(row)
        return rows

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        start_of = {self._places[index]: start for index, start in zip(indices.tolist(), starts, strict=True)}
        arguments = {
            number: (rows, [start_of[number, row] for row in rows], self._keys)
            for number, rows in self._by_share(indices).items()
        }
        self._write(self._ask("reset", arguments))

    def step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        arguments = {
            number: (rows, actions[0][self._slices[number]], self._keys)
            for number, rows in self._by_share(active).items()
        }
        self._write(self._ask("step", arguments))

    def _write(self, reports: Mapping[int, Report]) -> None:
        for number, (contents, infos) in reports.items():
            for rows, content in zip(self._rows[number], contents, strict=False):
                rows[:] = content
            self._infos[number] = infos

    def info(self, index: int, key: str) -> object:
        if key not in self._keys:
            self._infos = self._ask_all("infos", [*self._keys, key])
            self._keys.append(key)
        number, row = self._places[index]
        return self._infos[number][key][row]

    def raw(self, index: int, agent: str) -> tuple[object, object]:
        number, row = self._places[index]
        return self._ask("raw", {number: (row,)})[number]

    def access(self) -> Access:
        return JoinedAccess([self._access_to(number) for number in range(len(self._shares))])

    def _access_to(self, number: int) -> Access:
        if self._own is not None and number == self._own_number:
            return self._own.backend.access()
        return RemoteAccess(lambda request: self._ask("reach", {number: (request,)})[number], len(self._shares[number]))

    def reward_statistics(self) -> list[Statistics]:
        """Return each env's statistics. Once the workers have ended, the last ones known."""
        if self.traits.normalizes_rewards and self._processes.workers.usable:
            with suppress(ActorDiedError):  # The next step raises it again.
                self._statistics = [own for share in self._ask_all("reward_statistics").values() for own in share]
        return self._statistics

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        # Older checkpoints have an empty first entry, for a vector env around the processes.
        self._statistics = statistics = statistics[1:] if statistics[:1] == [[]] else statistics
        if statistics:
            arguments = {number: (statistics[own],) for number, own in enumerate(self._slices)}
            self._ask("load_reward_statistics", arguments)

    def close(self) -> None:
        self.reward_statistics()
        self._release()

    def _release(self) -> None:
        self._processes.close()
        if self._own is not None:
            self._own.close()


def _joined(each: Sequence[EnvTraits], num_envs: int) -> EnvTraits:
    """Return the traits of the whole batch, if those of its shares agree."""
    first, *others = (replace(traits, num_envs=num_envs) for traits in each)
    for other in others:
        if (other.spaces, other.shapes_rewards) != (first.spaces, first.shapes_rewards):
            raise UsageError(
                f"The copies of {first.name} differ in their spaces or their reward wrappers: one has {first.spaces}, "
                f"and another {other.spaces}. Make them alike."
            )
    return first


def _as_bytes(rows: np.ndarray) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data
