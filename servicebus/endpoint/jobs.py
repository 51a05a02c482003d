"""A worker's background jobs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.outages import Outages
from servicebus.ports.clock import IClock

log = get_logger(__name__)

_PAUSE_AFTER_ERROR = 5.0


@dataclass(frozen=True, slots=True)
class BackgroundJob:
    name: str
    work: Callable[[], Awaitable[object]]
    """Gives True if it left work, and is then called again at once."""
    seconds: float
    longest: float | None = None
    """If set, the pause doubles up to this while there is nothing to do, and so does that after failures."""

    async def repeat(self, clock: IClock, outages: Outages) -> NoReturn:
        idle = failing = self.seconds
        while True:
            try:
                try:
                    more = await self.work()
                except UnavailableError:
                    more = await outages.wait_out(self.work, while_=lambda: True)
            except Exception:
                log.exception("A background job failed and will run again", job=self.name)
                await clock.sleep(failing if self.longest else self.seconds + _PAUSE_AFTER_ERROR)
                failing = self._longer(failing)
                continue
            failing = self.seconds
            await clock.sleep(0 if more else idle)
            idle = self.seconds if more else self._longer(idle)

    def _longer(self, pause: float) -> float:
        return min(2 * pause, self.longest or pause)
