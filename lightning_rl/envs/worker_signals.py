"""Keeping env processes alive until the run that owns them has saved."""

import os
import signal
import sys
import threading


def outlast_stop_signals(parent: int) -> None:
    """In a worker: ignore Ctrl-C, and obey only the parent's SIGTERM.

    A terminal, torchrun and SLURM signal every process of a job at once, and the run cannot finish its rollout and save
    without its envs. Only Linux tells who sent a signal.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "linux":
        return

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(128 + signal.SIGTERM)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
