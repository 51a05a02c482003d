"""The one sentence that says what an open saga is waiting for."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Final

from servicebus.formats.deliveries import UNSETTLED
from servicebus.formats.scatters import scatters_in
from servicebus.messages import headers as h
from servicebus.operations.evidence import STRANDED
from servicebus.operations.fates import MessageFate, utc
from servicebus.operations.parties import Party
from servicebus.operations.saga_timers import SagaTimer

_LATE: Final = timedelta(seconds=5)
_TIMED_OUT: Final = "ServiceBus.TimedOut"


def waiting_for(
    saga: Party,
    sent: Sequence[MessageFate],
    troubles: Sequence[MessageFate],
    timers: Sequence[SagaTimer],
    queues: Mapping[str, str],
    now: datetime,
    own_words: str | None,
    stalled_since: datetime | None,
) -> str | None:
    """`sent` is newest first. `queues` has a clause on each queue that there is no news from.

    A saga that knows what it waits for, as a workflow does, has its `own_words`.
    """
    if saga.kept.closed_at is not None:
        return None
    worst = next((it for state in UNSETTLED for it in troubles if it.state == state), None)
    if stalled_since is not None and worst is None:
        return (
            f"It is waiting on a worker of {saga.endpoint}, which has made no progress with its "
            f"messages since {utc(stalled_since)}."
        )
    if own_words is not None:
        return (
            own_words if worst is None else f"{own_words.rstrip('.')}; {worst.type} {_predicate(worst.text)}."
        )
    if worst is not None:
        more = len(troubles) - 1
        return _on(
            "its deadline" if worst.type == _TIMED_OUT else worst.type,
            worst.text,
            f"; {more:,} more {'is' if more == 1 else 'are'} held up too" if more else "",
        )
    for fate in sent:
        if fate.state == "saved" and fate.at is not None and now - fate.at > STRANDED:
            return _on(fate.type, fate.text)
    for timer in timers:
        if timer.state in ("due", "saved") and now - timer.due_at > _LATE:
            return _on(_named(timer), timer.text)
    scatter = next(iter(scatters_in(saga.kept.notes).values()), None)
    if scatter is None:
        text = "It is waiting for its next message"
    else:
        answers = f"{scatter.unanswered:,} of the {scatter.count:,} answers"
        text = f"It is waiting for {answers} to its scatter {scatter.name}"
    timeouts = [it for it in timers if it.kind == "timeout"]
    if timeout := next((it for it in timeouts if it.state in ("scheduled", "due", "saved")), None):
        text += f" or for {'its deadline' if scatter else _named(timeout)} at {utc(timeout.due_at)}"
    clauses = [
        f"{_named(it)} {_predicate(it.text)}" for it in timeouts if it.state in ("discarded", "unknown")
    ]
    if delayed := next((it for it in timers if it.kind == "delayed" and it.state == "scheduled"), None):
        clauses.append(f"{_named(delayed)} {_predicate(delayed.text)}")
    if scatter is None and (last := _unanswered(saga, sent)):
        clauses.insert(0, _silence_since(last, queues))
    return "; ".join([text, *clauses[:2]]) + "."


def _unanswered(saga: Party, sent: Sequence[MessageFate]) -> MessageFate | None:
    """Give the latest message to an endpoint that has said nothing since. A reply asks for nothing."""
    heard: set[str | None] = set()
    for entry in reversed(saga.entries):
        source = entry.headers.get(h.SOURCE)
        replies_to = source if h.REQUEST_ID in entry.headers else None
        ids = {
            it.id for it in entry.effects if it.kind == "message" and it.to not in (None, replies_to, *heard)
        }
        for fate in sent:
            if fate.message_id in ids and fate.state not in ("answered", "scheduled"):
                return fate
        heard.add(source)
    return None


def _silence_since(last: MessageFate, queues: Mapping[str, str]) -> str:
    if last.state not in ("sent", "saved", "handled"):
        return f"its {last.type} {_predicate(last.text)}"
    if last.reached is not None:
        return f"its {last.type} has reached {last.reached.saga} {last.reached.key}"
    queue = "which was handled there" if last.state == "handled" else queues.get(last.endpoint or "")
    return f"nothing has come from {last.endpoint} since {last.type}" + (f" ({queue})" if queue else "")


def _named(timer: SagaTimer) -> str:
    if timer.type == _TIMED_OUT:
        return "its deadline"
    return f"its {'timeout' if timer.kind == 'timeout' else 'delayed'} {timer.type}"


def _on(what: str, text: str, more: str = "") -> str:
    return f"It is waiting on {what}, which {_predicate(text)}{more}."


def _predicate(text: str) -> str:
    """Turn "It is late." into "is late"."""
    return text.removeprefix("It ").removesuffix(".")
