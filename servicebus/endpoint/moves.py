"""A saga may move to another endpoint. Its timers follow it, and so do the messages that come here for it.

Each endpoint says in the shared store which sagas it includes. A worker reads what the others say when it
starts, and again when it meets a message that it has no handler for.
"""

from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

import msgspec

from servicebus.dsl.commands.rows import CODEC
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.predecessors import endpoint_row
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import Tolerance
from servicebus.engine.paging import rows_of
from servicebus.engine.storage import Storage
from servicebus.errors import MessageRefusedError, TerminalError, UnhandledMessageError
from servicebus.formats.endpoints import ENDPOINTS, EndpointState, IncludedSaga
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import FailedCopy, Handled, PipelineStep, Proceed, Received
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import to_millis
from servicebus.ports.timers import listing_of
from servicebus.telemetry import metrics
from servicebus.timers.gathering import LOOK_SECONDS, Gatherer, TimersOfSaga
from servicebus.timers.pump import Pump

log = get_logger(__name__)

_ROUND_SECONDS: Final = 1.0
_ROUNDS_AFTER_FAILURE: Final = 30
_MOST_PASSES: Final = 2


@dataclass(frozen=True, slots=True)
class _Home:
    endpoint: str
    saga: IncludedSaga
    types: set[str]
    """Those that are sent on to it without an address."""


class Moves:
    def __init__(self, session: Session) -> None:
        adapters = session.adapters
        self._session = session
        self._endpoint = session.registry.name
        self._included = {it.data_type: _described(it) for it in adapters.storages.values()}
        self._gatherers = list(_gatherers(session))
        self._store = adapters.seen_by_others
        self._homes: dict[str, _Home] = {}
        """By data type, where the sagas are that this worker does not include."""
        self._announced = False
        self._stale = True
        self._rest = 0
        self._tolerance = Tolerance(
            lambda cause: log.debug("The endpoints' rows are out of reach", error=cause)
        )
        self._gathered: set[str] = set()
        self._took_over_from: set[str] = set()
        for gatherer in self._gatherers:
            gatherer.wanted = self._store is None

    def jobs(self, pumps: Sequence[Pump]) -> Iterator[BackgroundJob]:
        def moved(endpoints: set[str]) -> None:
            self._stale |= not endpoints <= self._took_over_from
            self._took_over_from |= endpoints
            for pump in pumps:
                pump.expect(0)

        if self._store is not None:
            yield BackgroundJob("endpoints", self._keep_up, _ROUND_SECONDS)
        for gatherer in self._gatherers:
            gatherer.on_moved = moved
            yield BackgroundJob("gathering timers", partial(self._gather, gatherer), _ROUND_SECONDS)
            if self._session.adapters.time_passes:
                yield BackgroundJob("others' overdue timers", gatherer.take_overdue, LOOK_SECONDS)

    def hear(self, failed: FailedCopy) -> None:
        self._stale |= isinstance(failed.failure.error, UnhandledMessageError)

    def steps(self) -> list[PipelineStep]:
        """Give what comes before a message's handlers are chosen."""
        return [] if self._store is None else [self._step]

    def _step(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        if h.FORWARDED_BY in (headers := message.envelope.headers) and h.SAGA_TIMEOUT in headers:
            for gatherer in self._gatherers:
                gatherer.wanted = True  # The endpoint that fired it may have more.
        if self._homes and (homes := self._homes_for(message.envelope)):
            return self._forward(proceed, message, homes)
        return proceed(message)

    def _homes_for(self, envelope: Envelope) -> list[_Home]:
        address = SagaAddress.parse(envelope.text(h.SAGA_TIMEOUT) or envelope.text(h.RESPONSE_ID))
        if address is not None and address.data_type in self._homes:
            homes = [self._homes[address.data_type]]
        else:
            type_name, only_for = (
                envelope.text(h.PUBLISHED_AS) or envelope.type_name,
                envelope.text(h.FOR_SAGA),
            )
            left = (it for it in self._homes.values() if only_for in (None, it.saga.name))
            homes = [it for it in left if type_name in it.types and h.SAGA_TIMEOUT not in envelope.headers]
        # It may go back once, after a rollback. Two that each think the other has the saga must then stop.
        return [it for it in homes if _passed(envelope).count(it.endpoint) < _MOST_PASSES]

    async def _forward(self, proceed: Proceed, message: Received, homes: Sequence[_Home]) -> Handled:
        session, envelope = self._session, message.envelope
        passed = msgspec.json.encode([*_passed(envelope), self._endpoint]).decode()
        for home in homes:
            # Only the saga gets it there, since that endpoint's other handlers were never meant to.
            changes = {h.FORWARDED_BY: passed, h.FOR_SAGA: home.saga.name}
            copy = envelope.with_headers(changes, without=h.COUNTS | {h.HANDLED_BY})
            try:
                await session.outages.retry_during_outage(
                    partial(session.connection.send, home.endpoint, copy)
                )
            except MessageRefusedError as error:
                raise UnhandledMessageError(
                    f"This is for the saga {home.saga.name}, which endpoint {home.endpoint!r} includes, "
                    f"and it cannot be sent there: {error}"
                ) from None
            session.telemetry.count(metrics.FORWARDED, self._endpoint)
        with suppress(UnhandledMessageError):
            return await proceed(message)
        return Handled()

    async def _gather(self, gatherer: Gatherer) -> bool:
        before = gatherer.readings
        more = await gatherer.read_page()
        if gatherer.readings > before and not self._gathered.issuperset(gatherer.sagas):
            self._gathered.update(gatherer.sagas)
            self._stale = True
        return more

    async def _keep_up(self) -> None:
        """An endpoint may use its store for nothing else, and must not stop for it."""
        if self._rest:
            self._rest -= 1
        elif self._stale:
            self._stale = False
            if not await self._tolerance.attempt(self._exchange):
                self._stale, self._rest = True, _ROUNDS_AFTER_FAILURE if self._announced else 1

    async def _exchange(self) -> None:
        assert self._store is not None
        await self._session.open_shared_store()
        own = await endpoint_row(self._store, self._endpoint).change(self._update)
        endpoints = sorted((await read_endpoints(self._store)).items(), key=lambda it: it[1].changed_at)
        # After a rollback, the timers are with the endpoint that had the saga meanwhile.
        elsewhere = {it for name, state in endpoints if name != self._endpoint for it in state.sagas}
        for gatherer in () if self._announced else self._gatherers:
            gatherer.wanted |= not (set(own.gathered) - elsewhere).issuperset(gatherer.sagas)
        self._announced = True
        self._homes = {
            data_type: _Home(name, saga, types_to_forward(self._session.registry, own.had, data_type, saga))
            for name, state in endpoints
            for data_type, saga in state.sagas.items()
            if data_type not in self._included and data_type not in own.sagas
        }

    def _update(self, state: EndpointState) -> EndpointState:
        code = sorted(self._session.registry.subscriptions()), self._included
        if not self._announced and (code != (state.subscriptions, state.sagas) or not state.changed_at):
            state.had = sorted({*state.had, *state.sagas} - self._included.keys())
            state.subscriptions, state.sagas = code
            state.changed_at = to_millis(self._session.adapters.clock.now())
        state.gathered = sorted({*state.gathered, *self._gathered} & state.sagas.keys())
        state.took_over_from = sorted({*state.took_over_from, *self._took_over_from})
        return state


async def read_endpoints(store: SharedStore) -> dict[str, EndpointState]:
    """A damaged row is left out."""
    found: dict[str, EndpointState] = {}
    async for row in rows_of(store.rows, ENDPOINTS):
        with suppress(msgspec.ValidationError):
            found[row.key.correlation_id] = msgspec.convert(row.data, EndpointState)
    return found


def types_to_forward(
    registry: Registry, had: Collection[str], data_type: str, saga: IncludedSaga
) -> set[str]:
    """Give the types that this endpoint sends on to a saga that another includes."""
    if data_type in had:
        return set(saga.types)
    # The first release kept no list. A name alone is too little to share out what is handled here.
    if registry.name in (data_type.rpartition(".")[0], data_type.removesuffix(f".{saga.name}")):
        return set(saga.types) - registry.subscriptions()
    return set()


def _described(storage: Storage) -> IncludedSaga:
    definition = storage.definition
    return IncludedSaga(definition.name, sorted({it.codec.name for it in definition.steps if it.key_of}))


def _gatherers(session: Session) -> Iterator[Gatherer]:
    stores, sagas = {}, defaultdict[int, dict[str, TimersOfSaga]](dict)
    for storage in session.adapters.storages.values():
        definition = storage.definition
        if definition.timer_effects and (store := listing_of(storage.timeouts)) is not None:
            stores[id(store)] = store
            sagas[id(store)][storage.data_type] = TimersOfSaga(
                frozenset(definition.timer_effects),
                frozenset(step.codec.name for step in definition.steps),
                partial(_has_sink_for, session.registry),
                definition.data_type is not None,
            )
    for key, store in stores.items():
        yield Gatherer(store, session.registry.name, sagas[key], session.adapters.clock)


def _has_sink_for(registry: Registry, timer: Outgoing) -> bool:
    with suppress(TerminalError):
        command = CODEC.decode(timer.body.encode())
        return command.destination in registry.sinks.by_name
    return True  # The worker that takes a damaged one parks it.


def _passed(envelope: Envelope) -> list[str]:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(envelope.text(h.FORWARDED_BY) or "[]", type=list[str])
    return []
