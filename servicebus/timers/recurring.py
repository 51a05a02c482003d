"""A recurring timeout is one live timeout and one row. Each tick is a message that is made from the row.

The row moves on whatever becomes of a tick, so one that is parked or filtered does not end the recurrence.
"""

from datetime import datetime

from msgspec.structs import replace

from servicebus.errors import StoredFormatError
from servicebus.formats.record import LiveTimeout
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, effect_id
from servicebus.messages.outgoing import Outgoing, wire_time
from servicebus.ports.clock import to_millis
from servicebus.timers.recurrence import Recurrence


def as_recurring(
    effect: Outgoing, live: LiveTimeout, saga: SagaAddress, recurrence: Recurrence
) -> LiveTimeout:
    """Make a timeout recur."""
    effect.headers |= {
        # The first release would fire it only once, and drop its ticks. It leaves this address to newer code.
        h.SAGA_TIMEOUT: saga.of_request("recurring"),
        h.RECURRENCE: recurrence.write(),
        h.TICK_TIME: wire_time(live.due_at),
    }
    return replace(live, recurs=str(recurrence))


def tick_time(text: str | None) -> int:
    try:
        return to_millis(datetime.fromisoformat(text or ""))
    except (ValueError, TypeError):
        raise StoredFormatError(f"The {h.TICK_TIME} {text!r:.80} is not a time.") from None


def tick_of(row: Outgoing, at: int) -> Outgoing:
    headers = {name: value for name, value in row.headers.items() if name != h.TICK_CLAIMS}
    headers |= {h.TICK_OF: row.id, h.TICK_TIME: wire_time(at)}
    return replace(row, id=effect_id(row.id, at), created_at=at, due_at=at, headers=headers)


def moved_to(row: Outgoing, at: int, claims: int) -> Outgoing:
    """`claims` is how often the row has been claimed for earlier ticks."""
    return replace(
        row, due_at=at, headers=row.headers | {h.TICK_TIME: wire_time(at), h.TICK_CLAIMS: str(claims)}
    )


def after_tick(live: LiveTimeout, tick: Envelope) -> LiveTimeout:
    """A parked tick may be retried after later ones, and must not set the time back."""
    recurrence = Recurrence.read(tick.text(h.RECURRENCE) or "")
    due_at = recurrence.after(tick_time(tick.text(h.TICK_TIME)))
    return replace(live, due_at=max(live.due_at, due_at), recurs=str(recurrence))
