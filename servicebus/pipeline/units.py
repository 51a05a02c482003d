"""A library may hold a handler's writes back. They have to reach its transaction before the save."""

from collections.abc import Awaitable, Callable
from typing import Protocol


class IUnitOfWork(Protocol):
    async def flush(self) -> None:
        """The handler has succeeded. This runs within its timeout and its middleware."""

    async def finish(self, error: BaseException | None) -> None:
        """The middleware has ended too. What this raises fails the run, in place of the error."""


class UnitHolder:
    """Each run in a transaction has one, which is empty until a library asks for the transaction."""

    unit: IUnitOfWork | None = None

    async def flush_after(self, handler: Callable[[], Awaitable[object]]) -> None:
        await handler()
        if self.unit is not None:
            await self.unit.flush()

    async def finish_after(self, run: Callable[[], Awaitable[object]]) -> None:
        try:
            await run()
        except BaseException as error:
            if self.unit is not None:
                await self.unit.finish(error)
            raise
        if self.unit is not None:
            await self.unit.finish(None)
