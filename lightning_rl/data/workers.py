"""Actor processes that collect while the learner trains."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import TensorDict
from torchrl.collectors import AsyncCollector
from torchrl.envs import EnvBase

from lightning_rl.errors import ActorDiedError

EnvMakers = Callable[[], EnvBase] | Sequence[Callable[[], EnvBase]]


class ActorProcesses:
    """A collector that yields one batch from each process in turn. Each goes on to its next batch at once.

    One `AsyncCollector` for each process, unlike one `MultiAsyncCollector`, keeps a fast process from running ahead.
    The policy's weights must be in shared memory.
    """

    def __init__(
        self, makers: EnvMakers, policy: Callable[[TensorDict], TensorDict], frames_per_batch: int, total_frames: int
    ) -> None:
        makers = makers if isinstance(makers, Sequence) else [makers]
        self.num_workers = len(makers)
        self._collectors: list[AsyncCollector] = []
        options = {"frames_per_batch": frames_per_batch // len(makers), "num_threads": torch.get_num_threads()}
        try:
            for maker in makers:  # TorchRL would give a module a copy of the weights, so it gets a function.
                self._collectors.append(AsyncCollector(maker, functools.partial(policy), trust_policy=True, **options))
        except BaseException:
            self.shutdown()
            raise

    def __iter__(self) -> Iterator[TensorDict]:
        for number, batches in itertools.cycle(enumerate(map(iter, self._collectors))):
            try:
                yield next(batches)
            except (RuntimeError, OSError, EOFError) as error:
                raise ActorDiedError(f"Actor process {number} died: {first_line(error)}") from None

    def shutdown(self) -> None:
        """End the processes."""
        while self._collectors:
            self._collectors.pop().shutdown(timeout=3, raise_on_error=False)


def first_line(error: Exception) -> str:
    """Return an error's message, without any traceback that TorchRL has put into it."""
    return str(error).partition("\n")[0] or type(error).__name__
