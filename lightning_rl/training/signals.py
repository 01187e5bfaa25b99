"""Stopping on a signal, or on another process's death, with the run saved."""

import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from lightning_rl import internals
from lightning_rl.errors import ActorDiedError, RunError
from lightning_rl.training.callback import Model, RunCallback, RunCallbacks, find_callback, the_callback
from lightning_rl.training.files import RunCheckpoint, RunFiles, resume_advice
from lightning_rl.training.logging import Logging

# A launcher passes on a SIGTERM that the whole job already got. One that follows this soon is such an echo.
ECHO_SECONDS = 0.5
# Ranks ask each other at the end of a round, once either so many updates or so many steps of each env have passed.
UPDATES_BETWEEN_ASKING, STEPS_BETWEEN_ASKING = 16, 64


class Signals(RunCallback):
    """Notes a request to stop, for the ranks to agree on between two updates. A second request stops at once.

    Lightning's own handler does not save, and communicates from inside the handler, which can deadlock.

    Attributes:
        received: The signal's number, or 0.
    """

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._step = trainer.global_step
        if threading.current_thread() is threading.main_thread():
            numbers = {signal.SIGTERM, signal.SIGINT, *_hang_up(), *internals.requeue_signals(trainer)}
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        if internals.take_early_sigterm(trainer):
            self.received = signal.SIGTERM

    def _note(self, number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        again = self.received == number
        if again and (number == signal.SIGINT or time.monotonic() - self._received_at > ECHO_SECONDS):
            self._say(f"Stopped at once by a second {name}. {resume_advice(self.trainer)}")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        if not again:
            self._say(f"Got {name}: saving after the present update. A second one stops at once.")
            self.received = number
            self._received_at = time.monotonic()

    def _say(self, message: str) -> None:
        rank = f"Rank {self.trainer.global_rank}: " if self.trainer.world_size > 1 else ""
        with suppress(OSError):  # The terminal may be gone.
            os.write(2, f"\n{rank}{message}\n".encode())  # `print` is not safe in a signal handler.

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._stop_if_asked()

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        updated = trainer.global_step > self._step
        self._step = trainer.global_step
        if updated and (trainer.world_size == 1 or self._time_to_ask()) and not trainer.is_last_batch:
            self._stop_if_asked()

    def _time_to_ask(self) -> bool:
        """Whether the ranks should spend a collective on asking each other."""
        stream = self.stream
        updates, position = self._asked_at
        frames = STEPS_BETWEEN_ASKING * stream.run.num_envs * stream.run.world.size
        due = self._step - updates >= UPDATES_BETWEEN_ASKING or stream.position - position >= frames
        return due and self.model.loop.between_rounds

    def _stop_if_asked(self) -> None:
        trainer = self.trainer
        world = self.data.world
        received = self.received  # Read once, as a signal may come between two collectives.
        self._asked_at = (trainer.global_step, self.stream.position)
        if not world.total(received):
            return
        number = max(world.gather(received))
        self._save()
        if number != signal.SIGINT:
            the_callback(trainer, RunFiles).await_restart()
        place = f"{self.stream.position} {self.stream.unit}"
        rank_zero_info(f"Stopped by {signal.Signals(number).name} at {place}. {resume_advice(trainer)}")
        if number in internals.requeue_signals(trainer) and callable(handler := self._previous.get(number)):
            handler(number, None)
        internals.wait_for_ranks(trainer)
        raise SystemExit(128 + number)

    def _save(self) -> None:
        the_callback(self.trainer, Logging).flush()
        if (checkpoint := find_callback(self.trainer, RunCheckpoint)) is not None:
            checkpoint.save_last_now(self.trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.close()

    def close(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def lost_peer(self) -> str:
        """Say what it means that another rank no longer answers."""
        return "Another process of the run has died or stopped with an error."

    def save_after_crash(self, exception: BaseException) -> None:
        """Save if the learner is sound, and add the way to resume to an error that ends the run."""
        trainer = self.trainer
        if isinstance(exception, ActorDiedError) and trainer.world_size == 1 and trainer.training and self._previous:
            self.data.close()
            self._stop_if_asked()  # A signal to the whole job ends the actors first.
            self._save()
        if isinstance(exception, RunError) and (advice := resume_advice(trainer)):
            exception.args = (f"{str(exception).rstrip('.')}. {advice}",)
        elif trainer.world_size > 1 and _is_from_a_collective(exception):
            self.data.close()
            raise RunError(f"{self.lost_peer()} {resume_advice(trainer)}".strip()) from exception

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        try:
            if self.fitting:
                self.save_after_crash(exception)
        except BaseException:  # Lightning will not get to the other callbacks.
            the_callback(trainer, RunCallbacks).close()
            raise
        self.close()


def _hang_up() -> list[int]:
    """Return the signal of a closed terminal, unless it is ignored, as under nohup, or the user handles it."""
    return [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else []


def _is_from_a_collective(exception: BaseException) -> bool:
    """Gloo reports a lost peer as a plain `RuntimeError`, so it is known by where it was raised or by its words."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(exception.__traceback__)]
    from_torch = bool(modules) and modules[-1].startswith("torch.distributed")
    return isinstance(exception, RuntimeError) and (from_torch or bool(re.search(r"gloo|NCCL", str(exception))))
