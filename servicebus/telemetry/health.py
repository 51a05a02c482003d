"""Health checks: what one says, and running them so that none can fail or hold up the others."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Final, Literal, TypeAlias

from servicebus.drivers.urls import redact
from servicebus.errors import UsageError
from servicebus.telemetry.tally import plain

CHECK_SECONDS: Final = 5.0


@dataclass(frozen=True, slots=True)
class Health:
    """What a health check found. Only "unhealthy" fails `/ready`."""

    status: Literal["healthy", "degraded", "unhealthy"]
    description: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.status not in ("healthy", "degraded", "unhealthy"):
            raise UsageError(f'{self.status!r} is not a status. Use "healthy", "degraded" or "unhealthy".')


Check: TypeAlias = Callable[[], Awaitable[Health]]


class CheckRunner:
    def __init__(self) -> None:
        self._overdue: dict[str, asyncio.Task[Health]] = {}
        """The runs that were cancelled for taking too long. One that ignores this gets no company."""

    async def run(self, checks: Mapping[str, Check]) -> dict[str, Health]:
        return dict(zip(checks, await asyncio.gather(*starmap(self._run, checks.items())), strict=True))

    async def _run(self, name: str, check: Check) -> Health:
        if name in self._overdue and not self._overdue[name].done():
            return Health("unhealthy", "An earlier run of the check was cancelled, and has not ended.")
        run = asyncio.create_task(_outcome(check))
        try:
            await asyncio.wait([run], timeout=CHECK_SECONDS)
        finally:
            run.cancel()
        if not run.done():
            self._overdue[name] = run
            return Health("unhealthy", f"The check took more than {CHECK_SECONDS:g} s.")
        return Health("unhealthy", "The check was cancelled.") if run.cancelled() else run.result()


async def _outcome(check: Check) -> Health:
    try:
        result: object = await check()
    except BaseException as error:
        # This task is the check's alone, so not even an exit or a cancellation is meant for anything else.
        return Health("unhealthy", described(error))
    if not isinstance(result, Health):
        return Health("unhealthy", f"The check returned {type(result).__name__}. Have it return a Health.")
    return result


def described(error: BaseException) -> str:
    text = ""
    with suppress(BaseException):  # A user's error may have a broken `__str__`.
        text = str(error)
    return plain(redact(f"{type(error).__name__}: {text}"), 1024)
