"""Beginning and ending a scatter, and sending its requests. `answers.py` and `gather.py` do the rest.

- All that decides a scatter's outcome is in its saga's record, so the engine's one save settles each race:
  an answer is gathered, or it is late, and never both.
- A few requests leave as ordinary effects. Many wait in pages, and a timeout sends them a batch at a time.
- The handler is run by a timeout too, so the saga's end cancels it, and it runs once.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Final

from servicebus.engine.definition import SagaHandle, SagaState, Transition
from servicebus.engine.pages import Pages
from servicebus.formats.notices import NOTICE
from servicebus.formats.record import Fields
from servicebus.formats.scatters import (
    SCATTERS,
    Item,
    Items,
    RequestType,
    ReturnAnswers,
    Scatter,
    SendRequests,
    read_item,
    scatter_in,
    scatters_in,
    with_scatter,
    write_item,
)
from servicebus.formats.timers import as_timeout
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import SagaAddress, effect_id
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.incoming import HandlerResult, Incoming
from servicebus.pipeline.routing import Router
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.processes.failures import check_stampable, stamp, with_secret

_PAGE_ITEMS: Final = 200
_PAGE_BYTES: Final = 64 * 1024
_PAGES_IN_A_BATCH: Final = 5


@dataclass(slots=True)
class Decision:
    """The transition that one input is making, and what its scatters need to add to it."""

    state: SagaState
    transition: Transition
    router: Router

    @property
    def notes(self) -> Fields:
        return self.transition.notes or {}

    @property
    def pages(self) -> Pages:
        assert self.state.pages is not None
        return self.state.pages

    def keep(self, id: str, scatter: Scatter | None) -> None:
        self.transition.notes = with_scatter(self.notes, id, scatter)

    def append(self, items: Items, text: str) -> None:
        size = len(text.encode())
        items.rest.append(text)
        items.rest_bytes += size
        items.bytes += size
        if len(items.rest) >= _PAGE_ITEMS or items.rest_bytes >= _PAGE_BYTES:
            self.turn_page(items)

    def turn_page(self, items: Items) -> None:
        if items.rest:
            items.pages += f"{self.pages.add(items.rest)}:{len(items.rest)} "
            items.rest, items.rest_bytes = [], 0

    def wake_now(self, message: object, scatter: Scatter, *salt: str | int) -> str:
        """Ask for a timeout that is due at once, and give its id."""
        timeout = self.own_message(message, scatter, *salt)
        self.transition.timeouts.add(as_timeout(timeout, self.state.address, timeout.created_at))
        return timeout.id

    def own_message(self, message: object, scatter: Scatter, *salt: str | int) -> Outgoing:
        codec = message_codec(type(message))
        body = codec.encode(message)
        effect = Outgoing(
            id=effect_id(*self.state.address, codec.name, body, *salt),
            type=codec.name,
            body=body,
            source=self.router.endpoint,
            created_at=to_millis(self.state.now),
            to=self.router.endpoint,
            headers=dict(scatter.headers),
        )
        self.transition.effects.append(effect)
        return effect


def new_scatter(decision: Decision, name: str, incoming: Incoming) -> tuple[str, Scatter]:
    """The id is the same on each run of the handler, and in a replay."""
    others = len(decision.notes.get(SCATTERS, ()))
    limits.check("This saga", others + 1, limits.OPEN_SCATTERS, "Gather one first.", "open scatters")
    id = effect_id(incoming.id, incoming.codec.name, others).replace("-", "")[:12]
    return id, Scatter(name=name, requests=Items(), answers=Items())


def compose_requests(
    decision: Decision, id: str, scatter: Scatter, requests: Iterable[object], to: str | None
) -> list[Outgoing]:
    """This may raise, and so leaves the transition alone."""
    what, advice = f"The scatter {scatter.name!r}", "Split the work between several sagas."
    router, now, messages, size = decision.router, to_millis(decision.state.now), [], 0
    for place, request in enumerate(requests):
        limits.check(what, place + 1, limits.SCATTER_REQUESTS, advice, "requests or more")
        [queue] = router.destinations(request, to)
        message_id = effect_id(*decision.state.address[1:], id, place)
        messages.append(message := router.compose(request, id=message_id, to=queue, headers=None, now=now))
        check_stampable(message)
        size += message.size()
        limits.check(what, size, limits.SCATTER_BYTES, advice, "bytes or more")
        if message.type not in scatter.types:
            scatter.types[message.type] = RequestType(type(request).__module__, type(request).__qualname__)
    return messages


def begin(
    decision: Decision, id: str, scatter: Scatter, requests: list[Outgoing], deadline: Outgoing, due_at: int
) -> None:
    transition, address = decision.transition, decision.state.address
    scatter.count = scatter.unanswered = len(requests)
    scatter.answered = "0" * ((len(requests) + 3) // 4)
    scatter.gather_timeout, scatter.headers = deadline.id, dict(deadline.headers)
    transition.timeouts.add(as_timeout(deadline, address, due_at))
    transition.notes = with_secret(decision.notes)
    for place, request in enumerate(requests):
        decision.append(scatter.requests, write_item(Item(place, request)))
    if scatter.requests.pages:
        decision.turn_page(scatter.requests)
        scatter.send_timeout = decision.wake_now(SendRequests(id), scatter, 0)
    else:
        transition.effects += _addressed(scatter.requests.rest, id, scatter, address, decision.notes)
    decision.keep(id, scatter)


def _addressed(
    requests: Iterable[str], id: str, scatter: Scatter, saga: SagaAddress, notes: Fields
) -> Iterator[Outgoing]:
    for item in map(read_item, requests):
        request, address = item.message, saga.of_request(f"{id}.{item.place}")
        request.headers[h.REQUEST_ID] = address
        stamp(request, NOTICE, address, notes)
        yield request


async def send_batch(incoming: Incoming, saga: SagaHandle) -> HandlerResult:
    """The requests are sent from their pages. As effects, they would weigh on the save of each reply."""
    id, notes = incoming.peek().scatter, await saga.notes()
    scatter = scatter_in(notes, id)
    if scatter is not None and scatter.send_timeout == incoming.id:
        address = SagaAddress.parse(incoming.envelope.text(h.SAGA_TIMEOUT))
        assert address is not None
        for page in scatter.requests.page_ids()[scatter.sent_pages :][:_PAGES_IN_A_BATCH]:
            requests = await saga.pages().read(page)
            await saga.runtime.sender.deliver([*_addressed(requests, id, scatter, address, notes)])
    return await saga.apply()


async def note_batch(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
    id, decision = incoming.peek().scatter, unchanged(state, runtime)
    if (scatter := scatter_in(state.notes, id)) is None:
        return None
    scatter.sent_pages += _PAGES_IN_A_BATCH
    if scatter.sent_pages < len(scatter.requests.page_ids()):
        scatter.send_timeout = decision.wake_now(SendRequests(id), scatter, scatter.sent_pages)
    decision.keep(id, scatter)
    return decision.transition


def unchanged(state: SagaState, runtime: Runtime) -> Decision:
    assert state.status is not None
    transition = Transition(state.fields, state.status, state.closed, [], state.timeouts.copy(), state.notes)
    return Decision(state, transition, runtime.router)


def abandon(decision: Decision, runtime: Runtime, only: str | None = None) -> None:
    """End one scatter, or all, with no gather. Their answers come again as late ones."""
    unsent = 0
    for id, scatter in scatters_in(decision.notes).items():
        if only not in (None, id):
            continue
        unsent += scatter.requests.count_from(scatter.sent_pages)
        decision.transition.effects += _as_late(scatter.answers.rest)
        for number, page in enumerate(scatter.answers.page_ids()):
            effect = decision.own_message(ReturnAnswers(), scatter, scatter.gather_timeout, number)
            effect.headers |= {h.RESPONSE_ID: str(decision.state.address), h.PAGE: page}
        decision.transition.timeouts.cancel(scatter.send_timeout)
        decision.keep(id, None)
    if unsent:
        _, data_type, key = decision.state.address
        reason = Drop.SAGA_ENDED if only is None else Drop.FILTERED
        decision.transition.saved = partial(
            record_drop, runtime.telemetry, reason, unsent, saga=data_type, saga_key=key
        )


async def return_answers(incoming: Incoming, saga: SagaHandle) -> None:
    """This needs no record, since the key may have a new saga by now."""
    answers = await saga.pages().read(incoming.envelope.text(h.PAGE) or "")
    await saga.runtime.sender.deliver([*_as_late(answers)])


def _as_late(answers: Iterable[str]) -> Iterator[Outgoing]:
    return (item.message for item in map(read_item, answers))


def pages_of(notes: Fields) -> Collection[str]:
    lists = (items for it in scatters_in(notes).values() for items in (it.requests, it.answers))
    return {page for items in lists for page in items.page_ids()}
