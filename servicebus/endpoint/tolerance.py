"""Background work that must not stop a worker when the store is down or hangs."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError

PATIENCE_SECONDS: Final = 5.0


class Tolerance:
    """A timeout, or an error of the class `of`, is no outage. `report` hears the first of each series."""

    def __init__(
        self, report: Callable[[str], object] = lambda _: None, *, of: type[Exception] = ServiceBusError
    ) -> None:
        self._report = report
        self._tolerated = of
        self.failing = False

    async def attempt(self, work: Callable[[], Awaitable[object]], seconds: float = PATIENCE_SECONDS) -> bool:
        """Say whether the work was done."""
        try:
            async with asyncio.timeout(seconds):
                await work()
        except (self._tolerated, TimeoutError) as error:
            if not self.failing:
                self._report(redact(str(error)) or "The store did not answer.")
            self.failing = True
        else:
            self.failing = False
        return not self.failing
