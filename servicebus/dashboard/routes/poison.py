"""The routes of the poison queue."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Limit, Moment, Text
from servicebus.errors import UsageError
from servicebus.operations.parked import Job, PoisonedInFull, PoisonPage
from servicebus.operations.poison_entries import Groups, Selection


class PoisonFilter(Asked, frozen=True):
    """Every condition must hold. An empty one selects the entries that have no such name."""

    error_type: str | None = None
    handler: str | None = None
    queue: str | None = None
    type: str | None = None
    saga_key: str | None = None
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


@route("POST", "/poison/{entry}/retry")
async def retry_poison_entry(api: Api, entry: Text, body: Edit, user: str) -> Job:
    """Send one back, perhaps with another body. The job has ended when this answers."""
    return await api.parked.retry_one(entry, None if body.body is None else body.body.encode(), user)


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
