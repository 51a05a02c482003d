"""Looking into the poison queue, and taking messages out of it.

A broker's queue can only be walked, and what a walk does not acknowledge goes back. So an entry is
acknowledged only when it is discarded, or when the broker has confirmed its copy.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import TypeAlias

import msgspec

from servicebus.errors import MessageRefusedError, QueueNotFoundError, UnavailableError, UsageError
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.operations.poison_entries import (
    Entry,
    FullEntry,
    Grouper,
    Groups,
    Listing,
    Pager,
    Selection,
    in_full,
)
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.sending import json_object
from servicebus.operations.views import NotFoundError
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.ports.transport import IConnection, IDelivery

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


class Progress(msgspec.Struct, frozen=True):
    read: int
    total: int
    """Of the whole queue, which has to be read to find what is selected."""
    done: int
    kept: int


OnProgress: TypeAlias = Callable[[Progress], None] | None
_Sending: TypeAlias = list[tuple[IDelivery, Entry, Awaitable[None]]]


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
        return pager.result(*await self._feed(pager.add, selection, progress))

    async def groups(self, selection: Selection = _EVERYTHING, *, progress: OnProgress = None) -> Groups:
        """Group the entries by error type and handler, largest group first."""
        grouper = Grouper()
        return grouper.result(*await self._feed(grouper.add, selection, progress))

    async def show(self, name: str) -> list[FullEntry]:
        async with self._walk(Selection({name})) as selected:
            return [
                in_full(entry, delivery.envelope) for delivery, entry in await self._named(name, selected)
            ]

    async def retry(
        self, selection: Selection, *, to: str | None = None, progress: OnProgress = None
    ) -> Outcome:
        """Send entries back to where they failed. Each leaves only once the broker has confirmed its copy."""
        sending: _Sending = []
        async with self._taking(selection, progress) as (selected, outcome):
            try:
                async for delivery, entry in selected:
                    if selection.holds_back(entry):
                        outcome.left_told += 1
                        continue
                    revived = PoisonedMessage(delivery.envelope).revived()
                    sending.append((delivery, entry, asyncio.ensure_future(self._send(entry, to, revived))))
                    if len(sending) == _UNCONFIRMED:
                        batch, sending = sending, []
                        await _settle(batch, outcome)
                    if selection.ids == {entry.entry}:
                        break
            finally:
                await _settle(sending, outcome)
        return outcome

    async def edit_and_retry(self, name: str, body: bytes, *, to: str | None = None) -> Outcome:
        """Retry one entry with another body. Its id and headers stay."""
        body = json_object(body).encode()
        async with self._taking(Selection({name}), None) as (selected, outcome):
            (delivery, entry), *others = await self._named(name, selected)
            if others:
                names = ", ".join(f"{it.entry} ({it.queue})" for it in (entry, *(it for _, it in others)))
                raise UsageError(f"Several entries have the message id {name!r}: {names}. Name one entry.")
            if entry.type is not None and entry.type in self._types:
                message_codec(self._types[entry.type]).decode(body)
            edited = Envelope(body, PoisonedMessage(delivery.envelope).revived().headers)
            await _settle([(delivery, entry, self._send(entry, to, edited))], outcome)
        return outcome

    async def discard(self, selection: Selection, *, progress: OnProgress = None) -> Outcome:
        async with self._taking(selection, progress) as (selected, outcome):
            async for delivery, entry in selected:
                delivery.ack()
                outcome.done.append(entry)
        return outcome

    async def _feed(
        self, add: Callable[[Entry], None], selection: Selection, progress: OnProgress
    ) -> tuple[bool, int]:
        """Add each selected entry. Gives whether they are stale, and how many entries were left out."""
        async with self._walk(selection, progress) as selected:
            async for _, entry in selected:
                add(entry)
        return False, 0

    async def _named(
        self, name: str, selected: AsyncIterator[tuple[IDelivery, Entry]]
    ) -> list[tuple[IDelivery, Entry]]:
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

    @asynccontextmanager
    async def _taking(
        self, selection: Selection, progress: OnProgress
    ) -> AsyncIterator[tuple[AsyncIterator[tuple[IDelivery, Entry]], Outcome]]:
        outcome = Outcome()
        async with self._walk(selection, progress, outcome) as selected:
            yield selected, outcome
        outcome.missing = selection.missing_from([*outcome.done, *(kept.entry for kept in outcome.kept)])

    @asynccontextmanager
    async def _walk(
        self, selection: Selection, progress: OnProgress = None, outcome: Outcome | None = None
    ) -> AsyncIterator[AsyncIterator[tuple[IDelivery, Entry]]]:
        read = total = 0
        so_far = outcome or Outcome()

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
                read += 1
                if selection.matches(entry := Entry.of(delivery.envelope, self._finder)):
                    yield delivery, entry

        with self._existing():
            async with self._own_turn(), self._connection.browse(self._name) as deliveries:
                total = self._walking = await self._connection.depth(self._name)
                async with aclosing(select(deliveries)) as selected:
                    yield selected
        total = read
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


async def _settle(sending: _Sending, outcome: Outcome) -> None:
    verdicts = await asyncio.gather(*(sent for _, _, sent in sending), return_exceptions=True)
    failure = None
    for (delivery, entry, _), verdict in zip(sending, verdicts, strict=True):
        if verdict is None:
            delivery.ack()
            outcome.done.append(entry)
        elif isinstance(verdict, MessageRefusedError):
            outcome.kept.append(Kept(entry, str(verdict)))
        else:
            failure = verdict
    if isinstance(failure, UnavailableError):
        raise type(failure)(f"{failure} {len(outcome.done):,} were sent back; the rest are still parked.")
    if failure:
        raise failure
