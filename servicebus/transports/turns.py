"""Programs that take messages out of a queue by browsing it do so in turn, or both would take each one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Protocol
from uuid import uuid4

from servicebus.errors import BrokerUnavailableError

LEASE_SECONDS = 5.0
_TURN_WITHIN = 300.0


class Claim(Protocol):
    def __call__(self, *, holder: str, milliseconds: int, new: bool) -> Awaitable[bool]:
        """Extend the turn, if it is the holder's. A `new` holder may take one that has lapsed."""


@asynccontextmanager
async def leased_turn(queue: str, claim: Claim) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Give a check to await before each message is taken. It raises if another program has taken over."""
    holder, safe_until = uuid4().hex, 0.0

    async def extend(*, new: bool = False) -> bool:
        nonlocal safe_until
        asked_at = monotonic()
        if held := await claim(holder=holder, milliseconds=round(LEASE_SECONDS * 1000), new=new):
            safe_until = asked_at + LEASE_SECONDS / 2
        return held

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            with suppress(BrokerUnavailableError):
                await extend()

    async def check() -> None:
        if monotonic() > safe_until and not await extend():
            raise BrokerUnavailableError(
                f"This program was held up for so long that it lost its turn at queue {queue!r}. Start again."
            )

    deadline, pause = monotonic() + _TURN_WITHIN, 0.02
    while not await extend(new=True):
        if monotonic() > deadline:
            raise BrokerUnavailableError(
                f"Another program has been taking messages from queue {queue!r} for {_TURN_WITHIN:g} s. "
                "Wait for it to end."
            )
        await asyncio.sleep(pause := min(pause * 2, 0.5))
    renewing = asyncio.create_task(keep_renewing(), name=f"turn at {queue}")
    try:
        yield check
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])
        with suppress(BrokerUnavailableError):  # It lapses.
            await claim(holder=holder, milliseconds=0, new=False)
