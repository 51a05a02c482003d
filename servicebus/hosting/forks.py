"""A process that a handler forks is no worker, and must not act as one."""

import os
import signal
import threading
from collections.abc import Sequence

_STOPS = (signal.SIGTERM, signal.SIGINT)


def disown_forks(pipes: Sequence[int]) -> None:
    """Take the worker's pipes and signal handling from each child.

    A child would ignore the signal that should end it, and pass it to the worker through the wake-up pipe.
    """
    worker, forking = os.getpid(), threading.local()

    def hold_signals() -> None:
        # A signal may come before the child has run at all. A child's own children are its own affair.
        if os.getpid() == worker:
            forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)

    def release_signals() -> None:
        if (mask := vars(forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def disown() -> None:
        if hasattr(forking, "mask"):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for pipe in pipes:
                os.close(pipe)
            release_signals()

    os.register_at_fork(before=hold_signals, after_in_parent=release_signals, after_in_child=disown)
