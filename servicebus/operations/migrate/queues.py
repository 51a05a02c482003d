"""Copying a bus's queues to another transport.

No journal is kept. The target is read first, and what it already has is passed over, so a copy that was
killed goes on from whatever reached the target.
"""

import hashlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Final

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError, MessageRefusedError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.operations.migrate.fingerprints import Fingerprints, fingerprint
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.contents import IContents, Queued, contents_of
from servicebus.ports.transport import ITransport, broker_of

_BATCH: Final = 500
_BATCH_BYTES: Final = 1024 * 1024
_SLACK_SECONDS: Final = 15
"""A due time is read late by as long as its server took to answer."""
_MOST_NAMED: Final = 10
_OTHERS: Final = (
    "Only this bus moves. Every service that it sends to, and each that sends or publishes to it, must move "
    "to the target too. Replies to a waiting bus.request, and an audit queue, stay on the source."
)


@dataclass(frozen=True, slots=True)
class Survey:
    counts: dict[str, int]
    """What would be copied, by name."""
    notes: list[str]
    """What would not be, in sentences."""


@dataclass(slots=True)
class _Comparison:
    """This is what one pass over a queue, on both sides, has found."""

    total: int = 0
    delayed: int = 0
    missing: int = 0
    surplus: int = 0
    early: int = 0
    in_order: bool = True
    of_others: int = 0
    altered: int = 0
    altered_headers: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Sides:
    source: IContents
    target: IContents


class QueueMigration:
    def __init__(self, bus: Bus, target: ITransport, forwarding_addresses: Sequence[str] = ()) -> None:
        self._bus = bus
        self._target = target
        self._endpoints = (bus.name, *forwarding_addresses)
        self._own = [queue for name in self._endpoints for queue in (name, suspects_queue(name))]
        self._queues = (*self._own, bus.error_queue)

    async def survey(self) -> Survey:
        """Say what would be copied and what would not, or raise if it cannot be done safely."""
        counts, notes = Counter[str](), list[str]()
        async with self._opened() as sides:
            if await sides.source.consumers(self._bus.name) is None:
                notes.append(f"The source has no queue {self._bus.name!r}. Check the bus's transport URL.")
            for queue in self._queues:
                found = await self._compare(sides, queue)
                _refuse_surplus(queue, found)
                if queue in self._own:
                    kind = "queued" if queue in self._endpoints else "suspect"
                    counts[f"{kind} messages"] += found.total - found.delayed
                    counts["delayed messages"] += found.delayed
                else:
                    counts["parked messages"] += found.total
                notes += _notes_on(queue, found)
            notes += [f"The forwarding address {name!r} moves with it." for name in self._endpoints[1:]]
            counts["subscriptions"] = len(await self._subscriptions(sides))
            if await sides.source.subscriptions(self._bus.name) is None:
                notes.append("The source does not list subscriptions, so those of this bus's code are made.")
            return Survey(dict(counts), [*notes, *await sides.source.unread(self._own), _OTHERS])

    async def copy(self, progress: Callable[[int], None]) -> None:
        """`progress` is told how many more are on the target. In all, that is the sum of the survey."""
        async with self._opened() as sides:
            for queue in self._queues:
                await self._copy_queue(sides, queue, progress)
            # These come last, or what is published on the target meanwhile would get among the copies.
            types = await self._subscriptions(sides)
            await sides.target.declare(self._bus.name, types=types)
            progress(len(types))

    async def verify(self) -> None:
        """Read both sides, and raise unless the target has each message once, in order and not early."""
        async with self._opened() as sides:
            for queue in self._queues:
                found = await self._compare(sides, queue)
                _refuse_surplus(queue, found)
                if found.missing:
                    raise UsageError(
                        f"The target lacks {found.missing:,} of the {found.total:,} messages in {queue!r}. "
                        "Stop all that still sends to the source, and migrate again to copy them."
                    )
                if found.early or (queue in self._own and sides.source.keeps_order and not found.in_order):
                    fault = "due too early" if found.early else "in another order"
                    raise UsageError(
                        f"The messages in {queue!r} are {fault} on the target. "
                        "Empty that queue there, and migrate again."
                    )
            made = await sides.target.subscriptions(self._bus.name)
            if made is not None and (lacking := await self._subscriptions(sides) - made):
                raise UsageError(f"The target lacks the subscriptions to {sorted(lacking)}. Migrate again.")

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[_Sides]:
        source, target = self._bus.transport, self._target
        if broker_of(source) == broker_of(target):
            raise _same(target)
        async with contents_of(source) as here, contents_of(target) as there:
            for side, contents in (("source", here), ("target", there)):
                for queue in self._own:
                    if count := await contents.consumers(queue):
                        raise UsageError(
                            f"Queue {queue!r} on the {side} has workers ({count}). Stop them, and migrate "
                            "again. One that was killed counts until its lease or connection has run out."
                        )
            if (identity := await here.identity()) is not None and identity == await there.identity():
                raise _same(target)
            yield _Sides(here, there)

    async def _subscriptions(self, sides: _Sides) -> set[str]:
        return view_of(self._bus).subscriptions() | (
            await sides.source.subscriptions(self._bus.name) or set()
        )

    async def _copy_queue(self, sides: _Sides, queue: str, progress: Callable[[int], None]) -> None:
        parked = queue not in self._own
        batch, size, done = list[Queued](), 0, 0

        async def flush() -> None:
            nonlocal size, done
            if batch:
                await sides.target.append(queue, batch, parked=parked)
            progress(done)
            batch.clear()
            size = done = 0

        async def visit(message: Queued, is_missing: bool) -> None:
            nonlocal size, done
            # A large message goes alone, so that none behind it gets in if it is refused.
            if is_missing and size + len(message.envelope.body) > _BATCH_BYTES:
                await flush()
            if is_missing:
                batch.append(message)
                size += len(message.envelope.body)
            done += 1
            if done >= _BATCH or size >= _BATCH_BYTES:
                await flush()

        await sides.target.declare(queue, parked=parked)
        found = await self._compare(sides, queue, visit)
        _refuse_surplus(queue, found)
        await flush()

    async def _compare(
        self, sides: _Sides, queue: str, visit: Callable[[Queued, bool], Awaitable[None]] | None = None
    ) -> _Comparison:
        """`visit` is given each message of the source, and whether the target lacks it."""
        found, order_there, order_here = _Comparison(), hashlib.sha256(), hashlib.sha256()
        types = view_of(self._bus).subscriptions() if queue == self._bus.name else ()
        with closing(Fingerprints()) as there:
            async with aclosing(sides.target.read_back(queue, parked=queue not in self._own)) as messages:
                async for message in messages:
                    if self._is_ours(queue, message):
                        there.add(print := fingerprint(message), message.due)
                        order_there.update(print)
            async with aclosing(sides.source.read(queue, types)) as messages:
                async for message in messages:
                    if not self._is_ours(queue, message):
                        found.of_others += 1
                        continue
                    kept = _as_kept(sides.target, queue, message.envelope, found)
                    order_here.update(print := fingerprint(message._replace(envelope=kept)))
                    due = there.take(print)
                    found.total += 1
                    found.delayed += message.delay is not None
                    found.missing += due is None
                    found.early += due is not None and message.due > max(due, time.time()) + _SLACK_SECONDS
                    if visit:
                        await visit(message, due is None)
            found.surplus = there.count
        found.in_order = order_here.digest() == order_there.digest()
        return found

    def _is_ours(self, queue: str, message: Queued) -> bool:
        return queue in self._own or PoisonedMessage(message.envelope).queue in self._own


def _same(target: ITransport) -> ConfigurationError:
    return ConfigurationError(
        f"The bus already uses {target!r}. Name another target, and change the bus only after the copy."
    )


def _refuse_surplus(queue: str, found: _Comparison) -> None:
    if found.surplus:
        raise UsageError(
            f"Queue {queue!r} on the target has {found.surplus:,} messages of this bus that the source does "
            "not have. Have a worker handle them, or remove them, or choose an empty target."
        )


def _as_kept(target: IContents, queue: str, envelope: Envelope, found: _Comparison) -> Envelope:
    """Give the message as the target would keep it, and note the headers that would differ."""
    try:
        kept = target.as_kept(envelope)
    except MessageRefusedError as error:
        raise MessageRefusedError(
            f"The target cannot hold message {envelope.message_id!r:.200} of {queue!r}. {error} "
            "Have a worker on the source handle it, or discard it if it is parked, and migrate again."
        ) from None
    before, after = envelope.headers, kept.headers
    names = [name for name, value in before.items() if name not in after or repr(after[name]) != repr(value)]
    if names:
        found.altered += 1
        found.altered_headers = set(sorted({*found.altered_headers, *names})[:_MOST_NAMED])
    return kept


def _notes_on(queue: str, found: _Comparison) -> list[str]:
    notes = []
    if found.of_others:
        notes.append(
            f"{found.of_others:,} messages in {queue!r} failed at other endpoints, or do not say where, "
            "and stay on the source. Each endpoint's migration takes its own."
        )
    if found.altered:
        names = ", ".join(f"{name!r:.80}" for name in sorted(found.altered_headers))
        notes.append(
            f"{found.altered:,} messages in {queue!r} have headers that the target drops or keeps as another "
            f"type, such as {names}. If a handler needs them as they are, handle those on the source first."
        )
    return notes
