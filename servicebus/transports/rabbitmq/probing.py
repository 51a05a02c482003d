"""Workers and `servicebus doctor` send probes through the delay queues."""

import asyncio
import contextvars
import secrets
from datetime import timedelta

from servicebus.errors import BrokerUnavailableError, ConfigurationError, ServiceBusError
from servicebus.messages.envelope import Envelope
from servicebus.ports.diagnostics import Remark
from servicebus.ports.transport import IConnection, IDelivery
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.io_thread import log
from servicebus.transports.rabbitmq.publishing import Publisher

_DELAY = timedelta(milliseconds=310)
_SHORT_RUNGS = timedelta(milliseconds=sum(delays.RUNGS[:11]))
"""This delay passes every rung up to 8 s."""
_PATIENCE = 15.0


class LadderWatch:
    """The worker that keeps the rungs probes them when its turn begins, as it does after a restart."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._task: asyncio.Task[None] | None = None
        self._probe = b""
        self._arrived = asyncio.Event()
        self._held_up = False

    def start(self) -> None:
        self.stop()
        # The probes of earlier turns can still come, and say nothing about now.
        self._probe, self._arrived = b'"Probe %s"' % secrets.token_hex(8).encode(), asyncio.Event()
        self._task = asyncio.create_task(self._watch(), name="probe delays", context=contextvars.Context())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def hear(self, body: bytes) -> None:
        if body == self._probe:
            self._arrived.set()

    async def _watch(self) -> None:
        # The broker may still be starting, and a worker that runs for a moment should leave nothing behind.
        await asyncio.sleep(_PATIENCE)
        while not self._arrived.is_set():
            try:
                await self._publisher.send(delays.TURN, Envelope(self._probe, {}), _SHORT_RUNGS)
                await asyncio.wait_for(self._arrived.wait(), _SHORT_RUNGS.total_seconds() + _PATIENCE)
            except ServiceBusError:  # The real sends that fail in the same way report it.
                await asyncio.sleep(_PATIENCE)
            except TimeoutError:
                self._held_up = True
                log.error("RabbitMQ holds up retries and delayed messages", advice=delays.HELD_UP_ADVICE)
        if self._held_up:
            self._held_up = False
            log.info("Retries and delayed messages move again")


async def probe_delays(connection: IConnection, within: float) -> Remark:
    queue = f"{delays.PREFIX}probe.Replies.{secrets.token_hex(16)}"
    arrived: asyncio.Queue[IDelivery] = asyncio.Queue()
    try:
        async with (
            connection.temporary_queue(queue),
            connection.consume(queue, arrived.put_nowait, prefetch=1),
        ):
            await connection.send(queue, Envelope(b'"A probe from servicebus doctor."', {}), delay=_DELAY)
            (await asyncio.wait_for(arrived.get(), within)).ack()
    except ConfigurationError as error:
        reason = str(error).partition(". ")[0]
        if topology.at_queue_limit(reason):
            return Remark("error", topology.delays_refused(reason))
        # A user that may make no queue can still watch them, or work on those that were made for it.
        advice = f"Run doctor as a user with configure, write and read on {delays.PREFIX}*."
        return Remark("note", f"No probe was sent through the delay queues. {reason}.", advice)
    except BrokerUnavailableError as error:
        return Remark("error", f"A probe could not be sent through the delay queues. {error}")
    except TimeoutError:
        return Remark(
            "error",
            f"A message delayed by {_DELAY.total_seconds():g} s had not come after {within:g} s, "
            "so retries do not come either.",
            f"Look for a full or failed {delays.PREFIX}* queue: rabbitmqctl list_queues name state messages. "
            + delays.HELD_UP_ADVICE,
        )
    return Remark("ok", "A probe came through the delay queues.")
