"""A caller can wait for an instance, whichever worker is driving it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Final, Protocol

from servicebus.ports.clock import IClock
from servicebus.workflows.core.instance import WorkflowInstance
from servicebus.workflows.core.states import Status

_FIRST_POLL: Final = 0.01
_LONGEST_POLL: Final = 0.5


class ITime(Protocol):
    @property
    def clock(self) -> IClock: ...
    def set_alarm(self, after: timedelta, ring: Callable[[], None]) -> Callable[[], None]: ...


class Waiters:
    """Waiters poll the store. A worker in the same process also wakes them."""

    def __init__(self) -> None:
        self._waiting: dict[str, set[asyncio.Event]] = {}

    def tell(self, instance: WorkflowInstance) -> None:
        if _at_rest(instance):
            for woken in self._waiting.get(instance.key, ()):
                woken.set()

    async def wait(
        self, key: str, load: Callable[[], Awaitable[WorkflowInstance]], timeout: timedelta, time: ITime
    ) -> WorkflowInstance:
        loop, woken, pause = asyncio.get_running_loop(), asyncio.Event(), _FIRST_POLL
        # Real time counts too, so that a test that forgets to move its clock does not hang.
        due_at, real_end = time.clock.now() + timeout, loop.time() + timeout.total_seconds()
        self._waiting.setdefault(key, set()).add(woken)
        try:
            while not _at_rest(instance := await load()):
                left, real_left = due_at - time.clock.now(), real_end - loop.time()
                if left <= timedelta(0) or real_left <= 0:
                    raise TimeoutError(
                        f"Workflow {instance.workflow} {key!r} is still "
                        f"{'paused' if instance.paused else instance.status} at step "
                        f"{instance.current_step} after {timeout}. Wait again, or check that step's owner."
                    )
                # A harness moves its clock only while an alarm is set, and so never during a load.
                cancel = time.set_alarm(left, woken.set)
                try:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(pause, real_left)):
                            await woken.wait()
                finally:
                    cancel()
                woken.clear()
                pause = min(pause * 1.5, _LONGEST_POLL)
            return instance
        finally:
            self._waiting[key].remove(woken)
            if not self._waiting[key]:
                del self._waiting[key]


def _at_rest(instance: WorkflowInstance) -> bool:
    return instance.status.terminal or instance.status == Status.MANUAL_INTERVENTION
