"""Copying what one endpoint has stored to another store.

Nothing records how far a copy has come. Each run makes the target equal to the source, and skips what is
equal already. So it resumes from any point, also if the source has been used in between.
"""

import asyncio
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeVar
from uuid import uuid4

from servicebus.bus import Bus, view_of
from servicebus.endpoint.migrations import UNFINISHED, refuse_half_copied
from servicebus.errors import (
    ConfigurationError,
    DuplicateSagaError,
    ServiceBusError,
    StoredFormatError,
    TerminalError,
    UsageError,
)
from servicebus.formats.record import BOOKKEEPING, KEY, SIDE_ROWS, side_type
from servicebus.operations.migrate.damage import damage_of_row, damage_of_timer
from servicebus.operations.migrate.queues import Survey
from servicebus.operations.migrate.reading import Pair, Side, paired, spilled_id
from servicebus.operations.migrate.scope import BY_ENDPOINT, LIMITS, OUTBOX, Scope
from servicebus.ports.store import ISagaStore, SagaDocument, TimeoutRecord

T = TypeVar("T")

_PROBES: Final = side_type("migrations", "probes")
_NAMED: Final = 10
_MARK_READERS: Final = 8


class StoreMigration:
    """Both stores must be open. Call `survey`, `copy`, `verify` and `finish`, in that order."""

    def __init__(self, bus: Bus, target: ISagaStore) -> None:
        self._bus = bus
        self._source, self._target = Side.of(bus.store), Side.of(target)
        self._mark_readers = asyncio.Semaphore(_MARK_READERS)
        self._scope: Scope
        self._begun = self._done_before = False

    async def survey(self) -> Survey:
        await self._refuse_one_database()
        await refuse_half_copied(self._source.store, self._bus.name)
        self._scope = await Scope.of(self._bus, (self._source, self._target))
        self._refuse_shared_sagas()
        self._begun = await self._has_begun()
        counts, damaged, from_node = Counter[str](), _Examples(), False
        taken, differing = _Examples(), _Examples()

        def compare(name: str, pair: Pair[Any], kind: str) -> None:
            if pair.target is not None and kind not in (LIMITS, OUTBOX):
                taken.add(name)
            if _differs(pair, kind):
                differing.add(name)

        async for data_type, kind, rows in self._rows():
            for row in rows:
                compare(name := f"{data_type} {row.key!r}", row, kind)
                if row.source is not None:
                    counts[kind] += 1
                    if damage := damage_of_row(row.source):
                        damaged.add(f"{name} ({damage})")
                    elif not data_type.startswith(SIDE_ROWS) and BOOKKEEPING not in row.source:
                        from_node = True
        async for timers in self._timers():
            for timer in timers:
                compare(name := f"the timer {timer.key!r}", timer, kind := self._kind_of(timer))
                if timer.source is not None:
                    counts[kind] += 1
                    if damage := damage_of_timer(timer.source):
                        damaged.add(f"{name} ({damage})")
        if damaged:
            raise StoredFormatError(
                f"{self._source} has damaged rows, which cannot be copied: {damaged}. Nothing was copied. "
                "Mend, restore or delete them, and run this again."
            )
        if taken and differing and not self._begun:
            raise ConfigurationError(
                f"{self._target} already has other data of {self._bus.name!r}, such as {taken.first}. "
                "Nothing was copied. If an earlier migration finished, that store is the newer one. "
                "Otherwise name a database that this endpoint has not used."
            )
        self._done_before = bool(taken) and not self._begun
        return Survey(dict(counts), [*self._left(from_node), *await self._others()])

    async def copy(self, progress: Callable[[int], None]) -> None:
        """`progress` is given the number of rows that were just dealt with."""
        if self._done_before:
            return  # Workers may be using the target by now.
        if not self._begun:
            await self._target.store.rows.insert(
                UNFINISHED, {KEY: self._bus.name, "source": str(self._source)}
            )
        async for data_type, kind, rows in self._rows():
            await _together(map(partial(self._copy_row, data_type, kind), rows))
            progress(sum(it.source is not None for it in rows))
        async for timers in self._timers():
            await _together(self._copy_timer(it) for it in timers if _differs(it, self._kind_of(it)))
            progress(sum(it.source is not None for it in timers))

    async def verify(self) -> None:
        differing = _Examples()
        async for data_type, kind, rows in self._rows():
            for row in rows:
                if _differs(row, kind):
                    differing.add(f"{data_type} {row.key!r}")
            spilled = {it.key: id for it in rows if (id := spilled_id(it.source))}
            for key, whole in zip(
                spilled, await _together(map(self._has_marks, spilled.values())), strict=True
            ):
                if not whole:
                    differing.add(f"the marks of {data_type} {key!r}")
        async for timers in self._timers():
            for timer in timers:
                if _differs(timer, self._kind_of(timer)):
                    differing.add(f"the timer {timer.key!r}")
        if differing:
            raise ServiceBusError(
                f"The two stores differ in {differing}. Something wrote during the migration. Stop all that "
                "uses this bus, web processes and the dashboard too, and run the same command again."
            )

    async def finish(self) -> None:
        """Let workers start on the target."""
        await self._target.store.rows.delete(UNFINISHED, self._bus.name)

    async def _rows(self) -> AsyncIterator[tuple[str, str, list[Pair[SagaDocument]]]]:
        for data_type in sorted(await self._source.data_types() | await self._target.data_types()):
            if kind := self._scope.kind_of_rows(data_type):
                only = self._bus.name if data_type in BY_ENDPOINT else None
                async for page in paired(
                    *(it.rows_of(data_type, only) for it in (self._source, self._target))
                ):
                    yield data_type, kind, page

    def _timers(self) -> AsyncIterator[list[Pair[TimeoutRecord]]]:
        return paired(*(it.timers_where(self._scope.kind_of_timer) for it in (self._source, self._target)))

    def _kind_of(self, pair: Pair[TimeoutRecord]) -> str:
        timer = pair.source or pair.target
        return (timer and self._scope.kind_of_timer(timer)) or ""

    async def _copy_row(self, data_type: str, kind: str, row: Pair[SagaDocument]) -> None:
        target = self._target.store.rows
        if kind == LIMITS:
            if row.source is not None and row.target is None:
                with suppress(DuplicateSagaError):
                    await target.insert(data_type, row.source)
            return
        if row.target is not None and row.target != row.source:
            await target.delete(data_type, row.key)
        if row.source is not None and row.target != row.source:
            try:
                await target.insert(data_type, row.source)
            except (TerminalError, DuplicateSagaError) as error:
                raise ServiceBusError(
                    f"{self._target} refused {data_type} {row.key!r}. {error} Then migrate again."
                ) from None
        if record_id := spilled_id(row.source):
            async for missing in self._missing_marks(record_id):
                await target.add_marks(record_id, missing)

    async def _copy_timer(self, timer: Pair[TimeoutRecord]) -> None:
        if timer.target is not None:
            await self._target.store.timers.delete(timer.key)
        if timer.source is not None:
            await self._target.store.timers.schedule(timer.source)

    async def _has_marks(self, record_id: str) -> bool:
        return not sum([1 async for _ in self._missing_marks(record_id)])

    async def _missing_marks(self, record_id: str) -> AsyncIterator[set[str]]:
        async with self._mark_readers:
            async for marks in self._source.marks._spilled_marks(record_id):  # noqa: SLF001
                if missing := set(marks).difference(
                    await self._target.store.rows.find_marks(record_id, marks)
                ):
                    yield missing

    async def _refuse_one_database(self) -> None:
        """Two URLs can lead to one database, so only a write can tell."""
        key = uuid4().hex
        await self._target.store.rows.insert(_PROBES, {KEY: key})
        try:
            seen = await self._source.store.rows.find_by_correlation_id(_PROBES, key)
        finally:
            await self._target.store.rows.delete(_PROBES, key)
        if seen:
            raise UsageError(f"{self._target} is the store that the bus has now. Give --to-store another.")

    def _refuse_shared_sagas(self) -> None:
        """Each store would have a copy of such a saga, and both would fire its timers."""
        for data_type in self._scope.included:
            if other := self._scope.theirs.get(data_type):
                retire = shlex.join(["servicebus", "endpoints", "retire", other, "--into", self._bus.name])
                raise ConfigurationError(
                    f"Endpoint {other!r} includes {data_type} too, so its sagas would run in both stores. "
                    f"Nothing was copied. If that is this endpoint's old name, run `{retire}`. "
                    "Otherwise finish moving the saga, by deploying one of the two without it."
                )

    async def _has_begun(self) -> bool:
        found = await self._target.store.rows.find_by_correlation_id(UNFINISHED, self._bus.name)
        if found and (source := found.data.get("source")) != str(self._source):
            raise ConfigurationError(
                f"{self._target} has a part of a migration from {source}, and this one is from "
                f"{self._source}. Name the source as you did then, or name another target."
            )
        return found is not None

    def _left(self, from_node: bool) -> Iterator[str]:
        adapters, source = view_of(self._bus).adapters(), self._source.store
        for storage in adapters.storages.values():
            name, saga = storage.data_type, storage.definition
            if storage.store is not source.rows:
                yield f"{name} has a store= of its own, which stays where it is."
            elif saga.store is not None:
                yield f"{name} names the old store in its own store=. It is copied, so change that too."
            if storage.archive is not None:
                yield f"The archive of {name} stays where it is."
            if saga.searchable:
                yield f"The search indexes of {name} are not copied. Workers build them again."
            if storage.store is source.rows and (storage.transactions or storage.blocking_transactions):
                yield f"The tables that {name} writes through context.transaction are yours to move."
        if any(
            it.store is source.rows and it.timeouts is not source.timers for it in adapters.storages.values()
        ):
            yield "The timers in the bus's timeout_store= stay where they are."
        if adapters.outbox is not None and adapters.outbox.timeouts is source.timers:
            yield "The outbox moves with the store, so your transactions must then be on the new database."
        elif adapters.outbox is not None:
            yield "The outbox in the application's database stays where it is."
        for name, home in self._scope.theirs.items():
            if name in self._scope.had or name.rpartition(".")[0] == self._bus.name:
                yield (
                    f"{name} has moved to {home!r}. What still comes here for it is sent on only if that "
                    "endpoint is on the new store too, and is parked otherwise."
                )
        if from_node:
            yield "Timeouts that Node stored are not copied. Run `servicebus sagas import-timeouts` first."

    async def _others(self) -> list[str]:
        others = _Examples()
        for data_type in sorted(await self._source.data_types()):
            if not data_type.startswith(SIDE_ROWS) and not self._scope.kind_of_rows(data_type):
                others.add(data_type)
        return [f"The data of other services stays: {others}."] if others else []


class _Examples:
    """It counts all that is added, and keeps the first few."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._count = 0

    def add(self, name: str) -> None:
        self._count += 1
        if self._count <= _NAMED:
            self._names.append(name)

    @property
    def first(self) -> str:
        return self._names[0]

    def __bool__(self) -> bool:
        return self._count > 0

    def __str__(self) -> str:
        more = self._count - len(self._names)
        return ", ".join(self._names) + (f" and {more:,} more" if more else "")


def _differs(pair: Pair[Any], kind: str) -> bool:
    """Other services may be using a limit, and an application may have added to the target's outbox."""
    return kind != LIMITS and pair.source != pair.target and not (kind == OUTBOX and pair.source is None)


async def _together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """All of them end before an error is raised, so that none writes behind it."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
