"""A saga with the news of its messages, for a tool that asks once and may not have its code."""

import asyncio
from contextlib import suppress
from typing import Final

import msgspec

from servicebus.errors import ServiceBusError
from servicebus.operations import fates
from servicebus.operations.connections import Connections
from servicebus.operations.following import Messages, follow
from servicebus.operations.instances import instance
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.sagas import Saga
from servicebus.ports.store import ISagaStore, SagaKey

_DEEPEST_WALKED: Final = 2000
_PATIENCE_SECONDS: Final = 2.0


class FollowedSaga(Saga, frozen=True, kw_only=True):
    waiting_for: str | None
    parked: list[fates.MessageFate]
    """Its own entries in the poison queue. If that was not read, `messages.failing` has what was noted."""
    messages: Messages


async def followed(connections: Connections, store: ISagaStore, saga: Saga) -> FollowedSaga:
    known = next((it for it in connections.catalog if it.data_type == saga.type), None)
    parked = PoisonQueues(connections) if await _is_short(connections) else None
    it = await (
        follow(connections, parked, store, SagaKey(saga.type, saga.key))
        if known is None
        else instance(connections, parked, known, saga.key)
    )
    own = [
        entry
        for entry in (it.poisoned.entries if it.poisoned else ())
        if entry.entry in it.messages.own_entries
    ]
    return FollowedSaga(
        **msgspec.structs.asdict(saga),
        waiting_for=it.waiting_for,
        parked=list(map(fates.parked, own)),
        messages=it.messages,
    )


async def _is_short(connections: Connections) -> bool:
    """A poison queue can only be walked, and one question is not worth a long walk."""
    bus = connections.buses[0]
    with suppress(ServiceBusError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS), connections.connection(bus) as connection:
            return await connection.depth(bus.error_queue) <= _DEEPEST_WALKED
    return False
