"""Getting messages to the broker, whatever it takes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from servicebus.errors import (
    MessageRefusedError,
    QueueNotFoundError,
    StoredFormatError,
    TerminalError,
    UnavailableError,
)
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.notes import PendingNotes
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.poison import Failure, failure_notice, fault_reply, poison_copy
from servicebus.ports.clock import IClock
from servicebus.ports.transport import IConnection
from servicebus.telemetry import metrics
from servicebus.telemetry.messaging import Sending
from servicebus.telemetry.recorder import Telemetry

log = get_logger(__name__)


class Sender:
    def __init__(
        self,
        connection: IConnection,
        endpoint: str,
        error_queue: str,
        clock: IClock,
        outages: Outages,
        declare: Callable[[], Awaitable[None]],
        telemetry: Telemetry,
    ) -> None:
        self._connection = connection
        self._endpoint = endpoint
        self._error_queue = error_queue
        self._clock = clock
        self._outages = outages
        self._declare = declare
        self.telemetry = telemetry
        self.notes = PendingNotes(endpoint, clock)

    def post(self, envelope: Envelope) -> Awaitable[None]:
        """Try once to send the message to the queue that it names, or else to its type's subscribers."""
        headers = envelope.headers
        if (queue := headers.get(h.DESTINATION)) is None:
            topic = str(headers.get(h.PUBLISHED_AS) or envelope.type_name or "")
            return Sending(self.telemetry, "publish", topic, envelope, self._connection.publish)
        if h.TIME_DUE not in headers:
            return Sending(self.telemetry, "send", str(queue), envelope, self._connection.send)
        # What is left of the delay, since a saved effect may be sent long after it was made.
        delay = datetime.fromisoformat(headers[h.TIME_DUE]) - self._clock.now()
        send = partial(self._connection.send, delay=delay if delay > timedelta(0) else None)
        return Sending(self.telemetry, "send", str(queue), envelope, send)

    async def post_each(self, envelopes: Sequence[Envelope]) -> None:
        """Try each message once, whatever becomes of the others, and raise the first failure."""
        if len(envelopes) == 1:
            await self.post(envelopes[0])
            return
        for error in await asyncio.gather(*map(self.post, envelopes), return_exceptions=True):
            if error is not None:
                raise error

    def deliver(self, messages: Sequence[Outgoing]) -> Awaitable[None]:
        """Send a handler's messages. On return each is safe with the broker. Raises after a long outage."""
        return self._deliver([envelope for message in messages for envelope in message.envelopes()])

    def deliver_envelopes(self, envelopes: list[Envelope]) -> Awaitable[None]:
        """Send messages that the delivery in hand passes on, as `deliver` does."""
        tracer = self.telemetry.tracer
        return self._deliver(envelopes if tracer is None else list(map(tracer.pass_on, envelopes)))

    async def _deliver(self, unsent: list[Envelope]) -> None:
        try:
            await self._post_all(unsent)
        except UnavailableError:
            await self._outages.wait_out(partial(self._post_all, unsent))

    async def keep(self, queue: str, envelope: Envelope, delay: timedelta | None = None) -> None:
        """Send to one of this endpoint's own queues, and make it again if somebody deleted it."""
        try:
            await self._connection.send(queue, envelope, delay=delay)
        except QueueNotFoundError:
            await self._declare()
            await self._connection.send(queue, envelope, delay=delay)

    def requeue(self, queue: str, envelope: Envelope, delay: timedelta | None) -> Awaitable[None]:
        """Send a copy of the message in hand, which stays in its trace."""
        if (tracer := self.telemetry.tracer) is not None:
            envelope = tracer.keep_in_trace(envelope)
        return self.keep(queue, envelope, delay or None)

    async def park(self, envelope: Envelope, failure: Failure, attempts: int) -> None:
        """Put a copy in the poison queue, saying where a retry should send it, and tell whoever has asked."""
        queue, unsent = self._endpoint, h.UNDELIVERED in envelope.headers
        if unsent and (destination := envelope.text(h.DESTINATION)):
            queue, envelope = destination, envelope.with_headers({}, without={h.UNDELIVERED})
        copy = poison_copy(envelope, failure, queue=queue, attempts=attempts, now=self._clock.now())
        if (notice := failure_notice(copy, self._endpoint, self._clock.now())) is not None:
            copy = copy.with_headers({h.TOLD: notice.headers[h.RESPONSE_ID]})
        await self.keep(self._error_queue, copy)
        self.telemetry.count(metrics.POISONED, self._endpoint)
        self.notes.parked(copy, failure, unsent=unsent)
        if notice is not None:
            # This comes second. After a crash in between the message runs again, and it may then succeed.
            await self.deliver_envelopes([notice])
        if (fault := fault_reply(envelope, failure, self._endpoint, self._clock.now())) is not None:
            # The caller may be gone, and has a deadline in any case.
            with suppress(MessageRefusedError, UnavailableError):
                await self.post(fault)

    async def park_unsent(self, envelope: Envelope, error: Exception, saga_key: str | None = None) -> None:
        """Park an outgoing message, so that a retry sends it to where it was going."""
        await self.park(envelope.with_headers({h.UNDELIVERED: "true"}), Failure(error, saga_key=saga_key), 1)
        log.error(
            "Moved an unsent message to the poison queue", unsent_id=envelope.message_id, error=str(error)
        )

    async def park_damaged(self, id: str, stored: str, reason: str) -> None:
        """Park the stored text of something that cannot be read as a message."""
        envelope = Envelope(stored.encode(), {h.MESSAGE_ID: id, h.UNREADABLE: reason})
        await self.park(envelope, Failure(StoredFormatError(reason)), attempts=1)
        log.error("Moved a damaged message to the poison queue", error=reason)

    def _post_all(self, unsent: list[Envelope]) -> Awaitable[None]:
        if len(unsent) == 1:
            return self._confirm(unsent[0], self.post(unsent[0]))
        return self._post_several(unsent)

    async def _post_several(self, unsent: list[Envelope]) -> None:
        """Post the messages, and leave in the list only those that did not reach the broker."""
        # All are handed over before anything is awaited, which keeps them in order.
        posts = [(envelope, self.post(envelope)) for envelope in unsent]
        results = await asyncio.gather(*(self._confirm(*post) for post in posts), return_exceptions=True)
        unsent[:] = [envelope for envelope, error in zip(unsent, results, strict=True) if error is not None]
        for error in results:
            if error is not None:
                raise error

    async def _confirm(self, envelope: Envelope, confirm: Awaitable[None]) -> None:
        try:
            await confirm
        except MessageRefusedError as error:
            if isinstance(error, QueueNotFoundError) and is_reply_queue(envelope.text(h.DESTINATION)):
                record_drop(self.telemetry, Drop.REQUEST_OVER, reply_id=envelope.message_id)
                return
            # In our own queue it is retried and parked like any failure, and holds up no saga.
            log.warning("The broker refused a message", refused_id=envelope.message_id, error=str(error))
            if not isinstance(error, TerminalError):
                with suppress(MessageRefusedError):
                    await self.keep(self._endpoint, envelope.with_headers({h.UNDELIVERED: "true"}))
                    return
            await self.park_unsent(envelope, error)
