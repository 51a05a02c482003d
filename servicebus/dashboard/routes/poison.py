"""The routes of the poison queue."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Limit, Moment, Strict, Text
from servicebus.errors import UsageError
from servicebus.formats.retries import Place
from servicebus.operations.parked import EntryOutcome, Job, PoisonedInFull, PoisonPage
from servicebus.operations.poison_entries import Groups, Selection
from servicebus.operations.retries import Retries


class PoisonFilter(Asked, frozen=True):
    """Every condition must hold. An empty one selects the entries that have no such name."""

    error_type: str | None = None
    handler: str | None = None
    queue: str | None = None
    type: str | None = None
    saga_key: Annotated[str, Meta(description="The key of the saga that it failed in.")] | None = None
    related_key: Annotated[str, Meta(description="The key of a saga that it is to or from.")] | None = None
    error: Annotated[Text, Meta(description="Part of the error's type or reason.")] | None = None
    failed_before: Moment | None = None
    failed_after: Moment | None = None


class PoisonQuery(PoisonFilter, frozen=True):
    limit: Limit = 50
    offset: Annotated[int, Meta(ge=0)] = 0


class PoisonSelection(PoisonFilter, frozen=True):
    """Entries by name, or by conditions. With neither, `all` must be true."""

    entries: Annotated[list[Text], Meta(min_length=1, max_length=10_000)] | None = None
    all: bool = False


class PoisonRetry(PoisonSelection, frozen=True):
    include_told: Annotated[bool, Meta(description="Also those whose saga was told of the failure.")] = False


class Edit(Asked, frozen=True):
    body: Annotated[str, Meta(description="The message's new JSON, as text.")] | None = None
    strict: Strict = False


class PlaceQuery(Asked, frozen=True):
    """With the entry's `message_id`, `queue` and `handler`, it is found even after it has left the queue."""

    message_id: str | None = None
    queue: str | None = None
    handler: str | None = None


class GroupQuery(Asked, frozen=True):
    error_type: str | None = None
    handler: str | None = None


@route("GET", "/poison/groups")
async def list_poison_groups(api: Api, query: PoisonFilter) -> Groups:
    """Parked messages by error type and handler, largest group first."""
    return await api.parked.groups(_selection(query))


@route("GET", "/poison")
async def list_poison(api: Api, query: PoisonQuery) -> PoisonPage:
    """Parked messages, oldest first."""
    return await api.parked.find(_selection(query), limit=query.limit, offset=query.offset)


@route("POST", "/poison/retry", 202)
async def retry_poison(api: Api, body: PoisonRetry, user: str) -> Job:
    """Begin to send parked messages back to where they failed."""
    return api.parked.start("retry", replace(_chosen(body), include_told=body.include_told), user)


@route("POST", "/poison/discard", 202)
async def discard_poison(api: Api, body: PoisonSelection, user: str) -> Job:
    """Begin to delete parked messages for good."""
    return api.parked.start("discard", _chosen(body), user)


@route("GET", "/poison/{entry}")
async def get_poison_entry(api: Api, entry: Text) -> PoisonedInFull:
    """One parked message, with its traceback, headers and body."""
    return await api.parked.show(entry)


@route("GET", "/poison/{entry}/outcome")
async def get_poison_outcome(api: Api, entry: Text, query: PlaceQuery) -> EntryOutcome:
    """What became of a parked message: it is parked, being retried, handled or discarded."""
    if query.message_id and query.queue:
        return await api.parked.follow(entry, Place(query.message_id, query.queue, query.handler or None))
    if query.message_id or query.queue:
        raise UsageError("Give both message_id and queue, or neither.")
    return await api.parked.follow(entry, None)


@route("GET", "/retries")
async def list_retries(api: Api, query: GroupQuery) -> Retries:
    """The latest retries of parked messages, by any dashboard or command, and what came of them."""
    return await api.parked.retries(error_type=query.error_type, handler=query.handler)


@route("POST", "/poison/{entry}/retry")
async def retry_poison_entry(api: Api, entry: Text, body: Edit, user: str) -> Job:
    """Send one back, perhaps with another body. The job has ended when this answers."""
    edited = None if body.body is None else body.body.encode()
    return await api.parked.retry_one(entry, edited, user, strict=body.strict)


@route("GET", "/jobs/{id}")
async def get_job(api: Api, id: Text) -> Job:
    """How far a retry or a discard has come."""
    return api.parked.job(id)


def _selection(given: PoisonFilter, ids: list[str] | None = None) -> Selection:
    return Selection(ids, **{name: getattr(given, name) for name in PoisonFilter.__struct_fields__})


def _chosen(given: PoisonSelection) -> Selection:
    selection = _selection(given, given.entries)
    if selection == Selection() and not given.all:
        raise UsageError('Nothing is selected. Name entries or conditions, or send {"all": true}.')
    return selection
