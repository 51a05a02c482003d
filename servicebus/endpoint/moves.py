"""A saga may move to another endpoint. Its timers follow it, and so do the messages that come here for it.

Each endpoint says in the shared store which sagas it includes. A worker reads what the others say when it
starts, and again when it meets a message that it has no handler for.
"""

from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from servicebus.dsl.commands.rows import CODEC
from servicebus.endpoint.forwarding import SagaForwarder
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.predecessors import endpoint_row, read_endpoints
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import Tolerance
from servicebus.engine.storage import Storage
from servicebus.errors import TerminalError, UnhandledMessageError
from servicebus.formats.endpoints import EndpointState, IncludedSaga
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import FailedCopy, Handled, PipelineStep, Proceed, Received
from servicebus.ports.clock import to_millis
from servicebus.ports.timers import listing_of
from servicebus.timers.gathering import LOOK_SECONDS, Gatherer, TimersOfSaga
from servicebus.timers.pump import Pump

log = get_logger(__name__)

_ROUND_SECONDS: Final = 1.0
_ROUNDS_AFTER_FAILURE: Final = 30


class Moves:
    def __init__(self, session: Session) -> None:
        adapters = session.adapters
        self._session = session
        self._endpoint = session.registry.name
        self._included = {it.data_type: _described(it) for it in adapters.storages.values()}
        self._gatherers = list(_gatherers(session))
        self._store = adapters.seen_by_others
        self._forwarder = SagaForwarder(session)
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
        return self._forwarder.step(proceed, message)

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
        endpoints = await read_endpoints(self._store)
        # After a rollback, the timers are with the endpoint that had the saga meanwhile.
        elsewhere = {it for name, state in endpoints.items() if name != self._endpoint for it in state.sagas}
        for gatherer in () if self._announced else self._gatherers:
            gatherer.wanted |= not (set(own.gathered) - elsewhere).issuperset(gatherer.sagas)
        self._announced = True
        self._forwarder.learn(own, endpoints)

    def _update(self, state: EndpointState) -> EndpointState:
        code = sorted(self._session.registry.subscriptions()), self._included
        if not self._announced and (code != (state.subscriptions, state.sagas) or not state.changed_at):
            state.had = sorted({*state.had, *state.sagas} - self._included.keys())
            state.subscriptions, state.sagas = code
            state.changed_at = to_millis(self._session.adapters.clock.now())
        state.gathered = sorted({*state.gathered, *self._gathered} & state.sagas.keys())
        state.took_over_from = sorted({*state.took_over_from, *self._took_over_from})
        return state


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
