"""Messages that come here for a saga that has moved are sent on to the endpoint that includes it."""

from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

import msgspec
from msgspec.structs import replace

from servicebus.endpoint.registry import Registry
from servicebus.endpoint.session import Session
from servicebus.errors import MessageRefusedError, UnhandledMessageError
from servicebus.formats.endpoints import EndpointState, IncludedSaga
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.telemetry import metrics

_MOST_PASSES: Final = 2


@dataclass(frozen=True, slots=True)
class _Home:
    endpoint: str
    saga: IncludedSaga
    types: set[str]
    """Those that are sent on to it without an address."""


class SagaForwarder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._endpoint = session.registry.name
        self._included = {it.data_type for it in session.adapters.storages.values()}
        self._homes: dict[str, _Home] = {}
        """By data type, where the sagas are that this worker does not include."""

    def learn(self, own: EndpointState, endpoints: Mapping[str, EndpointState]) -> None:
        """Of several endpoints that include a saga, the one whose code changed last gets its messages."""
        self._homes = {
            data_type: _Home(name, saga, types_to_forward(self._session.registry, own.had, data_type, saga))
            for name, state in sorted(endpoints.items(), key=lambda it: it[1].changed_at)
            for data_type, saga in state.sagas.items()
            if data_type not in self._included and data_type not in own.sagas
        }

    def step(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        if self._homes and (homes := self._homes_for(message.envelope)):
            return self._forward(proceed, message, homes)
        return proceed(message)

    def _homes_for(self, envelope: Envelope) -> list[_Home]:
        if _passed(envelope)[-1:] == [self._endpoint]:  # The saga has had its copy.
            return []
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
        try:
            handled = await proceed(message)
        except UnhandledMessageError:
            return Handled()
        # If a handler here has failed, its copy is for that handler alone, even on a worker that lacks it.
        mark = {h.FORWARDED_BY: passed}
        failed = [replace(it, envelope=it.envelope.with_headers(mark)) for it in handled.failed]
        return replace(handled, failed=failed)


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


def _passed(envelope: Envelope) -> list[str]:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(envelope.text(h.FORWARDED_BY) or "[]", type=list[str])
    return []
