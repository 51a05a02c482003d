"""Finding sagas by the values of their fields.

The store's indexes only name candidates. Each is loaded as `bus.find` would load it, and that state decides.
So an index may name too many, and has to name every record that could load with the wanted values:

- one that holds the value, in any of its stored forms;
- one that lacks the field, if the value is the field's default;
- one of an earlier version, or of another program, whatever it holds.
"""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

from servicebus.engine.searchable import SearchableField, field_called
from servicebus.engine.storage import Storage
from servicebus.errors import (
    ConfigurationError,
    InvalidMessageError,
    NewerStateError,
    StoreUnavailableError,
    UnavailableError,
    UsageError,
)
from servicebus.formats import record
from servicebus.logs import get_logger
from servicebus.pipeline.poison import reason_of
from servicebus.ports.store import FieldPath, FieldValue, IFieldIndex, ISagaListing, SagaDocument

log = get_logger(__name__)

_VERSION: Final[FieldPath] = (record.BOOKKEEPING, "stateVersion")
_BATCH: Final = 250
_FEW: Final = 1000
"""So many sagas of a type are read one by one while an index is missing, as just after a first start."""
_SLOW: Final = 10_000
_MOST_WARNINGS: Final = 10


class Index(NamedTuple):
    """A searchable saga has one for each field, and one that finds its records of earlier versions."""

    store: IFieldIndex
    data_type: str
    path: FieldPath

    @property
    def name(self) -> str:
        return ".".join((self.data_type, *self.path))

    async def is_built(self) -> bool:
        return await self.store.find_keys(self.data_type, self.path, [None], statuses=(), limit=1) is not None

    async def build(self) -> None:
        try:
            if not await self.is_built():
                log.info("Building a search index", index=self.name)
                await self.store.build_index(self.data_type, self.path)
                log.info("Built a search index", index=self.name)
        except (ConfigurationError, UnavailableError) as error:
            # This is no outage of the worker, whose messages do not need the index.
            raise ConfigurationError(f"The search index {self.name} could not be built. {error}") from None


def indexes_of(storage: Storage) -> list[Index]:
    if not (paths := [(field.stored_name,) for field in storage.definition.searchable.values()]):
        return []
    assert isinstance(storage.store, IFieldIndex)
    return [Index(storage.store, storage.data_type, path) for path in (_VERSION, *paths)]


class Match(NamedTuple):
    key: str
    document: SagaDocument
    state: Any


class _NotBuilt(Exception):
    """Its text is the index's name."""


class FieldSearch:
    """It serves one page. `statuses` only narrows the candidates: a record with no status passes."""

    def __init__(
        self, storage: Storage, where: Mapping[str, object], statuses: Collection[str] | None
    ) -> None:
        definition = storage.definition
        if not isinstance(where, Mapping) or not where:
            raise UsageError(
                f"A search of {definition.name} needs a field and a value, as in where={{'tenant': 'acme'}}."
            )
        fields = [field_called(definition.name, definition.searchable, name) for name in where]
        self._wanted = [(field, field.wanted(where[field.name])) for field in fields]
        self._storage = storage
        self._statuses = statuses
        self._lookups = [((it.stored_name,), self._stored_forms(it, value)) for it, value in self._wanted]
        self._passed_over = self._unreadable = 0

    async def matches(self, start: str, expected: int) -> AsyncGenerator[Match, None]:
        """Give them in the order of their keys, from `start` on. The caller will take about `expected`."""
        size = min(expected, _BATCH)
        while True:
            try:
                keys, following = await self._candidates(start, size)
            except _NotBuilt as missing:
                keys, following = await self._all_if_few(start, str(missing)), None
            while keys:
                for match in await asyncio.gather(*map(self._load, keys[:size])):
                    if match is not None:
                        yield match
                keys, size = keys[size:], min(2 * size, _BATCH)
            if following is None:
                return
            start = following

    def _stored_forms(self, field: SearchableField, value: object) -> list[FieldValue]:
        forms = field.stored_forms(value)
        # A class may refuse its own defaults, and then only a record can tell what it loads as.
        with suppress(InvalidMessageError):
            if not field.holds(self._storage.definition.read({}, "any"), value):
                return forms
        return [None, *forms]

    async def _candidates(self, start: str, count: int) -> tuple[list[str], str | None]:
        """Give some, and where the following ones start.

        Each field's index gives a run of keys. The run that reaches furthest is of the rarest value, and has
        the candidates. The other runs strike some out, as far as they reach.
        """
        batch = count if len(self._lookups) == 1 else _BATCH
        # Earlier versions are read first, so that a record which is upgraded meanwhile is not missed.
        earlier = await self._find(
            _VERSION, [None, *range(1, self._storage.definition.version)], start, batch
        )
        found = await asyncio.gather(*(self._find(*lookup, start, batch) for lookup in self._lookups))
        runs = [sorted({*earlier, *keys})[:batch] for keys in found]
        rarest = max(runs, key=lambda run: (len(run) < batch, -len(run), run[-1:]))
        reached = min((bisect_right(rarest, run[-1]) for run in runs if len(run) == batch), default=batch)
        keys = taken = rarest[: max(reached, count)]
        for run in runs:
            members = set(run)
            keys = [key for key in keys if key in members or (len(run) == batch and key > run[-1])]
        return keys, None if len(taken) == len(rarest) < batch else f"{taken[-1]}\0"

    async def _find(
        self, path: FieldPath, values: Sequence[FieldValue], start: str, limit: int
    ) -> Sequence[str]:
        store, data_type = self._storage.store, self._storage.data_type
        assert isinstance(store, IFieldIndex)
        keys = await store.find_keys(
            data_type, path, values, statuses=self._statuses, start=start, limit=limit
        )
        if keys is None:
            raise _NotBuilt(Index(store, data_type, path).name)
        return keys

    async def _all_if_few(self, start: str, index: str) -> list[str]:
        store, data_type = self._storage.store, self._storage.data_type
        if isinstance(store, ISagaListing):
            rows = await store.list_sagas(data_type=data_type, limit=_FEW + 1)
            if len(rows) <= _FEW:
                return [key for row in rows if (key := row.key.correlation_id) >= start]
        raise StoreUnavailableError(
            f"{data_type} cannot be searched yet, because the index {index} is not built. A worker with this "
            "code builds it, and its log and health checks say if that fails. Try again later."
        )

    async def _load(self, key: str) -> Match | None:
        storage = self._storage
        try:
            if (found := await storage.store.find_by_correlation_id(storage.data_type, key)) is None:
                return None
            fields, kept = record.split(storage.data_type, found.data)
            if kept is not None and (kept.expired or kept.status == record.ERASED):
                return None
            state = storage.definition.read(
                storage.upgraded(key, fields, kept.state_version if kept else 1), key
            )
        except (UnavailableError, NewerStateError, UsageError):
            raise
        except Exception as error:
            # Raising would hide every saga behind this one.
            self._unreadable += 1
            if self._unreadable <= _MOST_WARNINGS:
                log.warning(
                    "A search left out a saga that cannot be loaded",
                    saga=storage.data_type,
                    saga_key=key,
                    reason=reason_of(error),
                )
            return None
        if all(field.holds(state, value) for field, value in self._wanted):
            return Match(key, found.data, state)
        if kept is None or kept.state_version < storage.definition.version:
            self._passed_over += 1
            if self._passed_over == _SLOW:
                log.warning(
                    "A search is slow: it loads each record of an earlier version or of another program",
                    saga=storage.data_type,
                )
        return None
