"""The poison queues of some buses as one, and long work on them as jobs."""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Final, Literal

import msgspec
from msgspec.structs import asdict, replace

from servicebus.bus import Bus
from servicebus.drivers.urls import redact
from servicebus.errors import ConcurrencyError, ServiceBusError, UsageError
from servicebus.formats.retries import Place, StoredRetry
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import read_deliveries
from servicebus.operations.poison_entries import Entry, FullEntry, Group, Groups, Listing, Selection
from servicebus.operations.poison_index import PoisonIndex
from servicebus.operations.poison_queue import Kept, Outcome, Progress
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.readings import server_name
from servicebus.operations.recording import Recorder
from servicebus.operations.retries import Retries, RetryOutcome, fate_of, parked_fate, read_retries
from servicebus.operations.views import NotFoundError
from servicebus.ports.transport import Broker, broker_of

log = get_logger(__name__)
audit = get_logger("servicebus.dashboard.audit")

_JOBS_KEPT: Final = 100
_JOBS_AT_ONCE: Final = 20
_NAMED: Final = 20


class Poisoned(Entry, frozen=True):
    """`saga` is the type whose handler failed, if it is one of those shown here."""

    saga: str | None


class PoisonedInFull(FullEntry, frozen=True):
    saga: str | None


class PoisonPage(msgspec.Struct, frozen=True):
    """Oldest first. If `stale`, ask again soon. `unindexed` entries are left out, to bound memory.

    For `age` seconds the queue may have changed unseen.
    """

    total: int
    by_queue: dict[str, int]
    entries: list[Poisoned]
    stale: bool
    unindexed: int
    age: int = 0


class EntryOutcome(RetryOutcome, frozen=True, kw_only=True):
    """`parked` is its entry, while it has one. `stale` and `age` are as in a listing."""

    parked: PoisonedInFull | None
    stale: bool
    age: int


class Job(msgspec.Struct):
    """`read` of the queue's `total` were walked. `kept` were selected and stay: see `refusals` for some.

    A retry leaves `left_told` out, since their sagas were told. `warnings` are of such ones that it did send.
    """

    id: str
    action: Literal["retry", "discard"]
    user: str
    state: Literal["running", "done", "failed"] = "running"
    read: int = 0
    total: int = 0
    done: int = 0
    kept: int = 0
    refusals: list[Kept] = []
    missing: list[str] = []
    error: str | None = None
    left_told: int = 0
    warnings: list[str] = []


class PoisonQueues:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._jobs: dict[str, Job] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._own_retries: deque[StoredRetry] = deque(maxlen=_NAMED)

    async def groups(self, selection: Selection) -> Groups:
        merged: dict[tuple[str | None, str | None], Group] = {}
        stale, unindexed, age = False, 0, 0
        for queue in self._queues():
            with suppress(NotFoundError):  # No endpoint has declared it yet, so nothing has failed.
                async with queue() as index:
                    part = await index.groups(selection)
                stale, unindexed, age = stale or part.stale, unindexed + part.unindexed, max(age, part.age)
                for group in part.groups:
                    name = (group.error_type, group.handler)
                    merged[name] = _joined(merged[name], group) if name in merged else group
        groups = [replace(it, reason=redact(it.reason)) for it in merged.values()]
        groups.sort(key=lambda it: -it.count)
        return Groups(sum(it.count for it in groups), groups, stale, unindexed, age)

    async def find(self, selection: Selection, *, limit: int, offset: int = 0) -> PoisonPage:
        """List one poison queue after another."""
        return await self._page(
            lambda index, total, listed: index.find(
                selection, limit=limit - listed, offset=max(offset - total, 0)
            )
        )

    async def with_ids(self, message_ids: Collection[str]) -> PoisonPage:
        """Give every entry that has one of these message ids. An event has one for each subscriber."""
        return await self._page(lambda index, *_: index.with_ids(message_ids))

    async def listings(self) -> list[Listing]:
        """Give all the entries of each poison queue as they are indexed, with no reason redacted."""
        found = []
        for queue in self._queues():
            with suppress(NotFoundError):
                async with queue() as index:
                    found.append(await index.find(Selection(), limit=None))
        return found

    def too_slow(self) -> str:
        """Give the words for a reading that ran out of time."""
        places = (f"{it.error_queue!r} on {server_name(it.transport)}" for it in self._connections.buses)
        where = redact(" and ".join(dict.fromkeys(places)))
        return f"The poison queue {where} has not been read to its end yet. If this lasts, check that server."

    async def _page(self, read: Callable[[PoisonIndex, int, int], Awaitable[Listing]]) -> PoisonPage:
        """`read` is also given how many have matched so far, and how many of those are on the page."""
        total, by_queue, stale, unindexed, age = 0, Counter[str](), False, 0, 0
        entries: list[Poisoned] = []
        for queue in self._queues():
            with suppress(NotFoundError):
                async with queue() as index:
                    part = await read(index, total, len(entries))
                total, stale, unindexed = total + part.total, stale or part.stale, unindexed + part.unindexed
                by_queue.update(part.by_queue)
                age = max(age, part.age)
                entries += (Poisoned(**asdict(_safe(it)), saga=self._saga(it)) for it in part.entries)
        return PoisonPage(total, dict(by_queue), entries, stale, unindexed, age)

    async def show(self, name: str) -> PoisonedInFull:
        _, it = await self._holder(name)
        return self._shown(it)

    async def follow(self, name: str, place: Place | None) -> EntryOutcome:
        """Say what became of an entry. Once it has left the queue, only its `place` leads to it."""
        if place is None:
            found, page = await self.show(name), await self.with_ids(())
            return EntryOutcome(**asdict(parked_fate(found)), parked=found, stale=page.stale, age=page.age)
        # The notes come first, since a message is parked before its note says so.
        notes = (await read_deliveries(self._connections, [place.message_id])).get(place.message_id, ())
        page = await self.with_ids([place.message_id])
        entries = [it for it in page.entries if it.goes_by(name)] or page.entries
        fate, entry = fate_of(place, entries, notes, behind=_is_behind(page)), None
        if fate.entry or page.unindexed:
            with suppress(NotFoundError):
                fate = parked_fate(entry := await self.show(fate.entry or name))
        return EntryOutcome(**asdict(fate), parked=entry, stale=page.stale, age=page.age)

    async def retries(self, *, error_type: str | None = None, handler: str | None = None) -> Retries:
        async def parked(ids: Collection[str]) -> tuple[Sequence[Entry], bool]:
            return (page := await self.with_ids(ids)).entries, _is_behind(page)

        return await read_retries(
            self._connections, parked, error_type=error_type, handler=handler, known=self._own_retries
        )

    def _shown(self, it: FullEntry) -> PoisonedInFull:
        hidden = {h.EXCEPTION: redact(str(it.headers[h.EXCEPTION]))} if h.EXCEPTION in it.headers else {}
        it = replace(it, traceback=redact(it.traceback), headers=it.headers | hidden)
        return PoisonedInFull(**asdict(_safe(it)), saga=self._saga(it))

    async def retry_one(self, name: str, body: bytes | None, user: str, *, strict: bool = False) -> Job:
        """Retry one entry. The job has ended when this returns."""
        holder, it = await self._holder(name)
        if name in it.former_names:
            raise NotFoundError(
                f"Entry {name} has been sent back already, and is parked again as {it.entry}. "
                "Read its new error before you retry it."
            )
        recorder = Recorder(self._connections, user)
        async with holder() as index, self._recording(recorder):
            outcome = await (
                index.retry(Selection({it.entry}), recorder=recorder)
                if body is None
                else index.edit_and_retry(it.entry, body, strict=strict, recorder=recorder)
            )
        job = Job(recorder.retry.id, "retry", user, "done", missing=outcome.missing)
        _count(job, outcome, 0, 0)
        self._keep(job)
        return job

    def start(self, action: Literal["retry", "discard"], selection: Selection, user: str) -> Job:
        if len(self._running) >= _JOBS_AT_ONCE:
            raise ConcurrencyError(f"{_JOBS_AT_ONCE} jobs are under way. Wait for one to end.")
        recorder = Recorder(self._connections, user)
        self._keep(job := Job(recorder.retry.id, action, user))
        task = asyncio.create_task(self._run(job, selection, recorder), context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return job

    def job(self, id: str) -> Job:
        if id not in self._jobs:
            raise NotFoundError(
                f"This process has no job {id!r:.100}. Look at the poison queue to see what is left."
            )
        return self._jobs[id]

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, job: Job, selection: Selection, recorder: Recorder) -> None:
        def report(before: Job, now: Progress) -> None:
            job.read, job.total = before.read + now.read, before.total + now.total
            job.done, job.kept = before.done + now.done, before.kept + now.kept

        missing = set(selection.ids or ())
        try:
            async with self._recording(recorder):
                for queue in self._queues():
                    with suppress(NotFoundError):
                        async with queue() as index:
                            work = index.retry if job.action == "retry" else index.discard
                            progress = partial(report, before := replace(job))
                            outcome = await work(selection, progress=progress, recorder=recorder)
                        _count(job, outcome, before.done, before.kept)
                        missing &= set(outcome.missing)
            job.state, job.missing = "done", sorted(missing)
        except ServiceBusError as error:
            job.state, job.error = "failed", redact(str(error))
        except Exception:
            log.exception("A job on the poison queue failed", job=job.id)
            job.state, job.error = "failed", "It failed unexpectedly. The dashboard's log has the cause."
        finally:
            state = "stopped" if job.state == "running" else job.state
            text = f"The {job.action} for {job.user!r} took {job.done:,} from the poison queue: {state}"
            audit.warning(text, job=job.id, user=job.user, done=job.done, kept=job.kept, error=job.error)

    @asynccontextmanager
    async def _recording(self, recorder: Recorder) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if recorder.retry.sent:
                self._own_retries.append(recorder.retry)
            await recorder.end()

    def _keep(self, job: Job) -> None:
        self._jobs[job.id] = job
        for id in [id for id, it in self._jobs.items() if it.state != "running"][:-_JOBS_KEPT]:
            del self._jobs[id]

    async def _holder(self, name: str) -> tuple["_Queue", FullEntry]:
        """`name` may be a message's id, which the entries of all its subscribers share."""
        found: dict[str, tuple[_Queue, FullEntry]] = {}
        for queue in self._queues():
            with suppress(NotFoundError):
                async with queue() as index:
                    found |= {it.entry: (queue, it) for it in await index.show(name)}
            if name in found:
                return found[name]
        if len(found) > 1:
            names = ", ".join(f"{it.entry} ({it.queue})" for _, it in list(found.values())[:_NAMED])
            raise UsageError(f"Several entries have the message id {name!r:.100}: {names}. Name one entry.")
        if found:
            return found.popitem()[1]
        raise NotFoundError(
            f"The poison queue has no entry {name!r:.100}. It may have been retried or discarded."
        )

    def _queues(self) -> list["_Queue"]:
        sharing: dict[tuple[Broker, str], list[Bus]] = {}
        for bus in self._connections.buses:
            sharing.setdefault((broker_of(bus.transport), bus.error_queue), []).append(bus)
        return [
            partial(self._connections.use, name, partial(self._open, them)) for name, them in sharing.items()
        ]

    @asynccontextmanager
    async def _open(self, buses: list[Bus]) -> AsyncIterator[PoisonIndex]:
        types = {name: cls for bus in buses for name, cls in bus.message_types.items()}
        async with (
            buses[0].transport.connect() as connection,
            PoisonIndex(connection, buses[0].error_queue, types=types, finder=self._finder) as index,
        ):
            yield index

    def _saga(self, entry: Entry) -> str | None:
        return self._finder.handled_by(entry.queue, entry.handler)

    @cached_property
    def _finder(self) -> SagaFinder:
        return SagaFinder(self._connections.catalog)


_Queue = Callable[[], AbstractAsyncContextManager[PoisonIndex]]


def _is_behind(page: PoisonPage) -> bool:
    return bool(page.stale or page.age or page.unindexed)


def _safe(entry: Entry) -> Entry:
    return replace(entry, reason=redact(entry.reason))


def _count(job: Job, outcome: Outcome, done: int, kept: int) -> None:
    job.done, job.kept = done + len(outcome.done), kept + len(outcome.kept)
    job.refusals += [Kept(_safe(it.entry), redact(it.why)) for it in outcome.kept[:_NAMED]]
    job.left_told += outcome.left_told
    job.warnings += filter(None, [outcome.warning])
    if job.action == "retry":
        job.warnings += [it.told.warning() for it in outcome.done if it.told is not None][:_NAMED]


def _joined(first: Group, second: Group) -> Group:
    return replace(
        first,
        count=first.count + second.count,
        parked_again=first.parked_again + second.parked_again,
        queues=list(dict.fromkeys(first.queues + second.queues)),
        types=list(dict.fromkeys(first.types + second.types)),
        first_failed_at=min(filter(None, (first.first_failed_at, second.first_failed_at)), default=None),
        last_failed_at=max(filter(None, (first.last_failed_at, second.last_failed_at)), default=None),
    )
