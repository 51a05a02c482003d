"""Giving the timeouts that a Node service left pending to the sagas that asked for them.

Each is applied to its saga as a message would be: one save holds its mark, the live timeout and the effect
that schedules it. So a second import skips it, even after it has fired, and an interrupted one loses nothing.
Node's own collection is only ever read.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from datetime import datetime
from random import Random
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import msgspec

from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.takeover import NODE_TIMEOUTS
from servicebus.engine.draft import Draft
from servicebus.engine.storage import Storage
from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    InvalidMessageError,
    StoredFormatError,
    TerminalError,
)
from servicebus.formats.record import LiveTimeout
from servicebus.messages import headers as h
from servicebus.messages.checks import check_name
from servicebus.messages.identity import SagaAddress, effect_id, key_text, mark_of
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import IClock, to_millis
from servicebus.stores.mongodb.rows import Row, document_of, text
from servicebus.stores.mongodb.sagas import MongoSagaStore
from servicebus.timers.kinds import row_of

_PAGE: Final = 500
_CONFLICTS: Final = 20

_Outcome: TypeAlias = Literal["imported", "already_imported", "orphaned"]


class NodeTimeout(NamedTuple):
    """Another program wrote it, so any field but the id may hold anything."""

    id: str
    type: Any
    key: Any
    due_at: Any
    payload: Any


class Refused(msgspec.Struct, frozen=True):
    id: str
    saga_type: str
    key: str
    why: str


class Imported(msgspec.Struct):
    dry_run: bool
    saga_types: list[str]
    imported: int = 0
    already_imported: int = 0
    orphaned: int = 0
    """Their sagas have completed. Node keeps such timeouts, and drops them when they fire."""
    refused: list[Refused] = []


async def import_timeouts(
    endpoint: str, adapters: Adapters, *, collection: str = NODE_TIMEOUTS, dry_run: bool = False
) -> Imported:
    """Import for the endpoint's sagas on MongoDB, each from its own database. This needs no broker."""
    if "$" in check_name("The collection's name", collection) or "" in collection.split("."):
        raise ConfigurationError(f"MongoDB has no collection called {collection!r}. Check its spelling.")
    sources = [(it, it.store) for it in adapters.storages.values() if isinstance(it.store, MongoSagaStore)]
    if not sources:
        raise ConfigurationError(
            f"Bus {endpoint!r} has no saga on MongoDB, which is where Node keeps timeouts. "
            "Include the process, and pass the Node service's database as --store."
        )
    result = Imported(dry_run, sorted(storage.data_type for storage, _ in sources))
    async with AsyncExitStack() as stack:
        for part in adapters.openable:
            if isinstance(part, AbstractAsyncContextManager):
                await stack.enter_async_context(part)
        for storage, store in sources:
            importer = _Importer(storage, endpoint, adapters.clock, result)
            async for page in _pages(store, collection, storage.data_type):
                await importer.take(page)
    return result


async def _pages(store: MongoSagaStore, collection: str, data_type: str) -> AsyncIterator[list[NodeTimeout]]:
    """Read one saga type's timeouts by pages. A leased one counts, since it may never have been sent."""
    connection = store._connector.current()
    cursor = connection.collection(collection).find({"sagaDataType": text(data_type)}, batch_size=_PAGE)
    while True:
        with connection.settings.server.bounded():
            rows = await cursor.to_list(_PAGE)
        if not rows:
            return
        yield [_timeout(row) for row in rows]


def _timeout(row: Row) -> NodeTimeout:
    payload = document_of({"data": row.get("payload")})
    return NodeTimeout(
        str(row["_id"]), row.get("name"), row.get("sagaCorrelationId"), row.get("runAt"), payload
    )


@dataclass(frozen=True, slots=True)
class _Importer:
    storage: Storage
    endpoint: str
    clock: IClock
    result: Imported

    async def take(self, page: list[NodeTimeout]) -> None:
        by_saga: dict[str, list[NodeTimeout]] = {}
        for timeout in page:
            by_saga.setdefault(str(timeout.key), []).append(timeout)
        for error in await asyncio.gather(*map(self._take_in_turn, by_saga.values()), return_exceptions=True):
            if error is not None:
                raise error

    async def _take_in_turn(self, timeouts: list[NodeTimeout]) -> None:
        for timeout in timeouts:
            try:
                outcome = await self._despite_workers(timeout)
            except (TerminalError, StoredFormatError, ConcurrencyError) as error:
                refused = Refused(timeout.id, self.storage.data_type, str(timeout.key), str(error))
                self.result.refused.append(refused)
            else:
                setattr(self.result, outcome, getattr(self.result, outcome) + 1)

    async def _despite_workers(self, timeout: NodeTimeout) -> _Outcome:
        for _ in range(_CONFLICTS):
            try:
                return await self._apply(timeout)
            except ConcurrencyError:
                continue
        return await self._apply(timeout)

    async def _apply(self, timeout: NodeTimeout) -> _Outcome:
        storage, now = self.storage, to_millis(self.clock.now())
        key = key_text(timeout.key, "Its sagaCorrelationId")
        if (loaded := await storage.load(key)) is None:
            return "orphaned"
        draft, mark = Draft(storage, key, loaded, Random(), now), mark_of(timeout.id, NODE_TIMEOUTS)
        bookkeeping = draft.bookkeeping
        assert storage.housekeeping is not None
        if mark in bookkeeping.marks or (
            bookkeeping.spilled and await storage.housekeeping.find_marks(bookkeeping.id, [mark])
        ):
            await self._schedule(key, draft.effects_of(mark))
            return "already_imported"
        # Node's timeouts belong to the instance that Node began, not to a later one under its key.
        if draft.closed or bookkeeping.generation > 1:
            return "orphaned"
        effect = self._effect(timeout, SagaAddress(bookkeeping.instance, storage.data_type, key), now)
        if not self.result.dry_run:
            effect.cause, bookkeeping.updated_at = mark, now
            bookkeeping.revision += 1
            bookkeeping.marks.append(mark)
            bookkeeping.effects.append(effect)
            draft.timeouts.add(LiveTimeout(effect.id, effect.type, to_millis(timeout.due_at)))
            await storage.store.update(storage.data_type, draft.document(), loaded.token)
            await self._schedule(key, [effect])
        return "imported"

    def _effect(self, timeout: NodeTimeout, address: SagaAddress, now: int) -> Outgoing:
        saga = self.storage.definition
        steps = (step for step in saga.steps if step.kind == "timeout" and step.codec.name == timeout.type)
        if (step := next(steps, None)) is None:
            raise InvalidMessageError(
                f"{saga.name} has no handler for the timeout {timeout.type!r}. "
                "Add one with on_timeout, for a class with that wire name."
            )
        if not isinstance(timeout.due_at, datetime) or not isinstance(timeout.payload, dict | None):
            raise InvalidMessageError(
                "Its runAt is not a date, or its payload is not an object. Mend the row."
            )
        body = msgspec.json.encode({**(timeout.payload or {}), "correlationId": address.key})
        step.codec.decode(body)
        return Outgoing(
            id=effect_id(*address, timeout.id),
            type=step.codec.name,
            body=body.decode(),
            source=self.endpoint,
            created_at=now,
            to=self.endpoint,
            headers={h.SAGA_TIMEOUT: str(address)},
            kind="timeout",
            due_at=to_millis(timeout.due_at),
        )

    async def _schedule(self, key: str, effects: list[Outgoing]) -> None:
        storage = self.storage
        if effects and not self.result.dry_run:
            assert storage.timeouts is not None
            assert storage.housekeeping is not None
            for effect in effects:
                await storage.timeouts.schedule(row_of(effect))
            await storage.housekeeping.clear_effects(storage.data_type, key, [it.id for it in effects])
