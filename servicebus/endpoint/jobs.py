"""A worker's background jobs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.groups import contained
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.poison import reason_of
from servicebus.ports.clock import IClock
from servicebus.telemetry.stalls import Stall

log = get_logger(__name__)

_PAUSE_AFTER_ERROR = 5.0


@dataclass(slots=True)
class BackgroundJob:
    name: str
    work: Callable[[], Awaitable[object]]
    """Gives True if it left work, and is then called again at once."""
    seconds: float
    longest: float | None = None
    """If set, the pause doubles up to this while there is nothing to do, and so does that after failures."""
    news: asyncio.Event | None = None
    """If there is one, setting it ends the pause."""
    next_in: Callable[[], float] | None = None
    """If there is one, it gives each pause after a round that went well."""
    _trying_since: float | None = field(default=None, init=False)
    _error: str | None = field(default=None, init=False)

    async def repeat(self, clock: IClock, outages: Outages) -> NoReturn:
        idle = failing = self.seconds
        while True:
            try:
                try:
                    more = await self._try()
                except UnavailableError:
                    more = await outages.wait_out(self._try, while_=lambda: True)
            except Exception:
                log.exception("A background job failed and will run again", job=self.name)
                await clock.sleep(failing if self.longest else self.seconds + _PAUSE_AFTER_ERROR)
                failing = self._longer(failing)
                continue
            failing = self.seconds
            await self._pause(clock, 0 if more else self.next_in() if self.next_in else idle)
            idle = self.seconds if more else self._longer(idle)

    def stalls(self) -> Iterator[Stall]:
        if self._trying_since is not None:
            cause = self._error or "It has a large backlog, or a server is not answering."
            seconds = asyncio.get_running_loop().time() - self._trying_since
            yield Stall("job", self.name, seconds, f"This background job has not finished a round. {cause}")

    async def _try(self) -> object:
        if self._trying_since is None:
            self._trying_since = asyncio.get_running_loop().time()
        try:
            more = await contained(self.work(), f"The job {self.name}")
        except Exception as error:
            self._error = f"Its last try failed with {type(error).__name__}: {reason_of(error)}"
            raise
        self._trying_since = self._error = None
        return more

    async def _pause(self, clock: IClock, seconds: float) -> None:
        if self.news is None:
            await clock.sleep(seconds)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.news.wait()
        self.news.clear()

    def _longer(self, pause: float) -> float:
        return min(2 * pause, self.longest or pause)
