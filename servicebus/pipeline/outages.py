"""Waiting for a store or a broker to come back."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from servicebus.drivers.urls import redact
from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.ports.clock import IClock, to_millis

T = TypeVar("T")
log = get_logger(__name__)

# About half a minute. After that a message goes back to its queue, so no broker finds it held too long.
_TRIES = 11
_LOG_EVERY_MS = 5000


class Outages:
    def __init__(self, clock: IClock) -> None:
        self._clock = clock
        self._waiting = 0
        self._logged_at = 0
        self.cause = ""
        """What the latest failed try said, with no password in it."""

    @property
    def ongoing(self) -> bool:
        return self._waiting > 0

    async def retry_during_outage(
        self, call: Callable[[], Awaitable[T]], *, while_: Callable[[], bool] | None = None
    ) -> T:
        """`wait_out`, after a bare first try: tenacity costs too much for every message."""
        try:
            return await call()
        except UnavailableError:
            return await self.wait_out(call, while_=while_)

    async def wait_out(
        self,
        call: Callable[[], Awaitable[T]],
        *,
        while_: Callable[[], bool] | None = None,
        errors: tuple[type[Exception], ...] = (UnavailableError,),
    ) -> T:
        """Call again with growing pauses: a bounded number of times, or as long as `while_` holds."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(errors),
            wait=wait_exponential(multiplier=0.1, max=5),
            stop=lambda state: state.attempt_number >= _TRIES if while_ is None else not while_(),
            sleep=self._clock.sleep,
            before_sleep=self._report,
            reraise=True,
        )
        self._waiting += 1
        try:
            async for attempt in retrying:
                with attempt:
                    result = await call()
            return result
        finally:
            self._waiting -= 1

    def _report(self, state: RetryCallState) -> None:
        # Every message in hand waits for the same server, so one line speaks for them all.
        now = to_millis(self._clock.now())
        self.cause = redact(str(state.outcome and state.outcome.exception()))
        if abs(now - self._logged_at) >= _LOG_EVERY_MS:
            self._logged_at = now
            log.warning("Waiting for a server", error=self.cause)
