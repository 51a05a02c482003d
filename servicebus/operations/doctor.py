"""Checking connections, topology and durability settings. No message or saga is changed."""

from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Literal, TypeAlias

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.engine.search import Index, indexes_of
from servicebus.engine.storage import Storage
from servicebus.errors import ConfigurationError, ServiceBusError, StoredFormatError, UnavailableError
from servicebus.formats import record
from servicebus.operations.abandoned import examine_abandoned
from servicebus.operations.connections import Connections
from servicebus.operations.endpoints import Survey, opened
from servicebus.operations.pauses import examine_holds
from servicebus.operations.readings import server_name
from servicebus.operations.schedules import Schedules
from servicebus.operations.workers import examine_workers
from servicebus.pipeline.shared_store import SharedStore
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.clock import SystemClock
from servicebus.ports.diagnostics import (
    Examination,
    IExaminedStore,
    IExaminedTransport,
    Level,
    QueueFacts,
    Remark,
)
from servicebus.ports.transport import ITransport
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport

Check: TypeAlias = Literal["registration", "connection", "settings", "topology", "format", "held"]

_UNDELIVERABLE = "servicebus.delay.undeliverable"


class Finding(msgspec.Struct, frozen=True):
    level: Level
    check: Check
    subject: str
    text: str
    advice: str | None = None
    """What to change. Where it is null and something is wrong, `text` ends with it."""


async def examine_bus(bus: Bus) -> list[Finding]:
    subject = f"Bus {bus.name!r}"
    try:
        adapters = view_of(bus).adapters()
    except ConfigurationError as error:
        return [Finding("error", "registration", subject, str(error))]
    findings = [Finding("ok", "registration", subject, "Its handlers and sagas fit together.")]
    findings += (
        Finding(it.level, "settings", subject, *it[1:]) for it in _retention(adapters.storages.values())
    )
    findings += await examine_transport(adapters.transport, bus.error_queue, bus)
    versions = {it.data_type: it.definition.version for it in adapters.storages.values()}
    for store in adapters.openable:
        findings += (found := await examine_store(store, versions))
        indexes = [
            index for it in adapters.storages.values() if it.store is store for index in indexes_of(it)
        ]
        # Opening a store that no worker has used would make its tables.
        if indexes and any(it.check == "format" and it.level == "ok" for it in found):
            findings += (await _ask(found[0].subject, _examine_indexes(bus, indexes)))[1]
    findings += await examine_shared_store(adapters.shared, bus)
    return findings + await examine_endpoints(adapters.transport, None, bus, findings)


async def examine_endpoints(
    transport: ITransport, store: object, bus: Bus | None, so_far: Sequence[Finding]
) -> list[Finding]:
    """Tell of timers that nothing takes and queues that nothing reads. A bus brings its own stores."""
    unusable = any(it.level == "error" and it.check in ("connection", "settings", "format") for it in so_far)
    if not isinstance(transport, IExaminedTransport) or any(it.check == "connection" for it in so_far):
        return []

    async def examine() -> Examination:
        now = (view_of(bus).clock if bus else SystemClock()).now()
        async with opened(transport, store, bus) as system:
            return await examine_abandoned(
                system, now, [bus.name, *view_of(bus).routes.values()] if bus else []
            )

    found, failures = await _ask("Endpoints", examine())
    if found is None:
        return [] if unusable else failures  # The same fault is not told twice.
    return [Finding(it.level, "topology", "Endpoints", *it[1:]) for it in found.remarks]


async def examine_shared_store(store: SharedStore | None, bus: Bus | None) -> list[Finding]:
    """Tell of pauses, tripped limits, schedules and stalls. `examine_store` tells of the store itself."""
    if store is None:
        return []
    subject = f"Store {server_name(store.rows)}"
    # Opening a store that no worker has used would make its tables.
    if isinstance(store.rows, IExaminedStore):
        found, _ = await _ask(subject, store.rows._examine_sagas())
        if not (found and found.used):
            return []
    held, failures = await _ask(subject, examine_holds(store, bus))
    if held is None:
        return failures
    findings = [Finding(it.level, "held", subject, *it[1:]) for it in held.remarks]
    if bus is not None:
        async with aclosing(Connections([bus])) as connections:
            findings += (await _ask(subject, Schedules(bus, connections).examine()))[1]
            findings += (await _ask(subject, examine_workers(connections, bus)))[1]
    return findings


async def _examine_indexes(bus: Bus, indexes: Sequence[Index]) -> Examination:
    async with aclosing(Connections([bus])) as connections, connections.opened(indexes[0].store):
        missing = [index.name for index in indexes if not await index.is_built()]
    advice = (
        "A worker with this code builds it. If one is running, its log and health checks say what is wrong."
    )
    remarks = [Remark("warning", f"The search index {name} is not built.", advice) for name in missing]
    return Examination(remarks or [Remark("ok", "The search indexes are built.")])


async def examine_transport(transport: ITransport, error_queue: str, bus: Bus | None = None) -> list[Finding]:
    subject = f"Transport {server_name(transport)}"
    if not isinstance(transport, IExaminedTransport):
        return [_unexamined(subject, isinstance(transport, InMemoryTransport))]
    queues: dict[str, Collection[str]] = {error_queue: (), _UNDELIVERABLE: ()}
    if bus:
        queues |= dict.fromkeys([suspects_queue(bus.name), *view_of(bus).routes.values()], ())
        queues[bus.name] = sorted(view_of(bus).subscriptions())
    found, findings = await _ask(subject, transport._examine_queues(queues))
    if found:
        own = _endpoint(bus, found.queues, await _successors(bus, found.queues)) if bus else ()
        remarks = [*own, *_parked(error_queue, found.queues)]
        findings += (Finding(it.level, "topology", subject, *it[1:]) for it in remarks)
    return findings


async def examine_store(store: object, versions: Mapping[str, int]) -> list[Finding]:
    """`versions` gives the version of state that the code knows, by data type."""
    subject = f"Store {server_name(store)}"
    if not isinstance(store, IExaminedStore):
        return [_unexamined(subject, isinstance(store, InMemorySagaStore))]
    found, findings = await _ask(subject, store._examine_sagas())
    if found and found.sagas:
        findings += (Finding(it.level, "format", subject, *it[1:]) for it in _formats(found, versions))
    return findings


async def _ask(subject: str, asking: Awaitable[Examination]) -> tuple[Examination | None, list[Finding]]:
    try:
        found = await asking
    except ServiceBusError as error:
        check: Check = "connection" if isinstance(error, UnavailableError) else "settings"
        check = "format" if isinstance(error, StoredFormatError) else check
        return None, [Finding("error", check, subject, str(error))]
    return found, [Finding(it.level, "settings", subject, *it[1:]) for it in found.remarks]


def _unexamined(subject: str, in_memory: bool) -> Finding:
    if in_memory:
        text = "It lives in one process's memory, and is lost with it."
        return Finding("warning", "settings", subject, text, "Outside tests, use SQLite or a server.")
    advice = "Run the contract tests of servicebus.testing on it."
    return Finding("note", "settings", subject, "It is not one that ships, so it was not checked.", advice)


def _retention(storages: Collection[Storage]) -> Iterator[Remark]:
    for storage in storages:
        if storage.deletes_on_completion:
            yield Remark(
                "warning",
                f"A {storage.data_type} is deleted as it completes, so a late duplicate can start it again.",
                "Give it a keep_completed that is longer than any message can be delayed.",
            )


async def _successors(bus: Bus, queues: Mapping[str, QueueFacts]) -> dict[str, str | None]:
    """A route's queue may have no consumer because it is a forwarding address."""
    unread = [it for it in view_of(bus).routes.values() if it in queues and not queues[it].consumers]
    if unread:
        with suppress(ServiceBusError):  # The store has findings of its own.
            async with opened(bus.transport, None, bus) as system:
                survey = await Survey.of(system)
                return {name: survey.successor_of(name) for name in unread}
    return {}


def _endpoint(
    bus: Bus, queues: Mapping[str, QueueFacts], successors: Mapping[str, str | None]
) -> Iterator[Remark]:
    start = "Start a worker with servicebus run."
    if (own := queues.get(bus.name)) is None:
        yield Remark("warning", f"Queue {bus.name!r} does not exist, so messages cannot reach it.", start)
    else:
        if own.unsubscribed:
            text = f"Queue {bus.name!r} does not get what is published as {', '.join(own.unsubscribed)}."
            yield Remark("error", text, "Start a worker with this code, which subscribes it.")
        if own.consumers == 0 and view_of(bus).subscriptions():
            yield Remark(
                "warning", f"Queue {bus.name!r} has no consumer, and {own.waiting:,} waiting.", start
            )
        else:
            consumers = "" if own.consumers is None else f"; consumers: {own.consumers:,}"
            yield Remark("ok", f"Queue {bus.name!r} has {own.waiting:,} waiting{consumers}.")
    routes = view_of(bus).routes
    for queue in sorted(set(routes.values()) - {bus.name}):
        types = ", ".join(sorted(cls.__name__ for cls in routes if routes[cls] == queue))
        if (facts := queues.get(queue)) is None:
            text = f"The route of {types} leads to {queue!r}, which does not exist, so a send fails."
            yield Remark("error", text, "Start that endpoint once, or correct the name in routes=.")
        elif successor := successors.get(queue):
            text = f"{types} goes to {queue!r}, which forwards to {successor!r}."
            yield Remark("note", text, "Put the new name in routes= before you retire the old one for good.")
        elif facts.consumers == 0:
            text = f"{types} goes to {queue!r}, which has no consumer and {facts.waiting:,} waiting."
            yield Remark("warning", text, "Start that endpoint's workers.")
        else:
            yield Remark("ok", f"The route of {types} leads to {queue!r}, which exists.")


def _parked(error_queue: str, queues: Mapping[str, QueueFacts]) -> Iterator[Remark]:
    if (poison := queues.get(error_queue)) is None:
        advice = "Check its name, or start an endpoint, which declares it."
        yield Remark("warning", f"The poison queue {error_queue!r} does not exist.", advice)
    elif poison.waiting:
        advice = "See why with servicebus errors groups, then retry or purge them."
        yield Remark("warning", f"The poison queue {error_queue!r} has {poison.waiting:,} waiting.", advice)
    else:
        yield Remark("ok", f"Nothing waits in the poison queue {error_queue!r}.")
    if (lost := queues.get(_UNDELIVERABLE)) and lost.waiting:
        text = f"{_UNDELIVERABLE!r} has {lost.waiting:,} delayed messages that found no queue."
        yield Remark("warning", text, f"See them with servicebus errors list --error-queue {_UNDELIVERABLE}.")


def _formats(found: Examination, versions: Mapping[str, int]) -> list[Remark]:
    """Give the first fault of each type."""
    faults: dict[str, Remark] = {}
    sagas = [it for it in found.sagas if not it[0].startswith(record.SIDE_ROWS)]
    for data_type, key, stored in sagas:
        try:
            _, bookkeeping = record.split(data_type, {record.KEY: key, record.BOOKKEEPING: stored})
        except StoredFormatError as error:
            faults.setdefault(data_type, Remark("error", str(error)))
            continue
        if bookkeeping is None or bookkeeping.status == record.ERASED:
            continue
        if bookkeeping.state_version > versions.get(data_type, bookkeeping.state_version):
            text = (
                f"Saga {data_type} {key!r} has state of version {bookkeeping.state_version}, "
                f"and this code knows version {versions[data_type]}."
            )
            faults.setdefault(data_type, Remark("error", text, "Deploy the newer code."))
    return [*faults.values()] or [Remark("ok", f"The sagas sampled ({len(sagas):,}) can be read.")]
