"""Reading sagas from their stores, without the code that wrote them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

import msgspec

from servicebus.errors import ConfigurationError, StoredFormatError, UsageError
from servicebus.formats import record
from servicebus.formats.scatters import scatters_in
from servicebus.messages.codec import details
from servicebus.operations.history import Timeline, no_saga, read_timeline
from servicebus.operations.views import NotFoundError, from_marker, to_marker
from servicebus.ports.clock import from_millis
from servicebus.ports.store import LAST_CHARACTER, ISagaListing, ISagaStore, SagaDocument, SagaKey


class PendingTimeout(msgspec.Struct, frozen=True):
    id: str
    type: str
    name: str | None
    due_at: datetime
    recurs: str | None = None


class UnsentEffect(msgspec.Struct, frozen=True):
    id: str
    kind: str
    type: str
    to: str | None
    created_at: datetime
    body: str


class Delayed(msgspec.Struct, frozen=True):
    id: str
    due_at: datetime


class OpenScatter(msgspec.Struct, frozen=True):
    name: str
    requests: int
    unanswered: int
    unsent: int
    """These are among the unanswered."""


class Saga(msgspec.Struct, frozen=True):
    """A row written by another program has only its state."""

    type: str
    key: str
    state: dict[str, Any]
    status: str | None = None
    state_version: int | None = None
    created_at: datetime | None = None
    updated_at: datetime | None = None
    closed_at: datetime | None = None
    expires_at: datetime | None = None
    timeouts: list[PendingTimeout] = []
    unsent_effects: list[UnsentEffect] = []
    links: list[tuple[str, str]] = []
    delayed: list[Delayed] = []
    """It may hold some that are already due, and have been sent."""
    scatters: list[OpenScatter] = []
    reason: str | None = None
    result: Any = None
    compensation_error: str | None = None
    problem: str | None = None
    """Why the engine cannot load it."""


class Backlog(msgspec.Struct, frozen=True):
    unsent_effects: int
    oldest_at: datetime | None
    oldest_age_seconds: float | None


class Page(msgspec.Struct, frozen=True):
    sagas: list[Saga]
    next: str | None
    """Pass it as `after` for the following page."""


class Sagas:
    def __init__(self, stores: Mapping[str, ISagaStore]) -> None:
        """`stores` gives the open store of each data type."""
        self._stores = stores

    @classmethod
    async def in_store(cls, store: ISagaStore) -> Self:
        return cls(dict.fromkeys(await data_types_in(listing_of(store)), store))

    async def page(
        self, *, data_type: str | None = None, status: str | None = None, after: str | None = None, limit: int
    ) -> Page:
        """List sagas in order of type, then key."""
        start = None if after is None else from_marker(after, SagaKey)
        sagas: list[Saga] = []
        for name in self._types(data_type):
            if len(sagas) > limit or (start and name < start.data_type):
                continue
            rows = await listing_of(self._stores[name]).list_sagas(
                data_type=name,
                status=status,
                after=start if start and name == start.data_type else None,
                limit=limit + 1 - len(sagas),
            )
            sagas += (saga_in_row(row.key, row.data) for row in rows)
        page = sagas[:limit]
        return Page(page, to_marker([page[-1].type, page[-1].key]) if len(sagas) > limit else None)

    async def show(self, key: str, *, data_type: str | None = None) -> list[Saga]:
        """Give the key's saga of each type. Services often share a key, such as an order's number."""
        sagas = [
            saga_in_row(SagaKey(name, key), found.data)
            for name in self._types(data_type)
            if (found := await self._stores[name].find_by_correlation_id(name, key))
        ]
        if not sagas:
            if searched := self._types(data_type):
                raise no_saga(" or ".join(searched), key)
            raise NotFoundError(
                f"No saga has the key {key!r}. The types here are: {', '.join(self.types) or 'none'}."
            )
        return sagas

    async def history(
        self, key: str, *, data_type: str | None = None, limit: int | None = 50, before: str | None = None
    ) -> Timeline:
        name = await self.type_with(key, data_type)
        return await read_timeline(self._stores[name], name, key, limit=limit, before=before)

    async def type_with(self, key: str, data_type: str | None) -> str:
        """Find the one type that has the key. `data_type` is needed only if several do."""
        types = [it.type for it in await self.show(key, data_type=data_type)]
        if len(types) > 1:
            raise UsageError(f"Several sagas have the key {key!r}. Name the type of one: {', '.join(types)}.")
        return types[0]

    async def backlog(self, now: datetime, *, data_type: str | None = None) -> Backlog:
        parts = [await listing_of(self._stores[name]).backlog(name) for name in self._types(data_type)]
        oldest = min((part.oldest for part in parts if part.oldest), default=None)
        age = None if oldest is None else max(0.0, round((now - oldest).total_seconds(), 3))
        return Backlog(sum(part.effects for part in parts), oldest, age)

    def store_of(self, data_type: str) -> ISagaStore:
        return self._stores[data_type]

    @property
    def types(self) -> list[str]:
        return sorted(self._stores)

    def _types(self, wanted: str | None) -> list[str]:
        """Match `wanted` with a stored name, or else with the part of a name behind its endpoint."""
        if wanted is not None and wanted in self._stores:
            return [wanted]
        return [name for name in self.types if wanted is None or name.endswith(f".{wanted}")]


def listing_of(store: ISagaStore) -> ISagaListing:
    if not isinstance(store, ISagaListing):
        raise ConfigurationError(
            f"{type(store).__name__} cannot list sagas. Give it the methods list_sagas, count_by_status and "
            "backlog, or look up one saga by its key."
        )
    return store


def saga_in_row(key: SagaKey, document: SagaDocument) -> Saga:
    try:
        state, kept = record.split(key.data_type, document)
    except StoredFormatError as error:
        return Saga(*key, state=document, problem=str(error))
    if kept is None:
        return Saga(*key, state=state)
    return Saga(
        *key,
        state=details.without(state),
        status=kept.status,
        state_version=None if kept.status == record.ERASED else kept.state_version,
        created_at=from_millis(kept.created_at),
        updated_at=from_millis(kept.updated_at),
        closed_at=None if kept.closed_at is None else from_millis(kept.closed_at),
        expires_at=None if kept.expires_at is None else from_millis(kept.expires_at),
        timeouts=[
            PendingTimeout(t.id, t.type, t.name, from_millis(t.due_at), t.recurs) for t in kept.timeouts
        ],
        unsent_effects=[
            UnsentEffect(e.id, e.kind, e.type, e.to, from_millis(e.created_at), e.body) for e in kept.effects
        ],
        links=kept.links,
        delayed=[Delayed(id, from_millis(at)) for id, at in kept.delayed],
        scatters=[
            OpenScatter(it.name, it.count, it.unanswered, it.requests.count_from(it.sent_pages))
            for it in scatters_in(kept.notes).values()
        ],
        reason=kept.notes.get("reason"),
        result=json.loads(kept.notes.get("result", "null")),
        compensation_error=kept.notes.get("compensationError"),
    )


async def data_types_in(store: ISagaListing) -> list[str]:
    """Find every data type that has a saga, with one query for each."""
    found, after = [], None
    while rows := await store.list_sagas(after=after, limit=1):
        data_type, key = rows[0].key
        if not data_type.startswith(record.SIDE_ROWS):
            found.append(data_type)
        after = SagaKey(data_type, max(key, LAST_CHARACTER))
    return found
