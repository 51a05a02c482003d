"""Sending and processing a message, as OpenTelemetry's messaging conventions describe them."""

from collections.abc import Awaitable, Callable, Generator
from time import perf_counter
from typing import Any, Self

from servicebus.messages import headers as h
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.telemetry import metrics
from servicebus.telemetry.recorder import Telemetry

_TEMPORARY = "(temporary)"


class Sending:
    """Hands the message over at once, which keeps sends in order. Awaiting it waits for the confirm."""

    __slots__ = ("_began", "_confirm", "_destination", "_operation", "_span", "_telemetry")

    def __init__(
        self,
        telemetry: Telemetry,
        operation: str,
        destination: str,
        envelope: Envelope,
        hand_over: Callable[[str, Envelope], Awaitable[None]],
    ) -> None:
        # Each caller has a reply queue of its own, and their names would crowd out all others.
        label = _TEMPORARY if is_reply_queue(destination) else destination
        self._telemetry, self._operation, self._destination = telemetry, operation, label
        self._began = perf_counter()
        self._span = None
        if telemetry.tracer is not None:
            attributes = _attributes(telemetry, "send", operation, destination, envelope)
            self._span, envelope = telemetry.tracer.start_sending(
                f"{operation} {label}", attributes, envelope
            )
        try:
            self._confirm = hand_over(destination, envelope)
        except Exception as error:
            self._end(error)
            raise

    def __await__(self) -> Generator[Any, None, None]:
        try:
            yield from self._confirm.__await__()
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        telemetry, kind = self._telemetry, "" if error is None else type(error).__name__
        seconds = perf_counter() - self._began
        telemetry.observe(metrics.SENDING, seconds, self._destination, self._operation, kind)
        if self._span is not None:
            if error is not None and telemetry.tracer is not None:
                telemetry.tracer.fail(self._span, error)
            self._span.end()


class Processing:
    """One delivery. `type_name` is a label, so it must be one that the endpoint knows, or a stand-in."""

    __slots__ = ("_began", "_error", "_inside", "_span", "_telemetry", "_type_name")

    def __init__(self, telemetry: Telemetry, envelope: Envelope, type_name: str) -> None:
        self._telemetry, self._type_name, self._error = telemetry, type_name, ""
        self._began = perf_counter()
        self._inside = None
        if (tracer := telemetry.tracer) is not None:
            attributes = _attributes(telemetry, "process", "process", telemetry.endpoint, envelope)
            attributes["servicebus.attempt"] = envelope.count(h.RETRY_COUNT) + 1
            self._span = tracer.start_processing(f"process {telemetry.endpoint}", attributes, envelope)
            self._inside = tracer.inside(self._span)

    def __enter__(self) -> Self:
        if self._inside is not None:
            self._inside.__enter__()
        return self

    def failed(self, error: BaseException) -> None:
        """For an error that does not leave the block."""
        self._error = type(error).__name__
        if self._inside is not None and self._telemetry.tracer is not None:
            self._telemetry.tracer.fail(self._span, error)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, stack: Any) -> None:
        telemetry, failure = self._telemetry, self._error if kind is None else kind.__name__
        seconds = perf_counter() - self._began
        telemetry.observe(
            metrics.PROCESSING, seconds, telemetry.endpoint, "process", self._type_name, failure
        )
        if self._inside is not None:
            self._inside.__exit__(kind, error, stack)


def _attributes(
    telemetry: Telemetry, kind: str, operation: str, destination: str, envelope: Envelope
) -> dict[str, Any]:
    return {
        "messaging.system": telemetry.system,
        **telemetry.server,
        "messaging.operation.type": kind,
        metrics.OPERATION: operation,
        metrics.DESTINATION: destination,
        "messaging.message.id": envelope.message_id,
        "messaging.message.body.size": len(envelope.body),
        metrics.MESSAGE_TYPE: envelope.type_name,
    }
