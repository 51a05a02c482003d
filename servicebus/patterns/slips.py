"""Routing slips: a message that has been handled here goes on to its next stop."""

from collections.abc import Sequence

from msgspec.structs import replace

from servicebus.errors import TerminalError
from servicebus.messages import headers as h
from servicebus.messages.addresses import read_slip, write_slip
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import effect_id
from servicebus.messages.outgoing import wire_time
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.matching import only_for
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis

_NODES_SPELLINGS = {"messageId", "messageType", "sourceAddress", "destinationAddress", "timeSent"}
_OF_ONE_STOP = h.COUNTS | h.FAILURE | _NODES_SPELLINGS | {h.HANDLED_BY, h.PUBLISHED_AS, h.TIME_DUE, h.TOLD}


async def follow_slip(runtime: Runtime, proceed: Proceed, message: Received) -> Handled:
    """This is a step of the pipeline, for messages that have a routing slip."""
    stops = read_slip(message.envelope)
    handled = await proceed(message)
    if not stops:
        return handled
    if handled.filtered:
        # Or the retry of another handler, which knows nothing of the filter, would send the slip on.
        ended = {h.ROUTING_SLIP: write_slip([])}
        return replace(
            handled, failed=[replace(it, envelope=it.envelope.with_headers(ended)) for it in handled.failed]
        )
    if handled.failed:
        # With a copy for each failed handler, the first to succeed would send the slip on without the rest.
        errors = [it for it in handled.failed if not isinstance(it.failure.error, PutOff)] or handled.failed
        worst = max(errors, key=lambda it: isinstance(it.failure.error, TerminalError))
        copy = only_for({it.failure.handler for it in handled.failed}, message.handlers, message.envelope)
        return replace(handled, failed=[replace(worst, envelope=copy)])
    now = to_millis(runtime.clock.now())
    await runtime.sender.deliver_envelopes([_forwarded(message.envelope, stops, runtime.endpoint, now)])
    return handled


def _forwarded(envelope: Envelope, stops: Sequence[str], endpoint: str, now: int) -> Envelope:
    """Address the same bytes to the next stop. The source stays, so any stop can reply to the originator."""
    type_name = envelope.type_name or ""
    headers = {
        h.TYPE_NAME: type_name,
        # The id is the same after a crash, and new at each stop, so a slip may visit one saga twice.
        h.MESSAGE_ID: effect_id(endpoint, h.ROUTING_SLIP, envelope.message_id or "", type_name),
        h.OPERATION: "Send",
        h.SOURCE: envelope.text(h.SOURCE) or endpoint,
        h.DESTINATION: stops[0],
        h.TIME_SENT: wire_time(now),
        h.ROUTING_SLIP: write_slip(stops[1:]),
    }
    return envelope.with_headers(headers, without=_OF_ONE_STOP)
