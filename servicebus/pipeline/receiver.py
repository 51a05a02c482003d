"""The deliveries that a worker has in hand, each in a task of its own."""

import asyncio
import time
from contextlib import suppress

from servicebus.errors import MessageRefusedError, UnavailableError, UsageError
from servicebus.logs import get_logger
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.steps import Pipeline
from servicebus.ports.transport import IDelivery
from servicebus.telemetry.contexts import branch

log = get_logger(__name__)

_HAND_BACK_SECONDS = 2


class Receiver:
    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self._loop = asyncio.get_running_loop()
        self.broken: asyncio.Future[BaseException] = self._loop.create_future()
        """This is set if a delivery could be neither handled nor replaced. Only a restart requeues it."""
        self.pipeline = pipeline
        self.last_consumed_at: float | None = None
        self._runtime = runtime
        self.in_hand: dict[asyncio.Task[None], IDelivery] = {}
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self.in_hand)

    def receive(self, delivery: IDelivery, *, suspect: bool = False) -> asyncio.Task[None] | None:
        if self._closed:
            return None
        self.last_consumed_at = time.time()
        work = self.pipeline.process(delivery, suspect)
        context = branch(self._runtime.context, new_unit=True)
        task = self._loop.create_task(work, context=context)
        self.in_hand[task] = delivery
        task.add_done_callback(self._finished)
        return task

    async def finish(self) -> None:
        """Wait until nothing is in hand."""
        while self.in_hand:
            await asyncio.wait(self.in_hand)

    def abandon(self) -> dict[asyncio.Task[None], IDelivery]:
        """Cancel what is in hand, and take no more."""
        self._closed = True
        for task in self.in_hand:
            task.cancel()
        return dict(self.in_hand)

    async def hand_back(self, abandoned: dict[asyncio.Task[None], IDelivery]) -> None:
        """Requeue work that a stop cut short. Left to the broker, it would count as a crash."""

        async def replace(task: asyncio.Task[None], delivery: IDelivery) -> None:
            await asyncio.wait([task])
            if task.cancelled() and delivery.held and not delivery.redelivered:
                with suppress(UnavailableError, MessageRefusedError):
                    await self._runtime.sender.keep(self._runtime.endpoint, delivery.envelope)
                    delivery.ack()

        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                await asyncio.gather(*(replace(*item) for item in abandoned.items()))

    def _finished(self, task: asyncio.Task[None]) -> None:
        delivery = self.in_hand.pop(task)
        if not task.cancelled():
            error = task.exception()
        else:
            error = None if self._closed else UsageError("A task of the bus was cancelled from outside.")
        if error is not None and delivery.held and not self.broken.done():
            log.critical("A message can be neither handled nor requeued; restart this worker", exc_info=error)
            self.broken.set_result(error)
