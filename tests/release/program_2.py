"""A program written against the second release, with what that added. No line of it may have to change."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import BaseModel

from servicebus import Bus, Failed, Gathered, Limit, Process, ProcessData, TerminalError


@dataclass
class Joined:
    member: str
    at: datetime


@dataclass
class Visited:
    member: str
    day: int


@dataclass
class Left:
    member: str


@dataclass
class Renew: ...


@dataclass
class PrintCard:
    member: str


@dataclass
class Uploaded:
    album: str
    photos: list[str]


@dataclass
class Resize:
    photo: str


@dataclass
class Retouch:
    photo: str


@dataclass
class Finished:
    photo: str


@dataclass
class Charge:
    cents: int


@dataclass
class Reconcile:
    at: datetime


class Amend(BaseModel):
    at: datetime
    nickname: str | None = None


@dataclass
class Noted:
    text: str


@dataclass
class Member(ProcessData):
    joined_at: datetime | None = None
    plan: str = "gold"
    visits: list[int] = field(default_factory=list)


member = Process("Member", Member, correlate_by="member", searchable=["plan"])
album = Process("Album", ProcessData, correlate_by="album")
VISITS_KEPT = 40


@member.starts_with
async def joined(message: Joined, data, context):
    data.joined_at, data.visits = message.at, list(range(VISITS_KEPT))
    context.request_timeout(Renew(), cron="30 * * * *", timezone="UTC", name="renewal")
    context.send(PrintCard(message.member), to="studio")


@member.handles
async def visited(message: Visited, data, context):
    data.visits = [*data.visits[1:], message.day]


@member.on_timeout
async def renew(message: Renew, data, context):
    context.send(Noted(f"renewed {data.correlation_id} at {context.tick_time:%H:%M}"), to="studio")


@member.on_failure
async def not_printed(failed: Failed[PrintCard], data, context):
    context.send(Noted(f"no card for {failed.message.member}: {failed.reason}"), to="studio")


@member.handles
async def left(message: Left, data, context):
    context.reply_to_originator(Noted(f"left {data.correlation_id} of {data.joined_at.tzinfo}"))
    context.mark_complete()


@album.starts_with
async def uploaded(message: Uploaded, data, context):
    requests = [Retouch("portrait"), *map(Resize, message.photos)]
    context.scatter(requests, to="studio", within=timedelta(days=1), name="prepare")


@album.on_gather("prepare")
async def prepared(gathered: Gathered[Finished], data, context):
    done, failed = [it.photo for it in gathered.replies], [it.message.photo for it in gathered.failures]
    context.send(Noted(f"finished {done}, and not {failed}"), to="studio")
    context.mark_complete()


def buses(notes, **options):
    """The club, and a studio that adds what it hears to the list `notes`."""
    club, studio = Bus("club", **options), Bus("studio", **options)
    club.include(member, album)
    club.schedule("nightly", lambda at: Reconcile(at), cron="0 2 * * *", timezone="Europe/Berlin")

    @club.handler
    async def reconcile(message: Reconcile, context):
        context.send(Noted(f"reconciled {message.at:%F %H:%M} {message.at.tzinfo}"), to="studio")

    @club.handler(limit=Limit("provider", rate=1, per=timedelta(minutes=90), concurrency=1))
    async def charge(message: Charge, context):
        context.send(Noted(f"charged {message.cents}"), to="studio")

    @club.handler
    async def amend(message: Amend, context):
        context.send(Noted(f"amended {sorted(message.model_fields_set)} {message.at.tzinfo}"), to="studio")

    @studio.handler
    async def prepare(message: Resize | Retouch, context):
        if message.photo == "torn":
            raise TerminalError("It is torn.")
        context.reply(Finished(message.photo))

    @studio.handler
    async def print_card(message: PrintCard, context):
        if message.member == "ada":
            raise TerminalError("Out of ink.")

    @studio.handler
    async def note(message: Noted, context):
        notes.append(message.text)

    return club, studio
