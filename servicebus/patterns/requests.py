"""Request/reply and scatter-gather. Each connection that asks has a temporary queue for its answers."""

import asyncio
import sys
import typing
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from types import UnionType
from typing import Any, TypeAlias, TypeVar

from servicebus.errors import InvalidMessageError, RequestFailedError, ServiceBusError
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.addresses import new_reply_queue
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.lineage import descendants
from servicebus.messages.names import type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.messages.readable import check_readable, identified
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.poison import Failure, reason_of
from servicebus.pipeline.sender import Sender
from servicebus.ports.transport import IConnection, IDelivery

T = TypeVar("T")
Alarm: TypeAlias = Callable[[timedelta, Callable[[], None]], Callable[[], None]]
"""Calls back after a time, and gives the way to cancel that."""

log = get_logger(__name__)

PENDING = 10_000
ANSWERS = 10_000
_PREFETCH = 256


class Replies(list[T]):
    """The replies that came in time, in order of arrival."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[RequestFailedError] = []
        """There is one for each responder that failed for good, or whose reply could not be read."""


def set_alarm(after: timedelta, ring: Callable[[], None]) -> Callable[[], None]:
    return asyncio.get_running_loop().call_later(after.total_seconds(), ring).cancel


@dataclass(slots=True)
class Question:
    asked: type
    expected: Sequence[type]
    """It is empty if the caller did not say."""
    count: int | None
    responders: int | None
    replies: Replies[Any] = field(default_factory=Replies)
    seen: set[str | None] = field(default_factory=set)
    heard: set[object] = field(default_factory=set)
    """These responders have answered. One that answers twice must not stand in for another."""
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def answered(self) -> bool:
        answers = len(self.replies) + len(self.replies.failures)
        if len(self.replies) == self.count or answers >= ANSWERS:
            return True
        return len(self.heard) >= (self.responders or ANSWERS) and answers >= (self.count or 0)


def reply_classes(reply: object) -> Sequence[type]:
    if reply is None:
        return ()
    union = typing.get_origin(reply) in (typing.Union, UnionType)
    classes: Sequence[Any] = typing.get_args(reply) if union else (reply,)
    return [message_codec(cls).hint for cls in classes]


class Requester:
    def __init__(self, queue: str, sender: Sender, known: Mapping[str, type], alarm: Alarm) -> None:
        self._queue = queue
        self._sender = sender
        self._known = known
        self._alarm = alarm
        self._pending: dict[str, Question] = {}
        self._parking: set[asyncio.Task[None]] = set()

    async def ask(self, question: Question, requests: Sequence[Outgoing], timeout: timedelta) -> None:
        """The requests share one id. Returns when the question is answered, or at the deadline."""
        advice = "Wait for some to be answered."
        limits.check("This process", len(self._pending) + 1, PENDING, advice, "requests pending")
        id = requests[0].id
        self._pending[id] = question
        cancel = self._alarm(timeout, question.over.set)
        envelopes = [self._addressed(it) for request in requests for it in request.envelopes()]
        # This runs beside the wait, so a broker that does not confirm cannot keep the caller too long.
        sending = asyncio.create_task(self._send(question, envelopes))
        try:
            await question.over.wait()
            if sending.done() and (error := sending.result()) is not None:
                raise error
        finally:
            cancel()
            sending.cancel()
            del self._pending[id]

    def receive(self, delivery: IDelivery) -> None:
        envelope = delivery.envelope
        # Only this header is safe to go by: the npm client's replies carry all the request's others.
        id = envelope.text(h.RESPONSE_ID)
        question = self._pending.get(id or "")
        try:
            if not id:
                raise InvalidMessageError(f"The reply has no {h.RESPONSE_ID} header. Correct its sender.")
            if question is None or question.over.is_set():
                record_drop(self._sender.telemetry, Drop.REQUEST_OVER, request_id=id[:200])
            else:
                self._take(question, id, envelope)
        except BaseException as raised:
            error = as_failure(raised, "The code that reads this reply")
            if question is not None:
                asked = question.asked.__name__
                failure = RequestFailedError(f"A reply to {asked} is bad: {reason_of(error)}")
                failure.__cause__ = error
                question.replies.failures.append(failure)
            task = asyncio.create_task(self._park(delivery, error))
            self._parking.add(task)
            task.add_done_callback(self._parking.discard)
        else:
            delivery.ack()
        if question is not None and question.answered:
            question.over.set()

    async def close(self) -> None:
        for question in self._pending.values():
            if not question.over.is_set():
                question.replies.failures.append(
                    RequestFailedError(
                        f"The bus disconnected while it waited for a reply to {question.asked.__name__}, "
                        "which may still be handled. Await requests before leaving `async with bus`."
                    )
                )
                question.over.set()
        if self._parking:
            await asyncio.wait(self._parking)

    def _addressed(self, envelope: Envelope) -> Envelope:
        headers = {h.SOURCE: self._queue, h.REQUEST_ID: envelope.message_id, h.OPERATION: "Send"}
        if h.DESTINATION not in envelope.headers:
            # Node calls a published request a send, and so do we.
            headers[h.PUBLISHED_AS] = envelope.text(h.PUBLISHED_AS) or envelope.type_name
        return envelope.with_headers(headers)

    async def _send(self, question: Question, envelopes: Sequence[Envelope]) -> Exception | None:
        try:
            await self._sender.post_each(envelopes)
        except Exception as error:
            question.over.set()
            return error
        return None

    def _take(self, question: Question, id: str, envelope: Envelope) -> None:
        echoed = envelope.text(h.REQUEST_ID) == id and envelope.text(h.SOURCE) == self._queue
        if not echoed and envelope.message_id is not None:
            if envelope.message_id in question.seen:
                return
            question.seen.add(envelope.message_id)
        # A reply that does not name its own sender counts as a responder of its own.
        question.heard.add((not echoed and envelope.text(h.SOURCE)) or object())
        name = check_readable(identified(envelope)[0])
        if name == h.FAULT_TYPE:
            question.replies.failures.append(
                RequestFailedError(
                    f"Endpoint {envelope.text(h.SOURCE)!r} failed on {question.asked.__name__} with "
                    f"{envelope.text(h.EXCEPTION_TYPE)}: {envelope.text(h.EXCEPTION)} "
                    "(The request is in its poison queue.)"
                )
            )
        else:
            cls = self._class_of(question, None if echoed and name == type_name(question.asked) else name)
            question.replies.append(message_codec(cls).decode(envelope.body, envelope.headers))

    def _class_of(self, question: Question, name: str | None) -> type:
        if name is None:
            if len(question.expected) == 1:
                return question.expected[0]
            raise InvalidMessageError("The reply does not name its type. Pass its one class as reply=.")
        if question.expected:
            classes = [it for cls in question.expected for it in (*descendants(cls), cls)]
        else:
            beside = getattr(sys.modules.get(question.asked.__module__), "__dict__", {}).values()
            classes = [*(it for it in beside if isinstance(it, type)), *self._known.values()]
        for cls in reversed(classes):
            if type_name(cls) == name:
                return cls
        wanted = " or ".join(map(type_name, question.expected)) or "a class known here"
        raise InvalidMessageError(f"The reply is a {name}, not {wanted}. Pass its class as reply=.")

    async def _park(self, delivery: IDelivery, error: Exception) -> None:
        try:
            await self._sender.park(delivery.envelope, Failure(error), attempts=1)
        except ServiceBusError as refusal:
            # Its caller has been given the error, and its queue ends with this connection.
            log.error("A bad reply could not be parked", error=reason_of(error), refusal=reason_of(refusal))
            record_drop(self._sender.telemetry, Drop.REQUEST_OVER)
        else:
            log.error("Moved a reply to the poison queue", error=reason_of(error))
        delivery.ack()


@asynccontextmanager
async def open_requester(
    connection: IConnection, endpoint: str, sender: Sender, known: Mapping[str, type], alarm: Alarm
) -> AsyncIterator[Requester]:
    queue = new_reply_queue(endpoint)
    requester = Requester(queue, sender, known, alarm)
    async with (
        connection.temporary_queue(queue),
        connection.consume(queue, requester.receive, prefetch=_PREFETCH),
    ):
        try:
            yield requester
        finally:
            await requester.close()
