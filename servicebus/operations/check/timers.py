"""Reading the timeout stores: timeouts, delayed messages, commands, waiting lists and the outbox."""

from collections.abc import AsyncIterator, Sequence

from servicebus.errors import StoredFormatError
from servicebus.formats.timers import outbox_queue, read_payload, saga_of, saga_queue
from servicebus.formats.waiting import lists_queue, unpacked
from servicebus.messages.outgoing import Outgoing
from servicebus.operations.check.messages import Messages, is_live
from servicebus.operations.check.report import Reading
from servicebus.operations.check.sampling import PAGE
from servicebus.operations.check.site import Site
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.timers import ITimerListing, all_timers, listing_of

_MOST_QUEUES = 100


def timeout_stores(site: Site) -> list[ITimerListing]:
    stores = (listing_of(getattr(store, "timeouts", store)) for store in site.stores)
    return list({id(it): it for it in stores if it is not None}.values())


async def check_timers(site: Site, messages: Messages) -> None:
    found = site.found
    for storage in site.included.values():
        if storage.definition.timer_effects and listing_of(storage.timeouts) is None:
            text = "Its timeout store cannot list its rows, so their bodies were not read."
            found.add(
                "note", "unread", storage.data_type, None, text, "Only the shipped stores can.", count=0
            )
    if not (stores := timeout_stores(site)):
        return
    reading = found.reading("timers, of any endpoint")
    for store in stores:
        async for rows in all_timers(store) if found.everything else _sample(site, store, reading):
            for row in rows:
                try:
                    await _check(site, messages, row)
                except StoredFormatError as error:
                    if _is_ours(site, row.endpoint):
                        text, remedy = f"A timer is damaged: {error}", "Mend or delete its row."
                        found.add("warning", "unread", row.endpoint, row.id, text, remedy, like="damaged")
            reading.count += len(rows)
            found.progress("Timers", reading.count, reading.count)


async def _sample(
    site: Site, store: ITimerListing, reading: Reading
) -> AsyncIterator[Sequence[TimeoutRecord]]:
    """Ids are random, so the first by id fall due at any time. The next due of each queue are added."""
    rows, _ = await store._scan("", 2 * PAGE, ())
    yield rows
    if len(rows) < 2 * PAGE:
        return
    reading.complete, seen = False, {row.id for row in rows}
    queues = [it for it in await store._queues() if saga_queue(it) or _is_ours(site, it)]
    for queue in sorted(queues, key=lambda it: (not (_is_ours(site, it) and saga_queue(it)), it))[
        :_MOST_QUEUES
    ]:
        yield [row for row in await store._first(queue, PAGE // 2) if row.id not in seen]


def _is_ours(site: Site, queue: str) -> bool:
    _, endpoint = saga_queue(queue) or (None, None)
    return endpoint == site.name or queue == outbox_queue(site.name) or _is_waiting_list(site, queue)


def _is_waiting_list(site: Site, queue: str) -> bool:
    return queue.rpartition(":")[0] == lists_queue(site.name)


async def _check(site: Site, messages: Messages, row: TimeoutRecord) -> None:
    if (of_sagas := saga_queue(row.endpoint)) is not None:
        await _check_of_saga(site, messages, read_payload(row.payload), *of_sagas)
    elif _is_waiting_list(site, row.endpoint):
        await messages.check(unpacked(read_payload(row.payload).body), f"The waiting lists of {site.name}")
    elif row.endpoint == outbox_queue(site.name):
        subject, message = f"The outbox of {site.name}", read_payload(row.payload)
        if site.session.adapters.outbox is None:
            text, remedy = (
                "This code has no outbox, so nothing would send these.",
                "Keep outbox= until it is empty.",
            )
            site.found.add("break", "orphan", subject, message.id, text, remedy)
        elif message.to == site.name:
            await messages.check(message.envelope(), subject)


async def _check_of_saga(site: Site, messages: Messages, timer: Outgoing, kind: str, endpoint: str) -> None:
    saga = saga_of(timer)
    subject, key = (saga.data_type, saga.key) if saga else (f"The timers of {endpoint}", timer.id)
    if not (subject in site.included if saga else endpoint == site.name):
        if endpoint == site.name and not site.taken_by(subject):
            await _orphaned(site, timer, kind, subject, key)
    elif endpoint != site.name and site.shares(subject) and endpoint in site.others:
        return
    elif kind == "command":
        messages.check_command(timer, subject, key)
    elif kind == "timeout" and saga:
        await messages.check_timeout(timer.envelope(), saga)
    if kind == "delayed" and timer.to == site.name:
        await messages.check(timer.envelope(), subject)


async def _orphaned(site: Site, timer: Outgoing, kind: str, data_type: str, key: str) -> None:
    stores = [store for name, store in site.stored if name == data_type]
    if (
        kind == "timeout"
        and stores
        and not any([await is_live(it, data_type, key, timer.id) for it in stores])
    ):
        return
    what = "delayed message" if kind == "delayed" else kind
    text = f"No endpoint would fire these pending {what}s, since this code does not include their saga."
    remedy = f"Include it with data_type={data_type!r}, here or on an endpoint that you start first."
    site.found.add("break", "orphan", data_type, key, text, remedy)
