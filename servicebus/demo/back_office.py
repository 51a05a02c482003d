"""The rest of the showcase, which its overview shows: schedules, a limit, a pause, a retry and a stall."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from servicebus import Bus, ConsumeContext, Limit, Process, ProcessContext, ProcessData, RetryPolicy

RETRIED, STALLED = "R-1", "R-2"
_SUBSCRIBERS = 300
_REVIEWS = 8


@dataclass
class CountStock:
    pass


@dataclass
class CloseBooks:
    pass


@dataclass
class SendNewsletter:
    subscriber: int


@dataclass
class AskForReview:
    customer: int


@dataclass
class ReturnAsked:
    return_id: str


@dataclass
class ReturnReceived:
    return_id: str


@dataclass
class Return(ProcessData):
    stage: str = "on its way"


class BackOffice:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.closing = asyncio.Event()
        """Setting it ends the handler that hangs."""
        self._has_failed = asyncio.Event()
        retry = RetryPolicy(first_delay=timedelta(hours=1), max_delay=timedelta(hours=1))
        returns = Process("Return", Return, correlate_by="return_id", retry=retry)

        @returns.starts_with
        async def asked(message: ReturnAsked, data: Return, context: ProcessContext) -> None:
            context.send(ReturnReceived(message.return_id))

        @returns.handles
        async def received(message: ReturnReceived, data: Return, context: ProcessContext) -> None:
            if message.return_id == RETRIED:
                self._has_failed.set()
                raise TimeoutError("The warehouse did not answer within 10 seconds.")
            await self.closing.wait()

        @bus.handler(limit=Limit("mail provider", rate=1, trip_after=5))
        async def mail(message: SendNewsletter | AskForReview, context: ConsumeContext) -> None:
            pass

        @bus.handler
        async def keep_books(message: CountStock | CloseBooks, context: ConsumeContext) -> None:
            pass

        bus.include(returns)
        bus.schedule("count stock", CountStock(), every=timedelta(seconds=30))
        bus.schedule("close the books", CloseBooks(), cron="0 2 * * *", timezone="UTC")

    async def cause_trouble(self) -> None:
        bus = self._bus
        await bus.pause(AskForReview, actor="demo", reason="The wording is being reviewed")
        messages = [
            *map(ReturnAsked, (RETRIED, STALLED)),
            *map(AskForReview, range(_REVIEWS)),
            *map(SendNewsletter, range(_SUBSCRIBERS)),
        ]
        await asyncio.gather(*map(bus.send, messages))
        await self._has_failed.wait()
