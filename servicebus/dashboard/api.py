"""The JSON API's routes."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from datetime import datetime, timedelta
from importlib.metadata import version
from typing import Final
from uuid import uuid4

import msgspec
from msgspec.structs import asdict

from servicebus.dashboard import shapes
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Text
from servicebus.drivers.urls import redact
from servicebus.errors import BrokerUnavailableError, ServiceBusError, UsageError
from servicebus.operations import calls
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import Description
from servicebus.operations.events import Event, Feed
from servicebus.operations.history import Timeline, read_timeline
from servicebus.operations.instances import detail
from servicebus.operations.overview import Overview, overview
from servicebus.operations.parked import Job, PoisonedInFull, PoisonPage, PoisonQueues
from servicebus.operations.poison_entries import Groups, Selection
from servicebus.operations.search import Found, Search, search
from servicebus.operations.sending import WrittenMessage, key_headers, send_through
from servicebus.operations.workflows import InstanceView, Workflow
from servicebus.workflows.client import Signature
from servicebus.workflows.core.instance import ActionName

HEARTBEAT_SECONDS = 30.0
PUBLISH_SECONDS = 5.0
_POISON_SECONDS: Final = 3.0
_SLOW_SECONDS: Final = 0.1
_REST: Final = 10

_as_written = msgspec.json.Encoder(decimal_format="number").encode


class Api:
    def __init__(self, connections: Connections, *, read_only: bool) -> None:
        self._connections = connections
        self._read_only = read_only
        self._parked = PoisonQueues(connections)
        self.feed = Feed(connections)
        self._counting = asyncio.Lock()
        self._counted: Overview | None = None
        self._counted_until = 0.0

    async def close(self) -> None:
        await self._parked.close()
        await self._connections.aclose()

    @route("GET", "/describe")
    async def describe(self, user: str) -> shapes.About:
        """The endpoints shown, whether changes are allowed, and who the caller is."""
        names, now = [bus.name for bus in self._connections.buses], self._connections.clock.now()
        return shapes.About(names[0], names, self._read_only, user, version("servicebus"), now)

    @route("GET", "/overview")
    async def overview(self) -> Overview:
        """Queue depths, sagas by status, rates, overdue timeouts, unsent effects and waiting workflows."""
        # Counting a large store takes time from the workers, so an answer that was slow is used again.
        async with self._counting:
            if self._counted is None or time.monotonic() >= self._counted_until:
                began = time.monotonic()
                self._counted = await overview(self._connections)
                took = (now := time.monotonic()) - began
                self._counted_until = now + (min(_REST * took, 10) if took > _SLOW_SECONDS else 0)
            return self._counted

    @route("GET", "/sagas")
    async def list_definitions(self) -> shapes.Descriptions:
        """Every type of saga."""
        return shapes.Descriptions([it.describe() for it in self._connections.catalog])

    @route("GET", "/sagas/{saga}")
    async def get_definition(self, saga: Text) -> Description:
        """One type of saga: its style, messages, signals and steps."""
        return self._connections.catalog.find(saga).describe()

    @route("GET", "/instances")
    async def list_instances(self, query: shapes.InstanceQuery) -> Found:
        """Search by type, status, key, age and searchable fields."""
        wanted = Search(
            saga=query.saga,
            status=query.status,
            key=query.key,
            prefix=query.key_prefix,
            created_since=self._ago(query.newer_than),
            created_before=self._ago(query.older_than),
            where=tuple(query.where),
        )
        return await search(
            self._connections,
            wanted,
            after=query.after,
            limit=query.limit,
            offset=query.offset,
            count=query.count,
        )

    @route("GET", "/instances/{saga}/{key}")
    async def get_instance(self, saga: Text, key: Text) -> shapes.Instance:
        """One saga: its state, what it waits for, and what it has to do with."""
        found = asdict(await detail(self._connections, self._connections.catalog.find(saga), key))
        try:
            poisoned = await asyncio.wait_for(
                self._parked.find(Selection(saga_key=key), limit=50), _POISON_SECONDS
            )
        except (ServiceBusError, TimeoutError) as error:
            problem = redact(str(error)) or "The poison queue has not been read yet. Ask again soon."
            return shapes.Instance(**found, poisoned=None, poison_problem=problem)
        return shapes.Instance(**found, poisoned=poisoned, poison_problem=None)

    @route("GET", "/instances/{saga}/{key}/history")
    async def get_history(self, saga: Text, key: Text, query: shapes.HistoryQuery) -> Timeline:
        """Its transitions, newest first. There are none if its type keeps no history."""
        registered = self._connections.catalog.find(saga)
        async with self._connections.opened(registered.store) as store:
            return await read_timeline(
                store, registered.data_type, key, limit=query.limit, before=query.before
            )

    @route("POST", "/instances/{saga}/{key}/signal")
    async def signal(self, saga: Text, key: Text, body: shapes.SignalCall) -> shapes.Applied:
        """Run a pure saga's signal handler, and save the transition."""
        registered, payload = self._connections.catalog.find(saga), _as_written(body.payload or {})
        return shapes.Applied(
            await calls.signal(registered, key, body.name, payload, idempotency_key=body.idempotency_key)
        )

    @route("POST", "/instances/{saga}/{key}/cancel")
    async def cancel(self, saga: Text, key: Text, body: shapes.Cancellation) -> shapes.Applied:
        """End a pure saga as cancelled, running no handler."""
        return shapes.Applied(await calls.cancel(self._connections.catalog.find(saga), key, body.reason))

    @route("POST", "/instances/{saga}/{key}/actions/{action}")
    async def act(
        self, saga: Text, key: Text, action: ActionName, body: shapes.ActionCall, user: str
    ) -> InstanceView:
        """An operator's action on a workflow. The audit trail names the caller."""
        registered = self._connections.catalog.find(saga)
        if not registered.style.plans:
            raise UsageError(
                f"Only a workflow has actions, and {registered.data_type} is none. Send it a message."
            )
        if (action == "settle") != (body.verdict is not None) or (
            body.output is not None and not body.verdict
        ):
            raise UsageError("The action settle needs a verdict, and no other takes a verdict or an output.")
        workflow = Workflow(registered.bus, registered.definition.name)
        by = Signature(actor=user, reason=body.reason, operation_id=body.operation_id or str(uuid4()))
        if action != "settle":
            return await workflow.act(key, action, **by)
        output = None if body.output is None else _as_written(body.output)
        async with self._connections.opened(registered.store):
            return await workflow.settle(key, succeeded=body.verdict == "succeeded", output=output, **by)

    @route("POST", "/publish", 202)
    async def publish(self, body: shapes.Publication) -> shapes.Queued:
        """Check a message against its class, and queue it durably. It has not been handled yet."""
        headers = key_headers(body.correlation_key, body.idempotency_key, body.concurrency_key)
        headers |= {name: it for name in ("traceparent", "tracestate") if (it := getattr(body, name))}
        id, buses = body.message_id or str(uuid4()), self._connections.buses
        written = WrittenMessage(body.type, _as_written(body.payload), id, headers, body.to, body.to is None)
        bus = next((it for it in buses if body.type in it.message_types), buses[0])
        try:
            await asyncio.wait_for(send_through(bus, written), PUBLISH_SECONDS)
        except TimeoutError:
            raise BrokerUnavailableError(
                f"The broker did not confirm within {PUBLISH_SECONDS:g} seconds, and may have the message. "
                f"Try again with the message_id {id}, so that no saga applies it twice."
            ) from None
        return shapes.Queued(id)

    @route("GET", "/subscribe")
    async def subscribe(self, query: shapes.FeedQuery) -> AsyncGenerator[Event, None]:
        """Server-sent events, each with an Event as its data."""
        saga = query.saga and self._connections.catalog.find(query.saga).data_type
        return self.feed.events(saga, query.key, HEARTBEAT_SECONDS)

    @route("GET", "/poison/groups")
    async def list_poison_groups(self, query: shapes.PoisonFilter) -> Groups:
        """Parked messages by error type and handler, largest group first."""
        return await self._parked.groups(_selection(query))

    @route("GET", "/poison")
    async def list_poison(self, query: shapes.PoisonQuery) -> PoisonPage:
        """Parked messages, oldest first."""
        return await self._parked.find(_selection(query), limit=query.limit, offset=query.offset)

    @route("POST", "/poison/retry", 202)
    async def retry_poison(self, body: shapes.PoisonRetry, user: str) -> Job:
        """Begin to send parked messages back to where they failed."""
        return self._parked.start("retry", replace(_chosen(body), include_told=body.include_told), user)

    @route("POST", "/poison/discard", 202)
    async def discard_poison(self, body: shapes.PoisonSelection, user: str) -> Job:
        """Begin to delete parked messages for good."""
        return self._parked.start("discard", _chosen(body), user)

    @route("GET", "/poison/{entry}")
    async def get_poison_entry(self, entry: Text) -> PoisonedInFull:
        """One parked message, with its traceback, headers and body."""
        return await self._parked.show(entry)

    @route("POST", "/poison/{entry}/retry")
    async def retry_poison_entry(self, entry: Text, body: shapes.Edit, user: str) -> Job:
        """Send one back, perhaps with another body. The job has ended when this answers."""
        return await self._parked.retry_one(entry, None if body.body is None else body.body.encode(), user)

    @route("GET", "/jobs/{id}")
    async def get_job(self, id: Text) -> Job:
        """How far a retry or a discard has come."""
        return self._parked.job(id)

    def _ago(self, seconds: float | None) -> datetime | None:
        return None if seconds is None else self._connections.clock.now() - timedelta(seconds=seconds)


def _selection(given: shapes.PoisonFilter, ids: list[str] | None = None) -> Selection:
    return Selection(ids, **{name: getattr(given, name) for name in shapes.PoisonFilter.__struct_fields__})


def _chosen(given: shapes.PoisonSelection) -> Selection:
    selection = _selection(given, given.entries)
    if selection == Selection() and not given.all:
        raise UsageError('Nothing is selected. Name entries or conditions, or send {"all": true}.')
    return selection
