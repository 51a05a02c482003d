"""A worker looks after the queues of endpoints that came before its own.

It takes what arrives at those that were retired into it. If messages lie unread in the queue of one that it
took sagas over from, and that nobody has retired, it shows a stall.
"""

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.predecessors import endpoint_row
from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import Tolerance
from servicebus.errors import QueueNotFoundError, ServiceBusError
from servicebus.formats.endpoints import EndpointState
from servicebus.logs import get_logger
from servicebus.pipeline.pauses import pauses_row
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.transport import IConnection, IDelivery, IQueueListing
from servicebus.telemetry.stalls import Stall

log = get_logger(__name__)

FORWARD_SECONDS = 2.0
LOOK_SECONDS = 6.0
_MISSING_SECONDS: Final = 600.0
"""RabbitMQ logs each question about a missing queue, so one is asked about only this often."""
_QUIET_SECONDS: Final = 0.25
_PREFETCH: Final = 200


class FormerEndpoints:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._endpoint = session.registry.name
        self._named = {
            name
            for storage in session.adapters.storages.values()
            for name in _prefixes(storage.definition.data_type or "", self._endpoint)
        }
        self._own = EndpointState()
        self._missing_until: dict[str, float] = {}
        self._unread: dict[str, tuple[float, int]] = {}
        """By queue: since when messages have lain there, and how many."""

    def jobs(self) -> Iterator[BackgroundJob]:
        if self._session.adapters.time_passes:
            yield BackgroundJob("former endpoints", self._look, LOOK_SECONDS)
            yield BackgroundJob("forwarding", self._forward, FORWARD_SECONDS)

    def stalls(self) -> Iterator[Stall]:
        for name, (since, count) in self._unread.items():
            command = shlex.join(["servicebus", "endpoints", "retire", name, "--into", self._endpoint])
            detail = (
                f"Nothing reads the queue {name!r}, which has {count:,} waiting, and this endpoint has its "
                f"sagas. If it was renamed, run `{command}`. If not, start its workers."
            )
            yield Stall("queue", name, asyncio.get_running_loop().time() - since, detail)

    async def _look(self) -> None:
        # An endpoint may use its store for nothing else. The job that reads pauses tells of its faults.
        await Tolerance().attempt(self._read_own_row)
        unread, now = {}, asyncio.get_running_loop().time()
        for name in {*self._named, *self._own.took_over_from, *self._own.forwarded_from}:
            # A broker may keep this worker from other endpoints' queues.
            with suppress(ServiceBusError):
                count = await self._depth(name)
                if count and await self._is_left_behind(name) and await self._has_no_consumer(name):
                    unread[name] = self._unread.get(name, (now,))[0], count
        self._unread = unread

    async def _read_own_row(self) -> None:
        own = await self._row_of(self._endpoint)
        if own.forwarded_from != self._own.forwarded_from:
            self._missing_until.clear()
        self._own = own

    async def _forward(self) -> None:
        for name in self._own.forwarded_from:
            for source, target in queue_pairs(name, self._endpoint):
                if await self._depth(source) and await self._is_retired(name):
                    with suppress(QueueNotFoundError):
                        count = await forward_waiting(self._session.connection, source, target)
                        log.info("Took messages from a retired endpoint", queue=source, count=count)

    async def _is_retired(self, name: str) -> bool:
        """One that has a row again has been started again, as in a rollback, and keeps its messages."""
        return name in self._own.forwarded_from and await self._row_of(name) == EndpointState()

    async def _is_left_behind(self, name: str) -> bool:
        """One that is paused, or whose code has none of our sagas, answers for its own queue."""
        if (store := self._session.adapters.shared) is None:
            return True
        row, ours = await self._row_of(name), self._session.adapters.storages.values()
        if row == EndpointState():
            return name not in self._own.forwarded_from
        paused = any(it.target.kind == "endpoint" for it in (await pauses_row(store, name).read()).pauses)
        return not paused and any(it.data_type in row.sagas for it in ours)

    async def _row_of(self, endpoint: str) -> EndpointState:
        if (store := self._session.adapters.shared) is None:
            return EndpointState()
        await self._session.open_shared_store()
        return await endpoint_row(store, endpoint).read()

    async def _depth(self, queue: str) -> int:
        now = asyncio.get_running_loop().time()
        if now >= self._missing_until.get(queue, now):
            try:
                return await self._session.connection.depth(queue)
            except QueueNotFoundError:
                self._missing_until[queue] = now + _MISSING_SECONDS
        return 0

    async def _has_no_consumer(self, queue: str) -> bool:
        transport = self._session.adapters.transport
        listed = await transport._list_queues([queue]) if isinstance(transport, IQueueListing) else []
        return any(it.name == queue and it.consumers == 0 for it in listed)


def queue_pairs(old: str, new: str) -> list[tuple[str, str]]:
    return [(old, new), (suspects_queue(old), suspects_queue(new))]


async def forward_waiting(connection: IConnection, source: str, target: str) -> int:
    """Move messages in order until none comes. Each leaves only once the broker has confirmed its copy."""
    arrived: asyncio.Queue[IDelivery] = asyncio.Queue()
    count, failure = 0, None
    # A consumer, unlike a browser, keeps the other workers from moving the same messages.
    async with connection.consume(source, arrived.put_nowait, prefetch=_PREFETCH) as consumer:
        while True:
            try:
                async with asyncio.timeout(_QUIET_SECONDS):
                    batch = [await arrived.get()]
            except TimeoutError:
                if failure or not await connection.depth(source):
                    break
                continue
            batch += (arrived.get_nowait() for _ in range(arrived.qsize()))
            sends = [connection.send(target, it.envelope) for it in batch]
            for it, error in zip(batch, await asyncio.gather(*sends, return_exceptions=True), strict=True):
                if error is None:
                    it.ack()
                    count += 1
                else:
                    failure = error
        await consumer.stop()
    if failure is not None:
        raise failure
    return count


def _prefixes(data_type: str, endpoint: str) -> Iterator[str]:
    """Give the endpoints that may have named it. Their own names may have dots."""
    while (data_type := data_type.rpartition(".")[0]) not in ("", endpoint):
        yield data_type
