"""The headers that are carried over from a message, into a saga's record or onto another message."""

from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope

# These steer one message to its handler, and would steer another wrongly.
_NOT_CARRIED = h.RESERVED | {
    *(h.REQUEST_ID, h.RESPONSE_ID, h.ROUTING_SLIP, h.LANGUAGE, h.CONSUMER_TYPE),
    *(h.CORRELATION_KEY, h.IDEMPOTENCY_KEY, h.CONCURRENCY_KEY),
}


def printable_header(envelope: Envelope, name: str) -> str | None:
    """Give a header only if it is printable text, which every store and broker can keep."""
    text = envelope.text(name)
    return text if text and text.isprintable() else None


def users_headers(envelope: Envelope) -> dict[str, str]:
    """Give the headers, such as a tenant or a trace, that a message which stands for this one needs."""
    return {
        name: value
        for name, value in envelope.headers.items()
        if name not in _NOT_CARRIED and type(value) is str and f"{name}{value}".isprintable()
    }
