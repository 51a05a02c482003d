"""Looking into the poison queue, and taking messages out of it.

A broker's queue can only be walked, and what a walk does not acknowledge goes back. So an entry is
acknowledged only when it is discarded, or when the broker has confirmed its copy.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager, nullcontext
from datetime import UTC, datetime
from typing import TypeAlias

import msgspec

from servicebus.errors import MessageRefusedError, QueueNotFoundError, UnavailableError, UsageError
from servicebus.formats.retries import with_former_name
from servicebus.messages.envelope import Envelope
from servicebus.operations.ignored import ignored_fields
from servicebus.operations.poison_entries import (
    Entry,
    Freshness,
    FullEntry,
    Grouper,
    Groups,
    Listing,
    Pager,
    Selection,
    in_full,
)
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.recording import Recorder
from servicebus.operations.sending import json_object
from servicebus.operations.views import NotFoundError
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.ports.transport import IBrowsedInPlace, IConnection, IDelivery

_UNCONFIRMED = 512
_STRIDE = 250
"""Entries between two reports of progress, and two turns for the event loop's other work."""
_EVERYTHING = Selection()


class Kept(msgspec.Struct, frozen=True):
    entry: Entry
    why: str


class Outcome(msgspec.Struct):
    done: list[Entry] = []
    kept: list[Kept] = []
    """Selected, and still in the poison queue."""
    missing: list[str] = []
    left_told: int = 0
    """How many a retry left out because their sagas were told."""
    warning: str | None = None
    """It names the fields of an edited body that the message's class ignores."""
    stopped: bool = False


class Progress(msgspec.Struct, frozen=True):
    read: int
    total: int
    """Of the whole queue, which has to be read to find what is selected."""
    done: int
    kept: int


OnProgress: TypeAlias = Callable[[Progress], None] | None
_Sending: TypeAlias = list[tuple[IDelivery, Entry, Awaitable[None]]]
_Selected: TypeAlias = AsyncIterator[tuple[IDelivery, Entry]]
Act: TypeAlias = Callable[[_Selected, Outcome], Awaitable[None]]


class PoisonQueue:
    """Each call walks the queue, and calls take turns. `PoisonIndex` is for a reader that asks often."""

    def __init__(
        self,
        connection: IConnection,
        name: str,
        *,
        types: Mapping[str, type] | None = None,
        finder: SagaFinder | None = None,
    ) -> None:
        """`types` are the classes, by wire name, that an edited body is checked against."""
        self._connection = connection
        self._name = name
        self._types = types or {}
        self._finder = finder or SagaFinder()
        self._turn = asyncio.Lock()
        self._walking: int | None = None
        """The queue's depth when the walk under way began."""

    async def depth(self) -> int:
        """Count the entries without a walk. RabbitMQ would leave out those that a walk has in hand."""
        if self._walking is not None:
            return self._walking
        with self._existing():
            return await self._connection.depth(self._name)

    async def find(
        self, selection: Selection, *, limit: int | None = None, offset: int = 0, progress: OnProgress = None
    ) -> Listing:
        """Give a page, oldest first, and counts of all that match."""
        pager = Pager(limit, offset)
        return pager.result(await self._feed(pager.add, selection, progress))

    async def groups(self, selection: Selection = _EVERYTHING, *, progress: OnProgress = None) -> Groups:
        """Group the entries by error type and handler, largest group first."""
        grouper = Grouper()
        return grouper.result(await self._feed(grouper.add, selection, progress))

    async def show(self, name: str) -> list[FullEntry]:
        async with self._walk(lambda entry: entry.goes_by(name)) as selected:
            return [
                in_full(entry, delivery.envelope) for delivery, entry in await self._named(name, selected)
            ]

    async def retry(
        self,
        selection: Selection,
        *,
        to: str | None = None,
        progress: OnProgress = None,
        recorder: Recorder | None = None,
    ) -> Outcome:
        """Send entries back to where they failed. Each leaves only once the broker has confirmed its copy."""

        async def send_back(selected: _Selected, outcome: Outcome) -> None:
            sending: _Sending = []
            try:
                async for delivery, entry in selected:
                    if selection.holds_back(entry):
                        outcome.left_told += 1
                        continue
                    revived = _revived(delivery, entry)
                    sending.append((delivery, entry, asyncio.ensure_future(self._send(entry, to, revived))))
                    if len(sending) == _UNCONFIRMED:
                        batch, sending = sending, []
                        await _settle(batch, outcome, recorder, to)
                    if selection.ids == {entry.entry}:
                        break
            finally:
                await _settle(sending, outcome, recorder, to)

        return await self._take(selection, progress, send_back, Outcome())

    async def edit_and_retry(
        self,
        name: str,
        body: bytes,
        *,
        to: str | None = None,
        strict: bool = False,
        recorder: Recorder | None = None,
    ) -> Outcome:
        """Retry one entry with another body. Its id and headers stay. `strict` refuses unknown fields."""
        body = json_object(body).encode()

        async def send_edited(selected: _Selected, outcome: Outcome) -> None:
            (delivery, entry), *others = await self._named(name, selected)
            if others:
                names = ", ".join(f"{it.entry} ({it.queue})" for it in (entry, *(it for _, it in others)))
                raise UsageError(f"Several entries have the message id {name!r}: {names}. Name one entry.")
            if entry.type is not None and entry.type in self._types:
                outcome.warning = ignored_fields(self._types[entry.type], body, strict=strict)
            edited = Envelope(body, _revived(delivery, entry).headers)
            await _settle([(delivery, entry, self._send(entry, to, edited))], outcome, recorder, to)

        return await self._take(Selection({name}), None, send_edited, Outcome())

    async def discard(
        self, selection: Selection, *, progress: OnProgress = None, recorder: Recorder | None = None
    ) -> Outcome:
        async def remove(selected: _Selected, outcome: Outcome) -> None:
            taken: list[tuple[Entry, Envelope]] = []
            async for delivery, entry in selected:
                delivery.ack()
                outcome.done.append(entry)
                if recorder:
                    taken.append((entry, delivery.envelope))
                    if len(taken) == _UNCONFIRMED:
                        await recorder.taken("discarded", taken, None)
                        taken = []
            if recorder:
                await recorder.taken("discarded", taken, None)

        return await self._take(selection, progress, remove, Outcome())

    async def _feed(
        self, add: Callable[[Entry], None], selection: Selection, progress: OnProgress
    ) -> Freshness:
        """Add each selected entry."""
        async with self._walk(selection.matches, progress) as selected:
            async for _, entry in selected:
                add(entry)
        return Freshness()

    async def _named(self, name: str, selected: _Selected) -> list[tuple[IDelivery, Entry]]:
        found = []
        async for delivery, entry in selected:
            if entry.entry == name:
                return [(delivery, entry)]
            found.append((delivery, entry))
        if not found:
            raise self._no_such(name)
        return found

    def _no_such(self, name: str) -> NotFoundError:
        return NotFoundError(
            f"No message in the poison queue {self._name!r} has the id {name!r}. List it to see its ids."
        )

    async def _send(self, entry: Entry, to: str | None, envelope: Envelope) -> None:
        if not (queue := to or entry.queue):
            raise MessageRefusedError("It does not say where it failed.")
        await self._connection.send(queue, envelope)

    async def _take(self, selection: Selection, progress: OnProgress, act: Act, outcome: Outcome) -> Outcome:
        """If this is cancelled, it first settles what it has begun, and reports how far it came."""
        asked_at = began_at = datetime.now(UTC)
        begun = False

        def matches(entry: Entry) -> bool:
            # Whoever had the turn before may have just retried these very messages.
            return selection.matches(entry) and (
                selection.ids is not None or not asked_at < (entry.failure_time() or asked_at) <= began_at
            )

        async def take() -> None:
            nonlocal began_at, begun
            async with self._walk(matches, progress, outcome) as selected:
                began_at, begun = datetime.now(UTC), True
                await act(selected, outcome)

        taking = asyncio.create_task(take(), name=f"take from {self._name}")
        try:
            await asyncio.shield(taking)
        except asyncio.CancelledError:
            outcome.stopped = True
            if not begun:
                taking.cancel()
            await asyncio.gather(taking, return_exceptions=True)
            raise
        outcome.missing = selection.missing_from([*outcome.done, *(kept.entry for kept in outcome.kept)])
        return outcome

    @asynccontextmanager
    async def _walk(
        self, matches: Callable[[Entry], bool], progress: OnProgress = None, outcome: Outcome | None = None
    ) -> AsyncIterator[_Selected]:
        """A walk that has an `outcome` takes entries out."""
        read = total = 0
        so_far, connection = outcome or Outcome(), self._connection
        turn: AbstractAsyncContextManager[Callable[[], Awaitable[None]] | None] = nullcontext()
        if outcome is not None and isinstance(connection, IBrowsedInPlace):
            turn = connection._turn_to_take(self._name)  # noqa: SLF001

        def report() -> None:
            if progress:
                progress(Progress(read, max(read, total), len(so_far.done), len(so_far.kept)))

        async def select(
            deliveries: AsyncIterator[IDelivery],
        ) -> AsyncGenerator[tuple[IDelivery, Entry], None]:
            nonlocal read
            async for delivery in deliveries:
                if read % _STRIDE == 0:
                    report()
                    await asyncio.sleep(0)
                if so_far.stopped:
                    return
                read += 1
                if matches(entry := Entry.of(delivery.envelope, self._finder)):
                    if check_turn:
                        await check_turn()
                    yield delivery, entry

        try:
            with self._existing():
                async with self._own_turn(), turn as check_turn, connection.browse(self._name) as deliveries:
                    total = self._walking = await connection.depth(self._name)
                    async with aclosing(select(deliveries)) as selected:
                        yield selected
            total = total if so_far.stopped else read
        finally:
            report()

    @asynccontextmanager
    async def _own_turn(self) -> AsyncIterator[None]:
        async with self._turn:
            try:
                yield
            finally:
                self._walking = None

    @contextmanager
    def _existing(self) -> Iterator[None]:
        try:
            yield
        except QueueNotFoundError:
            raise NotFoundError(
                f"There is no poison queue {self._name!r} on this transport. Check its name and the "
                "transport's URL; an endpoint declares it when it first starts."
            ) from None


def _revived(delivery: IDelivery, entry: Entry) -> Envelope:
    return with_former_name(PoisonedMessage(delivery.envelope).revived(), entry.entry)


async def _settle(sending: _Sending, outcome: Outcome, recorder: Recorder | None, to: str | None) -> None:
    verdicts = await asyncio.gather(*(sent for _, _, sent in sending), return_exceptions=True)
    failure, sent_back = None, []
    for (delivery, entry, _), verdict in zip(sending, verdicts, strict=True):
        if verdict is None:
            delivery.ack()
            outcome.done.append(entry)
            sent_back.append((entry, delivery.envelope))
        elif isinstance(verdict, MessageRefusedError):
            outcome.kept.append(Kept(entry, str(verdict)))
        else:
            failure = verdict
    if recorder:
        await recorder.taken("sent_back", sent_back, to)
    if isinstance(failure, UnavailableError):
        raise type(failure)(f"{failure} {len(outcome.done):,} were sent back; the rest are still parked.")
    if failure:
        raise failure
