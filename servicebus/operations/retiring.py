"""Ending an endpoint, or handing what it has to another.

Every step can be repeated. The rows that say what an endpoint was go last, so a second run finds the rest.
"""

import asyncio
import shlex
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Final

import msgspec
from msgspec.structs import replace

from servicebus.endpoint.former import forward_waiting, queue_pairs
from servicebus.endpoint.predecessors import endpoint_row
from servicebus.errors import ConfigurationError, QueueNotFoundError, StoredFormatError, UsageError
from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.formats.record import bookkeeping_of, side_type
from servicebus.formats.timers import outbox_queue, read_payload, saga_of, timer_queue, write_payload
from servicebus.formats.waiting import PAUSES, unpacked
from servicebus.messages import headers as h
from servicebus.operations.endpoints import OF_SAGAS, EndpointView, Survey, System, TimerQueue, count_rows
from servicebus.operations.views import NotFoundError
from servicebus.pipeline.pauses import pauses_row
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.transport import IConnection, IDelivery
from servicebus.timers.schedules.row import SchedulesRow

_AT_ONCE: Final = 200
_TRIES: Final = 20


class Plan(msgspec.Struct, frozen=True):
    endpoint: EndpointView
    into: str | None
    schedules: list[str]
    pauses: list[str]
    open_sagas: dict[str, int]
    """By data type, those that no endpoint would include."""
    parked: int | None
    """The parked messages that name its queue, or null if the poison queue cannot be read."""
    warnings: list[str]


class Retirement:
    def __init__(self, system: System, name: str, into: str | None, error_queue: str) -> None:
        self._system = system
        self._name = name
        self._into = into
        self._error_queue = error_queue

    async def plan(self) -> Plan:
        """Say what would happen, or raise the reason why it must not."""
        system, name = self._system, self._name
        survey = await self._checked()
        view = survey.view(name, await count_rows(system))
        schedules, pauses = [], []
        if system.shared is not None:
            schedules = sorted((await SchedulesRow(system.shared, name).read()).in_force())
            pauses = [it.target.describe() for it in (await pauses_row(system.shared, name).read()).pauses]
        if not (name in survey.endpoints() or view.has_queue or schedules or pauses):
            raise NotFoundError(
                f"Nothing is left of an endpoint {name!r} on this broker or in this store. "
                "Check the name with `servicebus endpoints list`."
            )
        parked = None
        async with system.transport.connect() as connection:
            with suppress(ConfigurationError):
                parked = sum([1 async for _ in self._parked(connection)])
        plan = Plan(view, self._into, schedules, pauses, await self._orphans(survey), parked, [])
        return replace(plan, warnings=list(self._warnings(plan, survey)))

    async def carry_out(self) -> None:
        survey = await self._checked()  # A worker may have started while the question waited.
        async with self._system.transport.connect() as connection:
            if self._into is None:
                await self._end(survey, connection)
            else:
                await self._hand_over(survey, connection, self._into)

    async def _checked(self) -> Survey:
        name, into = self._name, self._into
        if name == self._error_queue or name.endswith(suspects_queue("")) or name.startswith("servicebus."):
            raise UsageError(f"{name!r} is no endpoint. `servicebus endpoints list` shows those that are.")
        if name == into:
            raise UsageError(f"{name!r} cannot be retired into itself. Give --into its new name.")
        for tries_left in reversed(range(_TRIES)):
            survey = await Survey.of(self._system, [name, into or name], roll_call=True)
            queues = filter(None, map(survey.queues.get, (name, suspects_queue(name))))
            if (queue := next((it for it in queues if it.consumers != 0), None)) is None:
                break
            if not (tries_left and survey.successor_of(name)):
                has = "may have a consumer" if queue.consumers is None else "still has a consumer"
                raise UsageError(
                    f"Queue {queue.name!r} {has}. Stop the workers of {name!r}, and run this again. "
                    "One that was killed counts for a few seconds more."
                )
            await asyncio.sleep(0.25)  # A worker that forwards is a consumer for a moment.
        if into is not None and not (into in survey.queues and into in survey.rows):
            raise NotFoundError(
                f"No worker of {into!r} has started on this broker and this store, so nothing would take "
                f"what {name!r} has. Check the name, --transport and --store, or start one first."
            )
        return survey

    def _bus_with(self, data_type: str) -> str | None:
        """The bus that the operator named may include the saga before any of its workers has started."""
        bus = self._system.bus
        return bus.name if bus and bus.name != self._name and data_type in bus.saga_stores else None

    async def _orphans(self, survey: Survey) -> dict[str, int]:
        name = self._name
        included = {it for other, row in survey.rows.items() if other != name for it in row.sagas}
        included.update(filter(self._bus_with, survey.data_types))
        own, found = survey.rows.get(name, EndpointState()), {}
        for data_type, store in survey.data_types.items():
            if data_type not in included and (data_type in own.sagas or data_type.rpartition(".")[0] == name):
                count = 0
                # Each style has its own statuses, so one saga tells whether its status is an open one.
                for status, number in (await store.count_by_status(data_type)).items():
                    for row in await store.list_sagas(data_type=data_type, status=status, limit=1):
                        count += 0 if bookkeeping_of(row.data).get("closedAt") else number
                found[data_type] = count
        return {data_type: count for data_type, count in found.items() if count}

    def _warnings(self, plan: Plan, survey: Survey) -> Iterator[str]:
        name, into, view = self._name, self._into, plan.endpoint
        for data_type, count in plan.open_sagas.items():
            yield (
                f"No endpoint is left to run the open sagas of {data_type} ({count:,}). They stay in the "
                f"store. To go on with them, first deploy an endpoint that has data_type={data_type!r}."
            )
        if view.paused:
            yield "It is paused, so its workers may be running though they have no consumer. Stop them first."
        if into is not None:
            if lost := sorted(set(view.subscriptions or ()).difference(survey.rows[into].subscriptions)):
                yield f"{into!r} does not handle {', '.join(lost)}, and will park any that are queued."
            if plan.pauses:
                yield f"What its pauses hold back will run on {into!r}, unless you first pause it there."
            if view.subscriptions is None and view.forwards_to is None:
                yield (
                    f"Its subscriptions are unknown, so only those of {into!r} are removed. "
                    "Remove any other with `servicebus endpoints unsubscribe`."
                )
            return
        if view.forwards_to is None and (heir := survey.heir_of(name)):
            yield (
                f"{heir!r} has its sagas, and gets their timers. To keep the rest too, "
                f"add --into {shlex.quote(heir)}."
            )
        if view.delayed is None:
            yield "Delayed messages that are still on their way will end in servicebus.delay.undeliverable."
        if former := survey.rows.get(name, EndpointState()).forwarded_from:
            yield f"Nothing will read the forwarding addresses {', '.join(former)}. Retire those too."
        if plan.parked and view.forwards_to is None:
            yield f"Its parked messages ({plan.parked:,}) stay. Retry them with `errors retry --to QUEUE`."

    async def _end(self, survey: Survey, connection: IConnection) -> None:
        name = self._name
        if (successor := survey.successor_of(name)) is not None:
            with suppress(ConfigurationError):  # They can still be retried with --to.
                async for delivery in self._parked(connection):
                    copy = delivery.envelope.with_headers({h.FAILED_QUEUE: successor})
                    await connection.send(self._error_queue, copy)
                    delivery.ack()
        for queue in (name, suspects_queue(name)):
            await self._system.broker._delete_queue(queue)
        await self._empty_timer_queues(survey, connection)
        await self._forget(survey)

    async def _hand_over(self, survey: Survey, connection: IConnection, into: str) -> None:
        name, system = self._name, self._system
        assert system.shared is not None
        own = survey.rows.get(name, EndpointState())

        def note(state: EndpointState) -> None:
            state.forwarded_from = sorted({*state.forwarded_from, *own.forwarded_from, name} - {into})

        await connection.declare(name)  # Somebody may have deleted it, and replies still come.
        await endpoint_row(system.shared, into).change(note)
        types = survey.queues[name].subscriptions if name in survey.queues else []
        for it in {*own.subscriptions, *survey.rows[into].subscriptions} if types is None else types:
            await system.broker._unsubscribe(name, it)
        # What is on the waiting lists is older than what is in the queue.
        await self._empty_timer_queues(survey, connection)
        for source, target in queue_pairs(name, into):
            if source in survey.queues and await connection.depth(source):
                await forward_waiting(connection, source, target)
        await self._forget(survey)

    async def _empty_timer_queues(self, survey: Survey, connection: IConnection) -> None:
        for queue in (it for it in survey.timer_queues if it.endpoint == self._name):
            while rows := await queue.store._first(queue.name, _AT_ONCE):
                await asyncio.gather(*map(partial(self._dispose_of, survey, connection, queue), rows))

    async def _dispose_of(
        self, survey: Survey, connection: IConnection, queue: TimerQueue, row: TimeoutRecord
    ) -> None:
        into = self._into
        if into is None and queue.kind in OF_SAGAS:
            # A saga that goes on elsewhere still needs its timers.
            with suppress(StoredFormatError):
                if (saga := saga_of(read_payload(row.payload))) is not None:
                    into = survey.home_of(saga.data_type, self._name) or self._bus_with(saga.data_type)
        if into is None or queue.kind in ("schedule", "list"):
            await queue.store.delete(row.id)
            return
        payload = row.payload
        # A damaged row moves as it is, and the worker that takes it parks it.
        with suppress(StoredFormatError):
            message = read_payload(payload)
            if queue.kind == "waiting":
                await connection.send(into, unpacked(message.body))
                await queue.store.delete(row.id)
                return
            to = into if message.to == self._name else message.to
            payload = write_payload(replace(message, source=into, to=to))
        kind = "timeout" if queue.kind == "waiting" else queue.kind
        await queue.store._move(
            row, outbox_queue(into) if kind == "outbox" else timer_queue(kind, into), payload
        )

    async def _forget(self, survey: Survey) -> None:
        name, shared = self._name, self._system.shared
        if shared is None:
            return

        def drop(state: EndpointState) -> None:
            state.forwarded_from = [it for it in state.forwarded_from if it != name]

        await shared.rows.delete(side_type("schedules", name), "schedules")
        await shared.rows.delete(PAUSES, name)
        for other, row in survey.rows.items():
            if other != self._into and name in row.forwarded_from:
                await endpoint_row(shared, other).change(drop)
        await shared.rows.delete(ENDPOINTS, name)

    async def _parked(self, connection: IConnection) -> AsyncIterator[IDelivery]:
        with suppress(QueueNotFoundError):
            async with connection.browse(self._error_queue) as deliveries:
                async for delivery in deliveries:
                    if PoisonedMessage(delivery.envelope).queue == self._name:
                        yield delivery
