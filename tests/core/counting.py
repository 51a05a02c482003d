"""A small saga and some odd stores that many tests share."""

from dataclasses import dataclass, field

from servicebus import Bus, Process, ProcessData
from servicebus.stores import InMemorySagaStore


@dataclass
class Open:
    key: str


@dataclass
class Add:
    key: str
    amount: int = 1


@dataclass
class Close:
    key: str


@dataclass
class Counted:
    key: str
    count: int


@dataclass
class Tally(ProcessData):
    count: int = 0
    seen: list[str] = field(default_factory=list)


def counter(*, hook=None, add_options=None, **options):
    """Open starts a tally, Add counts and publishes, Close completes. `hook` runs inside each handler."""
    process = Process("Tally", Tally, correlate_by="key", **options)

    async def note(message, data, context):
        data.seen.append(type(message).__name__)
        if hook is not None:
            await hook(message, data, context)

    @process.starts_with
    async def opened(message: Open, data, context):
        await note(message, data, context)

    @process.handles(**(add_options or {}))
    async def added(message: Add, data, context):
        data.count += message.amount
        context.publish(Counted(message.key, data.count))
        await note(message, data, context)

    @process.handles
    async def closed(message: Close, data, context):
        context.mark_complete()
        await note(message, data, context)

    return process


def bus_with(*processes, name="counting", **options):
    bus = Bus(name, **options)
    bus.include(*processes)
    return bus


class FourMethodStore:
    def __init__(self):
        self.inner = InMemorySagaStore()
        self.calls = []

    async def find_by_correlation_id(self, data_type, correlation_id):
        return await self.inner.find_by_correlation_id(data_type, correlation_id)

    async def insert(self, data_type, data):
        self.calls.append("insert")
        return await self.inner.insert(data_type, data)

    async def update(self, data_type, data, expected_token):
        self.calls.append("update")
        return await self.inner.update(data_type, data, expected_token)

    async def delete(self, data_type, correlation_id):
        self.calls.append("delete")
        await self.inner.delete(data_type, correlation_id)


class FailingStore(InMemorySagaStore):
    """Raises `error` from its next `failures` saves: before writing, or with `after_writing` once it has."""

    def __init__(self):
        super().__init__()
        self.fail(None, 0)
        self.saves = 0

    def fail(self, error, failures=10**9, *, after_writing=False):
        self.error, self.failures, self.after_writing = error, failures, after_writing

    async def insert(self, *arguments):
        return await self._save(super().insert, arguments)

    async def update(self, *arguments):
        return await self._save(super().update, arguments)

    async def _save(self, save, arguments):
        self.saves += 1
        if self.failures <= 0:
            return await save(*arguments)
        self.failures -= 1
        if self.after_writing:
            await save(*arguments)
        raise self.error


async def books_of(store, key, data_type="counting.Tally"):
    found = await store.find_by_correlation_id(data_type, key)
    return found and found.data["_saga"]
