"""A saga that scatters, and the service that answers it."""

from dataclasses import dataclass, field
from datetime import timedelta

from servicebus import Bus, Failed, Gathered, Process, ProcessData, TerminalError

HOUR = timedelta(hours=1)


@dataclass
class Upload:
    key: str
    photos: int


@dataclass
class Delete:
    key: str


@dataclass
class Resize:
    photo: int


@dataclass
class Resized:
    photo: int
    file: str = ""


@dataclass
class Album(ProcessData):
    gathers: int = 0
    resized: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    unanswered: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)
    late_failures: list[int] = field(default_factory=list)


def albums(*, on_reply=None, on_failure=None, complete=False, start=None, gather=None, **options):
    """`on_reply`, `on_failure`, `start` and `gather` are the options of those handlers."""
    process = Process("Album", Album, correlate_by="key", **options)

    @process.starts_with(**(start or {}))
    async def upload(message: Upload, data, context):
        context.scatter(map(Resize, range(message.photos)), to="images", within=HOUR, name="resize")

    @process.handles
    async def delete(message: Delete, data, context):
        context.mark_complete()

    @process.on_gather("resize", **(gather or {}))
    async def resized(gathered: Gathered[Resized], data, context):
        data.gathers += 1
        data.resized += [reply.photo for reply in gathered.replies]
        data.failed += [failed.message.photo for failed in gathered.failures]
        data.unanswered += [request.photo for request in gathered.unanswered]
        if complete:
            context.mark_complete()

    if on_reply is not None:

        @process.on_reply(**on_reply)
        async def late(message: Resized, data, context):
            data.late.append(message.photo)

    if on_failure is not None:

        @process.on_failure(**on_failure)
        async def failed_late(failed: Failed[Resize], data, context):
            data.late_failures.append(failed.message.photo)

    return process


def images(bus=None, *, fails=(), silent=()):
    bus = bus or Bus("images")

    @bus.handler
    async def resize(message: Resize, context):
        if message.photo in fails:
            raise TerminalError("It is no picture.")
        if message.photo not in silent:
            context.reply(Resized(message.photo))

    return bus
